import csv
import io
import json
import re

import pytest
from markdown_it import MarkdownIt

from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.comparison import get_writer
from tests.comparison.builders import (
    build_run,
    build_session_result,
    build_shifted_groups,
    compare_sessions,
)

INJECTION_PAYLOAD = "=1|<img src=x>@team[red]\n\x1b[2J"


def render_comparison(format, groups=("a", "b")):
    stream = io.StringIO()
    get_writer(format, Catalog.load())(
        compare_sessions(build_shifted_groups(40, 400, groups), "tokens", "dollars", baseline="a"),
        stream,
    )
    return stream.getvalue()


def test_json_and_csv_hold_the_same():
    document = json.loads(render_comparison("json"))
    assert document["groups"] == [{"name": "a", "sessions": 40}, {"name": "b", "sessions": 40}]
    tokens, _ = document["comparisons"]
    assert (document["by"], document["baseline"], tokens["verdict"]) == ("v", "a", "worse")
    row, unknown = csv.DictReader(io.StringIO(render_comparison("csv")))
    assert float(row["candidateMean"]) == tokens["candidate"]["mean"]
    assert [float(row[key]) for key in ("low", "high")] == [tokens["low"], tokens["high"]]
    assert (unknown["baselineN"], unknown["baselineMean"]) == ("0", "")


@pytest.mark.parametrize("format", ["table", "markdown", "html"])
def test_human_readable_formats_show_the_verdict_and_the_caveat(format):
    text = render_comparison(format)
    for expected_text in (
        "+400",
        "worse: higher",
        "a group has no value",
        "association, not cause",
    ):
        assert expected_text in text


def test_html_folds_the_measures_that_neither_group_has():
    summary = "<details><summary>1 measure without values in either group</summary>"
    visible, _, collapsed = render_comparison("html").partition(summary)
    assert '<p class="muted">1 worse</p>' in visible
    assert ("dollars" in visible, "dollars" in collapsed) == (False, True)


def test_the_plot_draws_the_interval_around_the_difference():
    page = render_comparison("html")
    low, high, middle = map(
        float, re.search(r'x1="(.*?)" x2="(.*?)".*\s*.*cx="(.*?)"', page).groups()
    )
    tokens = json.loads(render_comparison("json"))["comparisons"][0]
    assert 0 < low < middle < high
    assert middle == pytest.approx(100 * 400 / tokens["candidate"]["mean"], abs=0.1)


@pytest.mark.parametrize(
    ("format", "unescaped_pattern"),
    [("table", "\x1b"), ("csv", ',"?=1'), ("html", "<img"), ("markdown", r"[^\\]<img|1\||@team")],
)
def test_a_label_is_escaped(format, unescaped_pattern):
    text = render_comparison(format, ("a", INJECTION_PAYLOAD))
    assert "red" in text
    assert not re.search(unescaped_pattern, text)


@pytest.mark.parametrize(
    "label",
    [
        "https://example.com/a",
        "www.example.com",
        ":tada:",
        ":+1:",
        "GH-1",
        "gh-1",
        "#1",
        "!1",
        "a@b.c",
    ],
)
def test_markdown_does_not_autolink_a_label(label):
    # Forges look for these in the text of the rendered page.
    page = MarkdownIt().render(render_comparison("markdown", ("a", label)))
    assert label not in page
    assert label in page.replace("\u2060", "")


def test_outcomes_and_cost_come_first_and_only_minor_measures_are_collapsed():
    def create_session(group, index):
        is_candidate = group == "b"
        metrics = build_run(
            ConcordCommitted=is_candidate or index % 2,
            ConcordRounds=1 + index % 2 + 2 * is_candidate,
            ConcordWorstOffSatisfaction=0.5 + index % 3 / 10,
        )
        return build_session_result(group, 1000 + index, metrics)

    sessions = [create_session(group, index) for group in "ab" for index in range(40)]
    report = compare_sessions(
        sessions, "concord", "tokens", "seconds", "llmCalls", "toolCalls", "accord"
    )
    output = {format: io.StringIO() for format in ("markdown", "html", "table")}
    for format, stream in output.items():
        get_writer(format, Catalog.load())(report, stream)
        visible, _, collapsed = stream.getvalue().partition("more measures: ")
        names = re.findall("ConcordCommitted|tokens|ConcordRounds|ConcordWorstOffSat", visible)
        assert names == ["ConcordCommitted", "tokens", "ConcordRounds"]
        assert ("ConcordWorstOffSat" in collapsed) == (format != "table")
