"""The token shares of ACCORD and CONCORD never count a model call twice."""

import json

from cognition_protocols.results.model import ProtocolResult, SessionResult
from cognition_protocols.storage.upgrades import upgrade_result
from tests.support.accord import Results
from tests.support.command import EXAMPLES
from tests.support.concord import evaluate


def load_unlocked_session():
    session = json.loads((EXAMPLES / "both-protocols.json").read_bytes())
    session["tool_spans"] = [
        span
        for span in session["tool_spans"]
        if "locked_intent_contract" not in json.dumps(span.get("toolOutput"))
    ]
    return session


def test_an_unlocked_accord_share_excludes_concord_tokens():
    accord, concord = Results(load_unlocked_session()), evaluate(load_unlocked_session())
    stored = sum(accord["ProtocolPromptTokens", "ProtocolCompletionTokens"])
    # The stored window still runs to the end of the session.
    assert stored / concord["RunTokens"] > 0.9
    share = accord.evaluation.details["tokens"]["share"]
    assert share == (stored - concord["ProtocolTokens"]) / concord["RunTokens"]
    assert accord.evaluation.summary.endswith(
        f"{share:.0%} of the tokens, apart from those of CONCORD"
    )


def test_a_stored_overlapping_share_is_corrected_on_read():
    fresh, concord = Results(load_unlocked_session()).evaluation, evaluate(load_unlocked_session())
    tokens = {key: value for key, value in fresh.details["tokens"].items() if "verlaps" not in key}
    summary = fresh.summary.rpartition("; ")[0] + "; 100% of tokens"
    stored = fresh.details | {"tokens": tokens | {"share": 1.0}}
    concord_run = ProtocolResult(name="concord", details=concord.details)
    for run in (
        ProtocolResult(name="accord", finished=False, summary=summary, details=stored),
        ProtocolResult(name="accord", finished=False, summary=fresh.summary, details=fresh.details),
    ):
        upgrade_result(SessionResult(session_id="s", protocols=[run, concord_run]))
        assert (run.summary, run.details) == (fresh.summary, fresh.details)
