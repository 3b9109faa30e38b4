"""Routes of the live page, which shares its source with the exported HTML report.

These routes are private to the page and change with it. Programs use the API.
"""

import gzip
import hashlib
import re
from collections.abc import AsyncIterator
from functools import lru_cache
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import HTMLResponse, Response, StreamingResponse
from plotly.offline import get_plotlyjs, get_plotlyjs_version
from pydantic import Field
from pydantic_core import to_json

from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.queries.overview import LiveOverview
from cognition_protocols.queries.repository import StoredResults
from cognition_protocols.queries.source import ComparisonQuery
from cognition_protocols.report import assets
from cognition_protocols.report.views import (
    render_comparison_view,
    render_rules_view,
    render_skills_view,
)
from cognition_protocols.results.overview import OverviewQuery, ViewFilters
from cognition_protocols.results.rows import build_row
from cognition_protocols.results.rules import get_rule_descriptions
from cognition_protocols.runtime.threads import run_in_thread
from cognition_protocols.serve.requests import RepositoryDependency

router = APIRouter(include_in_schema=False)


def _read_plotly_script() -> str:
    """Return plotly.js without its map styles, which the page does not use and its CSP blocks."""
    return re.sub(r'!document\.getElementById\("[0-9a-f]{64}"\)', "false", get_plotlyjs())


def _read_asset(name: str, catalog: Catalog) -> str:
    if name == "page.js":
        return assets.build_script(catalog)
    return assets.build_stylesheet() if name == "page.css" else _read_plotly_script()


class _CompareParameters(ViewFilters):
    by: str
    baseline: str = ""
    pair_by: str = Field("", alias="pair-by")


async def _get_live_overview(request: Request) -> LiveOverview:
    overview: LiveOverview = request.app.state.overview
    return overview


_OverviewDependency = Annotated[LiveOverview, Depends(_get_live_overview)]


@lru_cache(1)
def _render_page(catalog: Catalog, *, can_sign_out: bool) -> str:
    """Render the page. Asset URLs contain a content hash, so a browser can cache them forever."""
    context = assets.get_page_context(catalog)
    source = f"{context['script']}{assets.build_stylesheet()}{get_plotlyjs_version()}"
    version = hashlib.sha256(source.encode()).hexdigest()[:12]
    template = assets.get_template_environment().get_template("page.html")
    return template.render(live=version, can_sign_out=can_sign_out, **context)


@lru_cache(3)
def _compress_asset(name: str, catalog: Catalog) -> bytes:
    return gzip.compress(_read_asset(name, catalog).encode(), 4)


def _to_json_response(body: object) -> Response:
    return Response(to_json(body, inf_nan_mode="null"), media_type="application/json")


@router.api_route("/", methods=["GET", "HEAD"])
def get_page(request: Request, repository: RepositoryDependency) -> HTMLResponse:
    # A proxy that adds the token to each request leaves no cookie to delete.
    can_sign_out = request.app.state.settings.has_token and "authorization" not in request.headers
    return HTMLResponse(_render_page(repository.catalog, can_sign_out=can_sign_out))


@router.get("/page/assets/{name}")
def get_asset(
    name: Literal["page.js", "page.css", "plotly.js"],
    request: Request,
    repository: RepositoryDependency,
) -> Response:
    media_type = "text/css" if name.endswith(".css") else "text/javascript"
    headers = {"Cache-Control": "private, max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return Response(
            _read_asset(name, repository.catalog), headers=headers, media_type=media_type
        )
    return Response(
        _compress_asset(name, repository.catalog),
        200,
        headers | {"Content-Encoding": "gzip"},
        media_type,
    )


@router.get("/page/overview")
async def get_overview(live: _OverviewDependency, request: Request) -> Response:
    query = OverviewQuery.from_parameters(request.query_params.multi_items())
    return _to_json_response(await live.get_totals(query))


@router.get("/page/rows")
async def list_rows(live: _OverviewDependency, request: Request) -> Response:
    query = OverviewQuery.from_parameters(request.query_params.multi_items())
    session_ids = await live.list_session_ids(query)

    async def iter_chunks() -> AsyncIterator[bytes]:
        separator = b""
        yield b"["
        async for rows in live.iter_row_batches(session_ids):
            yield separator + to_json(rows, inf_nan_mode="null")[1:-1]
            separator = b","
        yield b"]"

    return StreamingResponse(iter_chunks(), media_type="application/json")


@router.get("/page/status")
async def get_status(live: _OverviewDependency) -> Response:
    return _to_json_response(live.get_status())


@router.get("/page/choices")
async def get_filter_choices(live: _OverviewDependency) -> Response:
    return _to_json_response(await live.get_choices())


@router.get("/page/session")
async def get_session(repository: RepositoryDependency, id: str) -> Response:
    result = await repository.get_result(id)
    return _to_json_response(
        {
            "row": build_row(result, repository.catalog),
            "result": result,
            "ruleDescriptions": get_rule_descriptions(repository.catalog),
            "canAnnotate": isinstance(repository, StoredResults),
        }
    )


@router.get("/page/compare")
async def get_comparison(
    repository: RepositoryDependency, parameters: Annotated[_CompareParameters, Query()]
) -> Response:
    query = ComparisonQuery(parameters.by, parameters.baseline or None, parameters.pair_by or None)
    report = await repository.get_comparison(query, parameters.to_selection())
    return _to_json_response(
        await run_in_thread(lambda: render_comparison_view(report, repository.catalog))
    )


@router.get("/page/rules")
async def get_rules(
    repository: RepositoryDependency, parameters: Annotated[ViewFilters, Query()]
) -> Response:
    report = await repository.get_rules(parameters.to_selection())
    return _to_json_response(
        await run_in_thread(lambda: render_rules_view(report, repository.catalog))
    )


@router.get("/page/skills")
async def get_skills(
    repository: RepositoryDependency, parameters: Annotated[ViewFilters, Query()]
) -> Response:
    report = await repository.get_skills(parameters.to_selection())
    return _to_json_response(await run_in_thread(lambda: render_skills_view(report)))
