"""Describes how each harness lists skills, injects them, and lets an agent use them.

A session does not identify its harness, and may mix several, so every entry applies to every
session. To support another harness, add an entry to ``DIALECTS``.
"""

import re
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from cognition_protocols.base.lazy_loading import defer_regex
from cognition_protocols.session import Declaration, DeclaredListing, DeclaredTool
from cognition_protocols.session.messages import SYSTEM, USER

#: A skill's name, with an optional ``plugin:`` prefix.
SKILL_NAME_PATTERN = r"[\w.:-]++"
#: The rule for a command that the user typed: a skill, or a built-in command of the harness.
HARNESS_COMMAND = "slash_command"


class ListingFormat(Struct, frozen=True):
    """The format of the section of a system prompt that lists skills."""

    rule: str
    #: Regular expressions for the start of the listing, and for an entry (group 1 is the name).
    heading: str
    entry: str
    #: The text that ends the listing, if any.
    closing: str = ""
    #: Whether entries count without the heading, in a message with the system role.
    is_heading_optional: bool = False
    #: The XML element around each entry, where entries are not bullets.
    element: str = ""
    #: A regular expression for an entry that includes the skill's instructions, so is also a use.
    injected_entry: str = ""
    #: Lower-case text that every heading contains. Searching for it is faster than ``heading``.
    keyword: str = "skill"


class InjectionFormat(Struct, frozen=True):
    """The format of skill instructions that the harness inserts without a tool call."""

    rule: str
    role: str
    #: The required prefix of the message, so that a quotation later in it does not match.
    prefix: str
    pattern: str
    #: Whether ``pattern`` captures the skill's directory instead of its name.
    is_path: bool = False


class ToolSpec(Struct, frozen=True):
    name: str
    #: ``code`` runs a program that calls other tools. ``other`` may receive a skill's name without
    #: activating the skill.
    action: Literal[
        "load", "list", "read", "write", "patch", "script", "shell", "code", "delegate", "other"
    ]
    #: The arguments that may hold the skill, path, command line or callee.
    subject_keys: tuple[str, ...] = ()
    #: The arguments that may hold the script, file content, working directory or request.
    detail_keys: tuple[str, ...] = ()
    #: An argument that inverts the action if true, such as ``unload``.
    negating_key: str = ""
    #: An argument and its value, if that value selects this entry among those of the same name.
    selector: tuple[str, str] | None = None
    #: Whether the name also matches after a namespace prefix. An MCP server's ``x_read_file``
    #: differs from ``read_file``, but its ``x_activate_skill`` is unambiguous.
    namespaced: bool = False
    #: Patterns for a shell's complete result, with the groups ``output`` and ``code``.
    result_patterns: tuple[str, ...] = ()
    #: Whether a shell reports the exit code only when it is not 0.
    omits_zero_exit_code: bool = False
    #: Whether a shell keeps its working directory between calls.
    keeps_directory: bool = False
    #: Literal strings that mark a refusal if they are in the first line of a result.
    refusals: tuple[str, ...] = ()


class Dialect(Struct, frozen=True):
    listings: tuple[ListingFormat, ...] = ()
    injections: tuple[InjectionFormat, ...] = ()
    tools: tuple[ToolSpec, ...] = ()


_CODE = r"(?P<code>-?\d{1,10})"
_BOLD_ENTRY = rf"^[ \t]*+[-*][ \t]*+\*\*({SKILL_NAME_PATTERN})\*\*"
# Excludes the bullets of a description, in which more text follows the first word.
_PLAIN_ENTRY = rf"^[ \t]*+- ({SKILL_NAME_PATTERN})(?:(?<=:)(?=\s)|(?= [(-])|[ \t\r]*+$)"
_GEMINI_OPENING = r"(?:<untrusted_context>\n)?"
_DEEP_AGENTS_RESULT = (
    r"(?P<output>.*?)(?:\n\nExit code: -?\d{1,10})?"
    rf"\n?\[Command (?:succeeded|failed) with exit code {_CODE}\]"
    r"(?:\n\[Output was truncated[^\n]{0,80})?\n?"
)
_CLAUDE_CODE_RESULT = rf"(?:Error: )?Exit code {_CODE}(?:\n|\Z)(?P<output>.*)"
_CODEX_RESULTS = (
    rf"Exit code: {_CODE}\n(?:[^\n]*+\n){{0,3}}?Output:\n?(?P<output>.*)",
    rf"(?:[^\n]*+\n){{0,3}}?Process exited with code {_CODE}\n"
    r"(?:[^\n]*+\n){0,3}?Output:\n?(?P<output>.*)",
)
_COPILOT_RESULT = (
    rf"(?P<output>.*?)<(?:shellId: \S{{1,100}} completed|exited) with exit code {_CODE}>\s*+"
)
_PI_RESULT = rf"(?P<output>.*?)(?:\n\n|\A)Command exited with code {_CODE}"
_ANY_RESULTS = (
    *(_DEEP_AGENTS_RESULT, _CLAUDE_CODE_RESULT, *_CODEX_RESULTS),
    *(_COPILOT_RESULT, _PI_RESULT),
)
_NAMED_ELEMENT = rf'<skill name="(?:[^"/\n]*+/)?({SKILL_NAME_PATTERN})">'
_FILE_EDITORS = ("file_editor", "str_replace_editor")

DIALECTS = {
    "MAS-Lab": Dialect(
        listings=(
            ListingFormat(
                "available_skills",
                r"^[ \t]*+#*+ ?Available [Ss]kills:?[ \t\r]*+$",
                _BOLD_ENTRY,
                is_heading_optional=True,
            ),
        ),
        injections=(
            InjectionFormat(
                "pinned", SYSTEM, "", rf'<activated_skill name="({SKILL_NAME_PATTERN})"'
            ),
        ),
        tools=(
            ToolSpec(
                "activate_skill", "load", ("name", "skill"), negating_key="unload", namespaced=True
            ),
            ToolSpec(
                "run_skill_script",
                "script",
                ("skill", "name"),
                ("script", "command"),
                namespaced=True,
            ),
            ToolSpec("read_skill_file", "other", namespaced=True),
            ToolSpec("list_skill_files", "other", namespaced=True),
        ),
    ),
    "Deep Agents and Cognition": Dialect(
        listings=(ListingFormat("available_skills", r"^## Skills System\b", _BOLD_ENTRY),),
        injections=(
            InjectionFormat(
                "pinned", USER, "<skill ", rf'^<skill name="({SKILL_NAME_PATTERN})" path="'
            ),
        ),
        tools=(
            ToolSpec("read_file", "read", ("file_path", "path", "absolute_path")),
            ToolSpec("write_file", "write", ("file_path",), ("content",)),
            ToolSpec("edit_file", "write", ("file_path",)),
            ToolSpec("delete", "write", ("file_path",)),
            ToolSpec("execute", "shell", ("command",), result_patterns=(_DEEP_AGENTS_RESULT,)),
            ToolSpec("task", "delegate", ("subagent_type",), ("prompt", "description")),
            *(ToolSpec(name, "other") for name in ("ls", "glob", "grep")),
        ),
    ),
    "Claude Code": Dialect(
        listings=(
            ListingFormat("skill_listing", "<skill_listing>", _PLAIN_ENTRY, "</skill_listing>"),
            ListingFormat(
                "skill_listing",
                "^The following skills are available for use with the Skill tool:",
                _PLAIN_ENTRY,
                "\n#",
            ),
        ),
        injections=(
            InjectionFormat(
                HARNESS_COMMAND, USER, "<command-", rf"<command-name>/?({SKILL_NAME_PATTERN})<"
            ),
            InjectionFormat(
                "skill_loaded",
                USER,
                "Base directory for this skill:",
                rf"\A[^\n]*[/\\]({SKILL_NAME_PATTERN})[/\\]?\r?$",
                is_path=True,
            ),
            # The reader of its telemetry writes this message for a skill_activated record.
            InjectionFormat(
                "skill_activated",
                USER,
                "<skill_activated ",
                rf'\A<skill_activated name="({SKILL_NAME_PATTERN})"',
            ),
        ),
        tools=(
            # Its telemetry may have only `skill_name`, `full_command` and `bash_command`.
            ToolSpec("Skill", "load", ("skill", "command", "skill_name", "name")),
            ToolSpec("Read", "read", ("file_path",)),
            ToolSpec("Write", "write", ("file_path",), ("content",)),
            ToolSpec("Edit", "write", ("file_path",)),
            ToolSpec("MultiEdit", "write", ("file_path",)),
            ToolSpec("NotebookEdit", "write", ("notebook_path",)),
            ToolSpec(
                "Bash",
                "shell",
                ("command", "full_command", "bash_command"),
                result_patterns=(_CLAUDE_CODE_RESULT,),
                omits_zero_exit_code=True,
                keeps_directory=True,
            ),
            ToolSpec("Task", "delegate", ("subagent_type",), ("prompt",)),
            ToolSpec("Agent", "delegate", ("subagent_type",), ("prompt",)),
        ),
    ),
    "Google ADK": Dialect(
        tools=(
            ToolSpec("list_skills", "list", namespaced=True),
            ToolSpec("load_skill", "load", ("skill_name", "name"), namespaced=True),
            ToolSpec(
                "run_skill_script", "script", ("skill_name",), ("file_path",), namespaced=True
            ),
            ToolSpec(
                "execute_skill_script",
                "script",
                ("skill_name", "name"),
                ("file_path", "script_name"),
                namespaced=True,
            ),
            ToolSpec("load_skill_resource", "other", namespaced=True),
            ToolSpec("unload_skill", "other", namespaced=True),
            ToolSpec("ReadFile", "read", ("path",)),
            ToolSpec("WriteFile", "write", ("path",), ("content",)),
            ToolSpec("EditFile", "write", ("path",)),
            ToolSpec("transfer_to_agent", "delegate", ("agent_name",)),
        ),
    ),
    # ADK, Gemini CLI, opencode, Qwen Code and Strands write this listing too.
    "agentskills.io": Dialect(
        listings=(
            ListingFormat(
                "available_skills_xml",
                r"<available_skills>(?=\s*+<skill>)",
                # opencode 2 loads a skill by the id that precedes its display name.
                rf"<(?:id|(?<!</id>\n    <)name)>\s*+({SKILL_NAME_PATTERN})\s*+</(?:id|name)>",
                "</available_skills>",
                element="skill",
            ),
        ),
    ),
    "Codex CLI": Dialect(
        listings=(
            ListingFormat("skills_instructions", r"^### Available skills\b", _PLAIN_ENTRY, "\n#"),
        ),
        injections=(
            InjectionFormat(
                "named_by_user", USER, "<skill>", rf"<skill>\s*+<name>({SKILL_NAME_PATTERN})<"
            ),
        ),
        tools=(
            # Listed first, because plain-text arguments are a program.
            ToolSpec("exec", "code", ("input", "code")),
            *(
                ToolSpec(
                    name, "shell", ("command", "cmd"), ("workdir",), result_patterns=_CODEX_RESULTS
                )
                for name in ("shell", "shell_command", "exec_command", "local_shell", "exec")
            ),
            ToolSpec("apply_patch", "patch", ("input", "patch", "patchText")),
        ),
    ),
    # Shares activate_skill with MAS-Lab, and read_file with Deep Agents.
    "Gemini CLI": Dialect(
        tools=(
            ToolSpec(
                "run_shell_command",
                "shell",
                ("command",),
                ("dir_path", "directory"),
                result_patterns=(
                    rf"(?>{_GEMINI_OPENING}(?:Command: .*?\n)?Output: )"
                    r"(?P<output>.*?)(?:\nError: \(none\))?"
                    rf"\nExit Code: {_CODE}(?:\n[^\n]{{0,200}}){{0,4}}",
                    rf"{_GEMINI_OPENING}Output: (?P<output>.*?)"
                    r"(?:\nProcess Group PGID: \d{1,10})?(?:\n</untrusted_context>)?",
                ),
                omits_zero_exit_code=True,
            ),
            ToolSpec("replace", "write", ("file_path",)),
            ToolSpec("invoke_agent", "delegate", ("agent_name",), ("prompt",)),
        ),
    ),
    # Shares its shell tool with Gemini CLI, and its agent tool with Claude Code.
    "Qwen Code": Dialect(
        tools=(
            ToolSpec("skill", "load", ("skill", "command")),
            ToolSpec("notebook_edit", "write", ("notebook_path", "file_path")),
        )
    ),
    # Shares its task tool with Deep Agents.
    "opencode": Dialect(
        injections=(
            InjectionFormat(
                "named_by_user",
                USER,
                "<skill_content ",
                rf'\A<skill_content name="({SKILL_NAME_PATTERN})"',
            ),
        ),
        tools=(
            ToolSpec("skill", "load", ("name", "id")),
            ToolSpec("subagent", "delegate", ("agent",), ("prompt", "task")),
            ToolSpec("patch", "patch", ("patchText",)),
            ToolSpec("read", "read", ("filePath", "file_path", "path")),
            ToolSpec("write", "write", ("filePath", "file_path", "path"), ("content",)),
            ToolSpec("edit", "write", ("filePath", "file_path", "path")),
        ),
    ),
    # Shares read, write and edit with opencode, and its shell tool with Codex.
    "Strands": Dialect(
        tools=(
            ToolSpec("skills", "load", ("skill_name",)),
            ToolSpec("file_read", "read", ("path",)),
            ToolSpec("file_write", "write", ("path",), ("content",)),
        ),
    ),
    # Shares skill with Qwen Code, edit with opencode, and the agentskills.io listing.
    "GitHub Copilot CLI": Dialect(
        injections=(
            InjectionFormat(
                "skill_loaded",
                USER,
                "<skill-context ",
                rf'\A<skill-context name="({SKILL_NAME_PATTERN})"',
            ),
        ),
        tools=(
            ToolSpec("view", "read", ("path",)),
            ToolSpec("create", "write", ("path",), ("file_text",)),
            ToolSpec("task", "delegate", ("agent_type",), ("prompt",)),
        ),
    ),
    # Shares its file tools with opencode, and the agentskills.io listing.
    "pi": Dialect(
        injections=(
            InjectionFormat(
                "named_by_user",
                USER,
                "<skill ",
                rf'\A<skill name="({SKILL_NAME_PATTERN})" location="',
            ),
        ),
    ),
    "Terminus": Dialect(tools=(ToolSpec("bash_command", "shell", ("keystrokes",)),)),
    "Muse": Dialect(
        tools=(ToolSpec("read_skill", "load", ("name", "skill", "skill_name"), namespaced=True),),
    ),
    "Agno": Dialect(
        tools=(
            ToolSpec("get_skill_instructions", "load", ("skill_name",)),
            ToolSpec("get_skill_reference", "other"),
        ),
    ),
    "Pydantic AI": Dialect(
        listings=(
            ListingFormat(
                "deferred_capabilities",
                '<pyai:context id="capability:deferred_capabilities">',
                _PLAIN_ENTRY,
                "</pyai:context>",
                keyword="deferred",
            ),
            ListingFormat(
                "deferred_capabilities",
                r'^(?<!">\n)The following capabilities are deferred\b',
                _PLAIN_ENTRY,
                "\n\n",
                keyword="deferred",
            ),
        ),
        tools=(
            ToolSpec("load_capability", "load", ("id",)),
            ToolSpec(
                "run_skill_script",
                "script",
                ("skill_name", "skillName"),
                ("script_name", "scriptName"),
                namespaced=True,
                result_patterns=(rf"(?P<output>.*?)(?:\A|\n\n)Script exited with code {_CODE}",),
            ),
            ToolSpec("read_skill_resource", "other", namespaced=True),
            ToolSpec(
                "run_command",
                "shell",
                ("command",),
                result_patterns=(
                    rf"(?:\[stdout\]\n)?+(?P<output>.*?)\n\[exit code: {_CODE}\][^\n]*+",
                    r"\[stdout\]\n(?P<output>.*)",
                ),
            ),
        ),
    ),
    # Microsoft Agent Framework has agentskills.io's listing, ADK's load_skill, and Pydantic AI's
    # script and resource tools. CrewAI shares load_skill too.
    "CrewAI": Dialect(
        listings=(
            ListingFormat(
                "available_skills_xml",
                "^<available_skills>$",
                _NAMED_ELEMENT,
                "</available_skills>",
                element="skill",
            ),
            ListingFormat(
                "always_on",
                "^<skills>$",
                _NAMED_ELEMENT,
                "</skills>",
                element="skill",
                # A blank line separates the description from the instructions.
                injected_entry=rf"{_NAMED_ELEMENT}\n(?:[^\n<][^\n]*+\n)++\n++(?!</?skill)",
            ),
        ),
        tools=(
            # The loader's name if the agent has another tool called load_skill.
            ToolSpec("load_skill_2", "load", ("skill_name",)),
            *(
                ToolSpec(name.replace(" ", separator), "delegate", ("coworker",), (key,))
                for name, key in (
                    ("delegate work to coworker", "task"),
                    ("ask question to coworker", "question"),
                )
                for separator in " _"
            ),
        ),
    ),
    # Shares its listing with agentskills.io, and its task tool with Deep Agents.
    "OpenHands": Dialect(
        injections=(
            InjectionFormat(
                "keyword_trigger",
                USER,
                "",
                r"<EXTRA_INFO>\s++The following information has been included based on a keyword"
                r"(?:[^\n]*+\n){1,4}?Skill location: [^\n]{0,1000}?"
                r"([\w-]++)(?:[/\\]SKILL)?\.md$",
            ),
            # Instruction files such as AGENTS.md are inserted in the same way, but are not skills.
            InjectionFormat(
                "repo_context",
                SYSTEM,
                "",
                r"^\[BEGIN context from \[(?!(?:agents?|claude|gemini|cursorrules)[\]:])"
                rf"({SKILL_NAME_PATTERN})\]\]$",
            ),
        ),
        tools=(
            ToolSpec("invoke_skill", "load", ("name", "skill_name", "skill"), namespaced=True),
            ToolSpec(
                "terminal",
                "shell",
                ("command",),
                result_patterns=_ANY_RESULTS,
                keeps_directory=True,
            ),
            *(
                ToolSpec(name, "read", ("path",), selector=("command", "view"))
                for name in _FILE_EDITORS
            ),
            *(ToolSpec(name, "write", ("path",), ("file_text",)) for name in _FILE_EDITORS),
        ),
    ),
    # These names do not identify the harness, so a missing exit code does not imply success.
    "Other shells": Dialect(
        tools=tuple(
            ToolSpec(
                name,
                "shell",
                ("command", "cmd"),
                ("workdir",),
                result_patterns=_ANY_RESULTS,
                keeps_directory=True,
            )
            for name in ("bash", "execute_bash", "powershell")
        ),
    ),
}

_LISTINGS = [listing for dialect in DIALECTS.values() for listing in dialect.listings]
INJECTIONS = [injection for dialect in DIALECTS.values() for injection in dialect.injections]
_TOOLS = [tool for dialect in DIALECTS.values() for tool in dialect.tools]
_CODEX_TOOL_NAMES = frozenset(tool.name for tool in DIALECTS["Codex CLI"].tools)

#: The XML elements of a system prompt that quote a file instead of harness text.
QUOTED_ELEMENTS = ("activated_skill", "agent_memory")

#: Match a listing that the harness inserts as a reminder at the start of a user message.
REMINDER_PREFIX = "<system-reminder>"
REMINDER_LISTING = defer_regex(
    rf"^{REMINDER_PREFIX}\s*+(The following skills\b.*?)(?:</system-reminder>|\Z)", re.M | re.S
)

#: Matches the start of a result if the harness, a policy or the user refused the call.
REFUSAL = defer_regex(
    r"\s*+(?:Error\b|<tool_use_error>|\[Operation Cancelled\]"
    r"|Tool '[^'\n]{1,100}' is disabled|Tool call limit exceeded"
    rf"|Skill ['\"]{SKILL_NAME_PATTERN}['\"] (?:not found|is disabled|is gated)"
    r"|Failed to load skill |Action rejected: "
    r"|(?:The t|T)ool (?:call|execution)(?: invocation)?(?: was)? "
    r"(?:blocked|cancelled|denied|interrupted|rejected)"
    r"|Tool '[^'\n]{1,100}' has reached its (?:maximum )?usage limit"
    r"|I tried reusing the same input|You tried to use the tool "
    r"|I encountered an error while trying to use the tool"
    r"|User (?:rejected|declined|denied|cancelled|did not allow)|The user doesn't want)"
)

_QUOTED_NAME = r"""(?:['"`][^'"`\n]{1,200}['"`]|[\w.:/]++-[\w.:/-]++)"""
#: Matches the start of a skill tool's result if the skill or its file could not be loaded.
LOAD_REFUSAL = defer_regex(
    r"\W{0,8}(?:(?:The )?(?:requested )?(?:skill|capability|script)(?: named| with id)?"
    rf"(?::? {_QUOTED_NAME})?(?: is| was)? "
    r"(?:not (?:found|available|installed|loaded|enabled|allowed)"
    r"|unavailable|unknown|disabled|unloaded|ambiguous|(?:does not|doesn't) exist"
    r"|(?:cannot|could not) be|has no (?:file|bundled))"
    r"|(?:Unknown|Invalid|No such) (?:skill|capability)\b"
    r"|No (?:skill|capability) (?:found|named|called|with)"
    r"|(?:Could not|Couldn't|Cannot|Unable to|Failed to) (?:load|find|activate) (?:the )?"
    r"(?:skill|capability))",
    re.IGNORECASE,
)
#: Matches the start of a result that only says that an earlier call loaded the skill.
REPEATED_LOAD = defer_regex(
    rf"\W{{0,8}}(?:Skill|Capability) {_QUOTED_NAME} (?:is|was) already "
    r"(?:active|available|loaded|being loaded)"
)

#: A tool with one of these verbs in its name may receive a skill's name without loading it.
MANAGEMENT_VERB = defer_regex(
    "list|search|find|create|add|save|write|edit|update|delete|remove|install|unload", re.IGNORECASE
)

#: The published skill names of ACCORD and CONCORD.
PUBLISHED_SKILLS = frozenset(
    f"{family}{protocol}-{role}"
    for family in ("", "l9-")
    for protocol in ("accord", "concord")
    for role in ("initiator", "receiver")
)
#: The skill of each protocol script, for a command line that omits the script's directory.
SCRIPT_SKILLS = {
    "concord_initiator.py": "concord-initiator",
    "concordv2.py": "concord-initiator",
    "concord_receiver.py": "concord-receiver",
    "accord_initiator.py": "accord-initiator",
}
#: Maps an installed command and its role argument, if any, to the equivalent protocol script.
PACKAGED_SCRIPTS = {
    ("ioc-accord", ""): "accord_initiator.py",
    ("ioc-concord-initiator", ""): "concord_initiator.py",
    ("ioc-concord-receiver", ""): "concord_receiver.py",
    ("ioc-concord", "initiator"): "concord_initiator.py",
    ("ioc-concord", "receiver"): "concord_receiver.py",
}


@lru_cache(maxsize=16)
def get_listing_formats(declared: tuple[Declaration, ...] = ()) -> tuple[ListingFormat, ...]:
    """Return the built-in listing formats, followed by those in ``declared``."""
    listings = (item for item in declared if isinstance(item, DeclaredListing) and item.entry)
    return (*_LISTINGS, *map(_to_listing_format, listings))


def _to_listing_format(listing: DeclaredListing) -> ListingFormat:
    prefix, _, suffix = map(re.escape, listing.entry.partition("{skill}"))
    # The name is matched lazily, since it may contain the first character of the suffix.
    name = r"([\w.:-]{1,200}?)" if suffix else f"({SKILL_NAME_PATTERN})"
    entry = rf"^[ \t]*+{prefix}{name}{suffix}"
    heading = re.escape(listing.heading)
    return ListingFormat("declared_listing", heading, entry, listing.end, keyword="")


@lru_cache(maxsize=1024)
def find_tool_specs(name: str, declared: tuple[Declaration, ...] = ()) -> tuple[ToolSpec, ...]:
    """Return the entries for tool ``name``. If there are several, the arguments select one."""
    for declared_tool in declared:
        if isinstance(declared_tool, DeclaredTool) and declared_tool.name == name:
            subject = (declared_tool.argument,) if declared_tool.argument else ()
            return (
                ToolSpec(
                    name,
                    declared_tool.action,
                    subject,
                    result_patterns=_ANY_RESULTS,
                    refusals=declared_tool.refusals,
                ),
            )
    # Codex's logs name a tool `<namespace>.<name>`.
    if (unqualified_name := name.rpartition(".")[2]) in _CODEX_TOOL_NAMES:
        name = unqualified_name
    lowercase_name = name.lower()
    # Case matters only for entries that differ in nothing else, such as `task` and `Task`.
    return tuple(tool for tool in _TOOLS if tool.name == name) or tuple(
        tool
        for tool in _TOOLS
        if lowercase_name == tool.name.lower()
        or (
            tool.namespaced
            and lowercase_name.endswith(tuple(separator + tool.name for separator in "_.:/-"))
        )
    )
