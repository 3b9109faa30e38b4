import pytest
from playwright.sync_api import expect

from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.html import write_html
from cognition_protocols.sandbox.examples import Scenario, generate_session
from cognition_protocols.session import Session, parse_context
from tests.detection.builders import (
    LISTING,
    SKILL,
    build_call_session,
    build_llm_call,
    build_system_message,
    build_tool_call,
    build_user_message,
)
from tests.support.protocols import StubProtocol, make_pipeline


@pytest.fixture
def open_report(browser, tmp_path):
    """Function that opens a report. Any console message, dialog or request fails the test."""
    path, unexpected_events = tmp_path / "report.html", []
    context = browser.new_context(viewport={"width": 1280, "height": 3200}, offline=True)
    page = context.new_page()
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda payload: unexpected_events.append(str(payload)))
    page.on(
        "request",
        lambda request: request.url == path.as_uri() or unexpected_events.append(request.url),
    )

    def open_report(results):
        with path.open("w", encoding="utf-8") as file:
            write_html(results, file, Catalog.load())
        page.goto(path.as_uri(), timeout=120_000)
        return page

    yield open_report
    context.close()
    assert unexpected_events == []


def test_the_overview_counts_charts_filters_and_sorts(open_report, results):
    page = open_report(results.values())
    links = page.locator("#table a")

    expect(page.get_by_label("Outcomes of CONCORD").get_by_role("link")).to_have_text(
        [
            "Had it 3 100%",
            "Used it 2 67%",
            "Agreed 1 33%",
            "No agreement 1 33%",
            "Ran out of repairs 1 33%",
            "Did not use it 1 33%",
        ]
    )
    concord = page.locator(".card", has_text="CONCORD in these sessions")
    expect(concord).to_contain_text("Observed, not causal")
    expect(concord.locator(".chart .boxlayer path.box")).to_have_count(2)
    rounds = concord.get_by_role("img", name="Spread of Rounds")
    expect(rounds.locator(".barlayer .point")).to_have_count(2)
    trend = concord.get_by_role("img", name="daily mean of Rounds")
    expect(trend.locator(".scatterlayer .point")).to_have_count(2)

    page.get_by_role("button", name="Tokens", exact=True).click()
    expect(links.first).to_have_text("both-protocols")
    page.get_by_label("Outcomes of ACCORD").get_by_role("link", name="Did not use it").click()
    expect(links).to_have_text(["no-agreement", "never-used"])
    expect(page.locator("#protocols")).to_contain_text(
        "lead had it in 2 of these sessions, and used it in none of them"
    )
    page.get_by_label("Find").fill("NO-agree")
    expect(page.locator("#count")).to_have_text("1 of 4 sessions")


def test_a_session_opens_by_keyboard_and_shows_its_evidence(open_report, results):
    page = open_report(results.values())
    link = page.get_by_role("link", name="both-protocols")
    link.press("Enter")
    session = page.locator("#session")

    expect(session.locator("h1")).to_be_focused()
    expect(session.locator(".grid tbody tr").last).to_contain_text("r1-support ★")
    expect(session.locator(".grid tbody tr").first).to_contain_text("▼ 0.42")
    expect(session.locator(".scatterlayer .point")).to_have_count(2)
    expect(session.locator(".barlayer .point")).to_have_count(6)
    expect(session.locator(".steps .good")).to_have_count(5)
    expect(session.get_by_role("row", name="backlog ✗ contested, and missed")).to_be_visible()
    session.get_by_text("Evidence", exact=True).first.press("Enter")
    expect(session.get_by_role("cell", name="activate_skill").first).to_be_visible()

    page.go_back()
    expect(link).to_be_focused()


def test_a_single_session_opens_directly_fits_a_narrow_screen_and_has_a_dark_theme(
    open_report, results
):
    page = open_report([results["both-protocols"]])
    page.set_viewport_size({"width": 390, "height": 800})
    value = page.locator(".metrics td.number").first.bounding_box()
    assert value["x"] + value["width"] < 390
    expect(page.locator("html")).to_have_js_property("scrollWidth", 390)

    page.get_by_role("button", name="Dark theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 21, 28)")


def test_user_text_is_escaped(open_report, injected_result, injection_payload, results):
    page = open_report([injected_result, results["no-protocol"]])
    page.locator("#table a", has_text="onerror").click()

    expect(page.locator("#session h1")).to_have_text(injection_payload)
    page.get_by_role("img", name="seeds: =1+1").scroll_into_view_if_needed()
    expect(page.locator("#session .scatterlayer text").first).to_contain_text("</script><img")
    expect(page.locator("img")).to_have_count(0)


def test_a_plugins_metrics_need_no_view_code(open_report):
    pipeline = make_pipeline(StubProtocol("constructor"))
    page = open_report([pipeline.analyze(Session(name)) for name in "ab"])

    expect(page.get_by_role("img", name="Spread of constructor-value")).to_be_visible()
    page.get_by_role("link", name="a", exact=True).click()
    expect(page.get_by_role("row", name="constructor-value 1")).to_be_visible()


def test_a_call_of_an_unknown_tool_is_not_shown_as_unused(open_report):
    synthetic_session = build_call_session(
        build_llm_call([build_system_message(LISTING), build_user_message("Hi")]),
        build_tool_call("playbook", {"title": SKILL}),
    )
    result = make_pipeline().analyze(synthetic_session)
    page = open_report([result, result.model_copy(update={"session_id": "other"})])

    expect(page.get_by_role("row", name="CONCORD may have been used")).to_have_count(2)
    expect(page.get_by_text("and may have used it in 2")).to_be_visible()
    page.get_by_role("link", name="other").click()
    expect(page.get_by_text("May have used it: lead.")).to_be_visible()
    expect(page.get_by_text("the tool 'playbook' was called")).to_be_visible()


def test_no_sessions_gives_a_page_that_says_so(open_report):
    expect(open_report([]).get_by_role("heading", name="No sessions")).to_be_visible()


def test_ten_thousand_sessions_open_and_filter(open_report, results):
    templates = list(results.values())
    page = open_report(
        templates[n % 4].model_copy(update={"session_id": f"s{n:05}"}) for n in range(10_000)
    )

    expect(page.locator("#count")).to_have_text("10,000 sessions")
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".pager")).to_contain_text("26 to 50 of 10,000")
    page.get_by_label("Find").fill("s09997")
    expect(page.locator("#count")).to_have_text("1 of 10,000 sessions")
    page.get_by_role("link", name="s09997", exact=True).click()
    expect(page.locator("#session h1")).to_have_text("s09997")
    expect(page.locator("#session .grid tbody tr")).to_have_count(5)


def test_a_rate_counts_the_runs_that_stalled(open_report):
    runs = (
        generate_session(end, Scenario(concord_ending=end)) for end in ("SUCCESS", "unfinished")
    )
    page = open_report([make_pipeline().analyze(parse_context(run)) for run in runs])
    page.get_by_label("Another metric").last.select_option("concord/ConcordCommitted")
    expect(page.get_by_text("50% yes in 2 sessions", exact=True)).to_be_visible()
