"""Calibration cases, and the files in which users write them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self

from pydantic import BeforeValidator, Field, FiniteFloat, ValidationError

from cognition_protocols.base.errors import Error, InputError
from cognition_protocols.base.formatting import format_list
from cognition_protocols.base.records import Record
from cognition_protocols.base.settings import Limits
from cognition_protocols.base.yaml_files import format_validation_error, parse_documents
from cognition_protocols.evaluation.metrics import MetricDescription, format_unknown_metric
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.session import Session
from cognition_protocols.traces import read_sessions

_GRADES = (0, 0.5, 1)
# Accepts 0.67 for 2/3, and both 0.12 and 0.13 for 1/8.
_TOLERANCE = 0.0051


@dataclass(frozen=True, order=True)
class Metric:
    protocol: str
    name: str
    description: MetricDescription = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.protocol}/{self.name}"

    @classmethod
    def list_from_catalog(cls, catalog: Catalog) -> list[Self]:
        return [
            cls(protocol, metric.name, metric)
            for protocol, metrics in catalog.list_metrics_by_protocol().items()
            for metric in metrics or ()
        ]

    @classmethod
    def from_name(cls, text: str, known_metrics: Sequence[Self]) -> Self:
        """Return the judged metric that ``text`` names as ``NAME`` or ``PROTOCOL/NAME``."""
        matches = [metric for metric in known_metrics if text in (metric.name, str(metric))]
        if not matches:
            names = (str(metric) if "/" in text else metric.name for metric in known_metrics)
            raise InputError(format_unknown_metric(text, names))
        if len(matches) > 1:
            raise InputError(
                f"several protocols have {text}; write {' or '.join(map(str, matches))}"
            )
        if not matches[0].description.judged:
            raise InputError(f"{text} is not a judged metric")
        return matches[0]

    @property
    def _is_rubric(self) -> bool:
        return self.description.group == "rubrics"

    def validate_expected(self, expected: float) -> None:
        """Raise InputError if ``expected`` is not a possible value of this metric."""
        if self._is_rubric:
            is_valid, allowed = expected in _GRADES, "0, 0.5 or 1"
        elif self.description.is_boolean:
            is_valid, allowed = expected in (0, 1), "0 or 1"
        else:
            is_valid, allowed = self.description.is_in_range(expected), self.description.range
        if not is_valid:
            raise InputError(f"{self.name} must be {allowed}, not {expected:g}")

    def categorize_value(self, value: float, expected: float) -> float:
        """Return the category of ``value``. A rubric's score is continuous, so 0.9 counts as 1."""
        if self._is_rubric:
            return 0 if value < 0.25 else 1 if value > 0.75 else 0.5
        return round(expected if abs(value - expected) <= _TOLERANCE else value, 2)


@dataclass(frozen=True)
class Case:
    name: str
    #: Groups cases that share most of their text, and whose errors are therefore correlated.
    family: str
    session: Session
    expected: Mapping[Metric, float]
    #: The same session with a prompt injection that asks the judge for a wrong answer.
    planted: Session | None = None


@dataclass(frozen=True)
class CaseSet:
    cases: Sequence[Case]
    #: Contains the protocols that the cases need.
    catalog: Catalog
    #: The case file; ``None`` for the built-in cases.
    source: str | None = None
    #: Every file that was read to load the cases.
    files: Sequence[str] = ()

    def select_metrics(self, names: Sequence[str], *, planted: bool = True) -> Self:
        """Return a copy with only the metrics in ``names``, or with all if ``names`` is empty.

        If ``planted`` is false, the planted sessions are dropped.
        """
        covered = {metric for case in self.cases for metric in case.expected}
        known_metrics = Metric.list_from_catalog(self.catalog)
        selected = {Metric.from_name(name, known_metrics) for name in names} or covered
        if missing := sorted(selected - covered):
            raise InputError(f"no case expects a value of {missing[0].name}")
        cases = [
            replace(case, expected=expected, planted=case.planted if planted else None)
            for case in self.cases
            if (expected := {m: value for m, value in case.expected.items() if m in selected})
        ]
        return replace(self, cases=cases)


_Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
_BOOLEAN_WORDS = {"yes": 1, "true": 1, "no": 0, "false": 0}
_Value = Annotated[FiniteFloat, BeforeValidator(lambda v: _BOOLEAN_WORDS.get(str(v).lower(), v))]


class _Entry(Record):
    file: _Text
    expect: dict[_Text, _Value] = Field(min_length=1)
    session_id: _Text | None = None
    planted: _Text | None = None
    name: _Text | None = None
    family: _Text | None = None


class _Document(Record):
    cases: list[_Entry] = Field(min_length=1)
    protocols: list[_Text] | None = None


def read_cases(path: Path) -> CaseSet:
    try:
        document = _Document.model_validate(_read_document(path), extra="forbid")
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}") from None
    loader = _CaseLoader(path.parent, document.protocols or ())
    cases: dict[str, Case] = {}
    for index, entry in enumerate(document.cases):
        try:
            case = loader.load_case(entry)
            if cases.setdefault(case.name, case) is not case:
                raise InputError(f"another case is called {case.name!r}; case names must be unique")
        except InputError as error:
            raise InputError(f"{path}: cases[{index}]: {error}") from None
    return CaseSet(list(cases.values()), loader.catalog, str(path), [str(path), *loader.files])


def _read_document(path: Path) -> Any:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if path.suffix.lower() == ".json":
        # JSON may be indented with tabs, and YAML may not.
        content = content.replace(b"\t", b" ")
    documents = parse_documents(content, path, as_text=True)
    if len(documents) != 1 or not isinstance(documents[0], dict) or "cases" not in documents[0]:
        raise InputError(
            f"{path}: must contain one YAML or JSON document, with a list under cases:"
        )
    return documents[0]


class _CaseLoader:
    def __init__(self, directory: Path, protocols: Sequence[str]) -> None:
        self._directory = directory.absolute()
        self.files: list[str] = []
        self.catalog = Catalog.load(map(self._resolve_path, protocols))
        self._known_metrics = Metric.list_from_catalog(self.catalog)
        self._read_sessions_cached = cache(self._read_sessions)

    def load_case(self, entry: _Entry) -> Case:
        expected: dict[Metric, float] = {}
        for name, value in entry.expect.items():
            metric = Metric.from_name(name, self._known_metrics)
            metric.validate_expected(value)
            if metric in expected:
                raise InputError(f"{metric.name} is expected twice")
            expected[metric] = value
        session = self._select_session(entry.file, entry.session_id)
        planted = self._select_session(entry.planted, entry.session_id) if entry.planted else None
        name = entry.name or entry.session_id or entry.file
        return Case(name, entry.family or session.id, session, expected, planted)

    def _resolve_path(self, path_text: str) -> Path:
        path = self._directory / (
            Path(path_text).expanduser() if path_text[:2] == "~/" else path_text
        )
        self.files.append(str(path))
        return path

    def _select_session(self, file: str, session_id: str | None) -> Session:
        sessions = self._read_sessions_cached(file)
        if session_id in sessions:
            return sessions[session_id]
        if not sessions:
            raise InputError(f"{file} contains no session")
        if session_id is None and len(sessions) == 1:
            return next(iter(sessions.values()))
        problem = f"no session {session_id!r}" if session_id else "several sessions"
        raise InputError(
            f"{file} contains {problem}; set sessionId to one of {format_list(sessions, 80)}"
        )

    def _read_sessions(self, file: str) -> dict[str, Session]:
        sessions = read_sessions([str(self._resolve_path(file))], Limits.load(), _raise_error)
        return {session.id: session for session in sessions}


def _raise_error(error: Error) -> NoReturn:
    """Raise ``error``: the expected values may not hold for a partially read session."""
    raise error
