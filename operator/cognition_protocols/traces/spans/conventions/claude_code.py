"""Claude Code. Its spans have the call structure, and its log records have the messages."""

from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter

from cognition_protocols.session.messages import (
    USER,
    normalize_messages,
    serialize_prompt,
    wrap_error_result,
)
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_number,
    to_object,
    to_text,
)
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import (
    UNRECORDED_MESSAGE,
    Convention,
    build_log_span,
    get_error_type,
    renamed,
)
from cognition_protocols.traces.spans.model import Kind, Log, Span, Step

_PREFIX = "claude_code."
_KINDS = {
    "interaction": Kind.AGENT,
    "llm_request": Kind.LLM,
    "tool": Kind.TOOL,
    # Log records.
    "user_prompt": Kind.AGENT,
    "api_request": Kind.LLM,
    "api_request_body": Kind.LLM,
    "api_response_body": Kind.LLM,
    "assistant_response": Kind.LLM,
    "tool_result": Kind.TOOL,
    "skill_activated": Kind.TOOL,
}
_ATTRIBUTE_MAP = {
    genai.MODEL: (genai.MODEL, "model"),
    genai.TOOL: ("tool_name",),
    genai.REQUEST_ID: ("tool_use_id",),
    genai.OUTPUT_TOKENS: ("output_tokens",),
    genai.CACHE_READ: ("cache_read_tokens",),
    genai.CACHE_WRITE: ("cache_creation_tokens",),
}
_INPUTS = ("input_tokens", "cache_read_tokens", "cache_creation_tokens")
# A span has only these tool arguments, under different names.
_ARGUMENTS = {"skill": ("skill_name",), "command": ("full_command",), "file_path": ("file_path",)}
_REDACTED = "<REDACTED>"
_SKILL_RECORD, _SKILL_TOOL = _PREFIX + "skill_activated", "Skill"
# Without OTEL_LOG_TOOL_DETAILS, this replaces the name of a user's or a plugin's skill.
_REDACTED_SKILL = "custom_skill"


def _classify_span(span: Span) -> Kind | None:
    if not span.name.startswith(_PREFIX):
        return None
    return _KINDS.get(span.name.removeprefix(_PREFIX), Kind.OTHER)


def _parse_log(log: Log) -> Span | None:
    name = log.body if isinstance(log.body, str) and log.body.startswith(_PREFIX) else log.name
    is_known = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _KINDS
    return build_log_span(log, name) if is_known else None


def _translate_attributes(span: Span) -> JsonObject:
    translated = renamed(span.attributes, _ATTRIBUTE_MAP) | {
        genai.ERROR: get_error_type(span, "success")
    }
    if span.get_text("input_tokens"):
        translated[genai.INPUT_TOKENS] = sum(
            to_number(span.get_text(name)) or 0 for name in _INPUTS
        )
    match span.name.removeprefix(_PREFIX):
        case "interaction" | "user_prompt":
            translated[genai.INPUT_MESSAGES] = _drop_redacted(
                span.get_text("user_prompt", "prompt")
            )
        case "api_request_body":
            translated[genai.INPUT_MESSAGES] = span.get_text("body") or None
        case "api_response_body":
            translated[genai.OUTPUT_MESSAGES] = span.get_text("body") or None
        case "assistant_response":
            translated[genai.OUTPUT_MESSAGES] = _drop_redacted(span.get_text("response"))
        case "skill_activated":
            translated[genai.TOOL] = _SKILL_TOOL
            if (skill := span.get_text("skill.name")) not in ("", _REDACTED_SKILL):
                translated[genai.ARGUMENTS] = {"skill": skill}
        case "tool" | "tool_result":
            translated[genai.ARGUMENTS] = (
                span.get_text("tool_input") or _get_tool_arguments(span) or None
            )
            translated[genai.RESULT] = get_first_value(
                span.get_event("tool.output"), "output", "content"
            )
            if error := span.get_text("error"):
                translated[genai.RESULT] = wrap_error_result(error)
    return translated


def _drop_redacted(text: str) -> str | None:
    return text if text not in ("", _REDACTED) else None


def _get_tool_arguments(span: Span) -> JsonObject:
    details = span.attributes | to_object(decode_payload(span.get_text("tool_parameters")))
    return {name: value for name, value in renamed(details, _ARGUMENTS).items() if value}


def _get_join_keys(span: Span) -> tuple[str, ...]:
    if span.name == _SKILL_RECORD:
        return ()
    kind = _classify_span(span)
    ids = ("tool_use_id",) if kind is Kind.TOOL else ("request_id", "request_body_id")
    id_keys = tuple(span.get_text(name) for name in ids)
    # A failed request has no id, and older releases have no ids at all.
    name = span.get_text("tool_name" if kind is Kind.TOOL else "model")
    fallback_key = f"{span.get_text('agent_id')} {name}"
    by_id_only = span.logged_by and span.get_text("tool_use_id", "request_id")
    return id_keys if by_id_only else (*id_keys, fallback_key)


def _is_parent_failure(span: Span) -> bool:
    if span.name == _PREFIX + "tool.blocked_on_user":
        return span.get_text("decision") == "reject"
    return span.name == _PREFIX + "tool.execution" and bool(get_error_type(span, "success"))


def _postprocess_calls(calls: list[Step]) -> list[Step]:
    """Take full tool arguments from the messages, and add denied tool calls, which have no span."""
    skill_records = [call for call in calls if call.label == _SKILL_RECORD]
    calls = [call for call in calls if call.label != _SKILL_RECORD]
    tools = {call.request_id: call for call in calls if call.kind is Kind.TOOL}
    pending_requests: dict[str, tuple[Step, JsonObject]] = {}
    denied_calls = []
    for call in (call for call in calls if call.kind is Kind.LLM):
        for message in normalize_messages(call.input) if pending_requests else ():
            if (request_id := message.get("tool_call_id")) in pending_requests:
                denied_calls.append(
                    _build_tool_step(*pending_requests.pop(request_id), message["content"])
                )
        for message in normalize_messages(call.output):
            for request in message.get("tool_calls", ()):
                if tool := tools.get(request["id"]):
                    tool.input = to_text(request["arguments"])
                elif "" not in tools:
                    pending_requests[request["id"]] = call, request
    return calls + denied_calls + _merge_skill_records(skill_records, calls)


def _merge_skill_records(records: list[Step], calls: list[Step]) -> list[Step]:
    """Add each skill_activated record to the next prompt, unless ``calls`` show the activation.

    A slash command makes no tool call. Return the records that no call can hold, as tool calls.
    """
    if not records:
        return []
    skill_calls = [call for call in calls if call.kind is Kind.TOOL and call.name == _SKILL_TOOL]
    loaded = set(map(_get_skill_argument, skill_calls))
    model_calls = sorted((call for call in calls if call.kind is Kind.LLM), key=attrgetter("end"))
    turns = [call for call in calls if call.kind is Kind.AGENT]
    injections: dict[Step, list[JsonObject]] = defaultdict(list)
    remaining_records = []
    for record in records:
        if (skill := _get_skill_argument(record)) in loaded:
            continue
        index = bisect_left(model_calls, record.end, key=attrgetter("end"))
        call = model_calls[index] if index < len(model_calls) else None
        # A complete prompt has the skill's instructions.
        if call and call.input and not call.is_truncated:
            continue
        if not call or call.input or not skill:
            remaining_records.append(record)
            continue
        if call not in injections:
            index = bisect_left(turns, call.end, key=attrgetter("start"))
            request = turns[index - 1].input if index else None
            injections[call] = [
                {"role": USER, "content": request} if request else UNRECORDED_MESSAGE
            ]
        injections[call].append({"role": USER, "content": f'<skill_activated name="{skill}"/>'})
    for call, messages in injections.items():
        call.input, call.prompt_is_whole = serialize_prompt(messages), False
    return remaining_records


def _get_skill_argument(call: Step) -> str:
    return to_text(to_object(decode_payload(call.input)).get("skill"))


def _build_tool_step(requester: Step, request: JsonObject, result: str) -> Step:
    return Step(
        key=(requester.key[0], request["id"]),
        parent=requester.parent,
        kind=Kind.TOOL,
        start=requester.end,
        end=requester.end,
        convention=requester.convention,
        agent=requester.agent,
        name=request["name"],
        input=to_text(request["arguments"]),
        output=result or None,
        success=to_object(decode_payload(result)).get("status") != "error",
    )


CLAUDE_CODE = Convention(
    name="Claude Code",
    capture_setting=(
        "OTEL_LOGS_EXPORTER=otlp, OTEL_LOG_RAW_API_BODIES=1 and OTEL_LOG_TOOL_DETAILS=1"
    ),
    kind=_classify_span,
    translate=_translate_attributes,
    session=("session.id",),
    default_agent=MAIN_AGENT,
    parse_log=_parse_log,
    # The response body has both ids, so it must be joined first to link the request body.
    supplemental_records=tuple(
        _PREFIX + name for name in ("api_response_body", "api_request_body", "assistant_response")
    ),
    get_join_keys=_get_join_keys,
    fails_parent=_is_parent_failure,
    postprocess_calls=_postprocess_calls,
    truncation_advice=(
        "Claude Code cuts long request bodies, so read its transcripts in ~/.claude instead"
    ),
)
