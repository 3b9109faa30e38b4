"""The calls of a session behind a protocol's phases and findings.

Provenance is computed when a timeline is requested, and is never stored.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct, field

PhaseStatus = Literal["done", "failed", "unfinished", "unknown", "not_run"]


class HasSpanId(Protocol):
    @property
    def span_id(self) -> str: ...


class SpanReference(NamedTuple):
    span_id: str
    #: The text of that call on which the finding is based.
    quote: str = ""


class PhaseSpans(Struct, frozen=True):
    key: str
    title: str
    status: PhaseStatus
    calls: Sequence[SpanReference]
    round: int | None = None


class EvidenceLink(Struct, frozen=True):
    """The calls behind one finding, the most relevant first."""

    #: Describes the calls, such as "ana's score of seed-bo".
    title: str
    calls: Sequence[SpanReference]


class Provenance(Struct):
    phases: list[PhaseSpans] = field(default_factory=list)
    #: Keyed by ``verdict``, ``metric/NAME``, or a key that the protocol defines.
    links: dict[str, EvidenceLink] = field(default_factory=dict)

    def link_metrics(self, link: EvidenceLink, *metrics: str) -> None:
        self.links |= {f"metric/{name}": link for name in metrics}


def to_references(calls: Iterable[HasSpanId]) -> list[SpanReference]:
    return [SpanReference(call.span_id) for call in calls]
