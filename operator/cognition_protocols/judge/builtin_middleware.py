"""The built-in judge middleware: the budget, retries, redaction and the truncation check.

The truncation check rejects the answer to a prompt that the endpoint truncated to fit the context.
Ollama truncates silently and reports the token count after truncation. We lack the tokenizer, and a
cache may lower the count, so the count alone proves nothing. If it is suspicious, the prompt is
resent with padding: an unchanged count proves truncation.
"""

import json
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from threading import Event

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from cognition_protocols.base.errors import JudgeBudgetExceeded, JudgeUnavailable
from cognition_protocols.evaluation.questions import JudgeSpend, Question, TextQuestion
from cognition_protocols.judge.client import MAX_WAIT_SECONDS
from cognition_protocols.judge.errors import CallFailed, Outage, RequestRefused
from cognition_protocols.judge.middleware import Call, Handler, JudgeMiddleware
from cognition_protocols.judge.prompts import RETRY_POSTSCRIPT, read_answer
from cognition_protocols.judge.providers import Reply
from cognition_protocols.judge.redaction import Redactor
from cognition_protocols.judge.settings import JudgeSettings

# Allows for both features being rejected, or for the default retries.
_FAILURES_PER_CALL = 3


class Budget(JudgeMiddleware):
    """Enforces the call and token limits. Failed requests have a separate limit.

    An outage is therefore never reported as an exceeded budget. This is the innermost middleware,
    so it counts the requests that others repeat or add, but no reply that they synthesize.
    """

    def __init__(self, settings: JudgeSettings, spend: JudgeSpend) -> None:
        self._settings, self._spend = settings, spend
        #: As reported by the endpoint, or estimated if it reports no count.
        self._input_tokens = 0
        #: Every billed reply.
        self.replies: list[Reply] = []

    def wrap_call(self, call: Call, handler: Handler) -> Reply:
        spend, estimate = self._spend, call.prompt.estimated_tokens
        self._check_limits(estimate)
        try:
            reply = handler(call)
        except CallFailed as error:
            if error.was_sent:
                spend.model = self._settings.model
                spend.unanswered += 1
            raise
        self.replies.append(reply)
        self._input_tokens += reply.prompt_tokens or estimate
        spend.model = self._settings.model
        spend.calls += 1
        spend.prompt_tokens += reply.prompt_tokens
        spend.completion_tokens += reply.completion_tokens
        spend.dollars = sum_dollars([spend.dollars, reply.dollars])
        return reply

    def _check_limits(self, estimate: int) -> None:
        calls, tokens = self._settings.judge_max_calls, self._settings.judge_max_input_tokens
        prefix = "judging this session takes more than"
        if self._spend.calls >= calls:
            raise JudgeBudgetExceeded(
                f"{prefix} {calls:,} calls; raise COGNITION_PROTOCOLS_JUDGE_MAX_CALLS"
            )
        if self._input_tokens + estimate > tokens:
            raise JudgeBudgetExceeded(
                f"{prefix} {tokens:,} input tokens; "
                "raise COGNITION_PROTOCOLS_JUDGE_MAX_INPUT_TOKENS"
            )
        if self._spend.unanswered >= calls * _FAILURES_PER_CALL:
            raise JudgeUnavailable(
                f"the judge at {self._settings.address} has failed "
                f"{self._spend.unanswered:,} requests for this session"
            )


def sum_dollars(dollars: Iterable[float | None]) -> float | None:
    """Return the sum of ``dollars``, or None if any amount is unknown."""
    parts = list(dollars)
    known = [amount for amount in parts if amount is not None]
    return round(sum(known), 10) if len(known) == len(parts) else None


_INITIAL_DELAY_SECONDS = 0.5
#: Finish reasons that are not retried: a retry would cost the same and end the same way.
_PERMANENT_FAILURES = {
    "declined": "declined to answer; use another model for this session",
    "filtered": "blocked the answer with its content filter; see the filter's settings",
    "length": "cut off its answer at a token limit; give the model a larger context or output size",
}


class Retry(JudgeMiddleware):
    """Retries calls. For a ``Question``, it reduces the reply's text to the answer's JSON."""

    def __init__(self, settings: JudgeSettings, cancelled: Event) -> None:
        self._settings, self._cancelled = settings, cancelled
        self._persistent_error: CallFailed | None = None

    def wrap_call(self, call: Call, handler: Handler) -> Reply:
        question, reply = call.question, self._get_complete_reply(call, handler)
        retries_left = self._settings.judge_retries
        while isinstance(question, Question):
            try:
                return replace(reply, text=read_answer(reply.text, question)[1])
            except ValueError as problem:
                reason = self._settings.mask_credentials(str(problem))
            message = f"the judge's answer is unusable: {reason}"
            if not retries_left:
                raise JudgeUnavailable(message)
            retries_left -= 1
            try:
                # At temperature 0, an identical prompt would get the same answer.
                reply = self._get_complete_reply(
                    replace(call, postscript=RETRY_POSTSCRIPT), handler
                )
            except JudgeBudgetExceeded:
                raise JudgeUnavailable(message) from None
        return reply

    def _get_complete_reply(self, call: Call, handler: Handler) -> Reply:
        # Fail fast: the session's other questions would only repeat the same retries.
        if self._persistent_error:
            raise copy(self._persistent_error)
        options = call.question.options if isinstance(call.question, TextQuestion) else {}
        try:
            reply = self.send_with_retries(call, handler)
        except CallFailed as error:
            if not isinstance(error, RequestRefused) and "model" not in options:
                self._persistent_error = copy(error)
            raise
        has_custom_limit = options.keys() & {"max_tokens", "max_completion_tokens"}
        if reply.finish_reason == "length" and (has_custom_limit or _is_json(reply.text)):
            return reply
        if reply.finish_reason in _PERMANENT_FAILURES:
            raise RequestRefused(
                f"the judge at {self._settings.address} {_PERMANENT_FAILURES[reply.finish_reason]}"
            )
        return reply

    def send_with_retries(self, call: Call, handler: Handler) -> Reply:
        """Send ``call``, retrying outages and omitting the features that the endpoint rejects."""

        def sleep(seconds: float) -> None:
            self._cancelled.wait(seconds)

        retrying = Retrying(
            retry=retry_if_exception_type(Outage),
            stop=stop_after_attempt(1 + self._settings.judge_retries),
            wait=wait_random_exponential(
                _INITIAL_DELAY_SECONDS, MAX_WAIT_SECONDS, min=_INITIAL_DELAY_SECONDS / 2
            ),
            sleep=sleep,
            reraise=True,
        )
        while True:
            try:
                return retrying(handler, call)
            except RequestRefused as error:
                if error.unsupported_features <= call.without:
                    raise
                call = replace(call, without=call.without | error.unsupported_features)


def _is_json(text: str) -> bool:
    """Return whether ``text`` is complete JSON. A model may pad it with endless whitespace."""
    try:
        json.loads(text)
    except ValueError, RecursionError:
        return False
    return True


class Redact(JudgeMiddleware):
    def wrap_call(self, call: Call, handler: Handler) -> Reply:
        redaction = Redactor()
        reply = handler(call.rewritten(redaction.redact))
        return replace(reply, text=redaction.restore(reply.text))


_PADDING = "One two three four five six seven eight."
_OLLAMA_FINGERPRINT = "fp_ollama"


class TruncationCheck(JudgeMiddleware):
    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings

    def wrap_call(self, call: Call, handler: Handler) -> Reply:
        reply = handler(call)
        if not _is_possibly_truncated(call, reply):
            return reply
        try:
            padded_reply = handler(
                replace(call, postscript=call.postscript + _PADDING, measuring=True)
            )
        except RequestRefused:
            return reply  # An endpoint that rejects a long prompt does not truncate.
        if padded_reply.prompt_tokens != reply.prompt_tokens:
            return reply
        raise RequestRefused(
            f"the judge at {self._settings.address} read only {reply.prompt_tokens:,} tokens of "
            f"about {call.prompt.estimated_tokens:,}; raise the model's context size, "
            "for Ollama with OLLAMA_CONTEXT_LENGTH"
        )


def _is_possibly_truncated(call: Call, reply: Reply) -> bool:
    """Return whether the token count suggests truncation.

    A gateway may hide Ollama's fingerprint. Both signs are then required, as a check costs a call.
    """
    count = reply.prompt_tokens
    if not count:
        return False
    # Depending on its version, Ollama keeps the context size, one less, or half plus a few tokens.
    matches_context_size = count >= 249 and any((count + 1) % size <= 4 for size in (256, 250))
    is_low = count < call.prompt.estimated_tokens / 2
    if reply.fingerprint == _OLLAMA_FINGERPRINT:
        return matches_context_size or is_low
    return matches_context_size and is_low
