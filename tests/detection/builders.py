"""Builders of small synthetic sessions in the graph's context format."""

import json

from cognition_protocols.detection import SkillProtocolDetector
from cognition_protocols.detection.skill_calls import get_skill_script_calls
from cognition_protocols.session import parse_context

SKILL = "concord-initiator"
SCRIPT = f"/skills/{SKILL}/scripts/concord_initiator.py"
MANIFEST = f"/skills/{SKILL}/SKILL.md"
BULLET = f"- **{SKILL}**: Settle on one option."
LISTING = f"## Available Skills\n\n{BULLET}\n"
CONCORD = SkillProtocolDetector("concord", "l9-concord-", "concord-")


def build_system_message(content):
    return {"role": "system", "content": content}


def build_user_message(content):
    return {"role": "user", "content": content}


def build_llm_call(prompt, completion=None, agent="lead"):
    return {"agentName": agent, "prompt": prompt, "completion": completion}


def build_tool_call(name, arguments, result="done", agent="lead"):
    return {"agentName": agent, "toolName": name, "toolArguments": arguments, "toolOutput": result}


def build_error_result(text):
    return {"status": "error", "content": text}


def build_call_context(*spans):
    numbered = [{"spanId": f"s{n}", "startTime": n, **span} for n, span in enumerate(spans, 1)]
    return {
        "session_id": "made-up",
        "llm_spans": [span for span in numbered if "toolName" not in span],
        "tool_spans": [span for span in numbered if "toolName" in span],
    }


def build_call_session(*spans):
    return parse_context(build_call_context(*spans))


def detect_concord(*spans):
    return CONCORD.detect(build_call_context(*spans))


def detect_evidence_kinds(*spans):
    return [(item.kind, item.skill) for item in detect_concord(*spans).evidence]


def detect_script_calls(*spans):
    return get_skill_script_calls(build_call_session(*spans))


def truncate_after(value, after):
    text = value if isinstance(value, str) else json.dumps(value)
    return text[: text.index(after) + len(after)]


def to_parametrize_args(table):
    """Return keyword arguments for ``parametrize`` from ``table``, a dict of cases by id."""
    return {"argvalues": list(table.values()), "ids": list(table)}
