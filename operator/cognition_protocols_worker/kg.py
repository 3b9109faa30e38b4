"""Reads a session, for evaluators that are given only its id."""

from typing import Any

from cognition_protocols.evaluation.metrics import EVALUATION_CONTEXT
from cognition_protocols.session import to_context
from cognition_protocols_worker._standalone import read_snapshot


class SessionReader:
    def fetch(self, resource_id: str, requirements: object = None) -> dict[str, Any]:
        """Return the full context, ignoring ``requirements``. Reuse the session being analysed."""
        current = EVALUATION_CONTEXT.get(None)
        if current and current[0].id == resource_id:
            return to_context(current[0])
        return to_context(read_snapshot(resource_id).session)


def reader() -> SessionReader:
    return SessionReader()


def fetch_session(provider: SessionReader, session_id: str) -> dict[str, Any]:
    return provider.fetch(session_id, None)
