"""The OpenTelemetry output of each recording, compared with the scripted model's log."""

import json
import random
from collections import Counter

import pytest

from cognition_protocols.base.settings import Limits
from cognition_protocols.detection.skills import get_skill_uses
from cognition_protocols.traces import read_sessions
from cognition_protocols.traces.spans.containers import otlp
from cognition_protocols.traces.spans.records import build_sessions
from tests.traces.test_span_assembly import snapshot_session
from tools.harnesses.catalog import RECORDINGS
from tools.harnesses.scenarios import PROTOCOL

RUNS = sorted(str(p.parent.relative_to(RECORDINGS)) for p in RECORDINGS.glob("*/*/otel.jsonl"))
LOSSY = [run for run in RUNS if run.startswith("opencode/")]
TOKENS = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens")
LIMITS = Limits()


def read_session(path):
    (session,) = read_sessions([str(path)], LIMITS, pytest.fail)
    return session


def load_recording(run):
    directory = RECORDINGS / run
    return directory / "otel.jsonl", json.loads((directory / "expected.json").read_text())


def count_usages(session):
    usages = (call.usage for call in session.llm_calls)
    return Counter((u.prompt, u.completion, u.cache_read, u.cache_write) for u in usages)


def count_expected_usages(expected):
    calls = expected["calls"] + expected["sideCalls"]
    return Counter(tuple(call[name] for name in TOKENS) for call in calls)


def get_skills_by_agent(session, kind):
    skills_by_agent = {}
    for use in get_skill_uses(session):
        if use.kind == kind:
            skills_by_agent.setdefault(use.agent, set()).add(use.skill)
    return skills_by_agent


def get_expected_skills(expected, key):
    return sorted(agent[key] for agent in expected["agents"].values() if agent[key])


@pytest.mark.parametrize("run", [run for run in RUNS if run not in LOSSY])
def test_every_call_and_token_is_found_once(run):
    path, expected = load_recording(run)
    session = read_session(path)

    assert count_usages(session) == count_expected_usages(expected)
    # Qwen Code records no span for a rejected call, and has an internal memory agent.
    refused, has_memory_agent = run == "qwen-code/failed-load", run == "qwen-code/listed"
    assert len(session.tool_calls) == expected["counts"]["toolCalls"] - refused
    assert (
        len({call.agent for call in session.llm_calls})
        == len(expected["agents"]) + has_memory_agent
    )
    for kind, key in ("activated", "skillsUsed"), ("attempted", "skillsRefused"):
        assert sorted(
            map(sorted, get_skills_by_agent(session, kind).values())
        ) == get_expected_skills(expected, key)
    if "helper" in expected["agents"]:
        assert session.llm_calls[0].agent not in get_skills_by_agent(session, "activated")
    if run.startswith("codex"):
        (warning,) = session.warnings
        assert "Codex exports no prompts" in warning
    else:
        assert PROTOCOL in get_skills_by_agent(session, "enabled")[session.llm_calls[0].agent]
        assert session.warnings == []


@pytest.mark.parametrize("run", LOSSY)
def test_opencode_exports_are_a_correct_subset_with_a_warning(run):
    path, expected = load_recording(run)
    session = read_session(path)

    assert Counter() < count_usages(session) < count_expected_usages(expected)
    assert "calls, tokens and skills may be missing" in session.warnings[0]


def read_single_signal(signal, run, tmp_path):
    """Read only ``signal`` from ``run``. Without a trace exporter, logs have no trace id."""
    path, expected = load_recording(run)
    text = "".join(line for line in path.read_text().splitlines(True) if signal in line[:20])
    if signal == "resourceLogs":
        text = text.replace('"traceId"', '"a"').replace('"spanId"', '"b"')
    (tmp_path / "half").write_text(text)
    return read_session(tmp_path / "half"), expected


@pytest.mark.parametrize("scenario", ["resumed", "subagent"])
@pytest.mark.parametrize(
    ("harness", "signal"),
    [
        ("claude-code", "resourceSpans"),
        ("claude-code", "resourceLogs"),
        ("codex-direct", "resourceSpans"),
        ("codex-direct", "resourceLogs"),
        ("gemini-cli", "resourceLogs"),
    ],
)
def test_spans_or_log_records_alone_give_the_same_usage(harness, signal, scenario, tmp_path):
    session, expected = read_single_signal(signal, f"{harness}/{scenario}", tmp_path)

    assert count_usages(session) == count_expected_usages(expected)
    assert len(session.tool_calls) == expected["counts"]["toolCalls"]


def test_gemini_cli_spans_alone_warn_of_missing_tokens(tmp_path):
    session, expected = read_single_signal("resourceSpans", "gemini-cli/used", tmp_path)

    counts = expected["countsWithSideCalls"]
    completion_tokens = sum(call.usage.completion for call in session.llm_calls)
    assert completion_tokens == counts["outputTokens"] - counts["reasoningTokens"]
    assert "export its log records too" in session.warnings[0]


@pytest.mark.parametrize("run", [run for run in RUNS if run.endswith("/subagent")])
def test_record_order_and_duplicates_do_not_change_the_session(run):
    path, _ = load_recording(run)
    lines = path.read_text().splitlines()
    lines += lines[::3]
    random.Random(0).shuffle(lines)
    records = (record for line in lines for record in otlp.parse_records(json.loads(line)))
    (session,) = build_sessions(records).values()

    assert snapshot_session(session) == snapshot_session(read_session(path))


@pytest.mark.parametrize("harness", ["claude-code", "codex-direct", "gemini-cli"])
def test_log_records_alone_distinguish_a_subagent_from_its_caller(harness, tmp_path):
    session, _ = read_single_signal("resourceLogs", f"{harness}/subagent", tmp_path)
    full_session = read_session(load_recording(f"{harness}/subagent")[0])

    def count_calls_per_agent(calls):
        return sorted(Counter(call.agent for call in calls).values())

    assert count_calls_per_agent(session.llm_calls) == count_calls_per_agent(full_session.llm_calls)
    (user,) = get_skills_by_agent(session, "activated")
    assert user != "(main)"


@pytest.mark.parametrize("hidden", ["nothing", "gen_ai.input.messages", "resourceSpans"])
def test_gemini_clis_subagent_has_one_name(hidden, tmp_path):
    path, _ = load_recording("gemini-cli/subagent")
    lines = path.read_text().replace(f'"key":"{hidden}"', '"key":"a"').splitlines(True)
    (tmp_path / "a").write_text("".join(line for line in lines if hidden not in line[:20]))
    assert {call.agent for call in read_session(tmp_path / "a").calls} == {"(main)", "generalist"}
