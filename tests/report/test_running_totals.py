"""The terminal's running totals, against the page's totals from stored rows."""

import pytest

from cognition_protocols import analyze
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.aggregates import ProtocolAggregates
from cognition_protocols.results.running_totals import RunningTotals
from cognition_protocols.results.table import SessionTable
from tests.support.command import EXAMPLES


def test_running_totals_equal_the_totals_of_stored_rows():
    results, catalog = analyze(EXAMPLES), Catalog.load()
    unfinished = results[0].model_copy(deep=True, update={"session_id": "unfinished"})
    for run in unfinished.protocols:
        run.finished, run.metrics = False, []
    table, totals = SessionTable(catalog), RunningTotals(catalog)
    for result in [*results, unfinished]:
        table.add(result)
        totals.add(result)

    for name in ("accord", "concord"):
        expected = ProtocolAggregates(table, name, table.indices)
        stages = {stage["key"]: stage["counts"] for stage in expected.legend["stages"]}
        means = totals.compare_mean_tokens(name, stages["activated"], stages["uncertain"])
        assert means == pytest.approx([tokens.mean() for tokens in expected.split_tokens()])
        for metric in expected.legend["metrics"]:
            values = expected.get_metric(metric["name"])[0]
            actual = totals.protocols[name].summarize_metric(metric["name"], metric["ifUnfinished"])
            assert (actual.count, actual.total) == pytest.approx((len(values), values.sum()))
