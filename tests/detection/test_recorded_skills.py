"""Skill results of recorded harness runs, compared with the scripted model's log."""

import json

import pytest

from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.outcomes import format_outcomes
from tests.harnesses.test_histories import (
    HISTORY_HARNESSES,
    get_pipeline,
    read_single_session,
    restore_history,
)
from tools.harnesses.catalog import RECORDINGS
from tools.harnesses.scenarios import MISSING, NAMES, PROTOCOL, UNRELATED

SOURCES = [
    *((path.parts[-3], path.parts[-2], path.name) for path in RECORDINGS.glob("*/*/otel.jsonl")),
    *((harness, name, "history") for harness in HISTORY_HARNESSES for name in NAMES),
]


def analyze_path(path):
    return get_pipeline().analyze(read_single_session(path))


@pytest.mark.parametrize(("harness", "scenario", "source"), sorted(SOURCES))
def test_each_skill_status_is_correct_or_unknown(harness, scenario, source, tmp_path):
    directory = RECORDINGS / harness / scenario
    agents = json.loads((directory / "expected.json").read_text())["agents"].values()
    result = analyze_path(
        restore_history(directory, tmp_path / "copy") if source == "history" else directory / source
    )
    skills = {skill.name: skill for skill in result.skills}

    for name in (PROTOCOL, UNRELATED, MISSING):
        listed, used, failed = (
            sum(name in agent[key] for agent in agents)
            for key in ("skillsListed", "skillsUsed", "skillsRefused")
        )
        if not (skill := skills.get(name)):
            assert not (listed and result.listing_seen)
            assert not ((used or failed) and result.use_seen)
            continue
        assert skill.listed in (bool(listed), None)
        assert skill.used in (bool(used), None)
        if result.use_seen:
            assert (len(skill.agents_used), len(skill.agents_failed)) == (used, failed)
        if result.use_seen and result.listing_seen:
            # Qwen Code also sends the listing to its internal memory agent.
            has_memory_agent = (harness, scenario) == ("qwen-code", "listed")
            assert len(skill.agents_listed) == listed + has_memory_agent
    assert bool(result.warnings) or (result.listing_seen and result.use_seen)
    # opencode loses spans. Codex exports no prompt, and so no content at all if no tool ran.
    is_blank = harness.startswith("codex") and scenario == "listed"
    assert result.use_seen == (source == "history" or not (harness == "opencode" or is_blank))
    if PROTOCOL in skills and skills[PROTOCOL].used:
        assert format_outcomes(result, Catalog.load())[0].startswith(
            "CONCORD never started: its skill was used"
        )


@pytest.mark.parametrize("harness", ["claude-code", "codex"])
def test_a_missing_subagent_file_makes_skill_use_unknown(harness):
    files = (RECORDINGS / harness / "subagent/history").rglob("*00000001.jsonl")
    result = analyze_path(next(files))
    assert format_outcomes(result, Catalog.load()) == [
        "CONCORD may have been used; the recording does not tell"
    ]
    assert {skill.used for skill in result.skills} == {None}
