"""GitHub Copilot CLI: GenAI spans, with skill invocations as events of the agent's span."""

from copy import replace

from cognition_protocols.session.messages import USER, normalize_messages, serialize_prompt
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import JsonObject, get_first_value, to_number, to_text
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import UNRECORDED_MESSAGE
from cognition_protocols.traces.spans.model import Kind, Span, SpanKey, Step


def _classify_span(span: Span) -> Kind | None:
    return genai.GENAI.kind(span) if span.scope == "github.copilot" else None


def _translate_attributes(span: Span) -> JsonObject:
    # A skill that the agent invoked has a tool call. No recorded prompt shows the others.
    skills = (
        to_text(get_first_value(event.attributes, genai.SKILL, "github.copilot.skill.name"))
        for event in span.events
        if event.name == "github.copilot.skill.invoked"
        and event.attributes.get("github.copilot.skill.invocation_trigger") != "agent-invoked"
    )
    return {
        genai.SKILL: " ".join(skills) or None,
        genai.ERROR: "failed" if to_number(span.attributes.get("process.exit.code")) else None,
    }


def _postprocess_calls(calls: list[Step]) -> list[Step]:
    """Add the skills that the user invoked to the first prompt of their turn."""
    skills: dict[SpanKey, str] = {c.key: c.skill for c in calls if c.kind is Kind.AGENT}
    for call in calls:
        if call.kind is Kind.LLM and (names := skills.pop(call.parent, "")):
            injections = [
                {"role": USER, "content": f'<skill-context name="{name}">'}
                for name in names.split()
            ]
            messages = normalize_messages(call.input) or [UNRECORDED_MESSAGE]
            call.input = serialize_prompt(messages + injections)
    return calls


COPILOT_CLI = replace(
    genai.GENAI,
    name="GitHub Copilot CLI",
    capture_setting="OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true",
    kind=_classify_span,
    parse_log=lambda log: None,
    translate=_translate_attributes,
    default_agent=MAIN_AGENT,
    postprocess_calls=_postprocess_calls,
)
