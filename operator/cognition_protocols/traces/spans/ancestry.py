"""Finds the agent of each call, from its ancestors or else from its LangGraph node."""

from collections.abc import Callable

from cognition_protocols.session.payloads import decode_payload, to_object, to_text
from cognition_protocols.traces.spans.conventions import CONVENTIONS_BY_NAME, langfuse
from cognition_protocols.traces.spans.model import Kind, Span, SpanKey, Step

# The attribute prefixes under which instrumentations store LangChain's metadata.
_PREFIXES = ("langsmith.metadata", "traceloop.association.properties", langfuse.METADATA)
# These nodes are the steps of one agent's loop. Middleware nodes have a dot in their name.
_LOOP_NODES = frozenset({"agent", "model", "model_request", "call_model", "tools", "tool_node"})
# The name of a graph that was given none.
_DEFAULT_GRAPH_NAME = "LangGraph"


def get_metadata(span: Span, key: str) -> str:
    if value := span.get_text(*(f"{prefix}.{key}" for prefix in _PREFIXES)):
        return to_text(decode_payload(value))
    return to_text(span.metadata.get(key)) if "metadata" in span.attributes else ""


def find_graph_node(span: Span) -> str:
    """Return the innermost node around ``span`` that is not a step of an agent's loop, if any."""
    if not (node := get_metadata(span, "langgraph_node")):
        return ""
    # The namespace is `outer:<id>|inner:<id>`.
    path = [
        part.partition(":")[0] for part in get_metadata(span, "langgraph_checkpoint_ns").split("|")
    ]
    names = (name for name in reversed([*path, node]) if name not in _LOOP_NODES)
    return next((name for name in names if name and "." not in name), "")


def assign_agents_by_node(calls: list[Step]) -> None:
    """Name the agent of each unnamed model or tool call in ``calls``, which are sorted by start.

    A node is an agent if it calls a model. A tool that runs in another node belongs to the agent
    whose model call preceded it in the trace.
    """
    agents = {call.graph_node for call in calls if call.kind is Kind.LLM} - {""}
    if not agents:
        return
    latest_agents: dict[str, str] = {}
    for call in calls:
        trace = call.key[0]
        if call.agent in ("", _DEFAULT_GRAPH_NAME) and call.kind is not Kind.AGENT:
            if call.graph_node in agents:
                call.agent = call.graph_node
            elif call.kind is Kind.TOOL:
                call.agent = latest_agents.get(trace) or call.agent
        if call.kind is Kind.LLM:
            latest_agents[trace] = call.agent


def assign_agents(steps: dict[SpanKey, Step], calls: list[Step]) -> None:
    """Give each call without an agent the agent of its nearest ancestor that has one."""
    names = {call.agent for call in calls if call.kind is Kind.AGENT}
    for call in calls:
        if not call.agent and call.agent_hint in names:
            call.agent = call.agent_hint
    _assign_agents_by_thread(steps)
    coworkers = _find_coworkers(calls, names)
    owners = find_nearest_ancestors(
        steps, calls, lambda step: bool(step.agent) or step in coworkers
    )
    for call, owner in owners.items():
        call.agent = call.agent or coworkers.get(owner, owner.agent)
    assign_agents_by_node(calls)
    for call in calls:
        call.agent = call.agent or CONVENTIONS_BY_NAME[call.convention].default_agent


def _find_coworkers(calls: list[Step], names: set[str]) -> dict[Step, str]:
    """Map each of CrewAI's delegation calls to its callee, which gets no agent span."""
    # CrewAI ignores the case of the role that the model passes.
    roles = {name.casefold(): name for name in sorted(names)}
    return {
        call: roles.setdefault(role.casefold(), role)
        for call in calls
        if call.kind is Kind.TOOL and call.name.endswith("coworker")
        if (role := to_text(to_object(decode_payload(call.input)).get("coworker")).strip())
    }


def _assign_agents_by_thread(steps: dict[SpanKey, Step]) -> None:
    """Give each step the agent name from any step of its thread, or else a subagent's thread id."""
    threaded = sorted(
        (step for step in steps.values() if step.thread),
        key=lambda step: (step.start, -step.end, step.key),
    )
    names = {step.thread: step.agent for step in reversed(threaded) if step.agent}
    for step in threaded:
        fallback_name = "" if step.thread == threaded[0].thread else step.thread
        step.agent = step.agent or names.get(step.thread, fallback_name)


def find_nearest_ancestors(
    steps: dict[SpanKey, Step], calls: list[Step], predicate: Callable[[Step], bool]
) -> dict[Step, Step]:
    """Map each call to its nearest ancestor that satisfies ``predicate``, in linear time."""
    ancestors: dict[Step, Step | None] = {}
    for call in calls:
        path = [call]
        ancestors[call] = None
        ancestor = steps.get(call.parent)
        while ancestor and not predicate(ancestor):
            if ancestor in ancestors:
                ancestor = ancestors[ancestor]
                break
            path.append(ancestor)
            ancestors[ancestor] = None
            ancestor = steps.get(ancestor.parent)
        ancestors.update(dict.fromkeys(path, ancestor))
    # A cycle of parent links would hide its calls, so break each cycle at one link.
    result = {call: ancestor for call in calls if (ancestor := ancestors[call])}
    visited: dict[Step, Step] = {}
    for call in calls:
        step: Step | None = call
        while step and step not in visited:
            visited[step] = call
            step = result.get(step)
        if step and visited[step] is call:
            result.pop(step, None)
    return result
