"""The interface between metrics and the judge."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from pydantic import BaseModel, Field

from cognition_protocols.base.records import Record

JudgePolicy = Literal["IfNeeded", "Always", "Never"]


@dataclass(frozen=True)
class Question[AnswerT: BaseModel]:
    #: Trusted text only. Text from a session goes into ``data``.
    instructions: str
    #: Any JSON value. The prompt delimits it as data.
    data: Any
    #: The schema of the answer.
    answer: type[AnswerT]
    #: Raises ``ValueError`` for an answer that matches the schema but is unusable.
    check: Callable[[AnswerT], None] | None = None


@dataclass(frozen=True)
class TextQuestion:
    """A complete prompt from a plugin. The answer is the model's unvalidated text."""

    instructions: str
    text: str
    #: Arguments of OpenAI's chat completions, such as ``temperature``.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Distinguishes repeats of the same prompt, so that each gets a separate answer.
    sample: int = 0


class Verdict(Record):
    """One answer of the judge, as it is kept for reuse."""

    #: A hash of the model, its parameters and the rendered prompt.
    key: str
    #: A hash of the rendered prompt alone, which can be computed without a configured judge.
    prompt_key: str
    model: str
    answer: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    dollars: float | None = None


class JudgeSpend(Record):
    """What one analysis asked of the judge. A reused verdict costs no tokens."""

    model: str = ""
    #: Requests that the model answered, including those with invalid answers.
    calls: int = 0
    #: Requests that ended in an error. Written only if there were any.
    unanswered: int = Field(default=0, exclude_if=lambda count: not count)
    reused: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    #: ``None`` if the model has no price, or did not report its tokens.
    dollars: float | None = 0.0


class Judge(Protocol):
    def ask[AnswerT: BaseModel](self, question: Question[AnswerT]) -> tuple[AnswerT, Verdict]:
        """Answer ``question``, reusing a stored verdict if there is one.

        Repeating a question within one evaluation sends no request, and has the same result.

        Raises:
            Skip: no judge is configured.
            JudgeUnavailable: the judge returned no usable answer.
        """
        ...

    def require(self) -> None:
        """Skip a judged metric that needs no question for this session, if there is no judge.

        Otherwise a run without a judge would score only the clear-cut sessions, and bias totals.

        Raises:
            Skip: no judge is configured, and the session has no stored verdicts.
        """
        ...


@runtime_checkable
class TextJudge(Protocol):
    """A judge that accepts raw prompts. A test double of ``Judge`` need not implement this."""

    def ask_text(self, question: TextQuestion) -> tuple[str, Verdict]:
        """Like ``Judge.ask``, for a plugin's ``call_llm``."""
        ...
