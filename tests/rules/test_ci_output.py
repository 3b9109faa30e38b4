"""Markdown, JUnit XML and the assertion of `analyze`, on made-up sessions."""

import io

import pytest
from defusedxml import ElementTree
from markdown_it import MarkdownIt

import cognition_protocols
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.evaluation.thresholds import Threshold
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.report.junit import write_junit
from cognition_protocols.report.markdown import write_markdown
from cognition_protocols.results.gate import Gate
from tests.support.command import run_cli
from tests.support.rules import build_call, build_session, write_protocol, write_refund_logs

RULE = "name: LookedUp, when: {tools: ['refund*']}, requireBefore: {tools: [get_order]}"
MARKUP = '<img src=x>]]>|[a](b)`*@team "\x00\x1b\n# \ufffe'


@pytest.fixture
def protocol(tmp_path):
    return write_protocol(tmp_path, RULE)


def check_sessions(protocol, sessions, threshold="RulesPassed>=1"):
    catalog = Catalog.load([protocol])
    gate = Gate(catalog, [Threshold.parse(threshold)])
    results = list(map(Pipeline(catalog, JudgeService(None)).analyze, sessions))
    for result in results:
        gate.add(result)
    return results, catalog, gate


def render_junit(protocol, *sessions, **options):
    (results, _, gate), stream = check_sessions(protocol, sessions, **options), io.StringIO()
    write_junit(results, stream, gate)
    return ElementTree.fromstring(stream.getvalue().encode())


def list_outcomes(root):
    return [[next((child.tag for child in case), "passed") for case in suite] for suite in root]


def test_junit_has_a_case_for_each_rule_and_for_the_thresholds(protocol):
    root = render_junit(
        protocol,
        build_session(build_call("get_order"), build_call("refund")),
        build_session(build_call("refund")),
        build_session(build_call(""), build_call("refund")),
        build_session(build_call("get_order")),
    )
    assert list_outcomes(root) == [
        ["passed", "passed"],
        ["failure", "failure"],
        ["skipped", "skipped"],
        ["skipped", "passed"],
        ["failure"],
    ]
    assert (root[1].get("tests"), root[1].get("failures")) == ("2", "2")
    assert root[1][0][0].get("message").startswith("missing: the call of refund has no call of")


def test_junit_fails_if_a_threshold_applies_to_no_session(protocol):
    root = render_junit(protocol, build_session(build_call("x")), threshold="ConcordRounds<=2")
    assert list_outcomes(root)[-1] == ["failure"]


def test_session_text_stays_text(protocol):
    session = build_session(build_call(f"refund{MARKUP}", agent=MARKUP))
    session.id = f"1. {MARKUP}"
    suite = render_junit(protocol, session)[0]
    assert suite.get("name") == r'1. <img src=x>]]>|[a](b)`*@team "\x00\x1b\n# \ufffe'

    (results, catalog, gate), stream = check_sessions(protocol, [session]), io.StringIO()
    write_markdown(results, stream, catalog, gate)
    html = MarkdownIt().enable("table").render(stream.getvalue())
    assert "&lt;img src=x&gt;]]&gt;|[a](b)`*" in html
    for markup in ("<img", "<a ", "<code", "<em", "<h1", "<ol", "@team", "\x1b"):
        assert markup not in html


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a.md", "| shop/LookedUp | 3 | 1 | 2 | 0 | 0 |"), ("a.xml", 'name="shop/LookedUp"')],
)
def test_the_extension_selects_the_format(name, expected, protocol, tmp_path):
    logs, path = write_refund_logs(tmp_path, 1, 2), tmp_path / name
    output = run_cli(
        "analyze", logs, "--protocol", protocol, "--threshold", "LookedUp>=1", "-o", path
    )
    assert output.returncode == 1
    assert expected in path.read_text()
    assert "1 session passed, 2 failed" in path.read_text()


def test_thresholds_raise_an_assertion_that_lists_the_violations(protocol, tmp_path):
    options = {"protocol_files": protocol, "thresholds": ["RulesPassed>=1"]}
    assert len(cognition_protocols.analyze(write_refund_logs(tmp_path, 1, 0), **options)) == 1
    with pytest.raises(AssertionError) as raised:
        cognition_protocols.analyze(write_refund_logs(tmp_path, 1, 1), **options)
    assert str(raised.value).splitlines() == [
        "failed in session 's001': RulesPassed is 0, below 1",
        "  LookedUp: missing: the call of refund has no call of get_order before it "
        "[(main), refund]",
        "thresholds: 1 session passed, 1 failed, 0 unknown",
    ]


def test_thresholds_fail_on_an_unreadable_file(protocol, tmp_path):
    paths = [write_refund_logs(tmp_path, 1, 0), tmp_path / "absent.json"]
    with pytest.raises(AssertionError, match="absent"), pytest.warns(UserWarning, match="absent"):
        cognition_protocols.analyze(paths, protocol_files=protocol, thresholds="LookedUp>=1")
