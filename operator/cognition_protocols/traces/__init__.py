"""Read trace, history and session files into sessions."""

lazy from cognition_protocols.traces.reading import read_sessions

__all__ = ["read_sessions"]
