"""Finds the declared protocols whose stored results do not come from their current revision."""

from collections.abc import Collection, Iterable, Mapping

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.formatting import pluralize
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared.evaluator import DeclaredDetector, DeclaredSkillDetector
from cognition_protocols.results.model import SessionResult
lazy from cognition_protocols.results.summary import SessionSummary


def list_stale_protocols(session: SessionSummary, catalog: Catalog) -> list[str]:
    """List the protocols that have a result of another revision, or that may now have one."""
    return sorted(
        name
        for name, revision in catalog.revisions.items()
        if session.revisions.get(name) != revision
        and (name in session.protocol_use.by_protocol or can_protocol_apply(name, session, catalog))
    )


def can_protocol_apply(protocol: str, session: SessionSummary, catalog: Catalog) -> bool:
    """Return whether the labels and skills of ``session`` allow a finding of ``protocol``."""
    detector = catalog.detectors.get(protocol)
    labels: Mapping[str, Collection[str]] = {
        **session.mixed_labels,
        **{key: [value] for key, value in session.labels.items()},
    }
    if not (isinstance(detector, DeclaredDetector) and detector.is_selected(labels)):
        return False
    return (
        not isinstance(detector, DeclaredSkillDetector)
        or not session.use_seen
        or any(detector.owns(skill.rpartition(":")[2]) for skill in session.skills)
    )


def mark_stale_protocols(result: SessionResult, catalog: Catalog) -> SessionResult:
    """Mark the stale protocols of a stored ``result`` in place, and return it."""
    if catalog.revisions and (
        names := list_stale_protocols(SessionSummary.from_result(result), catalog)
    ):
        result.stale, result.stale_protocols = True, names
        result.warnings += [
            CodedWarning(
                "ProtocolChanged",
                f"stale: the session was not analysed with the current revision of {name}",
            )
            for name in names
        ]
    return result


def exclude_stale_protocols(session: SessionSummary, catalog: Catalog) -> SessionSummary:
    """Return ``session`` without the runs of its stale protocols, whose use becomes unknown."""
    if not (names := list_stale_protocols(session, catalog)):
        return session
    return session.exclude_protocols(names)


def format_stale_counts(counts: Mapping[str, int]) -> Iterable[str]:
    """Return a warning for each item of ``counts``, which has the stale sessions by protocol."""
    return [
        CodedWarning(
            "ProtocolChanged",
            f"{pluralize(count, 'session')} left out of the results of {name}: "
            "not analysed with its current revision",
        )
        for name, count in sorted(counts.items())
    ]
