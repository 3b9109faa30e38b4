"""Builds the inventory of a session's skills: listings, activations, versions and token cost.

A skill's version is a hash of the text that the agent loaded.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from msgspec import Struct, field

from cognition_protocols.base.codes import has_code
from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.ambiguous_calls import (
    find_agents_without_arguments,
    find_candidates_by_agent,
    find_unrecognized_calls,
    find_unrecorded_agents,
    has_missing_calls,
    has_only_model_calls,
)
from cognition_protocols.detection.conversation import PromptListings, read_conversation
from cognition_protocols.detection.dialects import (
    HARNESS_COMMAND,
    INJECTIONS,
    PUBLISHED_SKILLS,
    REPEATED_LOAD,
    find_tool_specs,
)
from cognition_protocols.detection.listings import ListingBlock, parse_skill_name
from cognition_protocols.detection.skill_calls import read_skill_calls
from cognition_protocols.detection.skills import DEFINITION, find_pending_requests, get_skill_uses
from cognition_protocols.detection.tool_payloads import (
    parse_process_output,
    parse_tool_output,
    read_tool_inputs,
)
from cognition_protocols.detection.usage import SkillResolver, SkillUse
from cognition_protocols.session import LLMCall, Session, ToolCall
from cognition_protocols.session.messages import USER
from cognition_protocols.session.model import TimeRange
from cognition_protocols.session.payloads import decode_payload, to_number

_HASH_LENGTH = 12
_PRINT_COMMAND = defer_regex(r"""\s*cat\s+["']?[^\s;&|<>]*SKILL\.md["']?\s*""")
_LINE_RANGE = defer_regex(r"@@ lines (\d+)-(\d+) of (\d+) @@")
_TRUNCATION_NOTICE = defer_regex(r"(?:[\[(<…]|\.\.\.)[^\n]{0,40}truncated", re.IGNORECASE)
# Claude Code and Pydantic AI only acknowledge the call. The text follows in a message.
_ACKNOWLEDGEMENT = defer_regex(
    r"\s*Launching skill: \S+\s*\Z|.{0,40}Capability '[^']+' (?:loaded|is already)"
)
# What harnesses add to the text, and varies between sessions: paths, line numbers and arguments.
_HARNESS_TEXT = defer_regex(
    r"^(?:Base directory for this skill:|<path>|<skill name=|@@ lines )[^\n]*+"
    r"|^ *+\d++(?:\t|→)"
    r"|^<(system-reminder|skill_files)>.*?(?:</\1>|\Z)"
    r"|^ *+<available_resources>.*?(?:</available_resources>|\Z)"
    r"|^ARGUMENTS: .*",
    re.MULTILINE | re.DOTALL,
)


def find_skill_versions(session: Session) -> dict[str, str]:
    """Return the version of each skill for which ``session`` has exactly one complete text."""
    uses = get_skill_uses(session)
    activations = [use for use in uses if use.kind == "activated"]
    # A recorder may truncate plain text without a marker.
    if not activations or has_code(session.warnings, "ContentTruncated"):
        return {}
    calls: dict[tuple[str, float], list[LLMCall | ToolCall]] = defaultdict(list)
    for tool_call in session.tool_calls:
        calls[tool_call.span_id, tool_call.start].append(tool_call)
    for llm_call in session.llm_calls:
        calls[llm_call.span_id, llm_call.start].append(llm_call)
    resolver, versions = SkillResolver(uses), defaultdict(set)
    for use in activations:
        names, candidates = resolver.resolve(use), calls[use.span_id, use.time]
        if len(names) != 1 or len(candidates) != 1:
            continue
        (name,), (call,) = names, candidates
        texts = (
            [_read_tool_text(call, session)]
            if isinstance(call, ToolCall)
            else _list_injected_texts(call, use)
        )
        for text in texts:
            words = _HARNESS_TEXT.sub("", text).split()
            if words and not _TRUNCATION_NOTICE.search(text):
                digest = hashlib.sha256(" ".join(words).encode(errors="replace"))
                versions[name].add(digest.hexdigest()[:_HASH_LENGTH])
    return {name: hashes.pop() for name, hashes in versions.items() if len(hashes) == 1}


def _read_tool_text(call: ToolCall, session: Session) -> str:
    """Return the skill text that ``call`` loaded, or "" unless it is known to be complete."""
    request = session.derive(read_tool_inputs).get(call)
    if not request or request.tool.action not in ("load", "read", "shell"):
        return ""
    reply = parse_tool_output(call.output)
    if reply.is_truncated or _ACKNOWLEDGEMENT.match(reply.text):
        return ""
    # With `file`, CrewAI returns one of the skill's other files.
    if request.arguments.get("file") or reply.matches_start(REPEATED_LOAD):
        return ""
    if request.tool.action == "shell":
        output = _PRINT_COMMAND.fullmatch(request.subject) and parse_process_output(
            request.tool, reply
        )
        return output.stdout if output and not output.is_truncated and not output.exit_code else ""
    if match := _LINE_RANGE.match(reply.text):
        return reply.text if match[1] == "1" and match[2] == match[3] else ""
    offset, limit = (to_number(request.arguments.get(key)) for key in ("offset", "limit"))
    is_partial = (offset or 0) > 1 or (limit and len(reply.text.splitlines()) >= limit)
    return "" if is_partial else reply.text


def _list_injected_texts(call: LLMCall, use: SkillUse) -> list[str]:
    """Return the messages of a completely recorded prompt that consist of the skill's text."""
    if use.rule == HARNESS_COMMAND or isinstance(decode_payload(call.input), str):
        return []
    return [
        text
        for injection in INJECTIONS
        if injection.rule == use.rule and injection.role == USER and injection.prefix
        for message in call.messages
        if message.role == USER and (text := message.text.lstrip()).startswith(injection.prefix)
        if list(map(parse_skill_name, re.findall(injection.pattern, text, re.MULTILINE)))
        == [use.skill]
    ]


_CHARACTERS_PER_TOKEN = 4
# The names that the Agent Skills format allows.
_VALID_SKILL_NAME = re.compile(r"[a-z0-9][a-z0-9-]*+")


class SkillInventoryEntry(Struct):
    """The usage of one skill. The first four fields are sets of agent names."""

    listed: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    #: The agents whose use of the skill cannot be determined.
    uncertain: set[str] = field(default_factory=set)
    #: The unknown tools that were called with the skill's name.
    unknown_tools: set[str] = field(default_factory=set)
    #: A recorded call may have activated the skill.
    has_ambiguous_call: bool = False
    last_used: float = 0.0
    #: The tokens of the listing entry, summed over model calls. ``None`` if none was recorded.
    listing_tokens: int | None = None


class Inventory(Struct):
    #: By qualified name, such as ``kit:review``.
    skills: dict[str, SkillInventoryEntry]
    #: The agents whose skill listing is known, even if it is empty.
    agents_with_known_listing: set[str]


def build_inventory(session: Session, in_protocol: Callable[[str], bool]) -> Inventory:
    """Build the inventory. A name is a confirmed skill if it is activated or ``in_protocol``."""
    uses = get_skill_uses(session)
    activated_skills = {
        u.skill for u in uses if u.kind == "activated" and u.rule != HARNESS_COMMAND
    }
    skills: dict[str, SkillInventoryEntry] = defaultdict(SkillInventoryEntry)
    _add_listings(
        skills,
        session,
        lambda name: (
            parse_skill_name(name) in activated_skills or in_protocol(parse_skill_name(name))
        ),
    )
    resolver = SkillResolver(uses)
    for use in uses:
        if use.rule == DEFINITION:
            for name in resolver.resolve(use):
                skills[name].listed.add(use.agent)
    agents_with_known_listing = {agent for usage in skills.values() for agent in usage.listed}
    # A call without a listing may be auxiliary, such as a request for a title.
    if not session.derive(has_missing_calls):
        prompted_agents = session.derive(read_conversation).agents_with_system_prompt
        # An agent that loads a skill by name has a listing somewhere, as in a tool's description.
        agents_with_known_listing |= prompted_agents - {
            use.agent for use in uses if use.kind == "activated" and _is_load(session, use)
        }
    candidates_by_agent = session.derive(find_candidates_by_agent)
    agents_with_known_listing -= candidates_by_agent.keys()
    # An unknown harness may also insert or load a skill in an unknown way.
    for agent, candidates in candidates_by_agent.items():
        for name in candidates:
            skills[name].uncertain.add(agent)
    plausible = session.find_plausible_range()
    for use in uses:
        if use.kind == "enabled" or not use.skill:
            continue
        names = resolver.resolve(use)
        # A built-in command such as `/clear` is recorded like a skill command.
        is_skill = (
            any(name in skills for name in names)
            or use.skill in activated_skills
            or in_protocol(use.skill)
        )
        if not is_skill and use.rule == HARNESS_COMMAND:
            continue
        for name in names:
            if len(names) == 1:
                _add_use(skills[name], use, session, plausible)
            elif use.kind == "activated":
                _add_ambiguous_use(skills[name], use)
    for use, _ in session.derive(read_skill_calls).ambiguous:
        for name in resolver.resolve(use):
            _add_ambiguous_use(skills[name], use)
    _add_uncertain_agents(skills, session, in_protocol)
    return Inventory(dict(sorted(skills.items())), agents_with_known_listing)


def _is_load(session: Session, use: SkillUse) -> bool:
    return any(tool.action == "load" for tool in find_tool_specs(use.rule, session.declarations))


def _add_listings(
    skills: dict[str, SkillInventoryEntry], session: Session, is_known: Callable[[str], bool]
) -> None:
    entries: dict[ListingBlock, dict[str, int]] = {}
    # By agent and skill: the entry's size, and the agent's call count when it was listed.
    active_entries: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    call_counts: dict[str, int] = defaultdict(int)
    character_counts: dict[str, int] = defaultdict(int)

    def flush_entries(agent: str, names: Iterable[str]) -> None:
        for name in list(names):
            size, initial_call_count = active_entries[agent].pop(name)
            character_counts[name] += size * (call_counts[agent] - initial_call_count)
            skills[name].listed.add(agent)

    for (agent, blocks, is_new_conversation), is_model_call in _iter_listing_events(session):
        if is_new_conversation:
            flush_entries(agent, active_entries[agent])
        for block in blocks:
            if block not in entries:
                entries[block] = _filter_skill_entries(block, is_known)
            flush_entries(agent, filter(active_entries[agent].__contains__, entries[block]))
            active_entries[agent] |= {
                name: (size, call_counts[agent]) for name, size in entries[block].items()
            }
        call_counts[agent] += is_model_call
    for agent, names in active_entries.items():
        flush_entries(agent, names)
    for name, count in character_counts.items():
        skills[name].listing_tokens = round(count / _CHARACTERS_PER_TOKEN)


def _iter_listing_events(session: Session) -> Iterator[tuple[PromptListings, bool]]:
    """Yield the listings of model calls and listing tools by time, with True for a model call."""
    prompts = zip(session.llm_calls, session.derive(read_conversation).prompt_listings, strict=True)
    events = [(call.start, listings, True) for call, listings in prompts]
    results: dict[str, list[ListingBlock]] = {}
    for call, blocks in session.derive(read_skill_calls).listings:
        events.append(
            (call.start, PromptListings(call.agent, blocks, is_new_conversation=False), False)
        )
    for _, listings, is_model_call in sorted(events, key=itemgetter(0)):
        if not is_model_call:
            results[listings.agent] = list(listings.blocks)
        # Prompts repeat tool results, which are not searched for listings, so add them here.
        if listings.is_new_conversation and (repeated := results.get(listings.agent)):
            listings = listings._replace(blocks=[*listings.blocks, *repeated])
        yield listings, is_model_call


def _filter_skill_entries(block: ListingBlock, is_known: Callable[[str], bool]) -> dict[str, int]:
    """Return the entries of ``block`` that are skills, unlike ``- **Tone**: friendly``."""
    known = set() if block.is_certain else set(filter(is_known, block.entry_sizes))
    return {
        name: size
        for name, size in block.entry_sizes.items()
        if name
        and (
            block.is_certain
            or name in known
            or (
                (block.has_skills_context or known)
                and _VALID_SKILL_NAME.fullmatch(parse_skill_name(name))
            )
        )
    }


def _add_ambiguous_use(usage: SkillInventoryEntry, use: SkillUse) -> None:
    usage.uncertain.add(use.agent)
    usage.has_ambiguous_call = True


def _add_use(
    usage: SkillInventoryEntry, use: SkillUse, session: Session, plausible: TimeRange
) -> None:
    if use.kind == "activated":
        usage.used.add(use.agent)
        if use.time in plausible:
            usage.last_used = max(usage.last_used, use.time)
    elif has_only_model_calls(session) or use.agent in session.derive(
        find_agents_without_arguments
    ):
        usage.uncertain.add(use.agent)
    elif use in session.derive(find_pending_requests):
        _add_ambiguous_use(usage, use)
    else:
        usage.failed.add(use.agent)


def _add_uncertain_agents(
    skills: dict[str, SkillInventoryEntry], session: Session, in_protocol: Callable[[str], bool]
) -> None:
    for usage in skills.values():
        candidate_agents = usage.listed | usage.failed
        usage.uncertain |= candidate_agents & session.derive(find_unrecorded_agents)
    unused = defaultdict(list)
    for name, usage in skills.items():
        if not usage.used:
            unused[parse_skill_name(name)].append(name)
    for name in set(filter(in_protocol, PUBLISHED_SKILLS)) - set(map(parse_skill_name, skills)):
        unused[name].append(name)
    for ambiguous_call in find_unrecognized_calls(session, [""], unused.__contains__):
        for name in unused[ambiguous_call.skill]:
            skills[name].uncertain.add(ambiguous_call.agent)
            skills[name].unknown_tools.add(ambiguous_call.tool)
