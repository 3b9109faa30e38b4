"""What all routes share: request parameters, and errors as RFC 9457 problem details."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, FastAPI, Path, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cognition_protocols.base.errors import (
    AttemptError,
    DependencyError,
    Error,
    InputError,
    SessionNotFound,
    SessionTooLarge,
)
from cognition_protocols.base.records import Record
from cognition_protocols.queries.repository import ContentWithheld, ReadOnlySource, ResultRepository
from cognition_protocols.results.filters import Selection, parse_selection
from cognition_protocols.results.timeline import TimelineItemNotFound

API_PREFIX = "/api/v1"
#: The path of one session, for routes that take a ``SessionId``. Register longer paths first.
SESSION_PATH = API_PREFIX + "/sessions/{id:path}"
ANNOTATIONS_SUFFIX = "/annotations"
_ID_PLACEHOLDER = "-"

#: A parameter that may be repeated. Each value can cost a query of the graph.
Repeated = Annotated[list[str], Field(max_length=100)]


class FilterParameters(Record):
    """Session filter parameters. Subclass it, and declare it as ``Annotated[..., Query()]``."""

    model_config = ConfigDict(extra="forbid", validate_by_name=False, defer_build=False)

    protocol: Repeated = Field([], description="Only sessions that had any of these protocols.")
    agent: Repeated = Field([], description="Only sessions with any of these agents.")
    since: str | None = Field(None, description="Earliest start time: a date, a time, or `7d`.")
    until: str | None = Field(None, description="Only sessions that started before this time.")
    where: Repeated = Field([], description="Only sessions with this label, as `KEY=VALUE`.")

    def to_selection(self) -> Selection:
        return parse_selection(
            **self.model_dump(include={*FilterParameters.model_fields, "session"})
        )


class EncodedPathMiddleware:
    """Middleware that keeps session paths encoded, so ``%2Ftimeline`` does not match a route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith(f"{API_PREFIX}/sessions/"):
            scope = {**scope, "path": scope["raw_path"].decode(errors="replace")}
        await self._app(scope, receive, send)


async def _get_repository(request: Request) -> ResultRepository:
    repository: ResultRepository = request.app.state.repository
    return repository


async def _get_session_id(
    id: Annotated[str, Path(description="The session's id, percent-encoded; or `-`.")],
    session: Annotated[
        str | None,
        Query(description="The id, after `-` in the path. Clients drop `.` and `..` from paths."),
    ] = None,
) -> str:
    if session is None:
        return unquote(id)
    if id != _ID_PLACEHOLDER:
        raise InputError(f"with ?session=, the id in the path must be {_ID_PLACEHOLDER}")
    return session


RepositoryDependency = Annotated[ResultRepository, Depends(_get_repository)]
SessionId = Annotated[str, Depends(_get_session_id)]


logger = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"

# The first matching type applies.
_STATUSES: tuple[tuple[type[Error], int], ...] = (
    (SessionNotFound, 404),
    (TimelineItemNotFound, 404),
    (ContentWithheld, 403),
    (ReadOnlySource, 409),
    (SessionTooLarge, 422),
    (InputError, 400),
    # The graph reports that the conversation has expired or was never stored.
    (AttemptError, 410),
    (DependencyError, 503),
)


class Problem(Record):
    """An error response in the format of RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="What happened, and what to do.")
    reason: str = Field(description="A machine-readable code, such as `SessionNotFound`.")


def build_problem_response(
    status: int, detail: str, reason: str = "", headers: Mapping[str, str] | None = None
) -> Response:
    title = HTTPStatus(status).phrase
    body = Problem(
        title=title,
        status=status,
        detail=detail.encode(errors="replace").decode(),
        reason=reason or title.replace(" ", ""),
    )
    return Response(body.model_dump_json(), status, headers, MEDIA_TYPE)


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(Error)
    async def handle_error(request: Request, error: Error) -> Response:
        status = next(
            (status for error_type, status in _STATUSES if isinstance(error, error_type)), 500
        )
        if status >= 500:
            logger.warning("request failed: %s", error)
        headers = {"Retry-After": "5"} if status == 503 else None
        return build_problem_response(
            status, str(error), "" if status == 400 else error.reason, headers
        )

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        messages = (
            f"{'.'.join(map(str, detail['loc'][1:]))}: {detail['msg']}" for detail in error.errors()
        )
        return build_problem_response(400, "; ".join(messages))

    @app.exception_handler(HTTPException)
    async def handle_http_exception(request: Request, error: HTTPException) -> Response:
        return build_problem_response(error.status_code, str(error.detail), headers=error.headers)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> Response:
        return build_problem_response(500, "internal error; see the server's log")
