"""Splits the records that share a session id by their deployment environment."""

from collections.abc import Iterable, Mapping
from typing import Any

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.session.context import MAX_SESSION_ID
from cognition_protocols.session.merging import ENVIRONMENT, normalize_resource
from cognition_protocols.session.payloads import to_object, to_text
from cognition_protocols.traces.values import hash_json
lazy from cognition_protocols.traces.spans.model import Step

SEPARATOR = "@"


def qualify_session_id(session_id: str, environment: str) -> str:
    """Return ``session_id@environment``, or ``session_id`` if ``environment`` is empty."""
    if not environment:
        return session_id
    qualified = f"{session_id}{SEPARATOR}{environment}"
    if len(qualified) <= MAX_SESSION_ID:
        return qualified
    suffix = SEPARATOR + hash_json(qualified)
    return session_id[: MAX_SESSION_ID - len(suffix)] + suffix


def format_split_warning(session_id: str) -> str:
    """Do not reword this warning: Neo4j finds the parts of a split session by its stored text."""
    return CodedWarning(
        "SessionSplit",
        f"the session id {session_id[:80]!r} is used in several environments, so each is a session "
        "of its own; give each run its own id",
    )


def list_environments(bodies: Iterable[Any]) -> list[str]:
    """Return the environment of each span, note or session file; empty if it names none.

    A trace is one run, so all its records get the environment of its first call that has one.
    """
    bodies = list(bodies)
    first_calls: dict[str, tuple[float, str]] = {}
    for step in (body for body in bodies if not isinstance(body, dict)):
        if isinstance(step, Step) and (environment := get_environment(step.resource)):
            trace, candidate = step.key[0], (step.start, environment)
            first_calls[trace] = min(candidate, first_calls.get(trace, candidate))

    def find_environment(body: Any) -> str:
        if isinstance(body, dict):
            attributes = to_object(body.get("resource")) | to_object(body.get("labels"))
            return get_environment(attributes)
        trace = (body.key if isinstance(body, Step) else body.span)[0]
        return first_calls[trace][1] if trace in first_calls else ""

    return [find_environment(body) for body in bodies]


def get_environment(attributes: Mapping[str, Any]) -> str:
    return to_text(normalize_resource(attributes).get(ENVIRONMENT)).strip()
