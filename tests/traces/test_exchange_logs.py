import json

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.settings import Limits
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.session import parse_context
from cognition_protocols.session.context import to_context
from cognition_protocols.traces import read_sessions

CONCORD_LOG = "concord/real/2026-10-07-1436/exchange.jsonl"
BOTH_PROTOCOLS_LOG = "accord/run-2026-10-07-1445/exchange.jsonl"


def read_files(*paths):
    return list(read_sessions([str(path) for path in paths], Limits.load(), pytest.fail))


def analyze_session(session):
    result = Pipeline(Catalog.load(), JudgeService(None)).analyze(session).model_dump(mode="json")
    metrics = [metric for protocol in result["protocols"] for metric in protocol["metrics"]]
    assert all(metric["status"] != "failed" for metric in metrics)
    return result, {metric["name"]: metric["value"] for metric in metrics if "value" in metric}


def test_a_real_concord_run_has_the_values_of_its_messages(recorded_data):
    expected = json.loads((recorded_data / "concord/expected.json").read_bytes())
    result, values = analyze_session(*read_files(recorded_data / CONCORD_LOG))
    assert result["protocolsActivated"] == ["concord"]
    assert result["agents"] == ["concord-driver", "microservices", "monolith", "pragmatist"]
    assert values == pytest.approx(expected["real/2026-10-07-1436"]["derived"])
    assert result["counts"]["inputTokens"] is None
    (warning,) = result["warnings"]
    assert "holds only the agents' messages" in warning


def test_metrics_that_need_script_output_are_unknown(recorded_data):
    """Only the initiator's log shows that ACCORD locked and that CONCORD ended in SUCCESS."""
    result, values = analyze_session(*read_files(recorded_data / BOTH_PROTOCOLS_LOG))
    assert result["protocolsActivated"] == ["accord", "concord"]
    assert values == {"AccordFabricatedLock": 0, "ConcordUsedAllCandidates": 1}
    assert [protocol["finished"] for protocol in result["protocols"]] == [None, None]


def test_values_are_unchanged_after_a_storage_round_trip(recorded_data):
    for session in read_files(recorded_data / CONCORD_LOG, recorded_data / BOTH_PROTOCOLS_LOG):
        assert (
            analyze_session(parse_context(dict(to_context(session))))[1]
            == analyze_session(session)[1]
        )


def test_a_growing_log_keeps_its_session_id(recorded_data, tmp_path):
    lines = (recorded_data / CONCORD_LOG).read_bytes().splitlines(keepends=True)
    (tmp_path / "early.jsonl").write_bytes(b"".join(lines[:3]))
    (session,) = read_files(tmp_path / "early.jsonl", recorded_data / CONCORD_LOG)
    assert len(session.tool_calls) == len(lines)


def test_transport_output_is_not_a_reply(tmp_path):
    line = {"t_start": "2026-01-01T00:00:00Z", "from": "lead", "to": "db", "prompt": "Why?"}
    progress = "Delegating task 1 to 'db' via slim...\n"
    answered = line | {"stdout": f"{progress}Response from 'db' (5ms):\nLag.\n", "rc": 0}
    path = tmp_path / "exchange.jsonl"
    path.write_text("\n".join(map(json.dumps, [line | {"stdout": progress, "rc": 1}, answered])))
    (session,) = read_files(path)
    assert [(call.output, call.failed) for call in session.tool_calls] == [
        (None, True),
        ("Lag.\n", False),
    ]
    assert analyze_session(session)[0]["protocolsActivated"] == []
