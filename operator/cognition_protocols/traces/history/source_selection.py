"""Choose between a conversation's history and its spans, when both were read.

They record the same calls under different ids and agent names, so merging would count calls twice.
"""

from collections import Counter

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.session import Session
from cognition_protocols.session.messages import SYSTEM


def select_source(history: Session, spans: Session) -> Session:
    """Return ``spans`` if it has prompts and strictly more data; otherwise return ``history``."""
    history_calls, span_calls = _count_calls(history), _count_calls(spans)
    has_all_calls = span_calls >= history_calls and len(spans.tool_calls) >= len(history.tool_calls)
    if (
        has_all_calls
        and _has_prompt(spans)
        and (span_calls > history_calls or not _has_prompt(history))
    ):
        return spans
    if missing := (span_calls - history_calls).total():
        history.warnings.append(
            CodedWarning(
                "HistoryIncomplete",
                "the session was read from its history, which lacks model calls that its spans "
                f"record: {missing}; pass the spans alone to see them",
            )
        )
    return history


def _count_calls(session: Session) -> Counter[int]:
    """Count the model calls by input tokens, which identify a call as they grow with each turn."""
    return Counter(call.usage.prompt for call in session.llm_calls if call.usage)


def _has_prompt(session: Session) -> bool:
    return any(message.role == SYSTEM for call in session.llm_calls for message in call.messages)
