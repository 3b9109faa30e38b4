"""The names that evaluator plugins import."""

from cognition_protocols.evaluation import Evaluation, ProtocolEvaluator
from cognition_protocols.protocols.catalog import EvaluatorRegistry
from cognition_protocols_worker._standalone import McEvaluator, builtin_evaluators
from cognition_protocols_worker._standalone import create_evaluator_registry as default_registry

ENTRY_POINT_GROUP = EvaluatorRegistry.group

__all__ = [
    "ENTRY_POINT_GROUP",
    "Evaluation",
    "EvaluatorRegistry",
    "McEvaluator",
    "ProtocolEvaluator",
    "builtin_evaluators",
    "default_registry",
]
