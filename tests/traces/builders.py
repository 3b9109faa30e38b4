"""Builders of synthetic spans, events and transcript lines."""

import hashlib
import json
from datetime import UTC, datetime

EPOCH = 1_780_000_000
TRACE = "0af7651916cd43dd8448eb211c80319c"


def build_flat_span(id, parent="", attributes=(), *, name="span", at=(0, 1), trace=TRACE, **fields):
    """Build an entry of a flat span list. Dict and list attributes are encoded as JSON."""
    return {
        "trace_id": trace,
        "span_id": id,
        "parent_span_id": parent,
        "name": name,
        "start_time": round((EPOCH + at[0]) * 1e9),
        "end_time": round((EPOCH + at[1]) * 1e9),
        "attributes": {
            key: json.dumps(value) if isinstance(value, dict | list) else value
            for key, value in dict(attributes).items()
        },
        **fields,
    }


def build_chat_span(id, parent="", attributes=(), tokens=(10, 2), **fields):
    defaults = {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": [{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}],
    }
    if tokens:
        defaults |= {
            "gen_ai.usage.input_tokens": tokens[0],
            "gen_ai.usage.output_tokens": tokens[1],
        }
    return build_flat_span(id, parent, defaults | dict(attributes), **fields)


def build_client_span(response_id, parent="", attributes=(), **fields):
    """Build a model client's span. Spans with the same ``response_id`` are one call."""
    defaults = {"gen_ai.response.id": f"msg_{response_id}"} | dict(attributes)
    span_id = hashlib.sha256(repr([defaults, fields]).encode()).hexdigest()[:16]
    return build_chat_span(span_id, parent, defaults, **fields)


def build_framework_span(response_id, parent="", **fields):
    return build_client_span(response_id, parent, {"langsmith.span.kind": "llm"}, **fields)


def build_chained_traces(name, random, count=6):
    """Build traces linked by response ids: chains, cycles and traces with two parents."""
    traces = [f"{random.getrandbits(128):032x}" for _ in range(count)]
    spans = [build_agent_span("a" * 16, "", "lead", {"session.id": name}, trace=traces[0])]
    for number, trace in enumerate(traces):
        spans.append(build_framework_span(f"{name}-{number}", trace=trace, at=(number, number + 1)))
        parent_indices = {
            random.choice((number - 1, number - 1, random.randrange(count))) for _ in range(2)
        }
        spans += [
            build_client_span(f"{name}-{n}", trace=trace, at=(n, n + 1))
            for n in parent_indices
            if number
        ]
    return spans


def build_agent_span(id, parent, agent_name, attributes=(), **fields):
    defaults = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent_name}
    return build_flat_span(id, parent, defaults | dict(attributes), **fields)


def build_tool_span(id, parent, tool_name, attributes=(), **fields):
    defaults = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool_name}
    return build_flat_span(id, parent, defaults | dict(attributes), **fields)


def to_otlp_attributes(attributes):
    return [
        {"key": key, "value": {"intValue" if isinstance(v, int) else "stringValue": str(v)}}
        for key, v in attributes.items()
    ]


def build_otlp_request(*spans, encode=str, keys=("resourceSpans", "scopeSpans")):
    converted = [
        {
            "traceId": encode(flat_span["trace_id"]),
            "spanId": encode(flat_span["span_id"]),
            "parentSpanId": encode(flat_span["parent_span_id"]),
            "name": flat_span["name"],
            "startTimeUnixNano": str(flat_span["start_time"]),
            "endTimeUnixNano": str(flat_span["end_time"]),
            "attributes": to_otlp_attributes(flat_span["attributes"]),
        }
        for flat_span in spans
    ]
    return {keys[0]: [{keys[1]: [{"spans": converted}]}]}


def build_maslab_event(kind, call_id, at, agent="lead", **fields):
    return {"kind": kind, "agent_id": agent, "call_id": call_id, "timestamp": EPOCH + at, **fields}


def build_transcript_line(kind, content, at, *, session="s1", message=(), **fields):
    return {
        "type": kind,
        "sessionId": session,
        "uuid": f"{kind}-{at}",
        "timestamp": datetime.fromtimestamp(EPOCH + at, UTC).isoformat(),
        "message": {"role": kind, "content": content, **dict(message)},
        **fields,
    }
