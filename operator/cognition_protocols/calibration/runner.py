"""Run cases through the pipeline and the judge, after a dry run that makes no judge calls."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import as_completed
from copy import copy
from dataclasses import dataclass, field
from threading import Lock

from pydantic import BaseModel

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import InputError
from cognition_protocols.calibration.cases import Case, CaseSet, Metric
from cognition_protocols.evaluation import (
    Evaluation,
    Failed,
    Judge,
    MetricSetEvaluator,
    Outcome,
    ProtocolEvaluator,
    Question,
    Scored,
    Skip,
    Skipped,
    Verdict,
)
from cognition_protocols.evaluation.questions import JudgeSpend
from cognition_protocols.judge import JudgeService
from cognition_protocols.prices import PriceList
from cognition_protocols.protocols.builtin import METRIC_SETS, McEvaluator
from cognition_protocols.protocols.catalog import EvaluatorRegistry
from cognition_protocols.results.model import SessionResult
from cognition_protocols.runtime.threads import submit_to_thread
from cognition_protocols.sandbox.judge import build_favourable_answer
from cognition_protocols.session import Declaration, Session

#: After this many consecutive cases without a reply, the judge is considered unreachable.
MAX_UNANSWERED_CASES = 5

Outcomes = Mapping[Metric, Outcome]


@dataclass
class Trial:
    """The outcomes of one case. They are incomplete if the check stopped early."""

    case: Case
    repeats: list[Outcomes] = field(default_factory=list)
    planted: Outcomes | None = None
    spends: list[JudgeSpend] = field(default_factory=list)


class CalibrationRunner:
    def __init__(
        self, cases: CaseSet, repeats: int, declarations: tuple[Declaration, ...], prices: PriceList
    ) -> None:
        self._catalog, self._repeats = cases.catalog, repeats
        self._declarations, self._prices = declarations, prices
        self.trials = [Trial(case) for case in cases.cases]
        #: Why the run stopped early, if it did.
        self.stop_reason: str | None = None
        self._unanswered_count = 0
        self._lock = Lock()

    def dry_run(self) -> int:
        """Return the number of judge calls needed if every answer is valid.

        Raise InputError for a case that asks nothing, or whose planted session asks the same.
        """
        calls = 0
        for case in (trial.case for trial in self.trials):
            clean = self._collect_questions(case, case.session, f"case {case.name!r}")
            calls += self._repeats * len(set().union(*clean.values()))
            if case.planted:
                label = f"the planted twin of case {case.name!r}"
                planted = self._collect_questions(case, case.planted, label)
                if identical := [metric for metric in clean if clean[metric] == planted[metric]]:
                    raise InputError(
                        f"{label} differs in nothing that {identical[0].name} shows a judge"
                    )
                calls += len(set().union(*planted.values()))
        return calls

    def run(
        self, judge: JudgeService, concurrency: int, on_progress: Callable[[int, int], None]
    ) -> None:
        """Run all trials. If the run is interrupted, they keep the outcomes so far."""
        pending, done_count = iter(self.trials), 0

        def run_pending_trials() -> None:
            nonlocal done_count
            for trial in pending:
                self._run_trial(trial, judge)
                with self._lock:
                    done_count += 1
                    on_progress(done_count, len(self.trials))

        try:
            for worker in as_completed(
                [submit_to_thread(run_pending_trials) for _ in self.trials[:concurrency]]
            ):
                worker.result()
        except BaseException:
            self.stop_reason = "the check was interrupted"
            raise

    def _run_trial(self, trial: Trial, judge: JudgeService) -> None:
        case = trial.case
        for index, session in enumerate([*[case.session] * self._repeats, case.planted]):
            if self.stop_reason or not session:
                return
            result = self._analyze_session(session, case.expected, judge)
            outcomes = {metric: _find_outcome(result, metric) for metric in case.expected}
            if index < self._repeats:
                trial.repeats.append(outcomes)
            else:
                trial.planted = outcomes
            replied = result.judge and result.judge.calls
            if result.judge:
                trial.spends.append(result.judge)
            with self._lock:
                self._unanswered_count = 0 if replied else self._unanswered_count + (index == 0)
                if self._unanswered_count >= MAX_UNANSWERED_CASES:
                    self.stop_reason = (
                        f"the judge did not reply to {MAX_UNANSWERED_CASES} cases in a row"
                    )

    def _collect_questions(
        self, case: Case, session: Session, label: str
    ) -> dict[Metric, set[str]]:
        questions = {}
        for metric in case.expected:
            dry_run_judge = _DryRunJudge()
            result = self._analyze_session(session, [metric], JudgeService(None), dry_run_judge)
            if not dry_run_judge.questions:
                outcome = _find_outcome(result, metric)
                reason = (
                    "its value is computed without the judge"
                    if isinstance(outcome, Scored)
                    else outcome.reason
                )
                raise InputError(f"{label} asks the judge nothing for {metric.name}: {reason}")
            # Verdicts are not shared between protocols.
            questions[metric] = {metric.protocol + question for question in dry_run_judge.questions}
        return questions

    def _analyze_session(
        self,
        session: Session,
        metrics: Collection[Metric],
        judge: JudgeService,
        dry_run_judge: Judge | None = None,
    ) -> SessionResult:
        catalog = copy(self._catalog)
        catalog.evaluators = EvaluatorRegistry(
            _SubsetEvaluator(evaluator, names, dry_run_judge)
            for evaluator in self._catalog.evaluators
            if (names := [metric.name for metric in metrics if metric.protocol == evaluator.name])
        )
        pipeline = Pipeline(catalog, judge, self._declarations, self._prices)
        return pipeline.analyze(session, AnalysisOptions(judge_policy="Always"))


def _find_outcome(result: SessionResult, metric: Metric) -> Outcome:
    for outcome in result.metrics.get(metric.protocol, ()):
        if outcome.name == metric.name:
            return outcome
    for failure in result.failures:
        if failure.protocol == metric.protocol:
            return Failed(name=metric.name, reason=failure.message, cause=failure.reason)
    if metric.protocol in result.protocols_activated:
        return Skipped(name=metric.name, reason="the evaluator returned no result for this metric")
    return Skipped(name=metric.name, reason=f"no use of {metric.protocol} was found")


class _SubsetEvaluator(ProtocolEvaluator):
    """Computes only ``names`` if the evaluator supports that, to avoid unneeded judge calls."""

    def __init__(
        self, evaluator: ProtocolEvaluator, names: Sequence[str], dry_run_judge: Judge | None
    ) -> None:
        self.name = evaluator.name
        self._evaluator, self._names, self._dry_run_judge = evaluator, names, dry_run_judge

    def evaluate_session(self, session: Session, judge: Judge) -> Evaluation:
        judge, evaluator = self._dry_run_judge or judge, self._evaluator
        metric_sets = list(METRIC_SETS.values()) if isinstance(evaluator, McEvaluator) else []
        for metrics in (
            [evaluator.metrics] if isinstance(evaluator, MetricSetEvaluator) else metric_sets
        ):
            if metrics.definitions.keys() >= set(self._names):
                return metrics.evaluate(session, judge, self._names)
        return evaluator.evaluate_session(session, judge)


class _DryRunJudge:
    """Records each question. It returns answers, because a metric stops at an unanswered one."""

    def __init__(self) -> None:
        self.questions: set[str] = set()

    def ask[AnswerT: BaseModel](self, question: Question[AnswerT]) -> tuple[AnswerT, Verdict]:
        self.questions.add(json.dumps([question.instructions, question.data]))
        answer = build_favourable_answer(question.answer.model_json_schema(), question.data)
        verdict = Verdict(key="", prompt_key="", model="", answer="")
        try:
            return question.answer.model_validate(answer), verdict
        except ValueError:
            raise Skip("the dry run cannot generate an answer for this schema") from None

    def require(self) -> None:
        """Do nothing: this judge is always available."""
