"""Extracts skill listings, injected skills and tool requests from the prompts of a session."""

import re
from typing import NamedTuple

from msgspec import Struct, field

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.detection.detector import EvidenceKind
from cognition_protocols.detection.dialects import (
    INJECTIONS,
    QUOTED_ELEMENTS,
    REMINDER_LISTING,
    REMINDER_PREFIX,
)
from cognition_protocols.detection.listings import (
    ListingBlock,
    find_listing_blocks,
    get_qualified_name,
)
from cognition_protocols.detection.usage import SkillUse
from cognition_protocols.session import (
    Call,
    Declaration,
    DeclaredListing,
    LLMCall,
    PromptMessage,
    Session,
)
from cognition_protocols.session.messages import SYSTEM, UNKNOWN, USER
from cognition_protocols.session.prompts import ToolRequest, read_appended_messages, read_messages
lazy from cognition_protocols.detection.unknown_listings import find_candidate_skills

# A flattened prompt labels its turns. The system prompt ends at the first non-system label.
_OTHER_TURN = defer_regex(
    r"^[\[<|#* ]{0,4}(?:user|human|assistant|ai|tool)[*|]{0,2}[:\]>]", re.I | re.M
)
_SYSTEM_TURN = defer_regex(r"[\[<|#*\s]{0,4}(?:system|developer)[*|]{0,2}[:\]>]", re.I)
_QUOTED = defer_regex(rf"(<({'|'.join(QUOTED_ELEMENTS)})\b[^<>\n]*+>).*?(?:</\2>|\Z)", re.DOTALL)

# A cheap filter: most responses are plain text and need no decoding.
_TOOL_REQUEST_HINTS = (
    *("tool_", "tool-", "toolC", "toolU"),
    *("function_call", "functionCall", "shell_call"),
)

# The arguments of `build_skill_use` after `call`.
_UseArguments = tuple[EvidenceKind, str, str, str]


class _ParsedMessage(NamedTuple):
    blocks: list[ListingBlock]
    uses: list[_UseArguments]
    #: The names in what appears to be a listing of an unknown layout.
    candidates: list[str]


class PromptListings(NamedTuple):
    """The listings that a model call's prompt adds to those of the agent's previous call."""

    agent: str
    blocks: list[ListingBlock]
    #: The prompt does not continue the previous call, so ``blocks`` holds all its listings.
    is_new_conversation: bool


class Conversation(Struct):
    uses: list[SkillUse] = field(default_factory=list)
    requests: list[tuple[LLMCall, ToolRequest]] = field(default_factory=list)
    #: The items of ``requests`` that a model call returned. The rest are from prompts.
    new_requests: list[tuple[LLMCall, ToolRequest]] = field(default_factory=list)
    #: By agent, the names in what appears to be a listing of an unknown layout.
    candidates: dict[str, set[str]] = field(default_factory=dict)
    #: The agents whose system prompt was recorded completely.
    agents_with_system_prompt: set[str] = field(default_factory=set)
    #: Whether any call has a system prompt, complete or truncated.
    has_system_prompt: bool = False
    #: One item per model call.
    prompt_listings: list[PromptListings] = field(default_factory=list)


def build_skill_use(
    call: Call, kind: EvidenceKind, name: str, rule: str, path: str = ""
) -> SkillUse:
    plugin, _, skill = get_qualified_name(name).rpartition(":")
    return SkillUse(kind, call.agent, skill, call.span_id, rule, call.start, plugin, path)


def read_conversation(session: Session) -> Conversation:
    conversation = Conversation()
    latest_prompts: dict[str, str] = {}
    parsed_messages: dict[tuple[str, str], _ParsedMessage] = {}
    seen: set[tuple[str, str, str]] = set()
    for call in session.llm_calls:
        messages = read_appended_messages(latest_prompts.get(call.agent, ""), call.input or "")
        latest_prompts[call.agent] = call.input or ""
        first_message = None
        # A call without a recorded prompt keeps the listings of the previous call.
        prompt_listings = PromptListings(
            call.agent, [], messages is None and call.prompt_is_whole and bool(call.input)
        )
        conversation.prompt_listings.append(prompt_listings)
        if messages is None:
            messages = call.messages
            first_message = messages[0] if messages else None
            if any(message.role == SYSTEM for message in messages[:-1]):
                conversation.agents_with_system_prompt.add(call.agent)
        for message in messages:
            role, text, requests = message
            if requests:
                conversation.requests += [(call, request) for request in requests]
            # A message without a role can be the system prompt only if it comes first.
            if role not in (SYSTEM, USER) and not (role == UNKNOWN and message is first_message):
                continue
            if (role, text) not in parsed_messages:
                parsed_messages[role, text] = _parse_message(message, session.declarations)
            blocks, uses, candidates = parsed_messages[role, text]
            prompt_listings.blocks.extend(blocks)
            if (call.agent, role, text) not in seen:
                seen.add((call.agent, role, text))
                if role == SYSTEM or (role == UNKNOWN and _SYSTEM_TURN.match(text)):
                    conversation.has_system_prompt = True
                conversation.uses += [build_skill_use(call, *use) for use in uses]
                if candidates:
                    conversation.candidates.setdefault(call.agent, set()).update(candidates)
        if call.output and any(map(call.output.__contains__, _TOOL_REQUEST_HINTS)):
            response = read_messages(call.output)
            new_requests = [(call, item) for message in response for item in message.requests]
            conversation.requests += new_requests
            conversation.new_requests += new_requests
    return conversation


def _parse_message(message: PromptMessage, declared: tuple[Declaration, ...]) -> _ParsedMessage:
    role, text = message.role, message.text
    blocks: list[ListingBlock] = []
    if role == UNKNOWN:
        text = _OTHER_TURN.split(text, maxsplit=1)[0]
    if role != USER:
        text = _QUOTED.sub(r"\1", text)
        blocks += find_listing_blocks(text, declared, require_heading=role == UNKNOWN)
        if blocks:
            role = SYSTEM
    text = text.lstrip()
    if role == USER and text.startswith(REMINDER_PREFIX):
        for reminder in REMINDER_LISTING.findall(text):
            blocks += find_listing_blocks(reminder, declared, require_heading=True)
    uses: list[_UseArguments] = [
        ("enabled", name, block.rule, "") for block in blocks for name in block.entry_sizes
    ]
    uses += [
        ("activated", name, block.rule, "") for block in blocks for name in block.injected_names
    ]
    for injection in INJECTIONS:
        if injection.role == role and text.startswith(injection.prefix):
            names = re.findall(injection.pattern, text, re.MULTILINE)
            path = text.partition("\n")[0] if injection.is_path else ""
            uses += [("activated", name, injection.rule, path) for name in names]
    is_system = role == SYSTEM or (role == UNKNOWN and _SYSTEM_TURN.match(text))
    if not is_system or any(
        isinstance(item, DeclaredListing) and not item.entry and item.heading in text
        for item in declared
    ):
        return _ParsedMessage(blocks, uses, [])
    # A certain listing identifies the harness, so other lists are the user's own text.
    candidates = [] if any(block.is_certain for block in blocks) else find_candidate_skills(text)
    parsed_names = {name for _, name, *_ in uses}
    return _ParsedMessage(blocks, uses, [name for name in candidates if name not in parsed_names])
