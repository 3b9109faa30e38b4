"""The metrics of declared protocols: general ones, and those for declared steps."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from cognition_protocols.activity.segments import sum_usages
from cognition_protocols.base.formatting import format_list, pluralize
from cognition_protocols.evaluation import MetricSet, Overview, Score, Skip
from cognition_protocols.evaluation.metrics import MetricDescription
from cognition_protocols.protocols.declared.evaluator import (
    DeclaredDetector,
    DeclaredSkillDetector,
    add_rule_metrics,
    summarize_rules,
)
from cognition_protocols.protocols.declared.run import DeclaredRun, DeclaredStep
from cognition_protocols.session import Session

#: Matches the names of the step metrics. The syntax is valid in both Python and RE2.
STEP_METRIC_PATTERN = (
    "^(StepsCompleted|StepCompletion|StepReached|StepOrderViolations|Step[0-9]+Tokens)$"
)


def add_step_metrics(metrics: MetricSet[DeclaredRun], step_count: int) -> None:
    metric = partial(metrics.metric, group="steps", better="higher")
    metric(
        "StepsCompleted",
        unit="boolean",
        formula="1 if every step was done, in any order.",
        skipped_when="The outcome of a step is unknown, and all the others were done.",
    )(_score_steps_completed)
    metric(
        "StepCompletion",
        unit="share",
        formula="The share of steps that were done.",
        skipped_when="The outcome of a step is unknown.",
    )(_score_step_completion)
    metric(
        "StepReached",
        unit="count",
        range=f"0 to {step_count}",
        formula="The number of the furthest step that was done, or 0.",
        skipped_when="The outcome of a later step is unknown.",
    )(_score_step_reached)
    metric(
        "StepOrderViolations",
        unit="count",
        range=f"0 to {step_count - 1}",
        better="lower",
        formula="The number of steps that were first done before an earlier step.",
        skipped_when="It depends on an unknown outcome, or calls have no times.",
    )(_score_order_violations)
    for number in range(1, step_count + 1):
        metrics.metric(
            f"Step{number}Tokens",
            group="tokens",
            unit="tokens",
            better="lower",
            formula=f"The tokens of all agents from each attempt at step {number} until the next "
            "attempt at any step or, if there is none, the end of the agent's turn.",
            skipped_when="The step was not tried, a model call has no token counts, or calls "
            "have no times.",
        )(partial(_score_step_tokens, number))


def _score_steps_completed(run: DeclaredRun) -> Score:
    if missing := run.progress.filter_steps(False):
        return Score(0, "Not done: " + format_list(f"{step} {step.state}" for step in missing))
    _require_known(run.progress.steps)
    return Score(1, "Every step was done")


def _score_step_completion(run: DeclaredRun) -> Score:
    steps, done = run.progress.steps, len(run.progress.filter_steps(True))
    _require_known(steps)
    states = {"steps": {step.name: step.state for step in steps}}
    return Score(done / len(steps), f"Done: {done} of {pluralize(len(steps), 'step')}", states)


def _score_step_reached(run: DeclaredRun) -> Score:
    steps = run.progress.steps
    reached = max((step.number for step in run.progress.filter_steps(True)), default=0)
    _require_known(steps[reached:])
    if reached == len(steps):
        return Score(reached, f"It reached the last, {steps[-1]}")
    return Score(reached, f"It stopped before {steps[reached]}: {steps[reached].state}")


def _score_order_violations(run: DeclaredRun) -> Score:
    progress = run.progress
    if not progress.has_times:
        raise Skip("calls have no times, so the order of the steps is unknown", code="TimesMissing")
    violations = [progress.is_out_of_order(step) for step in progress.steps]
    if None in violations:
        uncertain = (
            s
            for s in progress.steps
            if s.unobserved_reason or s.first_possible_success is not s.first_success
        )
        raise Skip(next(uncertain).unknown_reason, code="NotRecorded")
    early = [
        str(step) for step, is_early in zip(progress.steps, violations, strict=True) if is_early
    ]
    return Score(
        len(early), f"Done too early: {format_list(early)}" if early else "None came too early"
    )


def _score_step_tokens(number: int, run: DeclaredRun) -> Score:
    step = run.progress.steps[number - 1]
    if not step.attempts:
        if step.unobserved_reason:
            raise Skip(step.unknown_reason, code="NotRecorded")
        raise Skip("the step was not tried", code="NotApplicable")
    if (segments := run.progress.segments) is None:
        raise Skip(
            "calls have no times, so it is unknown which belong to a step", code="TimesMissing"
        )
    segment = segments[step.name]
    if segment.unreported_count or not run.session.llm_calls:
        raise Skip(
            "the tokens of the step's model calls are not all recorded", code="TokensMissing"
        )
    agents = {agent: sum_usages(usages).total for agent, usages in segment.usages_by_agent.items()}
    reasoning = f"{pluralize(segment.reported_count, 'model call')} in {step}"
    return Score(segment.usage.total, reasoning, {"agents": agents} if agents else None)


def _require_known(steps: Iterable[DeclaredStep]) -> None:
    for step in steps:
        if step.done is None:
            raise Skip(step.unknown_reason, code="NotRecorded")


def build_declared_metrics(
    detector: DeclaredDetector, steps: Sequence[str] = ()
) -> MetricSet[DeclaredRun]:
    # Metric nodes are shared by provider and name, and every declared protocol has these names.
    provider = f"CognitionProtocol/{detector.name}"
    has_skills = isinstance(detector, DeclaredSkillDetector)

    def read_run(session: Session) -> DeclaredRun:
        run = DeclaredRun.from_session(detector.owns, session, steps)
        return replace(run, rules=detector.get_rule_results(session), has_skills=has_skills)

    metrics = MetricSet(provider, read_run, _build_overview)
    if has_skills:
        _add_general_metrics(metrics)
    if steps:
        add_step_metrics(metrics, len(steps))
    if detector.rules:
        add_rule_metrics(metrics, detector.rules)
    return metrics


def _add_general_metrics(metrics: MetricSet[DeclaredRun]) -> None:
    @metrics.metric(
        "AgentsActivated",
        group="usage",
        unit="count",
        formula="The number of agents that used one of the protocol's skills.",
    )
    def score_agents_activated(run: DeclaredRun) -> Score:
        return Score(len(run.agents), f"Used by {format_list(run.agents)}", {"agents": run.agents})

    @metrics.metric(
        "ScriptCalls",
        group="usage",
        unit="count",
        formula="The number of runs of the protocol's scripts.",
        skipped_when="A script call is conditional, and the result does not show whether it ran.",
    )
    def score_script_calls(run: DeclaredRun) -> Score:
        if count := sum(call.conditional for call in run.scripts):
            raise Skip(
                f"{pluralize(count, 'script call')} behind a condition may not have run",
                code="NotRecorded",
            )
        scripts = Counter(call.script for call in run.scripts)
        if not scripts:
            return Score(0, "No script was run")
        return Score(len(run.scripts), "Runs of each script", {"scripts": scripts})

    @metrics.metric(
        "ScriptFailures",
        group="usage",
        unit="count",
        better="lower",
        formula="The number of script runs that are known to have exited non-zero.",
        skipped_when="None is known to have failed, and an exit code is hidden or not recorded.",
    )
    def score_script_failures(run: DeclaredRun) -> Score:
        known = [call for call in run.scripts if call.exit_code is not None]
        failed = Counter(f"{call.agent}: {call.script}" for call in known if call.exit_code)
        unknown = len(run.scripts) - len(known)
        if unknown and not failed:
            raise Skip(
                f"the exit code of {unknown} of {pluralize(len(run.scripts), 'script run')} is not "
                "recorded, or is hidden as by `| tail` or `|| true`",
                code="NotRecorded",
            )
        reasoning = f"{failed.total()} of {len(known)} script runs with a known exit code failed"
        if unknown:
            reasoning += f", and {unknown} more may have"
        return Score(failed.total(), reasoning, {"failed": failed} if failed else None)

    @metrics.metric(
        "TokensWhileActive",
        group="tokens",
        unit="tokens",
        better="lower",
        formula="The tokens of each agent that used the protocol, from its first use until the "
        "end of the turn with its last use, or else the end of the session.",
        skipped_when="None of those model calls has token counts, or calls have no times.",
    )
    def score_tokens_while_active(run: DeclaredRun) -> Score:
        if (active := run.active_segment) is None:
            raise Skip(
                "calls have no times, so it is unknown which were made while it was active",
                code="TimesMissing",
            )
        if not active.reported_count:
            raise Skip(
                "no model call with token counts was recorded while it was active",
                code="TokensMissing",
            )
        agents = {
            agent: sum_usages(usages).total for agent, usages in active.usages_by_agent.items()
        }
        reasoning = (
            f"{active.reported_count} of {len(active.model_calls)} model calls report their tokens"
        )
        return Score(active.usage.total, reasoning, {"agents": agents})


def _build_overview(run: DeclaredRun) -> Overview:
    overview = _build_progress_overview(run)
    if not run.rules:
        return overview
    summaries = [summarize_rules(run.rules), *([overview.summary] if run.steps else [])]
    return replace(overview, summary=" ".join(summaries), rules=run.rules)


def _build_progress_overview(run: DeclaredRun) -> Overview:
    agents, scripts = pluralize(len(run.agents), "agent"), pluralize(len(run.scripts), "script run")
    calls = run.active_segment.model_calls if run.has_skills and run.active_segment else ()
    if not run.steps:
        summary = f"{agents} used it, with {scripts}." if run.has_skills else "It applies."
        return Overview(summary, model_calls=calls)
    progress = run.progress
    parts = [f"{len(progress.filter_steps(True))} of {pluralize(len(run.steps), 'step')} done"]
    parts += [
        f"{step} {'failed' if step.attempts else 'was not tried'}"
        for step in progress.filter_steps(False)[:1]
    ]
    parts += [f"the result of {step} is unknown" for step in progress.filter_steps(None)[:1]]
    if progress.has_times:
        parts += [f"{step} came too early" for step in run.steps if progress.is_out_of_order(step)][
            :1
        ]
    details = {"steps": [{"name": step.name, "state": step.state} for step in run.steps]}
    return Overview(f"{'; '.join(parts)}.", progress.completed, details, calls)


_ANY_PROTOCOL = DeclaredSkillDetector("any", None, (), ["any-"])
#: The definitions of the general metrics, which are the same for every declared protocol.
GENERAL_METRICS = build_declared_metrics(_ANY_PROTOCOL).definitions


@lru_cache(1024)
def describe_general_metric(name: str) -> MetricDescription | None:
    """Describe the general or step metric ``name`` without the protocol's definition."""
    metrics = build_declared_metrics(_ANY_PROTOCOL)
    add_step_metrics(metrics, 1)
    add_rule_metrics(metrics, ())
    return metrics.definitions.get(re.sub(r"^Step[0-9]+Tokens$", "Step1Tokens", name))
