"""Selects and reads stored results, and the protocol definitions that they were made with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from sqlite3 import Connection

from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.results.filters import SAMPLE_SIZE, FilterDiagnostics, Selection
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.revisions import exclude_stale_protocols, mark_stale_protocols
from cognition_protocols.results.row_facts import RowFacts, decode_row_facts
from cognition_protocols.results.summary import OnSummary
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.model import VersionUpdate
from cognition_protocols.storage.reports import mark_stale
from cognition_protocols.storage.sqlite.analysis_queue import enqueue_reanalyses
from cognition_protocols.storage.sqlite.database import (
    IN_ARRAY,
    fetch_column,
    fetch_value,
    to_json_array,
)
from cognition_protocols.storage.sqlite.results import parse_summary, read_last_result

_HAS_FACET = f"""EXISTS (
  SELECT 1 FROM facets
  WHERE facets.session_id = results.session_id AND kind = ? AND key = ? AND value {IN_ARRAY})"""


def build_condition(selection: Selection) -> tuple[str, list[object]]:
    """Return ``selection`` as a condition on the table ``results``, and its parameters."""
    conditions: list[tuple[str, *tuple[object, ...]]] = [("TRUE",)]
    if selection.sessions:
        conditions.append((f"results.session_id {IN_ARRAY}", to_json_array(selection.sessions)))
    if selection.since:
        conditions.append(("start_time >= ?", selection.since.timestamp()))
    if selection.until:
        conditions.append(("start_time < ?", selection.until.timestamp()))
    if selection.agents:
        conditions.append((_HAS_FACET, "agent", "", to_json_array(selection.agents)))
    if selection.protocols:
        names = to_json_array(map(str.lower, selection.protocols))
        conditions.append((_HAS_FACET, "protocol", "", names))
    for key, values in selection.labels.items():
        conditions.append((_HAS_FACET, "label", key, to_json_array(values)))
    return (
        " AND ".join(condition[0] for condition in conditions),
        [parameter for condition in conditions for parameter in condition[1:]],
    )


def count_results(db: Connection, selection: Selection) -> int:
    condition, parameters = build_condition(selection)
    return int(fetch_value(db, f"SELECT count(*) FROM results WHERE {condition}", *parameters))


def read_page(
    db: Connection, selection: Selection, after: str, limit: int, catalog: Catalog
) -> list[SessionResult]:
    condition, parameters = build_condition(selection)
    # SQLite compares UTF-8 bytes, which sort as Python's code points do.
    rows = db.execute(
        f"SELECT session_id, is_stale FROM results WHERE {condition} AND session_id > ? "
        "ORDER BY session_id LIMIT ?",
        [*parameters, after, limit],
    )
    return [
        mark_stale_protocols(mark_stale(result) if is_stale else result, catalog)
        for session_id, is_stale in rows
        if (result := read_last_result(db, session_id, as_report=True))
    ]


def scan_summaries(
    db: Connection,
    selection: Selection,
    catalog: Catalog,
    add: OnSummary,
    metrics: Sequence[str] | None = None,
) -> None:
    """Ignore ``metrics``, since a summary is stored as one value."""
    condition, parameters = build_condition(selection)
    for row in db.execute(f"SELECT summary, is_stale FROM results WHERE {condition}", parameters):
        add(exclude_stale_protocols(parse_summary(*row), catalog))


def scan_detections(
    db: Connection, selection: Selection, add: Callable[[SessionResult], None]
) -> None:
    condition, parameters = build_condition(selection)
    for text, annotations in db.execute(
        "SELECT result, annotations FROM results JOIN detections USING (session_id) "
        f"LEFT JOIN annotations USING (session_id) WHERE {condition}",
        parameters,
    ):
        result = SessionResult.model_validate_json(text)
        if annotations:
            Annotations.model_validate_json(annotations).apply_to_result(result)
        add(result)


def read_row_facts(db: Connection, versions: Mapping[str, object]) -> dict[str, RowFacts]:
    rows = db.execute(
        "SELECT session_id, data, is_stale FROM results JOIN row_facts USING (session_id) "
        f"WHERE session_id {IN_ARRAY}",
        [to_json_array(versions)],
    )
    return {
        session_id: facts
        for session_id, data, is_stale in rows
        if (facts := decode_row_facts(data, bool(is_stale)))
    }


def diagnose_filter(db: Connection, diagnostics: FilterDiagnostics) -> None:
    selection = diagnostics.selection
    for key, requested in selection.labels.items():
        if values := _find_facet_values(db, "label", key, requested):
            diagnostics.labels[key] = values
    if selection.labels.keys() - diagnostics.labels.keys():
        statement = "SELECT DISTINCT key FROM facets WHERE kind = 'label' LIMIT ?"
        for key in fetch_column(db, statement, SAMPLE_SIZE):
            diagnostics.labels.setdefault(key, set())
    if names := set(map(str.lower, selection.protocols)) - diagnostics.protocols:
        diagnostics.protocols |= _find_facet_values(db, "protocol", "", names)
    if selection.has_time_range and not selection.sessions:
        statement = "SELECT count(*) FROM results WHERE start_time IS NULL"
        diagnostics.undated_count = fetch_value(db, statement)


def _find_facet_values(db: Connection, kind: str, key: str, requested: Iterable[str]) -> set[str]:
    """Return those of ``requested`` that exist, and a sample of all values."""
    statement = "SELECT DISTINCT value FROM facets WHERE kind = ? AND key = ?"
    return {
        *fetch_column(db, f"{statement} AND value {IN_ARRAY}", kind, key, to_json_array(requested)),
        *fetch_column(db, f"{statement} LIMIT ?", kind, key, SAMPLE_SIZE),
    }


class VersionPoller:
    """Reads the versions above the last one seen, or all after a session has been deleted."""

    def __init__(self) -> None:
        self._last_version = 0
        self._known_ids: set[str] = set()

    def poll(self, db: Connection) -> VersionUpdate:
        versions = self._read_new_versions(db)
        is_complete = not self._known_ids
        self._known_ids.update(versions)
        if len(self._known_ids) != fetch_value(db, "SELECT count(*) FROM results"):
            self._last_version = 0
            versions, is_complete = self._read_new_versions(db), True
            self._known_ids = set(versions)
        self._last_version = max(versions.values(), default=self._last_version)
        return VersionUpdate(dict(versions), is_complete)

    def _read_new_versions(self, db: Connection) -> dict[str, int]:
        # The unary plus keeps the planner from scanning the index of start times.
        statement = "SELECT session_id, version FROM results WHERE version > ? ORDER BY +start_time"
        return dict(db.execute(statement, [self._last_version]).fetchall())


def read_definitions(db: Connection, *, deleted: bool = False) -> list[ProtocolDefinition]:
    texts = fetch_column(
        db, "SELECT definition FROM definitions WHERE is_deleted = ? ORDER BY name", deleted
    )
    return list(map(ProtocolDefinition.model_validate_json, texts))


def replace_definitions(db: Connection, definitions: Iterable[ProtocolDefinition]) -> None:
    """Also enqueue all sessions, if a definition is new, changed or removed."""
    revisions = {definition.name: definition.revision for definition in read_definitions(db)}
    definitions = list(definitions)
    if revisions != {definition.name: definition.revision for definition in definitions}:
        enqueue_reanalyses(db)
    db.execute("UPDATE definitions SET is_deleted = TRUE")
    db.executemany(
        "REPLACE INTO definitions VALUES (?, ?, FALSE)",
        [(definition.name, definition.model_dump_json()) for definition in definitions],
    )
