"""The overview and the rules, compare and skills views in a browser, on the embedded store."""

import asyncio
import csv
import io
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx
import pytest
from playwright.sync_api import expect

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.queries.stores import DataDirectory
from cognition_protocols.report.html import write_html
from cognition_protocols.results.monitors.spec import MonitorSpec
from cognition_protocols.session import parse_context
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.sqlite.store import SqliteStore
from tests.serve.test_live_data import (
    CODING_RULES,
    PUSH_SESSION,
    PUSH_TRACE,
    get_rule_statuses,
    run_live_server,
)
from tests.support.command import EXAMPLES, ROOT
from tests.support.exported_page import get_matching_totals
from tests.support.http_server import make_minimal_session, run_server, write_sessions
from tests.support.otlp import send_otlp
from tests.support.rules import write_protocol
from tests.support.waiting import wait_until

TOKEN = "made-up-token"
POLL_INTERVAL_MS, POLL_TIMEOUT_MS = 3000, 8000
RULE = "name: LookupFirst, when: {tools: [refund]}, requireBefore: {tools: [get_order]}"


def build_refund_session(session_id, day, *, has_lookup, team="a"):
    start = datetime(2026, 3, day, 12, tzinfo=UTC).timestamp()
    session = make_minimal_session(session_id, team=team)
    session["llm_spans"][0] |= {"startTime": start, "endTime": start + 1}
    session["tool_spans"] = [
        {"spanId": name, "toolName": name, "agentName": "lead", "toolArguments": "{}"}
        | {"toolOutput": "ok", "startTime": start + 2 + index, "endTime": start + 2.5 + index}
        for index, name in enumerate(["get_order", "refund"] if has_lookup else ["refund"])
    ]
    return parse_context(session)


async def populate_store(directory, pipeline):
    """Store 32 sessions in March 2026, none with a price.

    Of 10 in the first week, 5 violate the rule, and of 20 in the second, 4. `=unchecked` predates
    the rule, and `stale` has changed since its analysis.
    """
    async with SqliteStore(directory, create=True) as store:
        for index in range(30):
            day, has_lookup = (
                (1 + index % 7, index < 5) if index < 10 else (8 + index % 7, index > 13)
            )
            name = f"s{index:02}"
            await store.load_session(
                build_refund_session(name, day, has_lookup=has_lookup, team="ab"[index % 2])
            )
            await pipeline.run(store, name)
            await store.annotate_session(name, Annotations(scores={"reward": int(has_lookup)}))
        await store.load_session(build_refund_session("=unchecked", 9, has_lookup=True))
        await Pipeline.from_environment().run(store, "=unchecked")
        await store.load_session(parse_context(make_minimal_session("stale") | {"llm_spans": []}))
        await pipeline.run(store, "stale")
        await store.load_session(build_refund_session("stale", 9, has_lookup=False))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    pipeline = Pipeline.from_options(protocol_files=[write_protocol(directory, RULE)])
    objective = {"measure": "shop/LookupFirst", "min": 0.99}
    monitor = MonitorSpec.model_validate({"window": "9999d", "objectives": [objective]})

    def populate_and_export():
        asyncio.run(populate_store(directory / "data", pipeline))
        with (directory / "report.html").open("w", encoding="utf-8") as file:
            results = DataDirectory(directory / "data", pipeline.catalog).stream()
            write_html(results, file, pipeline.catalog)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(populate_and_export).result()
    repository = DataDirectory(directory / "data", pipeline.catalog)
    with run_server(repository=repository, monitors={"lookups": monitor}) as client:
        wait_until(lambda: not client.json("/page/overview")["reading"])
        client.urls = {"live": f"{client.url}/", "file": (directory / "report.html").as_uri()}
        yield client


@pytest.fixture
def page(browser):
    """A page whose clock a test can advance, and that may log failed requests."""
    with browser.new_context() as context:
        page = context.new_page()
        page.clock.install()
        yield page


def test_the_file_and_the_server_compute_the_same_summary(server, visit):
    counts_by_query = {
        "": 32,
        "from=2026-03-08&to=2026-03-14": 21,
        "from=2026-03-13&where=team=a": 3,
        "from=0001-01-01&to=2026-03-01": 2,
        "violated=shop/LookupFirst&sort=score.reward": 9,
        "unknown=shop/LookupFirst&rules=unknown": 1,
        "score=reward&cost=unknown&sort=-score.reward": 30,
        "notes=stale": 2,
    }
    totals = get_matching_totals(server, visit(server.urls["file"]), counts_by_query)
    assert {query: item["matched"] for query, item in totals.items()} == counts_by_query


@pytest.mark.parametrize("source", ["live", "file"])
def test_totals_lead_to_sessions_and_to_a_csv_file(server, visit, source):
    page = visit(f"{server.urls[source]}#/?from=2026-03-08&to=2026-03-14")
    expect(page.locator(".tile .total")).to_have_text(["21", "unknown", "80%", "0.8"])
    expect(page.locator(".tile .change")).to_have_text(
        ["▲ 110% (10 → 21)", "no value in the period", "▲ 30 pt (50% → 80%)", "▲ 0.3 (0.5 → 0.8)"]
    )
    expect(page.locator(".tile .details").nth(2)).to_have_text("16 passed · 4 violated · 1 unknown")
    expect(page.locator("#funnels > *")).to_have_count(0)
    if source == "live":
        expect(page.locator("#monitors")).to_contain_text("1 failing")

    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    text = download.value.path().read_text()
    rows = {row["sessionId"]: row for row in csv.DictReader(io.StringIO(text))}
    assert len(rows) == 21
    assert (rows["'=unchecked"]["rules"], rows["'=unchecked"]["dollars"]) == ("unknown", "")
    assert (rows["s10"]["violated"], rows["s10"]["scores.reward"]) == ("shop/LookupFirst", "0")

    page.get_by_role("link", name="shop/LookupFirst 4 20%").click()
    expect(page.locator("#count")).to_have_text("4 of 32 sessions")
    expect(page.locator("#table td a").first).to_be_in_viewport()
    page.locator("#table").get_by_role("link", name="s10").click()
    expect(page).to_have_url(re.compile(r"#/sessions/s10\?protocol=shop&rule=LookupFirst"))


@pytest.mark.parametrize("source", ["live", "file"])
def test_the_rules_view_explains_unknown_and_links_to_violations(server, visit, source):
    page = visit(f"{server.urls[source]}#/rules")
    expect(page.locator("#rules")).to_contain_text("Unknown in 1 session: the rule was not checked")
    expect(page.locator("#rules .warnings li").first).to_be_hidden()
    expect(page.get_by_role("link", name="s05")).to_have_attribute(
        "href", "#/sessions/s05?protocol=shop&rule=LookupFirst&cause=missing&offender=lead"
    )
    counts = "9 violated", "21 passed", "1 unknown", "1 not applicable", "9 sessions", "1 session"
    for name in counts:
        page.locator("#rules").get_by_role("link", name=name).click()
        expect(page.locator("#count")).to_have_text(f"{name.split()[0]} of 32 sessions")
        page.go_back()


def test_typed_dates_apply_carry_over_and_survive_a_new_baseline(server, page):
    page.goto(server.urls["live"])
    for name, keys in (("From", "03082026"), ("To", "03142026")):
        page.get_by_label(name, exact=True).focus()
        for key in keys:
            page.keyboard.press(key)
            page.clock.run_for(250)
            expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator("#count")).to_have_text("21 of 32 sessions")
    page.get_by_label("To", exact=True).fill("2026-03-01")
    expect(page.get_by_role("alert")).to_contain_text("From is after To")

    page.get_by_role("link", name="Compare").click()
    expect(page.locator(".answers")).to_contain_text("b (10 sessions) against a (11 sessions)")
    page.get_by_label("From", exact=True).fill("2026-03-13")
    page.get_by_label("Baseline").select_option("b")
    expect(page.locator(".answers")).to_contain_text("a (3 sessions) against b (3 sessions)")
    expect(page.get_by_label("From", exact=True)).to_have_value("2026-03-13")
    page.locator(".answers a").first.click()
    expect(page.locator("#count")).to_have_text("3 of 32 sessions")


def test_a_preset_selects_the_last_days_and_next_shows_the_first_row(server, visit):
    page = visit(server.urls["file"])
    page.get_by_role("link", name="7 days").click()
    expect(page.locator("#count")).to_have_text("21 of 32 sessions")
    page.get_by_role("link", name="All", exact=True).click()
    page.get_by_role("button", name="Next").click()
    page.get_by_role("button", name="Previous").click()
    expect(page.locator(".pager")).to_contain_text("1 to 25")
    expect(page.locator("#table td a").first).to_be_focused()
    expect(page.locator("#table td a").first).to_be_in_viewport()


def test_a_funnel_agrees_with_its_links_and_the_worst_value_sorts_first(served_files, visit):
    page = visit(f"{served_files.url}/#/?protocol=concord&outcome=agreed")
    line = page.get_by_label("Outcomes of CONCORD").get_by_role("link", name="Used it")
    expect(line).to_have_text("Used it 2 67%")
    expect(line.locator(".bar span")).to_have_attribute("style", re.compile("66.6"))
    line.click()
    expect(page.locator("#count")).to_have_text("2 of 4 sessions")
    page.get_by_role("button", name="Sort the sessions by Lowest satisfaction").click()
    expect(page.locator("#table td.name")).to_have_text(["no-agreement", "both-protocols"])


def test_skills_that_may_have_been_used_are_not_shown_as_enabled(serve, visit):
    server = serve(ROOT / "tests/harnesses/recordings/adk")
    sessions = server.json("/api/v1/sessions")["sessions"]
    assert not any("accord" in session["protocolsEnabled"] for session in sessions)
    funnel = visit(f"{server.url}/").get_by_label("Outcomes of ACCORD")
    expect(funnel.get_by_role("link", name="Had it")).to_have_text("Had it 0 0%")


def test_a_session_whose_content_has_expired_keeps_its_totals(page, tmp_path):
    with run_live_server(tmp_path, protocol_files=[CODING_RULES]) as client:
        send_otlp(client, PUSH_TRACE, "json")
        wait_until(lambda: get_rule_statuses(client))
    with run_live_server(tmp_path, keep_days=0.1 / 86400) as client:
        timeline_path = f"/api/v1/sessions/{PUSH_SESSION}/timeline"
        wait_until(lambda: "--keep-days" in client.get(timeline_path).text)
        page.goto(client.url)
        page.get_by_role("link", name="coding/TestsBeforePush 1 100%").click()
        page.locator("#table").get_by_role("link", name=PUSH_SESSION).click()
        expect(page.locator("#session")).to_contain_text("--keep-days")
        expect(page.locator("#session")).to_contain_text("TestsBeforePush")


def test_outdated_numbers_and_a_hanging_server_get_a_notice(serve, page, tmp_path):
    def add_session(name):
        write_sessions(tmp_path / f"{name}.json", [make_minimal_session(name)])
        wait_until(lambda: name in str(server.json("/page/overview")["rows"]))

    def wait_for_notice(text, interval_ms=POLL_INTERVAL_MS):
        wait_until(
            lambda: (
                page.clock.fast_forward(interval_ms)
                or page.wait_for_timeout(300)
                or page.locator("#notice:visible", has_text=text).count()
            )
        )

    server = serve(tmp_path)
    add_session("first")
    page.goto(f"{server.url}/#/skills")
    expect(page.locator("#skills")).to_contain_text("in 1 session")
    add_session("second")
    wait_for_notice("have changed")
    page.get_by_role("button", name="Update").click()
    expect(page.locator("#skills")).to_contain_text("in 2 sessions")

    page.get_by_role("link", name="Sessions").click()
    expect(page.locator("#table th").nth(2)).to_have_text("Agents and skills")
    expect(page.get_by_label("Protocol")).to_be_hidden()
    page.locator("#count").select_text()
    add_session("third")
    wait_for_notice("have changed")
    expect(page.locator("#count")).to_have_text("2 sessions")

    page.route("**/page/overview?*", lambda route: None)
    wait_for_notice("The server does not answer", POLL_TIMEOUT_MS)
    page.unroute_all(behavior="ignoreErrors")


@contextmanager
def run_prefix_proxy(upstream_url):
    """Serve `upstream_url` below the path /reports/, and yield that URL."""

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            if not self.path.startswith("/reports/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = upstream_url + self.path.removeprefix("/reports")
            request = httpx.Request(self.command, url, headers=self.headers.items(), content=body)
            response = transport.handle_request(request)
            self.send_response_only(response.status_code)
            for name, value in response.headers.multi_items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            return self.wfile.writelines(response.iter_raw())

        do_GET = do_POST = do_PATCH = forward_request

    with (
        httpx.HTTPTransport() as transport,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy,
    ):
        Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}/reports/"
        finally:
            proxy.shutdown()


def test_behind_a_path_prefix_an_expired_sign_in_and_a_sign_out_show_the_form(serve, page):
    def sign_in():
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("#skills")).to_contain_text("concord-initiator")

    with run_prefix_proxy(serve(EXAMPLES, serve_token=TOKEN).url) as url:
        page.goto(f"{url}#/skills")
        sign_in()
        # A browser deletes an expired cookie.
        page.context.clear_cookies()
        page.clock.fast_forward(POLL_INTERVAL_MS)
        sign_in()
        page.get_by_role("link", name="concord-initiator").click()
        expect(page.locator("#count")).to_have_text("2 of 4 sessions")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        # A request that gets 401 during the redirect reloads the page, which keeps its fragment.
        assert (page.url.partition("#")[0], page.context.cookies()) == (url, [])
