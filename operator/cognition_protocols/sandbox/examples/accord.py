"""A synthetic ACCORD run, with one command per phase."""

import json
from collections.abc import Callable
from typing import Any

from cognition_protocols.sandbox.examples.recorder import SPECIALISTS, TASK, Recorder, Specialist

_GOAL = "orders complete within two seconds"
_NAMES = [agent.name for agent in SPECIALISTS]


def record_run(recorder: Recorder) -> None:
    """Record a run that locks a contract and sends it to each specialist. It may omit a term."""
    terms = ["lag", "region", *(["backlog"] if recorder.random.random() < 0.5 else [])]
    contract = _build_contract(terms)

    def record_command(args: list[str], stdin: str, data: dict[str, Any]) -> None:
        stdout = json.dumps({"ok": True, "phase": args[0], "data": data})
        recorder.record_script_call("accord-initiator", args, stdin, stdout)

    def record_phase(
        name: str, request: str, reply: Callable[[Specialist], dict[str, Any]], **data: Any
    ) -> None:
        replies = [{"agent": agent.name, **reply(agent)} for agent in SPECIALISTS]
        skill = "accord-receiver" if name == "roster" else None
        for answer in replies:
            recorder.record_delegation(answer["agent"], request, json.dumps(answer), skill)
        record_command([name, "--responses", "-"], json.dumps(replies), data)

    def build_glossary_reply(agent: Specialist) -> dict[str, Any]:
        return {"units": {term: text for term, text in agent.vocabulary.items() if term in terms}}

    recorder.record_activation("accord-initiator")
    record_command(["init", "--specialists", ",".join(_NAMES)], "", {"specialists": _NAMES})
    record_phase(
        "roster",
        f"CONVENE_REQUEST\nTASK: {TASK}",
        lambda agent: {"roles": [agent.role]},
        roster=contract["roster"],
    )
    record_phase(
        "frame",
        "FRAME_REQUEST\nCURRENT_FRAME: []",
        lambda _: {"atoms": [{"text": _GOAL, "type": "goal"}]},
        frame=contract["problem_frame"],
    )
    record_phase(
        "glossary",
        f"GROUND_REQUEST\nKEY_TERMS: {', '.join(terms)}",
        build_glossary_reply,
        glossary=contract["glossary"],
    )
    record_phase(
        "verify",
        f"VERIFY_REQUEST\nOBJECTIVE_CLAUSES: {_GOAL}",
        lambda _: {"holds": [_GOAL]},
        locked_intent_contract=contract,
    )
    for agent in SPECIALISTS:
        term, meaning = next(iter(agent.vocabulary.items()))
        recorder.record_delegation(
            agent.name,
            f"EXECUTION_REQUEST\nLOCKED_INTENT_CONTRACT: {json.dumps(contract)}\n"
            f"ASSIGNMENT: Check {agent.role}.",
            f"LOCK_STATUS: RECEIVED\nTaking {term} as {meaning}, the trouble began at the release.",
        )


def _build_contract(terms: list[str]) -> dict[str, Any]:
    glossary = [_build_glossary_entry(term) for term in terms]
    flagged = [entry["term"] for entry in glossary if entry["status"] == "flagged"]
    check = {"atom": "s1", "criterion": "a test order completes", "assigned_to": "api"}
    return {
        "status": "INTENT-LOCKED",
        "roster": [{"identity": name} for name in _NAMES],
        "problem_frame": [{"id": "s1", "text": _GOAL, "support": len(_NAMES)}],
        "glossary": glossary,
        "verifiable_objective": {"owners": {"s1": "api"}, "uncovered": [], "checks": [check]},
        "flagged_items": [f"ambiguous_term: {term}" for term in flagged],
    }


def _build_glossary_entry(term: str) -> dict[str, Any]:
    meanings = {a.name: a.vocabulary[term] for a in SPECIALISTS if term in a.vocabulary}
    if len(distinct := set(meanings.values())) == 1:
        return {
            "term": term,
            "status": "agreed",
            "definition": distinct.pop(),
            "agents": [*meanings],
        }
    variants = [{"agent": name, "definition": meaning} for name, meaning in meanings.items()]
    return {"term": term, "status": "flagged", "variants": variants}
