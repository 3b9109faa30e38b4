import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tools.harnesses import page
from tools.harnesses.catalog import HARNESSES, RECORDINGS
from tools.harnesses.harness import KEY
from tools.harnesses.normalise import normalise
from tools.harnesses.redact import Redactor
from tools.harnesses.scenarios import MISSING, NAMES, PROTOCOL, UNRELATED

# Codex calls its agents /root and /root/helper. CrewAI's prompt starts with the agent's role.
LEAK_PATTERN = re.compile(
    r"(?<![\w.-])/(root/(?!helper)|home/|Users/|work/|tmp/|var/)|\.cache/|\.pyenv/"
    rf"|{KEY}|\bsk-[\w-]{{20}}|AIza[\w-]{{30}}|Bearer \w|PRIVATE KEY"
    r'|"host\.name","value":\{"stringValue":"(?!localhost")'
    r"|\bYou (are(?! (lead|helper)\.)|have|must|should|can) "
)
EXPECTED_SKILLS = {
    "listed": {"lead": ([], [])},
    "used": {"lead": ([PROTOCOL], [])},
    "failed-load": {"lead": ([], [MISSING])},
    "subagent": {"lead": ([], []), "helper": ([PROTOCOL], [])},
    "resumed": {"lead": ([PROTOCOL, UNRELATED], [])},
}


@pytest.mark.parametrize("harness", HARNESSES)
def test_recordings_hold_no_path_key_host_or_prompt(harness):
    for path in filter(Path.is_file, (RECORDINGS / harness).rglob("*")):
        leak = LEAK_PATTERN.search(path.read_text("utf-8"))
        assert not leak, f"{path}: {leak[0]}"


@pytest.mark.parametrize("harness", HARNESSES)
def test_each_recording_matches_its_scenario(harness):
    for name in NAMES:
        directory = RECORDINGS / harness / name
        expected = json.loads((directory / "expected.json").read_text())
        agents = expected["agents"]
        skills_by_role = {
            role: (agent["skillsUsed"], agent["skillsRefused"]) for role, agent in agents.items()
        }
        assert skills_by_role == EXPECTED_SKILLS[name], name
        assert agents["lead"]["skillsListed"] == [PROTOCOL, UNRELATED], name
        assert all((directory / file).exists() for file in expected["historyFiles"]), name


def test_redaction_leaves_json_and_sql_valid():
    for path in RECORDINGS.rglob("*.jsonl"):
        assert all(map(json.loads, path.read_bytes().splitlines())), path
    for path in RECORDINGS.rglob("*.sql"):
        with closing(sqlite3.connect(":memory:")) as database:
            database.executescript(path.read_text("utf-8"))


def test_a_prompt_is_redacted_except_for_its_listing():
    listing = f"<available_skills>\n<name>{PROTOCOL}</name>\n</available_skills>"
    prompt = f"Be brief in every answer.\nNever guess.\n{listing}"
    redactor = Redactor(HARNESSES["strands"], [{"system": prompt}], Path("/installed"))
    redacted = redactor.value({"messages": json.dumps([prompt]), "file": "/installed/main.js"})
    assert json.loads(redacted["messages"]) == [f"[omitted]\n{listing}"]
    assert redacted["file"] == "/opt/harness/main.js"


def test_ids_stay_linked_and_times_stay_in_order():
    uuid = "5f1c9d2e-7b3a-4c8d-9e0f-1a2b3c4d5e6f"
    files = {f"{uuid}.jsonl": f"{uuid} 1800000000900 2027-01-15T08:00:00.100Z 1500"}
    normalized_id = "a0000001-0000-4000-8000-000000000001"
    assert normalise(files, (), now=1_800_000_000) == {
        f"{normalized_id}.jsonl": f"{normalized_id} 1767225600010 2026-01-01T00:00:00.000Z 1500"
    }


def test_the_page_has_the_recorders_settings():
    assert page.PAGE.read_text() == page.render(), "run: make record"
