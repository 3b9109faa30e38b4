"""The HTTP API and its OpenAPI document.

It returns the JSON of the CLI commands, and takes their flags as parameters.
"""

from collections import Counter
from itertools import chain
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from pydantic import Field

from cognition_protocols.base.errors import InputError
from cognition_protocols.protocols.catalog import MetricsReport
from cognition_protocols.queries.repository import (
    DEFAULT_PAGE_SIZE,
    MAX_PAGE_SIZE,
    MonitorCache,
    ResultPage,
)
from cognition_protocols.queries.source import ComparisonQuery
from cognition_protocols.queries.timelines import TimelineCache
from cognition_protocols.results.comparison.model import (
    DEFAULT_MIN_EFFECT,
    MIN_EFFECT_HELP,
    ComparisonReport,
)
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.monitors.model import MonitorsReport
from cognition_protocols.results.rules import RulesReport
from cognition_protocols.results.skills import SkillsReport
from cognition_protocols.results.timeline import (
    DEFAULT_CALL_LIMIT,
    DEFAULT_TEXT_LIMIT,
    MAX_CALL_LIMIT,
    MAX_TEXT_LIMIT,
    CallText,
    TimelinePage,
)
from cognition_protocols.results.timeline.model import CallFilter, PartName
from cognition_protocols.runtime.threads import run_in_thread
from cognition_protocols.serve.requests import (
    ANNOTATIONS_SUFFIX,
    API_PREFIX,
    MEDIA_TYPE,
    SESSION_PATH,
    FilterParameters,
    Problem,
    Repeated,
    RepositoryDependency,
    SessionId,
)
from cognition_protocols.storage.annotations import Annotations

router = APIRouter()


class _ListParameters(FilterParameters):
    session: Repeated = Field([], description="Only the sessions with these ids.")
    cursor: str | None = Field(None, description="The `nextCursor` of the previous page.")
    limit: int = Field(
        DEFAULT_PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE, description="The maximum sessions per page."
    )


class _ScoreParameters(FilterParameters):
    lower_is_better: Repeated = Field(
        [], alias="lower-is-better", description="The scores for which lower is better."
    )


class _CompareParameters(_ScoreParameters):
    by: str = Field(
        description="The key to group by: a label, `path`, `activated.PROTOCOL`, `rule.NAME`, "
        "`skill.NAME` or `skillVersion.NAME`."
    )
    baseline: str | None = Field(None, description="The group to compare with.")
    pair_by: str | None = Field(
        None, alias="pair-by", description="Pair the runs of one task: a label, or `sessionId`."
    )
    measure: Repeated = Field([], description="Only these measures. A protocol selects its own.")
    min_effect: str = Field(
        str(DEFAULT_MIN_EFFECT), alias="min-effect", description=MIN_EFFECT_HELP
    )


async def _get_timelines(request: Request) -> TimelineCache:
    timelines: TimelineCache = request.app.state.timelines
    return timelines


_TimelinesDependency = Annotated[TimelineCache, Depends(_get_timelines)]


@router.get(f"{API_PREFIX}/sessions")
async def list_sessions(
    repository: RepositoryDependency, parameters: Annotated[_ListParameters, Query()]
) -> ResultPage:
    """List session results, one page at a time, as `report` and `analyze` print them."""
    return await repository.get_page(parameters.to_selection(), parameters.cursor, parameters.limit)


# Routes below a session's path must precede get_session, whose id matches the rest of the path.
@router.get(f"{SESSION_PATH}/timeline")
async def get_timeline(
    timelines: _TimelinesDependency,
    session_id: SessionId,
    about: Annotated[
        str | None, Query(description="Only the calls of the link or phase with this key.")
    ] = None,
    agent: Annotated[str | None, Query(description="Only this agent's calls.")] = None,
    only: Annotated[
        CallFilter | None,
        Query(description="Only failed calls, violations, both (`problems`), or user messages."),
    ] = None,
    q: Annotated[
        str | None,
        Query(max_length=200, description="Only the calls that contain this text, in any case."),
    ] = None,
    nested: Annotated[
        bool, Query(description="List each call's nested calls directly after it.")
    ] = False,
    after: Annotated[
        str | None, Query(description="Without a cursor, start the page after this call.")
    ] = None,
    around: Annotated[
        str | None, Query(description="Without a cursor, return the page that contains this call.")
    ] = None,
    position: Annotated[
        int, Query(ge=0, description="Without a cursor, return the page at this position.")
    ] = 0,
    trace: Annotated[
        bool,
        Query(description="False omits what is slow: phases, links, costs and user messages."),
    ] = True,
    cursor: Annotated[str | None, Query(description="The previous page's `nextCursor`.")] = None,
    limit: Annotated[
        int, Query(ge=1, le=MAX_CALL_LIMIT, description="The maximum calls per page.")
    ] = DEFAULT_CALL_LIMIT,
) -> TimelinePage:
    """Get a session's calls in order, its protocol phases, and the evidence for each finding."""
    timeline = await timelines.get_timeline(session_id)
    return await run_in_thread(
        lambda: timeline.get_page(
            cursor=cursor,
            limit=limit,
            about=about,
            agent=agent,
            only=only,
            query=q,
            nested=nested,
            after=after,
            around=around,
            position=position,
            trace=trace,
        )
    )


@router.get(f"{SESSION_PATH}/timeline/text")
async def get_call_text(
    timelines: _TimelinesDependency,
    session_id: SessionId,
    call: Annotated[str, Query(description="The `id` of a call in the timeline.")],
    part: Annotated[PartName | None, Query(description="By default, both.")] = None,
    offset: Annotated[int, Query(ge=0, description="The `nextOffset` of the part.")] = 0,
    limit: Annotated[
        int, Query(ge=1, le=MAX_TEXT_LIMIT, description="The maximum characters per part.")
    ] = DEFAULT_TEXT_LIMIT,
    recorded: Annotated[
        bool, Query(description="Return the payloads as recorded, including the full prompt.")
    ] = False,
) -> CallText:
    """Get the input and output of one call."""
    timeline = await timelines.get_timeline(session_id)
    return await run_in_thread(
        lambda: timeline.get_text(call, part=part, offset=offset, limit=limit, recorded=recorded)
    )


@router.patch(SESSION_PATH + ANNOTATIONS_SUFFIX)
async def annotate_session(
    repository: RepositoryDependency, session_id: SessionId, update: Annotations
) -> Annotations:
    """Add scores and labels to a stored session, and get all of its annotations."""
    return await repository.annotate_session(session_id, update)


@router.get(SESSION_PATH)
async def get_session(repository: RepositoryDependency, session_id: SessionId) -> SessionResult:
    """Get the result of one session."""
    return await repository.get_result(session_id)


@router.get(f"{API_PREFIX}/compare")
async def compare(
    repository: RepositoryDependency, parameters: Annotated[_CompareParameters, Query()]
) -> ComparisonReport:
    """Compare groups of sessions, with a difference and a confidence interval per measure."""
    measures = [name for value in parameters.measure for name in value.split(",")]
    query = ComparisonQuery(
        parameters.by,
        parameters.baseline,
        parameters.pair_by,
        measures,
        parameters.min_effect,
        parameters.lower_is_better,
    )
    return await repository.get_comparison(query, parameters.to_selection())


@router.get(f"{API_PREFIX}/monitors")
async def list_monitors(request: Request) -> MonitorsReport:
    """List the monitors of `serve --monitor`. A result is reused for its `spec.interval`."""
    monitors: MonitorCache = request.app.state.monitors
    return await monitors.get_report()


@router.get(f"{API_PREFIX}/skills")
async def list_skills(
    repository: RepositoryDependency, parameters: Annotated[FilterParameters, Query()]
) -> SkillsReport:
    """List skills, with how often each was listed and used, and the token cost of listing it."""
    return await repository.get_skills(parameters.to_selection())


@router.get(f"{API_PREFIX}/rules")
async def list_rules(
    repository: RepositoryDependency, parameters: Annotated[_ScoreParameters, Query()]
) -> RulesReport:
    """List rules, with their violations, and how scores and cost differ when each is violated."""
    return await repository.get_rules(parameters.to_selection(), parameters.lower_is_better)


@router.get(f"{API_PREFIX}/metrics")
async def list_metrics(repository: RepositoryDependency) -> MetricsReport:
    """List the metrics, with their formulas."""
    return await repository.list_metrics()


_ERROR_RESPONSES = {
    "4XX": "The request is invalid or not allowed, or the session does not exist.",
    "5XX": "Sessions are temporarily unavailable, or an internal error occurred.",
}


def customize_openapi(app: FastAPI, *, needs_token: bool) -> None:
    """Replace FastAPI's error schemas with ``Problem``. Call it after adding all routes."""
    # FastAPI caches the document, so it serves these changes.
    document = app.openapi()
    document["paths"] = {
        path: item for path, item in document["paths"].items() if path.startswith(API_PREFIX)
    }
    schemas = document["components"]["schemas"]
    schemas["Problem"] = Problem.model_json_schema(mode="serialization")
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for operation in chain.from_iterable(map(dict.values, document["paths"].values())):
        responses = operation["responses"]
        responses.pop("422", None)
        responses |= {
            code: {"description": description, "content": content}
            for code, description in _ERROR_RESPONSES.items()
        }
        for parameter in operation.get("parameters", ()):
            _remove_null_type(parameter["schema"])
    if needs_token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]


def _remove_null_type(schema: dict[str, Any]) -> None:
    """Remove null from the types of ``schema``, because a query string cannot express it."""
    variants = [variant for variant in schema.get("anyOf", ()) if variant != {"type": "null"}]
    if len(variants) == 1:
        del schema["anyOf"]
        schema |= variants[0]


async def validate_query_parameters(request: Request) -> None:
    """Reject unknown or repeated parameters. A misspelled filter would match every session."""
    path_item = request.app.openapi()["paths"].get(request.scope["route"].path_format)
    if not path_item:
        return
    parameters = path_item[request.method.lower()].get("parameters", ())
    known = {
        parameter["name"]: parameter["schema"]
        for parameter in parameters
        if parameter["in"] == "query"
    }
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in known:
            hint = f"there {'are' if len(known) > 1 else 'is'} {', '.join(known) or 'none'}"
            raise InputError(f"unknown parameter {name[:80]!r}; {hint}")
        if count > 1 and known[name].get("type") != "array":
            raise InputError(f"the parameter {name} may be given only once")
