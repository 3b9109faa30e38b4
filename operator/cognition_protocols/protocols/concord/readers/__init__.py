"""Finds the last CONCORD run of a session, and dispatches to the reader for its generation.

G3 has messages with a ``run_id``, G2 the command ``handle``, G1 the command ``record-reply``, and
G0 the script ``concord.py``. A run without a successful ``init`` or ``start`` is read from its
messages. The roster, threshold, budget and ``eps`` come from the script's output, or else from its
flags, or else from the generation's defaults.
"""

from copy import replace
from operator import attrgetter

from cognition_protocols.activity import (
    Turn,
    get_skill_uses,
    is_message_log,
    list_distinct_turns,
    list_unrecorded_commands,
)
from cognition_protocols.evaluation import Skip
from cognition_protocols.protocols.concord.messages import unwrap_message
from cognition_protocols.protocols.concord.readers.commands import (
    G0_SCRIPT,
    PREFIXES,
    ScriptCommand,
    list_script_commands,
    open_run,
)
from cognition_protocols.protocols.concord.run import ConcordRun
from cognition_protocols.session import Session
lazy from cognition_protocols.protocols.concord.readers import exchange, g1, g2, g3, recovery


def read_run(session: Session) -> ConcordRun:
    """Return the last run in ``session``. Raise ``Skip`` if there is none."""
    all_commands = list_script_commands(session)
    accepted = [command for command in all_commands if command.is_accepted]
    openings = [index for index, command in enumerate(accepted) if _is_opening_command(command)]
    if openings:
        run = _read_scripted_run(session, accepted[openings[-1]], accepted[openings[-1] + 1 :])
    else:
        run = _read_unscripted_run(session, all_commands, accepted)
        # The script may have ended the run without the initiator announcing it.
        run.progress_hidden |= not run.outcome and is_message_log(session)
    run.llm_calls = session.llm_calls
    return run


def list_unwrapped_turns(session: Session) -> list[Turn]:
    turns = list_distinct_turns(session, unwrap_message)
    # Without start times, an end time is only a duration, so keep the order of the recording.
    return turns if session.start else [replace(turn, end=turn.start) for turn in turns]


def _is_opening_command(command: ScriptCommand) -> bool:
    return command.name in ("init", "start") and command.is_from_initiator


def _read_scripted_run(
    session: Session, opening: ScriptCommand, later: list[ScriptCommand]
) -> ConcordRun:
    """Read the run that ``opening`` started. Its messages identify the generation."""
    state = g2.parse_state_id(opening.output)
    initiator_commands = [
        command
        for command in later
        if command.is_from_initiator
        and (state is None or g2.parse_state_id(command.get_flag("state") or "") in (None, state))
    ]
    turns = list_unwrapped_turns(session)
    is_g3 = opening.name == "start" or g3.is_g3_run(opening, initiator_commands, turns)
    if is_g3 and (run := _read_g3(session, opening, later, turns)):
        return run
    names = {command.name for command in initiator_commands}
    is_handled = bool(names & {"handle", "watchdog"})
    if opening.call.script == G0_SCRIPT and not is_handled:
        if run := exchange.read_exchange_run(
            opening, initiator_commands, turns, {opening.call.agent}
        ):
            return run
        raise Skip(
            f"a run of {G0_SCRIPT} shows only in its messages, and none was recorded",
            code="NotRecorded",
            summary="CONCORD was used, but its run cannot be read: no message was recorded",
        )
    is_g1 = not is_handled and ("record-reply" in names or g1.PHASE_PATTERN.search(opening.output))
    run = (
        g1.read_g1_run(opening, initiator_commands)
        if is_g1
        else g2.read_g2_run(opening, initiator_commands)
    )
    if _is_complete(run):
        return run
    all_turns = [*turns, *recovery.read_responses(session)]
    replies = recovery.find_peer_replies(later, all_turns, opening.call.start)
    return _recover_run(session, run, opening, initiator_commands, replies)


def _is_complete(run: ConcordRun) -> bool:
    return run.outcome == "ABORTED" or (run.finished and not run.has_missing_data)


def _read_g3(
    session: Session, opening: ScriptCommand, later: list[ScriptCommand], turns: list[Turn]
) -> ConcordRun | None:
    run = g3.read_g3_run(opening, [opening, *later], turns)
    if run and not _is_complete(run):
        run = g3.read_g3_run(
            opening, [opening, *later], [*turns, *recovery.read_responses(session)]
        )
    if run and not run.outcome:
        last = next(command for command in reversed([opening, *later]) if command.is_from_initiator)
        _mark_hidden_if_wrapped(session, run, last.call.agent, last.call.start)
    return run


def _mark_hidden_if_wrapped(session: Session, run: ConcordRun, agent: str, since: float) -> None:
    """Mark the rest of ``run`` as unknown if ``agent`` ran a wrapper from time ``since``."""
    if recovery.find_wrappers(session, agent, since, (), ()):
        run.replies_hidden = run.progress_hidden = True


def _recover_run(
    session: Session,
    traced_run: ConcordRun,
    opening: ScriptCommand,
    initiator_commands: list[ScriptCommand],
    replies: list[recovery.PeerReply],
) -> ConcordRun:
    """Read a G1 or G2 run again, with the ``replies`` that the script's calls do not show.

    Only the outcome is kept if the recovered replies contradict what the script printed.
    """
    is_g1 = traced_run.source == "G1"
    filled = recovery.fill_piped_input(initiator_commands, replies)
    run = g1.read_g1_run(opening, filled) if is_g1 else g2.read_g2_run(opening, filled)
    direct = [command for command in filled if not recovery.has_variable_sender(command)]
    wrappers = []
    if not _is_complete(run):
        agent, start_time = opening.call.agent, opening.call.start
        wrappers = recovery.find_wrappers(session, agent, start_time, direct, replies)
        wrappers += [command.call for command in filter(recovery.has_variable_sender, filled)]
        wrappers.sort(key=attrgetter("start"))
    if not wrappers and not run.outcome and recovery.has_untraced_progress(direct, replies):
        run.replies_hidden = run.progress_hidden = True
    if wrappers:
        filled = recovery.insert_wrapped_commands(direct, wrappers, replies)
        if is_g1:
            run = open_run("G1", opening, filled, g1.DEFAULT_BUDGET)
            g2.replay_commands(run, opening, filled)
        else:
            run = g2.read_g2_run(opening, filled)
        is_last = not direct or wrappers[-1].start >= direct[-1].call.start
        traced_run.replies_hidden = True
        traced_run.progress_hidden |= is_last or traced_run.finished
        is_announced = any(g2.parse_outcome(command.output) for command in filled)
        # Without a printed end, a wrapper that failed or was followed by more commands may not
        # have given the script every reply.
        if not is_announced and (wrappers[-1].exit_code or not is_last):
            return traced_run
    outputs = (command.output for command in filled)
    replay_differs = run.finished and run.progress_hidden and not run.has_missing_data
    if replay_differs or not recovery.matches_printed_scores(run, outputs):
        traced_run.outcome, traced_run.winner = run.outcome, run.winner
        return traced_run
    return run


def _read_unscripted_run(
    session: Session, all_commands: list[ScriptCommand], accepted: list[ScriptCommand]
) -> ConcordRun:
    initiator_commands = [command for command in all_commands if command.is_from_initiator]
    initiators = {command.call.agent for command in initiator_commands} | {
        use.agent
        for use in get_skill_uses(session)
        if use.kind == "activated"
        and use.skill.startswith(PREFIXES)
        and "receiver" not in use.skill
    }
    if not initiators:
        raise Skip(
            "no agent of this session used the initiator, whose calls hold the run",
            code="InitiatorMissing",
            summary="CONCORD's initiator is not recorded in this session, so how the run went "
            "is unknown",
        )
    turns = list_unwrapped_turns(session)
    if run := g3.read_g3_run(None, accepted, turns) or exchange.read_exchange_run(
        None, accepted, turns, initiators
    ):
        for agent in () if run.outcome else initiators:
            _mark_hidden_if_wrapped(session, run, agent, 0.0)
        return run
    is_truncated = any(command.is_truncated for command in initiator_commands)
    if is_truncated or list_unrecorded_commands(session, initiators):
        raise Skip(
            "the initiator's calls were cut off, which hides whether a run began",
            code="NotRecorded",
            summary="CONCORD was used, but the recording is cut off and does not show whether "
            "it started",
        )
    raise Skip(
        "no `init` or `start` succeeded, and no CONCORD message was recorded",
        code="RunNotStarted",
        summary="CONCORD never started: its skill was used, but no run was opened",
    )
