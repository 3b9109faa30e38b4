"""Each recorded history directory, compared with the scripted model's log."""

import json
import shutil
import sqlite3
from contextlib import closing
from functools import cache

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.settings import Limits
from cognition_protocols.detection.skill_calls import get_skill_script_calls
from cognition_protocols.traces import read_sessions
from tools.harnesses.catalog import HARNESSES, RECORDINGS
from tools.harnesses.scenarios import ANSWER, FOLLOW_UP, NAMES, NOTES, PROMPT, PROTOCOL

HISTORY_HARNESSES = [
    name for name, harness in HARNESSES.items() if harness.history_directory.startswith("~")
]
WITHOUT_LISTING = ("gemini-cli", "opencode", "qwen-code")
# The other harnesses omit their internal model calls from the history.
WITH_SIDE_CALLS = ("qwen-code",)
get_pipeline = cache(Pipeline.from_environment)


def restore_history(recording, directory):
    """Copy the history of ``recording`` to ``directory`` and restore its SQL dumps."""
    shutil.copytree(recording / "history", directory)
    for dump in directory.glob("*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(""))) as database:
            database.executescript(dump.read_text("utf-8"))
        dump.unlink()
    return directory


def read_single_session(*paths):
    errors = []
    sessions = list(read_sessions([str(path) for path in paths], Limits(), errors.append))
    assert errors == []
    (session,) = sessions
    return session


@pytest.fixture(params=[f"{harness}/{name}" for harness in HISTORY_HARNESSES for name in NAMES])
def run(request, tmp_path):
    recording = RECORDINGS / request.param
    expected = json.loads((recording / "expected.json").read_text())
    return expected, restore_history(recording, tmp_path / "copy")


def test_calls_and_tokens_match_the_scripted_model(run):
    expected, directory = run
    session = read_single_session(directory)

    usages = [call.usage for call in session.llm_calls]
    calls = expected["calls"] + expected["sideCalls"] * (expected["harness"] in WITH_SIDE_CALLS)
    keys = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens")
    assert sorted((u.prompt, u.completion, u.cache_read, u.cache_write) for u in usages) == sorted(
        tuple(call[key] for key in keys) for call in calls
    )
    assert len(session.tool_calls) == expected["counts"]["toolCalls"]
    follow_ups = [(FOLLOW_UP, NOTES)] * (expected["scenario"] == "resumed")
    assert len(session.agent_calls) == len(expected["agents"]) + len(follow_ups)
    lead = session.agent_calls[0].agent
    assert [
        (turn.input.strip('"'), turn.output) for turn in session.agent_calls if turn.agent == lead
    ] == [(PROMPT, ANSWER), *follow_ups]
    assert session.input_text.strip('"') == "Pick a day for the release."


def test_activations_match_the_scripted_model(run):
    expected, directory = run
    session = read_single_session(directory)
    result = get_pipeline().analyze(session)

    agent_by_tokens = {call.usage.prompt: call.agent for call in session.llm_calls}
    names = {call["agent"]: agent_by_tokens[call["inputTokens"]] for call in expected["calls"]}
    assert len(set(names.values())) == len(names)
    activating_agents = [
        names[role] for role, agent in expected["agents"].items() if PROTOCOL in agent["skillsUsed"]
    ]
    assert {p.name: p.agents_activated for p in result.protocols if p.activated} == (
        {"concord": activating_agents} if activating_agents else {}
    )
    attempts = {e.skill for p in result.protocols for e in p.evidence if e.kind == "attempted"}
    assert sorted(attempts) == expected["agents"]["lead"]["skillsRefused"]
    enabled = [p.name for p in result.protocols if p.enabled]
    # The scripted model has no price.
    warnings = [warning for warning in result.warnings if "no price for" not in warning]
    if expected["harness"] in WITHOUT_LISTING:
        assert enabled == (["concord"] if activating_agents else [])
        (warning,) = warnings
        assert "listed" in warning
    else:
        assert (enabled, warnings) == (["concord"], [])


def test_file_order_and_duplicates_do_not_change_the_result(run):
    expected, directory = run
    files = [
        directory.parent / "copy" / name.removeprefix("history/")
        for name in expected["historyFiles"]
    ]
    files = [path.with_name(path.name.removesuffix(".sql")) for path in files]
    files = [path for path in files if not path.name.endswith(".meta.json")]
    duplicate = shutil.copytree(directory, directory.with_name("again"))
    expected_result = get_pipeline().analyze(read_single_session(directory))
    assert (
        get_pipeline().analyze(read_single_session(*reversed(files), duplicate)) == expected_result
    )


@pytest.mark.parametrize(
    "run",
    [f"{harness}/{name}" for harness in HISTORY_HARNESSES for name in ("failed-load", "subagent")],
    indirect=True,
)
def test_a_history_and_its_spans_are_not_double_counted(run):
    expected, directory = run
    spans = RECORDINGS / expected["harness"] / expected["scenario"] / "otel.jsonl"
    history_result, combined_result = (
        get_pipeline().analyze(read_single_session(directory, *extra_paths))
        for extra_paths in ((), (spans,))
    )

    counts = combined_result.counts.model_dump(by_alias=True)
    assert any(
        all(counts[key] == expected_counts[key] for key in ("llmCalls", "toolCalls", "inputTokens"))
        for expected_counts in (expected["counts"], expected["countsWithSideCalls"])
    )
    assert counts["llmCalls"] >= history_result.counts.llm_calls
    assert combined_result.protocols_activated == history_result.protocols_activated
    assert set(combined_result.protocols_enabled) >= set(history_result.protocols_enabled)


@pytest.mark.parametrize("harness", HISTORY_HARNESSES)
def test_a_missing_subagent_file_gives_a_warning(harness, tmp_path):
    directory = restore_history(RECORDINGS / harness / "subagent", tmp_path / "copy")
    (caller,) = (path for path in directory.rglob("*.json*") if ANSWER in path.read_text())
    session = read_single_session(caller)
    assert "a subagent's own history was not read" in " ".join(session.warnings)
    assert not get_pipeline().analyze(session).use_seen


@pytest.mark.parametrize("name", NAMES)
def test_opencodes_database_and_its_exports_agree(name, tmp_path):
    directory = restore_history(RECORDINGS / "opencode" / name, tmp_path / "copy")
    stored, exported = (
        read_single_session(directory / "opencode.db"),
        read_single_session(directory / "exports"),
    )
    assert get_pipeline().analyze(stored) == get_pipeline().analyze(exported)


@pytest.mark.parametrize("code", [0, 3])
def test_opencode_keeps_a_scripts_exit_code(code, tmp_path):
    (export,) = (RECORDINGS / "opencode/used/history/exports").iterdir()
    (tmp_path / "a").write_text(export.read_text().replace('"exit": 0', f'"exit": {code}'))
    (script,) = get_skill_script_calls(read_single_session(tmp_path / "a"))
    assert (script.exit_code, script.stdout) == (code, "votes counted: 2\n")
