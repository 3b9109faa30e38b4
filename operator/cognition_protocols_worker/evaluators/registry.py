"""The registry of evaluators."""

from cognition_protocols_worker.evaluators import (
    ENTRY_POINT_GROUP,
    EvaluatorRegistry,
    builtin_evaluators,
    default_registry,
)

__all__ = ["ENTRY_POINT_GROUP", "EvaluatorRegistry", "builtin_evaluators", "default_registry"]
