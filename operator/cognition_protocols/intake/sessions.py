"""Builds a session from stored chunks, with the same steps as for a file."""

from collections import defaultdict
from collections.abc import Iterable
from copy import replace
from typing import NamedTuple

from cognition_protocols.base.settings import Limits
from cognition_protocols.intake.chunks import pack_chunk, read_records, unpack_chunk
from cognition_protocols.session import Session
from cognition_protocols.session.masking import mask_session
from cognition_protocols.storage.model import AnswerLink, FilteredGroup, GroupLinks, SplitState
from cognition_protocols.storage.sources import compute_fingerprint
from cognition_protocols.traces.environments import (
    SEPARATOR,
    format_split_warning,
    list_environments,
    qualify_session_id,
)
from cognition_protocols.traces.fragments import (
    FOLLOWER_RANK,
    Grouping,
    SessionIdCandidate,
    TraceFragment,
    group_by_session,
)
from cognition_protocols.traces.spans import SpanFormat

#: The most spans that instrumentation is assumed to record for one call.
_MAX_SPANS_PER_CALL = 4


class BuiltSession(NamedTuple):
    session: Session
    fingerprint: str


class BuildResult(NamedTuple):
    #: None if the session owns no call in the chunks.
    built: BuiltSession | None
    #: The model answers of all traces in the chunks.
    answers: set[AnswerLink]
    #: If several environments use the session id: the groups of each qualified id.
    groups_by_session: dict[str, set[str]]


def build_session(
    session_id: str, chunks: Iterable[bytes], limits: Limits, split_state: SplitState
) -> BuildResult:
    """Build the session from the chunks of the traces that feed it.

    Raise ``SessionTooLarge`` as soon as it exceeds ``limits``.
    """
    items: list[TraceFragment | SessionIdCandidate] = []
    seen_keys: set[str] = set()
    call_count = size = 0
    for chunk in chunks:
        for _, record_items in read_records(chunk):
            for item in record_items:
                items.append(item)
                if isinstance(item, TraceFragment) and item.key not in seen_keys:
                    seen_keys.add(item.key)
                    call_count, size = call_count + item.calls, size + item.size
        limits.check_session(session_id, calls=call_count // _MAX_SPANS_PER_CALL, size=size)
    grouping = Grouping(items)
    sessions = grouping.collect_sessions()
    by_session = _split_by_environment(session_id, sessions.get(session_id, []), split_state)
    fragments, warnings = by_session.pop(session_id, []), []
    for plain_id, qualified in _find_qualified_fragments(session_id, sessions).items():
        fragments += qualified
        warnings.append(format_split_warning(plain_id))
    groups = {name: {fragment.group for fragment in subset} for name, subset in by_session.items()}
    if not any(fragment.calls for fragment in fragments):
        return BuildResult(None, _collect_answers(grouping), groups)
    session = SpanFormat.assemble(session_id, [fragment.body for fragment in fragments])
    limits.check_session(session_id, calls=len(session.calls), size=session.size)
    session.warnings += warnings
    mask_session(session)
    return BuildResult(
        BuiltSession(session, compute_fingerprint(session)), _collect_answers(grouping), groups
    )


def _split_by_environment(
    session_id: str, fragments: list[TraceFragment], state: SplitState
) -> dict[str, list[TraceFragment]]:
    """Group ``fragments`` by qualified session id, if several environments use ``session_id``."""
    environments = list_environments(fragment.body for fragment in fragments)
    if not state.is_split and len({*environments, state.pinned_environment} - {""}) < 2:
        return {session_id: fragments}
    by_session = defaultdict(list)
    for fragment, environment in zip(fragments, environments, strict=True):
        is_pinned = environment == state.pinned_environment
        by_session[qualify_session_id(session_id, "" if is_pinned else environment)].append(
            fragment
        )
    return by_session


def _find_qualified_fragments(
    session_id: str, sessions: dict[str, list[TraceFragment]]
) -> dict[str, list[TraceFragment]]:
    """If ``session_id`` is ``ID@ENVIRONMENT``, return that environment's fragments under ``ID``."""
    if SEPARATOR not in session_id:
        return {}
    return {
        plain_id: by_session[session_id]
        for plain_id, fragments in sessions.items()
        if plain_id != session_id
        and session_id
        in (by_session := _split_by_environment(plain_id, fragments, SplitState(is_split=True)))
    }


def _collect_answers(grouping: Grouping) -> set[AnswerLink]:
    answers: dict[tuple[str, str, bool], AnswerLink] = {}
    for group, fragments in grouping.groups.items():
        rank = grouping.ranks[group]
        for fragment in fragments:
            if fragment.leads or (fragment.follows and rank > FOLLOWER_RANK):
                session = (
                    grouping.assignments[group].get_session(fragment) if fragment.leads else ""
                )
                answer = AnswerLink(fragment.leads or fragment.follows, group, rank, session)
                identity = answer.key, group, bool(session)
                answers[identity] = min(answer, answers.get(identity, answer))
    return set(answers.values())


def extract_links(chunks: list[bytes]) -> GroupLinks:
    """Return the answers and session ids in the ``chunks`` of one group."""
    items = [
        replace(item, body=None) if isinstance(item, TraceFragment) else item
        for chunk in chunks
        for _, record_items in read_records(chunk)
        for item in record_items
    ]
    candidates = (
        item if isinstance(item, SessionIdCandidate) else item.candidate for item in items
    )
    return GroupLinks(
        _collect_answers(Grouping(items)),
        {candidate.session for candidate in candidates if candidate},
    )


def filter_out_session(session_id: str, chunks: list[bytes]) -> FilteredGroup:
    """Remove the records of ``session_id`` from the ``chunks`` of a shared group."""
    entries = [entry for chunk in chunks for entry in read_records(chunk)]
    fragments_by_session = group_by_session(item for _, items in entries for item in items)
    subsets = (
        fragments_by_session.get(session_id, []),
        *_find_qualified_fragments(session_id, fragments_by_session).values(),
    )
    if not (keys := {fragment.key for fragments in subsets for fragment in fragments}):
        return FilteredGroup(owners=frozenset(fragments_by_session))
    other_records = (
        record
        for record, items in entries
        if not any(isinstance(item, TraceFragment) and item.key in keys for item in items)
    )
    all_keys = frozenset(
        fragment.key for fragments in fragments_by_session.values() for fragment in fragments
    )
    remainder = pack_chunk(unpack_chunk(chunks[0])[0], other_records)
    return FilteredGroup(remainder, erased_keys=frozenset(keys), retained_keys=all_keys - keys)
