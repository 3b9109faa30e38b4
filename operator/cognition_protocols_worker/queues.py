"""The name of the platform's input queue."""

from cognition_protocols.messaging.settings import QueueSettings

NEW_SESSION_TO_COGNITION_PROTOCOLS_Q: str = QueueSettings.model_fields["input_queue"].default
