"""Errors whose message is written for the user.

A message says in one line what happened and what to do next. It must contain no secret, because it
is shown unchanged on the terminal, in logs and in a resource's status.
"""


class Error(Exception):
    """A failure that the user can act on. Commands show it without a traceback."""

    exit_code = 3
    #: The CamelCase reason of the status condition that reports it.
    reason = "InternalError"
    #: Whether a retry would fail in the same way.
    permanent = False


class AttemptError(Error):
    """A failure whose ``reason`` is set per instance."""

    def __init__(self, reason: str, message: str, *, permanent: bool = False) -> None:
        super().__init__(message)
        self.reason, self.permanent = reason, permanent


class InputError(Error):
    """A file, flag, setting or spec is invalid."""

    exit_code = 2
    reason = "InvalidSpec"
    permanent = True


class DependencyError(Error):
    """A required server or program failed, rejected a request or is missing."""

    reason = "DependencyFailed"


class SessionNotFound(Error):
    """The session is not in the graph. It may arrive later."""

    exit_code = 2
    reason = "SessionNotFound"


class SessionTooLarge(InputError):
    """The session exceeds a size limit."""

    reason = "SessionTooLarge"


class TimedOut(Error):
    """An attempt exceeded its timeout."""

    reason = "TimedOut"


class Crashed(Error):
    """The worker process exited before its detectors and evaluators finished."""

    reason = "Crashed"


class OutOfMemory(Crashed):
    reason = "OutOfMemory"


class WaitingForMemory(Error):
    """Other sessions have reserved the memory that this session needs. The session is valid."""

    reason = "WaitingForMemory"


class GraphUnavailable(DependencyError):
    """Neo4j is temporarily unavailable. The failure is not specific to a session."""

    reason = "GraphUnavailable"


class JudgeUnavailable(DependencyError):
    """The judge gave no usable answer."""

    reason = "JudgeUnavailable"


class JudgeRefused(JudgeUnavailable):
    """The judge rejected the key, the model or the request."""

    permanent = True


class JudgeBudgetExceeded(JudgeUnavailable):
    """Judging this session would exceed the call or token budget."""

    reason = "JudgeBudgetExceeded"
    permanent = True
