"""The run of a declared protocol: the attempts at its steps, and the session's progress.

A step is done once any attempt at it succeeds.
"""

import glob
import posixpath
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import attrgetter

from cognition_protocols.activity import (
    ActivityEvent,
    CallSegment,
    ScriptCall,
    SegmentBoundary,
    SkillUse,
    Turn,
    are_timestamps_comparable,
    explain_undetected_use,
    get_all_script_calls,
    get_recorded_turns,
    get_skill_script_calls,
    get_skill_uses,
    has_succeeded,
    list_events,
    segment_model_calls,
)
from cognition_protocols.activity.session_events import UNKNOWN, get_events
from cognition_protocols.base.formatting import quote_text
from cognition_protocols.evaluation.outcomes import RuleResult
from cognition_protocols.judge.redaction import take_prefix
from cognition_protocols.protocols.rules.matching import find_named_events
from cognition_protocols.session import LLMCall, Session


@dataclass(frozen=True, slots=True)
class StepAttempt:
    agent: str
    time: float
    span_id: str
    #: ``None`` if the result was not recorded.
    succeeded: bool | None
    #: Orders the commands and scripts of one command line. Empty for other attempts.
    position: tuple[int, ...] = ()

    def precedes(self, other: StepAttempt) -> bool:
        if (self.time, self.span_id) != (other.time, other.span_id):
            return self.time < other.time
        return bool(self.position) and self.position < other.position


def get_step_basename(step: str) -> str:
    """Return ``step`` without a script's directory and arguments."""
    return posixpath.basename(step.split()[0]) or step


def find_step_attempts(
    step: str, session: Session, owns_skill: Callable[[str], bool]
) -> list[StepAttempt]:
    """Return the attempts at ``step`` in time order. ``owns_skill`` matches protocol skills."""
    attempts = [
        *_iter_skill_attempts(step, session),
        *_iter_script_attempts(step, session, owns_skill),
        *_iter_command_attempts(step, session),
        *_iter_tool_attempts(step, session),
    ]
    return sorted(attempts, key=attrgetter("time"))


def _iter_skill_attempts(step: str, session: Session) -> Iterator[StepAttempt]:
    # Running a skill's script counts as using the skill, but not as another attempt to load it.
    script_runs: dict[tuple[str, float], bool] = {}
    for call in get_all_script_calls(session):
        if call.skill == step and call.conditional:
            yield StepAttempt(call.agent, call.start, call.span_id, None)
        elif call.skill == step:
            key = call.span_id, call.start
            script_runs[key] = script_runs.get(key, False) or not _is_help_request(call.args)
    is_activated = False
    for use in get_skill_uses(session):
        if use.skill == step and use.kind != "enabled":
            ran_script = script_runs.get((use.span_id, use.time))
            if ran_script is None or (ran_script and not is_activated):
                is_activated |= use.kind == "activated"
                yield StepAttempt(use.agent, use.time, use.span_id, use.kind == "activated")


def _iter_script_attempts(
    step: str, session: Session, owns_skill: Callable[[str], bool]
) -> Iterator[StepAttempt]:
    name, required_args = get_step_basename(step), set(step.split()[1:])
    for index, call in enumerate(get_all_script_calls(session)):
        matches_step = call.script == step or (
            call.script == name and required_args.issubset(call.args)
        )
        # Check the skill too, because script names such as `run.py` are not unique.
        if (
            matches_step
            and (not call.skill or owns_skill(call.skill))
            and not _is_help_request(call.args)
        ):
            outcome = None if call.exit_code is None else call.exit_code == 0
            position = session.derive(_find_script_sequences)[index], index
            yield StepAttempt(call.agent, call.start, call.span_id, outcome, position)


def _find_script_sequences(session: Session) -> list[int]:
    """Return the ``sequence`` of each script call's command event, or 0 if it has none."""
    sequences: dict[tuple[str, float, str], deque[int]] = defaultdict(deque)
    for event in get_events(session, "commands"):
        for name in event.names:
            sequences[event.span_id, event.start, name].append(event.sequence)
    return [
        (sequences[call.span_id, call.start, call.script] or deque([0])).popleft()
        for call in get_all_script_calls(session)
    ]


def _iter_command_attempts(step: str, session: Session) -> Iterator[StepAttempt]:
    """Yield the runs of a program that is not a script, such as ``git push``."""
    name = get_step_basename(step)
    # The name of a skill or a tool takes precedence, and `test` is also a shell builtin.
    skills = {use.skill for use in get_skill_uses(session)}
    if step == "test" or step in skills or any(_iter_tool_attempts(step, session)):
        return
    scripts = {(call.span_id, call.start, call.script) for call in get_all_script_calls(session)}
    pattern = " ".join([glob.escape(name), *step.split()[1:]])
    for match in find_named_events(session, "commands", (pattern,)):
        event = match.event
        # `explain_undetected_use` covers the commands that cannot be followed.
        if (
            event.call
            and name in (argv[0] for argv in event.argvs)
            and (event.span_id, event.call.start, name) not in scripts
            and not _is_help_request(event.argvs[-1][1:])
        ):
            succeeded = event.fields["succeeded"]
            outcome = None if match.uncertainty or succeeded is UNKNOWN else succeeded
            position = (event.sequence,)
            yield StepAttempt(event.agent, event.call.start, event.span_id, outcome, position)


def _iter_tool_attempts(step: str, session: Session) -> Iterator[StepAttempt]:
    for call in session.tool_calls:
        if call.name == step or call.name.endswith(f"__{step}"):
            yield StepAttempt(call.agent, call.start, call.span_id, has_succeeded(call))


def _is_help_request(arguments: Sequence[str]) -> bool:
    """Whether ``arguments`` only ask for help or a version. ``-h VALUE`` may specify a host."""
    args = tuple(arguments)
    return "--help" in args or args[-1:] == ("-h",) or args[:1] in (("help",), ("--version",))


@dataclass(frozen=True)
class DeclaredStep:
    #: 1-based.
    number: int
    name: str
    attempts: Sequence[StepAttempt]
    #: Why an attempt may be missing from the recording. Empty if the step succeeded.
    unobserved_reason: str = ""

    def __str__(self) -> str:
        return f"step {self.number} ({quote_text(self.name)})"

    @cached_property
    def first_success(self) -> StepAttempt | None:
        return next((attempt for attempt in self.attempts if attempt.succeeded), None)

    @cached_property
    def first_possible_success(self) -> StepAttempt | None:
        """The first attempt that is not known to have failed."""
        return next((attempt for attempt in self.attempts if attempt.succeeded is not False), None)

    @property
    def done(self) -> bool | None:
        if self.first_success:
            return True
        return None if self.first_possible_success or self.unobserved_reason else False

    @property
    def state(self) -> str:
        if self.done is None:
            return "unknown"
        return "done" if self.done else "failed" if self.attempts else "not tried"

    @property
    def unknown_reason(self) -> str:
        if self.first_possible_success:
            return f"the result of {self} is not recorded, or is hidden as by `| tail` or `|| true`"
        return f"{self} was not seen to be done, but {self.unobserved_reason}"


def read_steps(
    session: Session, names: Sequence[str], owns_skill: Callable[[str], bool]
) -> list[DeclaredStep]:
    steps = []
    for number, name in enumerate(names, 1):
        attempts = find_step_attempts(name, session, owns_skill)
        done = any(attempt.succeeded for attempt in attempts)
        unobserved_reason = (
            ""
            if done
            else explain_undetected_use(session, get_step_basename(name), name.split()[1:])
        )
        steps.append(DeclaredStep(number, name, attempts, unobserved_reason))
    return steps


@dataclass(frozen=True)
class StepProgress:
    session: Session
    steps: Sequence[DeclaredStep]

    def filter_steps(self, done: bool | None) -> list[DeclaredStep]:
        return [step for step in self.steps if step.done is done]

    @property
    def completed(self) -> bool | None:
        return False if self.filter_steps(False) else None if self.filter_steps(None) else True

    @property
    def has_times(self) -> bool:
        attempts = [
            step.first_possible_success for step in self.steps if step.first_possible_success
        ]
        spans = {attempt.span_id for attempt in attempts}
        is_single_call = len(attempts) < 2 or (len(spans) == 1 and "" not in spans)
        return is_single_call or are_timestamps_comparable([attempt.time for attempt in attempts])

    def is_out_of_order(self, step: DeclaredStep) -> bool | None:
        """Whether ``step`` first succeeded before an earlier step did; ``None`` if unknown."""
        if step.done is False:
            return False
        earlier_steps = self.steps[: step.number - 1]
        if (latest := step.first_success) and any(
            other.done is False
            or (other.first_possible_success and latest.precedes(other.first_possible_success))
            for other in earlier_steps
            if not other.unobserved_reason
        ):
            return True
        earliest = None if step.unobserved_reason else step.first_possible_success
        in_order = all(
            earliest and other.first_success and not earliest.precedes(other.first_success)
            for other in earlier_steps
        )
        return False if in_order else None

    @cached_property
    def segments(self) -> dict[str, CallSegment] | None:
        """Model calls keyed by the most recently attempted step; ``None`` without timestamps."""
        return segment_model_calls(self.session.llm_calls, self.build_boundaries())

    def build_boundaries(self) -> list[SegmentBoundary]:
        attempts = sorted(
            ((attempt, step.name) for step in self.steps for attempt in step.attempts),
            key=lambda pair: (pair[0].time, pair[0].position),
        )
        boundaries = [SegmentBoundary(attempt.time, name) for attempt, name in attempts]
        if attempts:
            last = attempts[-1][0]
            ends = [
                turn.end
                for turn in get_recorded_turns(self.session)
                if not turn.delegated
                and turn.agent == last.agent
                and turn.start <= last.time < turn.end
            ]
            boundaries += [SegmentBoundary(end, None, exclusive=True) for end in ends[-1:]]
        return boundaries


_MAX_ENTRY_LENGTH = 2_000
_MAX_TRANSCRIPT_LENGTH = 60_000


@dataclass
class DeclaredRun:
    session: Session
    activations: list[SkillUse]
    scripts: list[ScriptCall]
    steps: Sequence[DeclaredStep] = ()
    rules: Sequence[RuleResult] = ()
    #: False for a protocol without skills, which is active for the whole session.
    has_skills: bool = True

    @classmethod
    def from_session(
        cls, owns_skill: Callable[[str], bool], session: Session, steps: Sequence[str] = ()
    ) -> DeclaredRun:
        return cls(
            session,
            [u for u in get_skill_uses(session) if u.kind == "activated" and owns_skill(u.skill)],
            [call for call in get_skill_script_calls(session) if owns_skill(call.skill)],
            read_steps(session, steps, owns_skill),
        )

    @cached_property
    def progress(self) -> StepProgress:
        return StepProgress(self.session, self.steps)

    @property
    def agents(self) -> list[str]:
        return sorted({use.agent for use in self.activations})

    @cached_property
    def active_segment(self) -> CallSegment | None:
        """Each agent's model calls, from its first activation to the end of its last one's turn.

        ``None`` if calls have no timestamps.
        """
        segments = segment_model_calls(self.session.llm_calls, self._build_boundaries())
        return None if segments is None else segments.get("active", CallSegment())

    @cached_property
    def active_calls(self) -> list[LLMCall]:
        """The calls shown to the judge. Without timestamps, all possibly active calls."""
        if not self.has_skills:
            return self.session.llm_calls
        segments = (
            segment_model_calls(
                self.session.llm_calls, self._build_boundaries(), require_times=False
            )
            or {}
        )
        return list(segments.get("active", CallSegment()).model_calls)

    def list_protocol_events(self) -> list[ActivityEvent]:
        """Return the turns of all agents, and the events of the protocol's calls."""
        protocol_calls = {*self.active_calls, *self.activations, *self.scripts}
        return [
            event
            for event in list_events(self.session)
            if isinstance(event.source, Turn | None) or event.source in protocol_calls
        ]

    @cached_property
    def transcript(self) -> list[str]:
        """The messages and commands in time order. The middle of a long session is omitted."""
        entries: list[str] = []
        previous = ""
        for event in self.list_protocol_events():
            text = event.text or ("(no output)" if event.kind == "output" else "")
            # One message is recorded as a completion, a turn's output and a tool's result.
            if text and text != previous:
                entries.append(f"[{_format_event_label(event)}] {_truncate_entry(text.strip())}")
                previous = text
        return _truncate_middle(entries)

    def _build_boundaries(self) -> list[SegmentBoundary]:
        first_activations = {use.agent: use.time for use in reversed(self.activations)}
        last_activations = {use.agent: use.time for use in self.activations}
        turn_ends = {
            turn.agent: turn.end
            for turn in get_recorded_turns(self.session)
            if not turn.delegated
            and turn.agent in last_activations
            and turn.start <= last_activations[turn.agent] < turn.end
        }
        return [
            *(SegmentBoundary(time, "active", agent) for agent, time in first_activations.items()),
            *(
                SegmentBoundary(time, None, agent, exclusive=True)
                for agent, time in turn_ends.items()
            ),
        ]


def _format_event_label(event: ActivityEvent) -> str:
    match event.kind, event.source:
        case "task", _:
            return "user"
        case "answer", _:
            return "final answer"
        case _, Turn(delegated=True):
            return f"{event.speaker} to {event.recipient}"
        case "request", _:
            return f"to {event.recipient}"
        case "activation", _:
            return f"{event.speaker} uses the skill"
        case "command", _:
            return f"{event.speaker} runs"
        case "output", ScriptCall(guessed_exit_code=code):
            return f"{event.speaker} {'prints' if code is None else f'exits with {code}'}"
    return event.speaker


def _truncate_entry(text: str) -> str:
    return (
        text if len(text) <= _MAX_ENTRY_LENGTH else f"{take_prefix(text, _MAX_ENTRY_LENGTH)} [cut]"
    )


def _truncate_middle(entries: list[str]) -> list[str]:
    if sum(map(len, entries)) <= _MAX_TRANSCRIPT_LENGTH:
        return entries
    start, end = _take_within_limit(entries), _take_within_limit(entries[::-1])[::-1]
    return [*start, f"[{len(entries) - len(start) - len(end)} entries left out]", *end]


def _take_within_limit(entries: list[str]) -> list[str]:
    sizes = accumulate(map(len, entries))
    return [
        e for e, size in zip(entries, sizes, strict=True) if size <= _MAX_TRANSCRIPT_LENGTH // 2
    ]
