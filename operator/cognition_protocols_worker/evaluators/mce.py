"""The evaluator whose metrics a config file names."""

from cognition_protocols_worker.evaluators import McEvaluator

__all__ = ["McEvaluator"]
