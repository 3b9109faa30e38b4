"""Serves a script in whichever wire format a request's path asks for."""

import json
import re

from aiohttp import web

from tools.harnesses.model import anthropic, gemini, openai_chat, openai_responses
from tools.harnesses.model.script import Script

_FORMATS = (anthropic, gemini, openai_chat, openai_responses)


def create_app(script: Script) -> web.Application:
    async def handle_request(http_request: web.Request) -> web.Response:
        wire_format = next(
            (candidate for candidate in _FORMATS if re.search(candidate.PATH, http_request.path)),
            None,
        )
        if wire_format is None:
            raise web.HTTPNotFound
        request = wire_format.parse_request(http_request.path, await http_request.json())
        reply = script.reply(request, wire_format.COUNTS)
        headers = dict.fromkeys(["request-id", "x-request-id"], f"req_scripted_{reply.number}")
        if not request.stream:
            return web.json_response(wire_format.build_response(request, reply), headers=headers)
        text = "".join(map(_format_event, wire_format.generate_events(request, reply)))
        return web.Response(text=text, content_type="text/event-stream", headers=headers)

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/{path:.*}", handle_request)
    return app


def _format_event(event: dict | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
