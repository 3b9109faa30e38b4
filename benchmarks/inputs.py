"""Made-up coding sessions, as Claude Code transcripts, Codex rollouts, OTLP and chat logs.

The files that the agents read are excerpts of Python's standard library.
"""

import argparse
import json
import string
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

type Json = dict[str, Any]

_SOURCE_TEXT = Path(argparse.__file__).read_text()
_SKILLS = [f"{verb}-{noun}" for verb in ("review", "test", "ship") for noun in ("api", "ui", "db")]
_LISTING = "\n".join(
    f"- {name}: Use this skill to {name.replace('-', ' the ')}." for name in _SKILLS
)
_COMMANDS = ("git status --short", "pytest -q tests/test_{}.py | tail -20", "grep -rn name_{} src")
_START = datetime(2026, 9, 1, tzinfo=UTC)
_MODEL = "claude-sonnet-4-5"
_SUBAGENT_INTERVAL, _FORK_INTERVAL = 10, 25


class _Step(NamedTuple):
    """One model call, and the tool call that it requests."""

    id: str
    time: datetime
    text: str
    tool: str
    arguments: Json
    result: str
    prompt_tokens: int


def _generate_steps(random: Random, count: int, start: datetime) -> list[_Step]:
    def pick_text(length: int) -> str:
        offset = random.randrange(len(_SOURCE_TEXT) - length)
        return _SOURCE_TEXT[offset : offset + length]

    steps = []
    for index in range(count):
        path = f"/home/user/project/src/module_{random.randrange(200)}.py"
        tool, arguments, result_length = random.choices(
            [
                ("Read", {"file_path": path}, 4000),
                ("Bash", {"command": random.choice(_COMMANDS).format(random.randrange(999))}, 1500),
                ("Edit", {"file_path": path, "old_string": pick_text(200), "new_string": ""}, 300),
                ("Skill", {"skill": random.choice(_SKILLS[:6])}, 0),
            ],
            weights=(35, 35, 27, 3),
        )[0]
        result = (
            pick_text(random.randrange(2 * result_length)) if result_length else "Launching skill"
        )
        step_id = "01" + "".join(random.choices(string.ascii_letters + string.digits, k=22))
        time = start + timedelta(seconds=10 * index + 1)
        steps.append(
            _Step(step_id, time, pick_text(200), tool, arguments, result, 15_000 + 900 * index)
        )
    return steps


def _format_time(time: datetime, seconds: int = 0) -> str:
    return f"{time + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S}.000Z"


def _iter_transcript_lines(session_id: str, steps: list[_Step], **fields: Any) -> Iterator[Json]:
    parent_id = None

    def build_line(kind: str, key: str, timestamp: str, **content: Any) -> Json:
        nonlocal parent_id
        line = {"parentUuid": parent_id, "isSidechain": False, "userType": "external"}
        parent_id = str(uuid.uuid5(uuid.NAMESPACE_OID, key))
        return line | {
            **{"cwd": "/home/user/project", "sessionId": session_id, "version": "2.1.0"},
            **{"gitBranch": "main", "type": kind, "uuid": parent_id, "timestamp": timestamp},
            **content,
            **fields,
        }

    first_id, start = steps[0].id, _format_time(steps[0].time, -1)
    listing = {"type": "skill_listing", "content": _LISTING, "names": _SKILLS}
    yield build_line("attachment", f"{first_id} listing", start, attachment=listing)
    yield build_line("user", first_id, start, message={"role": "user", "content": "Fix the tests."})
    for step in steps:
        call_id = f"toolu_{step.id}"
        usage = {"input_tokens": 4, "cache_creation_input_tokens": 900, "output_tokens": 150}
        usage |= {"cache_read_input_tokens": step.prompt_tokens}
        reply = {"id": f"msg_{step.id}", "type": "message", "role": "assistant", "model": _MODEL}
        for block in (
            {"type": "text", "text": step.text},
            {"type": "tool_use", "id": call_id, "name": step.tool, "input": step.arguments},
        ):
            yield build_line(
                "assistant",
                f"{step.id} {block['type']}",
                _format_time(step.time),
                message=reply | {"content": [block], "stop_reason": None, "usage": usage},
                requestId=f"req_{step.id}",
            )
        result = {"type": "tool_result", "tool_use_id": call_id, "content": step.result}
        yield build_line(
            "user",
            f"{step.id} result",
            _format_time(step.time, 2),
            message={"role": "user", "content": [result]},
            toolUseResult={"stdout": step.result, "stderr": ""},
        )


def _iter_rollout_lines(session_id: str, steps: list[_Step]) -> Iterator[Json]:
    def build_line(kind: str, time: datetime, **payload: Any) -> Json:
        return {"timestamp": _format_time(time), "type": kind, "payload": payload}

    yield build_line("session_meta", steps[0].time, id=session_id, model_provider="openai")
    yield build_line("turn_context", steps[0].time, model="gpt-5", turn_id=session_id)
    for step in steps:
        items: list[Json] = [
            {"type": "message", "role": "assistant", "content": step.text},
            {"type": "function_call", "name": "shell", "arguments": json.dumps(step.arguments)},
            {"type": "function_call_output", "output": step.result},
        ]
        for item in items:
            yield build_line("response_item", step.time, call_id=step.id, **item)
        usage = {"input_tokens": step.prompt_tokens, "output_tokens": 150}
        yield build_line(
            "event_msg", step.time, type="token_count", info={"last_token_usage": usage}
        )


def _iter_otlp_requests(session_id: str, steps: list[_Step]) -> Iterator[Json]:
    def build_span(index: int, time: datetime, attributes: Json) -> Json:
        start = int(time.timestamp()) * 10**9
        return {
            "traceId": uuid.UUID(session_id).hex,
            "spanId": f"{index + 1:016x}",
            "startTimeUnixNano": str(start),
            "endTimeUnixNano": str(start + 10**9),
            "attributes": [
                {"key": f"gen_ai.{key}", "value": {"stringValue": str(value)}}
                for key, value in (attributes | {"conversation.id": session_id}).items()
            ],
        }

    for index, step in enumerate(steps):
        reply = [{"role": "assistant", "parts": [{"type": "text", "content": step.text}]}]
        chat = {"operation.name": "chat", "request.model": _MODEL, "usage.output_tokens": 150}
        chat |= {"usage.input_tokens": step.prompt_tokens, "output.messages": json.dumps(reply)}
        tool = {"operation.name": "execute_tool", "tool.name": step.tool}
        tool |= {"tool.call.arguments": json.dumps(step.arguments), "tool.call.result": step.result}
        spans = [
            build_span(2 * index, step.time, chat),
            build_span(2 * index + 1, step.time + timedelta(seconds=2), tool),
        ]
        yield {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def _iter_chat_logs(session_id: str, steps: list[_Step]) -> Iterator[Json]:
    messages: list[Json] = [{"role": "user", "content": "Fix the tests."}]
    for step in steps:
        function = {"name": step.tool, "arguments": json.dumps(step.arguments)}
        request = {"id": step.id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": step.text, "tool_calls": [request]})
        messages.append({"role": "tool", "tool_call_id": step.id, "content": step.result})
    yield {"id": session_id, "messages": messages}


WRITERS: dict[str, Callable[[str, list[_Step]], Iterator[Json]]] = {
    "Claude Code": _iter_transcript_lines,
    "Codex": _iter_rollout_lines,
    "OTLP": _iter_otlp_requests,
    "chat logs": _iter_chat_logs,
}


def write_sessions(
    directory: Path, format_name: str, session_count: int, mean_steps: int = 40
) -> list[Path]:
    """Write one file per session, and return the paths. Transcripts have subagents and forks."""
    paths, previous_steps = [], list[_Step]()
    for index in range(session_count):
        random, start = Random(index), _START + timedelta(hours=index / 4)
        session_id = str(uuid.UUID(int=random.getrandbits(128), version=4))
        steps = _generate_steps(random, random.randint(1, 2 * mean_steps - 1), start)
        paths.append(path := directory / f"-home-user-project-{index // 50}/{session_id}.jsonl")
        if format_name == "Claude Code" and index % _FORK_INTERVAL == 1:
            steps = previous_steps + steps
        if format_name == "Claude Code" and index % _SUBAGENT_INTERVAL == 2:
            agent_steps = _generate_steps(random, mean_steps // 4 + 1, start)
            lines = _iter_transcript_lines(session_id, agent_steps, isSidechain=True, agentId="a1")
            _write_lines(path.with_suffix("") / "subagents" / "agent-a1.jsonl", lines)
        _write_lines(path, WRITERS[format_name](session_id, steps))
        previous_steps = steps
    return paths


def _write_lines(path: Path, documents: Iterable[Json]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(line, separators=(',', ':'))}\n" for line in documents))
