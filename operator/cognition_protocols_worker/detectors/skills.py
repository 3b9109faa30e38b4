"""The detector of protocols that are given as skills."""

from cognition_protocols_worker.detectors import SkillProtocolDetector

__all__ = ["SkillProtocolDetector"]
