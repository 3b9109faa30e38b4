"""The registry of detectors."""

from cognition_protocols_worker.detectors import (
    ENTRY_POINT_GROUP,
    DetectorRegistry,
    builtin_detectors,
    default_registry,
    detect,
)

__all__ = [
    "ENTRY_POINT_GROUP",
    "DetectorRegistry",
    "builtin_detectors",
    "default_registry",
    "detect",
]
