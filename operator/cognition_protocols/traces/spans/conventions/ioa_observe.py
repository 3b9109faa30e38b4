"""AGNTCY's ioa-observe. Its model calls are OpenLLMetry's, often in another trace."""

from cognition_protocols.traces.spans.conventions.convention import Convention
from cognition_protocols.traces.spans.model import Kind, Span

_KINDS = {"agent": Kind.AGENT, "tool": Kind.TOOL}


def _classify_span(span: Span) -> Kind | None:
    return _KINDS.get(span.get_text("ioa_observe.span.kind"))


def _get_agent(span: Span) -> str:
    entity_name = (
        span.get_text("ioa_observe.entity.name") if _classify_span(span) is Kind.AGENT else ""
    )
    return span.get_text("agent_id") or entity_name


IOA_OBSERVE = Convention(
    name="ioa-observe",
    capture_setting="OBSERVE_TRACE_CONTENT=true",
    kind=_classify_span,
    get_agent=_get_agent,
    # Outside any agent this is the name of the graph.
    agent_hint=("ioa_observe.workflow.name",),
    tool_name=("ioa_observe.entity.name",),
    input=("ioa_observe.entity.input",),
    output=("ioa_observe.entity.output",),
)
