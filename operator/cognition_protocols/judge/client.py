"""The judge client, with the concurrency limit and rate-limit state that all sessions share."""

import logging
import time
from dataclasses import replace
from threading import BoundedSemaphore, Event, Lock
from typing import Protocol

from cognition_protocols.base.errors import Error, JudgeUnavailable
from cognition_protocols.judge.errors import CallFailed, ProviderError
from cognition_protocols.judge.middleware import InstalledMiddleware
from cognition_protocols.judge.prompts import Feature, Prompt
from cognition_protocols.judge.providers import ChatModel, Reply, create_model
from cognition_protocols.judge.settings import JudgeSettings
from cognition_protocols.prices import PriceList
from cognition_protocols.session import Usage

logger = logging.getLogger(__name__)

# A longer Retry-After fails the call, so that the analysis is requeued and no thread is blocked.
MAX_WAIT_SECONDS = 60.0
# Caps Retry-After, so that one absurd value cannot disable the judge until a restart.
_MAX_PAUSE_SECONDS = 3600.0


class PromptSender(Protocol):
    """The interface of ``JudgeClient``, and of a worker process's proxy for it."""

    settings: JudgeSettings
    middleware: InstalledMiddleware

    def send(self, prompt: Prompt, cancelled: Event) -> Reply: ...


class JudgeClient:
    def __init__(self, settings: JudgeSettings, prices: PriceList | None = None) -> None:
        self.settings = settings
        self.middleware = InstalledMiddleware()
        #: The features that this model has rejected.
        self.unsupported_features: frozenset[Feature] = frozenset()
        self._prices = prices or PriceList()
        self._semaphore = BoundedSemaphore(settings.judge_concurrency)
        self._connect_lock = Lock()
        self._model: ChatModel | None = None
        #: Retry-After applies to the whole process, not only to the call that received it.
        self._paused_until = 0.0

    def send(self, prompt: Prompt, cancelled: Event) -> Reply:
        """Send ``prompt``. A ``JudgeUnavailable`` message contains no secret or prompt text."""
        self._wait_for_pause(cancelled)
        features, model = prompt.features - self.unsupported_features, None
        try:
            with self._connect_lock:
                model = self._model = self._model or create_model(self.settings)
            with self._semaphore:
                if cancelled.is_set():
                    raise JudgeUnavailable("the analysis ended before the judge request was sent")
                reply = model.complete(prompt, features)
        except Error:
            raise
        except Exception as error:
            provider_error = replace(
                ProviderError.from_exception(error), connected=model is not None
            )
        else:
            # Only a success proves that the server rejected the omitted features. A plugin's
            # free-text prompt proves nothing, since its option values may be invalid.
            if prompt.schema is not None:
                self.unsupported_features |= prompt.without
            return replace(reply, dollars=self._compute_cost(reply))
        # Raise outside the except block, so that the library's exception (with secrets) is not
        # attached as __context__.
        raise self._handle_provider_error(provider_error, features)

    def _compute_cost(self, reply: Reply) -> float | None:
        if not (reply.prompt_tokens and reply.completion_tokens):
            return None
        usage = Usage(reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)
        model = reply.model or self.settings.model
        return self._prices.compute_cost(self.settings.provider, model, usage)

    def _wait_for_pause(self, cancelled: Event) -> None:
        delay = 0.0
        while not cancelled.wait(delay):
            delay = self._paused_until - time.monotonic()
            if delay <= 0:
                return
            if delay > MAX_WAIT_SECONDS:
                raise CallFailed(
                    f"the judge at {self.settings.address} sent Retry-After, of which "
                    f"{delay:.0f} s are left"
                )

    def _handle_provider_error(
        self, provider_error: ProviderError, features: frozenset[Feature]
    ) -> CallFailed:
        if provider_error.is_transient:
            pause = min(provider_error.retry_after, _MAX_PAUSE_SECONDS)
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
        error = provider_error.to_exception(self.settings.address, features)
        if not provider_error.may_quote_key:
            # An unsupported feature is routine: the call is retried without it.
            level = logging.INFO if error.unsupported_features else logging.WARNING
            logger.log(
                level, "judge: %r", self.settings.mask_credentials(provider_error.detail)[:500]
            )
        return error
