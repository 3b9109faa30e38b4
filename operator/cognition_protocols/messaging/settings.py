"""Settings for the broker connection, the queue names, and retries and timeouts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, urlsplit

from pydantic import Field, NonNegativeInt, PositiveInt, SecretStr

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import Settings, format_url_host

# The names that the AMQP client accepts, less the length of the dead and delay queues' suffixes.
_QUEUE_NAME_PATTERN = re.compile(r"(?!amq\.)[A-Za-z0-9_.:@#,/+ -]{1,240}")
_DEFAULT_PORTS = {"amqp": 5672, "amqps": 5671}


class BrokerSettings(Settings):
    """The connection to RabbitMQ."""

    url: SecretStr | None = Field(
        None,
        validation_alias="RABBITMQ_URL",
        description="`amqp://user:password@host:port/vhost`. `amqps://` uses TLS, and takes "
        "`?cafile=`, `certfile=` and `keyfile=`.",
    )
    host: str | None = Field(
        None,
        validation_alias="RABBITMQ_HOST",
        description="The broker's host. It is used with the user and password if the URL is "
        "unset or `guest:guest@localhost`.",
    )
    # A string, because Kubernetes sets RABBITMQ_PORT to a URL if a Service is named rabbitmq.
    port: str = Field(
        "5672", validation_alias="RABBITMQ_PORT", description="The port of `RABBITMQ_HOST`."
    )
    vhost: str = Field(
        "/", validation_alias="RABBITMQ_VHOST", description="The RabbitMQ virtual host."
    )
    user: str | None = Field(
        None, validation_alias="RABBITMQ_USER", description="The RabbitMQ user."
    )
    password: SecretStr | None = Field(
        None, validation_alias="RABBITMQ_PASSWORD", description="The user's password."
    )

    def with_url(self, url: str | None) -> Self:
        """Return these settings with ``url``, the value of ``--rabbitmq-url``, if it is set."""
        return self.model_copy(update={"url": SecretStr(url)}) if url else self

    def resolve_url(self) -> tuple[str, str]:
        """Return the connection URL, and a ``host:port`` that is safe to log."""
        url = self.url.get_secret_value().strip() if self.url else ""
        hint = (
            "RABBITMQ_URL must be amqp[s]://user:password@host:port/vhost, "
            "with special characters in the password percent-encoded"
        )
        if (
            self.host
            and self.user
            and self.password
            and (not url or "/guest:guest@localhost" in url)
        ):
            login = f"{quote(self.user, '')}:{quote(self.password.get_secret_value(), '')}"
            url = f"amqp://{login}@{format_url_host(self.host)}:{self.port}/{quote(self.vhost, '')}"
            hint = "RABBITMQ_HOST must be a host name, and RABBITMQ_PORT a number"
        if not url:
            raise InputError(
                "no broker is configured; set RABBITMQ_URL, "
                "or RABBITMQ_HOST, RABBITMQ_USER and RABBITMQ_PASSWORD"
            )
        try:
            parts = urlsplit(url)
            port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        except ValueError:
            raise InputError(hint) from None
        # With an unescaped / ? or # in the password, the parsed host is part of the password.
        is_misparsed = "@" in parts.path + parts.query + parts.fragment
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or is_misparsed:
            raise InputError(hint)
        return url, f"{format_url_host(parts.hostname)}:{port}"


@dataclass(frozen=True)
class Queues:
    input: str
    outputs: Sequence[str] = ()
    feedback: str | None = None

    def __post_init__(self) -> None:
        reply_queues = [*self.outputs, *filter(None, [self.feedback])]
        for name in (self.input, *reply_queues):
            if not _QUEUE_NAME_PATTERN.fullmatch(name):
                raise InputError(
                    f"{name!r} is not a valid queue name: use up to 240 ASCII letters, digits and "
                    "_.:@#/+-, and do not start with amq."
                )
        if self.input in reply_queues:
            raise InputError(f"{self.input!r} is the input queue, and cannot be a reply queue too")

    @property
    def dead(self) -> str:
        return f"{self.input}.dead"

    def get_delay_queue(self, seconds: int) -> str:
        return f"{self.input}.retry.{seconds}s"


class QueueSettings(Settings):
    """What the bridge and the direct worker do with messages."""

    input_queue: str = Field(
        "new_session_to_cognition_protocols",
        description="The queue from which session ids are consumed.",
    )
    output_queue: str = Field(
        "", description="Comma-separated queues that receive each successfully processed message."
    )
    feedback_queue: str = Field(
        "", description="The queue that receives `start`, `complete` and `error` events."
    )
    backoff_limit: NonNegativeInt = Field(
        8, lt=2**31, description="Retries of a message's analysis before it goes to the dead queue."
    )
    timeout_seconds: PositiveInt = Field(
        600, lt=2**31, description="The timeout of one analysis attempt."
    )
    drain_seconds: NonNegativeInt = Field(
        25, description="The grace period after SIGTERM. Unfinished messages are requeued."
    )

    def resolve_queues(
        self, input: str | None, outputs: Sequence[str] | None, feedback: str | None
    ) -> Queues:
        """Return the queue names. Each argument that is set overrides its variable."""
        output_names = self.output_queue if outputs is None else ",".join(outputs)
        return Queues(
            (input or self.input_queue).strip(),
            list(dict.fromkeys(filter(None, map(str.strip, output_names.split(","))))),
            (self.feedback_queue if feedback is None else feedback).strip() or None,
        )


class WorkerSettings(Settings):
    """The direct worker."""

    max_inflight_messages: int | None = Field(
        None,
        validation_alias="MAX_INFLIGHT_MESSAGES",
        description="Maximum concurrent messages, or -1 for one per CPU. It overrides the flag.",
    )
