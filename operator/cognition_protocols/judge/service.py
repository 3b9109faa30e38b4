"""The entry point to the judge, which reuses stored verdicts and requests new ones."""

import time
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from threading import Event, Lock
from typing import Any

from pydantic import BaseModel

from cognition_protocols.base.errors import JudgeUnavailable
from cognition_protocols.evaluation import Skip
from cognition_protocols.evaluation.questions import (
    JudgePolicy,
    JudgeSpend,
    Question,
    TextQuestion,
    Verdict,
)
from cognition_protocols.prices import PriceList
lazy from cognition_protocols.judge.builtin_middleware import (
    Budget,
    Redact,
    Retry,
    TruncationCheck,
    sum_dollars,
)
lazy from cognition_protocols.judge.client import JudgeClient, PromptSender
lazy from cognition_protocols.judge.middleware import Call, JudgeMiddleware, build_chain
lazy from cognition_protocols.judge.prompts import compute_prompt_key, hash_parts, read_answer
lazy from cognition_protocols.judge.settings import JudgeSettings


class JudgeRequester:
    def __init__(self, client: PromptSender, spend: JudgeSpend, cancelled: Event) -> None:
        self._client, self._settings, self._cancelled = client, client.settings, cancelled
        self._budget = Budget(client.settings, spend)

    @cached_property
    def _steps(self) -> list[JudgeMiddleware]:
        """The middleware, outermost first. Plugins see every request, after redaction."""
        settings = self._settings
        return [
            Retry(settings, self._cancelled),
            *([Redact()] if settings.judge_redact else []),
            *([TruncationCheck(settings)] if settings.uses_openai_api else []),
            *self._client.middleware.build(),
            self._budget,
        ]

    def compute_verdict_key(self, prompt_key: str) -> str:
        """Return the cache key of a verdict for ``prompt_key`` with this model and middleware."""
        # Always hash temperature 0, even if the model rejects it: stored keys include that value.
        parameters: dict[str, Any] = {"temperature": 0, "redact": self._settings.judge_redact}
        if versions := [step.version for step in self._steps if step.version]:
            parameters["middleware"] = versions
        return hash_parts(self._settings.model, parameters, prompt_key)

    def request_verdict(self, question: Question[Any] | TextQuestion, prompt_key: str) -> Verdict:
        previous_count = len(self._budget.replies)
        handler = build_chain(
            self._steps, lambda call: self._client.send(call.prompt, self._cancelled)
        )
        reply = handler(Call(question))
        billed_replies = self._budget.replies[previous_count:]
        return Verdict(
            key=self.compute_verdict_key(prompt_key),
            prompt_key=prompt_key,
            model=reply.model or self._settings.model,
            # A lone surrogate could not be stored.
            answer=reply.text.encode(errors="replace").decode(),
            prompt_tokens=sum(billed.prompt_tokens for billed in billed_replies),
            completion_tokens=sum(billed.completion_tokens for billed in billed_replies),
            dollars=sum_dollars(billed.dollars for billed in billed_replies),
        )


# How many unused stored verdicts an incomplete run may keep in addition to its own.
_MAX_UNUSED_VERDICTS = 20


class SessionJudge:
    """The judge for one analysis of one session. Its protocols share one budget."""

    def __init__(self, client: PromptSender | None, policy: JudgePolicy) -> None:
        self._policy = policy
        self._spend = JudgeSpend()
        self._cancelled = Event()
        # An evaluator may ask from several threads.
        self._lock = Lock()
        self._requester = (
            JudgeRequester(client, self._spend, self._cancelled)
            if client and policy != "Never"
            else None
        )

    @property
    def spend(self) -> JudgeSpend | None:
        """``None`` if no request was made and no verdict reused."""
        spend = self._spend
        return spend.model_copy() if spend.calls or spend.unanswered or spend.reused else None

    def cancel(self) -> None:
        """Send no further request, and stop waiting to retry."""
        self._cancelled.set()

    def for_protocol(
        self, stored: Sequence[Verdict], on_verdict: Callable[[Verdict], None] | None = None
    ) -> ProtocolJudge:
        return ProtocolJudge(self, stored, on_verdict)

    def get_verdict(
        self, question: Question[Any] | TextQuestion, prompt_key: str, stored: Verdict | None
    ) -> Verdict:
        """Return ``stored`` if the policy allows its reuse, or else request a new verdict."""
        with self._lock:
            if stored and self._is_reusable(stored, question):
                self._spend.reused += 1
                self._spend.model = self._spend.model or stored.model
                return stored
            if self._requester:
                return self._requester.request_verdict(question, prompt_key)
        raise self._build_skip()

    def require(self) -> None:
        if not self._requester:
            raise self._build_skip()

    def _build_skip(self) -> Skip:
        if self._policy == "Never":
            return Skip(
                "the judge is switched off, and no stored verdict matches", code="JudgeDisabled"
            )
        return Skip("no judge is configured", code="JudgeNotConfigured")

    def _is_reusable(self, stored: Verdict, question: Question[Any] | TextQuestion) -> bool:
        if self._requester and (
            self._policy == "Always"
            or stored.key != self._requester.compute_verdict_key(stored.prompt_key)
        ):
            return False
        try:
            if isinstance(question, Question):
                read_answer(stored.answer, question)
        except ValueError:
            return False
        return True


class ProtocolJudge:
    """The ``Judge`` that one evaluator is given."""

    def __init__(
        self,
        session: SessionJudge,
        stored: Sequence[Verdict],
        on_verdict: Callable[[Verdict], None] | None = None,
    ) -> None:
        self._session, self._on_verdict = session, on_verdict
        self._stored = {verdict.prompt_key: verdict for verdict in stored}
        self._results: dict[str, Verdict | Skip | JudgeUnavailable] = {}
        self._lock = Lock()

    def ask[AnswerT: BaseModel](self, question: Question[AnswerT]) -> tuple[AnswerT, Verdict]:
        verdict = self._get_cached_verdict(question)
        return read_answer(verdict.answer, question)[0], verdict

    def ask_text(self, question: TextQuestion) -> tuple[str, Verdict]:
        verdict = self._get_cached_verdict(question)
        return verdict.answer, verdict

    def _get_cached_verdict(self, question: Question[Any] | TextQuestion) -> Verdict:
        self.require()
        key = compute_prompt_key(question)
        with self._lock:
            if key not in self._results:
                try:
                    verdict = self._session.get_verdict(question, key, self._stored.get(key))
                except (Skip, JudgeUnavailable) as error:
                    self._results[key] = copy(error)
                else:
                    self._results[key] = verdict
                    if self._on_verdict:
                        self._on_verdict(verdict)
        result = self._results[key]
        if not isinstance(result, Verdict):
            # Raise a copy: the traceback of a cached exception would keep the session in memory.
            raise copy(result)
        return result

    def require(self) -> None:
        if not self._stored:
            self._session.require()

    @property
    def verdicts(self) -> list[Verdict]:
        """The verdicts that replace the stored ones.

        Only a run in which every question was answered shows which verdicts are obsolete. A metric
        stops at an unanswered question, and stored verdicts may still match its later questions.
        """
        used = [result for result in self._results.values() if isinstance(result, Verdict)]
        if used and len(used) == len(self._results):
            return used
        requested_keys_first = sorted(self._stored, key=lambda key: key not in self._results)
        return merge_verdicts(used, [self._stored[key] for key in requested_keys_first])


def merge_verdicts(used: Sequence[Verdict], stored: Sequence[Verdict]) -> list[Verdict]:
    """Return the verdicts ``used`` by an incomplete run, plus a bounded number of ``stored``."""
    keys = {verdict.prompt_key for verdict in used}
    others = [verdict for verdict in stored if verdict.prompt_key not in keys]
    return [*used, *others][: max(len(stored), len(used) + _MAX_UNUSED_VERDICTS)]


class _Colour(BaseModel, defer_build=True):
    colour: str


_PROBE = Question("Name the colour that the text mentions.", {"text": "A green door."}, _Colour)


class JudgeService:
    """The judge is disabled if ``settings`` is None, or has neither a key nor an endpoint."""

    def __init__(self, settings: JudgeSettings | None, prices: PriceList | None = None) -> None:
        self.client = JudgeClient(settings, prices) if settings and settings.is_configured else None

    @property
    def is_configured(self) -> bool:
        return self.client is not None

    def session(self, policy: JudgePolicy = "IfNeeded") -> SessionJudge:
        return SessionJudge(self.client, policy)

    def probe(self) -> str:
        """Ask one small question and return a status line. Raise ``JudgeUnavailable`` on error."""
        if not self.client:
            return "not configured, so judged metrics are skipped"
        start_time = time.monotonic()
        self.session().for_protocol([]).ask(_PROBE)
        settings = self.client.settings
        seconds = time.monotonic() - start_time
        notes = [f"{settings.model} at {settings.address} answered in {seconds:.1f} s"]
        if refused := sorted(self.client.unsupported_features):
            notes.append(f"it takes no {' and no '.join(refused)}")
        if names := self.client.middleware.names:
            notes.append(f"middleware: {', '.join(names)}")
        return "; ".join(notes)
