"""Convert synthetic sessions to OTLP requests that follow the GenAI conventions."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

Json = dict[str, Any]

_ID_KEYS = ("traceId", "spanId", "parentSpanId")


def to_otlp_spans(session: Mapping[str, Any]) -> list[Json]:
    """Convert the calls of a session file to the OTLP/JSON spans of one trace, by end time."""
    name = session["session_id"]

    def build_span(call: Json, kind: str) -> Json:
        attributes = _build_attributes(call, kind)
        if not call["parentSpanId"]:
            attributes["session.id"] = name
        return {
            "traceId": _derive_id(name, 32),
            "spanId": _derive_id(name + call["spanId"], 16),
            "parentSpanId": call["parentSpanId"] and _derive_id(name + call["parentSpanId"], 16),
            "name": attributes["gen_ai.operation.name"],
            "startTimeUnixNano": str(round(call["startTime"] * 1000) * 10**6),
            "endTimeUnixNano": str(round(call["endTime"] * 1000) * 10**6),
            "attributes": [
                {"key": key, "value": {"intValue" if isinstance(v, int) else "stringValue": str(v)}}
                for key, v in attributes.items()
            ],
        }

    kinds = ("agent", "llm", "tool")
    spans = [build_span(call, kind) for kind in kinds for call in session[f"{kind}_spans"]]
    return sorted(spans, key=lambda span: int(span["endTimeUnixNano"]))


def build_export_request(spans: Iterable[Json]) -> Json:
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "made-up"}}]}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": list(spans)}]}]}


def to_protobuf(request: Json) -> bytes:
    """Serialize a trace or log request. OTLP/JSON ids are hex, but ParseDict expects base64."""

    def convert_ids(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: convert_ids(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [convert_ids(item) for item in value]
        return base64.b64encode(bytes.fromhex(value)).decode() if key in _ID_KEYS else value

    message_type = (
        ExportLogsServiceRequest if "resourceLogs" in request else ExportTraceServiceRequest
    )
    return ParseDict(
        convert_ids(request), message_type(), ignore_unknown_fields=True
    ).SerializeToString()


def _derive_id(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def _build_attributes(call: Json, kind: str) -> Json:
    if kind == "tool":
        return {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call["toolName"],
            "gen_ai.tool.call.arguments": call["toolArguments"],
            "gen_ai.tool.call.result": call["toolOutput"],
        }
    if kind == "agent":
        return {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": call["agentName"],
            "gen_ai.input.messages": _encode_messages([("user", call["inputContent"])]),
            "gen_ai.output.messages": _encode_messages([("assistant", call["outputContent"])]),
        }
    prompt = [(message["role"], message["content"]) for message in json.loads(call["prompt"])]
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": call["modelName"],
        "gen_ai.input.messages": _encode_messages(prompt),
        "gen_ai.output.messages": _encode_messages([("assistant", call["completion"])]),
        "gen_ai.usage.input_tokens": call["promptTokenCount"],
        "gen_ai.usage.output_tokens": call["completionTokenCount"],
        "gen_ai.usage.cache_read.input_tokens": call["cacheReadTokenCount"],
    }


def _encode_messages(messages: Iterable[tuple[str, str]]) -> str:
    return json.dumps(
        [{"role": role, "parts": [{"type": "text", "content": text}]} for role, text in messages]
    )
