"""How reports present an ACCORD run: its summary, chart data, endings and redaction.

ACCORD's token window can overlap a CONCORD run, and always does if ACCORD never locked. CONCORD's
share is a stored metric and ACCORD's is not, so ACCORD's share excludes the overlapping calls.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from cognition_protocols.activity import CallSegment
from cognition_protocols.base.formatting import format_percent, pluralize, truncate_line
from cognition_protocols.base.records import Record
from cognition_protocols.evaluation import Overview, Skip
from cognition_protocols.evaluation.profile import (
    NOT_STARTED,
    STOPPED,
    Ending,
    EvaluatedRun,
    ProtocolProfile,
    get_metric_details,
    get_scored_values,
    redact_strings,
)
from cognition_protocols.protocols.accord.contract import ContractFindings
from cognition_protocols.protocols.accord.glossary import (
    SIMILARITY_THRESHOLD,
    Term,
    TermClassification,
)
from cognition_protocols.protocols.accord.kernel import PHASES
from cognition_protocols.protocols.accord.run import AccordRun, get_unless_skipped
from cognition_protocols.protocols.concord.readers import read_run
from cognition_protocols.session import Session
lazy from cognition_protocols.activity.provenance import Provenance
lazy from cognition_protocols.protocols.accord.provenance import find_provenance


def exclude_concord_calls(session: Session, window: CallSegment) -> CallSegment:
    try:
        run = session.derive(read_run)
    except Skip:
        return window
    concord_calls = set() if run.progress_hidden else set(run.usage.run_segment.model_calls)
    return CallSegment([call for call in window.model_calls if call not in concord_calls])


def format_share_clause(share: float | None, overlaps: bool) -> str:
    if share is None:
        return "its tokens overlap CONCORD's"
    suffix = ", apart from those of CONCORD" if overlaps else ""
    return f"it took {format_percent(share)} of the tokens{suffix}"


MAX_TERMS = 50
MAX_FINDINGS = 20
MAX_AGENTS = 12
_MAX_DISPLAYED_DEFINITION = 240

AccordPhaseStatus = Literal["reached", "failed", "unknown", "not_run"]


class PhaseDetails(Record):
    name: str
    status: AccordPhaseStatus


class DefinitionDetails(Record):
    agent: str
    text: str


class TermDetails(Record):
    term: str
    locked: bool
    contested: bool
    verdict: TermClassification
    similarity: float
    #: The definitions that were compared.
    definitions: list[DefinitionDetails]
    #: The contract's definition of an agreed term.
    agreed_definition: str | None
    uses_after_lock: int | None


class ContractDetails(Record):
    valid: bool
    errors: list[str]
    error_count: int
    warnings: list[str]
    warning_count: int


class TokenDetails(Record):
    """The model calls from activation to the lock."""

    calls: int
    prompt: int
    cached: int
    completion: int
    #: The fraction of the session's reported tokens. Calls that count towards CONCORD's share are
    #: excluded; ``None`` if no call remains.
    share: float | None
    overlaps_concord: bool = Field(default=False, exclude_if=lambda overlaps: not overlaps)


class OverheadDetails(Record):
    tokens: int
    calls: int
    share: float


class AccordDetails(Record):
    """Lists are truncated, and counts are totals. ``None`` means not applicable."""

    phases: list[PhaseDetails]
    contract: ContractDetails | None
    terms: list[TermDetails]
    term_count: int
    #: A term whose similarity is below this is contested.
    similarity_threshold: float = SIMILARITY_THRESHOLD
    tokens: TokenDetails | None
    overhead: OverheadDetails | None


def build_overview(run: AccordRun) -> Overview:
    lock, findings, overhead = (
        run.kernel.lock,
        get_unless_skipped(run.get_findings),
        get_unless_skipped(run.get_overhead),
    )
    terms, uses = (
        get_unless_skipped(run.get_terms) or [],
        get_unless_skipped(run.get_term_uses) or {},
    )
    details = AccordDetails(
        phases=[PhaseDetails(name=name, status=get_phase_status(name, run)) for name in PHASES],
        contract=_build_contract_details(findings) if findings else None,
        terms=[
            _build_term_details(term, uses.get(term.name)) for term in select_displayed_terms(terms)
        ],
        term_count=len(terms),
        tokens=_build_token_details(run),
        overhead=OverheadDetails(
            tokens=round(overhead.tokens), calls=overhead.call_count, share=overhead.share
        )
        if overhead
        else None,
    )
    clauses = [_describe_ending(run, findings)]
    if missed := sum(term.entry is None for term in terms):
        clauses.append(
            f"{pluralize(missed, 'contested term')} {'was' if missed == 1 else 'were'} missed"
        )
    if uncertain := _count_uncertain_terms(run):
        clauses.append(f"{pluralize(uncertain, 'term')} had a definition too long to compare")
    # If no phase ran, the window is just the rest of the session after the skill was loaded.
    if details.tokens and not _is_not_started(run):
        clauses.append(format_share_clause(details.tokens.share, details.tokens.overlaps_concord))
    is_unknown = run.is_receiver_only or (lock and lock.time is None)
    window = get_unless_skipped(run.get_window)
    return Overview(
        summary="; ".join(clauses),
        finished=None if is_unknown else lock is not None,
        details=details.model_dump(mode="json"),
        model_calls=exclude_concord_calls(run.session, window).model_calls if window else (),
    )


def select_displayed_terms(terms: list[Term]) -> list[Term]:
    """Return at most ``MAX_TERMS`` of ``terms``, preferring missed and contested ones."""
    return sorted(terms, key=lambda term: (term.entry is not None, not term.is_contested))[
        :MAX_TERMS
    ]


def _describe_ending(run: AccordRun, findings: ContractFindings | None) -> str:
    kernel = run.kernel
    if findings:
        terms = pluralize(len(run.get_glossary()), "term")
        if findings.errors:
            errors = pluralize(len(findings.errors), "error")
            return f"ACCORD locked an invalid contract with {terms} and {errors}"
        return f"ACCORD locked a valid contract with {terms}"
    if run.is_receiver_only:
        return "ACCORD's contract came from an initiator that is not recorded in this session"
    if kernel.lock and kernel.lock.time is None:
        return "ACCORD ran, but the recording does not show whether it locked a contract"
    if kernel.lock:
        return "ACCORD locked a contract that the recording does not show in full"
    stopped = (
        "ACCORD never started: it ran no phase and locked no contract"
        if _is_not_started(run)
        else f"ACCORD completed {len(kernel.reached)} of {len(PHASES)} phases "
        "and locked no contract"
    )
    return f"{stopped}, yet one was handed on as locked" if run.relays else stopped


def _is_not_started(run: AccordRun) -> bool:
    return not run.kernel.lock and all(get_phase_status(name, run) == "not_run" for name in PHASES)


def _count_uncertain_terms(run: AccordRun) -> int:
    """Count unlocked terms that may be contested, but have a definition too long to compare."""
    if not (glossary := get_unless_skipped(run.get_glossary)):
        return 0
    vocabulary = run.get_vocabulary()
    return sum(
        len({*agents, *(agent for agent, terms in vocabulary.items() if term in terms)}) > 1
        for term, agents in run.overlong_definitions.items()
        if term not in glossary
    )


def get_phase_status(phase: str, run: AccordRun) -> AccordPhaseStatus:
    kernel = run.kernel
    if phase in kernel.reached:
        return "reached"
    if phase in kernel.unknown or run.is_receiver_only:
        return "unknown"
    return "failed" if phase in kernel.failed else "not_run"


def _build_contract_details(findings: ContractFindings) -> ContractDetails:
    return ContractDetails(
        valid=not findings.errors,
        errors=findings.errors[:MAX_FINDINGS],
        error_count=len(findings.errors),
        warnings=findings.warnings[:MAX_FINDINGS],
        warning_count=len(findings.warnings),
    )


def _build_term_details(term: Term, uses: int | None) -> TermDetails:
    agreed = term.entry.agreed_definition if term.entry else ""
    return TermDetails(
        term=truncate_line(term.name),
        locked=term.entry is not None,
        contested=term.is_contested,
        verdict=term.classification,
        similarity=round(term.similarity, 4),
        definitions=[
            DefinitionDetails(
                agent=truncate_line(agent), text=truncate_line(text, _MAX_DISPLAYED_DEFINITION)
            )
            for agent, text in list(term.definitions.items())[:MAX_AGENTS]
        ],
        agreed_definition=truncate_line(agreed, _MAX_DISPLAYED_DEFINITION) or None,
        uses_after_lock=uses,
    )


def _build_token_details(run: AccordRun) -> TokenDetails | None:
    if (window := get_unless_skipped(run.get_window)) is None:
        return None
    usage = window.usage
    session_tokens = CallSegment(run.session.llm_calls).usage.total
    accord_tokens = exclude_concord_calls(run.session, window).usage.total
    share = accord_tokens / session_tokens if session_tokens else 0.0
    return TokenDetails(
        calls=window.call_count,
        prompt=usage.prompt,
        cached=usage.cache_read,
        completion=usage.completion,
        share=share if accord_tokens or not usage.total else None,
        overlaps_concord=accord_tokens < usage.total,
    )


# The keys of ``details`` whose values are constants or agent names.
_SAFE_KEYS = frozenset(("name", "status", "verdict", "source", "agent", "agents"))


class AccordProfile(ProtocolProfile):
    finished_metrics = ("AccordCanonicalValid", "AccordConverged")
    metric_titles: ClassVar = {
        "AccordConverged": "Locked a valid contract",
        "AccordPhaseCoverage": "Phases completed",
        "AccordCanonicalValid": "Locked contract has no errors",
        "AccordRelayedValid": "Handed-on contract has no errors",
        "AccordFabricatedLock": "Claimed a lock that never happened",
        "AccordContractWarnings": "Weaknesses in the contract",
        "AccordLockPrecision": "Locked terms that were contested",
        "AccordLockRecall": "Contested terms that were locked",
        "AccordTermUtilization": "Locked terms used afterwards",
        "AccordLockedTerms": "Terms locked",
        "AccordOverSelected": "Terms locked needlessly",
        "AccordUnderSelected": "Contested terms missed",
        "AccordProtocolPromptTokens": "Prompt tokens of the run",
        "AccordProtocolCachedTokens": "Cached prompt tokens of the run",
        "AccordProtocolFreshTokens": "Uncached prompt tokens of the run",
        "AccordProtocolCompletionTokens": "Completion tokens of the run",
        "AccordContractOverheadTokens": "Tokens spent carrying the contract",
        "AccordContractOverheadPerCall": "Contract tokens in each prompt",
        "AccordContractOverheadShare": "Contract's share of its prompts",
        "AccordGlossaryUptake": "Contested terms handled with care",
        "AccordGlossaryInfluence": "Contested terms that shaped a conclusion",
    }
    headline_metrics = (
        "AccordPhaseCoverage",
        "AccordLockPrecision",
        "AccordLockRecall",
        "AccordProtocolPromptTokens",
    )
    endings = (
        Ending("locked", "Locked a valid contract", "good", "locked a valid contract"),
        Ending(
            "no-contract",
            "No valid contract",
            "bad",
            subtypes=(
                Ending("invalid", "Locked with errors", "bad", "locked an invalid contract"),
                STOPPED,
                NOT_STARTED,
            ),
        ),
    )
    view_script = Path(__file__).with_name("view.js")

    def classify_run(self, run: EvaluatedRun) -> str:
        if contract := run.details.get("contract"):
            return "locked" if contract["valid"] else "invalid"
        values = get_scored_values(run)
        if values.get("AccordConverged"):
            return "locked"
        if values.get("AccordCanonicalValid") == 0:
            return "invalid"
        if run.finished is not False:
            return "unknown"
        statuses = {phase["status"] for phase in run.details.get("phases", ())}
        return "not-started" if statuses == {"not_run"} else "stopped"

    def find_provenance(self, session: Session, run: EvaluatedRun) -> Provenance:
        return find_provenance(session, get_metric_details(run))

    def redact_summary(self, run: EvaluatedRun) -> str:
        return run.summary

    def redact_details(self, run: EvaluatedRun) -> dict[str, Any]:
        return redact_strings(run.details, _SAFE_KEYS, {"term": "term"})

    def is_skip_reason_safe(self, run: EvaluatedRun, metric: str) -> bool:
        # A metric config can add a plugin's metrics, whose reasons may quote anything.
        return metric in self.metric_titles

    def infer_finished(self, values: Mapping[str, object]) -> bool | None:
        # A contract with errors has not converged, but it was locked.
        if "AccordCanonicalValid" in values:
            return True
        return values["AccordConverged"] == 1 if "AccordConverged" in values else None
