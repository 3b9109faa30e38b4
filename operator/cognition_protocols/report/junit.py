"""Writes JUnit XML: a test suite for each session, and a test case for each of its rules."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TextIO
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.evaluation.outcomes import RuleResult
from cognition_protocols.evaluation.thresholds import combine_checks
from cognition_protocols.results.gate import Gate
from cognition_protocols.results.model import SessionResult

# XML cannot represent these two, even as character references.
_NONCHARACTERS = {0xFFFE: r"\ufffe", 0xFFFF: r"\uffff"}


class _TestCase(NamedTuple):
    name: str
    #: The child element that gives the outcome. A case that passed has none.
    outcome: Literal["failure", "error", "skipped"] | None = None
    #: The first line is also the element's ``message``.
    lines: Sequence[str] = ()


def write_junit(results: Iterable[SessionResult], stream: TextIO, gate: Gate | None = None) -> None:
    """``gate`` must have received every result by the time that ``results`` is exhausted."""
    stream.write('<?xml version="1.0" encoding="UTF-8"?>\n')
    stream.write('<testsuites name="cognition-protocols">\n')
    for result in results:
        cases = list(_iter_cases(result, gate))
        unchecked = _TestCase("analysis", "skipped", ["no rule or threshold applies"])
        stream.write(_format_suite(result.session_id, cases or [unchecked]))
    # A gate can fail although no session does, as when a threshold applies to none.
    if gate and (lines := list(gate.format_lines())):
        outcome: Literal["failure"] | None = "failure" if gate.failed else None
        case = _TestCase("thresholds", outcome, [lines[-1], *lines[:-1]])
        stream.write(_format_suite("all sessions", [case]))
    stream.write("</testsuites>\n")


def _iter_cases(result: SessionResult, gate: Gate | None) -> Iterator[_TestCase]:
    for name in result.stale_protocols:
        yield _TestCase(name, "skipped", ["stale: not analysed with the current revision"])
    for run in result.current_protocols:
        for rule in run.rules:
            yield _convert_rule(f"{run.name}/{rule.name}", rule)
    if checks := gate and gate.check(result):
        passed = combine_checks(checks)
        messages = [check.message for check in checks if check.passed is passed]
        outcome: Literal["failure", "skipped"] = "skipped" if passed is None else "failure"
        yield _TestCase("thresholds", None if passed else outcome, messages)
    if problems := result.problems:
        yield _TestCase("analysis", "error", [f"{p.protocol}: {p.message}" for p in problems])


def _convert_rule(name: str, rule: RuleResult) -> _TestCase:
    match rule.status:
        case "violated":
            return _TestCase(name, "failure", [item.describe() for item in rule.violations])
        case "unknown":
            return _TestCase(name, "skipped", [f"unknown: {rule.reason}"])
        case "not-applicable":
            return _TestCase(name, "skipped", ["not applicable: no event matched `when`"])
    return _TestCase(name)


def _format_suite(name: str, cases: Sequence[_TestCase]) -> str:
    counts = Counter(case.outcome for case in cases)
    suite = Element(
        "testsuite",
        name=_escape_text(name),
        tests=str(len(cases)),
        failures=str(counts["failure"]),
        errors=str(counts["error"]),
        skipped=str(counts["skipped"]),
    )
    for case in cases:
        element = SubElement(
            suite, "testcase", classname=_escape_text(name), name=_escape_text(case.name)
        )
        if case.outcome:
            lines = list(map(_escape_text, case.lines))
            SubElement(element, case.outcome, message=lines[0]).text = "\n".join(lines)
    indent(suite)
    return f"{tostring(suite, encoding='unicode')}\n"


def _escape_text(text: str) -> str:
    return escape_unprintable(text).translate(_NONCHARACTERS)
