"""Laminar's SDK, and OpenHands, which exports its spans through it."""

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.session.messages import extract_content_text
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import JsonObject, decode_payload, to_object, to_text
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import Convention
from cognition_protocols.traces.spans.model import Kind, Span

SESSION = "lmnr.association.properties.session_id"
_METADATA = "lmnr.association.properties.metadata"
#: On every span of an OpenHands subagent, which has its own trace and session id.
PARENT_SESSION = f"{_METADATA}.parent_session_id"
_TYPE = "lmnr.span.type"
_PATH = "lmnr.span.path"
_INPUT = "lmnr.span.input"
_OUTPUT = "lmnr.span.output"
_KINDS = {"LLM": Kind.LLM, "TOOL": Kind.TOOL}

_RUN_SPANS = ("conversation.run", "conversation.arun")
_OPENHANDS_PATH = defer_regex(r"\bconversation\.(?:a?run|send_message)\b")
_MODEL_SPAN = defer_regex(r"""\bllm\.(?:(?P<provider>[\w-]++)/)?(?P<model>[^\s"',\]]++)""")
_WORD_START = defer_regex(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_ANSI_ESCAPE = defer_regex(r"\x1b\[[0-?]*+[ -/]*+[@-~]")


def _translate_laminar(span: Span) -> JsonObject:
    input_name, output_name = (
        (genai.ARGUMENTS, genai.RESULT)
        if span.get_text(_TYPE) == "TOOL"
        else (genai.INPUT_MESSAGES, genai.OUTPUT_MESSAGES)
    )
    return {
        input_name: span.get_text(input_name, _INPUT) or None,
        output_name: span.get_text(output_name, _OUTPUT) or None,
    }


def _classify_openhands(span: Span) -> Kind | None:
    if _TYPE not in span.attributes:
        return None
    if not (_OPENHANDS_PATH.search(span.get_text(_PATH)) or span.name == "conversation"):
        return None
    return Kind.AGENT if span.name in _RUN_SPANS else _KINDS.get(span.get_text(_TYPE), Kind.OTHER)


def _translate_openhands(span: Span) -> JsonObject:
    kind = _classify_openhands(span)
    translated: JsonObject = {genai.AGENT: span.get_text(f"{_METADATA}.subagent_type") or None}
    if kind is Kind.TOOL:
        return translated | _translate_action(span)
    if kind is Kind.LLM:
        translated |= _translate_laminar(span)
        # Only the span's name has the provider: a nested span of LiteLLM gives `litellm`.
        if match := _MODEL_SPAN.search(span.get_text(_PATH)):
            translated[genai.MODEL] = span.get_text(genai.MODEL) or match["model"]
            translated[genai.PROVIDER] = match["provider"]
    return translated


def _translate_action(span: Span) -> JsonObject:
    """Translate a tool span, which is named after the class of its arguments, as `FooBarAction`."""
    action = to_object(to_object(decode_payload(span.get_text(_INPUT))).get("action"))
    observation = to_object(decode_payload(span.get_text(_OUTPUT)))
    if not span.name.endswith("Action"):
        return _translate_laminar(span)
    name = _WORD_START.sub("_", span.name.removesuffix("Action")).lower()
    arguments: object = {key: value for key, value in action.items() if key != "kind"}
    if name == "mcp_tool":
        name, arguments = to_text(observation.get("tool_name")) or name, action.get("data")
    result: object = extract_content_text(observation.get("content") or "")
    if "exit_code" in observation and not observation.get("is_error"):
        # -1 means that the command is still running.
        code = None if observation["exit_code"] == -1 else observation["exit_code"]
        result = {"exit_code": code, "stdout": _ANSI_ESCAPE.sub("", to_text(result))}
    return {
        genai.TOOL: name,
        genai.REQUEST_ID: span.get_text(f"{_METADATA}.tool_call_id"),
        genai.ARGUMENTS: arguments if action else span.get_text(_INPUT),
        genai.RESULT: result if observation else span.get_text(_OUTPUT),
        genai.ERROR: "failed" if observation.get("is_error") else None,
    }


_CAPTURE_SETTING = "LMNR_TRACE_CONTENT=true"

LAMINAR = Convention(
    name="Laminar",
    capture_setting=_CAPTURE_SETTING,
    kind=lambda span: _KINDS.get(span.get_text(_TYPE)),
    translate=_translate_laminar,
)

OPENHANDS = Convention(
    name="OpenHands",
    capture_setting=_CAPTURE_SETTING,
    kind=_classify_openhands,
    translate=_translate_openhands,
    session=(SESSION,),
    default_agent=MAIN_AGENT,
)
