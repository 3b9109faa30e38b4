"""The platform's message formats: the session message, and feedback events."""

import json
import re
from dataclasses import dataclass, fields
from typing import Literal, Self

from cognition_protocols.base.errors import InputError
from cognition_protocols.session.context import MAX_SESSION_ID

# The platform's consumers identify the worker by this name.
_WORKFLOW_NAME = "CognitionProtocolsWorker"
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class InvalidMessage(InputError):
    reason = "InvalidMessage"


class MessageTooLarge(InvalidMessage):
    reason = "MessageTooLarge"


@dataclass(frozen=True)
class QueueMessage:
    session_id: str
    job_id: str | None = None
    workflow_id: str | None = None
    #: Forwarded, but never opened.
    local_file: str | None = None

    @classmethod
    def parse(cls, body: bytes, max_bytes: int) -> Self:
        if len(body) > max_bytes:
            raise MessageTooLarge(
                f"the message has {len(body):,} bytes, and the limit is {max_bytes:,}; "
                "raise COGNITION_PROTOCOLS_MAX_MESSAGE_BYTES to accept it"
            )
        return cls.from_json_value(decode_message(body))

    @classmethod
    def from_json_value(cls, data: object) -> Self:
        """Validate the JSON value ``data`` as a message. Unknown fields are dropped."""
        if not isinstance(data, dict):
            raise InvalidMessage("the message is not a JSON object")
        values = {field.name: data.get(field.name) for field in fields(cls)}
        for name, value in values.items():
            if not isinstance(value, str | None):
                raise InvalidMessage(f"{name} is not a string")
        session_id = values.pop("session_id")
        if not session_id:
            raise InvalidMessage("session_id is missing or empty")
        if len(session_id) > MAX_SESSION_ID:
            raise InvalidMessage(f"session_id is longer than {MAX_SESSION_ID} characters")
        # Neo4j cannot store a lone surrogate, and Kubernetes would silently replace it.
        if _LONE_SURROGATE.search(session_id):
            raise InvalidMessage("session_id contains an unpaired surrogate")
        return cls(session_id, **values)

    def to_json(self) -> str:
        """Serialize all four fields, including nulls. This is also the output message."""
        return json.dumps(vars(self))

    def build_feedback(
        self, event: Literal["start", "complete", "error"], run_id: str, input_queue: str
    ) -> bytes:
        payload = {
            "event": event,
            "session_id": self.session_id,
            "workflow": _WORKFLOW_NAME,
            "workflow_id": self.workflow_id or run_id,
        }
        if event == "start":
            payload |= {"queue_name": input_queue, "input": self.to_json()}
        return json.dumps(payload).encode()


@dataclass(frozen=True)
class Job:
    """The processing of one message, from its ``start`` event to its output or dead letter."""

    message: QueueMessage
    body: bytes
    #: A UUID4 that stays the same through retries.
    run_id: str


def decode_message(body: bytes) -> object:
    try:
        return json.loads(body.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InvalidMessage(f"the message is not UTF-8 (at byte {error.start})") from None
    except ValueError as error:
        raise InvalidMessage(f"the message is not JSON: {error}") from None
    except RecursionError:
        raise InvalidMessage("the message is nested too deeply") from None
