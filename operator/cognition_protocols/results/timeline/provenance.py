"""Indexes a session's calls by the phases and findings of its protocols."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from cognition_protocols.activity import get_skill_uses
from cognition_protocols.activity.provenance import (
    EvidenceLink,
    PhaseSpans,
    Provenance,
    SpanReference,
    to_references,
)
from cognition_protocols.base.formatting import truncate_line
from cognition_protocols.evaluation import ProtocolProfile, Scored, Skip
from cognition_protocols.results.model import ProtocolResult
from cognition_protocols.results.timeline.model import Link, Phase
from cognition_protocols.session import Session

logger = logging.getLogger(__name__)

_MAX_PHASES = 100
_MAX_QUOTES, _MAX_QUOTE_LENGTH = 5, 600
_EVIDENCE_TITLES = {
    "activated": "Where its skills were used",
    "attempted": "Where the harness refused its skills",
    "enabled": "Where its skills were listed",
}


class ProvenanceIndex:
    def __init__(self, positions: Mapping[str, int], has_session_changed: bool = False) -> None:
        """``positions`` maps each call's id to its position in the timeline."""
        self._positions, self._has_session_changed = positions, has_session_changed
        self.phases: list[Phase] = []
        self.links: list[Link] = []
        self.notes: list[str] = []
        #: By phase or link key: the positions of its calls in order, each with its quotes.
        self.quotes: dict[str, dict[int, list[str]]] = {}
        self.phases_by_position: dict[int, list[str]] = defaultdict(list)

    def add_run(self, session: Session, run: ProtocolResult, profile: ProtocolProfile) -> None:
        try:
            provenance = _find_provenance(session, run, profile)
        except Exception:
            # The calls are still needed, especially to debug a session that broke an evaluator.
            logger.exception("cannot trace %r in session %r", run.name, session.id)
            self.notes.append(f"The findings of {run.name} could not be traced; see the log.")
            return
        if len(provenance.phases) > _MAX_PHASES:
            self.notes.append(f"Only the first {_MAX_PHASES} phases of {run.name} are marked.")
        for phase in provenance.phases[:_MAX_PHASES]:
            self._add_phase(run.name, phase)
        links = provenance.links | dict(_iter_rule_links(run, self._has_session_changed))
        for suffix, link in links.items():
            if calls := [call for call in link.calls if call.span_id in self._positions]:
                key = f"{run.name}/{suffix}"
                count = len(self._add_calls(key, calls))
                self.links.append(
                    Link(key=key, title=link.title, count=count, call=calls[0].span_id)
                )

    def _add_phase(self, protocol: str, phase: PhaseSpans) -> None:
        key = f"{protocol}/phase/{phase.key}"
        positions = self._add_calls(key, phase.calls)
        for position in positions:
            self.phases_by_position[position].append(key)
        self.phases.append(
            Phase(
                key=key,
                protocol=protocol,
                title=phase.title,
                status=phase.status,
                round=phase.round,
                count=len(positions),
                first=min(positions, default=None),
                last=max(positions, default=None),
            )
        )

    def _add_calls(self, key: str, calls: Iterable[SpanReference]) -> dict[int, list[str]]:
        quotes_by_position: dict[int, list[str]] = {}
        for span_id, text in calls:
            if span_id in self._positions:
                quotes = quotes_by_position.setdefault(self._positions[span_id], [])
                if (
                    text
                    and len(quotes) < _MAX_QUOTES
                    and (quote := truncate_line(text, _MAX_QUOTE_LENGTH)) not in quotes
                ):
                    quotes.append(quote)
        self.quotes[key] = dict(sorted(quotes_by_position.items()))
        return self.quotes[key]


def _iter_rule_links(
    run: ProtocolResult, has_session_changed: bool
) -> Iterator[tuple[str, EvidenceLink]]:
    for rule in run.rules:
        calls = [
            SpanReference(call_id)
            for violation in rule.violations
            for call_id in violation.list_call_ids(has_session_changed=has_session_changed)
        ]
        title = f"The calls that violated {rule.name}, and those that they conflict with"
        yield f"rule/{rule.name}", EvidenceLink(title, calls)


def _find_provenance(session: Session, run: ProtocolResult, profile: ProtocolProfile) -> Provenance:
    """Combine the profile's provenance with the evidence of detection."""
    try:
        provenance = profile.find_provenance(session, run) if run.activated else Provenance()
    except Skip:
        provenance = Provenance()
    links, skills = dict(provenance.links), {evidence.skill for evidence in run.evidence}
    for kind, title in _EVIDENCE_TITLES.items():
        # Prefer the uses: stored evidence cannot refer to a call that had no span id.
        uses = [use for use in get_skill_uses(session) if use.kind == kind and use.skill in skills]
        stored = [
            evidence for evidence in run.evidence if evidence.kind == kind and evidence.span_id
        ]
        links[kind] = EvidenceLink(title, to_references(uses) or to_references(stored))
        if not ("verdict" in links and links["verdict"].calls):
            links["verdict"] = links[kind]
    scored = {f"metric/{metric.name}" for metric in run.metrics if isinstance(metric, Scored)}
    links = {
        key: link for key, link in links.items() if key in scored or not key.startswith("metric/")
    }
    return Provenance(provenance.phases, links)
