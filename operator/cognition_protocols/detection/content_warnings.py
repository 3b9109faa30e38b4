"""Warns about missing content and invalid timestamps, which limit what detection can find."""

from cognition_protocols.base.codes import CodedWarning, get_code, has_code, replace_text
from cognition_protocols.detection.ambiguous_calls import (
    find_candidates_by_agent,
    find_unrecorded_agents,
    has_only_model_calls,
)
from cognition_protocols.detection.conversation import read_conversation
from cognition_protocols.detection.dialects import find_tool_specs
from cognition_protocols.detection.skills import get_skill_uses
from cognition_protocols.session import Session
from cognition_protocols.session.model import is_in_future

_REMEDY = "turn on content capture in the agents' instrumentation"
NO_SYSTEM_PROMPT = CodedWarning(
    "SystemPromptMissing", "no system prompt was recorded, so listed skills cannot be seen"
)


def find_content_warnings(session: Session) -> list[str]:
    """Return warnings about wrong times, and about missing content that may hide a protocol."""
    warnings = _find_time_warnings(session)
    missing = describe_missing_content(session)
    # The trace reader may have added the same warning already, naming the setting to change.
    if missing and not has_code(session.warnings, get_code(missing)):
        warnings.append(replace_text(missing, f"{missing}; {_REMEDY}"))
    if candidates := session.derive(find_candidates_by_agent):
        example = min(set().union(*candidates.values()))[:200]
        warnings.append(
            CodedWarning(
                "ListingUnknown",
                f"skills such as {example!r} appear to be listed in an unknown layout, so listed "
                "and unused skills are unknown; declare the listing in a harness file "
                "(--harness, or COGNITION_PROTOCOLS_HARNESS_FILE)",
            )
        )
    if not any(call.input for call in session.llm_calls):
        return warnings
    kinds = {use.kind for use in get_skill_uses(session)}
    lacks_system_prompt = (
        "enabled" not in kinds and not session.derive(read_conversation).has_system_prompt
    )
    if lacks_system_prompt and not has_code(session.warnings, "SystemPromptMissing"):
        warnings.append(NO_SYSTEM_PROMPT)
    if "attempted" in kinds and has_only_model_calls(session):
        warnings.append(
            CodedWarning(
                "OnlyModelCalls",
                "only model calls were recorded, so skills that were asked for count as attempted; "
                "instrument the agents' framework as well as the model's client",
            )
        )
    return warnings


def _find_time_warnings(session: Session) -> list[str]:
    if session.derive(Session.find_misdated_calls):
        return [
            CodedWarning(
                "TimesInvalid",
                "a call's time is in the future or over a year from the other calls, "
                "so the session's "
                "start ignores it and its duration is unknown; check the recording host's clock",
            )
        ]
    if is_in_future(session.start or 0):
        return [
            CodedWarning(
                "TimesInvalid",
                "the session's start time is in the future; check the recording host's clock",
            )
        ]
    return []


def is_activation_observable(session: Session) -> bool:
    """Return whether any skill activation would have been recorded with the skill's name."""
    has_content = any(call.input for call in (*session.llm_calls, *session.tool_calls))
    has_unknown_listing = bool(session.derive(find_candidates_by_agent))
    return has_content and not has_unknown_listing and not session.derive(find_unrecorded_agents)


def describe_missing_content(session: Session) -> str:
    """Return a warning that names the content missing from ``session``, or an empty string."""
    has_prompts = any(call.input for call in session.llm_calls)
    has_arguments = any(call.input for call in session.tool_calls)
    if not has_prompts and not has_arguments:
        return CodedWarning(
            "ContentMissing", "no prompt or tool content was recorded, so protocols cannot be seen"
        )
    if not has_prompts:
        return CodedWarning(
            "PromptsMissing", "no prompt was recorded, so listed skills cannot be seen"
        )
    tool_specs = (find_tool_specs(call.name, session.declarations) for call in session.tool_calls)
    if not has_arguments and any(tool.action != "other" for tools in tool_specs for tool in tools):
        return CodedWarning(
            "ToolArgumentsMissing", "no tool arguments were recorded, so activations may be missed"
        )
    return ""
