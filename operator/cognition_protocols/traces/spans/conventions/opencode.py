"""opencode: the spans of the Vercel AI SDK, with a session for each agent."""

import re
from copy import replace

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import to_list, to_text
from cognition_protocols.traces.spans.conventions import genai
from cognition_protocols.traces.spans.conventions.convention import (
    SUBAGENT_SESSION,
    build_log_span,
)
from cognition_protocols.traces.spans.conventions.vercel import VERCEL
from cognition_protocols.traces.spans.model import Kind, Log, Span

_CREATED = "created"
# The logged object is not valid JSON, since it contains `undefined`.
_FIELD = re.compile(r'"(id|parentID|agent)":"([^"]*)"')


def _classify_span(span: Span) -> Kind | None:
    if span.logged_by:
        return Kind.OTHER
    return VERCEL.kind(span) if span.scope == "opencode" else None


def _parse_log(log: Log) -> Span | None:
    """Parse the creation of a subagent's session, the only record with its name and its caller."""
    body = to_list(log.body)
    if len(body) != 2 or body[0] != _CREATED:
        return None
    fields = dict(reversed(_FIELD.findall(to_text(body[1]))))
    if not (fields.get("parentID", "").startswith("ses_") and "id" in fields):
        return None
    extra_attributes = {
        "session.id": fields["parentID"],
        SUBAGENT_SESSION: fields["id"],
        genai.AGENT: fields.get("agent"),
    }
    return build_log_span(log, _CREATED, extra_attributes)


OPENCODE = replace(
    VERCEL,
    name="opencode",
    kind=_classify_span,
    session=("session.id", "ai.telemetry.metadata.sessionId"),
    thread=(SUBAGENT_SESSION, "session.id", "ai.telemetry.metadata.sessionId"),
    default_agent=MAIN_AGENT,
    parse_log=_parse_log,
    orphan_warning=(
        CodedWarning(
            "CallsMissing",
            "opencode exits without exporting its last spans, so calls, "
            "tokens and skills may be missing; "
            "read its history in ~/.local/share/opencode instead",
        )
    ),
)
