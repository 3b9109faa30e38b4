"""A scripted fake of the judge model, behind a real HTTP endpoint on loopback."""

import json
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread
from typing import Any, Self

from cognition_protocols.judge.prompts import DATA_CLOSE_TAG, DATA_OPEN_TAG, SCHEMA_INSTRUCTION

MODEL = "scripted-judge"
PROMPT_TOKENS, COMPLETION_TOKENS = 100, 10
_PLACEHOLDER_TEXT = "A scripted answer. No model read this session."


@dataclass(frozen=True)
class Request:
    path: str
    #: With lower-case names.
    headers: dict[str, str]
    body: dict[str, Any]

    @property
    def system(self) -> str:
        system_texts = (
            message["content"] for message in self.body["messages"] if message["role"] == "system"
        )
        return str(self.body.get("system") or next(system_texts, ""))

    @property
    def user(self) -> str:
        return str(self.body["messages"][-1]["content"])

    @property
    def data(self) -> Any:
        """The session data in the prompt, decoded from JSON."""
        return json.loads(self.user.partition(DATA_OPEN_TAG)[2].partition(DATA_CLOSE_TAG)[0])

    @property
    def schema(self) -> Any:
        return json.loads(self.system.rpartition(SCHEMA_INSTRUCTION)[2])


@dataclass(frozen=True)
class Response:
    #: The model's answer, as text or JSON data; None gives a valid answer. If ``status`` is not
    #: 200, this is the server's error message.
    content: Any = None
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    #: Sent as the whole body, in place of a well-formed reply.
    raw: str | None = None


class ScriptedJudge:
    """Serves OpenAI's chat completions API and Anthropic's messages API inside a ``with`` block.

    Each request gets the next response queued by ``script``, or else the result of ``respond``.
    """

    def __init__(self, respond: Callable[[Request], Response] = lambda _: Response()) -> None:
        self.respond = respond
        self.requests: list[Request] = []
        self._script: deque[Response] = deque()
        self._lock = Lock()

    def __enter__(self) -> Self:
        judge = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                judge._handle_request(self)

            def log_message(self, format: str, *args: Any) -> None:
                """Requests are recorded, not printed."""

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._server.server_port}"

    @property
    def env(self) -> dict[str, str]:
        """The variables that select this server as the judge, overriding the environment."""
        return {
            "LLM_PROVIDER": "openai",
            "LLM_BASE_MODEL_URL_MCE": f"{self.url}/v1",
            "LLM_BASE_MODEL_URL": f"{self.url}/v1",
            "LLM_MODEL_NAME": MODEL,
            "LLM_API_KEY": "scripted-key",
        }

    def script(self, *responses: Response) -> None:
        self._script.extend(responses)

    def _handle_request(self, http: BaseHTTPRequestHandler) -> None:
        body = json.loads(http.rfile.read(int(http.headers["Content-Length"])))
        request = Request(http.path, {k.lower(): v for k, v in http.headers.items()}, body)
        with self._lock:
            self.requests.append(request)
            scripted = self._script.popleft() if self._script else None
        response = scripted or self.respond(request)
        text = (
            json.dumps(_build_response_body(request, response))
            if response.raw is None
            else response.raw
        )
        headers = {"Content-Type": "application/json", **response.headers}
        # A client that timed out has closed the connection.
        with suppress(ConnectionError):
            http.send_response(response.status)
            for name, value in {**headers, "Content-Length": str(len(text.encode()))}.items():
                http.send_header(name, value)
            http.end_headers()
            http.wfile.write(text.encode())


def _build_response_body(request: Request, response: Response) -> dict[str, Any]:
    if response.status != 200:
        error = {"type": "api_error", "message": response.content or "a scripted failure"}
        return {"type": "error", "error": error}
    answer = build_valid_answer(request) if response.content is None else response.content
    text = answer if isinstance(answer, str) else json.dumps(answer)
    common = {"id": "scripted", "model": request.body["model"]}
    if request.path.endswith("/messages"):
        block: dict[str, Any] = {"type": "text", "text": text}
        if (tools := request.body.get("tools")) and isinstance(answer, dict):
            block = {"type": "tool_use", "id": "call", "name": tools[0]["name"], "input": answer}
        return common | {
            "type": "message",
            "role": "assistant",
            "content": [block],
            "stop_reason": "tool_use" if "input" in block else "end_turn",
            "usage": {"input_tokens": PROMPT_TOKENS, "output_tokens": COMPLETION_TOKENS},
        }
    message = {"role": "assistant", "content": text}
    return common | {
        "object": "chat.completion",
        "created": 0,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": PROMPT_TOKENS,
            "completion_tokens": COMPLETION_TOKENS,
            "total_tokens": PROMPT_TOKENS + COMPLETION_TOKENS,
        },
    }


def build_valid_answer(request: Request) -> Any:
    if SCHEMA_INSTRUCTION not in request.system:
        return _PLACEHOLDER_TEXT
    return build_favourable_answer(request.schema, request.data)


def build_favourable_answer(schema: dict[str, Any], data: Any) -> Any:
    """Return a favourable answer to a built-in question, or else any value that fits ``schema``."""
    if schema["title"] == "Stances":
        return {"stances": [{"item": item["item"], "stance": "FOR"} for item in data["items"]]}
    if schema["title"] == "GlossaryHandling":
        terms = [_build_term_handling(term, data["transcript"]) for term in data["terms"]]
        return {"terms": terms, "notes": _PLACEHOLDER_TEXT}
    return _generate_instance(schema, schema.get("$defs", {}))


def _build_term_handling(term: str, transcript: str) -> dict[str, Any]:
    """Build the answer for ``term``. Quotes are verified, so quote the first line with the term."""
    words = term.replace("_", " ").lower()
    lines = (line for line in transcript.splitlines() if words in line.replace("_", " ").lower())
    quote = next(lines, "")
    return {
        "term": term,
        "handling": "sense_qualified" if quote else "absent",
        "evidence": quote,
        "by_agent": quote.partition(" -> ")[0].removeprefix("[") if quote[:1] == "[" else "",
        "influenced_reasoning": bool(quote),
        "influence_evidence": quote,
    }


def _generate_instance(schema: dict[str, Any], definitions: dict[str, Any]) -> Any:
    if "$ref" in schema:
        return _generate_instance(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return _generate_instance(schema["anyOf"][0], definitions)
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        properties = schema.get("properties", {})
        return {
            name: _generate_instance(subschema, definitions)
            for name, subschema in properties.items()
        }
    number = schema.get("maximum", 1)
    by_type = {
        "string": _PLACEHOLDER_TEXT,
        "boolean": True,
        "number": number,
        "integer": number,
        "array": [],
    }
    return by_type.get(schema.get("type", ""))
