"""The base class of the harness history readers, and the sessions built from their entries."""

import json
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, ClassVar

from msgspec import Struct

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.detection.tool_payloads import has_nonzero_exit_code
from cognition_protocols.session import UNKNOWN_AGENT, AgentCall, LLMCall, Session, ToolCall
from cognition_protocols.session.messages import (
    SYSTEM,
    find_last_text,
    serialize_completion,
    serialize_prompt,
)
from cognition_protocols.session.model import MAIN_AGENT, normalize_service_tier
from cognition_protocols.session.payloads import JsonObject, to_text
from cognition_protocols.traces.fragments import (
    FALLBACK_RANK,
    Claim,
    SessionIdCandidate,
    TraceFormat,
    TraceFragment,
)
from cognition_protocols.traces.history.entries import (
    HistoryEntry,
    attach_usage_records,
    find_copied_replies,
)
from cognition_protocols.traces.provider_usage import ExtraCalls, get_extra_call_tier

#: The resolution of timestamps, in seconds.
TIME_RESOLUTION = 0.001
# The prefixes of notices that a harness writes with the user role. They start no turn.
_NOTICE_PREFIXES = (
    *("[Request interrupted", "<local-command-", "<bash-", "<task-notification>"),
    *("<system-reminder>", "<state_snapshot>", "This session is being continued from"),
)
# The prefix of a slash command, which the harness may run without calling the model.
_COMMAND_PREFIX = "<command-"


def build_history_session(
    session_id: str, entries: list[HistoryEntry], origins: set[str]
) -> Session:
    """Build a session. ``origins`` identifies the replies that it produced and did not copy."""
    entries = sorted(entries, key=attrgetter("time"))
    copies = find_copied_replies(entries, origins)
    copied_replies = copies.from_other_sessions | copies.from_other_threads
    names = _resolve_subagent_names(entries)
    threads: dict[str, _Thread] = {}
    inherited: dict[str, list[JsonObject]] = {}
    for entry in entries:
        if entry.agent in (UNKNOWN_AGENT, entry.thread):
            entry.agent = names.get(entry.thread, entry.agent)
        if entry.is_inherited:
            # A subagent inherits its caller's skill listing, but not its caller's skill use.
            offered = (message for message in entry.messages if message["role"] == SYSTEM)
            inherited.setdefault(entry.thread, []).extend(offered)
        elif entry.is_usage_record:
            continue
        elif (entry.thread, entry.reply) in copied_replies:
            if entry.thread in threads:
                threads[entry.thread].mark_request_copied()
        else:
            if entry.thread not in threads:
                threads[entry.thread] = _Thread(entry, inherited.setdefault(entry.thread, []))
            threads[entry.thread].add_entry(entry)
    warnings = [entry.warning for entry in entries if entry.warning]
    if copies.from_other_sessions:
        warnings.append(
            CodedWarning(
                "SessionForked",
                "the session was forked from another that was also read; "
                "the calls before the fork count only there",
            )
        )
    recorded_threads = (
        name for e in entries if e.reply and not e.is_relayed for name in (e.thread, e.agent)
    )
    if (
        set[str]()
        .union(*(thread.subagents for thread in threads.values()))
        .difference(recorded_threads)
    ):
        warnings.append(
            CodedWarning(
                "CallsMissing",
                "a subagent's own history was not read, so calls and skills may be missing; "
                "pass the harness's whole folder",
            )
        )
    calls = [call for thread in threads.values() for call in thread.iter_llm_calls()]
    usage_records = [
        e for e in entries if e.is_usage_record and (e.thread, e.reply) not in copied_replies
    ]
    turns = [turn for thread in threads.values() for turn in thread.list_turns()]
    answered_turns = (turn for turn in reversed(turns) if turn.output)
    last_answered = max(
        answered_turns, key=lambda turn: (turn.end, turn.agent == turns[0].agent), default=None
    )
    return Session(
        id=session_id,
        output_text=(last_answered and last_answered.output) or "",
        agent_calls=turns,
        llm_calls=attach_usage_records(calls, usage_records),
        tool_calls=[call for thread in threads.values() for call in thread.tools.values()],
        warnings=list(dict.fromkeys(warnings)),
    )


def _resolve_subagent_names(entries: list[HistoryEntry]) -> dict[str, str]:
    """Return subagent names by thread. The caller's name outranks the subagent's own record."""
    naming_entries = [entry for entry in entries if entry.subagent and entry.subagent_name]
    naming_entries.sort(key=lambda entry: entry.subagent != entry.thread)
    names = {entry.subagent: entry.subagent_name for entry in naming_entries}
    # Subagents with distinct ids must not be merged into one agent by a shared name.
    known_by_id = {entry.thread for entry in entries if entry.agent == entry.thread}
    name_counts = Counter(names.values())
    return {
        thread: f"{name} {thread}" if name_counts[name] > 1 and thread in known_by_id else name
        for thread, name in names.items()
    }


def _has_tool_results(messages: list[JsonObject]) -> bool:
    return any("tool_call_id" in message for message in messages)


class _Reply(Struct):
    call: LLMCall
    messages: list[JsonObject] = []
    has_tools: bool = False
    extra_calls: ExtraCalls = ()


class _Thread:
    """The conversation of the main agent, or of one subagent. Each user message starts a turn."""

    def __init__(self, entry: HistoryEntry, pending_messages: list[JsonObject]) -> None:
        self._turns: list[AgentCall] = []
        self._begin_turn(entry)
        self._time = entry.time
        self.tools: dict[str, ToolCall] = {}
        #: The subagents that this thread's tool calls reported on.
        self.subagents: set[str] = set()
        self._replies: dict[str, _Reply] = {}
        # Only the messages since the last call, since full histories would grow quadratically.
        self._pending_messages = pending_messages

    def _begin_turn(self, entry: HistoryEntry) -> None:
        self._turn = AgentCall(span_id=f"agent-{entry.id}", agent=entry.agent, start=entry.time)
        self._turns.append(self._turn)
        self._has_reply = False
        #: The turn's request is dropped unless a reply follows: it may need no model call here.
        self._is_provisional = False

    def list_turns(self) -> list[AgentCall]:
        is_dropped = self._is_provisional and not self._has_reply and len(self._turns) > 1
        return self._turns[:-1] if is_dropped else self._turns

    def mark_request_copied(self) -> None:
        """Record that the current request was answered in the session that this one forked."""
        self._is_provisional = True
        self._pending_messages[:] = (m for m in self._pending_messages if m["role"] == SYSTEM)

    def add_entry(self, entry: HistoryEntry) -> None:
        if entry.reply:
            if not self._has_reply and self._turn.agent in (MAIN_AGENT, UNKNOWN_AGENT):
                self._turn.agent = entry.agent
            self._has_reply, self._turn.end = True, entry.time
            if not entry.is_meta:
                self._add_reply(entry)
            self._add_requests(entry)
        else:
            self._add_input(entry)
            # The context before the next request, perhaps days later, is not part of the turn.
            if not self._has_reply or _has_tool_results(entry.messages):
                self._turn.end = entry.time
        self._time = entry.time

    def _add_user_message(self, entry: HistoryEntry, text: str) -> None:
        is_notice = text.startswith(_NOTICE_PREFIXES)
        if self._turn.input or self._has_reply:
            if is_notice or _has_tool_results(entry.messages):
                return
            if not self._has_reply and self._is_provisional:
                self._turns.pop()
            elif not self._has_reply and entry.time == self._time:
                return  # Another part of the same message.
            self._begin_turn(entry)
        self._turn.input = text
        self._is_provisional = is_notice or text.startswith(_COMMAND_PREFIX)

    def _add_input(self, entry: HistoryEntry) -> None:
        self._pending_messages += entry.messages
        if not entry.is_meta and (text := find_last_text(entry.messages, "user")):
            self._add_user_message(entry, text)
        if entry.subagent and not entry.messages:
            self.subagents.add(entry.subagent)
        if tool := self.tools.get(entry.failed_tool):
            tool.failed, tool.success = True, False
        for message in entry.messages:
            if tool := self.tools.get(message.get("tool_call_id", "")):
                tool.output, tool.end = message["content"], entry.time
                tool.failed |= message["content"].startswith('{"status": "error"')
                tool.failed = tool.failed or has_nonzero_exit_code(tool)
                tool.success = not tool.failed
                if entry.exit_code is not None:
                    result = {"output": tool.output, "exit_code": entry.exit_code}
                    tool.output = json.dumps(result, ensure_ascii=False)
                if entry.subagent:
                    self.subagents.add(entry.subagent)

    def _add_reply(self, entry: HistoryEntry) -> None:
        if not (reply := self._replies.get(entry.reply)):
            call = self._create_llm_call(entry.reply, entry.agent, self._time)
            call.input, self._pending_messages = serialize_prompt(self._pending_messages), []
            reply = self._replies[entry.reply] = _Reply(call)
        call = reply.call
        call.model, call.provider = entry.model or call.model, entry.provider or call.provider
        if entry.service_tier:
            call.service_tier = normalize_service_tier(entry.service_tier)
        if entry.failed:
            call.failed, call.success = True, False
        # Each part of a reply may repeat the running token counts, so keep the largest.
        usage = entry.usage
        if (
            usage
            and usage is not call.usage
            and (not call.usage or usage.total >= call.usage.total)
        ):
            call.usage = usage
        if len(entry.extra_calls) >= len(reply.extra_calls):
            reply.extra_calls = entry.extra_calls
        had_tools = reply.has_tools
        for message in entry.messages:
            reply.has_tools |= "tool_calls" in message
            if message["content"] or "tool_calls" in message:
                reply.messages.append(message)
            if message["content"] and message["role"] == "assistant":
                self._turn.output, self._turn.success = message["content"], True
        # Tools start while the reply is still being written. Tokens are attributed by time, so
        # the call ends just before the first tool that it asked for, as in other harnesses.
        if not had_tools:
            call.end = max(entry.time - TIME_RESOLUTION, 0) if reply.has_tools else entry.time
            call.start = min(call.start, call.end)

    def _add_requests(self, entry: HistoryEntry) -> None:
        for message in entry.messages:
            for request in message.get("tool_calls", ()):
                span_id = request["id"] or f"{entry.id}-{len(self.tools)}"
                tool = ToolCall(span_id=span_id, agent=entry.agent, start=entry.time)
                tool.name, tool.input = request["name"], to_text(request["arguments"])
                tool.parent_span_id = self._turn.span_id
                self.tools.setdefault(span_id, tool)

    def _create_llm_call(self, span_id: str, agent: str, start: float) -> LLMCall:
        call = LLMCall(span_id=span_id, parent_span_id=self._turn.span_id, agent=agent, start=start)
        call.success, call.prompt_is_whole = True, False
        return call

    def iter_llm_calls(self) -> Iterator[LLMCall]:
        for reply in self._replies.values():
            call = reply.call
            call.output = serialize_completion(reply.messages)
            yield call
            for index, (model, usage) in enumerate(reply.extra_calls, 1):
                extra_call = self._create_llm_call(
                    f"{call.span_id}-{index}", call.agent, call.start
                )
                extra_call.parent_span_id = call.parent_span_id
                extra_call.model, extra_call.usage = model or call.model, usage
                extra_call.service_tier = get_extra_call_tier(
                    call.service_tier, is_same_model=extra_call.model == call.model
                )
                yield extra_call


class HistoryFormat(TraceFormat):
    """A harness's history format. A fork copies history, so several sessions may contain a reply.

    Each session keeps its entries. In addition, each claims the reply's origin, and the session
    that wins it counts the call.
    """

    allows_unknown_records = True
    allows_batching = True
    has_indivisible_groups = True
    #: The harness's ``service.name``.
    service: ClassVar[str]

    def __init__(self) -> None:
        self._seen_versions: set[tuple[str, str]] = set()
        self._ranks: dict[tuple[str, str], int] = {}
        #: A timestamp per session. Of two sessions that contain a reply, the earlier produced it.
        self._session_times: dict[str, float] = {}

    def _get_group(self, conversation: str) -> str:
        return f"{self.service} conversation {conversation}"

    def _link_subagent(self, session: str, subagent: str) -> TraceFragment:
        """Move the conversation ``subagent`` into that of ``session``, which may move in turn."""
        group = self._get_group(session)
        return TraceFragment(group, f"link {subagent}", None, leads=self._get_group(subagent))

    def _emit_fragments(
        self, entry: HistoryEntry, session: str, *, version: Any = "", is_copy: bool = False
    ) -> list[TraceFragment | SessionIdCandidate]:
        group, version = self._get_group(session), to_text(version)
        items: list[TraceFragment | SessionIdCandidate] = []
        if (session, version) not in self._seen_versions:
            self._seen_versions.add((session, version))
            # A caller's history, which reports on this conversation, takes precedence.
            items.append(SessionIdCandidate(group, session, FALLBACK_RANK))
            resource = {"service.name": self.service, "service.version": version}
            items.append(TraceFragment(group, f"resource {resource}", resource, follows=group))
        if entry.origin:
            self._ranks.setdefault((entry.origin, session), int(is_copy))
        # Of two duplicates the larger is kept, so make the one with token counts larger.
        size = entry.size + (entry.usage is not None) + (not entry.is_relayed)
        key = f"entry {entry.thread} {entry.id}"
        items.append(TraceFragment(group, key, entry, 1 if entry.reply else 0, size))
        return items

    def finish(self) -> Iterator[Claim]:
        origins: dict[tuple[str, int], list[str]] = {}
        for (origin, session), rank in self._ranks.items():
            origins.setdefault((session, rank), []).append(origin)
        for (session, rank), keys in origins.items():
            yield Claim(session, rank, self._session_times.get(session, 0.0), keys)

    @staticmethod
    def assemble(session_id: str, bodies: list[Any]) -> Session:
        entries = [body for body in bodies if isinstance(body, HistoryEntry)]
        origins = {body for body in bodies if isinstance(body, str)}
        session = build_history_session(session_id, entries, origins)
        for resource in (body for body in bodies if isinstance(body, dict)):
            session.resource |= {key: value for key, value in resource.items() if value}
            session.labels["harness"] = resource["service.name"]
        return session
