"""Detects a protocol that is distributed as agent skills."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from operator import attrgetter
from typing import Any

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.detection.ambiguous_calls import (
    build_ambiguity_warnings,
    find_ambiguous_calls,
    find_candidates_by_agent,
    find_unrecognized_calls,
    find_unrecorded_agents,
    has_only_model_calls,
)
from cognition_protocols.detection.conversation import read_conversation
from cognition_protocols.detection.detector import Evidence, ProtocolDetector, ProtocolFinding
from cognition_protocols.detection.dialects import find_tool_specs
from cognition_protocols.detection.implicit_activations import find_implicit_uses
from cognition_protocols.detection.skill_calls import (
    SkillCallCollector,
    get_listed_skills,
    read_skill_calls,
    read_skill_directories,
)
from cognition_protocols.detection.tool_payloads import parse_tool_input, read_tool_inputs
from cognition_protocols.detection.usage import SkillUse
from cognition_protocols.session import LLMCall, Session, ToolCall, parse_context
from cognition_protocols.session.prompts import ToolRequest

DEFINITION = "definition"


class SkillProtocolDetector(ProtocolDetector):
    """Finds the protocol whose skills have a name that starts with one of ``prefixes``."""

    def __init__(self, name: str, *prefixes: str) -> None:
        if not prefixes or not all(prefixes):
            raise ValueError(f"protocol {name!r} needs at least one skill prefix, and none empty")
        self.name = name
        self.prefixes = prefixes

    def owns(self, skill: str) -> bool:
        """Return whether ``skill`` belongs to this protocol. A bare prefix (``vote-``) does not."""
        return skill.startswith(self.prefixes) and (
            skill[-1].isalnum() or skill not in self.prefixes
        )

    def detect(self, context: Mapping[str, Any]) -> ProtocolFinding:
        finding = ProtocolFinding(self.name)
        session = parse_context(context)
        for use in session.derive(_collect_first_uses):
            if not self.owns(use.skill):
                continue
            finding.evidence.append(
                Evidence(
                    kind=use.kind,
                    agent=use.agent,
                    skill=use.skill,
                    span_id=use.span_id,
                    rule=use.rule,
                )
            )
            if use.kind != "attempted":
                _add_skill(finding.enabled_by_agent, use)
            if use.kind == "activated":
                _add_skill(finding.activated_by_agent, use)
        finding.enabled = bool(finding.enabled_by_agent)
        finding.activated = bool(finding.activated_by_agent)
        listings = {item.rule for item in finding.evidence if item.kind == "enabled"}
        if listings:
            finding.enabled_evidence = DEFINITION if listings == {DEFINITION} else "system_prompt"
        elif finding.activated:
            finding.enabled_evidence = "activation"
        self._add_uncertain_agents(finding, session)
        return finding

    def _add_uncertain_agents(self, finding: ProtocolFinding, session: Session) -> None:
        used = finding.activated_by_agent
        ambiguous_calls = [
            call
            for call in (
                *find_unrecognized_calls(session, self.prefixes, self.owns),
                *find_ambiguous_calls(session),
            )
            if self.owns(call.skill) and call.skill not in used.get(call.agent, ())
        ]
        finding.warnings = build_ambiguity_warnings(ambiguous_calls, self.name)
        uncertain = {call.agent for call in ambiguous_calls}
        if finding.evidence:
            uncertain |= session.derive(find_unrecorded_agents) & {
                e.agent for e in finding.evidence
            }
        if has_only_model_calls(session):
            uncertain |= {e.agent for e in finding.evidence if e.kind == "attempted"}
        uncertain |= {
            agent
            for agent, candidates in session.derive(find_candidates_by_agent).items()
            if any(map(self.owns, candidates))
        }
        if pending := [u for u in session.derive(find_pending_requests) if self.owns(u.skill)]:
            uncertain |= {use.agent for use in pending}
            if not used:
                finding.warnings.append(
                    CodedWarning(
                        "UseUncertain",
                        "the recording ends before the result of a request for a skill, "
                        f"so {self.name} may have been used",
                    )
                )
        finding.agents_uncertain = sorted(uncertain - used.keys())


def _add_skill(by_agent: dict[str, list[str]], use: SkillUse) -> None:
    skills = by_agent.setdefault(use.agent, [])
    if use.skill not in skills:
        skills.append(use.skill)


def get_skill_uses(session: Session) -> Sequence[SkillUse]:
    """Return all skill uses in ``session``, sorted by time.

    Each tool call gives one use. A use that prompts repeat appears once per agent.
    """
    return session.derive(_collect_uses)


def _collect_uses(session: Session) -> list[SkillUse]:
    prompt_uses = session.derive(read_conversation).uses
    tool_uses = session.derive(read_skill_calls).uses
    inferred = _deduplicate_uses(
        [
            *_iter_defined_uses(session),
            *prompt_uses,
            *session.derive(_find_unanswered_requests),
        ]
    )
    inferred += _deduplicate_uses(list(find_implicit_uses(session, [*inferred, *tool_uses])))
    return sorted([*inferred, *tool_uses], key=attrgetter("time"))


def _collect_first_uses(session: Session) -> list[SkillUse]:
    # A protocol owns a skill whichever plugin it comes from.
    return _deduplicate_uses(
        [replace(use, plugin="") if use.plugin else use for use in get_skill_uses(session)]
    )


def _deduplicate_uses(uses: Sequence[SkillUse]) -> list[SkillUse]:
    first_uses: dict[tuple[str, ...], SkillUse] = {}
    for use in uses:
        first_uses.setdefault((use.kind, use.agent, use.qualified_name, use.rule), use)
    return list(first_uses.values())


def _iter_defined_uses(session: Session) -> Iterator[SkillUse]:
    """Yield defined skills. A recorded prompt takes precedence: definitions can change later."""
    agents_with_system_prompt = session.derive(read_conversation).agents_with_system_prompt
    for agent, skills in session.defined_skills.items():
        if agent not in agents_with_system_prompt:
            for skill in skills:
                yield SkillUse("enabled", agent, skill, "", DEFINITION, session.start or 0.0)


def _find_unanswered_requests(session: Session) -> list[SkillUse]:
    """Return skill requests without a tool call: middleware that blocks a call leaves no span."""
    requests = _list_own_requests(session)
    if not (unmatched := _find_unmatched_requests(session, requests)):
        return []
    collector = SkillCallCollector(
        get_listed_skills(session), session.derive(read_skill_directories)
    )
    uses: list[SkillUse] = []
    seen = set()
    # The matched requests are added too, since they set the shell's directory and files.
    for index, (call, (name, arguments)) in enumerate(requests):
        if not find_tool_specs(name, session.declarations):
            continue
        if (key := (call.agent, name, str(arguments))) in seen and index in unmatched:
            continue
        seen.add(key)
        if request := parse_tool_input(name, arguments, session.declarations):
            collector.requested.clear()
            collector.add(call, request)
            uses += collector.requested if index in unmatched else ()
    executed = {(u.agent, u.skill, u.rule) for u in session.derive(read_skill_calls).requested}
    return [
        replace(use, kind="attempted")
        for use in uses
        if (use.agent, use.skill, use.rule) not in executed
    ]


def _find_unmatched_requests(
    session: Session, requests: Sequence[tuple[LLMCall, ToolRequest]]
) -> set[int]:
    """Return the index of each request for a known tool that differs from its next call."""
    calls: dict[tuple[str, str], deque[ToolCall]] = defaultdict(deque)
    for tool_call in session.derive(read_tool_inputs):
        calls[tool_call.agent, tool_call.name].append(tool_call)
    unmatched = set()
    for index, (call, (name, arguments)) in enumerate(requests):
        if (remaining := calls.get((call.agent, name))) and remaining[0].arguments == arguments:
            remaining.popleft()
        elif find_tool_specs(name, session.declarations):
            unmatched.add(index)
    return unmatched


def _list_own_requests(session: Session) -> list[tuple[LLMCall, ToolRequest]]:
    """List tool requests, except those that a prompt replays from another session or agent."""
    conversation = session.derive(read_conversation)
    if has_only_model_calls(session):
        return conversation.requests
    # If the agent's responses are recorded, they contain all of its own requests.
    agents_with_gaps = {call.agent for call in session.llm_calls if not call.output}
    prompted = [item for item in conversation.requests if item[0].agent in agents_with_gaps]
    return conversation.new_requests + prompted


def find_pending_requests(session: Session) -> list[SkillUse]:
    """Return the skill requests at which an agent's recording ends, as when it awaits approval."""
    if has_only_model_calls(session) or not (uses := session.derive(_find_unanswered_requests)):
        return []
    last_calls = {call.agent: call for call in session.llm_calls}
    last_tool_starts = {call.agent: call.start for call in session.tool_calls}
    final_requests = {
        (call.span_id, call.start, request.name)
        for call, request in session.derive(read_conversation).new_requests
        if call is last_calls[call.agent] and last_tool_starts.get(call.agent, 0) <= call.start
    }
    return [use for use in uses if (use.span_id, use.time, use.rule) in final_requests]
