"""The names in a row: its agents, skills and rules.

Their combinations differ from session to session, so they are kept out of ``RowTemplate``. They are
grouped by the prefix that makes each name a facet: ``KIND=``, or ``KIND=PROTOCOL/``.
"""

from collections import defaultdict
from collections.abc import Iterable

from cognition_protocols.results.model import ProtocolResult, SessionResult

AGENT_PREFIX = "agent="
NOT_CHECKED_REASON = (
    "the rule was not checked: the analysis failed or predates the rule, the content has expired, "
    "or it is unknown whether the protocol was used"
)

#: The names by prefix. No group is empty, and none has duplicates.
type RowNames = dict[str, tuple[str, ...]]


def format_prefix(kind: str, protocol: str) -> str:
    return f"{kind}={protocol}/"


def get_prefix_protocol(prefix: str) -> str:
    """Return the protocol of ``prefix``, or an empty string if it has none."""
    return prefix.partition("=")[2].removesuffix("/")


def format_violation_key(protocol: str, rule: str, cause: str, agent: str) -> str:
    """Return the value of the facet ``violation`` that selects one ``ViolationGroup``."""
    return f"{protocol}/{_format_violation(rule, cause, agent)}"


def _format_violation(rule: str, cause: str, agent: str) -> str:
    return f"{rule}: {cause}" + (f", agent {agent}" if agent else "")


def format_reason_key(rule: str, reason: str) -> str:
    """Return the value of the facet ``unknown-reason``, if ``rule`` is ``PROTOCOL/NAME``."""
    return f"{rule}: {reason}"


def group_detected_names(result: SessionResult) -> RowNames:
    """Return the agents and skills of ``result``, including the agents of its stale protocols."""
    skills, use = result.skills or (), result.protocol_use
    groups = {
        AGENT_PREFIX: result.agents,
        "skill=": [skill.name for skill in skills if skill.used],
        "skill-listed=": [skill.name for skill in skills if skill.listed],
        "skill-refused=": [skill.name for skill in skills if skill.agents_failed],
    }
    for run in result.protocols:
        enabled, activated = run.agents_enabled, run.agents_activated
        uncertain = run.agents_uncertain or (enabled if use.by_protocol[run.name] is None else [])
        groups[format_prefix("agent-enabled", run.name)] = enabled + activated
        groups[format_prefix("agent-activated", run.name)] = activated
        groups[format_prefix("agent-uncertain", run.name)] = [
            name for name in uncertain if name not in activated
        ]
    return _normalize_groups(groups.items())


def group_rule_names(run: ProtocolResult) -> RowNames:
    """Return the rules of ``run`` by status, its violations, and the reasons of unknown rules."""
    groups: dict[str, list[str]] = defaultdict(list)
    for rule in run.rules:
        if rule.status != "not-applicable":
            groups[rule.status].append(rule.name)
        if rule.reason or rule.status == "unknown":
            reason = rule.reason or NOT_CHECKED_REASON
            groups["unknown-reason"].append(format_reason_key(rule.name, reason))
        for item in rule.violations:
            groups["violation"].append(_format_violation(rule.name, item.cause, item.agent))
    return _normalize_groups(
        (format_prefix(kind, run.name), names) for kind, names in groups.items()
    )


def _normalize_groups(groups: Iterable[tuple[str, list[str]]]) -> RowNames:
    return {prefix: tuple(dict.fromkeys(names)) for prefix, names in groups if names}
