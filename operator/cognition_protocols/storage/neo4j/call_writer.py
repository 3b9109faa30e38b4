"""Writes a session and its calls as the platform's nodes and edges."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from neo4j import AsyncTransaction

from cognition_protocols.analysis.labels import LabelSettings, compute_labels
from cognition_protocols.base.codes import list_codes
from cognition_protocols.base.errors import InputError
from cognition_protocols.results.filters import list_label_pairs
from cognition_protocols.session import UNKNOWN_AGENT, AgentCall, Call, LLMCall, Session, ToolCall
from cognition_protocols.session.context import NO_CONTENT
from cognition_protocols.session.model import Usage
from cognition_protocols.storage.neo4j import filters, schema
from cognition_protocols.storage.neo4j.connection import fetch_rows
from cognition_protocols.storage.neo4j.schema import SHARED_LABELS
from cognition_protocols.storage.neo4j.session_reader import (
    MAX_MODEL_NAME_LENGTH,
    Extras,
)

_BATCH_BYTES = 8 << 20
_BATCH_CALLS = 2000
_APPLICATION = "loaded-sessions"
_SHARED_KEYS = {shared.label: shared.key for shared in SHARED_LABELS}
#: Optional properties of the platform's LLMCall that a session file may give.
_LLM_PROPERTIES = {"temperature": float, "finishReason": str, "responseId": str}

# Writing to the marker locks it, which serialises loads of one session.
_UPDATE_MARKER = """
MERGE (marker:CognitionLoad {id: $marker})
SET marker.warnings = $warnings, marker.warningCodes = $warningCodes,
  marker.extras = $extras, marker.agents = $agents
WITH marker, marker.fingerprint = $fingerprint AND marker.refusal IS NULL AS isSame
SET marker.fingerprint = $fingerprint
WITH marker, isSame
MATCH (session:Session {id: $session})
RETURN isSame, EXISTS { (marker)-[:loadOf]->(session) }
  AND NOT EXISTS { (session)-[:hasMASCall]->(call) WHERE NOT call.id STARTS WITH $prefix } AS ours
"""

_DELETE_CALLS = """
MATCH (session:Session {id: $session})
FOREACH (own IN [(session)<-[:detectionOf]-(own) | own] | SET own.complete = false)
WITH session
MATCH (session)-[:hasMASCall|hasAgentCall|hasLLMCall|hasToolCall|hasInitialState|hasFinalState*..4]
  ->(node)
WHERE node.id STARTS WITH $prefix
WITH DISTINCT node
DETACH DELETE node
"""

_CREATE_STATES = """
FOREACH (state IN row.initial | CREATE (node)-[:hasInitialState]->(s:State) SET s = state)
FOREACH (state IN row.final | CREATE (node)-[:hasFinalState]->(s:State) SET s = state)
"""

_CREATE_SESSION = f"""
WITH $row AS row
MATCH (marker:CognitionLoad {{id: $marker}})
MERGE (application:MAS {{id: $application}}) ON CREATE SET application.name = $application
WITH row, marker, application LIMIT 1
MERGE (node:Session {{id: row.node.id}})
SET node += row.node
// Merging an edge would lock the shared MAS node, and serialise all loads.
FOREACH (_ IN CASE WHEN $isNew THEN [1] ELSE [] END |
  CREATE (marker)-[:loadOf]->(node)-[:executesSession]->(application))
CREATE (node)-[:hasMASCall]->(run:MASCall) SET run = $run
// Replacing the calls deletes this edge, so extras never describe another load's calls.
CREATE (marker)-[:extrasOf]->(run)
{_CREATE_STATES}
WITH marker AS own, node AS session, run
{filters.WRITE_LABELS}
RETURN elementId(run)
"""

# ``kind`` and ``key`` are constants of this module, never users' text.
_CREATE_CALLS = """
UNWIND $rows AS row
MATCH (owner) WHERE elementId(owner) = row.owner
CREATE (owner)-[:has{kind}Call]->(node:{kind}Call) SET node = row.node
{states}
WITH row, node
CALL (row, node) {{
  UNWIND row.used AS properties
  MERGE (used:{kind} {{{key}: properties.{key}}}) ON CREATE SET used = properties
  WITH node, used, properties LIMIT 1
  // An LLM node represents every provider of its model, and the platform overwrites its provider.
  CREATE (node)-[edge:executes{kind}]->(used) SET edge.provider = properties.provider
}}
RETURN row.index, elementId(node)
"""


class CallWriter:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._prefix = schema.make_node_id(schema.LOADED_PREFIX, session.id)

    async def write(self, tx: AsyncTransaction, fingerprint: str) -> bool:
        """Replace the session's calls, and return whether ``fingerprint`` has changed."""
        session, marker = self._session, schema.make_marker_id(self._session.id)
        session_parameters = {"session": session.id, "prefix": self._prefix}
        marker_properties = {
            "warnings": list(map(str, session.warnings)),
            "warningCodes": list_codes(session.warnings),
            "extras": Extras.from_session(session).model_dump_json(),
            "agents": session.agents,
            "fingerprint": fingerprint,
        }
        existing = await fetch_rows(
            tx, _UPDATE_MARKER, marker=marker, **marker_properties, **session_parameters
        )
        if not all(row["ours"] for row in existing):
            raise InputError(
                f"session {session.id!r} was written by the platform, so it is not modified"
            )
        if existing:
            await fetch_rows(tx, _DELETE_CALLS, **session_parameters)

        session_call = Call(
            start=session.start or 0.0,
            end=max((call.end for call in session.calls), default=0.0),
            input=session.input_text,
            output=session.output_text,
        )
        row = self._build_row(session_call, f"{self._prefix}:session", "Session")
        run = row["node"] | {"id": f"{self._prefix}:run", "name": "MAS call"}
        row["node"]["id"] = session.id
        labelling = compute_labels(session, LabelSettings.load().attributes)
        created = await fetch_rows(
            tx,
            _CREATE_SESSION,
            row=row,
            run=run,
            marker=marker,
            application=_APPLICATION,
            isNew=not existing,
            labels=list_label_pairs(labelling.labels, labelling.mixed_labels),
        )

        owners = _CallOwners(session)
        turns = await self._write_calls(
            tx, "Agent", [(turn, created[0][0]) for turn in owners.turns]
        )
        await self._write_calls(
            tx, "LLM", [(call, turns[owners.find_owner(call)]) for call in session.llm_calls]
        )
        await self._write_calls(
            tx, "Tool", [(call, turns[owners.find_owner(call)]) for call in session.tool_calls]
        )
        return not any(row["isSame"] for row in existing)

    async def _write_calls(
        self, tx: AsyncTransaction, kind: str, calls_with_owners: list[tuple[Call, str]]
    ) -> dict[Call, str]:
        """Create calls beneath their owners, and return the element id of each."""
        statement = _CREATE_CALLS.format(kind=kind, key=_SHARED_KEYS[kind], states=_CREATE_STATES)
        return {
            calls_with_owners[index][0]: element
            for batch in self._iter_batches(kind, calls_with_owners)
            for index, element in await fetch_rows(tx, statement, rows=batch)
        }

    def _iter_batches(
        self, kind: str, calls_with_owners: list[tuple[Call, str]]
    ) -> Iterator[list[dict[str, Any]]]:
        batch: list[dict[str, Any]] = []
        size = 0
        for index, (call, owner) in enumerate(calls_with_owners):
            node_id = schema.make_call_id(self._prefix, kind.lower(), index)
            if isinstance(call, _PlaceholderAgentCall):
                node_id += schema.PLACEHOLDER_SUFFIX
            shared_node = _build_shared_node(call)
            caption = (
                f"{kind} call ({shared_node['name']}) {call.span_id}"
                if shared_node
                else f"{kind} call"
            )
            row = self._build_row(call, node_id, caption)
            batch.append(
                row | {"index": index, "owner": owner, "used": [shared_node] if shared_node else []}
            )
            size += len(call.input or "") + len(call.output or "")
            if size >= _BATCH_BYTES or len(batch) >= _BATCH_CALLS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _build_row(self, call: Call, node_id: str, caption: str) -> dict[str, Any]:
        def build_states(side: str, text: str | None) -> list[dict[str, str]]:
            content = text or NO_CONTENT
            return [{"id": f"{node_id}:{side}", "sessionId": self._session.id, "content": content}]

        node = {
            "id": node_id,
            "name": caption,
            "sessionId": self._session.id,
            "spanId": call.span_id,
            "parentSpanId": call.parent_span_id,
            "startTime": float(call.start),
            "endTime": float(call.end),
            "duration": (call.end - call.start) * 1000.0,
            "success": call.success,
        }
        return {
            "node": node | _build_llm_properties(call) if isinstance(call, LLMCall) else node,
            "initial": build_states("initial", call.input),
            "final": [] if call.output is None else build_states("final", call.output),
        }


def _build_llm_properties(call: LLMCall) -> dict[str, Any]:
    usage = call.usage or Usage(0)
    return {
        "promptTokenCount": usage.prompt,
        "completionTokenCount": usage.completion,
        "totalTokenCount": usage.total,
        "cacheReadTokenCount": usage.cache_read,
    } | {
        key: call.properties[key]
        for key, kind in _LLM_PROPERTIES.items()
        if isinstance(call.properties.get(key), kind)
    }


def _build_shared_node(call: Call) -> dict[str, str] | None:
    """Return the properties of the shared Agent, LLM or Tool node of ``call``, if it has a name."""
    if isinstance(call, LLMCall):
        node = {"name": call.model[:MAX_MODEL_NAME_LENGTH], "provider": call.provider}
    elif isinstance(call, ToolCall):
        node = {"name": call.name}
    else:
        node = {"name": "" if call.agent == UNKNOWN_AGENT else call.agent}
    return (
        node | {"id": schema.make_node_id(schema.LOADED_PREFIX, *node.values())}
        if any(node.values())
        else None
    )


class _PlaceholderAgentCall(AgentCall):
    """Owns the calls of an agent that has no AgentCall, since calls are only read through one."""


class _CallOwners:
    """Chooses the AgentCall that owns each model call and tool call."""

    def __init__(self, session: Session) -> None:
        self._by_span = {(turn.agent, turn.span_id): turn for turn in session.agent_calls}
        self._by_agent: dict[str, list[AgentCall]] = {}
        for turn in session.agent_calls:
            self._by_agent.setdefault(turn.agent, []).append(turn)
        self.turns = list(session.agent_calls)
        for call in session.calls:
            if call.agent not in self._by_agent:
                self.turns.append(
                    _PlaceholderAgentCall(agent=call.agent, start=call.start, end=call.end)
                )
                self._by_agent[call.agent] = self.turns[-1:]

    def find_owner(self, call: Call) -> AgentCall:
        """Return the parent of ``call`` if it is its agent's turn, else the last earlier turn."""
        if call.parent_span_id and (parent := self._by_span.get((call.agent, call.parent_span_id))):
            return parent
        turns = self._by_agent[call.agent]
        return turns[max(bisect_right(turns, call.start, key=lambda turn: turn.start) - 1, 0)]
