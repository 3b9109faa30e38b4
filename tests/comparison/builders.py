"""Builders of synthetic session results with only the fields that a comparison reads."""

from cognition_protocols.evaluation import Scored, Skipped
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.comparison.comparer import Comparer
from cognition_protocols.results.model import Counts, ProtocolResult, SessionResult
from cognition_protocols.results.summary import SessionSummary


def build_session_result(group, tokens=1000, *protocols, task=None, **fields):
    labels = {key: str(value) for key, value in (("v", group), ("task", task)) if value is not None}
    counts = Counts(input_tokens=tokens, output_tokens=0)
    return SessionResult(
        session_id="s", labels=labels, counts=counts, protocols=list(protocols), **fields
    )


def build_run(name="concord", finished=True, **values):
    metrics = [
        Skipped(name=metric, reason="made up")
        if value is None
        else Scored(name=metric, value=value)
        for metric, value in values.items()
    ]
    return ProtocolResult(
        name=name, enabled=True, activated=True, finished=finished, metrics=metrics
    )


def compare_sessions(sessions, *measures, by="v", baseline=None, pair_by=None, **options):
    comparer = Comparer(Catalog.load(), by, pair_by)
    for result in sessions:
        comparer.add(SessionSummary.from_result(result))
    return comparer.build_report(baseline, measures, **options)


def build_shifted_groups(count, shift, groups=("a", "b")):
    """Return `count` sessions per group, with means `shift` apart and a deviation near 300."""
    return [
        build_session_result(group, 1000 + number * 37 % 100 * 10 + group_index * shift)
        for group_index, group in enumerate(groups)
        for number in range(count)
    ]
