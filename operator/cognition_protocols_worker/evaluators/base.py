"""The base classes of evaluators."""

from cognition_protocols_worker.evaluators import Evaluation, ProtocolEvaluator

__all__ = ["Evaluation", "ProtocolEvaluator"]
