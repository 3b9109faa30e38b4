"""One session in a real browser, live and as a file."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from playwright.sync_api import expect

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.settings import Limits
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.queries.repository import StoredResults
from cognition_protocols.report.html import write_html
from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from cognition_protocols.session import LLMCall, Usage, parse_context, to_context
from cognition_protocols.storage.neo4j.store import GraphStore
from cognition_protocols.storage.sqlite.store import SqliteStore
from cognition_protocols.traces import read_sessions
from tests.serve.test_page_overview import run_prefix_proxy
from tests.storage.test_spans_contract import make_call
from tests.support import command
from tests.support.http_server import run_server, write_sessions
from tests.support.in_process_intake import analyze_stored, expire_everything, receive_spans
from tests.support.protocols import make_pipeline
from tests.support.rules import START, build_call, build_session, build_shell_call

SENTENCE = "This leaves my part broken."
MARKUP = "</script></pre><img src=x onerror=alert(1)>"
CODING_RULES = command.ROOT / "examples/rules/coding.yaml"
TOKEN = "made-up-token"


@pytest.fixture
def export(tmp_path):
    def export(*sessions, content=True):
        path, pipeline = tmp_path / "report.html", make_pipeline()
        by_id = {session.id: session for session in sessions}
        with path.open("w", encoding="utf-8") as file:
            write_html(
                map(pipeline.analyze, sessions),
                file,
                pipeline.catalog,
                by_id.get if content else None,
            )
        return path.as_uri()

    return export


@pytest.fixture(params=["live", "file"])
def home_url(request, served_files, export):
    if request.param == "live":
        return f"{served_files.url}/"
    return export(
        *(parse_context(generate_session(name, scenario)) for name, scenario in EXAMPLES.items())
    )


def test_three_clicks_lead_from_no_agreement_to_the_sentence(visit, home_url):
    page = visit(home_url)
    page.get_by_label("Outcomes of CONCORD").get_by_role("link", name="No agreement").click()
    expect(page.locator("#count")).to_have_text("1 of 4 sessions")
    page.get_by_role("link", name="no-agreement", exact=True).click()
    page.get_by_role("link", name="Show why").click()

    expect(page.locator(".reader mark")).to_have_text(SENTENCE)
    expect(page.locator(".reader blockquote")).to_be_in_viewport()
    expect(page).to_have_url(re.compile(r"no-agreement\?about=concord/verdict&call=llm-27$"))
    page.reload()
    expect(page.locator(".reader mark")).to_be_in_viewport()

    metric = page.get_by_role("row", name="Repair rounds ConcordRepairRounds").get_by_role("link")
    metric.click()
    expect(page.locator("#timeline .notice")).to_contain_text("The repairs that were proposed")
    page.go_back()
    expect(metric).to_be_focused()
    expect(metric).to_be_in_viewport()


@pytest.mark.parametrize("home_url", ["file"], indirect=True)
def test_the_keyboard_and_the_lanes_reach_every_call(visit, home_url):
    page = visit(f"{home_url}#/sessions/both-protocols")
    current, keyboard = page.locator(".call[aria-current]"), page.keyboard
    page.locator(".call").first.press("End")
    expect(page.locator("#timeline .pager")).to_contain_text("101 to 124 of 124")
    expect(current).to_be_focused()

    page.locator(".call").first.click()
    expect(page.locator(".call").first).to_have_attribute("aria-current", "true")
    keyboard.press("ArrowUp")
    expect(page.locator("#timeline .pager")).to_contain_text("1 to 100 of 124")
    expect(page.locator(".call").last).to_be_focused()
    keyboard.press("Enter")
    expect(page.get_by_role("region", name="The chosen call")).to_be_focused()
    keyboard.press("Escape")
    expect(page.locator(".reader")).to_be_hidden()
    expect(page.locator(".call").last).to_be_focused()

    page.locator(".lane", has_text="database").locator(".strip").click()
    expect(page.locator(".reader h3 .agent")).to_have_text("database")
    page.get_by_label("Phase").select_option("accord/phase/frame")
    page.get_by_role("combobox", name="Agent").select_option("api")
    expect(page.locator(".call .agent")).to_have_text(["api", "api"])


def test_a_narrow_screen_shows_verdicts_scores_and_reasons_unclipped(visit, served_files):
    page = visit(f"{served_files.url}/#/sessions/no-agreement", width=390)
    expect(page.locator(".grid a[href]")).to_have_count(20)
    bounding_boxes_script = "all => all.map((each) => each.getBoundingClientRect().toJSON())"

    for selector in (".verdict", ".metrics td[data-label=Why]"):
        assert (
            min(box["width"] for box in page.locator(selector).evaluate_all(bounding_boxes_script))
            > 150
        )
    assert (
        max(box["right"] for box in page.locator("#session td").evaluate_all(bounding_boxes_script))
        < 390
    )
    page.locator(".grid td[data-label=support] a").first.click()
    expect(page.locator(".reader mark").first).to_be_in_viewport()
    expect(page.locator(".reader h3 .agent")).to_have_text("support")
    expect(page.locator("html")).to_have_js_property("scrollWidth", 390)


def test_a_long_session_of_markup_is_escaped_and_complete(visit, serve, tmp_path):
    output = MARKUP * 300 + "the end"
    call = {"agentName": MARKUP, "toolName": MARKUP, "toolArguments": json.dumps({MARKUP: MARKUP})}
    spans = [call | {"spanId": MARKUP.replace(" ", "/"), "toolOutput": output}, *[call] * 1000]
    (tmp_path / "s.json").write_text(json.dumps({"session_id": "..", "tool_spans": spans}))
    page = visit(f"{serve(tmp_path).url}/#/sessions/..")
    page.locator(".call").first.click()
    page.get_by_role("button", name="Show more").click()

    expect(page.locator(".reader pre")).to_have_text([f"{MARKUP}: {MARKUP}", output])
    page.get_by_role("button", name="As recorded").click()
    expect(page.locator(".reader pre").first).to_have_text(call["toolArguments"])
    expect(page.locator("#timeline")).to_contain_text("The calls have no times")
    expect(page.locator("img")).to_have_count(0)


def test_without_content_the_page_says_why_and_has_no_dead_link(browser, serve, export):
    server = serve(command.EXAMPLES / "no-agreement.json", content=False)
    exported_url = export(
        parse_context(generate_session("no-agreement", EXAMPLES["no-agreement"])), content=False
    )
    for home_url, flag in ((f"{server.url}/", "--no-content"), (exported_url, "--with-content")):
        # Use a plain page: the shared fixture fails on the console message for HTTP 403.
        page = browser.new_page()
        page.goto(f"{home_url}#/sessions/no-agreement?call=llm-27")
        expect(page.locator("#timeline")).to_contain_text(flag)
        expect(page.locator(".verdict").first).to_contain_text("no agreement")
        expect(page.locator("#session a[href]")).to_have_text(["← All sessions"])
        page.close()


def test_a_link_to_a_missing_call_shows_an_error(visit, export):
    home_url = export(parse_context(generate_session("s", EXAMPLES["never-used"])))
    page = visit(f"{home_url}#/sessions/s?call=gone")
    expect(page.locator("#timeline")).to_contain_text("has no call “gone”")
    page.get_by_role("button", name="Show all calls").click()
    expect(page.locator(".call")).to_have_count(8)


def test_a_run_without_a_lock_does_not_report_reaching_the_lock(visit, export, recorded_data):
    path = recorded_data / "traces/generated/openinference-two-turns.json"
    page = visit(export(*read_sessions([str(path)], Limits.load(), pytest.fail)))
    view = page.locator("#session")

    expect(view).to_contain_text("No contract was locked.")
    expect(view).to_contain_text("With no lock to end the run, all that followed its start took")
    expect(view).not_to_contain_text("Reaching the lock")
    expect(view).not_to_contain_text("`")


def build_long_session():
    """601 calls, t0 to t600. The calls t302 and t550 fail, and t400 is a forced push."""
    calls = [build_shell_call(f"echo step-{n}.", int(n in (302, 550))) for n in range(601)]
    calls[400] = build_shell_call("git push --force")
    calls[500].output = "filler " * 3000 + "the Needle"
    session = build_session(*calls)
    session.id = "long"
    return session


def build_push_sessions():
    edit = partial(build_call, "Edit", {"file_path": "app.py"})
    violated = build_session(build_shell_call("pytest"), edit(), build_shell_call("git push"))
    unknown = build_session(edit(), build_shell_call("pytest | tail"), build_shell_call("git push"))
    first, second = (build_shell_call(f"git push {remote}") for remote in ("first", "second"))
    two_causes = build_session(first, build_shell_call("pytest"), edit(), second)
    violated.id, unknown.id, two_causes.id = "violated", "unknown", "two-causes"
    for call in two_causes.tool_calls:
        call.span_id = "shared"
    return [violated, unknown, two_causes]


@pytest.fixture(scope="module")
def rule_urls(tmp_path_factory):
    """The live page and the exported file of sessions that are checked with CODING_RULES."""
    directory = tmp_path_factory.mktemp("rules")
    sessions = [dict(to_context(s)) for s in (build_long_session(), *build_push_sessions())]
    path, report = write_sessions(directory / "in/s.jsonl", sessions), directory / "report.html"
    command.run_cli("analyze", path, "--protocol", CODING_RULES, "--with-content", "-o", report)
    with run_server(path, options={"protocol_files": [CODING_RULES]}) as server:
        yield {"live": f"{server.url}/", "file": report.as_uri()}


def expect_selected_call(page, call_id):
    expect(page.locator(".call[aria-current]")).to_have_attribute("data-call", call_id)
    expect(page.locator(".reader h3 + p code")).to_have_text(call_id)


def test_next_call_follows_the_open_call_after_paging(visit, rule_urls):
    page = visit(f"{rule_urls['live']}#/sessions/long")
    page.locator(".call").nth(8).click()
    for expected_range in ("101 to 200", "201 to 300"):
        page.get_by_role("button", name="Later").click()
        expect(page.locator("#timeline .pager")).to_contain_text(expected_range)
    page.get_by_role("button", name="Next call").click()
    expect_selected_call(page, "t9")


def test_a_failures_mark_opens_the_failed_call(visit, rule_urls):
    page = visit(f"{rule_urls['live']}#/sessions/long")
    page.locator(".strip .failed").first.click()
    expect_selected_call(page, "t302")


def test_text_that_fails_to_load_gives_an_error_in_the_reader(browser, rule_urls):
    with browser.new_page() as page:
        page.goto(f"{rule_urls['live']}#/sessions/long?call=t1")
        reader = page.locator(".reader")
        expect(reader).to_contain_text("step-1.")
        page.route("**/timeline/text?*", lambda route: route.abort(), times=1)
        page.locator(".call").nth(2).click()

        expect(reader).to_contain_text("The server does not answer.")
        expect(reader).not_to_contain_text("step-1.")
        reader.get_by_role("button", name="Try again").click()
        expect(reader).to_contain_text("step-2.")


def test_end_then_escape_leaves_a_visible_focus(visit, served_files):
    page = visit(f"{served_files.url}/#/sessions/both-protocols")
    page.locator(".call").first.press("End")
    page.locator(".reader pre").first.wait_for()
    page.keyboard.press("Escape")

    expect(page.locator(".call[aria-current]")).to_have_count(0)
    expect(page.locator(".call:focus")).to_have_css("outline-style", "solid")
    expect(page.locator(".call:focus")).to_be_in_viewport()


def test_a_narrow_screen_keeps_the_list_beside_a_call_and_labels_phases(visit, served_files):
    page = visit(f"{served_files.url}/#/sessions/no-agreement", width=390)
    page.locator(".call").nth(1).click()
    expect(page.locator(".reader pre").first).to_be_in_viewport()
    calls, reader = (page.locator(selector).bounding_box() for selector in (".calls", ".reader"))

    assert min(calls["y"] + calls["height"], reader["y"]) - max(calls["y"], 0) > 250
    page.get_by_role("button", name="Repair 1 by database").click()
    expect(page.locator("#timeline .notice")).to_contain_text("Repair 1 by database")


def test_show_why_marks_a_missed_term(visit, served_files):
    page = visit(f"{served_files.url}/#/sessions/both-protocols")
    page.locator(".verdict-line", has_text="was missed").get_by_role("link").click()
    expect(page.locator(".reader mark", has_text="backlog").first).to_be_in_viewport()


@pytest.mark.parametrize("kind", ["live", "file"])
def test_search_filters_and_keys_cover_the_whole_session(visit, rule_urls, kind):
    page = visit(f"{rule_urls[kind]}#/sessions/long")
    page.locator(".call").first.wait_for()
    for key, number in zip("nnnnpp", (302, 400, 550, 302, 550, 400), strict=True):
        page.keyboard.press(key)
        expect_selected_call(page, f"t{number}")
    expect(page.locator(".reader")).to_contain_text("The run of git push --force is not allowed.")

    page.keyboard.press("/")
    page.keyboard.type("needle")
    expect(page.locator(".call mark")).to_have_text(["Needle"])
    page.locator(".call").click()
    expect(page.locator(".reader mark")).to_be_in_viewport()

    page.get_by_role("button", name="Show all calls").click()
    page.get_by_label("Kind of call").select_option("problems")
    expect(page.locator(".call .said")).to_contain_text(["Exit code 1", "--force", "Exit code 1"])


@pytest.mark.parametrize("kind", ["live", "file"])
def test_a_rules_address_opens_its_violation_or_says_why_it_is_unknown(visit, rule_urls, kind):
    page = visit(f"{rule_urls[kind]}#/sessions/violated?rule=TestsBeforePush")
    earlier, offending = page.get_by_label("Earlier call"), page.get_by_label("Offending call")

    expect(earlier).to_contain_text(["pytest", "app.py"])
    expect(offending).to_contain_text("git push")
    assert earlier.last.bounding_box()["y"] == offending.bounding_box()["y"]
    offending.get_by_role("link", name="Show in the timeline").click()
    expect_selected_call(page, "t2")

    page.goto(f"{rule_urls[kind]}#/sessions/unknown?protocol=coding&rule=TestsBeforePush")
    expect(page.locator(".session-rules [aria-current]")).to_contain_text(
        re.compile("Unknown.*because .*exit code")
    )


@pytest.mark.parametrize("kind", ["live", "file"])
def test_a_rules_example_opens_the_violation_of_its_group(visit, rule_urls, kind):
    page = visit(f"{rule_urls[kind]}#/rules")
    expect(page.locator("#rules p code").first).to_have_text("| tail")
    group = page.locator("#rules details", has_text="stale, agent").first
    group.evaluate("node => node.open = true")
    group.get_by_role("link", name="two-causes").click()
    rule = page.locator(".session-rules [aria-current]")

    expect(rule).to_contain_text("The tests pass after the last edit, and before each push.")
    expect(page.get_by_label("Offending call")).to_contain_text("git push second")
    rule.get_by_role("link", name="Previous violation").click()
    expect(page.get_by_label("Offending call")).to_contain_text("git push first")
    page.get_by_label("Offending call").get_by_role("link", name="Show in the timeline").click()
    expect(page.locator(".reader .call-violation").first).to_be_visible()


def test_a_session_without_a_protocol_shows_its_cost_skills_and_errors(visit, export):
    session = build_session(
        build_call("activate_skill", {"name": "deploy"}), build_shell_call("make", exit_code=2)
    )
    session.llm_calls = [
        LLMCall(model=model, start=START - 9, end=START - 8, usage=Usage(4000, 100, 1000))
        for model in ("gpt-4o", "made-up-model")
    ]
    page = visit(export(session))

    expect(page.locator(".session-totals dd").first).to_have_text("at least $0.0098")
    expect(page.locator(".session-fact")).to_contain_text(["Used: deploy.", "Bash Exit code 2"])
    expect(page.locator(".call .usage")).to_have_text(["4K25%100$0.0098", "4K25%100?"])


@pytest.fixture
def serve_store(serve, tmp_path):
    """Serves an embedded store of the session `violated`, after ``change(store)``."""
    create_store = partial(SqliteStore, tmp_path / "data", create=True)

    def serve_store(change=None, content=True):
        async def store_session():
            async with create_store() as store:
                await store.load_session(build_push_sessions()[0])
                await Pipeline.from_environment([CODING_RULES]).run(store, "violated")
                if change:
                    await change(store)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, store_session()).result()
        repository = StoredResults(create_store, Catalog.load([CODING_RULES]), content=content)
        return serve(repository=repository, content=content, serve_token=TOKEN)

    return serve_store


def test_a_signed_in_user_adds_a_score_and_another_origin_cannot(browser, serve_store, serve):
    server, other_server = serve_store(), serve(command.EXAMPLES / "no-protocol.json")
    with browser.new_context() as context:
        page, other_page = context.new_page(), context.new_page()
        page.goto(f"{server.url}/?token={TOKEN}#/sessions/violated")
        page.get_by_text("Add a score").click()
        for label, text in (("Name", "rating"), ("Value", "4.5"), ("Note", MARKUP)):
            page.get_by_label(label, exact=True).fill(text)
        page.get_by_role("button", name="Save score").click()
        expect(page.get_by_label("Scores")).to_have_text(f"rating 4.5 {MARKUP}")

        # The ports of a host share cookies. Unlike our page, this one has no CSP to stop it.
        other_page.route(other_server.url + "/", lambda route: route.fulfill(body="<p>"))
        other_page.goto(other_server.url)
        send_request = """([url, method, mode]) => fetch(url, {
          method, mode, credentials: "include", headers: { "Content-Type": "application/json" },
          body: '{"scores": {"rating": 0}}',
        }).then((response) => response.type, (error) => error.name)"""
        url = f"{server.url}/api/v1/sessions/violated/annotations"
        assert other_page.evaluate(send_request, [url, "PATCH", "cors"]) == "TypeError"
        other_page.evaluate(send_request, [url, "POST", "no-cors"])

        page.reload()
        expect(page.get_by_label("Scores")).to_have_text(f"rating 4.5 {MARKUP}")
        assert page.evaluate(send_request, [url, "PATCH", "cors"]) == "basic"

        page.get_by_text("Add a score").click()
        for label in ("Name", "Value"):
            page.get_by_label(label, exact=True).fill("1")
        context.clear_cookies()
        page.get_by_role("button", name="Save score").click()
        expect(page.get_by_role("link", name="Sign in again")).to_be_visible()
        expect(page.get_by_label("Value")).to_have_value("1")


@pytest.mark.server
def test_a_session_in_neo4j_opens_and_takes_a_score_behind_a_proxy(browser, graph, serve):
    async def store_session():
        async with GraphStore(graph.settings) as store:
            await store.load_session(build_push_sessions()[0])
            await Pipeline.from_environment([CODING_RULES]).run(store, "violated")

    graph.clear()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, store_session()).result()
    server = serve(graph=graph, serve_token=TOKEN)
    with run_prefix_proxy(server.url) as url, browser.new_page() as page:
        page.goto(f"{url}?token={TOKEN}#/sessions/violated?rule=TestsBeforePush")
        page.get_by_label("Offending call").get_by_role("link", name="Show in the timeline").click()
        expect_selected_call(page, "t2")

        page.get_by_text("Add a score").click()
        for label, text in (("Name", "rating"), ("Value", "2")):
            page.get_by_label(label, exact=True).fill(text)
        page.get_by_role("button", name="Save score").click()
        expect(page.get_by_label("Scores")).to_contain_text("rating 2")
    graph.clear()


def test_a_stale_session_without_content_says_so_and_keeps_its_rules(browser, serve_store):
    changed_session = build_session(build_shell_call("ls"))
    changed_session.id = "violated"
    server = serve_store(lambda store: store.load_session(changed_session), content=False)
    with browser.new_page() as page:
        page.goto(f"{server.url}/?token={TOKEN}#/sessions/violated?rule=TestsBeforePush")
        rule = page.locator(".session-rules [aria-current]")

        expect(page.locator(".session-state")).to_contain_text("Stale: the session has changed")
        expect(rule).to_contain_text("The required call was not repeated after a later change.")
        expect(rule).to_contain_text("--no-content")
        expect(page.locator(".session-totals dd").last).to_have_text("unknown")


def test_an_expired_session_says_so_and_keeps_its_totals(browser, serve_store):
    async def receive_and_expire(store):
        await receive_spans(store, make_call("a", "expired"))
        await analyze_stored(store, "expired")
        await expire_everything(store)

    server = serve_store(receive_and_expire)
    with browser.new_page() as page:
        page.goto(f"{server.url}/?token={TOKEN}#/sessions/expired")

        expect(page.locator(".session-state")).to_contain_text("Expired: The conversation")
        expect(page.locator("#timeline")).to_contain_text("--keep-days")
        expect(page.locator(".session-totals div", has_text="Model calls")).to_contain_text("1")
