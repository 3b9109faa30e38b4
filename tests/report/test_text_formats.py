import csv
import io
import json

import pytest

from cognition_protocols.base.formatting import format_quantity
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.serialization import write_csv, write_csv_row, write_json
from cognition_protocols.report.terminal import write_table
from cognition_protocols.session import Session
from tests.support.protocols import StubProtocol, make_pipeline


def render_output(write, results):
    stream = io.StringIO()
    write(iter(results), stream, *([Catalog.load()] if write in (write_csv, write_table) else []))
    return stream.getvalue()


def normalize_whitespace(text):
    return " ".join(text.split())


def test_one_session_starts_with_its_summary_and_groups_skipped_metrics(results):
    text = render_output(write_table, [results["no-agreement"]])

    assert normalize_whitespace(text).startswith(
        "CONCORD found no agreement and settled for its best effort after 2 repairs; database was "
        "least satisfied, at 0.57"
    )
    assert "ACCORD was available and not used" in text
    assert "rounds ConcordRounds 3 ConcordRepairRounds 2" in normalize_whitespace(text)
    assert text.count("no judge is configured") == 1
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text


def test_many_sessions_are_aggregated(results):
    text = normalize_whitespace(render_output(write_table, [*results.values()] * 6))

    assert text.startswith("24 sessions")
    assert "CONCORD sessions 18 enabled, 12 activated, 12 finished" in text
    assert "outcomes agreed: 6, no agreement: 6" in text
    assert "ConcordRounds mean 2.5, from 2 to 3" in text
    assert "observed, not causal" in text
    assert "and 4 more" in text


def test_agents_that_never_use_a_protocol_are_named(results):
    text = normalize_whitespace(
        render_output(write_table, [results["never-used"], results["no-agreement"]])
    )
    assert text.count("never used by") == 1
    assert "ACCORD sessions 2 enabled, 0 activated never used by api, data" in text


@pytest.mark.parametrize(
    ("value", "unit", "expected"),
    [(1, "boolean", "yes"), (0.5, "boolean", "50%"), (0.384, "share", "38%"), (2, "count", "2"),
     (12345, "tokens", "12,345 tokens"), (0.92, "score", "0.92"), (1234.5, "", "1,234"),
     (999.7, "", "1,000"), (0.125, "share", "13%"), (0.998, "share", ">99%"),
     (0.002, "share", "<1%"), (0, "share", "0%"), (1, "share", "100%")],
)  # fmt: skip
def test_values_are_shown_with_their_units(value, unit, expected):
    assert format_quantity(value, unit) == expected


def test_a_plugins_metrics_need_no_view_code():
    result = make_pipeline(StubProtocol("vote")).analyze(Session("s1"))
    assert "VOTE metrics other vote-value 1" in normalize_whitespace(
        render_output(write_table, [result])
    )


def test_a_protocol_with_unknown_completion_is_not_reported_as_unfinished():
    result = make_pipeline(StubProtocol("vote")).analyze(Session("s1"))
    text = render_output(write_table, [result] * 2)
    assert "2 enabled, 2 activated\n" in text


def test_csv_has_a_row_for_each_session_and_leaves_unknowns_empty(results):
    rows = list(csv.DictReader(io.StringIO(render_output(write_csv, reversed(results.values())))))

    assert [row["sessionId"] for row in rows] == list(reversed(results))
    assert [row["concord/ConcordRounds"] for row in rows] == ["", "", "3.0", "2.0"]
    assert rows[-1]["protocolsActivated"] == "accord | concord"
    assert rows[-1]["concord/ConcordScoreFair"] == ""


@pytest.mark.parametrize("copies", [1, 2])
def test_control_characters_are_escaped_on_a_terminal(injected_result, copies):
    text = render_output(write_table, [injected_result] * copies)
    assert "[red]\\x1b[2J\\u202e" in text
    assert not {"\x1b", "\u202e"} & set(text)


def test_users_text_is_no_formula_in_a_spreadsheet(injected_result):
    (row,) = csv.DictReader(io.StringIO(render_output(write_csv, [injected_result])))
    assert row["sessionId"].startswith("'=1+1")
    assert [cell for cell in row.values() if cell.startswith("=") or "\x1b" in cell] == []


def test_json_keeps_users_text_exactly(injected_result, injection_payload):
    text = render_output(write_json, [injected_result])
    assert json.loads(text)["sessions"][0]["sessionId"] == injection_payload
    assert text.isascii()


def test_no_sessions_gives_a_valid_empty_document():
    assert render_output(write_table, []) == "No sessions.\n"
    assert json.loads(render_output(write_json, [])) == {"sessions": []}
    assert render_output(write_csv, []).startswith("sessionId,startTime,")


@pytest.mark.parametrize("text", ["x;=1+1;0", 'x;"=1+1";0', "x; @SUM(1);0", "=1;-1+1", "x,=1+1"])
@pytest.mark.parametrize("delimiter", ",;")
def test_no_csv_cell_starts_a_formula_with_either_delimiter(text, delimiter):
    line = render_output(write_csv_row, ["id", text, None, 1.5])
    (cells,) = csv.reader([line], delimiter=delimiter)
    assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]
    assert line.startswith('id,"')
    assert next(csv.reader([line.replace("'", "")])) == ["id", text, "", "1.5"]
