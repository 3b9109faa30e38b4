"""A session's messages and commands in time order, and the token usage of its segments.

Protocols read a session through this package, so they do not need to know how a harness records
a turn, a script call or a skill use.
"""

from cognition_protocols.activity.events import (
    ActivityEvent,
    ActivityEventKind,
    Turn,
    get_lead_agent,
    get_recorded_turns,
    is_message_log,
    list_dialogue_events,
    list_distinct_turns,
    list_events,
    list_shell_messages,
    normalize_session_text,
)
from cognition_protocols.activity.segments import (
    CallSegment,
    SegmentBoundary,
    are_timestamps_comparable,
    group_calls_by_label,
    segment_model_calls,
)
from cognition_protocols.detection.ambiguous_calls import (
    explain_undetected_use,
    list_unrecorded_commands,
)
from cognition_protocols.detection.delegations import RESPONSE_HEADER, RESPONSE_PREFIX
from cognition_protocols.detection.implicit_activations import MERGE_TOOL, is_merge
from cognition_protocols.detection.skill_calls import get_all_script_calls, get_skill_script_calls
from cognition_protocols.detection.skills import get_skill_uses
from cognition_protocols.detection.tool_payloads import has_succeeded
from cognition_protocols.detection.usage import ScriptCall, SkillUse

__all__ = [
    "MERGE_TOOL",
    "RESPONSE_HEADER",
    "RESPONSE_PREFIX",
    "ActivityEvent",
    "ActivityEventKind",
    "CallSegment",
    "ScriptCall",
    "SegmentBoundary",
    "SkillUse",
    "Turn",
    "are_timestamps_comparable",
    "explain_undetected_use",
    "get_all_script_calls",
    "get_lead_agent",
    "get_recorded_turns",
    "get_skill_script_calls",
    "get_skill_uses",
    "group_calls_by_label",
    "has_succeeded",
    "is_merge",
    "is_message_log",
    "list_dialogue_events",
    "list_distinct_turns",
    "list_events",
    "list_shell_messages",
    "list_unrecorded_commands",
    "normalize_session_text",
    "segment_model_calls",
]
