"""What reports need to know about a protocol, beyond the values of its metrics."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from cognition_protocols.evaluation.outcomes import Outcome, Scored, Skipped
from cognition_protocols.session import Session
from cognition_protocols.session.payloads import decode_payload
lazy from cognition_protocols.activity.provenance import Provenance

#: Replaces text that may quote a conversation.
REDACTED = "(withheld)"

Tone = Literal["", "good", "bad", "warn", "muted"]


class EvaluatedRun(Protocol):
    """The fields of a ``ProtocolResult`` that a profile reads."""

    name: str
    skills_enabled: list[str]
    skills_activated: list[str]
    summary: str
    finished: bool | None
    metrics: list[Outcome]
    details: dict[str, Any]


class Ending(NamedTuple):
    """One way in which a run can end: a line of the funnel, and a filter of the page."""

    key: str
    title: str
    tone: Tone = ""
    #: Follows the protocol's name in the verdict of a run that has no summary.
    phrase: str = "was used"
    #: More specific endings, which also count as this one.
    subtypes: Sequence[Ending] = ()


STOPPED = Ending("stopped", "Stopped part-way", "bad", "was used and not finished")
NOT_STARTED = Ending("not-started", "Never started", "bad", "was used and not finished")


class ProtocolProfile:
    """Subclass it, and pass an instance to ``MetricSet`` or set it as an evaluator's ``profile``.

    The methods are called when results are read. A stored run may come from an older release.
    """

    #: Readable titles by metric name. Any other name is split into words.
    metric_titles: ClassVar[Mapping[str, str]] = {}
    #: The metrics that totals show by default. If empty, the protocol's first three.
    headline_metrics: ClassVar[Sequence[str]] = ()
    endings: ClassVar[Sequence[Ending]] = (
        Ending("finished", "Finished", "good", "was used to its end"),
        Ending(
            "unfinished",
            "Not finished",
            "bad",
            subtypes=(STOPPED, NOT_STARTED._replace(title="No step done")),
        ),
    )
    #: The metrics that ``infer_finished`` reads. ``None`` means that it may read any.
    finished_metrics: ClassVar[Sequence[str] | None] = None
    #: JavaScript that defines ``renderDetails(details, finished)`` for the page's session view.
    view_script: ClassVar[Path | None] = None

    def classify_run(self, run: EvaluatedRun) -> str:
        """Return the key of one of ``endings``, or ``unknown`` if the recording does not show it.

        ``activated`` means that the protocol has no notion of an ending.
        """
        if run.finished is None:
            return "activated"
        return "finished" if run.finished else "stopped"

    def find_provenance(self, session: Session, run: EvaluatedRun) -> Provenance:
        """Return the calls behind the run's phases and metrics, for the timeline."""
        return Provenance()

    def redact_summary(self, run: EvaluatedRun) -> str:
        """Return the summary without any text of the conversation."""
        return ""

    def redact_details(self, run: EvaluatedRun) -> dict[str, Any]:
        """Return the details without any text of the conversation."""
        return {}

    def is_skip_reason_safe(self, run: EvaluatedRun, metric: str) -> bool:
        """Whether the reason for skipping ``metric`` is free of the conversation's text."""
        return False

    def infer_finished(self, values: Mapping[str, object]) -> bool | None:
        """Derive ``finished`` from metric values, which are all that the queue worker stored."""
        return None


def get_scored_values(run: EvaluatedRun) -> dict[str, float]:
    return {metric.name: metric.value for metric in run.metrics if isinstance(metric, Scored)}


def list_not_applicable(run: EvaluatedRun) -> list[str]:
    """Return the names of the metrics that were skipped because they do not apply to ``run``."""
    return [
        metric.name
        for metric in run.metrics
        if isinstance(metric, Skipped) and metric.code == "NotApplicable"
    ]


def get_metric_details(run: EvaluatedRun) -> dict[str, Any]:
    """Return the structured details of each scored metric that has any."""
    details: dict[str, Any] = {}
    for metric in run.metrics:
        if isinstance(metric, Scored):
            # Reasoning is text, JSON, or text followed by "; " and JSON.
            for value in map(
                decode_payload, (metric.reasoning, metric.reasoning.partition("; ")[2])
            ):
                if value and isinstance(value, dict | list):
                    details.setdefault(metric.name, value)
    return details


def redact_strings(
    details: dict[str, Any], safe_keys: Collection[str], pseudonyms: Mapping[str, str]
) -> dict[str, Any]:
    """Return ``details`` with every string value redacted, except those under ``safe_keys``.

    A string under a key of ``pseudonyms`` becomes that key's noun and a number, such as "term 2".
    Equal strings get equal numbers, so that charts can still join on them.
    """
    numbers: dict[str, dict[str, int]] = {}

    def redact(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: redact(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [redact(item, key) for item in value]
        if not isinstance(value, str) or key in safe_keys:
            return value
        if noun := pseudonyms.get(key):
            assigned = numbers.setdefault(noun, {})
            return f"{noun} {assigned.setdefault(value, len(assigned) + 1)}"
        return REDACTED

    return {key: redact(value, key) for key, value in details.items()}
