"""Gemini CLI. Its spans lack cached and reasoning tokens, which its log records have."""

import re

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.session.messages import (
    extract_content_text,
    normalize_messages,
    wrap_error_result,
)
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import (
    JsonObject,
    decode_payload,
    get_first_value,
    to_list,
    to_object,
)
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import (
    Convention,
    build_log_span,
    get_error_type,
    renamed,
)
from cognition_protocols.traces.spans.model import Kind, Log, Span, Step
from cognition_protocols.traces.values import hash_json

_PROGRAM = "gemini-cli"
_OPERATIONS = {"llm_call": Kind.LLM, "tool_call": Kind.TOOL, "agent_call": Kind.AGENT}
_AGENT_START = "gemini_cli.agent.start"
_UNNAMED = "(subagent)"
_THREAD = "gemini_cli.thread"
# Matches a subagent's id and turn. The main agent's prompt ids have no "#", or several in a row.
_SUBAGENT_PROMPT = re.compile(r"(.*[^#])#\d+")
_RECORDS = {
    "gemini_cli.user_prompt": Kind.AGENT,
    "gemini_cli.api_response": Kind.LLM,
    "gemini_cli.tool_call": Kind.TOOL,
    genai.DETAILS: Kind.LLM,
    _AGENT_START: Kind.OTHER,
}
_ATTRIBUTE_MAP = {
    genai.MODEL: ("model",),
    genai.INPUT_TOKENS: ("input_token_count",),
    genai.OUTPUT_TOKENS: ("output_token_count",),
    genai.CACHE_READ: ("cached_content_token_count",),
    genai.REASONING: ("thoughts_token_count",),
    genai.TOTAL_TOKENS: ("total_token_count",),
    genai.TOOL: ("function_name",),
    genai.ARGUMENTS: ("function_args",),
    genai.INPUT_MESSAGES: ("prompt",),
}


def _classify_span(span: Span) -> Kind | None:
    if span.logged_by:
        return _RECORDS.get(span.name)
    is_gemini_cli = span.scope == _PROGRAM or span.get_text(genai.AGENT) == _PROGRAM
    return _OPERATIONS.get(span.get_text(genai.OPERATION), Kind.OTHER) if is_gemini_cli else None


def _parse_log(log: Log) -> Span | None:
    if log.name == genai.DETAILS:
        return genai.parse_log(log) if "installation.id" in log.attributes else None
    return build_log_span(log, log.name) if log.name in _RECORDS else None


def _translate_attributes(span: Span) -> JsonObject:
    if span.logged_by:
        return _translate_record(span)
    # Every span names the program as its agent.
    agent = "" if span.get_text(genai.AGENT) == _PROGRAM else span.get_text(genai.AGENT)
    kind = _classify_span(span)
    if kind not in (Kind.AGENT, Kind.TOOL):
        return {genai.AGENT: agent}
    request, response = (
        to_object(decode_payload(span.get_text(name), partial=True))
        for name in (genai.INPUT_MESSAGES, genai.OUTPUT_MESSAGES)
    )
    if kind is Kind.AGENT:
        return {
            genai.AGENT: request.get("agent_name") or agent or _UNNAMED,
            genai.INPUT_MESSAGES: get_first_value(request, "prompt"),
            genai.OUTPUT_MESSAGES: extract_content_text(response.get("llmContent")),
        }
    parts = to_object(response.get("response")).get("responseParts")
    results = [m["content"] for m in normalize_messages({"parts": parts}) if "tool_call_id" in m]
    return {
        genai.AGENT: agent,
        genai.REQUEST_ID: span.get_text("gen_ai.tool.call_id"),
        genai.ARGUMENTS: request.get("args"),
        genai.RESULT: results[-1] if results else None,
        genai.OUTPUT_MESSAGES: "",
        genai.ERROR: "failed" if response.get("status") in ("error", "cancelled") else None,
    }


def _translate_record(span: Span) -> JsonObject:
    if span.name == genai.DETAILS:
        # These records give the model's messages the system role.
        return {
            name: _fix_assistant_role(span.get_text(name))
            for name in (genai.INPUT_MESSAGES, genai.OUTPUT_MESSAGES)
        }
    if span.name == _AGENT_START:
        # The ioa-observe convention reads `agent_id` as the agent's name.
        name = span.get_text("agent_name")
        return {_THREAD: span.get_text("agent_id"), genai.AGENT: name, "agent_id": name}
    subagent = _SUBAGENT_PROMPT.fullmatch(span.get_text("prompt_id"))
    return renamed(span.attributes, _ATTRIBUTE_MAP) | {
        _THREAD: subagent[1] if subagent else MAIN_AGENT,
        genai.ERROR: get_error_type(span, "success"),
        genai.RESULT: wrap_error_result(error) if (error := span.get_text("error")) else None,
    }


def _fix_assistant_role(text: str) -> list[JsonObject] | None:
    messages = map(to_object, to_list(decode_payload(text, partial=True)))
    return [m | {"role": "assistant"} if m.get("role") == "system" else m for m in messages] or None


def _get_join_keys(span: Span) -> tuple[str, ...]:
    """Key a tool by name and arguments: its log record has no id, and its span may lack content."""
    if _classify_span(span) is not Kind.TOOL:
        return ()
    name, arguments = span.get_text(genai.TOOL), span.get_text(genai.ARGUMENTS)
    exact = f"{name} {hash_json(decode_payload(arguments))}" if arguments else ""
    return (exact, name) if span.logged_by else (exact or name,)


def _postprocess_calls(calls: list[Step]) -> list[Step]:
    """Name each unnamed subagent span after its logged calls. Without content, it has no name."""
    names = {call.parent: call.agent for call in calls if call.thread}
    for call in calls:
        if call.agent == _UNNAMED:
            call.agent = names.get(call.key) or names.get(call.parent) or _UNNAMED
    return calls


GEMINI_CLI = Convention(
    name="Gemini CLI",
    capture_setting="GEMINI_TELEMETRY_TRACES_ENABLED=true and GEMINI_TELEMETRY_LOG_PROMPTS=true",
    kind=_classify_span,
    translate=_translate_attributes,
    session=("session.id", "gen_ai.conversation.id"),
    thread=(_THREAD,),
    default_agent=MAIN_AGENT,
    parse_log=_parse_log,
    get_join_keys=_get_join_keys,
    postprocess_calls=_postprocess_calls,
    missing_log_warning=(
        CodedWarning(
            "TokensUncertain",
            "Gemini CLI's spans leave out reasoning and cached tokens, so output may be too low; "
            "export its log records too",
        )
    ),
)
