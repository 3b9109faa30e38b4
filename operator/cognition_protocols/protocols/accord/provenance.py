"""Links each phase, term and metric of an ACCORD run to its calls."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from cognition_protocols.activity import (
    ActivityEvent,
    SegmentBoundary,
    are_timestamps_comparable,
    group_calls_by_label,
)
from cognition_protocols.activity.provenance import (
    EvidenceLink,
    PhaseSpans,
    PhaseStatus,
    Provenance,
    SpanReference,
    to_references,
)
from cognition_protocols.base.formatting import format_list, pluralize, truncate_line
from cognition_protocols.protocols.accord.glossary import Term, find_uses
from cognition_protocols.protocols.accord.kernel import (
    CONTRACT_KEY,
    PHASES,
    KernelCommand,
    count_finished_phases,
)
from cognition_protocols.protocols.accord.profile import get_phase_status, select_displayed_terms
from cognition_protocols.protocols.accord.run import AccordRun, get_unless_skipped, read_run
from cognition_protocols.protocols.accord.uptake import is_about_definitions, is_quote
from cognition_protocols.protocols.text import split_words
from cognition_protocols.session import Session
from cognition_protocols.session.messages import SYSTEM
from cognition_protocols.session.payloads import to_list, to_object, to_text

_STATUSES: dict[str, PhaseStatus] = {
    "reached": "done",
    "failed": "failed",
    "unknown": "unknown",
    "not_run": "not_run",
}


def find_provenance(session: Session, details: Mapping[str, Any]) -> Provenance:
    """Return the run's provenance. ``details`` holds each scored metric's JSON details."""
    run = read_run(session)
    provenance = Provenance(_build_phases(run))
    ending, relays = (
        _build_ending_link(run),
        EvidenceLink("Where a contract was handed on", to_references(run.relays)),
    )
    errors = _build_error_link(run, ending)
    contract = errors or (ending if ending.calls else relays)
    provenance.links["contract"] = contract
    provenance.link_metrics(errors or ending, "AccordConverged", "AccordCanonicalValid")
    provenance.link_metrics(ending, "AccordContractWarnings", "AccordLockedTerms")
    commands = EvidenceLink("The commands given to the script", to_references(run.kernel.commands))
    provenance.link_metrics(commands, "AccordPhaseCoverage")
    provenance.link_metrics(
        relays if run.relays else ending, "AccordRelayedValid", "AccordFabricatedLock"
    )
    _add_term_links(provenance, run, ending)
    provenance.links["verdict"] = errors or _build_missed_link(provenance, run, ending) or contract
    _add_token_links(provenance, run)
    _add_judged_links(provenance, run, details)
    return provenance


def _build_phases(run: AccordRun) -> list[PhaseSpans]:
    """Return each phase's commands, plus the calls since the previous phase's last command."""
    commands_by_phase: dict[str, list[KernelCommand]] = defaultdict(list)
    boundaries: list[SegmentBoundary] = []
    phase_start, finished_count = run.kernel.activated_at, 0
    for command in run.kernel.commands:
        name = command.name
        if name == "handle" and finished_count < len(PHASES):
            # `handle` processes the replies of the current phase.
            name, finished_count = (
                PHASES[finished_count],
                max(finished_count, count_finished_phases(command)),
            )
        elif name in PHASES and command.succeeded:
            finished_count = max(finished_count, PHASES.index(name) + 1)
        if name in PHASES:
            commands_by_phase[name].append(command)
            boundaries.append(
                SegmentBoundary(
                    command.start if phase_start is None else phase_start,
                    name,
                    None,
                    bool(boundaries),
                )
            )
            phase_start = command.start
    calls = run.session.calls
    calls_by_phase = {}
    if phase_start is not None and are_timestamps_comparable(
        [call.start for call in calls], [phase_start]
    ):
        calls_by_phase = group_calls_by_label(
            calls, [*boundaries, SegmentBoundary(phase_start, None, exclusive=True)]
        )
    return [
        PhaseSpans(
            name,
            name.capitalize(),
            _STATUSES[get_phase_status(name, run)],
            to_references(commands_by_phase[name]) + to_references(calls_by_phase.get(name, ())),
        )
        for name in PHASES
    ]


def _build_ending_link(run: AccordRun) -> EvidenceLink:
    commands, lock = run.kernel.commands, run.kernel.lock
    if lock and lock.time is not None:
        printing_commands = [
            command
            for command in commands
            if lock.contract and lock.contract in (command.data, command.data.get(CONTRACT_KEY))
        ]
        lock_commands = printing_commands[:1] or [
            command for command in commands if command.start == lock.time
        ]
        return EvidenceLink(
            "The command that locked the contract", to_references(lock_commands[-1:])
        )
    return EvidenceLink("The last command given to the script", to_references(commands[-1:]))


def _build_error_link(run: AccordRun, lock: EvidenceLink) -> EvidenceLink | None:
    findings = get_unless_skipped(run.get_findings)
    if not (findings and findings.errors and lock.calls):
        return None
    title = f"The locked contract, in which {findings.errors[0]}"
    if len(findings.errors) > 1:
        title += f", with {pluralize(len(findings.errors) - 1, 'more error')}"
    span_id = lock.calls[0].span_id
    return EvidenceLink(title, [SpanReference(span_id, s) for s in findings.subjects.values()])


def _build_missed_link(
    provenance: Provenance, run: AccordRun, lock: EvidenceLink
) -> EvidenceLink | None:
    """Link the definitions of the missed terms, which ``provenance`` already has, and the lock."""
    terms = select_displayed_terms(get_unless_skipped(run.get_terms) or [])
    names = [truncate_line(term.name) for term in terms if not term.entry]
    references = [
        SpanReference(definition.span_id, quote)
        for name in names
        for definition in provenance.links[f"term/{name}"].calls
        for quote in (name, definition.quote)
    ]
    title = f"The conflicting definitions of {format_list(names)}, which the contract missed"
    return EvidenceLink(title, [*references, *lock.calls]) if references else None


def _add_term_links(provenance: Provenance, run: AccordRun, lock: EvidenceLink) -> None:
    terms = select_displayed_terms(get_unless_skipped(run.get_terms) or [])
    prompts: dict[str, tuple[str, str]] = {}
    for call in run.session.llm_calls if terms else ():
        if call.agent not in prompts:
            system = next((m.text for m in call.messages if m.role == SYSTEM), None)
            if system is not None:
                prompts[call.agent] = call.span_id, system
    replies = [message for message in run.dialogue if message.kind == "reply"]

    def find_definitions(term: Term) -> list[SpanReference]:
        references = []
        for agent, text in term.definitions.items():
            if reply := next((m for m in replies if m.speaker == agent and text in m.text), None):
                references.append(SpanReference(reply.span_id, text))
            elif agent in prompts and text in prompts[agent][1]:
                references.append(SpanReference(prompts[agent][0], text))
        return references + list(lock.calls if term.entry else ())

    references_by_term = {term.name: find_definitions(term) for term in terms}
    for name, references in references_by_term.items():
        provenance.links[f"term/{truncate_line(name)}"] = EvidenceLink(
            f"Where {truncate_line(name)} was defined", references
        )
    for metric, classifications, adjective in (
        ("AccordLockPrecision", ("over_selected", "justified"), "locked"),
        ("AccordLockRecall", ("under_selected", "justified"), "contested"),
        ("AccordOverSelected", ("over_selected",), "needlessly locked"),
        ("AccordUnderSelected", ("under_selected",), "missed"),
    ):
        references = [
            reference
            for classification in classifications
            for t in terms
            if t.classification == classification
            for reference in references_by_term[t.name]
        ]
        provenance.link_metrics(
            EvidenceLink(f"Where the {adjective} terms were defined", references)
            if references
            else lock,
            metric,
        )
    later_messages = get_unless_skipped(run.list_messages_after_lock) or []
    locked = [term.name for term in terms if term.entry]
    uses = (
        get_unless_skipped(lambda: find_uses(locked, [message.text for message in later_messages]))
        or {}
    )
    use_references = [
        _to_reference(run, later_messages[index]) for indices in uses.values() for index in indices
    ]
    title = "The messages after the lock" + (" that use a locked term" if use_references else "")
    references = use_references or [_to_reference(run, message) for message in later_messages]
    provenance.link_metrics(
        EvidenceLink(title, references) if references else lock, "AccordTermUtilization"
    )


def _to_reference(run: AccordRun, message: ActivityEvent) -> SpanReference:
    """Return the span of ``message``. The final answer maps to the call that ended last."""
    calls = run.session.agent_calls or run.session.llm_calls
    if message.source or not calls:
        return SpanReference(message.span_id)
    return SpanReference(max(reversed(calls), key=lambda call: call.end).span_id)


def _add_token_links(provenance: Provenance, run: AccordRun) -> None:
    if window := get_unless_skipped(run.get_window):
        end = "the end of the session" if window.end is None else "the lock"
        provenance.link_metrics(
            EvidenceLink(
                f"The model calls from activation to {end}", to_references(window.model_calls)
            ),
            *(f"AccordProtocol{k}Tokens" for k in ("Prompt", "Cached", "Fresh", "Completion")),
        )
    if overhead := get_unless_skipped(run.get_overhead):
        provenance.link_metrics(
            EvidenceLink(
                "The prompts that carry the contract", to_references(overhead.model_calls)
            ),
            *(f"AccordContractOverhead{kind}" for kind in ("Tokens", "PerCall", "Share")),
        )


def _add_judged_links(provenance: Provenance, run: AccordRun, details: Mapping[str, Any]) -> None:
    judged_messages = [message for message in run.dialogue if not is_about_definitions(message)]
    for metric, key in (
        ("AccordGlossaryUptake", "evidence"),
        ("AccordGlossaryInfluence", "influence_evidence"),
    ):
        quotes = [to_text(to_object(term).get(key)) for term in to_list(details.get(metric))]
        texts = [
            " ".join(split_words(message.text)) if any(quotes) else ""
            for message in judged_messages
        ]
        quote_references = [
            SpanReference(message.span_id, quote)
            for quote in filter(None, quotes)
            for message, text in zip(judged_messages, texts, strict=True)
            if is_quote(quote, text)
        ]
        title = f"The messages that the judge {'quoted' if quote_references else 'was given'}"
        provenance.link_metrics(
            EvidenceLink(title, quote_references or to_references(judged_messages)), metric
        )
