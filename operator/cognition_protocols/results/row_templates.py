"""Builds the part of a row that all sessions with the same outlines share; see ``row_facts``."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from cognition_protocols.evaluation import Scored
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared.evaluator import DeclaredSkillDetector
from cognition_protocols.results.model import ProtocolResult, SessionResult
from cognition_protocols.results.revisions import mark_stale_protocols
from cognition_protocols.results.row_facts import RowFacts, decode_outline
from cognition_protocols.results.rows import Row, RunRow, build_row_without_names

#: The name and ``used`` of some skills.
type SkillUses = tuple[tuple[str, bool | None], ...]


@lru_cache(1024)
def _parse_evaluation(data: bytes) -> tuple[str, ProtocolResult, list[str]]:
    """Return an outline's outcome, its run, and the names of its scored metrics."""
    outcome, fields = decode_outline(data)
    run = ProtocolResult.model_validate(fields)
    return outcome, run, [metric.name for metric in run.metrics if isinstance(metric, Scored)]


class RowTemplate(NamedTuple):
    """What the rows of sessions with the same outlines have in common."""

    #: Its id, labels, verdicts and numbers, except ``rulesPassed``, are placeholders. It has
    #: no ``RowNames``.
    row: Row
    #: The items of ``row["runs"]``, by protocol.
    runs: dict[str, RunRow]
    #: For each of ``RowFacts.evaluations``, the names of its ``values``.
    value_names: list[list[str]]
    #: The start of each verdict, and the index of the evaluation that has the rest, if any.
    verdicts: list[tuple[str, int | None]]


def create_skill_filter(catalog: Catalog) -> Callable[[bytes], SkillUses]:
    """Return a function from ``RowFacts.skills`` to the skills that declared protocols own."""
    detectors = [
        item for item in catalog.detectors.items() if isinstance(item, DeclaredSkillDetector)
    ]

    @cache
    def is_owned(skill: str) -> bool:
        return any(detector.owns(skill.rpartition(":")[2]) for detector in detectors)

    @cache
    def filter_skills(data: bytes) -> SkillUses:
        return tuple((name, used) for name, used in decode_outline(data) if is_owned(name))

    return filter_skills if detectors else lambda _: ()


def build_template(
    facts: RowFacts, label_pairs: Iterable[tuple[str, str]], skills: SkillUses, catalog: Catalog
) -> tuple[RowTemplate, SessionResult]:
    """Return the template, and the outline as a result.

    ``label_pairs`` and ``skills`` are those on which the scope of a declared protocol depends.
    """
    labels = defaultdict(list)
    for key, value in label_pairs:
        labels[key].append(value)
    has_warnings, fields = decode_outline(facts.outline)
    fields["skills"] = [{"name": name, "used": used} for name, used in skills]
    result = SessionResult.model_validate(
        fields | {"session_id": "", "mixed_labels": labels, "scores": facts.scores}
    )
    runs, outcomes, value_names = {run.name: run for run in result.protocols}, {}, []
    for evaluation in facts.evaluations:
        outcomes[evaluation.protocol], evaluated, names = _parse_evaluation(evaluation.outline)
        runs[evaluation.protocol].adopt_evaluation(evaluated)
        value_names.append(names)
    if facts.stale_protocols is None:
        result.sort_protocols()
        mark_stale_protocols(result, catalog)
    else:
        result.stale_protocols = list(facts.stale_protocols)
    result.stale = facts.has_session_changed or bool(result.stale_protocols)
    result.warnings = [""] if has_warnings or facts.is_incomplete or result.stale else []

    row = build_row_without_names(result, catalog, outcomes)
    indices = {evaluation.protocol: index for index, evaluation in enumerate(facts.evaluations)}
    # Without any protocol, the only verdict says so.
    protocols = [run["name"] for run in row["runs"]] + result.stale_protocols or [""]
    verdicts = list(zip(row["verdicts"], map(indices.get, protocols), strict=True))
    return RowTemplate(
        row, {run["name"]: run for run in row["runs"]}, value_names, verdicts
    ), result
