"""Finds the events that a matcher matches, or may match."""

import posixpath
import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from fnmatch import fnmatchcase, translate
from functools import lru_cache
from itertools import islice

from msgspec import Struct

from cognition_protocols.activity.session_events import (
    UNKNOWN,
    EventKind,
    SessionEvent,
    get_events,
)
from cognition_protocols.detection.shell.programs import list_unwrapped_argvs
from cognition_protocols.evaluation.outcomes import NearestEvent
from cognition_protocols.protocols.rules.expressions import Evaluator, Expression
from cognition_protocols.session import Session
from cognition_protocols.session.model import UNKNOWN_AGENT

_WORD_SEPARATOR = re.compile(r"""[\s'"`,;&|()\[\]]+""")
_SUBCOMMAND = re.compile(r"[a-z][a-z_-]{0,23}")
#: The kinds of events whose names are identifiers, as opposed to paths or roles.
NAMED_KINDS: tuple[EventKind, ...] = ("tools", "commands", "skills", "delegations")
_MAX_COMPARED_NAMES = 200
_MAX_NAME_LENGTH = 128
_UNFOLLOWED = "a command cannot be followed"

type _PatternsByKind = tuple[tuple[EventKind, tuple[str, ...]], ...]


class Match(Struct):
    event: SessionEvent
    #: Why the event may not match, or may not have happened. Empty for a certain match.
    uncertainty: str = ""


def find_named_events(
    session: Session, kind: EventKind, patterns: tuple[str, ...], agents: tuple[str, ...] = ()
) -> list[Match]:
    """Return the events of ``kind`` that may match one of ``patterns`` and one of ``agents``."""
    agent_pattern = _compile_globs(agents, is_path=False) if agents else None
    events, matches = get_events(session, kind), []
    if kind != "commands":
        may_match = _compile_name_test(patterns, kind)
        events = [event for event in events if may_match(event.names)]
    for event in events:
        uncertainty = event.uncertainty
        if not event.names:
            if "*" not in patterns:
                uncertainty = uncertainty or "a name or path is not recorded, or is a variable"
        elif kind == "commands":
            results = {_match_command(pattern, event) for pattern in patterns}
            if results == {False}:
                continue
            uncertainty = uncertainty or ("" if True in results else _UNFOLLOWED)
        if agents and event.agent == UNKNOWN_AGENT and "*" not in agents:
            uncertainty = uncertainty or "the agent of a call is not recorded"
        elif agent_pattern and not agent_pattern.match(event.agent):
            continue
        matches.append(Match(event, uncertainty))
    return matches


@lru_cache(maxsize=1024)
def _compile_name_test(
    globs: tuple[str, ...], kind: EventKind
) -> Callable[[tuple[str, ...]], bool]:
    """Return whether an event's names may match. Sessions repeat few names, so it is cached."""
    pattern = _compile_globs(globs, is_path=kind in ("reads", "writes"))
    return lru_cache(maxsize=128)(lambda names: not names or any(map(pattern.match, names)))


def get_subcommand(event: SessionEvent) -> str:
    """Return the first argument of a command if it is a plain word, as in ``git push``."""
    return next((arg for arg in event.argvs[-1][1:2] if _SUBCOMMAND.fullmatch(arg)), "")


def find_nearest_event(session: Session, patterns: _PatternsByKind) -> NearestEvent | None:
    """Return the name in ``session`` that is most similar to one of ``patterns``."""
    return _find_most_similar(patterns, session.derive(_list_names))


@lru_cache(maxsize=256)
def _find_most_similar(
    patterns: _PatternsByKind, names: frozenset[tuple[EventKind, str]]
) -> NearestEvent | None:
    best = max(
        (
            (_compute_similarity(own_patterns, name, kind == other_kind), name, other_kind)
            for kind, own_patterns in patterns
            if kind in NAMED_KINDS
            for other_kind, name in names
        ),
        default=None,
    )
    return best and NearestEvent(kind=best[2], name=best[1], similarity=best[0])


def _list_names(session: Session) -> frozenset[tuple[EventKind, str]]:
    names: dict[tuple[EventKind, str], None] = {}
    for kind in NAMED_KINDS:
        for event in get_events(session, kind):
            if event.names and len(name := event.names[0]) <= _MAX_NAME_LENGTH:
                names[kind, name] = None
                if event.argvs and (subcommand := get_subcommand(event)):
                    names[kind, f"{name} {subcommand}"] = None
    return frozenset(islice(names, _MAX_COMPARED_NAMES))


@lru_cache(maxsize=16384)
def _compute_similarity(patterns: tuple[str, ...], name: str, is_same_kind: bool) -> float:
    short_name = name.rpartition("__")[2]
    if any(map(_compile_globs(patterns, is_path=False).match, (name, short_name))):
        return 1 if is_same_kind else 0.99
    ratios = (SequenceMatcher(None, text.lower(), short_name.lower()).ratio() for text in patterns)
    return min(round(max(ratios), 2), 0.98)


def apply_conditions(
    match: Match,
    conditions: Sequence[Expression],
    evaluator: Evaluator,
    trigger: SessionEvent | None = None,
) -> Match | None:
    """Return ``match`` with the uncertainty of ``conditions``, or None if one is false."""
    evaluator.charge()
    for condition in conditions:
        result = evaluator.test(condition, match.event, trigger)
        if result is False:
            return None
        if result is None and not match.uncertainty:
            match = Match(match.event, describe_unknown_fields(condition, match.event, trigger))
    return match


def describe_unknown_fields(
    expression: Expression, event: SessionEvent, trigger: SessionEvent | None = None
) -> str:
    names = [
        f"{variable}.{name}"
        for variable, used in expression.fields.items()
        for name, value in (trigger if trigger and variable == "trigger" else event).fields.items()
        if value is UNKNOWN and (name in used or "" in used)
    ]
    if names == ["event.succeeded"] and event.kind == "commands":
        return "an exit code is not recorded, or is hidden as by `| tail` or `|| true`"
    return f"{' or '.join(names)} is truncated or not recorded"


@lru_cache(maxsize=4096)
def _compile_globs(globs: tuple[str, ...], *, is_path: bool) -> re.Pattern[str]:
    """Compile ``globs`` to one pattern. A glob on a path may omit leading directories."""
    if is_path:
        globs = tuple(glob.removeprefix("./").removeprefix("**/") for glob in globs)
        globs += tuple(f"*/{glob}" for glob in globs if not glob.startswith(("/", "*")))
        globs += tuple(glob.replace("/**/", "/") for glob in globs if "/**/" in glob)
    return re.compile("|".join(map(translate, globs)))


@lru_cache(maxsize=4096)
def _parse_command_pattern(pattern: str) -> list[str]:
    return list_unwrapped_argvs(pattern.split())[-1]


def _match_command(pattern: str, event: SessionEvent) -> bool | None:
    program, *words = _parse_command_pattern(pattern)
    result: bool | None = False
    for name, *args in event.argvs:
        if fnmatchcase(name, program):
            if _contains_in_order(args, words):
                return True
            # A variable may expand to `words`, unless the subcommand is another one.
            if any("$" in arg for arg in args):
                subcommand = next((arg for arg in args if not arg.startswith("-")), "$")
                if "$" in subcommand or subcommand in words or words[0].startswith("-"):
                    result = None
    if program in event.nested_text:
        # As in `docker exec app pytest` or `ssh host 'git push'`.
        _, *nested = _WORD_SEPARATOR.split(event.nested_text)
        for index, word in enumerate(nested):
            if posixpath.basename(word) == program:
                return None if _contains_in_order(nested[index + 1 :], words) else result
    return result


def _contains_in_order(args: Sequence[str], words: Sequence[str]) -> bool:
    remaining = iter(args)
    return all(word in remaining for word in words)
