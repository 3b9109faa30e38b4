"""Metrics, their outcomes, and the evaluators that compute them."""

from cognition_protocols.evaluation.metrics import (
    Evaluation,
    MetricSet,
    MetricSetEvaluator,
    Overview,
    ProtocolEvaluator,
    Score,
    Skip,
)
from cognition_protocols.evaluation.outcomes import Failed, Outcome, Scored, Skipped
from cognition_protocols.evaluation.profile import Ending, ProtocolProfile
from cognition_protocols.evaluation.questions import Judge, Question, Verdict

__all__ = [
    "Ending",
    "Evaluation",
    "Failed",
    "Judge",
    "MetricSet",
    "MetricSetEvaluator",
    "Outcome",
    "Overview",
    "ProtocolEvaluator",
    "ProtocolProfile",
    "Question",
    "Score",
    "Scored",
    "Skip",
    "Skipped",
    "Verdict",
]
