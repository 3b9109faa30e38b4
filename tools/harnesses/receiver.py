"""Appends the spans and log records that arrive over OTLP/HTTP to a file, as OTLP/JSON lines."""

import base64
import json
import sys
from pathlib import Path

from aiohttp import web
from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tools.harnesses.harness import OTLP_PORT

_SIGNALS = {"traces": ExportTraceServiceRequest, "logs": ExportLogsServiceRequest}


def create_app(path: Path) -> web.Application:
    async def receive(request: web.Request) -> web.Response:
        body, is_json = await request.read(), request.content_type == "application/json"
        if message := _SIGNALS.get(request.match_info["signal"]):
            export = json.loads(body) if is_json else _to_otlp_json(message.FromString(body))
            with path.open("a") as file:
                print(json.dumps(export), file=file)
        return web.Response(body=b"{}" if is_json else b"", content_type=request.content_type)

    app = web.Application(client_max_size=2**28)
    app.router.add_post("/v1/{signal}", receive)
    return app


def _to_otlp_json(message) -> dict:
    # OTLP/JSON departs from protobuf's JSON in two ways: ids in hex, and enums as numbers.
    def convert_ids_to_hex(fields: dict) -> dict:
        ids = fields.keys() & {"traceId", "spanId", "parentSpanId"}
        return fields | {key: base64.b64decode(fields[key]).hex() for key in ids}

    return json.loads(
        MessageToJson(message, use_integers_for_enums=True), object_hook=convert_ids_to_hex
    )


if __name__ == "__main__":
    web.run_app(create_app(Path(sys.argv[1])), host="127.0.0.1", port=OTLP_PORT)
