"""Reads G3 runs, whose messages carry a ``run_id``, by validating and replaying the messages.

A message is recorded where it is printed, sent and received. Its first occurrence counts.

A message that the protocol's agents would reject is ignored, but a schema's ``pattern`` and lengths
are not checked.
"""

import hashlib
import re
from collections.abc import Iterator
from copy import replace
from functools import cached_property
from operator import itemgetter
from xml.etree.ElementTree import Element

from msgspec import Struct

from cognition_protocols.activity import Turn
from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.protocols.concord.engine import RunReplayer
from cognition_protocols.protocols.concord.messages import (
    apply_candidate_schema,
    find_unclosed_tag,
    format_candidate_id,
    get_element_text,
    iter_element_ranges,
    parse_anchors,
    parse_count,
    parse_decision,
    parse_element,
    parse_fraction,
    parse_rating,
    parse_ratings,
    parse_rule_params,
)
from cognition_protocols.protocols.concord.readers.commands import ScriptCommand, open_run
from cognition_protocols.protocols.concord.run import (
    Candidate,
    ConcordRun,
    Rules,
    build_roster,
    parse_round_number,
)

_UUID = defer_regex(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_CANDIDATE_ID = defer_regex(r"(?:seed|r[1-9][0-9]{0,3})-(?P<proposer>\S+)")
_NUMBER = defer_regex(r"[0-9]{1,3}(?:\.[0-9]{1,6})?")
# Comments, CDATA sections and processing instructions.
_FORBIDDEN = defer_regex(r"<[!?]")
_CHECK = defer_regex(r' check="[^"]*+"')
_BETWEEN_TAGS = defer_regex(r"(?<=>)[^<]++")
_BLANKS = defer_regex(r"[ \t\r\n]++")
#: The attributes that each cancel reason requires. Any other combination is invalid.
_CANCEL_DETAILS = {"superseded": {"superseded_by"}, "missing-agent": {"agent"}, "version": set()}


class ObservedMessage(Struct, frozen=True, dict=True):
    """One distinct copy of a message, with the time at which it was first recorded."""

    time: float
    message: Element
    source: str

    @cached_property
    def is_intact(self) -> bool:
        """Whether the text matches the message's ``check`` checksum."""
        text = _BETWEEN_TAGS.sub(
            lambda match: _BLANKS.sub(" ", match[0]).strip(" "), _CHECK.sub("", self.source, 1)
        )
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        return digest[:8] == self.message.get("check")


def is_valid_init(init: Element) -> bool:
    """Whether agents accept this ``concord-init``. Parameters may be omitted."""
    agents = [get_element_text(agent) for agent in init.iterfind("participants/agent")]
    parsers = {
        "satisfaction_threshold": parse_fraction,
        "eps": parse_fraction,
        "budget": parse_count,
    }
    return 2 <= len(agents) == len(set(agents)) and all(
        parsers[param.tag](get_element_text(param)) is not None
        for param in init.iterfind("params/*")
        if param.tag in parsers
    )


def filter_accepted_messages(
    run: ConcordRun, init: ObservedMessage | None, messages: list[ObservedMessage]
) -> list[ObservedMessage]:
    """Return the messages of ``run`` that its agents would accept."""
    intact_uuids = {observed.message.get("uuid") for observed in messages if observed.is_intact}
    return [
        observed
        for observed in messages
        # Redaction of the recording can also change the text. A checksum mismatch therefore shows
        # that a copy was corrupted only if an intact copy of the same message exists.
        if (observed.is_intact or observed.message.get("uuid") not in intact_uuids)
        and not _FORBIDDEN.search(observed.source)
        and (init is None or _is_consistent(init, observed))
        and _is_valid_message(run, init, observed.message)
    ]


def _is_consistent(init: ObservedMessage, observed: ObservedMessage) -> bool:
    """Whether the version, ids and checksum of ``observed`` are consistent with ``init``."""
    first, message = init.message, observed.message
    ids = [message.get("uuid", ""), *filter(None, [message.get("superseded_by")])]
    return (
        message.get("version") == first.get("version")
        and (not _UUID.fullmatch(first.get("uuid", "")) or all(map(_UUID.fullmatch, ids)))
        # A result contains no free text, so redaction cannot explain a checksum mismatch.
        and (message.tag != "concord-result" or observed.is_intact or not init.is_intact)
    )


def _is_valid_message(run: ConcordRun, init: ObservedMessage | None, message: Element) -> bool:
    sender = message.get("from", "")
    if message.tag == "concord-cancel":
        # The initiator need not be in the roster, and only the init message names it.
        is_participant = init is None or sender in run.roster or sender == init.message.get("from")
        return is_participant and _is_valid_cancel(run, message)
    if sender not in run.roster or not _has_valid_numbers(message):
        return False
    match message.tag:
        case "concord-score":
            ids = [score.get("candidate_id", "") for score in message.iterfind("score")]
            return all(map(_CANDIDATE_ID.fullmatch, ids))
        case "concord-init-reply" | "concord-repair":
            return _is_valid_proposal(run, message, sender)
        case "concord-result":
            return _is_valid_result(run, message, sender)
    return True


def _has_valid_numbers(message: Element) -> bool:
    raws = (
        get_element_text(e) for e in message.iter() if e.tag in ("raw", "raw_reject", "raw_ideal")
    )
    return all(_NUMBER.fullmatch(raw) and float(raw) <= 100 for raw in raws)


def _is_valid_proposal(run: ConcordRun, message: Element, sender: str) -> bool:
    proposal = message.find("proposal")
    if proposal is None or proposal.find("score/raw") is None:
        return False
    options = {" ".join(option.split()) for option in run.rules.options}
    if options and get_element_text(proposal, "candidate") not in options:
        return False
    proposal_id = proposal.get("id", "")
    if message.tag == "concord-repair":
        return (
            parse_round_number(proposal_id) > 0
            and proposal_id == f"r{parse_round_number(proposal_id)}-{sender}"
        )
    return proposal_id == f"seed-{sender}" and parse_anchors(message.find("anchors")) is not None


def _is_valid_result(run: ConcordRun, message: Element, sender: str) -> bool:
    # Early versions of the protocol continue without an unresponsive agent, and list it here.
    missing = {get_element_text(agent) for agent in message.iterfind("missing/agent")}
    reporter = next((agent for agent in run.roster if agent not in missing), None)
    winner = _CANDIDATE_ID.fullmatch(get_element_text(message, "winning_candidate_id"))
    return (
        sender == reporter
        and get_element_text(message, "outcome") in ("SUCCESS", "BEST_EFFORT")
        and winner is not None
        and winner["proposer"] in run.roster
    )


def _is_valid_cancel(run: ConcordRun, message: Element) -> bool:
    details = {name: message.get(name) for name in ("agent", "superseded_by")}
    present_names = {name for name, value in details.items() if value is not None}
    # Early versions state no reason, because "superseded" was the only one.
    return (
        present_names == _CANCEL_DETAILS.get(message.get("reason", "superseded"))
        and all(details[name] for name in present_names)
        and (details["agent"] is None or details["agent"] in run.roster)
    )


_DONE = defer_regex(r"^(?:STATUS: DONE|The run is over\.)", re.MULTILINE)
_G3_MESSAGE = defer_regex(r"<concord-[a-z-]{1,30}\s[^<>]{0,300}?\brun_id=")
_OLDER_MESSAGE = defer_regex(
    r"<concord-(?:anchor|propose-seed|(?:anchor|candidate|score)-reply)[\s>]"
)
_RESEND = defer_regex(r"<concord-resend\s[^<>]*+>\s*+\Z")
_PROPOSALS = ("concord-init-reply", "concord-repair")
_MAX_TAG_LENGTH = 500


def is_g3_run(
    opening: ScriptCommand, initiator_commands: list[ScriptCommand], turns: list[Turn]
) -> bool:
    """Whether the run uses G3, judged by the script's output, then its input, then the turns."""
    commands = [opening, *initiator_commands]
    later = [turn for turn in turns if turn.start >= opening.call.start]
    for texts in (
        [command.output for command in commands],
        [command.stdin for command in commands],
        [text for turn in later for text in (turn.request, turn.reply)],
    ):
        if any(map(_OLDER_MESSAGE.search, texts)):
            return False
        if any(map(_G3_MESSAGE.search, texts)):
            return True
    return False


def read_g3_run(
    opening: ScriptCommand | None, commands: list[ScriptCommand], turns: list[Turn]
) -> ConcordRun | None:
    """Return the last run, or ``None`` if there is no opening command and no init message."""
    observed_messages = list(
        _iter_observed_messages(sorted(_iter_texts(commands, turns), key=itemgetter(0)))
    )
    start_time = opening.call.start if opening else 0.0
    later = [command for command in commands if command.call.start >= start_time]
    if init := _find_last_init(observed_messages, start_time, started=opening is not None):
        start_time = start_time if opening else init.time
        run, run_id = _create_run_from_init(init.message), init.message.get("run_id")
        run.start_stage(start_time)
    elif opening:
        run = _create_run_from_command(opening, later)
        run_id = next(
            (s.message.get("run_id") for s in observed_messages if s.time >= start_time), None
        )
    else:
        return None

    messages = filter_accepted_messages(
        run, init, [s for s in observed_messages if s.message.get("run_id") == run_id]
    )
    replay = RunReplayer(run)
    _replay_messages(replay, messages, start_time)
    is_fully_replayed = run.finished
    # Apply the ending last, since it may be recorded before the scores that led to it.
    if ending := _find_ending(run, messages):
        end_time = max(ending.time, run.stage_starts[-1][0])
        _apply_ending(replay, ending.message)
        # The announcement of the ending still counts as part of the run.
        run.stage_starts = [mark for mark in run.stage_starts if mark[1] != "after"]
        run.start_stage(end_time)

    if (run.has_missing_data or not is_fully_replayed) and run.outcome != "ABORTED":
        run.replies_hidden = run.progress_hidden = (
            (run.finished and run.has_missing_data)
            or any(command.is_truncated for command in later)
            or (not run.finished and _has_unrecorded_progress(later, turns, start_time))
        )
    return run


def _iter_texts(commands: list[ScriptCommand], turns: list[Turn]) -> Iterator[tuple[float, str]]:
    for command in commands:
        yield command.call.end, command.stdin
        yield command.call.end, command.output
    for turn in turns:
        yield turn.start, turn.request
        yield turn.end, turn.reply


def _iter_observed_messages(texts: list[tuple[float, str]]) -> Iterator[ObservedMessage]:
    seen_sources: set[str] = set()
    for time, text in texts:
        for start, end in iter_element_ranges(text):
            source = text[start:end]
            if source in seen_sources or "run_id" not in source:
                continue
            # Ignore a cancel inside a resend, which may contain only negotiation messages.
            if source.startswith("<concord-cancel") and _RESEND.search(
                text, max(start - _MAX_TAG_LENGTH, 0), start
            ):
                continue
            seen_sources.add(source)
            # Yield every distinct copy, because the first may be corrupted.
            if (message := parse_element(source)) is not None and message.get("run_id"):
                yield ObservedMessage(time, message, source)


def _find_last_init(
    observed_messages: list[ObservedMessage], start_time: float, started: bool
) -> ObservedMessage | None:
    """Return the last init. If ``started``, a later init counts only if an agent replied to it."""
    first_inits: dict[str | None, ObservedMessage] = {}
    for observed in observed_messages:
        if observed.message.tag == "concord-init" and is_valid_init(observed.message):
            first_inits.setdefault(observed.message.get("run_id"), observed)
    inits = [observed for observed in first_inits.values() if observed.time >= start_time]
    if started:
        joined = {
            s.message.get("run_id") for s in observed_messages if s.message.tag.endswith("-reply")
        }
        inits = inits[:1] + [
            observed for observed in inits if observed.message.get("run_id") in joined
        ]
    return inits[-1] if inits else None


def _create_run_from_init(init: Element) -> ConcordRun:
    roster = build_roster(
        [get_element_text(agent) for agent in init.iterfind("participants/agent")]
    )
    rules = replace(Rules(None, budget=None), **parse_rule_params(init.find("params")))
    return ConcordRun(
        "G3",
        apply_candidate_schema(rules, get_element_text(init, "proposal/candidate_schema")),
        roster,
    )


def _create_run_from_command(opening: ScriptCommand, later: list[ScriptCommand]) -> ConcordRun:
    run = open_run("G3", opening, later)
    if opening.name == "start":
        options, candidate_format = (
            tuple(opening.flags.get("option", ())),
            opening.get_flag("format") or "",
        )
        run.rules = replace(run.rules, candidate_format=candidate_format, options=options)
    return run


def _replay_messages(
    replay: RunReplayer, messages: list[ObservedMessage], start_time: float
) -> None:
    """Apply ``messages``. Skip a repair that is not due, unless an agent scored it."""
    run = replay.run
    scored = {
        e.get("candidate_id") for observed in messages for e in observed.message.iterfind("score")
    }
    deferred_repairs = []
    for observed in messages:
        if run.outcome or observed.message.get("from") not in run.roster:
            continue
        proposal_id = _get_proposal_id(observed.message)
        if (
            observed.message.tag == "concord-repair"
            and proposal_id != _get_due_repair_id(run)
            and proposal_id not in scored
        ):
            deferred_repairs.append(observed.message)
        else:
            _apply_message(replay, observed.message)
        run.start_stage(max(observed.time, start_time))
    for message in deferred_repairs:
        proposal_id = _get_proposal_id(message)
        if not run.outcome and (
            proposal_id == _get_due_repair_id(run)
            or parse_round_number(proposal_id) > len(run.repairs)
        ):
            _apply_message(replay, message)


def _get_proposal_id(message: Element) -> str:
    return next((proposal.get("id", "") for proposal in message.iterfind("proposal")), "")


def _get_due_repair_id(run: ConcordRun) -> str | None:
    repair = run.awaited_repair
    return format_candidate_id(repair.agent, len(run.repairs)) if repair else None


def _apply_message(replay: RunReplayer, message: Element) -> None:
    author = message.get("from", "")
    if message.tag == "concord-score":
        replay.add_ratings(author, parse_ratings(message.iterfind("score")))
    elif message.tag in _PROPOSALS and (own_rating := parse_rating(message.find("proposal/score"))):
        if anchors := parse_anchors(message.find("anchors")):
            replay.add_anchors(author, anchors)
        proposal_id, text = (
            _get_proposal_id(message),
            get_element_text(message, "proposal/candidate"),
        )
        replay.add_proposal(Candidate(proposal_id, author, text, parse_round_number(proposal_id)))
        replay.add_ratings(author, {proposal_id: own_rating})
    replay.decide_rounds()


def _find_ending(run: ConcordRun, messages: list[ObservedMessage]) -> ObservedMessage | None:
    """Return the first cancel or result. Ignore an unknown winner if the pool is complete."""
    endings = [s for s in messages if s.message.tag in ("concord-cancel", "concord-result")]
    complete = run.finished or any(
        _get_winner_id(observed.message) in run.candidates for observed in endings
    )
    valid_endings = (
        observed
        for observed in endings
        if observed.message.tag == "concord-cancel"
        or not complete
        or _get_winner_id(observed.message) in run.candidates
    )
    return next(valid_endings, None)


def _get_winner_id(result: Element) -> str:
    return get_element_text(result, "winning_candidate_id")


def _apply_ending(replay: RunReplayer, message: Element) -> None:
    if message.tag == "concord-cancel":
        run, parts = replay.run, (message.get("reason"), message.get("agent"))
        run.outcome, run.winner = "ABORTED", ""
        run.abort_reason = ": ".join(filter(None, parts))
    elif outcome := parse_decision(get_element_text(message, "outcome")):
        replay.set_outcome(outcome, _get_winner_id(message))


def _has_unrecorded_progress(
    commands: list[ScriptCommand], turns: list[Turn], start_time: float
) -> bool:
    """Whether an apparently unfinished run may have continued outside the recording."""
    return any(_DONE.search(command.output) for command in commands) or any(
        find_unclosed_tag(text)
        for turn in turns
        if turn.end >= start_time
        for text in (turn.request, turn.reply)
    )
