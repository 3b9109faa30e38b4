"""Token metrics of a CONCORD run. They also apply to unfinished runs."""

from functools import partial

from cognition_protocols.activity import CallSegment
from cognition_protocols.base.formatting import format_percent, pluralize
from cognition_protocols.evaluation import Score, Skip
from cognition_protocols.protocols.concord.metrics.metric_set import METRICS, build_unrecorded_skip
from cognition_protocols.protocols.concord.run import ConcordRun, Stage, StageUsage

_NO_COUNTS = "No model call has token counts"
_SKIPPED = f"{_NO_COUNTS}, calls have no times, or truncated payloads hide the end of the phase."
_PLATFORM_PHASES: dict[Stage, str] = {
    "before": "before_concord",
    "anchors": "anchors",
    "seeds": "seeds",
    "scores": "scores",
    "repair": "repair_rounds",
    "after": "after_commit",
}

metric = partial(
    METRICS.metric, group="tokens", unit="tokens", better="lower", skipped_when=_SKIPPED
)


@metric(
    "ConcordRunTokens",
    formula="The prompt and completion tokens of every model call in the session.",
    skipped_when=f"{_NO_COUNTS}.",
)
def score_run_tokens(run: ConcordRun) -> Score:
    usage = _require_usage(run)
    phases = {
        _PLATFORM_PHASES[stage]: _describe_usage(calls)
        for stage, calls in usage.stages.items()
        if _has_bounds(run, stage)
    }
    return Score(
        usage.total_tokens,
        f"In {pluralize(usage.reported_count, 'model call')}{_describe_unreported(usage)}",
        platform_details={"total": _describe_usage(usage.session), "phases": phases},
    )


@metric(
    "ConcordTokensBeforeConcord",
    formula="The tokens of calls that ended before the last run began.",
    better="neither",
    skipped_when=f"{_NO_COUNTS}, or calls have no times.",
)
def score_tokens_before(run: ConcordRun) -> Score:
    return _score_stage(run, "before", "before the run began")


@metric("ConcordTokensAnchors", formula="The tokens of calls that ended in the anchors phase.")
def score_tokens_anchors(run: ConcordRun) -> Score:
    suffix = " and seeds, which this generation asks for together" if run.source == "G3" else ""
    return _score_stage(run, "anchors", f"on anchors{suffix}")


@metric("ConcordTokensSeeds", formula="The tokens of calls that ended in the seeds phase.")
def score_tokens_seeds(run: ConcordRun) -> Score:
    suffix = ", which this generation asks for with the anchors" if run.source == "G3" else ""
    return _score_stage(run, "seeds", f"on seeds{suffix}")


@metric(
    "ConcordTokensScores", formula="The tokens of calls that ended while seeds were being scored."
)
def score_tokens_scores(run: ConcordRun) -> Score:
    return _score_stage(run, "scores", "on scoring the seeds")


@metric(
    "ConcordTokensRepair",
    formula="The tokens of calls that ended while a repair was being proposed or scored.",
)
def score_tokens_repair(run: ConcordRun) -> Score:
    return _score_stage(run, "repair", "on proposing and scoring repairs")


@metric(
    "ConcordTokensAfterCommit",
    formula="The tokens of calls that ended after the run, whatever its outcome.",
    better="neither",
)
def score_tokens_after(run: ConcordRun) -> Score:
    return _score_stage(run, "after", "after the run ended")


@metric("ConcordProtocolTokens", formula="The tokens for anchors, seeds, scores and repairs.")
def score_protocol_tokens(run: ConcordRun) -> Score:
    usage = _require_stage_usage(run, "after")
    table = {
        _PLATFORM_PHASES[stage]: tokens if _has_bounds(run, stage) else None
        for stage, tokens in usage.tokens_by_stage.items()
        if stage not in ("before", "after")
    }
    return Score(
        usage.protocol_tokens, _describe_protocol_tokens(run, usage), platform_details=table
    )


@metric(
    "ConcordProtocolShare",
    formula="ConcordProtocolTokens divided by ConcordRunTokens.",
    unit="share",
)
def score_protocol_share(run: ConcordRun) -> Score:
    usage = _require_stage_usage(run, "after")
    return Score(usage.protocol_tokens / usage.total_tokens, _describe_protocol_tokens(run, usage))


def _require_usage(run: ConcordRun) -> StageUsage:
    if not run.usage.total_tokens:
        raise Skip("no model call reports its tokens", code="TokensMissing")
    return run.usage


def _require_stage_usage(run: ConcordRun, stage: Stage) -> StageUsage:
    """Return the run's usage. Raise ``Skip`` if the boundaries of ``stage`` are unknown."""
    usage = _require_usage(run)
    if not usage.has_times:
        raise Skip(
            "the calls have no times, so their tokens cannot be given to phases",
            code="TimesMissing",
        )
    if not _has_bounds(run, stage):
        raise build_unrecorded_skip("when the phases began and ended")
    return usage


def _has_bounds(run: ConcordRun, stage: Stage) -> bool:
    return not run.progress_hidden or stage == "before" or (stage == "after" and run.finished)


def _describe_usage(calls: CallSegment) -> dict[str, int]:
    """Return the usage of ``calls`` with the keys of the platform's usage tables."""
    return {
        "llm_calls": len(calls.model_calls),
        "prompt_tokens": calls.usage.prompt,
        "cached_tokens": calls.usage.cache_read,
        "completion_tokens": calls.usage.completion,
        "total_tokens": calls.usage.total,
    }


def _score_stage(run: ConcordRun, stage: Stage, purpose: str) -> Score:
    usage = _require_stage_usage(run, stage)
    tokens = usage.tokens_by_stage[stage]
    share = format_percent(tokens / usage.total_tokens).capitalize()
    reasoning = f"{share} of all tokens went {purpose}{_describe_unreported(usage)}"
    return Score(tokens, reasoning, platform_details=_describe_usage(usage.stages[stage]))


def _describe_protocol_tokens(run: ConcordRun, usage: StageUsage) -> str:
    until = "" if run.outcome else ", which never ended and so counts up to the last call"
    suffix = until + _describe_unreported(usage)
    return f"{usage.protocol_tokens:,} of {usage.total_tokens:,} tokens fell within the run{suffix}"


def _describe_unreported(usage: StageUsage) -> str:
    return (
        f" ({pluralize(usage.unreported_count, 'call')} reported no tokens)"
        if usage.unreported_count
        else ""
    )
