"""The expected values of a run, computed only from the scripted model's log."""

from tools.harnesses.redact import iter_strings
from tools.harnesses.scenarios import read_skill_texts

_TOKENS = {
    "inputTokens": "input",
    "outputTokens": "output",
    "cacheReadTokens": "cache_read",
    "cacheWriteTokens": "cache_write",
    "reasoningTokens": "reasoning",
}


def compute_expected(log: list[dict]) -> dict:
    log = sorted(log, key=lambda entry: entry["number"])
    turns = [entry for entry in log if entry["agent"]]
    side_calls = [entry for entry in log if not entry["agent"]]
    agents = {
        name: [entry for entry in turns if entry["agent"] == name]
        for name in dict.fromkeys(entry["agent"] for entry in turns)
    }
    return {
        "sessions": 1,
        "counts": _count_usage(turns),
        "countsWithSideCalls": _count_usage(log),
        "agents": {
            name: _classify_skills(entries) | {"counts": _count_usage(entries)}
            for name, entries in agents.items()
        },
        "calls": [{"agent": entry["agent"]} | _describe_call(entry) for entry in turns],
        "sideCalls": [
            {"purpose": entry["purpose"]} | _describe_call(entry) for entry in side_calls
        ],
    }


def _sum_tokens(entries: list[dict]) -> dict:
    return {name: sum(entry["usage"][key] for entry in entries) for name, key in _TOKENS.items()}


def _count_usage(entries: list[dict]) -> dict:
    tools = sum(entry["call"] is not None for entry in entries)
    return {"llmCalls": len(entries), "toolCalls": tools} | _sum_tokens(entries)


def _describe_call(entry: dict) -> dict:
    tool = entry["call"] and entry["call"]["tool"]
    return {"number": entry["number"], "model": entry["model"], "tool": tool} | _sum_tokens([entry])


def _classify_skills(entries: list[dict]) -> dict:
    """Classify skills. A skill is used if its instructions reached the model."""
    texts = read_skill_texts()
    requested_skills = {entry["call"]["skill"] for entry in entries if entry["call"]} - {None}
    request_texts = ["\n".join(iter_strings(entry["request"])) for entry in entries]
    used = {name for name, (_, body) in texts.items() if any(body in t for t in request_texts)}
    # Before its first load, an agent knows a skill only from a listing. Some give no description.
    load_indices = [
        index for index, entry in enumerate(entries) if entry["call"] and entry["call"]["skill"]
    ]
    text_before_load = request_texts[load_indices[0] if load_indices else -1]
    listed = [
        name
        for name, (description, _) in texts.items()
        if description in text_before_load or f"- {name}:" in text_before_load
    ]
    return {
        "skillsListed": listed,
        "skillsUsed": sorted(used),
        "skillsRefused": sorted(requested_skills - used),
    }
