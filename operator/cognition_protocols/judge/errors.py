"""Classify the errors of model providers.

The HTTP status is not enough: 429 can mean a rate limit, an exhausted quota or an oversized prompt,
and 400 almost anything. Each rule therefore also matches the providers' error codes or messages.
"""

import re
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import ValidationError

from cognition_protocols.base.errors import JudgeRefused, JudgeUnavailable
from cognition_protocols.judge.prompts import Feature
from cognition_protocols.session.payloads import to_number


@dataclass(frozen=True)
class ErrorCause:
    #: What fails: every request for now, every request until the setup changes, or this request.
    scope: Literal["outage", "setup", "request"]
    #: Completes "the judge at ADDRESS ...". Advice follows a semicolon.
    message: str


INVALID_KEY = ErrorCause("setup", "rejected the key; check LLM_API_KEY")
INVALID_AWS_CREDENTIALS = ErrorCause("setup", "rejected the AWS credentials; renew or correct them")
TIMEOUT = ErrorCause(
    "outage", "did not answer in time; see COGNITION_PROTOCOLS_JUDGE_TIMEOUT_SECONDS"
)
BAD_REQUEST = ErrorCause("request", "refused the request; the log has its reason")
BAD_ARGUMENT = ErrorCause("request", "does not support an argument of the call; the log names it")
_NO_CREDIT = ErrorCause("setup", "has no credit or quota left for this account; see its billing")
_NO_MODEL = ErrorCause("setup", "has no such model; check LLM_MODEL_NAME and LLM_BASE_MODEL_URL")
_UNREACHABLE = ErrorCause(
    "outage", "could not be reached, or is not a chat endpoint; check LLM_BASE_MODEL_URL"
)

_NO_RESPONSE = (None,)
#: HTTP statuses, a regex for the error text, and the cause. The first matching rule wins.
_RULES: list[tuple[Container[int | None], str, ErrorCause]] = [
    (_NO_RESPONSE, r"^[\w ]*(Connect|Transport)\w*Error", _UNREACHABLE),
    (
        _NO_RESPONSE,
        "NoRegionError|must specify a region",
        ErrorCause("setup", "has no region; set AWS_REGION"),
    ),
    (
        _NO_RESPONSE,
        "ProfileNotFound",
        ErrorCause("setup", "has no such AWS profile; check AWS_PROFILE"),
    ),
    (
        _NO_RESPONSE,
        "(No|Partial)CredentialsError|SSOToken|TokenRetrievalError|both aws_access_key_id",
        ErrorCause("setup", "has no AWS credentials; set them, or give the pod a role"),
    ),
    (
        _NO_RESPONSE,
        "DefaultCredentialsError|GoogleAuthError|invalid_grant",
        ErrorCause(
            "setup",
            "has no Google login or project; "
            "set up Application Default Credentials and GOOGLE_CLOUD_PROJECT",
        ),
    ),
    (
        _NO_RESPONSE,
        "ParamValidationError|unexpected keyword argument|^ValueError: `temperature`",
        BAD_ARGUMENT,
    ),
    (
        (400, 403),
        "unsupported_country_region_territory|location is not supported",
        ErrorCause("setup", "is not offered in this country; use another endpoint"),
    ),
    (
        (401, 403),
        "Virtual Network/Firewall|Public access is disabled|IP (address )?(is )?not authorized",
        ErrorCause("setup", "rejects calls from this network; see its network rules"),
    ),
    (
        (403,),
        "(UnrecognizedClient|InvalidSignature|ExpiredToken)Exception",
        INVALID_AWS_CREDENTIALS,
    ),
    ((401,), "", INVALID_KEY),
    (
        (400, 403),
        "api[ _]key[ _](is )?(not valid|invalid|expired)|(incorrect|invalid)[ _]api[ _]key",
        INVALID_KEY,
    ),
    ((402,), "", _NO_CREDIT),
    (
        (400, 403, 429),
        "insufficient_quota|billing_(hard_limit|not_active|error)|credit balance is too low"
        "|reached your (specified )?(workspace )?API usage limits",
        _NO_CREDIT,
    ),
    (
        (413, 429),
        "request too large for",
        ErrorCause(
            "request",
            "has a tokens-per-minute limit below the size of the prompt; raise that rate limit",
        ),
    ),
    (
        (400, 403),
        "content_filter|content_policy_violation|content management policy|invalid_prompt",
        ErrorCause(
            "request", "blocked the prompt with its content filter; see the filter's settings"
        ),
    ),
    (
        (400, 413, 422),
        "context_length_exceeded|maximum context length|exceeds the available context"
        "|(prompt|input) is too long|input token count.{0,20} exceeds|ContextOverflow",
        ErrorCause("request", "cannot fit the prompt; use a model with a larger context size"),
    ),
    (
        (413,),
        "",
        ErrorCause(
            "request",
            "rejected the request as too large; check its size limit, and that of any proxy",
        ),
    ),
    (
        (400,),
        "on-demand throughput",
        ErrorCause(
            "setup",
            "serves this model only through an inference profile; set it in LLM_MODEL_NAME",
        ),
    ),
    ((400,), "model identifier is invalid|invalid model (name|ID)|model_not_found", _NO_MODEL),
    ((404,), "", _NO_MODEL),
    (
        (403,),
        "",
        ErrorCause(
            "setup", "denied access; check that the account may use the model, and any proxy"
        ),
    ),
    ((400, 422), "", BAD_REQUEST),
    ((429,), "", ErrorCause("outage", "is at its rate limit")),
    # Bedrock answers 424 when the model itself has failed.
    ({408, 409, 424, *range(500, 600)}, "", ErrorCause("outage", "is failing or busy")),
]


def classify_error(status: int | None, detail: str, *, connected: bool) -> ErrorCause:
    for statuses, pattern, cause in _RULES:
        if status in statuses and re.search(pattern, detail, re.IGNORECASE):
            return cause
    if status:
        return ErrorCause("setup", "refused the call; check LLM_MODEL_NAME and LLM_BASE_MODEL_URL")
    if connected:
        return _UNREACHABLE
    return ErrorCause("setup", "cannot be set up with these settings; the log has the reason")


#: The words that identify each feature in an error message.
_FEATURE_KEYWORDS: dict[Feature, tuple[str, ...]] = {
    "schema": ("response_format", "schema", "tool"),
    "temperature": ("temperature",),
}
# Google sends the retry delay in the body, not in a Retry-After header.
_RETRY_DELAY = re.compile(r"""retryDelay['"]: ['"]([\d.]{1,20})s""")
# Only this many characters are classified, since later text is likely to echo the prompt.
_CLASSIFIED_LENGTH = 1000


class CallFailed(JudgeUnavailable):
    """A request got no answer."""

    #: Whether the request was sent.
    was_sent = False
    #: The features that may be unsupported. The request may succeed without them.
    unsupported_features: frozenset[Feature] = frozenset()


class Outage(CallFailed):
    """The same request may succeed in a moment."""


class SetupRefused(CallFailed, JudgeRefused):
    """No request can succeed until a setting, a permission or the account changes."""


class RequestRefused(CallFailed, JudgeRefused):
    """The judge rejected one prompt, and may accept others."""


_ERRORS = {"outage": Outage, "setup": SetupRefused, "request": RequestRefused}


@dataclass(frozen=True)
class ProviderError:
    #: The HTTP status; ``None`` if there was no valid response.
    status: int | None
    #: The library's error text. It may contain the key or the prompt.
    detail: str
    #: The seconds that the server asked us to wait.
    retry_after: float
    timed_out: bool
    #: Whether the provider's client could be built.
    connected: bool = True

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        # LangChain wraps the libraries' errors in its own.
        chain = list(_iter_exception_chain(error))
        source = next(filter(_get_http_status, chain), error)
        headers = getattr(getattr(source, "response", None), "headers", None) or {}
        names = [type(exception).__name__ for exception in chain]
        # Pydantic's own message would quote a client's arguments, and the key is one of them.
        message_source = next(
            (exception for exception in chain if not isinstance(exception, ValidationError)), ""
        )
        # OpenAI's SDK leaves the codes out of its message.
        codes = (getattr(source, name, None) for name in ("type", "code", "param"))
        labels = " ".join([*names, *(code for code in codes if isinstance(code, str))])
        detail = f"{labels}: {message_source}"
        delay = _RETRY_DELAY.search(detail)
        return cls(
            status=_get_http_status(source),
            detail=detail,
            retry_after=_parse_retry_after(
                headers.get("retry-after") or (delay[1] if delay else "")
            ),
            timed_out=any("Timeout" in name for name in names),
        )

    @cached_property
    def cause(self) -> ErrorCause:
        if self.timed_out and self.status is None:
            return TIMEOUT
        return classify_error(
            self.status, self.detail[:_CLASSIFIED_LENGTH], connected=self.connected
        )

    @property
    def is_transient(self) -> bool:
        return self.cause.scope == "outage"

    @property
    def is_key_error(self) -> bool:
        return self.cause in (INVALID_KEY, INVALID_AWS_CREDENTIALS)

    @property
    def may_quote_key(self) -> bool:
        """Whether ``detail`` may quote part of a rejected key, which masking would not match."""
        is_access_error = self.status in (401, 403) and re.search("key|token", self.detail, re.I)
        return bool(self.is_key_error or is_access_error)

    @property
    def summary(self) -> str:
        """The cause and the advice, without any text from the server."""
        http = f" (HTTP {self.status})" if self.status else ""
        description, separator, advice = self.cause.message.partition("; ")
        return f"{description}{http}{separator}{advice}"

    def to_exception(self, address: str, features: frozenset[Feature]) -> CallFailed:
        """Return the exception to raise for a request that used ``features``."""
        error = _ERRORS[self.cause.scope](f"the judge at {address} {self.summary}")
        error.was_sent = bool(self.status) or (self.connected and self.is_transient)
        if self.cause in (BAD_REQUEST, BAD_ARGUMENT):
            detail = self.detail.lower()
            named = [
                feature
                for feature in features
                if any(w in detail for w in _FEATURE_KEYWORDS[feature])
            ]
            error.unsupported_features = frozenset(named or features)
        return error


def _iter_exception_chain(error: BaseException) -> Iterator[BaseException]:
    current: BaseException | None = error
    for _ in range(5):
        if current is None:
            return
        yield current
        # Pydantic stores a validator's exception in the error details, not in __cause__.
        details: Any = current.errors() if isinstance(current, ValidationError) else [{}]
        current = details[0].get("ctx", {}).get("error") or current.__cause__


def _get_http_status(error: BaseException) -> int | None:
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # AWS
    else:
        status = getattr(error, "status_code", None) or getattr(error, "code", None)  # Google
    return status if isinstance(status, int) and status >= 300 else None


def _parse_retry_after(retry_after: str) -> float:
    """Convert a Retry-After value, which is seconds or an HTTP date, to seconds from now."""
    date = parsedate_tz(retry_after)
    if date and date[0] <= 9999:
        return mktime_tz(date) - time.time()
    return to_number(retry_after) or 0.0
