"""Inputs modelled on other tools' bug reports, with their expected counts, cost and skills."""

import json

import pytest

from tests.support.command import run_cli

CASES = (
    "claude-fallback.jsonl",
    "claude-fast-mode.jsonl",
    "claude-gateway-one-id.jsonl",
    "claude-otel-1h-cache.jsonl",
    "claude-otel-slash-skill.jsonl",
    "codex-fork-snapshot",
    "codex-priority-tier.jsonl",
    "codex-skill-folder-name.jsonl",
    "codex-spawn-replay",
    "codex-windows-skill.jsonl",
    "format-atif.json",
    "format-copilot-events.jsonl",
    "format-copilot-otel.jsonl",
    "format-pi.jsonl",
    "langfuse-1h-cache.json",
    "langfuse-flat-usage.json",
    "langsmith-1h-cache.jsonl",
    "monocle-mcp-twice.jsonl",
    "otel-flex-tier.json",
    "otel-priority-tier.json",
)


@pytest.mark.parametrize("name", CASES)
def test_usage_case_has_its_expected_values(recorded_data, name):
    directory = recorded_data.parent / "cases" / "usage"
    expected = json.loads((directory / "expected.json").read_text())[name]
    del expected["fault"]
    if "dollars" in expected:
        expected["dollars"] = pytest.approx(expected["dollars"])

    process = run_cli("analyze", directory / name, "--format", "json")

    assert process.returncode == 0, process.stderr
    sessions = json.loads(process.stdout)["sessions"]
    skills = sessions[0]["skills"]
    actual = sessions[0]["counts"] | {
        "sessions": len(sessions),
        "skillsListed": [skill["name"] for skill in skills if skill["listed"]],
        "skillsUsed": [skill["name"] for skill in skills if skill["used"]],
    }
    assert {key: actual[key] for key in expected} == expected
