"""Removes the text of the conversation from a result.

Numbers and the names of sessions, labels, agents, skills and tools are kept. Other text is kept
only if the protocol's profile declares it safe.
"""

import re

from cognition_protocols.base.codes import CodedWarning, WarningCode, get_code
from cognition_protocols.evaluation import ProtocolProfile, Scored, Skipped
from cognition_protocols.evaluation.profile import REDACTED
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import ProtocolResult, SessionResult

_EXPLANATION = "the rest is withheld, since it may quote the conversation"
_INCOMPLETE_RECORDING = "the recording is incomplete, so protocols or skills may be missed"
_UNRELIABLE_COST = "the cost is unknown, or may be too low"
_UNRELIABLE_TOKENS = "token counts are missing or incomplete"
# Any warning may quote the conversation, so its code selects a fixed replacement.
_REPLACEMENTS: dict[WarningCode, str] = {
    "Stale": "stale: the session has changed since it was analysed",
    "ProtocolChanged": "stale: the session was not analysed with the current revision of a "
    "protocol",
    "SessionLive": "the session is still receiving spans",
    "SecretsMasked": "secrets were masked",
    "UseUncertain": "a protocol may have been used in a way that cannot be followed",
    "AttributesDropped": _INCOMPLETE_RECORDING,
    "CallsMissing": _INCOMPLETE_RECORDING,
    "ContentExpired": _INCOMPLETE_RECORDING,
    "ContentMissing": _INCOMPLETE_RECORDING,
    "ContentTruncated": _INCOMPLETE_RECORDING,
    "ListingUnknown": "skills appear to be listed in an unknown layout",
    "PromptsMissing": _INCOMPLETE_RECORDING,
    "SkillsUnknown": _INCOMPLETE_RECORDING,
    "SystemPromptMissing": _INCOMPLETE_RECORDING,
    "ToolArgumentsMissing": _INCOMPLETE_RECORDING,
    "CacheUsageMissing": "cached tokens were not recorded, so the cost may be too high",
    "CostTooLow": _UNRELIABLE_COST,
    "CostUnknown": _UNRELIABLE_COST,
    "ExpressionFailed": "an expression of a rule could not be evaluated on any event",
    "NotEvaluated": "a protocol is not evaluated yet, or its evaluator failed",
    "EarlierResults": "some results are from an earlier run, because the last one failed",
    "SpansUnrecognized": _UNRELIABLE_TOKENS,
    "TokensMissing": _UNRELIABLE_TOKENS,
    "TokensUncertain": _UNRELIABLE_TOKENS,
}
_IDENTIFIER = re.compile(r"[\w.:/-]{0,128}")


def redact_content(result: SessionResult, catalog: Catalog) -> SessionResult:
    """Redact ``result`` in place, and return it."""
    result.warnings = _redact_warnings(result.warnings)
    result.caveats = _redact_warnings(result.caveats)
    result.score_notes = dict.fromkeys(result.score_notes, REDACTED)
    for failure in result.failures:
        failure.message = f"it failed; {_EXPLANATION}"
    for run in result.protocols:
        _redact_run(run, catalog.get_profile(run.name))
    return result


def redact_warning(warning: str) -> str:
    code = get_code(warning)
    return CodedWarning(code, _REPLACEMENTS.get(code, f"there is a warning; {_EXPLANATION}"))


def _redact_warnings(warnings: list[str]) -> list[str]:
    """Return one redacted warning for each code."""
    return list({get_code(warning): redact_warning(warning) for warning in warnings}.values())


def _redact_run(run: ProtocolResult, profile: ProtocolProfile) -> None:
    summary, details = profile.redact_summary(run), profile.redact_details(run)
    for metric in run.metrics:
        if isinstance(metric, Scored):
            metric.reasoning = ""
        elif not (isinstance(metric, Skipped) and profile.is_skip_reason_safe(run, metric.name)):
            metric.reason = REDACTED
        if isinstance(metric, Skipped):
            metric.code = _redact_name(metric.code)
    run.summary, run.details = summary, details
    for rule in run.rules:
        for violation in rule.violations:
            violation.message = REDACTED
        if rule.nearest_event and rule.nearest_event.kind == "commands":
            rule.nearest_event.name = REDACTED
    for evidence in run.evidence:
        evidence.skill, evidence.rule = _redact_name(evidence.skill), _redact_name(evidence.rule)


def _redact_name(text: str) -> str:
    return text if _IDENTIFIER.fullmatch(text) else REDACTED
