"""A recorded session and its calls."""

from cognition_protocols.session.context import parse_context, to_context
from cognition_protocols.session.model import (
    UNKNOWN_AGENT,
    AgentCall,
    Call,
    Declaration,
    DeclaredListing,
    DeclaredTool,
    LLMCall,
    Session,
    ToolCall,
    Usage,
)
from cognition_protocols.session.prompts import PromptMessage

__all__ = [
    "UNKNOWN_AGENT",
    "AgentCall",
    "Call",
    "Declaration",
    "DeclaredListing",
    "DeclaredTool",
    "LLMCall",
    "PromptMessage",
    "Session",
    "ToolCall",
    "Usage",
    "parse_context",
    "to_context",
]
