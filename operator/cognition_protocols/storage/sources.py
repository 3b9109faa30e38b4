"""The sources of a session's calls: ``load``, the intake, and received calls that have expired.

Each writer replaces only its own source, and analyses read the merge of all. A fingerprint shows
whether a write has changed the session.
"""

import hashlib
import json
from compression import zstd
from dataclasses import dataclass, replace

import msgspec

from cognition_protocols.analysis.labels import LabelSettings, compute_labels
from cognition_protocols.base.codes import CodedWarning, has_code, restore_codes
from cognition_protocols.base.errors import InputError
from cognition_protocols.results.model import SessionResult
from cognition_protocols.session import Call, LLMCall, Session, ToolCall, parse_context
from cognition_protocols.session.context import get_optional_fields
from cognition_protocols.session.merging import align_span_ids, merge_sessions, normalize_resource
from cognition_protocols.session.scores import parse_scores
from cognition_protocols.traces.environments import get_environment
from cognition_protocols.traces.history.source_selection import select_source
from cognition_protocols.traces.session_files import to_session_document

EXPIRED_REASON = "SessionExpired"
EXPIRED_REFUSAL = [
    EXPIRED_REASON,
    "the session's content was older than the intake's --keep-days and is deleted; its last "
    "report is kept",
]
PARTIAL_REFUSAL = [
    EXPIRED_REASON,
    "the session has new spans, but its earlier calls expired (--keep-days) and left no record "
    "to merge them with; its last report is kept",
]
CONTENT_EXPIRED_WARNING = CodedWarning(
    "ContentExpired",
    "the content of the session's earlier calls has expired (--keep-days); their counts and "
    "earlier results are kept, but skills may be missing",
)
#: Stored by release 0.2.0, which kept no record of expired calls.
CALLS_DELETED_WARNING = CodedWarning(
    "CallsDeleted",
    "the session's earlier spans were older than the intake's --keep-days and are deleted, "
    "so this covers only the later ones",
)


@dataclass
class Sources:
    session_id: str
    loaded: Session | None = None
    received: Session | None = None
    #: Received calls whose content has expired: ids, names, times and token counts.
    expired: Session | None = None
    #: When the oldest record of ``received`` arrived, in milliseconds.
    received_at: int | None = None
    #: The reason and message with which analyses fail.
    refusal: list[str] | None = None
    #: The trace id and span id that results are sent to.
    anchor: tuple[str, str] | None = None
    #: Whether any record of the session has ever expired.
    has_expired: bool = False
    #: Whether the store held calls of the session when it was locked.
    has_calls: bool = False

    @property
    def has_unrecorded_calls(self) -> bool:
        """Whether calls have expired that ``expired`` does not list."""
        is_complete = self.received and not has_code(self.received.warnings, "CallsDeleted")
        return self.has_expired and not self.expired and not is_complete

    def replace_loaded(self, session: Session) -> None:
        """Make ``session`` the loaded source, keeping the loaded scores that it does not name.

        Raise ``InputError`` if the received calls are from another environment.
        """
        if live := self.received or self.expired:
            file_environment, live_environment = (
                get_environment(source.resource | source.labels) for source in (session, live)
            )
            if file_environment and live_environment and file_environment != live_environment:
                raise InputError(
                    f"session {session.id!r} was received from the environment "
                    f"{live_environment!r}, and the file is from {file_environment!r}; give the "
                    "file another session id"
                )
        if self.loaded and self.loaded.scores:
            scores, _ = parse_scores([session.scores | self.loaded.scores | session.scores])
            session = replace(session, scores=scores)
        self.loaded = session
        if any(session.anchor):
            self.anchor = session.anchor
        elif not self.received:
            self.anchor = None
        if not self.received:
            self.refusal = None

    def replace_received(
        self,
        session: Session,
        received_at: int | None,
        refusal: list[str] | None,
        anchor: tuple[str, str] | None,
    ) -> None:
        if self.has_expired:
            self.expire_calls(remaining=session)
        self.received, self.received_at, self.refusal = session, received_at, refusal
        self.anchor = anchor or (self.anchor if self.loaded else None)

    def expire_received(self) -> None:
        """Drop the content of all received calls. Unless some are loaded, analyses then fail."""
        self.expire_calls(remaining=Session(self.session_id))
        self.received = self.received_at = None
        self.refusal = None if self.loaded else EXPIRED_REFUSAL

    def expire_calls(self, remaining: Session) -> None:
        """Add the received calls that ``remaining`` lacks to ``expired``, without their content."""
        if not self.received or self.has_unrecorded_calls:
            return
        remaining_ids = {call.span_id for call in remaining.calls}

        def strip_calls[C: Call](calls: list[C]) -> list[C]:
            lost_calls = (call for call in calls if call.span_id not in remaining_ids)
            return [replace(call, input=None, output=None) for call in lost_calls]

        attributes = LabelSettings.load().resource_attributes
        resource = normalize_resource(self.received.resource)
        stripped = Session(
            self.session_id,
            agent_calls=strip_calls(self.received.agent_calls),
            llm_calls=strip_calls(self.received.llm_calls),
            tool_calls=strip_calls(self.received.tool_calls),
            resource={key: value for key, value in resource.items() if key in attributes},
            labels=self.received.labels,
            mixed_labels={
                key: values
                for key, values in self.received.mixed_labels.items()
                if key in attributes
            },
        )
        if stripped.calls:
            self.expired = merge_sessions(self.expired, stripped) if self.expired else stripped
        if self.expired:
            self.expired.scores |= self.received.scores

    def merge(self) -> Session:
        """Return the session that the sources make together."""
        if not self.expired and not (self.loaded and self.received):
            return self.loaded or self.received or Session(self.session_id)
        # The round trip copies each source, and gives a new one the fingerprint it has once stored.
        loaded, received, expired = (
            decode_session(encode_session(source))
            for source in (self.loaded, self.received, self.expired)
        )
        live = received or Session(self.session_id)
        if expired:
            live = merge_sessions(live, expired)
        if loaded and _is_history_of(loaded, live):
            # Expired spans have no content, and would lose to a history with only their last calls.
            has_more_calls = len(live.llm_calls) > len(loaded.llm_calls)
            session = live if expired and has_more_calls else select_source(loaded, live)
            session.labels = live.labels | loaded.labels
            session.scores = live.scores | loaded.scores
            if session is loaded:
                return session
        elif loaded:
            align_span_ids(loaded, live)
            session = merge_sessions(loaded, live)
        else:
            session = live
        current_calls = (call for source in (loaded, received) if source for call in source.calls)
        current_ids = {call.span_id for call in current_calls}
        if expired and any(call.span_id not in current_ids for call in expired.calls):
            session.warnings.insert(0, CONTENT_EXPIRED_WARNING)
        return session


def is_superset(session: Session, result: SessionResult) -> bool:
    """Whether ``session`` starts as early, and has as many calls, as ``result`` describes."""
    start = result.start_time.timestamp() if result.start_time else None
    return (
        (start is None or (session.start is not None and round(session.start - start, 3) <= 0))
        and len(session.llm_calls) >= (result.counts.llm_calls or 0)
        and len(session.tool_calls) >= (result.counts.tool_calls or 0)
    )


def _is_history_of(loaded: Session, live: Session) -> bool:
    """Whether ``loaded`` is a harness's history, with the calls of ``live`` under other ids."""
    harness = loaded.labels.get("harness")
    return (
        bool(harness and loaded.calls and live.calls)
        and harness == loaded.resource.get("service.name")
        and {call.span_id for call in loaded.llm_calls}.isdisjoint(
            call.span_id for call in live.llm_calls
        )
    )


def encode_session(session: Session | None) -> bytes | None:
    if not session:
        return None
    return zstd.compress(json.dumps(to_session_document(session), default=str).encode())


def decode_session(data: bytes | None) -> Session | None:
    if not data:
        return None
    text = zstd.decompress(data)
    try:
        document = msgspec.json.decode(text)
    except msgspec.DecodeError:
        # Only the slower parser accepts NaN and lone surrogates.
        document = json.loads(text)
    warnings = restore_codes(document["warnings"], document.get("warningCodes"))
    return replace(parse_context(document), warnings=warnings, mixed_labels=document["mixedLabels"])


def compute_fingerprint(session: Session) -> str:
    """Hash everything that an analysis reads.

    Fingerprints are stored, so the hashed text is a format: the names in it never change.
    """
    digest = hashlib.sha256()
    for part in (
        session.warnings,
        session.resource,
        session.labels,
        session.input_text,
        session.output_text,
    ):
        digest.update(repr(part).encode())
    for call in session.calls:
        digest.update(_format_call(call).encode())
        if optional_fields := get_optional_fields(call):
            digest.update(repr(optional_fields).encode())
    if session.mixed_labels and (
        mixed := compute_labels(session, LabelSettings.load().attributes).mixed_labels
    ):
        digest.update(repr(mixed).encode())
    if session.scores:
        digest.update(repr(sorted(session.scores.items())).encode())
    return digest.hexdigest()


def _format_call(call: Call) -> str:
    base = (
        f"span_id={call.span_id!r}, parent_span_id={call.parent_span_id!r}, agent={call.agent!r}, "
        f"start={call.start!r}, end={call.end!r}, input={call.input!r}, output={call.output!r}, "
        f"success={call.success!r}, failed={call.failed!r}, properties={call.properties!r}"
    )
    if isinstance(call, ToolCall):
        return f"ToolCall({base}, name={call.name!r})"
    if not isinstance(call, LLMCall):
        return f"AgentCall({base})"
    usage = call.usage and (
        f"Usage(prompt={call.usage.prompt!r}, completion={call.usage.completion!r}, "
        f"cache_read={call.usage.cache_read!r}, cache_write={call.usage.cache_write!r}, "
        f"cache_write_1h={call.usage.cache_write_1h!r})"
    )
    return (
        f"LLMCall({base}, model={call.model!r}, provider={call.provider!r}, usage={usage}, "
        f"prompt_is_whole={call.prompt_is_whole!r})"
    )
