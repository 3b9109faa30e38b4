"""ACCORD activations through its command or merge tool, without loading a skill."""

import pytest

from cognition_protocols.protocols.builtin import builtin_detectors
from tests.support.accord import Recording, format_script_output, make_contract

LOCKED = format_script_output("verify", locked_intent_contract=make_contract())


def get_evidence(recording):
    finding = builtin_detectors()[0].detect(recording.context)
    return [(item.kind, item.skill, item.rule) for item in finding.evidence]


@pytest.mark.parametrize(
    "command",
    [
        "ioc-accord verify --responses -",
        "uvx ioc-accord --state run.json verify",
        "uvx --from 'ioc-accord>=0.1' ioc-accord@latest --sta run.json verify",
        "uvx 'ioc-accord[embeddings]' verify",
        "cd /work && .venv/bin/ioc-accord verify",
    ],
)
def test_the_installed_command_is_the_initiator_s_script(command):
    recording = Recording().tool("Bash", {"command": command}, LOCKED)
    assert get_evidence(recording) == [("activated", "accord-initiator", "Bash")]
    assert recording.evaluate()["Converged", "PhaseCoverage"] == (1, 0.2)


@pytest.mark.parametrize(
    "command",
    [
        "pip install ioc-accord -q",
        "uv tool install ioc-accord -q",
        "uv run --package ioc-accord pytest",
        "echo ioc-accord init",
    ],
)
def test_mentioning_the_package_is_not_an_activation(command):
    assert get_evidence(Recording().tool("Bash", {"command": command}, "ok")) == []


@pytest.mark.parametrize("name", ["accord_merge", "mcp__kit__accord_merge"])
def test_a_session_that_only_calls_the_merge_tool(name):
    recording = Recording().tool(name, {"phase": "verify", "responses": []}, LOCKED)
    assert get_evidence(recording) == [("activated", "accord-initiator", "accord_merge")]
    assert recording.evaluate()["Converged"] == 1


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        ({"ok": False, "phase": "roster", "error": "no replies"}, "activated"),
        ({"error": "no such tool"}, "attempted"),
    ],
)
def test_a_failed_merge_is_an_activation_and_a_rejected_merge_is_an_attempt(result, kind):
    recording = Recording().tool("accord_merge", {"phase": "roster"}, result)
    assert get_evidence(recording) == [(kind, "accord-initiator", "accord_merge")]


def test_the_merge_tool_adds_no_skill_to_the_one_that_was_used():
    recording = (
        Recording(skill="l9-accord-orchestrator").activate().tool("accord_merge", {}, LOCKED)
    )
    assert get_evidence(recording) == [("activated", "l9-accord-orchestrator", "activate_skill")]


def test_a_request_in_an_ordinary_delegation_is_only_a_mention():
    assert (
        get_evidence(Recording().tool("delegate_to_db", {"task": "CONVENE_REQUEST"}, "What?")) == []
    )
