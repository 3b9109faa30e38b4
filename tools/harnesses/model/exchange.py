"""A request and its reply, independent of the wire format."""

from dataclasses import dataclass
from typing import Any

THOUGHT = "Scripted reasoning."


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    model: str
    stream: bool
    has_tools: bool
    user_text: str
    """The text of the user's turns, without tool results."""


@dataclass(frozen=True)
class Call:
    tool: str
    arguments: dict[str, Any] | str
    """Text only for a free-form tool of the Responses API."""
    namespace: str | None = None
    skill: str | None = None
    """The skill that this call is meant to load."""


@dataclass(frozen=True)
class Usage:
    input: int
    """Includes cache reads and writes."""
    output: int
    """Includes reasoning tokens."""
    cache_read: int
    cache_write: int
    reasoning: int


@dataclass(frozen=True)
class Reply:
    number: int
    action: Call | str
    usage: Usage


def extract_text(content: Any) -> str:
    """The text of a message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", part.get("encrypted_content", "")) for part in content or [])
