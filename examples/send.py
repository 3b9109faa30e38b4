"""Replays a made-up session through the OpenTelemetry SDK: `send.py FILE SESSION`.

It goes to OTEL_EXPORTER_OTLP_ENDPOINT, as the spans of an instrumented agent would.
"""

import json
import sys
from pathlib import Path

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult


class CountingExporter(SpanExporter):
    """Counts the exported spans, because the SDK only logs an export that fails."""

    def __init__(self, exporter):
        self.exporter, self.exported_count = exporter, 0

    def export(self, spans):
        result = self.exporter.export(spans)
        if result is SpanExportResult.SUCCESS:
            self.exported_count += len(spans)
        return result

    def shutdown(self):
        self.exporter.shutdown()


def encode_messages(*pairs):
    return json.dumps([{"role": r, "parts": [{"type": "text", "content": c}]} for r, c in pairs])


def build_attributes(call):
    if "agentName" in call:
        return {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": call["agentName"]}
    if "toolName" in call:
        return {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call["toolName"],
            "gen_ai.tool.call.arguments": call["toolArguments"],
            "gen_ai.tool.call.result": call["toolOutput"],
        }
    prompt = [(message["role"], message["content"]) for message in json.loads(call["prompt"])]
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": call["modelName"],
        "gen_ai.input.messages": encode_messages(*prompt),
        "gen_ai.output.messages": encode_messages(("assistant", call["completion"])),
        "gen_ai.usage.input_tokens": call["promptTokenCount"],
        "gen_ai.usage.output_tokens": call["completionTokenCount"],
        "gen_ai.usage.cache_read.input_tokens": call["cacheReadTokenCount"],
    }


def replay(session, session_id, exporter):
    """Export the calls of ``session`` as spans, and return how many were not exported."""
    provider, counter = TracerProvider(), CountingExporter(exporter)
    provider.add_span_processor(BatchSpanProcessor(counter))
    tracer = provider.get_tracer("example")
    calls = session["agent_spans"] + session["llm_spans"] + session["tool_spans"]

    def emit_child_spans(parent_id):
        for call in (candidate for candidate in calls if candidate["parentSpanId"] == parent_id):
            attributes = build_attributes(call) | {"session.id": session_id}
            start, end = (int(call[key] * 1e9) for key in ("startTime", "endTime"))
            name = attributes["gen_ai.operation.name"]
            span = tracer.start_span(name, attributes=attributes, start_time=start)
            with trace.use_span(span):
                emit_child_spans(call["spanId"])
            span.end(end)

    emit_child_spans("")
    provider.shutdown()
    return len(calls) - counter.exported_count


if __name__ == "__main__":
    # The default of 10 s leaves no time to retry a 503, which a newly started Neo4j can cause.
    exporter = OTLPSpanExporter(timeout=30)
    if failed_count := replay(json.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2], exporter):
        sys.exit(
            f"error: {failed_count} spans were not exported; check OTEL_EXPORTER_OTLP_ENDPOINT"
        )
