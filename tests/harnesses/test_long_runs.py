"""One recorded run each of GitHub Copilot CLI, pi and opencode 2, against a scripted model.

Each has a failed skill load, a skill's script, a failing command and a second request. Copilot CLI
and opencode also run a subagent, and pi and opencode then fork the session.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from cognition_protocols.base.settings import Limits
from cognition_protocols.detection.delegations import get_delegations
from cognition_protocols.detection.skill_calls import get_skill_script_calls
from cognition_protocols.traces import read_sessions
from tests.harnesses.test_histories import read_single_session, restore_history
from tests.harnesses.test_recordings import LEAK_PATTERN
from tests.harnesses.test_telemetry import TOKENS, count_usages, get_skills_by_agent
from tools.harnesses.catalog import RECORDINGS
from tools.harnesses.scenarios import ANSWER, MISSING, NOTES, PROMPT, PROTOCOL, UNRELATED

RUNS = Path(__file__).with_name("histories")


def read_all_sessions(*paths):
    sessions = read_sessions(list(map(str, paths)), Limits(), pytest.fail)
    return sorted(sessions, key=lambda session: session.start)


@pytest.mark.parametrize(
    ("name", "source", "lead", "subagent"),
    [
        ("pi", "history", "(main)", None),
        ("copilot-cli", "history", "(main)", "general-purpose"),
        ("copilot-cli", "otel.jsonl", "(main)", "general-purpose"),
        ("opencode-2", "history", "build", "general"),
    ],
)
def test_a_run_matches_the_scripted_model(name, source, lead, subagent, tmp_path):
    expected = json.loads((RUNS / name / "expected.json").read_text())
    path = RUNS / name / source
    if path.is_dir():
        path = restore_history(RUNS / name, tmp_path / "copy")
    session, *forks = sessions = read_all_sessions(path)

    assert sorted(usage for s in sessions for usage in count_usages(s).elements()) == sorted(
        tuple(call[key] for key in TOKENS) for call in expected["calls"]
    )
    assert len(session.tool_calls) == expected["counts"]["toolCalls"]
    assert session.warnings == []
    first, second = (turn for turn in session.agent_calls if turn.agent == lead)
    assert (PROMPT in first.input, first.output, second.output) == (True, ANSWER, NOTES)
    assert get_skills_by_agent(session, "enabled")[lead] >= {PROTOCOL, UNRELATED}
    assert get_skills_by_agent(session, "attempted") == {lead: {MISSING}}
    assert get_skills_by_agent(session, "activated") == {lead: {PROTOCOL, UNRELATED}} | (
        {subagent: {PROTOCOL}} if subagent else {}
    )
    assert [d.callee for d in get_delegations(session)] == ([subagent] if subagent else [])
    (script,) = get_skill_script_calls(session)
    assert (script.exit_code, script.stdout) == (0, "votes counted: 2\n")
    assert [call.failed for call in session.tool_calls if "command" in call.arguments] == [
        False,
        True,
    ]
    for fork in forks:
        assert [(turn.input, turn.output) for turn in fork.agent_calls] == [("Again.", ANSWER)]
        assert get_skills_by_agent(fork, "activated") == {}


def test_the_recordings_hold_no_path_key_host_or_prompt():
    for path in filter(Path.is_file, RUNS.rglob("*")):
        assert not LEAK_PATTERN.search(path.read_text("utf-8")), path


def test_copilots_history_and_spans_are_not_double_counted():
    session = read_single_session(RUNS / "copilot-cli/history", RUNS / "copilot-cli/otel.jsonl")
    assert len(session.llm_calls) == 9


def test_copilots_cumulative_totals_count_once_without_usage_records(tmp_path):
    (events,) = (RUNS / "copilot-cli").rglob("events.jsonl")
    lines = [line for line in events.read_text().splitlines(True) if "usage_record" not in line]
    (tmp_path / "events").write_text("".join(lines))
    calls = read_single_session(tmp_path / "events").llm_calls
    assert (len(calls), sum(call.usage.prompt for call in calls)) == (9, 34038)


def test_copilots_spans_show_a_skill_that_the_user_invoked(tmp_path):
    lines = (RUNS / "copilot-cli/otel.jsonl").read_text().splitlines(True)
    text = "".join(line for line in lines if f"execute_tool skill {UNRELATED}" not in line)
    (tmp_path / "spans").write_text(text.replace("agent-invoked", "user-invoked"))
    session = read_single_session(tmp_path / "spans")
    assert UNRELATED in get_skills_by_agent(session, "activated")["(main)"]


def test_a_session_that_opencode_2_migrated_and_continued_counts_once(tmp_path):
    path = restore_history(RECORDINGS / "opencode/used", tmp_path / "opencode") / "opencode.db"
    original_calls = read_single_session(path).llm_calls
    reply = {"time": {"created": 1767225700000}, "tokens": {"input": 7, "output": 1}}
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("""
            CREATE TABLE session_v2 AS SELECT * FROM session;
            DROP TABLE IF EXISTS session_message;
            CREATE TABLE session_message AS
                SELECT id, session_id, 'assistant' AS type, 0 AS seq, data FROM message;
        """)
        database.execute(
            "INSERT INTO session_message SELECT 'msg_new', id, 'assistant', 1, ? FROM session",
            (json.dumps(reply),),
        )
    assert [call.usage.prompt for call in read_single_session(path).llm_calls] == [
        *(call.usage.prompt for call in original_calls),
        7,
    ]


@pytest.mark.parametrize(
    ("name", "home", "other_files"),
    [
        ("pi", ".pi", ("agent/auth.json", "agent/npm/a/package.json")),
        ("copilot-cli", ".copilot", ("config.json", "session-state/a/workspace.yaml")),
    ],
)
def test_only_conversations_are_read_in_a_home_directory(name, home, other_files, tmp_path):
    directory = restore_history(RUNS / name, tmp_path / home)
    expected_ids = [session.id for session in read_all_sessions(directory)]
    for path in map(directory.joinpath, other_files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"session_id": "secret"}')
    assert [session.id for session in read_all_sessions(directory)] == expected_ids
