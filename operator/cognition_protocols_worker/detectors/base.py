"""The base classes of detectors."""

from cognition_protocols_worker.detectors import ProtocolDetector, ProtocolFinding, SessionSpans

__all__ = ["ProtocolDetector", "ProtocolFinding", "SessionSpans"]
