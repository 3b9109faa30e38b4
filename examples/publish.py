"""Announces a session on the input queue, as the platform does: `publish.py SESSION`."""

import asyncio
import json
import sys

from cognition_protocols.messaging.broker import publish_messages
from cognition_protocols.messaging.settings import BrokerSettings, QueueSettings

message = json.dumps({"session_id": sys.argv[1]}).encode()
asyncio.run(publish_messages(BrokerSettings.load(), QueueSettings.load().input_queue, [message]))
