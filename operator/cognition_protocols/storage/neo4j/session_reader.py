"""Reads a session from the nodes that the platform's normaliser or ``load`` wrote.

Content is on State nodes, names are on Agent, LLM and Tool nodes, and an edge gives each call's
owner. Only the Session is looked up by index. Other nodes have no label in the patterns, so that
the planner cannot start from them.
"""

from collections.abc import AsyncIterable, Callable, Sequence
from functools import partial
from typing import Any, Self

import neo4j
from neo4j import AsyncTransaction
from pydantic import Field

from cognition_protocols.analysis.memory import Reservation
from cognition_protocols.analysis.store import Snapshot
from cognition_protocols.base.codes import restore_codes
from cognition_protocols.base.errors import AttemptError, SessionNotFound
from cognition_protocols.base.records import Record
from cognition_protocols.base.settings import Limits
from cognition_protocols.session import Call, LLMCall, Session, ToolCall, parse_context
from cognition_protocols.session.context import get_optional_fields
from cognition_protocols.session.masking import mask_session
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.neo4j import schema
from cognition_protocols.storage.neo4j.connection import fetch_rows
from cognition_protocols.storage.reports import VERDICTS_ADAPTER
from cognition_protocols.storage.upgrades import upgrade_warnings

SpanDict = dict[str, Any]
#: For the indexed name of an LLM node: Neo4j refuses index keys of over 8 kB.
MAX_MODEL_NAME_LENGTH = 1000


class Extras(Record):
    """The fields that the platform's nodes have no property for. Stored as JSON: only add keys."""

    resource: dict[str, str] = Field(default_factory=dict)
    labels: dict[str, str] = Field(default_factory=dict)
    mixed_labels: dict[str, list[str]] = Field(default_factory=dict)
    scores: dict[str, float] = Field(default_factory=dict, exclude_if=lambda scores: not scores)
    #: By kind of call and index: the session file's keys whose value is not the default.
    calls: dict[str, dict[int, SpanDict]] = Field(default_factory=dict)

    @classmethod
    def from_session(cls, session: Session) -> Self:
        kinds: dict[str, Sequence[Call]] = {
            "agent": session.agent_calls,
            "llm": session.llm_calls,
            "tool": session.tool_calls,
        }
        return cls(
            resource=session.resource,
            labels=session.labels,
            mixed_labels=session.mixed_labels,
            scores=session.scores,
            calls={
                kind: {
                    index: keys
                    for index, call in enumerate(calls)
                    if (keys := _get_extra_keys(call))
                }
                for kind, calls in kinds.items()
            },
        )

    def add_to(self, session_id: str, spans: dict[str, dict[str, SpanDict]]) -> None:
        """Add the stored keys to ``spans``, which is keyed by kind of call and node id."""
        prefix = schema.make_node_id(schema.LOADED_PREFIX, session_id)
        for kind, calls in self.calls.items():
            for index, keys in calls.items():
                spans[kind].get(schema.make_call_id(prefix, kind, index), {}).update(keys)


def _get_extra_keys(call: Call) -> SpanDict:
    keys: SpanDict = ({"failed": True} if call.failed else {}) | get_optional_fields(call)
    if isinstance(call, LLMCall):
        if len(call.model) > MAX_MODEL_NAME_LENGTH:
            keys["modelName"] = call.model
        if not call.prompt_is_whole:
            keys["promptIsWhole"] = False
        if call.omits_cache_writes:
            keys["promptOmitsCacheWrites"] = True
        if call.usage and call.usage.cache_write:
            keys["cacheWriteTokenCount"] = call.usage.cache_write
        if call.usage and call.usage.cache_write_1h:
            keys["cacheWrite1hTokenCount"] = call.usage.cache_write_1h
    return keys


_CONTENT = "| state.content]"
# The one-element list binds the text to a variable. Each use of the property would read the disk.
_CONTENT_OR_LENGTH = """| head([text IN [state.content] |
    CASE WHEN size(toStringOrNull(text)) > $longest THEN {length: size(text)} ELSE text END])]"""


def omit_long_texts(statement: str) -> str:
    """Rewrite ``statement`` to return only the length of a text longer than ``$longest``."""
    return statement.replace(_CONTENT, _CONTENT_OR_LENGTH)


class MemoryMeter:
    """Counts a session's memory while it is read. Without a reservation there is no limit."""

    def __init__(self, memory: Reservation | None) -> None:
        self._memory = memory
        self.parameters = {"longest": memory.max_text_length} if memory else {}
        if memory:
            memory.begin_read()

    def limit_text_length(self, statement: str) -> str:
        return omit_long_texts(statement) if self._memory else statement

    def try_reserve(self, *values: Any) -> bool:
        """Reserve memory for ``values``, and return whether it was granted."""
        if not self._memory:
            return True
        for value in values:
            if isinstance(value, dict):
                self._memory.skip_text(get_content_length(value))
        return self._memory.reserve_call(values)

    def finish(self) -> None:
        if self._memory:
            self._memory.end_read()


def get_content_length(content: Any) -> int:
    if isinstance(content, dict):
        return int(content["length"])
    return len(content) if isinstance(content, str) else 0


#: The reason and message with which analyses of ``session`` fail, or null. It no longer applies
#: once the platform has written calls of its own.
REFUSAL_EXPRESSION = f"""
head([(session)<-[:loadOf]-(own)
  WHERE all(id IN [(session)-[:hasMASCall]->(run) | run.id]
    WHERE id STARTS WITH '{schema.LOADED_PREFIX}:')
  | own.refusal])
"""

READ_SESSION = """
WITH datetime.realtime() AS now
MATCH (session:Session {id: $id})
RETURN
  now.epochSeconds * 1000000000 + now.nanosecond AS readAt,
  properties(session) AS properties,
  head([(session)-[:hasInitialState]->(state) | state.content]) AS input,
  head([(session)-[:hasFinalState]->(state) | state.content]) AS output,
  COUNT { (session)-[:hasMASCall]->()-[:hasAgentCall]->()-[:hasLLMCall|hasToolCall*0..1]->() }
    AS calls,
  [(session)<-[:evaluationOf]-(own) | [own.protocol, own.verdicts]] AS verdicts,
  head([(session)<-[:loadOf]-(own) | own.warnings]) AS warnings,
  head([(session)<-[:loadOf]-(own) | own.warningCodes]) AS warningCodes,
  head([(session)<-[:annotationOf]-(own) | own.annotations]) AS annotations,
  REFUSAL AS refusal,
  head([(session)-[:hasMASCall]->()<-[:extrasOf]-(own) | own.extras]) AS extras
""".replace("REFUSAL", REFUSAL_EXPRESSION)

# One row per call, so that neither Neo4j nor this process holds all of an oversized session.
_MATCH_CALLS = """
MATCH (:Session {id: $id})-[:hasMASCall]->()-[:hasAgentCall]->(turn)
WITH turn, head([(turn)-[:executesAgent]->(agent) | agent.name]) AS agent
UNWIND [turn] + [(turn)-[:hasLLMCall|hasToolCall]->(owned) | owned] AS call
"""
_CALL_COLUMNS = """
  CASE WHEN call = turn THEN 'agent' WHEN call:LLMCall THEN 'llm' ELSE 'tool' END,
  CASE WHEN call = turn THEN properties(call) ELSE call {.*, agentCallId: turn.id} END,
  agent,
  head([(call)-[edge:executesLLM|executesTool]->(used) |
    [used.name, coalesce(edge.provider, used.provider)]]),
  head([(call)-[:hasInitialState]->(state) | state.content]),
  head([(call)-[:hasFinalState]->(state) | state.content])
"""
READ_CALLS = f"{_MATCH_CALLS}RETURN{_CALL_COLUMNS}"
COLLECT_CALLS = f"{_MATCH_CALLS}WITH collect([{_CALL_COLUMNS}]) AS calls"
# The driver's cost per row exceeds our cost per call. So without a memory reservation, a long
# session is read in about this many rows.
_TARGET_ROW_COUNT = 200
_READ_CALLS_IN_BATCHES = f"""{_MATCH_CALLS}
WITH collect([turn, agent, call]) AS entries
UNWIND range(0, size(entries) - 1, $batch) AS first
RETURN COLLECT {{
  UNWIND entries[first..first + $batch] AS entry
  WITH entry[0] AS turn, entry[1] AS agent, entry[2] AS call
  RETURN [{_CALL_COLUMNS}]
}}
"""


def make_not_found_error(session_id: str) -> SessionNotFound:
    return SessionNotFound(f"session {session_id!r} is not in the graph")


async def read_session(
    tx: AsyncTransaction, session_id: str, limits: Limits, memory: Reservation | None = None
) -> Snapshot:
    return (await fetch_session(tx, session_id, limits, memory))()


async def fetch_session(
    tx: AsyncTransaction, session_id: str, limits: Limits, memory: Reservation | None = None
) -> Callable[..., Snapshot]:
    """Read the session's rows, and return ``_build_snapshot`` with those arguments bound.

    Building takes seconds for the largest sessions, so the caller may run it in a thread.
    """
    meter = MemoryMeter(memory)
    records = await fetch_rows(
        tx, meter.limit_text_length(READ_SESSION), id=session_id, **meter.parameters
    )
    if not records:
        raise make_not_found_error(session_id)
    session_row = records[0]
    if session_row["refusal"]:
        raise AttemptError(*session_row["refusal"], permanent=True)
    limits.check_session(session_id, calls=session_row["calls"], size=0)
    meter.try_reserve(session_row["input"], session_row["output"], session_row["extras"])

    # Keyed by id, since more than one path can lead to a call.
    spans: dict[str, dict[str, Any]] = {"agent": {}, "llm": {}, "tool": {}}
    size = 0
    calls: AsyncIterable[Sequence[Any]]
    if memory or session_row["calls"] < 2 * _TARGET_ROW_COUNT:
        calls = await tx.run(
            meter.limit_text_length(READ_CALLS), {"id": session_id, **meter.parameters}
        )
    else:
        batches = await tx.run(
            _READ_CALLS_IN_BATCHES, id=session_id, batch=session_row["calls"] // _TARGET_ROW_COUNT
        )
        calls = (call async for (batch,) in batches for call in batch)
    async for call in calls:
        _, span, _, _, input_text, output_text = call
        size += get_content_length(input_text) + get_content_length(output_text)
        limits.check_session(session_id, calls=0, size=size)
        if not meter.try_reserve(input_text, output_text, *span.values()):
            spans.clear()
            continue
        _add_span(spans, call)
    meter.finish()
    return partial(_build_snapshot, session_id, session_row, spans)


def parse_rows(
    session_id: str, session_row: neo4j.Record, calls: Sequence[Sequence[Any]], limits: Limits
) -> Snapshot:
    """Build a snapshot from a row of ``READ_SESSION``, and the calls of ``COLLECT_CALLS``."""
    size = sum(get_content_length(text) for call in calls for text in call[-2:])
    limits.check_session(session_id, calls=session_row["calls"], size=size)
    spans: dict[str, dict[str, Any]] = {"agent": {}, "llm": {}, "tool": {}}
    for call in calls:
        _add_span(spans, call)
    return _build_snapshot(session_id, session_row, spans)


def _add_span(spans: dict[str, dict[str, Any]], call: Sequence[Any]) -> None:
    kind, span, agent, name_and_provider, input_text, output_text = call
    span |= {"agentName": agent, "inputContent": input_text, "outputContent": output_text}
    if name_and_provider and kind == "llm":
        span["modelName"], span["provider"] = name_and_provider
    elif name_and_provider:
        span["toolName"] = name_and_provider[0]
    spans[kind][str(span.get("id", len(spans[kind])))] = span


def _build_snapshot(
    session_id: str,
    session_row: neo4j.Record,
    spans: dict[str, dict[str, Any]],
    *,
    with_annotations: bool = True,
) -> Snapshot:
    _prefer_platform_calls(session_id, spans)
    extras = Extras.model_validate_json(session_row["extras"] or "{}")
    extras.add_to(session_id, spans)
    # Ids order the calls that have the same start time; `load` numbers them.
    span_lists = {
        f"{kind}_spans": [
            by_id[key] for key in sorted(by_id) if not key.endswith(schema.PLACEHOLDER_SUFFIX)
        ]
        for kind, by_id in spans.items()
    }
    session = parse_context(
        {
            "session_id": session_id,
            "session": session_row["properties"],
            "resource": extras.resource,
            "labels": extras.labels,
            "scores": extras.scores,
            "input_text": session_row["input"],
            "output_text": session_row["output"],
            **span_lists,
        }
    )
    session.mixed_labels = extras.mixed_labels
    if with_annotations and session_row["annotations"]:
        Annotations.model_validate_json(session_row["annotations"]).apply_to_session(session)
    _reset_generated_names(session)
    warnings = restore_codes(session_row["warnings"] or [], session_row["warningCodes"])
    session.warnings += upgrade_warnings(warnings)
    return Snapshot(
        # The platform and earlier releases store content unmasked.
        session=mask_session(session),
        read_at=session_row["readAt"],
        verdicts={
            name: VERDICTS_ADAPTER.validate_json(stored) for name, stored in session_row["verdicts"]
        },
    )


def _prefer_platform_calls(session_id: str, spans: dict[str, dict[str, Any]]) -> None:
    """Drop our calls if the platform has written the session too, so that none counts twice."""
    prefix = schema.make_node_id(schema.LOADED_PREFIX, session_id)
    if not all(key.startswith(prefix) for key in spans["agent"]):
        for kind, by_id in spans.items():
            spans[kind] = {key: span for key, span in by_id.items() if not key.startswith(prefix)}


def _reset_generated_names(session: Session) -> None:
    """Reset the span ids and tool names that were taken from the ids and captions of our nodes."""
    prefix = schema.make_node_id(schema.LOADED_PREFIX, session.id)
    for call in session.calls:
        if str(call.properties.get("id")).startswith(prefix):
            call.span_id = call.properties.get("spanId", "")
            if isinstance(call, ToolCall):
                call.name = call.properties.get("toolName", "")
