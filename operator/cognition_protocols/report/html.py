"""Writes the self-contained HTML report.

Each batch of sessions becomes two compressed blocks: rows, which the page decompresses at load for
the overview and the table, and full results, which it decompresses when a session is opened. So a
report can hold ten thousand sessions, and is written without keeping them in memory.
"""

import base64
import gzip
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TextIO

from plotly.offline import get_plotlyjs
from pydantic_core import to_json

from cognition_protocols.base.errors import AttemptError, SessionNotFound, SessionTooLarge
from cognition_protocols.prices import PriceList
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.assets import get_page_context, get_template_environment
from cognition_protocols.report.views import ExportedViews
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.rows import Legend, build_row
from cognition_protocols.results.timeline import MAX_CALL_LIMIT, Timeline
from cognition_protocols.session import Session

_BATCH_SIZE = 50


def write_html(
    results: Iterable[SessionResult],
    stream: TextIO,
    catalog: Catalog,
    load_session: Callable[[str], Session] | None = None,
    prices: PriceList | None = None,
) -> None:
    """Write the report. It includes timelines if there is a function to load sessions by id."""
    template = get_template_environment().get_template("page.html")
    with tempfile.TemporaryFile() as spool:
        legend, views = Legend(catalog), ExportedViews(spool, catalog)
        page = template.generate(
            batches=_iter_blocks(iter(results), catalog, legend, views, load_session, prices),
            # The template calls these after the last batch, when they are complete.
            legend=legend.describe_protocols,
            views=views.render_views,
            plotly=get_plotlyjs,
            **get_page_context(catalog),
        )
        stream.writelines(page)


def _iter_blocks(
    results: Iterator[SessionResult],
    catalog: Catalog,
    legend: Legend,
    views: ExportedViews,
    load_session: Callable[[str], Session] | None,
    prices: PriceList | None,
) -> Iterator[dict[str, str]]:
    """Yield blocks, keyed by HTML class. A block is a list with one item per session.

    A timeline can be large, so each has separate blocks.
    """
    while True:
        batch = []
        for result in islice(results, _BATCH_SIZE):
            batch.append(result)
            legend.add(result)
            if load_session:
                calls, texts = _export_timeline(result, load_session, catalog, prices)
                yield {"timeline": _compress(calls), "texts": _compress(texts)}
        if not batch:
            return
        views.add(batch)
        yield {
            "rows": _pack_array(json.dumps(build_row(result, catalog)) for result in batch),
            "results": _pack_array(result.model_dump_json() for result in batch),
        }


def _export_timeline(
    result: SessionResult,
    load_session: Callable[[str], Session],
    catalog: Catalog,
    prices: PriceList | None,
) -> tuple[bytes, bytes]:
    """Return the JSON of all calls, and that of their texts, which the page unpacks on demand."""
    try:
        timeline = Timeline(load_session(result.session_id), result, catalog, prices)
    except (AttemptError, SessionNotFound, SessionTooLarge) as error:
        return to_json({"missing": str(error), "reason": error.reason}), b"[]"
    page = timeline.get_page(limit=MAX_CALL_LIMIT)
    while page.next_cursor:
        next_page = timeline.get_page(cursor=page.next_cursor, limit=MAX_CALL_LIMIT)
        page.calls += next_page.calls
        page.next_cursor = next_page.next_cursor
    evidence = [(key, list(calls.items())) for key, calls in timeline.get_index().quotes.items()]
    texts = [timeline.get_full_text(call.position) for call in page.calls]
    return to_json({"page": page, "behind": evidence}), to_json(texts)


def _pack_array(documents: Iterable[str]) -> str:
    return _compress(f"[{','.join(documents)}]".encode())


def _compress(document: bytes) -> str:
    return base64.b64encode(gzip.compress(document, 6, mtime=0)).decode()
