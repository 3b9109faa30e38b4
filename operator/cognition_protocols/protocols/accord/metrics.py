"""ACCORD's metrics. The order of definition is the order in the catalog.

Convergence metrics measure whether a valid contract was locked and relayed.

Correctness metrics measure whether the locked terms were contested, and used afterwards.

Token metrics measure the cost of reaching the lock, and of the contract in later prompts.

Judged metrics measure the handling of contested terms. Both use the same judge verdict.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import asdict

from cognition_protocols.activity.segments import sum_usages
from cognition_protocols.base.formatting import format_list, pluralize, quote_text, truncate_line
from cognition_protocols.evaluation import Judge, MetricSet, Score, Skip
from cognition_protocols.protocols.accord.contract import ContractFindings, validate_contract
from cognition_protocols.protocols.accord.glossary import (
    MAX_DEFINITION_LENGTH,
    SIMILARITY_THRESHOLD,
    Term,
    TermClassification,
)
from cognition_protocols.protocols.accord.kernel import PHASES
from cognition_protocols.protocols.accord.profile import (
    MAX_AGENTS,
    MAX_FINDINGS,
    MAX_TERMS,
    AccordProfile,
    build_overview,
)
from cognition_protocols.protocols.accord.relays import diff_contracts
from cognition_protocols.protocols.accord.run import AccordRun, get_unless_skipped, read_run
from cognition_protocols.protocols.accord.uptake import Uptake, judge_uptake

METRICS = MetricSet("Accord", read_run, build_overview, profile=AccordProfile())


convergence_metric = partial(METRICS.metric, group="convergence")

_NO_CONTRACT_SKIP = "No contract was locked, or the script's output is truncated."


@convergence_metric(
    "AccordConverged",
    unit="boolean",
    better="higher",
    formula="1 if the initiator was activated and its script locked a contract without errors.",
    skipped_when="Truncated output may hide a lock, or only the receiver was recorded.",
)
def score_converged(run: AccordRun) -> Score:
    if run.get_contract() is None:
        return Score(0, f"No contract was locked. {_describe_progress(run)}")
    if run.kernel.activated_at is None:
        return Score(0, "A tool returned a locked contract, but the initiator was never activated.")
    return _score_validity("The locked contract", run.get_findings())


@convergence_metric(
    "AccordPhaseCoverage",
    unit="share",
    better="higher",
    formula="The share of the five phases (init, roster, frame, glossary, verify) that "
    "succeeded. A phase that the script skipped does not count.",
    skipped_when="Truncated output may hide a phase, or only the receiver was recorded.",
)
def score_phase_coverage(run: AccordRun) -> Score:
    run.require_initiator()
    if unknown := run.kernel.unknown:
        raise Skip(
            f"the script's output is cut off or missing, which hides {format_list(unknown)}",
            code="NotRecorded",
        )
    return Score(len(run.kernel.reached) / len(PHASES), _describe_progress(run))


@convergence_metric(
    "AccordCanonicalValid",
    if_unfinished=0,
    unit="boolean",
    better="higher",
    formula="1 if the contract that the script locked has no errors.",
    skipped_when=_NO_CONTRACT_SKIP,
)
def score_canonical_valid(run: AccordRun) -> Score:
    return _score_validity("The locked contract", run.get_findings())


@convergence_metric(
    "AccordRelayedValid",
    unit="boolean",
    better="higher",
    formula="1 if the first readable relayed contract has no errors. 0 if none is readable.",
    skipped_when="No contract was relayed, or none is readable and one is truncated.",
)
def score_relayed_valid(run: AccordRun) -> Score:
    if not run.relays:
        raise Skip("no contract was handed on", code="NotApplicable")
    for relay in run.relays:
        if relay.contract:
            subject = f"The contract handed to {quote_text(relay.recipient)}"
            return _score_validity(
                subject, validate_contract(relay.contract), _describe_altered_relay(run)
            )
    if any(relay.is_truncated for relay in run.relays):
        raise Skip(
            "the contract that was handed on is cut off in the recording", code="NotRecorded"
        )
    recipient = quote_text(run.relays[0].recipient)
    return Score(0, f"What {recipient} was handed is not a JSON object with status INTENT-LOCKED.")


@convergence_metric(
    "AccordFabricatedLock",
    unit="boolean",
    better="lower",
    formula="1 if an agent relayed a contract as locked, although the script locked none.",
    skipped_when="A contract was relayed and truncated output may hide its lock, or only the "
    "receiver or no content was recorded.",
)
def score_fabricated_lock(run: AccordRun) -> Score:
    if not run.relays:
        if not any(call.input or call.output for call in run.session.calls):
            raise Skip("no content was recorded, which hides any relay", code="NotRecorded")
        return Score(0, "No contract was handed on.")
    lock = run.kernel.lock
    if (lock and lock.time is not None) or run.get_contract():
        return Score(
            0, f"The script locked a contract, and one was handed on.{_describe_altered_relay(run)}"
        )
    recipient = quote_text(run.relays[0].recipient)
    return Score(1, f"{recipient} was handed a contract as locked, but the script locked none.")


@convergence_metric(
    "AccordContractWarnings",
    unit="count",
    better="lower",
    formula="The number of defects that leave the locked contract valid, such as having no checks.",
    skipped_when=_NO_CONTRACT_SKIP,
)
def score_contract_warnings(run: AccordRun) -> Score:
    if not (warnings := run.get_findings().warnings):
        return Score(0, "The locked contract has no warnings.")
    return Score(
        len(warnings),
        f"The locked contract has {pluralize(len(warnings), 'warning')}: {format_list(warnings)}",
        {"warnings": warnings[:MAX_FINDINGS]},
    )


def _score_validity(subject: str, findings: ContractFindings, suffix: str = "") -> Score:
    if not (errors := findings.errors):
        return Score(1, f"{subject} is valid.{suffix}")
    return Score(
        0,
        f"{subject} has {pluralize(len(errors), 'error')}: {format_list(errors)}.{suffix}".rstrip(
            "."
        ),
        {"errors": errors[:MAX_FINDINGS]},
    )


def _describe_progress(run: AccordRun) -> str:
    kernel = run.kernel
    tried = {*kernel.reached, *kernel.failed, *kernel.unknown, *kernel.skipped}
    groups = {
        "Phases finished": kernel.reached,
        "Failed": kernel.failed,
        "Skipped by the script, with nothing to check": kernel.skipped,
        "Not finished": [phase for phase in PHASES if phase not in tried],
    }
    return " ".join(
        f"{label}: {format_list(phases)}." for label, phases in groups.items() if phases
    )


def _describe_altered_relay(run: AccordRun) -> str:
    """Return a sentence about the first relay that differs from the locked contract, or ""."""
    if locked := get_unless_skipped(run.get_contract):
        for relay in run.relays:
            subject = f" The copy handed to {quote_text(relay.recipient)}"
            if relay.contract is None and not relay.is_truncated:
                return f"{subject} differs from the locked contract: it cannot be read as one."
            if relay.contract and (paths := diff_contracts(relay.contract, locked)):
                return f"{subject} differs from the locked contract at {format_list(paths)}."
    return ""


_NO_TERMS_SKIP = "No term was locked, or the script's output is truncated."

correctness_metric = partial(METRICS.metric, group="correctness", skipped_when=_NO_TERMS_SKIP)


@correctness_metric(
    "AccordLockPrecision",
    unit="share",
    better="higher",
    formula="The share of locked terms that are contested. A term is contested if two of its "
    f"definitions have a string similarity below {SIMILARITY_THRESHOLD}.",
)
def score_lock_precision(run: AccordRun) -> Score:
    justified, uncontested = _select_terms(run, "justified"), _select_terms(run, "over_selected")
    locked = len(justified) + len(uncontested)
    reasoning = f"Contested: {len(justified)} of {pluralize(locked, 'locked term')}."
    return Score(len(justified) / locked, f"{reasoning} {_describe_uncontested(uncontested)}")


@correctness_metric(
    "AccordLockRecall",
    unit="share",
    better="higher",
    formula="The share of contested terms that were locked.",
    skipped_when=f"{_NO_TERMS_SKIP} Also when no system prompt defines a term, "
    "or none is contested.",
)
def score_lock_recall(run: AccordRun) -> Score:
    justified, missed = _select_terms(run, "justified"), _select_terms(run, "under_selected")
    if run.overlong_definitions and not (run.get_vocabulary() and (justified or missed)):
        # Skip reasons appear in a resource's status, so they must not quote the session.
        raise Skip(
            f"{_describe_overlong(run)}, and the rest cannot show a missed term", code="NotRecorded"
        )
    if not run.get_vocabulary():
        raise Skip(
            "no agent's system prompt defines a term, so a missed one would not show",
            code="NotApplicable",
        )
    if not (contested := len(justified) + len(missed)):
        raise Skip("no term is contested, so there was none to miss", code="NotApplicable")
    reasoning = f"Locked: {len(justified)} of {pluralize(contested, 'contested term')}."
    return Score(
        len(justified) / contested,
        f"{reasoning} {_describe_missed(run, missed)}",
        _build_missed_details(missed),
    )


@correctness_metric(
    "AccordTermUtilization",
    unit="share",
    better="higher",
    formula="The share of locked terms that a later message or the final answer uses. Messages "
    "that repeat the glossary as JSON do not count.",
    skipped_when=f"{_NO_TERMS_SKIP} Also when calls have no times, or a term is unused and a "
    "reply to `agentbridge delegate` is not recorded.",
)
def score_term_utilization(run: AccordRun) -> Score:
    locked = _select_terms(run, "justified", "over_selected")
    unused = [term.name for term in locked if not run.get_term_uses()[term.name]]
    if unused and run.has_unrecorded_reply():
        raise Skip(
            "a reply to `agentbridge delegate` after the lock is not recorded, "
            "and may use a locked term",
            code="NotRecorded",
        )
    used = len(locked) - len(unused)
    reasoning = f"Used after the lock: {used} of {pluralize(len(locked), 'locked term')}."
    return Score(
        used / len(locked),
        f"{reasoning} Never used: {format_list(unused)}." if unused else reasoning,
    )


@correctness_metric("AccordLockedTerms", unit="count", formula="The number of locked terms.")
def score_locked_terms(run: AccordRun) -> Score:
    locked = _select_terms(run, "justified", "over_selected")
    uses = get_unless_skipped(run.get_term_uses) or {}
    rows = [
        {
            "term": truncate_line(term.name),
            "locked": term.entry is not None,
            "definitions": len(term.definitions),
            "min_similarity": round(term.similarity, 4),
            "contested": term.is_contested,
            "references_after_lock": uses.get(term.name),
            "declaring_agents": [
                truncate_line(agent) for agent in sorted(term.definitions)[:MAX_AGENTS]
            ],
            "verdict": term.classification,
        }
        for term in run.get_terms()[:MAX_TERMS]
    ]
    return Score(len(locked), details=rows)


@correctness_metric(
    "AccordOverSelected",
    unit="count",
    better="lower",
    formula="The number of locked terms that are not contested.",
)
def score_over_selected(run: AccordRun) -> Score:
    uncontested = _select_terms(run, "over_selected")
    return Score(len(uncontested), _describe_uncontested(uncontested))


@correctness_metric(
    "AccordUnderSelected",
    unit="count",
    better="lower",
    formula="The number of terms that are contested in the agents' system prompts, but were not "
    f"locked. Definitions over {MAX_DEFINITION_LENGTH} characters are ignored.",
)
def score_under_selected(run: AccordRun) -> Score:
    missed = _select_terms(run, "under_selected")
    if not run.get_vocabulary() and not run.overlong_definitions:
        return Score(0, "No agent's system prompt defines a term, so a missed one would not show.")
    return Score(len(missed), _describe_missed(run, missed), _build_missed_details(missed))


def _select_terms(run: AccordRun, *classifications: TermClassification) -> list[Term]:
    if not run.get_glossary():
        if run.get_contract():
            raise Skip("the locked glossary has no terms", code="NotApplicable")
        raise Skip("no contract was locked", code="RunUnfinished")
    return [term for term in run.get_terms() if term.classification in classifications]


def _describe_uncontested(terms: list[Term]) -> str:
    if not terms:
        return "Every locked term is contested."
    return f"Locked without a sign of disagreement: {format_list([term.name for term in terms])}."


def _describe_missed(run: AccordRun, terms: list[Term]) -> str:
    reasoning = f"Missed, so add to the key terms: {format_list(map(_format_definitions, terms))}"
    if not run.overlong_definitions:
        return reasoning if terms else "No contested term was missed."
    overlong_terms = format_list(
        f"{term} ({format_list(agents)})" for term, agents in run.overlong_definitions.items()
    )
    caveat = f"{_describe_overlong(run)}, and may hide a missed term: {overlong_terms}"
    return f"{reasoning}. {caveat}" if terms else f"{caveat}. The others show none."


def _describe_overlong(run: AccordRun) -> str:
    count = sum(map(len, run.overlong_definitions.values()))
    verb = "was" if count == 1 else "were"
    return (
        f"{pluralize(count, 'definition')} over {MAX_DEFINITION_LENGTH} characters {verb} left out"
    )


def _build_missed_details(missed: list[Term]) -> dict[str, list[str]] | None:
    return {"missed": [truncate_line(term.name) for term in missed[:MAX_TERMS]]} if missed else None


def _format_definitions(term: Term) -> str:
    definitions = [f"{agent}: {quote_text(text)}" for agent, text in term.definitions.items()]
    return f"{term.name} ({format_list(definitions)})"


_MAX_AGENTS = 50

token_metric = partial(METRICS.metric, group="tokens", unit="tokens", better="lower")
window_metric = partial(
    token_metric,
    skipped_when="Calls have no token counts or times, the initiator skill was not used, or "
    "truncated output may hide the lock.",
)
overhead_metric = partial(
    token_metric,
    skipped_when="No prompt with a token count contains the contract, one that names it is "
    "truncated, or only each prompt's newest turn was recorded, as in Claude Code's history.",
)


@window_metric(
    "AccordProtocolPromptTokens",
    formula="The prompt tokens of all model calls from activation to the lock, or to the end of "
    "the session if there was no lock.",
)
def score_prompt_tokens(run: AccordRun) -> Score:
    window = run.get_window()
    usage_by_agent = {agent: sum_usages(usages) for agent, usages in window.usages_by_agent.items()}
    top_agents = sorted(usage_by_agent, key=lambda agent: -usage_by_agent[agent].prompt)[
        :_MAX_AGENTS
    ]
    details = {
        "window_start": window.start,
        "window_end": window.end,
        "locked": window.end is not None,
        "llm_calls": window.call_count,
        "agents": {
            truncate_line(agent): {
                "llm_calls": len(window.usages_by_agent[agent]),
                "prompt_tokens": usage_by_agent[agent].prompt,
                "cached_tokens": usage_by_agent[agent].cache_read,
                "completion_tokens": usage_by_agent[agent].completion,
            }
            for agent in top_agents
        },
    }
    return Score(window.usage.prompt, _describe_window(run, "Prompt tokens").rstrip("."), details)


@window_metric(
    "AccordProtocolCachedTokens",
    better="neither",
    formula="The prompt tokens from activation to the lock that were read from a cache.",
)
def score_cached_tokens(run: AccordRun) -> Score:
    return Score(run.get_window().usage.cache_read, _describe_window(run, "Cached prompt tokens"))


@window_metric(
    "AccordProtocolFreshTokens",
    formula="AccordProtocolPromptTokens minus AccordProtocolCachedTokens.",
)
def score_fresh_tokens(run: AccordRun) -> Score:
    usage = run.get_window().usage
    return Score(
        max(usage.prompt - usage.cache_read, 0), _describe_window(run, "Uncached prompt tokens")
    )


@window_metric(
    "AccordProtocolCompletionTokens",
    formula="The completion tokens from activation to the lock.",
)
def score_completion_tokens(run: AccordRun) -> Score:
    return Score(run.get_window().usage.completion, _describe_window(run, "Completion tokens"))


@overhead_metric(
    "AccordContractOverheadTokens",
    formula="The estimated tokens of the contract in all prompts: each prompt's tokens times the "
    "contract's share of its characters.",
)
def score_overhead_tokens(run: AccordRun) -> Score:
    return Score(round(run.get_overhead().tokens), _describe_overhead(run))


@overhead_metric(
    "AccordContractOverheadPerCall",
    formula="AccordContractOverheadTokens divided by the number of prompts that contain the "
    "contract, rounded.",
)
def score_overhead_per_call(run: AccordRun) -> Score:
    return Score(
        round(run.get_overhead().tokens / run.get_overhead().call_count), _describe_overhead(run)
    )


@overhead_metric(
    "AccordContractOverheadShare",
    unit="share",
    formula="AccordContractOverheadTokens divided by all tokens of the prompts that contain the "
    "contract.",
)
def score_overhead_share(run: AccordRun) -> Score:
    return Score(run.get_overhead().share, _describe_overhead(run))


def _describe_window(run: AccordRun, label: str) -> str:
    window = run.get_window()
    end = "the end of the session, as nothing was locked" if window.end is None else "the lock"
    text = f"{label} of {pluralize(window.call_count, 'model call')} from activation to {end}."
    return text + _describe_unreported(window.unreported_count)


def _describe_overhead(run: AccordRun) -> str:
    overhead = run.get_overhead()
    return (
        f"The contract takes about {overhead.tokens:,.0f} of the {overhead.prompt_tokens:,} tokens "
        f"in {pluralize(overhead.call_count, 'prompt')}, estimated from its share "
        "of the characters."
    ) + _describe_unreported(overhead.unreported_count)


def _describe_unreported(call_count: int) -> str:
    return f" {pluralize(call_count, 'other call')} reported no tokens." if call_count else ""


judged_metric = partial(
    METRICS.metric,
    group="judged",
    judged=True,
    unit="share",
    better="higher",
    skipped_when="There is no judge, no contested term or no message between agents, or the "
    "script's output is truncated.",
)


@judged_metric(
    "AccordGlossaryUptake",
    formula="Of the contested terms that agents used, the share that an agent clarified: "
    "defined, qualified, translated or called ambiguous. 0 if none was used.",
)
def score_glossary_uptake(run: AccordRun, judge: Judge) -> Score:
    return _score_quoted_share(
        run, judge, lambda term: term.evidence, "Handled with care", "Used bare"
    )


@judged_metric(
    "AccordGlossaryInfluence",
    formula="Of the contested terms that agents used, the share whose clarification affected a "
    "conclusion. 0 if none was used.",
)
def score_glossary_influence(run: AccordRun, judge: Judge) -> Score:
    return _score_quoted_share(
        run, judge, lambda term: term.influence_evidence, "Shaped a conclusion", "No effect shown"
    )


def _score_quoted_share(
    run: AccordRun,
    judge: Judge,
    get_quote: Callable[[Uptake], str],
    pass_label: str,
    fail_label: str,
) -> Score:
    terms, verdict = judge_uptake(run, judge)
    used_terms = [term for term in terms if term.handling != "absent"]
    unquoted_terms = [term.term for term in used_terms if not get_quote(term)]
    quoted_count = len(used_terms) - len(unquoted_terms)
    sentences = [
        f"{pass_label}: {quoted_count} of {pluralize(len(used_terms), 'contested term')} in use."
    ]
    if unquoted_terms:
        sentences.append(f"{fail_label}: {format_list(unquoted_terms)}.")
    if misquoted := [term.term for term in terms if term.misquoted]:
        sentences.append(
            f"The judge's quote is not in the transcript for: {format_list(misquoted)}."
        )
    return Score(
        round(quoted_count / len(used_terms), 3) if used_terms else 0,
        " ".join(sentences).rstrip("."),
        [asdict(term) for term in terms[:MAX_TERMS]],
        verdicts=[verdict],
    )
