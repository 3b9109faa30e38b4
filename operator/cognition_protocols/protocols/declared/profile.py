"""How reports present a declared protocol, and any other that has no profile.

It reads only the stored run, because the reader may not have the protocol's definition.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from cognition_protocols.activity import (
    get_skill_script_calls,
    get_skill_uses,
    group_calls_by_label,
)
from cognition_protocols.base.formatting import truncate_line
from cognition_protocols.evaluation import Scored
from cognition_protocols.evaluation.profile import EvaluatedRun, ProtocolProfile, get_scored_values
from cognition_protocols.session import Session
lazy from cognition_protocols.activity.provenance import (
    EvidenceLink,
    PhaseSpans,
    PhaseStatus,
    Provenance,
    to_references,
)
lazy from cognition_protocols.protocols.declared.run import DeclaredRun, read_steps


class DeclaredProfile(ProtocolProfile):
    metric_titles: ClassVar = {
        "AgentsActivated": "Agents that used it",
        "ScriptCalls": "Script runs",
        "ScriptFailures": "Failed script runs",
        "TokensWhileActive": "Tokens while in use",
        "StepsCompleted": "Did every step",
        "StepCompletion": "Steps done",
        "StepReached": "Furthest step",
        "StepOrderViolations": "Steps done too early",
    }

    def classify_run(self, run: EvaluatedRun) -> str:
        if run.finished is None and _has_steps(run):
            return "unknown"
        if run.finished is False and get_scored_values(run).get("StepCompletion") == 0:
            return "not-started"
        return super().classify_run(run)

    def find_provenance(self, session: Session, run: EvaluatedRun) -> Provenance:
        scored = [metric for metric in run.metrics if isinstance(metric, Scored)]
        if not any(metric.provider == f"CognitionProtocol/{run.name}" for metric in scored):
            return Provenance()
        # A plugin that joins a protocol without steps may use the key for something else.
        steps = run.details.get("steps", ()) if _has_steps(run) else ()
        return find_provenance(
            session,
            {*run.skills_enabled, *run.skills_activated},
            [step["name"] for step in steps],
            [metric.name for metric in scored if metric.group == "rubrics"],
        )

    def infer_finished(self, values: Mapping[str, object]) -> bool | None:
        return values["StepsCompleted"] == 1 if "StepsCompleted" in values else None


def _has_steps(run: EvaluatedRun) -> bool:
    return any(metric.name == "StepsCompleted" for metric in run.metrics)


_STATUSES: Mapping[str, PhaseStatus] = {
    "done": "done",
    "failed": "failed",
    "unknown": "unknown",
    "not tried": "not_run",
}


def find_provenance(
    session: Session, skills: Collection[str], steps: Sequence[str], rubrics: Sequence[str]
) -> Provenance:
    run = DeclaredRun(
        session,
        [use for use in get_skill_uses(session) if use.kind == "activated" and use.skill in skills],
        [call for call in get_skill_script_calls(session) if call.skill in skills],
        read_steps(session, steps, skills.__contains__),
    )
    provenance = Provenance()
    provenance.link_metrics(
        EvidenceLink("Where its skills were used", to_references(run.activations)),
        "AgentsActivated",
    )
    scripts = EvidenceLink("The runs of its scripts", to_references(run.scripts))
    failed = to_references(call for call in run.scripts if call.exit_code)
    provenance.link_metrics(scripts, "ScriptCalls")
    provenance.link_metrics(
        EvidenceLink("The script runs that failed", failed) if failed else scripts, "ScriptFailures"
    )
    active = to_references(run.active_segment.model_calls if run.active_segment else ())
    provenance.link_metrics(
        EvidenceLink("The model calls while it was active", active), "TokensWhileActive"
    )
    if rubrics:
        provenance.link_metrics(
            EvidenceLink(
                "The calls that the judge was given", to_references(run.list_protocol_events())
            ),
            *rubrics,
        )
    if run.steps:
        _add_step_provenance(provenance, run)
    return provenance


def _add_step_provenance(provenance: Provenance, run: DeclaredRun) -> None:
    progress = run.progress
    has_times = progress.segments is not None
    calls_by_step = (
        group_calls_by_label(run.session.calls, progress.build_boundaries()) if has_times else {}
    )
    for step in run.steps:
        segment = (progress.segments or {}).get(step.name)
        model_calls = to_references(segment.model_calls if segment else ())
        title = f"Step {step.number}: {truncate_line(step.name)}"
        calls = to_references(step.attempts) + to_references(calls_by_step.get(step.name, ()))
        provenance.phases.append(
            PhaseSpans(f"step-{step.number}", title, _STATUSES[step.state], calls)
        )
        provenance.link_metrics(
            EvidenceLink(f"The model calls of {step}", model_calls), f"Step{step.number}Tokens"
        )
    all_attempts = [attempt for step in run.steps for attempt in step.attempts]
    attempts = EvidenceLink("The attempts at its steps", to_references(all_attempts))
    incomplete_attempts = [
        attempt for step in run.steps if not step.done for attempt in step.attempts
    ]
    if incomplete_attempts:
        stopped = EvidenceLink(
            "The attempts at steps that were not done", to_references(incomplete_attempts)
        )
    else:
        stopped = EvidenceLink("The last attempt at a step", to_references(all_attempts[-1:]))
    early = [s.first_success for s in run.steps if s.first_success and progress.is_out_of_order(s)]
    too_early = EvidenceLink("The steps that were done too early", to_references(early))
    provenance.link_metrics(attempts, "StepCompletion")
    provenance.link_metrics(stopped, "StepsCompleted", "StepReached")
    provenance.link_metrics(
        too_early if early and progress.has_times else attempts, "StepOrderViolations"
    )
    provenance.links["verdict"] = (
        too_early if early and progress.has_times and not incomplete_attempts else stopped
    )
