"""Codex. Its spans trace its Rust functions, and its log records have the content."""

from bisect import bisect_left

from cognition_protocols.detection.tool_payloads import has_nonzero_exit_code
from cognition_protocols.session.model import MAIN_AGENT, ToolCall
from cognition_protocols.session.payloads import JsonObject, decode_payload, to_object, to_text
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import (
    SUBAGENT_SESSION,
    Convention,
    build_log_span,
    get_error_type,
    renamed,
)
from cognition_protocols.traces.spans.model import Kind, Log, Span, Step

_THREAD = "conversation.id"
_MAIN = "/root"
_KINDS = {
    "session_task.turn": Kind.AGENT,
    "try_run_sampling_request": Kind.LLM,
    # Log records.
    "codex.user_prompt": Kind.AGENT,
    "codex.sse_event": Kind.LLM,
    "codex.tool_result": Kind.TOOL,
}
_ATTRIBUTE_MAP = {
    genai.MODEL: ("model",),
    genai.INPUT_TOKENS: ("input_token_count",),
    genai.OUTPUT_TOKENS: ("output_token_count",),
    genai.CACHE_READ: ("cached_token_count",),
    genai.CACHE_WRITE: ("cache_write_token_count",),
    genai.REQUEST_ID: ("call_id",),
    genai.ARGUMENTS: ("arguments",),
    genai.RESULT: ("output",),
}
_SPAWN = "codex.agent_communication"


def _classify_span(span: Span) -> Kind | None:
    if not (span.logged_by or span.scope.startswith("codex") or _is_codex_code(span)):
        return None
    if span.get_text("codex.tool.phase") == "dispatch":
        return Kind.TOOL
    # A span that handles a stream event, nested in the request's span.
    if span.get_text(genai.INPUT_TOKENS):
        return Kind.LLM
    return _KINDS.get(span.name, Kind.OTHER)


def _is_codex_code(span: Span) -> bool:
    return span.get_text("code.module.name", "code.namespace").startswith("codex_")


def _parse_log(log: Log) -> Span | None:
    name = to_text(log.attributes.get("event.name"))
    if name == _SPAWN and log.attributes.get("kind") == "spawn":
        sender, receiver = (
            log.attributes.get(f"{end}_thread_id") for end in ("sender", "receiver")
        )
        return build_log_span(log, name, {_THREAD: sender, SUBAGENT_SESSION: receiver})
    if name == "codex.tool_result" and log.attributes.get("tool_name") == "spawn_agent":
        spawned = to_object(decode_payload(to_text(log.attributes.get("output")))).get("agent_id")
        return build_log_span(log, name, {SUBAGENT_SESSION: spawned})
    if name == "codex.sse_event" and "input_token_count" not in log.attributes:
        return None
    return build_log_span(log, name) if name in _KINDS and name.startswith("codex.") else None


def _translate_attributes(span: Span) -> JsonObject:
    agent, prompt = span.get_text("agent_name"), span.get_text("prompt")
    received = span.get_event("codex.tool_result_ready")
    return renamed(span.attributes, _ATTRIBUTE_MAP) | {
        genai.AGENT: agent if agent not in ("", _MAIN) else None,
        genai.INPUT_MESSAGES: prompt if prompt not in ("", "[REDACTED]") else None,
        # The span's attribute concatenates the tool's namespace and name.
        genai.TOOL: received.get("tool_name") or span.get_text("tool_name"),
        genai.ERROR: get_error_type(span, "success"),
        # On other spans, thread.id is an operating system thread.
        _THREAD: span.get_text("thread.id") if span.name == "session_task.turn" else None,
    }


def _get_join_keys(span: Span) -> tuple[str, ...]:
    return (span.get_text(_THREAD if _classify_span(span) is Kind.AGENT else "call_id"),)


def _postprocess_calls(calls: list[Step]) -> list[Step]:
    """Mark failed commands, and drop each `exec` script whose tool calls are recorded too."""
    nested_starts: dict[str, list[float]] = {}
    for call in calls:
        # A record's `success` may only mean that the command was started.
        if has_nonzero_exit_code(ToolCall(name=call.name, input=call.input, output=call.output)):
            call.success = False
        if call.request_id.startswith("exec-"):
            nested_starts.setdefault(call.agent, []).append(call.start)

    def has_nested_calls(script: Step) -> bool:
        starts = nested_starts.get(script.agent, [])
        index = bisect_left(starts, script.start)
        return index < len(starts) and starts[index] <= script.end

    return [
        c for c in calls if not (c.kind is Kind.TOOL and c.name == "exec" and has_nested_calls(c))
    ]


CODEX = Convention(
    name="Codex",
    capture_setting="",
    kind=_classify_span,
    translate=_translate_attributes,
    # The `session.id` on the script runner's spans identifies the runner, not the conversation.
    session=(_THREAD,),
    thread=(_THREAD,),
    default_agent=MAIN_AGENT,
    parse_log=_parse_log,
    get_join_keys=_get_join_keys,
    postprocess_calls=_postprocess_calls,
    missing_content_advice=(
        "Codex exports no prompts, so read its history in ~/.codex/sessions instead"
    ),
)
