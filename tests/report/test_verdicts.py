import ast
from pathlib import Path

import pytest

from cognition_protocols.protocols.accord import run
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.concord import readers
from cognition_protocols.results.model import ProtocolResult, SessionResult
from cognition_protocols.results.outcomes import format_outcome, format_outcomes
from cognition_protocols.storage.upgrades import upgrade_result

CATALOG = Catalog.load()


def format_run_verdict(run):
    return format_outcome(run, CATALOG.get_profile(run.name), run.activated)


def test_each_reader_gives_a_summary_when_it_skips_a_run():
    sources = [ast.parse(path.read_text()) for path in Path(readers.__file__).parent.glob("*.py")]
    accord = ast.parse(Path(run.__file__).read_text())
    sources += [node for node in accord.body if getattr(node, "name", "") == "read_run"]
    skips = [
        {keyword.arg: keyword.value for keyword in node.keywords}
        for source in sources
        for node in ast.walk(source)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Skip"
    ]
    assert len(skips) >= 8
    assert all("summary" in keywords for keywords in skips)
    assert [keywords["code"].value for keywords in skips].count("RunNotStarted") == 2


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (
            "no `init` or `start` succeeded, and no CONCORD message was recorded",
            "CONCORD never started: its skill was used, but no run was opened",
        ),
        (
            "CONCORD stopped waiting for scores from a, b; under 1% of tokens",
            "CONCORD did not finish: it was still waiting for scores from a, b; "
            "it took under 1% of the tokens",
        ),
        (
            "CONCORD committed after 1 repair; b was least satisfied, 0.71",
            "CONCORD reached agreement after 1 repair; b was least satisfied, at 0.71",
        ),
    ],
)
def test_a_legacy_summary_is_shown_in_the_current_wording(stored, expected):
    for summary in (stored, expected):
        run = ProtocolResult(name="concord", activated=True, summary=summary)
        upgrade_result(SessionResult(session_id="s", protocols=[run]))
        assert format_run_verdict(run) == expected


def test_agreement_is_distinguished_from_no_agreement_without_a_summary(results):
    summaries = [
        [
            format_run_verdict(protocol.model_copy(update={"summary": ""}))
            for protocol in results[name].protocols
        ]
        for name in ("both-protocols", "no-agreement")
    ]
    assert summaries[0] == ["ACCORD locked a valid contract", "CONCORD reached agreement"]
    assert summaries[1][0] == "CONCORD found no agreement and settled for its best effort"


def test_unobservable_use_is_not_reported_as_unused():
    result = SessionResult(session_id="s", use_seen=False)
    assert format_outcomes(result, CATALOG) == [
        "No protocol was found, but one may have gone unseen"
    ]
    result.protocols = [ProtocolResult(name="accord", enabled=True)]
    assert format_outcomes(result, CATALOG) == [
        "ACCORD was available; the recording does not tell whether it was used"
    ]
