"""A session parsed as an ACCORD run, and its token cost. Each part is computed on first use."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, cached_property
from typing import Any, cast

from msgspec import Struct, field

from cognition_protocols.activity import (
    ActivityEvent,
    CallSegment,
    SegmentBoundary,
    are_timestamps_comparable,
    list_dialogue_events,
    list_shell_messages,
    normalize_session_text,
    segment_model_calls,
)
from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.evaluation import Skip
from cognition_protocols.protocols.accord.contract import (
    Contract,
    ContractFindings,
    validate_contract,
)
from cognition_protocols.protocols.accord.glossary import (
    GlossaryEntry,
    Term,
    Vocabulary,
    assess_terms,
    count_uses,
    find_overlong_definitions,
    read_glossary,
    read_vocabulary,
)
from cognition_protocols.protocols.accord.kernel import KernelState, find_receivers, read_kernel
from cognition_protocols.protocols.accord.relays import MARKER, Relay, read_relays
from cognition_protocols.protocols.text import parse_object_at
from cognition_protocols.session import LLMCall, Session

_CONTRACT_BLOCK = defer_regex(rf'{MARKER}[:\s]*+(?=\{{\s*+["}}])')
# An invalid copy may be scanned to the end of its message, so the number of attempts is limited.
_MAX_BROKEN_COPIES = 8
# The end of a complete JSON message list, even if it is double-encoded.
_COMPLETE_PROMPT_END = defer_regex(r'(?:\}(?:\s|\\n)*+\]|\})(?:\s|\\n|\\*+")*+\Z')


class LockWindow(CallSegment, frozen=True, kw_only=True):
    """The model calls from activation to the lock."""

    start: float
    #: ``None`` when nothing was locked, and the window runs to the end of the session.
    end: float | None

    @property
    def call_count(self) -> int:
        return self.reported_count


class ContractOverhead(Struct, frozen=True):
    """The prompt tokens that copies of the contract use."""

    tokens: float
    call_count: int
    #: All prompt tokens of those calls.
    prompt_tokens: int
    #: The number of calls that contain the contract but have no token counts.
    unreported_count: int = 0
    model_calls: Sequence[LLMCall] = ()

    @property
    def share(self) -> float:
        return min(self.tokens / self.prompt_tokens, 1.0) if self.prompt_tokens else 0.0


def read_window(session: Session, kernel: KernelState) -> LockWindow:
    if kernel.activated_at is None and kernel.lock is None:
        raise Skip(
            "the initiator was never activated, so no model call belongs to ACCORD",
            code="InitiatorMissing",
        )
    if kernel.lock and kernel.lock.time is None:
        raise Skip(
            "the script's output is cut off or missing, so the time of the lock is unknown",
            code="NotRecorded",
        )
    start, end = kernel.activated_at, kernel.lock.time if kernel.lock else None
    boundaries = [SegmentBoundary(-math.inf if start is None else start, "window")]
    if end is not None:
        boundaries.append(SegmentBoundary(end, None, exclusive=True))
    if (segments := segment_model_calls(session.llm_calls, boundaries)) is None:
        raise Skip(
            "calls have no times, so it is unknown which lie between activation and the lock",
            code="TimesMissing",
        )
    # A custom tool may have locked the contract before the initiator was activated.
    is_reversed = start is not None and end is not None and end < start
    if is_reversed or not segments["window"].reported_count:
        raise Skip(
            "no model call between activation and the lock reported its tokens",
            code="TokensMissing",
        )
    return LockWindow(segments["window"].model_calls, start=start or 0.0, end=end)


def read_overhead(session: Session) -> ContractOverhead:
    # Histories grow, so the same message recurs in many prompts.
    contract_size = cache(_measure_contract_size)
    tokens, prompt_tokens, unreported = 0.0, 0, 0
    calls = []
    for call in session.llm_calls:
        if not (marked := [m.text for m in call.messages if MARKER in m.text]):
            continue
        size = sum(map(contract_size, marked))
        if call.usage is None:
            unreported += bool(size)
        elif call.prompt_is_whole and _is_prompt_truncated(call):
            raise Skip(
                "a prompt that names the contract is cut off, so its share is unknown",
                code="NotRecorded",
            )
        elif size and not call.prompt_is_whole:
            # The token count covers the whole conversation, so it cannot be split over this text.
            raise Skip(
                "the recording holds only the newest turn of each prompt, so the contract's share "
                "of the whole is unknown",
                code="NotRecorded",
            )
        elif size:
            tokens += call.usage.prompt * size / sum(len(m.text) for m in call.messages)
            calls.append(call)
            prompt_tokens += call.usage.prompt
    if not calls:
        raise Skip("no prompt with a token count carries a contract", code="NotApplicable")
    return ContractOverhead(tokens, len(calls), prompt_tokens, unreported, calls)


def _measure_contract_size(text: str) -> int:
    size = offset = invalid_count = 0
    while invalid_count < _MAX_BROKEN_COPIES and (match := _CONTRACT_BLOCK.search(text, offset)):
        offset = match.end()
        value, end = parse_object_at(text, offset)
        if value is None:
            invalid_count += 1
        else:
            size += end - offset
            offset = end
    return size


def _is_prompt_truncated(call: LLMCall) -> bool:
    is_json = any(message.role for message in call.messages)
    return is_json and not _COMPLETE_PROMPT_END.search((call.input or "")[-80:])


_REPRINTS_GLOSSARY = defer_regex(r"""glossary(?<=["']glossary)\\*+["']\s*+:""")


def cache_on_run[T](compute: Callable[[AccordRun], T]) -> Callable[[AccordRun], T]:
    """Cache the result of ``compute`` on the run. A ``Skip`` is cached too, as it can be costly."""

    def get_cached(run: AccordRun) -> T:
        if compute not in run.cache:
            try:
                run.cache[compute] = compute(run)
            except Skip as skip:
                # Store and raise copies, because a traceback would keep the session in memory.
                run.cache[compute] = copy(skip)
        if isinstance(cached := run.cache[compute], Skip):
            raise copy(cached)
        return cast(T, cached)

    return get_cached


class AccordRun(Struct, dict=True):
    """The methods raise ``Skip`` if the session lacks the data for their result."""

    session: Session
    kernel: KernelState
    relays: list[Relay]
    cache: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def dialogue(self) -> list[ActivityEvent]:
        return list_dialogue_events(self.session)

    @cached_property
    def shell_messages(self) -> list[ActivityEvent]:
        return list_shell_messages(self.session)

    @cached_property
    def overlong_definitions(self) -> dict[str, list[str]]:
        """The terms whose definitions are too long to compare, each with its agents."""
        return find_overlong_definitions(self.session)

    @cached_property
    def is_receiver_only(self) -> bool:
        """Whether the session records only a receiver, so that any script ran elsewhere."""
        if self.kernel.activated_at is not None or self.kernel.lock:
            return False
        receiver_agents = find_receivers(self.session) | {relay.recipient for relay in self.relays}
        return (self.session.agent_calls or self.session.tool_calls)[0].agent in receiver_agents

    def require_initiator(self) -> None:
        if self.is_receiver_only:
            raise Skip(
                "the contract came from an initiator that is not recorded in this session",
                code="InitiatorMissing",
            )

    def get_contract(self) -> Contract | None:
        """Return the locked contract, or ``None`` if it is certain that none was locked."""
        self.require_initiator()
        lock = self.kernel.lock
        if lock is None or lock.contract:
            return lock.contract if lock else None
        unknown = "whether it locked a contract" if lock.time is None else "the contract it locked"
        raise Skip(
            f"the script's output is cut off or missing, which hides {unknown}", code="NotRecorded"
        )

    @cache_on_run
    def get_findings(self) -> ContractFindings:
        if (contract := self.get_contract()) is None:
            raise Skip("no contract was locked", code="RunUnfinished")
        return validate_contract(contract)

    @cache_on_run
    def get_glossary(self) -> dict[str, GlossaryEntry]:
        return read_glossary(self.get_contract() or {})

    @cache_on_run
    def get_vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.session, self.get_glossary())

    @cache_on_run
    def get_terms(self) -> list[Term]:
        return assess_terms(self.get_glossary(), self.get_vocabulary())

    @cache_on_run
    def get_term_uses(self) -> dict[str, int]:
        """Count the messages after the lock, including the final answer, that use each term."""
        texts = [message.text for message in self.list_messages_after_lock()]
        return count_uses([term.name for term in self.get_terms()], texts)

    def list_messages_after_lock(self) -> list[ActivityEvent]:
        """Return the messages after the lock, except those that reprint the glossary."""
        lock = self.kernel.lock
        if lock is None or lock.time is None:
            raise Skip("no contract was locked", code="RunUnfinished")
        recorded = {(message.kind, message.text) for message in self.dialogue}
        all_messages = self.dialogue + [
            message
            for message in self.shell_messages
            if message.text and (message.kind, message.text) not in recorded
        ]
        request_times = [message.time for message in all_messages if message.kind == "request"]
        if all_messages and not are_timestamps_comparable(
            [lock.time], request_times, [message.time for message in all_messages]
        ):
            raise Skip(
                "calls have no times, so it is unknown which messages followed the lock",
                code="TimesMissing",
            )
        messages = [message for message in all_messages if message.time > lock.time]
        answer = normalize_session_text(self.session, self.session.output_text)
        # If the answer is just the last reply, it is already in the dialogue with its own time.
        if all(message.text != answer for message in all_messages):
            messages.append(ActivityEvent("answer", math.inf, "", answer))
        return [message for message in messages if not _REPRINTS_GLOSSARY.search(message.text)]

    def has_unrecorded_reply(self) -> bool:
        """Whether an agent was asked through a shell after the lock, and has no recorded reply."""
        lock = self.kernel.lock
        if lock is None or lock.time is None:
            return False
        replies = [
            message
            for message in (*self.dialogue, *self.shell_messages)
            if message.kind == "reply" and message.time > lock.time
        ]
        speakers = {reply.speaker for reply in replies if reply.text}
        return any(reply.speaker not in speakers for reply in replies)

    @cache_on_run
    def get_window(self) -> LockWindow:
        return read_window(self.session, self.kernel)

    @cache_on_run
    def get_overhead(self) -> ContractOverhead:
        return read_overhead(self.session)


def read_run(session: Session) -> AccordRun:
    kernel = read_kernel(session)
    relays = read_relays(session, kernel.initiator)
    if kernel.activated_at is None and kernel.lock is None and not relays:
        raise Skip(
            "ACCORD's initiator did not run in this session, and no contract was handed on",
            code="InitiatorMissing",
            summary="ACCORD's initiator is not recorded in this session, so how the run went "
            "is unknown",
        )
    return AccordRun(session, kernel, relays)


def get_unless_skipped[T](getter: Callable[[], T]) -> T | None:
    """Return the result of ``getter``, or ``None`` if it raises ``Skip``."""
    try:
        return getter()
    except Skip:
        return None
