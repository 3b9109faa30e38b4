"""Keeps the results of calls whose content has expired, when their session is analysed again."""

from cognition_protocols.evaluation import Failed, Skipped
from cognition_protocols.results.model import ProtocolResult, SessionResult, SkillResult
from cognition_protocols.session import Session


def restore_findings(
    result: SessionResult, previous: SessionResult, session: Session
) -> dict[str, ProtocolResult]:
    """Add to ``result`` what ``previous`` found in content that ``session`` no longer has.

    Return the previous evaluation of each protocol that was activated in that content. A new
    evaluation would see only part of the protocol's run.
    """
    expired_ids = {call.span_id for call in session.calls if not (call.input or call.output)}
    protocols = {protocol.name: protocol for protocol in result.protocols}
    has_same_calls = (previous.counts.llm_calls, previous.counts.tool_calls) == (
        len(session.llm_calls),
        len(session.tool_calls),
    )
    evaluations = {}
    for old in previous.protocols:
        new = protocols.get(old.name) or ProtocolResult(name=old.name)
        has_expired_evidence = any(
            evidence.kind == "activated" and evidence.span_id in expired_ids
            for evidence in old.evidence
        )
        # Rules read every call, so their results stay valid only until calls are added.
        has_expired_evidence |= bool(old.rules and expired_ids and has_same_calls)
        if old.activated and (has_expired_evidence or not new.activated):
            evaluations[old.name] = _skip_failed_metrics(old)
            protocols[old.name] = finding = old.model_copy()
            finding.adopt_evaluation(ProtocolResult(name=old.name, revision=old.revision))
        elif old.enabled:
            new.enabled = True
            new.enabled_evidence = old.enabled_evidence
            new.agents_enabled = sorted({*old.agents_enabled, *new.agents_enabled})
            new.skills_enabled = sorted({*old.skills_enabled, *new.skills_enabled})
            protocols[old.name] = new
    result.protocols = list(protocols.values())
    result.sort_protocols()

    skills = {skill.name: skill for skill in result.skills or ()}
    for skill in previous.skills or ():
        skills[skill.name] = _merge_skills(skill, skills.get(skill.name, SkillResult(name="")))
    result.skills = [skills[name] for name in sorted(skills)]
    result.listing_seen = bool(result.listing_seen and previous.listing_seen)
    return evaluations


def _skip_failed_metrics(protocol: ProtocolResult) -> ProtocolResult:
    """Mark failed metrics as skipped: a retry cannot succeed, since their input has expired."""
    reason = "it failed, and the content that it needs has expired"
    metrics = [
        Skipped(
            name=metric.name,
            group=metric.group,
            unit=metric.unit,
            reason=reason,
            code="ContentExpired",
        )
        if isinstance(metric, Failed)
        else metric
        for metric in protocol.metrics
    ]
    return protocol.model_copy(update={"metrics": metrics})


def _merge_skills(old: SkillResult, new: SkillResult) -> SkillResult:
    versions = {old.version, new.version} - {None}
    return SkillResult(
        name=old.name,
        listed=old.listed or new.listed or None,
        used=old.used or new.used or None,
        agents_listed=sorted({*old.agents_listed, *new.agents_listed}),
        agents_used=sorted({*old.agents_used, *new.agents_used}),
        agents_failed=sorted({*old.agents_failed, *new.agents_failed}),
        unknown_tools=sorted({*old.unknown_tools, *new.unknown_tools}),
        last_used=max(filter(None, (old.last_used, new.last_used)), default=None),
        # The two estimates may cover the same calls, so their sum could be too high.
        listing_tokens=max(filter(None, (old.listing_tokens, new.listing_tokens)), default=None),
        version=versions.pop() if len(versions) == 1 else None,
    )
