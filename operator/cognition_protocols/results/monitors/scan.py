"""Evaluates a monitor on any source of summaries. The commands and the operator share it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime

from cognition_protocols.base.errors import Error, TimedOut
from cognition_protocols.base.filters import parse_duration
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import FilterDiagnostics, Selection
from cognition_protocols.results.monitors.model import MonitorResult
from cognition_protocols.results.monitors.spec import MonitorSpec
from cognition_protocols.results.summary import OnSummary
from cognition_protocols.runtime.threads import run_in_thread
lazy from cognition_protocols.results.monitors.evaluator import MonitorEvaluator

_TIMEOUT_SECONDS = 300

#: Fills the diagnostics, and calls the function with each summary that matches their selection.
#: The last argument names the metrics that are needed, or is ``None`` for all.
type Scan = Callable[[FilterDiagnostics, OnSummary, Sequence[str] | None], Awaitable[None]]


async def evaluate_monitor(
    spec: MonitorSpec, catalog: Catalog, scan: Scan, end_time: datetime
) -> MonitorResult:
    """Evaluate the window that ends at ``end_time``. An ``Error`` of ``scan`` gives Unknown."""
    selection = Selection(
        since=end_time - parse_duration(spec.window),
        until=end_time,
        where=spec.selector.match_labels if spec.selector else {},
    )
    diagnostics = FilterDiagnostics(selection)
    # The first use imports scipy, which takes a second or more.
    evaluator = await run_in_thread(lambda: MonitorEvaluator(spec, catalog))
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await scan(diagnostics, evaluator.add, evaluator.list_required_metrics())
    except Error as error:
        return MonitorResult(passed="Unknown", reason=error.reason, message=str(error))
    except TimeoutError:
        message = f"reading the window took over {_TIMEOUT_SECONDS} s; shorten spec.window"
        return MonitorResult(passed="Unknown", reason=TimedOut.reason, message=message)
    result = await run_in_thread(evaluator.build_result)
    # An unknown label key is only a warning here: its first session may arrive later.
    diagnostics.report_problems(
        lambda error: result.warnings.append(str(error)), result.warnings.append
    )
    return result
