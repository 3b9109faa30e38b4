"""Upgrades the text that releases before 0.3.0 stored, as a result is read.

Those releases stored warnings and skip reasons without codes, and summaries in another wording.
This is the only module that parses such text. Its patterns match what is stored, so do not change
them when a message is reworded.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from cognition_protocols.base.codes import CodedWarning, copy_codes
from cognition_protocols.evaluation import Skipped
from cognition_protocols.results.model import ProtocolResult, SessionResult
lazy from cognition_protocols.protocols.accord.profile import format_share_clause

# The first pattern that matches the start of the text decides.
_CODE_PATTERNS = (
    # Warnings.
    ("CallsDeleted", r"the session's earlier spans were older than"),
    ("ContentExpired", r"the content of the session's earlier calls has expired"),
    ("CallsMissing", r"(a subagent's own|the session went on in|opencode exits).* may be missing"),
    ("ContentMissing", r"no prompt or tool content was recorded"),
    ("PromptsMissing", r"no prompt was recorded"),
    ("SystemPromptMissing", r"no system prompt was recorded"),
    ("ToolArgumentsMissing", r"no tool arguments were recorded"),
    ("ContentTruncated", r"content is cut off in "),
    ("AttributesDropped", r"attributes were dropped from "),
    ("OnlyModelCalls", r"only model calls were recorded"),
    ("CallsMayRepeat", r"only model calls were exported|calls that differ share a spanId"),
    ("HistoryIncomplete", r"the session was read from its history"),
    ("SessionForked", r"the session was forked from"),
    ("SessionSplit", r"the session id .* is used in several environments"),
    ("FileTruncated", r".* is cut off and was left out; read the file again"),
    ("SpansUnrecognized", r"spans with a model or tokens are not marked"),
    ("TokensMissing", r"no (token counts|output tokens) were recorded"),
    ("TokensUncertain", r"the recorded totals have|tokens were recorded only as"),
    ("TokensUncertain", r"opencode recorded no total|Gemini CLI's spans leave out"),
    ("TimesInvalid", r"times such as |a call's time is in|the session's start time is in"),
    ("MixedLabels", r"records with the same session_id are merged"),
    ("LabelDropped", r"labels is left out|the label .* cannot be kept"),
    ("CostUnknown", r"the cost is unknown"),
    ("CostTooLow", r"the cost may be too low"),
    ("SecretsMasked", r"[\d,]+ secrets? (was|were) masked$"),
    ("UseUncertain", r"the tool .* may have been used"),
    ("SkillsUnknown", r"its skills are unknown"),
    ("NoDetectors", r"no protocol was looked for"),
    # Skip reasons.
    ("JudgeNotConfigured", r"no judge is configured"),
    ("JudgeDisabled", r"the judge is switched off"),
    ("ContentExpired", r"it failed, and the content that it needs has expired"),
    ("RunNotStarted", r"no `init` or `start` succeeded|`\w+` did not name two or more"),
    ("RunUnfinished", r"the run did not finish|no contract was locked"),
    ("RunUnreadable", r"`\w+` was given no valid"),
    ("InitiatorMissing", r"no agent of this session used the initiator|ACCORD's initiator did not"),
    ("InitiatorMissing", r"the contract came from an initiator|the initiator was never activated"),
    ("LimitExceeded", r"the session has too many terms|the run has more than \d+ candidates"),
    ("TimesMissing", r"(the )?calls have no times"),
    ("TokensMissing", r"no model call .*token|the tokens of the step's model calls"),
    ("NotRecorded", r"cut-off or unrecorded|the recording (does not show|holds only)"),
    ("NotRecorded", r"the script's output is cut off|the initiator's calls were cut off"),
    ("NotRecorded", r"(the contract that was handed on|a prompt that names the contract) is cut"),
    ("NotRecorded", r"a run of \S+ shows only in|no message between agents was recorded"),
    ("NotRecorded", r"the exit code of .* is not recorded|.* behind a condition may not have run"),
    ("NotRecorded", r".*, and the rest cannot show a missed term"),
    ("NotRecorded", r"the result of .* is not recorded|.* was not seen to be done, but"),
    ("NotApplicable", r"no contract was handed on|no term is contested|the locked glossary has no"),
    ("NotApplicable", r"no agent's system prompt defines|no prompt with a token count carries"),
    ("NotApplicable", r"there is no reasoning on|nobody (gave|scored)|no agent (gave|scored)"),
    ("NotApplicable", r"the repair budget is 0|the worst-off agent, .* is an outlier"),
    ("NotApplicable", r"the judge found that the question|the step was not tried"),
)

_UNREADABLE = "CONCORD was used, but its run cannot be read:"
_SUMMARY_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Skip reasons that were stored as the summary.
        (
            r"^no `init` or `start` succeeded.*",
            "CONCORD never started: its skill was used, but no run was opened",
        ),
        (
            r"^`\w+` did not name two or more different agents.*",
            "CONCORD never started: it was not given two or more different agents",
        ),
        (
            r"^no agent of this session used the initiator.*",
            "CONCORD's initiator is not recorded in this session, so how the run went is unknown",
        ),
        (
            r"^the initiator's calls were cut off.*",
            "CONCORD was used, but the recording is cut off and does not show whether it started",
        ),
        (
            r"^cut-off or unrecorded arguments of `\w+` hide who took part",
            f"{_UNREADABLE} the recording does not show who took part",
        ),
        (r"^`\w+` was given no valid (\w+), so.*", rf"{_UNREADABLE} it was given no valid \1"),
        (r"^a run of \S+ shows only in its messages.*", f"{_UNREADABLE} no message was recorded"),
        (
            r"^ACCORD's initiator did not run in this session.*",
            "ACCORD's initiator is not recorded in this session, so how the run went is unknown",
        ),
        # Summaries of runs.
        (r"^CONCORD committed", "CONCORD reached agreement"),
        (r"^CONCORD settled", "CONCORD found no agreement and settled"),
        (r"^CONCORD stopped waiting for", "CONCORD did not finish: it was still waiting for"),
        (r"(?<= was least satisfied,) (?=[01]\.\d\d(?:;|$))", " at "),
        (r"; ((?:under )?\d+%) of tokens$", r"; it took \1 of the tokens"),
        (
            r"^ACCORD locked no contract after (\d of \d phases)",
            r"ACCORD completed \1 and locked no contract",
        ),
    )
]
# It must never match the output of ``format_share_clause``.
_TOKEN_SHARE = re.compile(r"(?<=; )(?:under )?\d+% of tokens\Z")


def upgrade_result(result: SessionResult) -> SessionResult:
    """Upgrade a stored ``result`` in place, and return it. A current result is unchanged."""
    result.warnings = upgrade_warnings(result.warnings)
    result.caveats = copy_codes(result.warnings, result.caveats)
    runs = {run.name: run for run in result.protocols}
    if "accord" in runs and "concord" in runs:
        _exclude_concord_tokens(runs["accord"], runs["concord"])
    for run in result.protocols:
        for metric in run.metrics:
            if isinstance(metric, Skipped) and "code" not in metric.model_fields_set:
                metric.code = _infer_code(metric.reason)
        if run.summary and run.name in ("accord", "concord"):
            for pattern, replacement in _SUMMARY_REWRITES:
                run.summary = pattern.sub(replacement, run.summary)
    return result


def upgrade_warnings(warnings: Iterable[str]) -> list[str]:
    """Give a code to each of ``warnings`` that has none. Sessions also store warnings."""
    return [
        warning
        if isinstance(warning, CodedWarning)
        else CodedWarning(_infer_code(warning), warning)
        for warning in warnings
    ]


@lru_cache(maxsize=1024)
def _infer_code(text: str) -> Any:
    matches = (code for code, pattern in _CODE_PATTERNS if re.match(pattern, text, re.S))
    return next(matches, "Other")


def _exclude_concord_tokens(accord: ProtocolResult, concord: ProtocolResult) -> None:
    """Remove CONCORD's tokens from ACCORD's share. The stored runs have totals, but no calls."""
    tokens, phases = accord.details.get("tokens"), concord.details.get("tokensByPhase")
    if not (tokens and phases and _TOKEN_SHARE.search(accord.summary)):
        return
    is_locked = accord.finished
    window, session_tokens = tokens["prompt"] + tokens["completion"], sum(phases.values())
    concord_tokens = session_tokens - phases["before"] - phases["after"]
    # A window with more tokens than either side of the CONCORD run must overlap that run.
    max_outside_tokens = max(phases["before"], phases["after"]) if is_locked else phases["after"]
    if not concord_tokens or window <= max_outside_tokens:
        return
    # Without a lock the window extends to the session's end, which determines the overlap.
    accord_tokens = 0 if is_locked else max(window - concord_tokens, phases["after"])
    share = accord_tokens / session_tokens or None
    accord.summary = _TOKEN_SHARE.sub(format_share_clause(share, overlaps=True), accord.summary)
    accord.details = accord.details | {"tokens": tokens | {"share": share, "overlapsConcord": True}}
