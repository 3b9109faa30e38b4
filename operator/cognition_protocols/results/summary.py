"""The projection of a result that comparisons read: labels and numbers, and no text.

A store can read it several times as fast as a ``SessionResult``.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import msgspec

from cognition_protocols.base.records import Record
from cognition_protocols.evaluation.profile import get_scored_values, list_not_applicable
from cognition_protocols.results.model import Counts, Failure, ProtocolUse, SessionResult


class _PartialProtocol(msgspec.Struct, rename="camel"):
    name: str
    revision: str | None = None
    activated: bool = False
    agents_uncertain: tuple[str, ...] = ()


class _PartialSkill(msgspec.Struct):
    name: str
    used: bool | None = None
    version: str | None = None


class PartialResult(msgspec.Struct, rename="camel"):
    """The keys of a stored ``SessionResult`` that a summary needs.

    msgspec skips the other keys without decoding them, which pydantic cannot.
    """

    labels: dict[str, str] = msgspec.field(default_factory=dict)
    mixed_labels: dict[str, list[str]] = msgspec.field(default_factory=dict)
    scores: dict[str, float] = msgspec.field(default_factory=dict)
    score_notes: Mapping[str, str] = frozendict()
    counts: Counts = msgspec.field(default_factory=Counts)
    protocols: tuple[_PartialProtocol, ...] = ()
    revisions: dict[str, str] = msgspec.field(default_factory=dict)
    failures: tuple[Failure, ...] = ()
    skills: tuple[_PartialSkill, ...] | None = None
    use_seen: bool | None = None
    caveats: Sequence[str] = ()
    warnings: tuple[str, ...] = ()
    warning_codes: tuple[str, ...] | None = None


def _validate_record(record_type: type[Record], value: object) -> Record:
    return record_type.model_validate(value)


decode_partial_result = msgspec.json.Decoder(PartialResult, dec_hook=_validate_record).decode


class RunSummary(NamedTuple):
    """One protocol that was activated."""

    protocol: str
    finished: bool | None
    #: The values of the scored metrics.
    values: Mapping[str, float]
    #: The metrics that have no value because they do not apply, as opposed to an unknown value.
    not_applicable: Sequence[str] = ()


class SkillSummary(NamedTuple):
    used: bool | None
    version: str | None


class SessionSummary(NamedTuple):
    session_id: str
    labels: Mapping[str, str]
    counts: Counts
    protocol_use: ProtocolUse
    runs: Sequence[RunSummary]
    #: Whether the session has changed since its analysis.
    stale: bool = False
    caveats: Sequence[str] = ()
    #: The PATH argument that the session was read from, when grouping or pairing by path.
    path: str | None = None
    scores: Mapping[str, float] = frozendict()
    skills: Mapping[str, SkillSummary] = frozendict()
    #: Whether a skill that is not among ``skills`` is known to be unused.
    use_seen: bool | None = None
    #: A Unix timestamp.
    start_time: float | None = None
    mixed_labels: Mapping[str, Sequence[str]] = frozendict()
    #: By declared protocol. ``None`` if its detection and evaluation have different revisions.
    revisions: Mapping[str, str | None] = frozendict()
    #: The protocols that ``exclude_protocols`` has removed.
    stale_protocols: Sequence[str] = ()

    def exclude_protocols(self, names: Sequence[str]) -> Self:
        """Return a copy without the runs of the stale protocols ``names``. Their use is unknown."""
        by_protocol = {**self.protocol_use.by_protocol, **dict.fromkeys(names)}
        return self._replace(
            protocol_use=self.protocol_use._replace(by_protocol=by_protocol),
            runs=[run for run in self.runs if run.protocol not in names],
            stale_protocols=names,
        )

    @classmethod
    def from_result(cls, result: SessionResult) -> Self:
        runs = [
            RunSummary(run.name, run.finished, get_scored_values(run), list_not_applicable(run))
            for run in result.protocols
            if run.activated
        ]
        summary = cls.from_detection(
            result.session_id,
            result,
            result.protocol_use,
            runs,
            {run.name: run.revision for run in result.protocols},
            stale=result.has_session_changed,
            start_time=result.start_time.timestamp() if result.start_time else None,
        )
        names = result.stale_protocols
        return summary.exclude_protocols(names) if names else summary

    @classmethod
    def from_detection(
        cls,
        session_id: str,
        detection: SessionResult | PartialResult,
        protocol_use: ProtocolUse,
        runs: Sequence[RunSummary],
        evaluated_revisions: Mapping[str, str | None],
        *,
        stale: bool,
        start_time: float | None,
    ) -> Self:
        """Join ``detection`` with the parts of a result that a store keeps apart from it."""
        revisions: dict[str, str | None] = {**detection.revisions}
        for name, revision in evaluated_revisions.items():
            if revisions.get(name) != revision:
                revisions[name] = None
        return cls(
            session_id=session_id,
            labels=detection.labels,
            counts=detection.counts,
            protocol_use=protocol_use,
            runs=runs,
            stale=stale,
            caveats=detection.caveats,
            scores=detection.scores,
            skills={
                skill.name: SkillSummary(skill.used, skill.version)
                for skill in detection.skills or ()
            },
            use_seen=detection.use_seen,
            start_time=start_time,
            mixed_labels=detection.mixed_labels,
            revisions=revisions,
        )


type OnSummary = Callable[[SessionSummary], None]
