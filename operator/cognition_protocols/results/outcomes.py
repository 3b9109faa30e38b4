"""The outcome of a protocol in a session: as the key of a funnel stage, and as a sentence."""

import logging
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from cognition_protocols.evaluation.profile import Ending, ProtocolProfile, Tone
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import ProtocolResult, SessionResult

logger = logging.getLogger(__name__)


class Stage(NamedTuple):
    """A stage of the funnel, which also serves as a filter."""

    title: str
    #: The level of indentation.
    depth: int
    tone: Tone
    #: The outcomes that this stage counts: its key, and the keys of its nested stages. The stage
    #: ``enabled`` instead counts the runs that are ``enabled``, whatever their outcome.
    outcomes: list[str]
    phrase: str


_stages_by_type: dict[type[ProtocolProfile], dict[str, Stage]] = {}


def get_stages(profile: ProtocolProfile) -> dict[str, Stage]:
    """Return the funnel of a profile, by key and in the order of display."""
    if type(profile) not in _stages_by_type:
        _stages_by_type[type(profile)] = _build_stages(profile.endings)
    return _stages_by_type[type(profile)]


def _build_stages(endings: Sequence[Ending]) -> dict[str, Stage]:
    run_outcomes = (
        *endings,
        Ending("unknown", "Outcome not recorded", "warn"),
        Ending("not-evaluated", "Not evaluated", "warn"),
    )
    use_outcomes = (
        Ending("activated", "Used it", subtypes=run_outcomes),
        Ending("unused", "Did not use it", "muted"),
    )
    roots = (
        Ending("enabled", "Had it", subtypes=use_outcomes),
        # Not nested, since the recording may also hide whether an agent had the protocol.
        Ending("uncertain", "May have used it", "warn"),
        Ending("refused", "Tried it, and was refused", "warn"),
    )
    return dict(_flatten_endings(roots, 0))


def _flatten_endings(endings: Sequence[Ending], depth: int) -> Iterator[tuple[str, Stage]]:
    for ending in endings:
        nested = dict(_flatten_endings(ending.subtypes, depth + 1))
        outcomes = [ending.key, *nested]
        yield ending.key, Stage(ending.title, depth, ending.tone, outcomes, ending.phrase)
        yield from nested.items()


def classify_outcome(
    run: ProtocolResult, profile: ProtocolProfile, *, used: bool | None, has_failed: bool = False
) -> str:
    """Return the key of a stage. ``has_failed`` means that the protocol's evaluator failed."""
    if not used:
        if not run.enabled and not run.uncertain:
            return "refused"
        return "uncertain" if used is None else "unused"
    if not (run.metrics or run.summary) and run.finished is None:
        # A protocol with the default endings may have no evaluator, so nothing is missing.
        has_own_endings = profile.endings is not ProtocolProfile.endings
        return "not-evaluated" if has_failed or has_own_endings else "activated"
    # One plugin's error must not fail the report for all protocols.
    try:
        outcome = profile.classify_run(run)
    except Exception:
        logger.exception("classify_run of protocol %r failed", run.name)
        return "unknown"
    if outcome not in get_stages(profile):
        logger.error("classify_run of protocol %r returned the unknown key %r", run.name, outcome)
        return "unknown"
    return outcome


def format_outcomes(
    result: SessionResult, catalog: Catalog, omitted: Container[str] = ()
) -> list[str]:
    """Return one sentence per protocol of ``result``, or a sentence that none was found.

    A protocol in ``omitted`` gets only the mark that starts a stale sentence, or an empty string.
    """
    use = result.protocol_use
    outcomes = {
        run.name: ""
        if run.name in omitted
        else format_outcome(run, catalog.get_profile(run.name), use.by_protocol[run.name])
        for run in result.protocols
    }
    # Stale protocols come last, so that the other sentences align with ``current_protocols``.
    for name in result.stale_protocols:
        outcomes[name] = f"(stale) {outcomes.pop(name, f'{name.upper()} was not checked')}"
    if outcomes:
        return list(outcomes.values())
    if use.default is None or use.by_protocol:
        return ["No protocol was found, but one may have gone unseen"]
    return ["No protocol was found"]


def format_outcome(run: ProtocolResult, profile: ProtocolProfile, used: bool | None) -> str:
    name, summary = run.name.upper(), run.summary
    if used and summary[:1].islower() and name in summary:
        # A plugin's reason for skipping every metric, which does not state the use.
        return f"{name} was used; {summary}"
    if summary:
        return summary if name in summary.upper() else f"{name}: {summary}"
    if used:
        outcome = classify_outcome(run, profile, used=True)
        return f"{name} {get_stages(profile)[outcome].phrase}"
    if run.agents_uncertain:
        return f"{name} may have been used; the recording does not tell"
    if any(evidence.kind == "attempted" for evidence in run.evidence):
        return f"{name} was attempted, and the harness refused"
    if used is None:
        return f"{name} was available; the recording does not tell whether it was used"
    return f"{name} was available and not used"
