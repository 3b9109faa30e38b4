"""CONCORD's metric set, and the skip conditions that several metrics share."""

from cognition_protocols.evaluation import MetricSet, Skip
from cognition_protocols.protocols.concord.profile import ConcordProfile, build_overview
from cognition_protocols.protocols.concord.readers import read_run
from cognition_protocols.protocols.concord.run import ConcordRun, describe_stop_reason

METRICS = MetricSet(
    "Concord",
    lambda session: session.derive(read_run),
    build_overview,
    profile=ConcordProfile(),
)


def build_unrecorded_skip(what: str) -> Skip:
    return Skip(f"cut-off or unrecorded payloads hide {what}", code="NotRecorded")


def require_finished(run: ConcordRun) -> None:
    if run.finished:
        return
    if run.progress_hidden:
        raise build_unrecorded_skip("whether the run finished")
    raise Skip(f"the run did not finish: it {describe_stop_reason(run)}", code="RunUnfinished")


def require_winner_scores(run: ConcordRun) -> None:
    require_finished(run)
    seen = min(len(run.anchors), len(run.ratings.get(run.winner, ())))
    if run.replies_hidden and seen < len(run.roster):
        raise build_unrecorded_skip("how some agents rated the winner")
    if not run.get_ratings(run.winner):
        raise Skip("nobody scored the winner", code="NotApplicable")


def require_all_scores(run: ConcordRun) -> None:
    require_finished(run)
    if run.replies_hidden and run.has_missing_data:
        raise build_unrecorded_skip("some of the scores")


def require_threshold(run: ConcordRun) -> float:
    if run.rules.threshold is None:
        raise Skip("the recording does not show the threshold", code="NotRecorded")
    return run.rules.threshold
