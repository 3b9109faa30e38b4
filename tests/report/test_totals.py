"""The terminal and the page compute the same totals."""

import io
import json
import re
from datetime import UTC, datetime

import pytest

from cognition_protocols.evaluation import Scored, Skipped
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.html import write_html
from cognition_protocols.report.terminal import write_table
from cognition_protocols.results.model import Counts, ProtocolResult, SessionResult
from cognition_protocols.results.overview import OverviewQuery, compute_totals
from cognition_protocols.results.table import SessionTable
from tests.support.command import ROOT

CATALOG = Catalog.load([ROOT / "examples/protocol.yaml"])


def make_result(session_id, *runs, tokens=100, **fields):
    counts = Counts(input_tokens=tokens, output_tokens=0)
    return SessionResult(session_id=session_id, counts=counts, protocols=list(runs), **fields)


def make_run(name, finished=None, **values):
    metrics = [
        Skipped(name=metric, reason="made up")
        if value is None
        else Scored(name=metric, value=value)
        for metric, value in values.items()
    ]
    return ProtocolResult(
        name=name, enabled=True, activated=True, finished=finished, metrics=metrics
    )


def render_terminal(results):
    write_table(results, output := io.StringIO(), CATALOG)
    return " ".join(output.getvalue().split())


def get_page_totals(results, **query):
    table = SessionTable(CATALOG)
    for result in results:
        table.add(result)
    (totals,) = compute_totals(table, OverviewQuery(**query))["protocols"]
    return totals


def test_a_session_of_unknown_use_is_not_one_without_the_protocol():
    def make_enabled(agent):
        return ProtocolResult(name="concord", enabled=True, agents_enabled=[agent])

    results = [
        make_result("used", make_run("concord", True), tokens=900),
        make_result("unused", make_enabled("idle"), tokens=100, use_seen=True),
        make_result("unknown", make_enabled("unrecorded"), tokens=5000, use_seen=False),
        make_result("nothing-recorded", tokens=7000, use_seen=False),
    ]
    text = render_terminal(results)
    assert "900 with it, 100 without" in text
    assert "1 may have used it" in text
    assert "never used by idle mean tokens" in text
    assert get_page_totals(results)["tokens"]["without"] == [100] * 5


def test_an_uncertain_use_does_not_count_as_enabled():
    table = SessionTable(CATALOG)
    table.add(make_result("s", ProtocolResult(name="accord", agents_uncertain=["lead"])))
    totals = compute_totals(table, OverviewQuery())
    keys = [stage["key"] for stage in totals["legend"][0]["stages"]]
    counts = dict(zip(keys, totals["funnels"][0]["stages"], strict=True))
    (agent,) = totals["protocols"][0]["agents"]
    assert (counts["enabled"], counts["uncertain"]) == (0, 1)
    assert (agent["enabled"], agent["uncertain"]) == (0, 1)
    assert compute_totals(table, OverviewQuery(outcome="enabled"))["matched"] == 0


def test_an_unfinished_day_is_compared_with_the_same_hours_of_the_day_before():
    table = SessionTable(CATALOG)
    for day, hour in ((1, 1), (1, 20), (2, 2), (2, 3)):
        start_time = datetime(2026, 3, day, hour, tzinfo=UTC)
        table.add(make_result(f"{day}-{hour}", start_time=start_time))
    now = datetime(2026, 3, 2, 12, tzinfo=UTC).timestamp() * 1000
    query = OverviewQuery.from_parameters([("from", "2026-03-02")])
    sessions, dollars, _ = compute_totals(table, query, now)["summary"]["measures"]
    assert (sessions["current"], sessions["previous"]) == ((2, 2), (1, 1))
    assert [count for _, count in sessions["buckets"]] == [0, 0, 1, 1, *[0] * 8]
    assert dollars["total"] == (0, 0)


def test_the_terminal_and_the_page_have_the_same_headline_metrics():
    results = [make_result(name, make_run("vote", Zeta=1, Mu=2, Beta=3, Alpha=4)) for name in "ab"]
    on_page = [metric["name"] for metric in get_page_totals(results)["metrics"]]
    assert on_page == re.findall("Zeta|Mu|Beta|Alpha", render_terminal(results))
    assert len(on_page) == 3


@pytest.mark.parametrize(("judged_value", "expected"), [(1, (2, 0.5)), (None, (0, None))])
def test_a_judged_rate_counts_unfinished_runs_if_there_was_a_judge(judged_value, expected):
    results = [
        make_result("finished", make_run("concord", True, ConcordOutcomeSatisfied=judged_value)),
        make_result("unfinished", make_run("concord", False, ConcordOutcomeSatisfied=None)),
    ]
    (metric,) = get_page_totals(results, chart=["concord/ConcordOutcomeSatisfied"])["metrics"]
    assert (metric["count"], metric.get("mean")) == expected


def test_an_exported_comparison_knows_the_protocols_of_the_catalog():
    results = [
        make_result(
            f"s{n}", make_run("handoff", HandoffAcknowledged=n % 2), labels={"arm": "ab"[n % 2]}
        )
        for n in range(20)
    ]
    write_html(results, output := io.StringIO(), CATALOG)
    views = json.loads(re.search('id="views">(.*?)</script>', output.getvalue())[1])
    html = dict(views["comparisons"])["arm"]["html"]
    assert "Handoff acknowledged" in html
    assert "--protocol FILE" not in html
