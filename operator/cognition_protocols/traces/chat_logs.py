"""Chat logs: plain message lists, in OpenAI's and Anthropic's shapes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.base.errors import InputError
from cognition_protocols.session import AgentCall, LLMCall, Session, ToolCall
from cognition_protocols.session.messages import (
    ROLES,
    USER,
    is_reasoning,
    match_tool_request,
    match_tool_result,
    normalize_messages,
    parse_instructions,
    serialize_completion,
    serialize_prompt,
)
from cognition_protocols.session.model import MAIN_AGENT
from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_object,
    to_text,
)
from cognition_protocols.traces.fragments import SessionIdCandidate, TraceFormat, TraceFragment
from cognition_protocols.traces.session_files import SessionFile
from cognition_protocols.traces.spill import materialize
from cognition_protocols.traces.values import hash_json, validate_session_id

# A chat log has an order but no times. Its calls get synthetic times this many seconds apart.
# They stay below one millisecond, so results report neither a start time nor a duration.
_CLOCK_STEP = 2.0**-36
#: The keys that mean the same as in a session file.
_METADATA_KEYS = ("labels", "scores")
_UNMATCHED_RESULT = CodedWarning(
    "CallsMissing", "a tool result matches no earlier tool call, so calls and skills may be missing"
)


def is_bare_message(value: Any) -> bool:
    """Whether ``value`` is a chat message, as opposed to an event that names its session."""
    keys = to_object(value).keys()
    return (
        _has_role(value)
        and not keys.isdisjoint({"content", "tool_calls"})
        and keys.isdisjoint({"session_id", "sessionId", "conversation_id", "messages"})
    )


class ChatLog(TraceFormat):
    """One session per document. Without an ``id``, the session id is a hash of the document."""

    has_independent_documents = True

    def __init__(self) -> None:
        self._hash_counts: Counter[str] = Counter()

    def can_parse(self, document: JsonObject) -> bool:
        return any(map(_has_role, to_list(document.get("messages"))))

    def split(self, document: JsonObject) -> Iterator[TraceFragment | SessionIdCandidate]:
        # In a bare list, only the first message can contain spilled lists.
        messages = document["messages"]
        messages[0] = materialize(messages[0])
        for index, message in enumerate(messages):
            if not (_has_role(message) or _is_response_item(message)):
                raise InputError(
                    f"messages[{index}] must be an object whose role is system, developer, "
                    "user, assistant or tool"
                )
        key = hash_json(document)
        session_id = get_first_value(document, "id", "session_id")
        if session_id is None:
            # Equal documents in one file are repeated runs. In two files, they are copies.
            self._hash_counts[key] += 1
            session_id = key if self._hash_counts[key] == 1 else f"{key}-{self._hash_counts[key]}"
        session_id = validate_session_id(str(session_id) if type(session_id) is int else session_id)
        group = f"chat log {session_id}"
        yield SessionIdCandidate(group, session_id)
        yield TraceFragment(group, key, document, len(messages), len(to_text(messages)))

    @staticmethod
    def assemble(session_id: str, bodies: list[Any]) -> Session:
        # A conversation may have been logged again after each turn.
        document = max(bodies, key=lambda body: len(body["messages"]))
        messages = document["messages"]
        if any(body["messages"] != messages[: len(body["messages"])] for body in bodies):
            raise InputError(
                f"different chat logs have the id {session_id!r}; give each conversation its own id"
            )
        builder = _CallBuilder(to_text(document.get("model")), document.get("system"))
        for message in messages:
            builder.add_message(message)
        metadata = [{key: body.get(key) for key in _METADATA_KEYS} for body in bodies]
        session = SessionFile.assemble(session_id, metadata)
        return replace(
            session,
            id=session_id,
            agent_calls=builder.turns,
            llm_calls=builder.llm_calls,
            tool_calls=builder.tool_calls,
            warnings=session.warnings + [_UNMATCHED_RESULT] * builder.has_unmatched_result,
        )


def _has_role(message: Any) -> bool:
    role = to_object(message).get("role")
    return isinstance(role, str) and role.lower() in ROLES


def _is_response_item(message: Any) -> bool:
    """Whether ``message`` is one of the items without a role in OpenAI's Responses API."""
    item = to_object(message)
    return bool(is_reasoning(item) or match_tool_request(item) or match_tool_result(item))


class _CallBuilder:
    """Builds an agent call per user message, and a model call per assistant message."""

    def __init__(self, model: str, system: Any) -> None:
        self.turns: list[AgentCall] = []
        self.llm_calls: list[LLMCall] = []
        self.tool_calls: list[ToolCall] = []
        self.has_unmatched_result = False
        self._model = model
        self._clock = (step * _CLOCK_STEP for step in count(1))
        # Only the messages since the last model call, since full prompts would grow quadratically.
        self._prompt = parse_instructions(system) if system else []
        self._completion: list[JsonObject] = []
        self._unanswered_calls: dict[str, list[ToolCall]] = defaultdict(list)
        self._id_counts: Counter[str] = Counter()

    def add_message(self, source: JsonObject) -> None:
        has_role = _has_role(source)
        if not has_role and is_reasoning(source):
            return
        for message in normalize_messages([source]):
            if message["role"] == "assistant":
                # An item without a role continues the reply that precedes it.
                if has_role or not self._completion:
                    self._start_llm_call(to_text(source.get("model")) or self._model)
                self._add_completion(message)
                continue
            self._prompt.append(message)
            self._completion = []
            if message["role"] == USER:
                self._start_turn(message["content"])
            elif message["role"] == "tool":
                # Anthropic's results, which are parts of a user message, flag every failure.
                # OpenAI's have no status, so their success is unknown.
                self._add_result(message, has_status=source.get("role") == USER)

    def _start_turn(self, request: str | None) -> None:
        span_id, start = f"turn-{len(self.turns) + 1}", next(self._clock)
        self.turns.append(AgentCall(span_id=span_id, agent=MAIN_AGENT, start=start, input=request))

    def _allocate_span(self, name: str) -> dict[str, Any]:
        """Return the fields of the current turn's next call, with a unique id based on ``name``."""
        if not self.turns:
            self._start_turn(None)
        turn = self.turns[-1]
        start, turn.end = next(self._clock), next(self._clock)
        self._id_counts[name] += 1
        return {
            "span_id": name if self._id_counts[name] == 1 else f"{name}#{self._id_counts[name]}",
            "parent_span_id": turn.span_id,
            "agent": MAIN_AGENT,
            "start": start,
            "end": turn.end,
        }

    def _start_llm_call(self, model: str) -> None:
        call = LLMCall(model=model, **self._allocate_span(f"reply-{len(self.llm_calls) + 1}"))
        call.input, call.success, call.prompt_is_whole = serialize_prompt(self._prompt), True, False
        self.llm_calls.append(call)
        self._prompt, self._completion = [], []
        self._unanswered_calls.pop("", None)

    def _add_completion(self, message: JsonObject) -> None:
        self._completion.append(message)
        self.llm_calls[-1].output = serialize_completion(self._completion)
        if message["content"]:
            self.turns[-1].output, self.turns[-1].success = message["content"], True
        for request in message.get("tool_calls", ()):
            call = ToolCall(name=request["name"], **self._allocate_span(request["id"] or "call"))
            call.input = to_text(request["arguments"])
            self.tool_calls.append(call)
            self._unanswered_calls[request["id"]].append(call)

    def _add_result(self, message: JsonObject, *, has_status: bool) -> None:
        if not (calls := self._unanswered_calls[message.get("tool_call_id", "")]):
            self.has_unmatched_result = True
            return
        # Results without an id are in the order of their calls, which belong to the last reply.
        call = calls.pop() if message.get("tool_call_id") else calls.pop(0)
        call.output = message["content"]
        call.failed = message["content"].startswith('{"status": "error"')
        call.success = has_status and not call.failed
