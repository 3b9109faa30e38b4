"""An A2A SDK client, and builders of raw A2A JSON-RPC requests."""

from contextlib import asynccontextmanager
from uuid import uuid4

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_data_parts
from a2a.types import SendMessageRequest
from google.protobuf.json_format import ParseDict


@asynccontextmanager
async def open_a2a_client(server, interceptors=None, **config):
    async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
        yield await create_client(
            server.url, ClientConfig(httpx_client=http, **config), interceptors
        )


def make_params(*parts, configuration=None, **fields):
    """Build the parameters of SendMessage. Each string in `parts` becomes a text part."""
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    message = {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": parts, **fields}
    return {"message": message, "configuration": configuration or {}}


def make_a2a_request(*parts, **fields):
    return ParseDict(make_params(*parts, **fields), SendMessageRequest())


def call_rpc(server, method, parameters, headers=None):
    body = {"jsonrpc": "2.0", "id": "1", "method": method, "params": parameters}
    response = server.post("/a2a", json=body, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def get_data_part(message_or_artifact):
    (data,) = get_data_parts(message_or_artifact.parts)
    return data
