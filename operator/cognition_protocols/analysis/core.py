"""The analysis loop, which detects and evaluates the protocols of one session, and its events.

The loop does no I/O. Its input and output are plain data, so it runs the same in the caller's
process and in a worker process. If a detector or evaluator raises, its failure is recorded and the
others still run.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

from msgspec import Struct, field

from cognition_protocols.analysis.labels import SessionLabels, get_mixed_label_warnings
from cognition_protocols.analysis.store import Detection
from cognition_protocols.analysis.usage import UsageCalculator, add_skills
from cognition_protocols.base.codes import CodedWarning, replace_text
from cognition_protocols.base.errors import Error
from cognition_protocols.detection import SkillProtocolDetector
from cognition_protocols.detection.content_warnings import find_content_warnings
from cognition_protocols.evaluation import Judge, ProtocolEvaluator, Verdict
from cognition_protocols.evaluation.outcomes import format_error
from cognition_protocols.evaluation.questions import JudgePolicy, JudgeSpend
from cognition_protocols.judge.service import SessionJudge
from cognition_protocols.mce.results import collect_outcomes
from cognition_protocols.prices import CallCosts
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared.evaluator import DeclaredDetector, DeclaredSkillDetector
from cognition_protocols.results.model import Failure, ProtocolResult, SessionResult
from cognition_protocols.session import Session, to_context
from cognition_protocols.session.context import SessionContext
from cognition_protocols.session.harness import get_platform_agent_name
lazy from cognition_protocols.analysis.expired_content import restore_findings

logger = logging.getLogger(__name__)

# A plugin that calls sys.exit() has failed like any other, and must not end this process.
_PLUGIN_ERRORS = (Exception, SystemExit)
# These read only the context's `Session`, so its spans need not be built. A subclass may read them.
_BUILT_IN_DETECTORS = (SkillProtocolDetector, DeclaredDetector, DeclaredSkillDetector)
_NO_DETECTORS = CodedWarning(
    "NoDetectors", "no protocol was looked for: the catalog is empty; use Catalog.load()"
)


class AnalysisOptions(Struct, frozen=True):
    #: The protocols to evaluate; by default all that were activated.
    evaluate: Collection[str] | None = None
    judge_policy: JudgePolicy = "IfNeeded"


class AnalysisTask(Struct, frozen=True):
    session: Session
    options: AnalysisOptions
    #: The judge's stored answers, by protocol.
    verdicts: Mapping[str, Sequence[Verdict]] = field(default_factory=dict)
    #: These two depend on settings and on the price list, which only the parent process has.
    session_labels: SessionLabels = field(default_factory=lambda: SessionLabels({}, [], {}))
    call_costs: CallCosts = field(default_factory=CallCosts)
    #: See ``Snapshot.previous_result``.
    previous_result: SessionResult | None = None


class StepEnded(Struct, frozen=True, kw_only=True):
    """The base class of the events that mark the end of an analysis stage."""

    seconds: float
    #: The protocols that are still to be evaluated, in order. The last step has none.
    pending: Sequence[str]


class Detected(StepEnded, frozen=True, kw_only=True):
    detection: Detection


class Evaluated(StepEnded, frozen=True, kw_only=True):
    protocol: str
    outcome: ProtocolResult | Failure
    #: Replaces the protocol's stored verdicts.
    verdicts: Sequence[Verdict]
    #: The judge usage of the whole analysis so far.
    spend: JudgeSpend | None
    #: See ``AnalysisStore.record_evaluation``. Not part of the result.
    platform_reasoning: Mapping[str, str] | None = None


class Judged(Struct, frozen=True):
    """The judge answered a question. Emitted immediately, as the evaluator may never finish."""

    protocol: str
    verdict: Verdict
    spend: JudgeSpend | None


def run_analysis_steps(
    catalog: Catalog, task: AnalysisTask, judge: SessionJudge, on_verdict: Callable[[Judged], None]
) -> Iterator[Detected | Evaluated]:
    def emit_verdict(protocol: str, verdict: Verdict) -> None:
        on_verdict(Judged(protocol, verdict, judge.spend))

    start_time, requested_protocols = time.perf_counter(), task.options.evaluate
    calculator = UsageCalculator(task.session, task.call_costs)
    revisions = catalog.revisions
    detection = _run_detectors(catalog, task.session, task.session_labels)
    result = detection.result
    result.revisions = {name: revisions[name] for name in detection.checked if name in revisions}
    for protocol in result.protocols:
        protocol.revision = revisions.get(protocol.name)
    result.labels, result.mixed_labels = (
        task.session_labels.labels,
        task.session_labels.mixed_labels,
    )
    previous = task.previous_result
    restored = restore_findings(result, previous, task.session) if previous else {}
    result.counts = calculator.compute_session_usage()
    result.agent_counts = calculator.compute_agent_usage()
    result.warnings += task.session_labels.warnings + task.call_costs.warnings
    result.caveats = (
        get_mixed_label_warnings(task.session)
        + task.session_labels.warnings
        + task.call_costs.warnings
    )
    pending = {
        name: evaluator
        for name in detection.result.protocols_activated
        if (requested_protocols is None or name in requested_protocols)
        and (evaluator := catalog.evaluators.get(name))
    }
    yield Detected(
        detection=detection, seconds=time.perf_counter() - start_time, pending=[*pending]
    )

    for name in list(pending):
        start_time = time.perf_counter()
        stored_verdicts, evaluator = task.verdicts.get(name, []), pending.pop(name)
        protocol_judge = judge.for_protocol(stored_verdicts, partial(emit_verdict, name))
        outcome, platform_reasoning = (
            (restored[name], None)
            if name in restored
            else _run_evaluator(name, evaluator, task.session, protocol_judge, calculator)
        )
        if isinstance(outcome, ProtocolResult) and name not in restored:
            outcome.revision = revisions.get(name)
        yield Evaluated(
            protocol=name,
            outcome=outcome,
            platform_reasoning=platform_reasoning,
            verdicts=stored_verdicts if name in restored else protocol_judge.verdicts,
            spend=judge.spend,
            seconds=time.perf_counter() - start_time,
            pending=[*pending],
        )


def _run_detectors(catalog: Catalog, session: Session, labels: SessionLabels) -> Detection:
    result = SessionResult.from_session(session)
    result.warnings += find_content_warnings(session)
    detectors = catalog.detectors.items()
    if not detectors:
        result.warnings.append(_NO_DETECTORS)
    has_plugins = any(type(detector) not in _BUILT_IN_DETECTORS for detector in detectors)
    context = to_context(session) if has_plugins else SessionContext.from_session(session)
    agent_names = {
        name: call.agent
        for call in session.calls
        if call.properties and (name := get_platform_agent_name(call.properties))
    }
    checked = []
    label_values = labels.mixed_labels | {key: [value] for key, value in labels.labels.items()}
    for detector in detectors:
        if isinstance(detector, DeclaredDetector) and not detector.is_selected(label_values):
            checked.append(detector.name)
            continue
        try:
            finding = detector.detect(context)
            protocol = ProtocolResult.from_finding(detector.name, finding)
            _rename_agents(protocol, agent_names)
            result.warnings += [replace_text(text, str(text)) for text in finding.warnings]
        except _PLUGIN_ERRORS as error:
            result.failures.append(_report_failure(session, detector.name, "DetectorFailed", error))
            continue
        checked.append(protocol.name)
        if protocol.enabled or protocol.evidence or protocol.agents_uncertain:
            result.protocols.append(protocol)
    result.sort_protocols()
    try:
        add_skills(result, session, detectors)
    except _PLUGIN_ERRORS as error:  # `add_skills` calls the detectors of plugins.
        logger.exception("cannot list the skills of session %r", session.id)
        result.warnings.append(
            CodedWarning("SkillsUnknown", f"its skills are unknown: {format_error(error)}")
        )
    unevaluated = [name for name in result.protocols_activated if not catalog.evaluators.get(name)]
    return Detection(result, checked, unevaluated)


def _rename_agents(protocol: ProtocolResult, names: Mapping[str, str]) -> None:
    """Replace the platform's agent names, which plugins get, with the names that results use."""
    if not names:
        return
    for agents in (protocol.agents_enabled, protocol.agents_activated, protocol.agents_uncertain):
        agents[:] = sorted({names.get(agent, agent) for agent in agents})
    protocol.evidence = [
        evidence.model_copy(update={"agent": names.get(evidence.agent, evidence.agent)})
        for evidence in protocol.evidence
    ]


def _run_evaluator(
    name: str,
    evaluator: ProtocolEvaluator,
    session: Session,
    judge: Judge,
    calculator: UsageCalculator,
) -> tuple[ProtocolResult | Failure, dict[str, str]]:
    try:
        evaluation = evaluator.evaluate_session(session, judge)
        evaluated = ProtocolResult(
            name=name,
            summary=evaluation.summary,
            finished=evaluation.finished,
            metrics=collect_outcomes(evaluation),
            details=evaluation.details,
            rules=list(evaluation.rules),
            counts=calculator.compute_protocol_usage(evaluation.model_calls)
            if evaluation.model_calls
            else None,
        )
        # The JSON round trip removes the plugin's own objects from the result, and makes an
        # unserializable value a failure of the evaluator instead of the store.
        result = ProtocolResult.model_validate_json(evaluated.model_dump_json())
        return result, dict(evaluation.platform_reasoning)
    except _PLUGIN_ERRORS as error:
        return _report_failure(session, name, "EvaluatorFailed", error), {}


def _report_failure(session: Session, protocol: str, reason: str, error: BaseException) -> Failure:
    logger.error("%s: %r on session %r", reason, protocol, session.id, exc_info=error)
    return Failure(protocol=protocol, reason=reason, message=format_error(error))


class Started:
    """A process has started the task."""


#: An event of a running analysis. An exception is the final event, and aborts the analysis.
AnalysisEvent = Started | Detected | Evaluated | Judged | BaseException
EventCallback = Callable[[AnalysisEvent], None]


class AnalysisProgress:
    def __init__(self) -> None:
        self._result: SessionResult | None = None
        self._pending: Sequence[str] = ()
        self._verdicts: dict[str, list[Verdict]] = {}
        self.spend: JudgeSpend | None = None

    @property
    def is_done(self) -> bool:
        return self._result is not None and not self._pending

    @property
    def result(self) -> SessionResult:
        assert self._result
        return self._result

    def get_verdicts(self, protocol: str) -> list[Verdict]:
        """Return the verdicts that the evaluator of ``protocol`` has received so far."""
        return self._verdicts.get(protocol, [])

    def apply_event(self, event: AnalysisEvent) -> None:
        """Apply ``event``. Raise it if it is an exception that cannot be recorded in a result."""
        match event:
            case Started():
                pass
            case Detected():
                self._result, self._pending = event.detection.result, event.pending
            case Judged():
                self._verdicts.setdefault(event.protocol, []).append(event.verdict)
                self.spend = event.spend
            case Evaluated():
                self._pending, self.spend = event.pending, event.spend
                self._apply_outcome(event.outcome)
            case Error() if self._result:
                self._fail_pending(event)
            case _:
                raise event
        if self._result:
            self._result.judge = self.spend

    def _apply_outcome(self, outcome: ProtocolResult | Failure) -> None:
        if isinstance(outcome, Failure):
            self.result.failures.append(outcome)
            return
        for protocol in self.result.protocols:
            if protocol.name == outcome.name:
                protocol.adopt_evaluation(outcome)

    def _fail_pending(self, error: Error) -> None:
        for index, name in enumerate(self._pending):
            message = f"not evaluated, since {self._pending[0]} ended the analysis"
            self._apply_outcome(
                Failure(
                    protocol=name, reason=error.reason, message=message if index else str(error)
                )
            )
        self._pending = ()
