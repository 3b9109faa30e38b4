"""Detects which agents had a protocol enabled, and which activated it."""

from cognition_protocols.detection.detector import (
    Evidence,
    ProtocolDetector,
    ProtocolFinding,
    SessionSpans,
)
from cognition_protocols.detection.skills import SkillProtocolDetector

__all__ = [
    "Evidence",
    "ProtocolDetector",
    "ProtocolFinding",
    "SessionSpans",
    "SkillProtocolDetector",
]
