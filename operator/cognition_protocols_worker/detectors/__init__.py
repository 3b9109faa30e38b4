"""The names that detector plugins import."""

from cognition_protocols.detection import (
    ProtocolDetector,
    ProtocolFinding,
    SessionSpans,
    SkillProtocolDetector,
)
from cognition_protocols.protocols.builtin import builtin_detectors
from cognition_protocols.protocols.catalog import DetectorRegistry
from cognition_protocols_worker._standalone import create_detector_registry as default_registry
from cognition_protocols_worker._standalone import detect

ENTRY_POINT_GROUP = DetectorRegistry.group

__all__ = [
    "ENTRY_POINT_GROUP",
    "DetectorRegistry",
    "ProtocolDetector",
    "ProtocolFinding",
    "SessionSpans",
    "SkillProtocolDetector",
    "builtin_detectors",
    "default_registry",
    "detect",
]
