"""The ``exchange.jsonl`` of the ACCORD and CONCORD test bed, with one request per line."""

import re
from collections.abc import Iterator
from json import dumps
from typing import Any

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.detection.implicit_activations import LOGGED_REQUEST_PREFIX
from cognition_protocols.session import AgentCall, Session, ToolCall
from cognition_protocols.session.payloads import JsonObject
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFormat, TraceFragment
from cognition_protocols.traces.values import hash_json, to_unix_seconds

_REQUIRED_KEYS = ("from", "to", "prompt")
# The transport prints its own progress, and then this line and the reply.
_REPLY_HEADER = re.compile(r"^Response from '[^\n]{0,200}' \(\d{1,12}ms\):\r?\n", re.MULTILINE)
_PROGRESS_PREFIX = "Delegating task "
_ONLY_MESSAGES = CodedWarning(
    "PromptsMissing",
    "no prompt was recorded, so a protocol that was not used may be missed; an exchange log "
    "holds only the agents' messages, with no tokens and no output of scripts",
)


class ExchangeLog(TraceFormat):
    """One session per file. The id is a hash of the first line, so it is stable as lines grow."""

    def __init__(self) -> None:
        self._session = ""

    def can_parse(self, document: JsonObject) -> bool:
        return "t_start" in document and all(
            isinstance(document.get(k), str) for k in _REQUIRED_KEYS
        )

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        key = hash_json(document)
        if not self._session:
            self._session = key
            yield SessionIdCandidate(key, key)
        size = sum(len(value) for value in document.values() if isinstance(value, str))
        yield TraceFragment(self._session, key, {**document, "key": key}, calls=2, size=size)

    @staticmethod
    def assemble(session_id: str, bodies: list[Any]) -> Session:
        senders: dict[str, AgentCall] = {}
        turns, requests = [], []
        for line in sorted(bodies, key=lambda line: to_unix_seconds(line["t_start"])):
            start, end = to_unix_seconds(line["t_start"]), to_unix_seconds(line.get("t_end"))
            new_sender = AgentCall(span_id=f"{line['key']}-sender", agent=line["from"], start=start)
            sender = senders.setdefault(line["from"], new_sender)
            sender.end = max(sender.end, start, end)
            reply, failed = _extract_reply(line), line.get("rc") not in (0, None)
            common: dict[str, Any] = {"start": start, "end": end, "failed": failed}
            common |= {"output": reply, "success": not failed}
            requests.append(
                ToolCall(
                    span_id=line["key"],
                    parent_span_id=sender.span_id,
                    agent=sender.agent,
                    name=LOGGED_REQUEST_PREFIX + line["to"],
                    input=dumps({"task": line["prompt"]}, ensure_ascii=False),
                    **common,
                )
            )
            turns.append(
                AgentCall(
                    span_id=f"{line['key']}-turn",
                    parent_span_id=line["key"],
                    agent=line["to"],
                    input=line["prompt"],
                    **common,
                )
            )
        agent_calls = [*senders.values(), *turns]
        return Session(session_id, agent_calls, tool_calls=requests, warnings=[_ONLY_MESSAGES])


def _extract_reply(line: JsonObject) -> str | None:
    stdout = line.get("stdout")
    if not isinstance(stdout, str):
        return None
    if match := _REPLY_HEADER.search(stdout):
        return stdout[match.end() :] or None
    return None if stdout.startswith(_PROGRESS_PREFIX) else stdout or None
