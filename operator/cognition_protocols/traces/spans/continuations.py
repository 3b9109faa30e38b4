"""Link the traces of one conversation, if they do not have its session id.

In Microsoft Agent Framework, each run is a trace. It continues an earlier run if it answers that
run's approval request, or if it names that run's last response as its conversation. In OpenHands,
a subagent's trace names only its caller, which may be another subagent.
"""

import re
from collections.abc import Iterator

from cognition_protocols.traces.spans.conventions import genai, laminar
from cognition_protocols.traces.spans.model import Kind, Span

CONVERSATION_ID = "gen_ai.conversation.id"
_SCOPE = "agent_framework"
# Unlike the model's tool call ids, which may restart in each conversation, these are unique.
_APPROVAL_ID = re.compile(r"\baf-call-[0-9a-f]{32}\b")


def get_previous_response_id(span: Span) -> str:
    """Return the conversation id of ``span`` if it is a response's id, which changes each call."""
    conversation_id = span.get_text(CONVERSATION_ID)
    return conversation_id if conversation_id.startswith("resp_") else ""


def iter_continuation_links(span: Span, kind: Kind) -> Iterator[tuple[str, str]]:
    """Yield the ``leads`` and ``follows`` keys of each link of ``span``. One is empty."""
    if kind is not Kind.OTHER and (caller := span.get_text(laminar.PARENT_SESSION)):
        yield "", f"subagent {caller}"
        if kind is Kind.AGENT:
            yield f"subagent {span.get_text(laminar.SESSION)}", ""
    if span.scope != _SCOPE:
        return
    if kind is Kind.LLM and (response_id := span.get_text(genai.RESPONSE_ID)).startswith("resp_"):
        yield response_id, ""
    if kind is not Kind.AGENT:
        return
    if previous_id := get_previous_response_id(span):
        yield "", previous_id
    answered, requested = (
        set(_APPROVAL_ID.findall(span.get_text(name)))
        for name in (genai.INPUT_MESSAGES, genai.OUTPUT_MESSAGES)
    )
    yield from (("", approval_id) for approval_id in sorted(answered))
    yield from ((approval_id, "") for approval_id in sorted(requested - answered))
