"""The live page and the exported file, for a graph with judged and failed metrics."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from playwright.sync_api import expect

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.queries import Graph as StoredResults
from cognition_protocols.report.html import write_html
from cognition_protocols.sandbox.examples import Scenario, generate_session
from cognition_protocols.sandbox.judge import Response, ScriptedJudge
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.detection.builders import (
    LISTING,
    SKILL,
    build_call_context,
    build_llm_call,
    build_system_message,
    build_tool_call,
)
from tests.support.exported_page import get_matching_totals
from tests.support.graph import Graph
from tests.support.http_server import run_server
from tests.support.waiting import wait_until

UNUSUAL_TEXT = "a/../b?c=1&d+é %41#</script><img/src=x/onerror=alert(1)>"
ENDINGS = ("SUCCESS", "SUCCESS", "BEST_EFFORT", "unfinished", None, None, None)


def generate_sessions():
    for number in range(28):
        scenario = Scenario(
            lists_skills=number % 7 != 6,
            uses_accord=number % 14 in (0, 4),
            concord_ending=ENDINGS[number % 7],
            repairs=1 + number % 2,
            history_length=1,
        )
        labels = {"release": "ab"[number % 2], "team": UNUSUAL_TEXT if number % 3 else "core"}
        yield generate_session(f"s{number:02}", scenario) | {"labels": labels}
    model_call = build_llm_call([build_system_message(LISTING)]) | {"startTime": None}
    skill_call = build_tool_call("activate_skill", {"name": SKILL}) | {"startTime": None}
    yield build_call_context(model_call, skill_call) | {"session_id": UNUSUAL_TEXT}
    yield build_call_context(model_call, build_tool_call("playbook", {"title": SKILL})) | {
        "session_id": ".."
    }


@pytest.fixture(scope="module")
def live_server(neo4j_server):
    """A server of 30 sessions. The judge returns HTTP 401 for every question about `s01`."""
    graph, sessions = Graph(neo4j_server.env), list(generate_sessions())
    graph.clear()
    graph.load(*sessions)

    async def analyse():
        async with GraphStore(graph.settings) as store:
            pipeline = Pipeline.from_environment()
            for session in sessions[2:]:
                await pipeline.run(store, session["session_id"])
            for name, status in (("s00", 200), ("s01", 401)):
                judge = ScriptedJudge(lambda _, status=status: Response(status=status))
                with judge, mock.patch.dict("os.environ", judge.env):
                    await Pipeline.from_environment().run(store, name)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, analyse()).result()
    with run_server(graph=graph) as server:
        wait_until(lambda: not server.json("/page/overview")["reading"])
        server.graph, server.home_url = graph, f"{server.url}/"
        yield server
    graph.close()


@pytest.fixture(scope="module")
def exported_url(live_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    with path.open("w", encoding="utf-8") as file:
        write_html(
            StoredResults(live_server.graph.settings).stream(), file, live_server.repository.catalog
        )
    return path.as_uri()


MATCH_COUNTS_BY_QUERY = {
    "": 30,
    "page=2": 30,
    "page=99&sort=id": 30,
    "page=x&sort=-id&stray=1": 30,
    "sort=tokens": 30,
    "sort=-dollars": 30,
    "sort=-concord/ConcordRounds&chart=concord/ConcordCommitted&chart=concord/ConcordRunTokens": 30,
    "sort=accord/AccordLockRecall&chart=concord/ConcordScoreFair&chart=no/such": 30,
    "sort=no/such": 30,
    "protocol=concord": 26,
    "protocol=concord&outcome=activated": 17,
    "protocol=concord&outcome=agreed": 8,
    "protocol=concord&outcome=no-agreement": 9,
    "protocol=concord&outcome=not-started": 1,
    "protocol=concord&outcome=unused": 8,
    "protocol=concord&outcome=uncertain": 1,
    "outcome=locked": 4,
    "protocol=none": 0,
    "outcome=none": 0,
    "protocol=concord&outcome=enabled": 26,
    "agent=lead&agent=none&skill=accord-initiator&skill-listed=concord-receiver": 4,
    "agent-activated=accord/lead&cost=": 4,
    "notes=broken": 1,
    "notes=id": 0,
    "q=+S1": 10,
    "where=release=a": 14,
    "where=release=a&where=release=b&where=team=core": 10,
    "from=2026-11-02&to=9999-12-31": 28,
    "from=2026-11-10&to=2026-11-16": None,
}


def test_the_file_and_the_server_compute_the_same_totals(live_server, exported_url, visit):
    totals_by_query = get_matching_totals(live_server, visit(exported_url), MATCH_COUNTS_BY_QUERY)
    for query, expected_count in MATCH_COUNTS_BY_QUERY.items():
        match_count = totals_by_query[query]["matched"]
        assert match_count == expected_count or (expected_count is None and 0 < match_count < 28)


def test_the_file_and_the_server_render_the_same_text(live_server, exported_url, visit):
    pages = visit(live_server.home_url), visit(exported_url)
    for fragment, selector, expected_text in (
        ("#/?protocol=concord&sort=concord/ConcordScoreFair", "#overview", "failed"),
        ("#/skills", "#skills .card", "concord-initiator"),
        ("#/compare?by=release", "#compare .card", "CONCORD: Reached agreement"),
    ):
        for page in pages:
            page.evaluate("(address) => { location.hash = address; }", fragment)
            expect(page.locator(selector)).to_contain_text(expected_text)
        # Charts render asynchronously, so compare their ARIA labels, which hold the values.
        read_text_script = """(node) => {
          const copy = node.cloneNode(true);
          for (const chart of copy.querySelectorAll(".chart")) chart.replaceWith(chart.ariaLabel);
          return copy.textContent;
        }"""
        from_server, from_file = (
            page.locator(selector).evaluate(read_text_script) for page in pages
        )
        assert from_server == from_file


def test_url_state_survives_reload_back_and_theme_change(live_server, visit):
    page = visit(live_server.home_url)
    count, outcome = page.locator("#count"), page.locator("[name=outcome] option:checked")
    page.get_by_label("Outcomes of CONCORD").get_by_role("link", name="No agreement").click()
    expect(count).to_have_text("9 of 30 sessions")
    page.get_by_label("Metric to add").select_option("concord/ConcordRounds")
    page.get_by_role("button", name="Add column").click()
    page.get_by_role("button", name="Rounds ConcordRounds").click()
    rounds = ["3", "3", "2", "2", *"–" * 5]
    for action in (lambda: None, page.get_by_role("button", name="Dark theme").click, page.reload):
        action()
        expect(page.locator("td.added")).to_have_text(rounds)
        expect(outcome).to_have_text("No agreement")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")

    page.get_by_role("link", name="s02").click()
    page.get_by_role("link", name="All sessions").click()
    expect(page.locator("td.added")).to_have_text(rounds)
    page.get_by_role("link", name="Clear filters").click()
    expect(count).to_have_text("30 sessions")
    page.go_back()
    expect(count).to_have_text("9 of 30 sessions")
    page.evaluate("history.go(-5)")
    expect(count).to_have_text("30 sessions")
    expect(outcome).to_have_text("any")


def test_every_view_is_reachable_by_keyboard_on_a_narrow_screen(live_server, visit):
    page = visit(live_server.home_url, width=390)

    def tab_to(control):
        for _ in range(120):
            page.keyboard.press("Tab")
            if control.evaluate("(node) => node === document.activeElement"):
                return page.keyboard.press("Enter")
        raise AssertionError(f"no Tab reaches {control}")

    def has_no_overflow():
        overflow_script = (
            "(nodes) => nodes.filter((node) => node.scrollWidth > node.clientWidth).length"
        )
        return (
            page.locator("html, main > section:not(#session) .scroll").evaluate_all(overflow_script)
            == 0
        )

    tab_to(page.get_by_role("link", name="Ran out of repairs"))
    expect(page.locator("#count")).to_have_text("4 of 30 sessions")
    expect(page.locator(".funnel [aria-current=true]")).to_be_focused()
    tab_to(page.get_by_role("button", name="Session", exact=True))
    expect(page.locator("#table td a")).to_have_text(["s02", "s09", "s16", "s23"])
    assert page.locator("td.verdicts").first.bounding_box()["width"] > 300
    assert has_no_overflow()
    tab_to(page.get_by_role("link", name="s09"))
    expect(page.locator("#session h1")).to_be_focused()
    page.go_back()
    expect(page.get_by_role("link", name="s09")).to_be_focused()

    page.get_by_role("link", name="Compare").press("Enter")
    expect(page.locator("#compare h2")).to_contain_text("release: b (14 sessions)")
    page.get_by_label("Baseline").select_option("b")
    expect(page.locator("#compare h2")).to_contain_text("release: a (14 sessions)")
    assert has_no_overflow()
    page.get_by_role("link", name="Skills").press("Enter")
    page.get_by_role("button", name="Filters").press("Enter")
    page.get_by_label("Label").select_option("team=core")
    expect(page.locator("#skills .verdict")).to_contain_text("in 10 sessions")
    assert has_no_overflow()


def test_any_id_has_a_url_and_is_escaped_under_the_strict_csp(live_server, visit):
    policy = live_server.get("/").headers["content-security-policy"]
    assert "script-src 'self';" in policy
    assert "unsafe" not in policy
    page = visit(f"{live_server.home_url}#/?page=2")
    for name in (UNUSUAL_TEXT, ".."):
        page.get_by_role("link", name=name, exact=True).click()
        page.reload()
        expect(page.locator("#session h1")).to_have_text(name)
        page.go_back()
    page.locator(".chart").first.scroll_into_view_if_needed()
    expect(page.locator(".chart path.box").first).to_be_attached()
    page.goto(f"{live_server.home_url}#/compare?by=team")
    expect(page.locator("#compare h2")).to_contain_text(UNUSUAL_TEXT)
    expect(page.locator("img")).to_have_count(0)


def test_an_invalid_url_shows_an_error(exported_url, visit):
    page = visit(f"{exported_url}#4")
    expect(page.get_by_role("alert")).to_contain_text("by its row in an earlier report")
    for fragment, expected_text in (
        ("#/sessions/gone", "holds no session “gone”"),
        ("#/?from=2026-02-30", "from must be a date"),
        ("#/compare?by=release&baseline=b", "does not hold what the address asks for"),
    ):
        page.goto(exported_url + fragment)
        expect(page.get_by_role("alert")).to_contain_text(expected_text)


def test_an_open_page_updates_when_files_change(serve, visit, tmp_path):
    page = visit(f"{serve(tmp_path).url}/#/?q=new")
    expect(page.get_by_text("No session has been analysed yet")).to_be_visible()
    (tmp_path / "new.json").write_text(json.dumps(generate_session("new", Scenario())))
    expect(page.locator("#table td a")).to_have_text(["new"])
    (tmp_path / "new.json").unlink()
    expect(page.locator("#count")).to_have_text("No sessions")


def test_a_slow_view_shows_its_controls_and_a_loading_status(serve, visit, tmp_path):
    for number in range(6):
        labels = {"release": "ab"[number % 2], "team": "core" if number < 4 else "edge"}
        session = generate_session(f"s{number}", Scenario(history_length=1)) | {"labels": labels}
        (tmp_path / f"{number}.json").write_text(json.dumps(session))
    home_url = f"{serve(tmp_path).url}/"
    page, pending_routes = visit(home_url), []
    expect(page.locator("#count")).to_have_text("6 sessions")
    page.route(re.compile("/page/(compare|skills)"), lambda route: pending_routes.append(route))
    for view, expected_text in (("compare", "b (2 sessions)"), ("skills", "in 4 sessions")):
        page.goto(f"{home_url}#/{view}?by=release")
        section = page.locator(f"#{view}")
        expect(section.get_by_role("status")).to_contain_text("Working")
        # Changing the filter aborts the pending request.
        with page.expect_event("requestfailed"):
            page.get_by_label("Label").select_option("team=core")
        wait_until(lambda: page.wait_for_timeout(10) or "core" in pending_routes[-1].request.url)
        pending_routes[-1].continue_()
        expect(section).to_contain_text(expected_text)
        expect(section.get_by_role("status")).to_have_count(0)


def test_warnings_of_many_unreadable_files_are_collapsed(serve, visit, tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.json").write_text("{}")
    page = visit(f"{serve(tmp_path).url}/")
    expect(page.locator("#progress p.warn:visible")).to_have_count(1)
    page.get_by_text("3 more warnings").click()
    expect(page.locator("#progress p.warn:visible")).to_have_count(4)
