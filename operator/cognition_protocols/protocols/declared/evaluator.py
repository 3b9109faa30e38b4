"""Detects and evaluates a declared protocol, together with any plugin of the same name.

A declared protocol's rubrics are judged metrics. One judge request answers all of them.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import BaseModel, Field, create_model

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.formatting import format_list, pluralize
from cognition_protocols.detection import ProtocolDetector, ProtocolFinding, SkillProtocolDetector
from cognition_protocols.evaluation import (
    Evaluation,
    Judge,
    MetricSet,
    MetricSetEvaluator,
    ProtocolEvaluator,
    Question,
    Score,
    Skip,
)
from cognition_protocols.evaluation.metrics import MetricDescription, to_error_outcome
from cognition_protocols.evaluation.outcomes import RULES_GROUP, Failed, RuleResult
from cognition_protocols.mce.results import collect_outcomes
from cognition_protocols.protocols.builtin import McEvaluator
from cognition_protocols.session import Session, parse_context
from cognition_protocols.session.model import MAIN_AGENT
lazy from cognition_protocols.protocols.declared.definition import Rubric
lazy from cognition_protocols.protocols.declared.run import DeclaredRun
lazy from cognition_protocols.protocols.rules.checking import CheckedRule, CompiledRule
lazy from cognition_protocols.protocols.rules.spec import LabelSelector, Rule

ALL_RULES_METRIC = "RulesPassed"


class DeclaredDetector(ProtocolDetector):
    """Detects a protocol that has no skills, and so applies to every selected session."""

    def __init__(self, name: str, selector: LabelSelector | None, rules: Sequence[Rule]) -> None:
        self.name, self.selector, self.rules = name, selector, rules
        self._compiled_rules = list(map(CompiledRule, rules))

    def is_selected(self, labels: Mapping[str, Collection[str]]) -> bool:
        return self.selector is None or self.selector.matches(labels)

    def owns(self, skill: str) -> bool:
        return True

    def detect(self, context: Mapping[str, Any]) -> ProtocolFinding:
        finding = self._find_use(context)
        if finding.activated:
            finding.warnings += [
                CodedWarning(
                    "ExpressionFailed", f"rule {checked.result.name} of {self.name}: {error}"
                )
                for checked in parse_context(context).derive(self._check_rules)
                for error in checked.errors
            ]
        return finding

    def get_rule_results(self, session: Session) -> list[RuleResult]:
        return [checked.result for checked in session.derive(self._check_rules)]

    def _check_rules(self, session: Session) -> list[CheckedRule]:
        return [rule.check(session) for rule in self._compiled_rules]

    def _find_use(self, context: Mapping[str, Any]) -> ProtocolFinding:
        agents = parse_context(context).agents or [MAIN_AGENT]
        return ProtocolFinding(
            self.name,
            enabled=True,
            activated=True,
            enabled_by_agent={agent: [] for agent in agents},
            activated_by_agent={agent: [] for agent in agents},
            enabled_evidence="selector",
        )


class DeclaredSkillDetector(DeclaredDetector, SkillProtocolDetector):
    """Detects a protocol by the prefixes of its skills."""

    def __init__(
        self,
        name: str,
        selector: LabelSelector | None,
        rules: Sequence[Rule],
        prefixes: Sequence[str],
    ) -> None:
        DeclaredDetector.__init__(self, name, selector, rules)
        SkillProtocolDetector.__init__(self, name, *prefixes)

    def owns(self, skill: str) -> bool:
        return SkillProtocolDetector.owns(self, skill)

    def _find_use(self, context: Mapping[str, Any]) -> ProtocolFinding:
        return SkillProtocolDetector.detect(self, context)


def add_rule_metrics(metrics: MetricSet[DeclaredRun], rules: Sequence[Rule]) -> None:
    metric = partial(metrics.metric, group=RULES_GROUP, unit="boolean", better="higher")
    metric(
        ALL_RULES_METRIC,
        formula="1 if no rule was violated.",
        skipped_when="No rule applies, or none was violated and the status of one is unknown.",
    )(lambda run: _score_rules(run.rules))
    for index, rule in enumerate(rules):
        metric(
            rule.name,
            formula=rule.description or "1 if the rule passed, and 0 if it was violated.",
            skipped_when="The rule does not apply, or its status is unknown.",
        )(partial(_score_rule, index))


def _score_rule(index: int, run: DeclaredRun) -> Score:
    rule = run.rules[index]
    if rule.status == "violated":
        return Score(0, f"Violated {pluralize(rule.violation_count, 'time')}")
    return _score_rules([rule])


def _score_rules(rules: Sequence[RuleResult]) -> Score:
    if violated := [rule.name for rule in rules if rule.status == "violated"]:
        return Score(0, f"Violated: {format_list(violated)}")
    for rule in rules:
        if rule.status == "unknown":
            raise Skip(f"{rule.name} is unknown, because {rule.reason}", code="NotRecorded")
    if all(rule.status == "not-applicable" for rule in rules):
        raise Skip("no event matched `when`", code="NotApplicable")
    return Score(1, "Not violated")


def summarize_rules(rules: Sequence[RuleResult]) -> str:
    if violated := [rule.name for rule in rules if rule.status == "violated"]:
        total = pluralize(len(rules), "rule")
        return f"{len(violated)} of {total} violated: {format_list(violated)}."
    counts = Counter(rule.status for rule in rules)
    parts = [f"{pluralize(counts['passed'], 'rule')} passed"]
    parts += [
        f"{counts[status]} {status.replace('-', ' ')}"
        for status in sorted(counts.keys() - {"passed"})
    ]
    return f"{', '.join(parts)}."


class CompositeEvaluator(ProtocolEvaluator):
    """Computes a declared protocol's metrics, followed by a plugin's."""

    def __init__(self, declared: MetricSetEvaluator, plugin: ProtocolEvaluator) -> None:
        self.name = declared.name
        self.plugin = plugin
        self.profile = plugin.profile
        self._declared = declared
        for metric in list_evaluator_metrics(plugin) or ():
            if metric.name in declared.metrics.definitions:
                raise InputError(self._format_name_conflict(metric.name))

    def list_metrics(self) -> list[MetricDescription] | None:
        plugin_metrics = list_evaluator_metrics(self.plugin)
        return None if plugin_metrics is None else [*self._declared.list_metrics(), *plugin_metrics]

    def evaluate_session(self, session: Session, judge: Judge) -> Evaluation:
        evaluation = self._declared.evaluate_session(session, judge)
        try:
            plugin_evaluation = self.plugin.evaluate_session(session, judge)
            outcomes = collect_outcomes(plugin_evaluation)
        except (Exception, SystemExit) as error:
            # Same handling as a failed metric: the others are stored, and the attempt fails.
            names = [metric.name for metric in list_evaluator_metrics(self.plugin) or ()] or [
                "plugin"
            ]
            plugin_evaluation, outcomes = (
                Evaluation(),
                [to_error_outcome(error, name) for name in names],
            )
        declared_names = self._declared.metrics.definitions
        outcomes = [
            Failed(
                name=f"plugin/{metric.name}",
                reason=self._format_name_conflict(metric.name),
                permanent=True,
            )
            if metric.name in declared_names
            else metric
            for metric in outcomes
        ]
        return replace(
            evaluation,
            outcomes=[*evaluation.outcomes, *outcomes],
            finished=plugin_evaluation.finished
            if evaluation.finished is None
            else evaluation.finished,
            details=plugin_evaluation.details | evaluation.details,
        )

    def _format_name_conflict(self, metric: str) -> str:
        return f"protocol {self.name!r} and its plugin both have a metric {metric!r}; rename one"


def list_evaluator_metrics(evaluator: ProtocolEvaluator) -> list[MetricDescription] | None:
    """Return the metrics of ``evaluator``, or ``None`` if it does not list them."""
    if isinstance(evaluator, McEvaluator | MetricSetEvaluator | CompositeEvaluator):
        return evaluator.list_metrics()
    return None


_INSTRUCTIONS = """\
You review a recorded session of AI agents that used a coordination protocol. The transcript lists
what they said and ran, in order. Long entries are cut.

Answer each question below from the transcript alone, under the question's key. First give your
reasoning in a sentence or two, naming the agents and the events that decide it. Then give a score:
1 for yes or fully, 0 for no or not at all, and a number between them for partly. Give null as the
score only if the question does not arise in this session, or the transcript cannot show the answer.
"""


class Grade(BaseModel, defer_build=True):
    reasoning: str
    score: float | None = Field(ge=0, le=1)


def add_rubrics(metrics: MetricSet[DeclaredRun], rubrics: Sequence[Rubric]) -> None:
    # Sort and normalize, so that reordering or rewrapping questions reuses the stored verdict.
    texts = {rubric.name: " ".join(rubric.question.split()) for rubric in rubrics}
    keys = {text: f"q{number}" for number, text in enumerate(sorted(set(texts.values())), 1)}
    fields: dict[str, Any] = dict.fromkeys(keys.values(), Grade)
    answer = create_model("Grades", **fields)
    # The author of a declaration is trusted to instruct the judge. Session content is not.
    instructions = "\n".join([_INSTRUCTIONS, *(f"{key}: {text}" for text, key in keys.items())])

    def score_rubric(key: str, run: DeclaredRun, judge: Judge) -> Score:
        grades, verdict = judge.ask(Question(instructions, {"transcript": run.transcript}, answer))
        grade: Grade = getattr(grades, key)
        if grade.score is None:
            # Omit the judge's reasoning: it can quote the session, and reasons appear in status.
            raise Skip(
                "the judge found that the question does not arise, or cannot be answered",
                code="NotApplicable",
            )
        return Score(grade.score, grade.reasoning, verdicts=[verdict])

    for name, text in texts.items():
        metrics.metric(
            name,
            group="rubrics",
            unit="share",
            formula=text,
            skipped_when="There is no judge, or it finds that the question does not arise.",
            judged=True,
        )(partial(score_rubric, keys[text]))
