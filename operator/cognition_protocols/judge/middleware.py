"""The judge call, the base class of its middleware, and the loading and chaining of middleware.

Unlike a broken detector, broken middleware is never skipped: it may be what redacts the prompt.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Self

from cognition_protocols.base.errors import JudgeRefused, JudgeUnavailable
from cognition_protocols.evaluation import Skip
from cognition_protocols.evaluation.outcomes import format_error
from cognition_protocols.evaluation.questions import Question, TextQuestion
from cognition_protocols.judge.prompts import Feature, Prompt
from cognition_protocols.judge.providers import Reply

__all__ = ["Call", "Handler", "JudgeMiddleware", "Reply"]


@dataclass(frozen=True)
class Call:
    """One request for the answer to a question."""

    question: Question[Any] | TextQuestion
    #: Text of ours to append to the question.
    postscript: str = ""
    #: Features to omit, because the endpoint has rejected them.
    without: frozenset[Feature] = frozenset()
    #: The call is only sent to get the endpoint's token count. Its answer is ignored.
    measuring: bool = False

    @property
    def prompt(self) -> Prompt:
        """The messages, as they would be sent now."""
        question = self.question
        prompt = (
            Prompt.from_question(question)
            if isinstance(question, Question)
            else Prompt.from_text_question(question)
        )
        options = {**prompt.options, "max_tokens": 1} if self.measuring else prompt.options
        return replace(prompt.append_text(self.postscript), options=options, without=self.without)

    def rewritten(self, change: Callable[[str], str]) -> Self:
        """Return a copy with ``change`` applied to every string that may come from the session."""
        question = self.question
        if isinstance(question, Question):
            return replace(
                self, question=replace(question, data=_map_strings(question.data, change))
            )
        instructions, text = change(question.instructions), change(question.text)
        return replace(self, question=replace(question, instructions=instructions, text=text))


def _map_strings(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {
            _map_strings(key, change): _map_strings(value, change) for key, value in data.items()
        }
    if isinstance(data, list | tuple):
        return [_map_strings(item, change) for item in data]
    return change(data) if isinstance(data, str) else data


#: The rest of the chain. Raises ``JudgeUnavailable``.
Handler = Callable[[Call], Reply]


class JudgeMiddleware:
    """Override ``before_call``, ``after_call`` or ``wrap_call``.

    Each analysis of a session gets a new instance, and calls it from one thread at a time.
    """

    #: Set this if the middleware changes prompts or replies. It is part of a verdict's cache key.
    version: str = ""

    def before_call(self, call: Call) -> Call | None:
        """Return a replacement for ``call``, or None to keep it."""
        return None

    def after_call(self, call: Call, reply: Reply) -> Reply | None:
        """Return a replacement for ``reply``, or None to keep it."""
        return None

    def wrap_call(self, call: Call, handler: Handler) -> Reply:
        """For full control: ``handler`` may be called several times, or not at all."""
        call = self.before_call(call) or call
        reply = handler(call)
        return self.after_call(call, reply) or reply


def build_chain(steps: Sequence[JudgeMiddleware], send: Handler) -> Handler:
    """Wrap ``send`` in ``steps``. The first step is outermost: it sees the call first."""
    for step in reversed(steps):
        send = partial(step.wrap_call, handler=send)
    return send


logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "cognition_protocol_judge_middleware"


class InstalledMiddleware:
    @cached_property
    def _entry_points(self) -> list[EntryPoint]:
        return sorted(
            entry_points(group=ENTRY_POINT_GROUP),
            key=lambda entry_point: (entry_point.name, entry_point.value),
        )

    @property
    def names(self) -> list[str]:
        return [entry_point.name for entry_point in self._entry_points]

    def build(self) -> list[JudgeMiddleware]:
        """Return new instances, sorted by entry point name."""
        return [_PluginMiddleware(entry_point) for entry_point in self._entry_points]


class _PluginMiddleware(JudgeMiddleware):
    """Wraps a package's middleware, and converts any failure to an error that names it."""

    def __init__(self, entry_point: EntryPoint) -> None:
        self._name = entry_point.name
        try:
            self._middleware = entry_point.load()()
            if not isinstance(self._middleware, JudgeMiddleware):
                raise TypeError(
                    f"expected a JudgeMiddleware, not {type(self._middleware).__name__}"
                )
        except (Exception, SystemExit) as error:
            raise JudgeRefused(
                f"judge middleware {entry_point.name!r} ({entry_point.value}) "
                f"does not load: {format_error(error)}"
            ) from None
        self.version = (
            f"{entry_point.name} {self._middleware.version}" if self._middleware.version else ""
        )

    def wrap_call(self, call: Call, handler: Handler) -> Reply:
        try:
            reply: object = self._middleware.wrap_call(call, handler)
            if isinstance(reply, Reply):
                return reply
            raise TypeError(f"expected a Reply, not {type(reply).__name__}")
        except JudgeUnavailable, Skip:
            raise
        except (Exception, SystemExit) as error:
            logger.exception("judge middleware %r failed", self._name)
            # The exception's message could quote the prompt, which must not reach a status.
            raise JudgeUnavailable(
                f"judge middleware {self._name!r} failed with {type(error).__name__}; see the log"
            ) from None
