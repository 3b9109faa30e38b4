"""Nests calls under their turn, and turns under the call that delegated them."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from cognition_protocols.session import AgentCall, Call, LLMCall, ToolCall

# A deeper call becomes a sibling of its parent. This bounds the cost of summing nested calls.
_MAX_DEPTH = 16


class CallTree:
    """Identifies each call by its position in ``calls``."""

    def __init__(self, calls: Sequence[Call], timed_count: int, callees: Mapping[str, str]) -> None:
        """The first ``timed_count`` of ``calls`` are sorted by start time, and the rest have none.

        ``callees`` maps the span id of each delegation to the agent that received it.
        """
        children: dict[int | None, list[int]] = defaultdict(list)
        for position, parent in enumerate(_iter_parents(calls, timed_count, callees)):
            children[parent].append(position)
        self.parents: list[int | None] = [None] * len(calls)
        self.depths = [0] * len(calls)
        #: The positions in depth-first order, and the index of each position in that order.
        self.order: list[int] = []
        self.ranks = [-1] * len(calls)
        # Calls whose parents form a cycle are not reachable from a root.
        for root in (*children[None], *range(len(calls))):
            if len(self.order) == len(calls):
                break
            stack: list[tuple[int, int | None]] = [(root, None)]
            while stack:
                position, parent = stack.pop()
                if self.ranks[position] < 0:
                    self._add_call(position, parent)
                    if position in children:
                        stack += [(child, position) for child in reversed(children[position])]

    def _add_call(self, position: int, parent: int | None) -> None:
        if parent is not None and self.depths[parent] == _MAX_DEPTH:
            parent = self.parents[parent]
        self.parents[position] = parent
        self.depths[position] = 0 if parent is None else self.depths[parent] + 1
        self.ranks[position] = len(self.order)
        self.order.append(position)

    def iter_descendants(self, position: int) -> Iterator[int]:
        for rank in range(self.ranks[position] + 1, len(self.order)):
            if self.depths[self.order[rank]] <= self.depths[position]:
                return
            yield self.order[rank]


def _iter_parents(
    calls: Sequence[Call], timed_count: int, callees: Mapping[str, str]
) -> Iterator[int | None]:
    """Yield each call's recorded parent or, if that is missing or too broad, the enclosing call."""
    turns, delegations, positions_by_agent = defaultdict(list), defaultdict(list), defaultdict(list)
    for position, call in enumerate(calls[:timed_count]):
        positions_by_agent[call.agent].append(position)
        if isinstance(call, AgentCall):
            turns[call.agent].append(position)
        elif call.span_id in callees:
            delegations[callees[call.span_id]].append(position)
    enclosing_turns: dict[int, int] = {}
    enclosing_delegations: dict[int, int] = {}
    for agent, positions in positions_by_agent.items():
        enclosing_turns.update(_iter_enclosing(calls, turns[agent], positions))
        enclosing_delegations.update(_iter_enclosing(calls, delegations[agent], positions))

    containers = {
        call.span_id: position
        for position, call in enumerate(calls)
        if not isinstance(call, LLMCall)
    }
    for position, call in enumerate(calls):
        recorded = containers.get(call.parent_span_id)
        parent = None if recorded is None else calls[recorded]
        if isinstance(parent, ToolCall) or (parent and parent.agent == call.agent):
            yield recorded
        elif position in enclosing_turns and not isinstance(call, AgentCall):
            yield enclosing_turns[position]
        else:
            yield enclosing_delegations.get(position, recorded)


def _iter_enclosing(
    calls: Sequence[Call], containers: Sequence[int], positions: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Pair each of ``positions`` with the one of ``containers`` that runs when it starts.

    A call that starts while several run is omitted, because its container is unknown.
    """
    running: list[tuple[float, int]] = []
    index = 0
    for position in positions if containers else ():
        start = calls[position].start
        while index < len(containers) and calls[containers[index]].start <= start:
            container = calls[containers[index]]
            end = container.end
            if end == container.start and isinstance(container, AgentCall):
                # A turn with no recorded end lasts until the next one.
                has_next = index + 1 < len(containers)
                end = calls[containers[index + 1]].start if has_next else math.inf
            heapq.heappush(running, (end, containers[index]))
            index += 1
        while running and (running[0][0] < start or (running[0][0] == start and len(running) > 1)):
            heapq.heappop(running)
        if len(running) == 1 and running[0][1] != position:
            yield position, running[0][1]
