"""The configs and plugins of the platform's Metrics Computation Engine (MCE).

A plugin's ``call_llm`` requests are routed to the judge.

``call_llm`` belongs to the ``mce`` package that a plugin depends on, and has its own client. It is
patched on the base class, which also covers a metric that overrides it and calls ``super()``.

Plugin packages can be slow to import, so a metric is imported when it is first computed.
"""

import inspect
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from threading import Lock
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.yaml_files import format_validation_error, read_documents
from cognition_protocols.evaluation.metrics import (
    MetricDescription,
    Skip,
    sum_judge_usage,
    to_error_outcome,
)
from cognition_protocols.evaluation.outcomes import Failed, Outcome, Scored
from cognition_protocols.evaluation.questions import Judge, TextJudge, TextQuestion, Verdict
from cognition_protocols.mce.results import read_result, to_metric_result
from cognition_protocols.session import Session, to_context

logger = logging.getLogger(__name__)


class _CacheConfig(BaseModel):
    read: bool = True
    write: bool = True
    path: str | None = None


class _EngineConfig(BaseModel):
    max_workers: int = Field(8, ge=1, le=64)
    execution_strategy: Literal["thread", "process", "hybrid", "asyncio"] = "hybrid"


class _Config(BaseModel, extra="forbid"):
    """``cache`` and ``engine`` are unused, but validated so that the platform accepts the file."""

    #: A key whose entries are all commented out has the value null.
    metrics: dict[str, list[str] | None] | None
    cache: _CacheConfig | None = None
    engine: _EngineConfig | None = None


def read_metric_names(path: Path) -> list[str]:
    """Return the deduplicated names under ``metrics: Session:`` in the file at ``path``."""
    documents = read_documents(path)
    if len(documents) != 1:
        raise InputError(
            f"{path}: must contain one YAML document, with names under metrics: Session:"
        )
    try:
        scopes = _Config.model_validate(documents[0]).metrics or {}
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}") from None
    other_scopes = [scope for scope, names in scopes.items() if names and scope != "Session"]
    if other_scopes and "Session" not in scopes:
        raise InputError(
            f"{path}: a protocol's metrics belong under Session, not {other_scopes[0]!r}"
        )
    if other_scopes:
        logger.warning("%s: only Session metrics are computed, not those of %r", path, other_scopes)
    return list(dict.fromkeys(name.strip() for name in scopes.get("Session") or []))


# Only text is returned, and repeated prompts are distinguished by a counter instead of `sample`.
_IGNORED_OPTIONS = ("logprobs", "top_logprobs", "sample")


class _JudgeRequests:
    """The ``call_llm`` requests of one metric for one session."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._prompt_counts: Counter[str] = Counter()
        self._lock = Lock()
        self.verdicts: list[Verdict] = []
        #: The last error of each prompt that has no answer yet.
        self.errors: dict[str, Exception] = {}

    def send_request(self, prompt: str, system_prompt: str | None = None, **options: Any) -> str:
        options = {k: v for k, v in options.items() if v is not None and k not in _IGNORED_OPTIONS}
        with self._lock:
            question = TextQuestion(
                system_prompt or "", prompt, options, self._prompt_counts[prompt]
            )
            self._prompt_counts[prompt] += 1
            try:
                if not isinstance(self._judge, TextJudge):
                    raise Skip("this judge does not support call_llm", code="JudgeNotConfigured")
                text, verdict = self._judge.ask_text(question)
            except Exception as error:
                self.errors[prompt] = error
                raise
            self.errors.pop(prompt, None)
            self.verdicts.append(verdict)
            return text


_current_requests: ContextVar[_JudgeRequests] = ContextVar("calls_of_the_metric")
_active_requests: list[_JudgeRequests] = []


@contextmanager
def route_llm_calls(judge: Judge | None) -> Iterator[list[Verdict]]:
    """Route one metric's ``call_llm`` to ``judge``. Yield the list that collects its verdicts.

    Plugins often catch exceptions from ``call_llm`` and return 0 or "not applicable", so the error
    of an unanswered request is raised again on exit.
    """
    base = getattr(sys.modules.get("mce.core.metric"), "Metric", None)
    if not (judge and base and hasattr(base, "call_llm")):
        yield []
        return
    if base.call_llm.__module__ != __name__:
        base.call_llm = _wrap_call_llm(base.call_llm)
    requests = _JudgeRequests(judge)
    token = _current_requests.set(requests)
    _active_requests.append(requests)
    try:
        yield requests.verdicts
    finally:
        _active_requests.remove(requests)
        _current_requests.reset(token)
        if requests.errors:
            raise requests.errors.popitem()[1]


def _wrap_call_llm(original: Callable[..., str]) -> Callable[..., str]:
    def call_llm(self: object, prompt: str, *arguments: Any, **options: Any) -> str:
        # Threads started by the metric do not inherit the context variable.
        match [_current_requests.get()] if _current_requests.get(None) else _active_requests.copy():
            case []:
                return original(self, prompt, *arguments, **options)
            case [requests]:
                return requests.send_request(prompt, *arguments, **options)
        raise RuntimeError(
            "several sessions are being evaluated, and this thread belongs to none; "
            "start it with contextvars.copy_context().run"
        )

    return call_llm


ENTRY_POINT_GROUP = "metrics_computation_engine.plugins"


def find_entry_points() -> dict[str, EntryPoint]:
    """Return the installed entry points, keyed by entry point name and by class name."""
    installed_points = entry_points(group=ENTRY_POINT_GROUP)
    by_class = {
        entry_point.value.rpartition(":")[2].strip(): entry_point
        for entry_point in installed_points
    }
    return by_class | {entry_point.name: entry_point for entry_point in installed_points}


class EngineMetric:
    def __init__(self, name: str, entry_point: EntryPoint) -> None:
        self.name = name
        self.description = MetricDescription(
            name=name, formula=f"Computed by `{entry_point.value}`."
        )
        self._entry_point = entry_point

    @cached_property
    def plugin(self) -> Any:
        plugin = self._entry_point.load()()
        if inspect.iscoroutinefunction(plugin.compute):
            raise TypeError(
                f"{self._entry_point.value} is written for another engine: "
                "compute(resource_id, context) must not be async"
            )
        return plugin


def compute_engine_metrics(
    metrics: Sequence[EngineMetric],
    session: Session,
    previous_outcomes: Sequence[Outcome],
    judge: Judge | None = None,
) -> list[Outcome]:
    """Compute ``metrics`` in dependency order. They can read ``previous_outcomes``.

    If ``judge`` is not ``None``, it handles the metrics' ``call_llm`` requests.
    """
    computed = {
        previous.name: to_metric_result(previous, session.id)
        for previous in previous_outcomes
        if not isinstance(previous, Failed)
    }
    context = to_context(session)
    context.update(
        resource_type="Session", resource_node=context["session"], computed_metrics=computed
    )
    pending = {metric.name: metric for metric in metrics}
    outcomes: list[Outcome] = []
    counted_keys: set[str] = set()

    def compute_metric(name: str) -> None:
        # Removing the metric from `pending` first also breaks dependency cycles.
        if not (metric := pending.pop(name, None)):
            return
        try:
            metadata = getattr(metric.plugin, "metadata", None)
            for dependency in getattr(metadata, "dependencies", None) or ():
                compute_metric(dependency)
            with route_llm_calls(judge) as verdicts:
                result = metric.plugin.compute(session.id, context)
            computed[name], outcome = result, read_result(result, name)
            if verdicts and isinstance(outcome, Scored):
                outcome.judge = sum_judge_usage(verdicts, counted_keys)
            outcomes.append(outcome)
        except (Exception, SystemExit) as error:
            outcomes.append(to_error_outcome(error, name))

    for metric in metrics:
        compute_metric(metric.name)
    return outcomes
