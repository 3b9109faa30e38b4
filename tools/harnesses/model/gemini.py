"""Google's Gemini API. Its output token count excludes reasoning tokens."""

import re

from tools.harnesses.model.exchange import THOUGHT, Call, Reply, Request, extract_text

PATH = r"/models/([^/]+):(generateContent|streamGenerateContent)$"
COUNTS = {"cache_read", "reasoning"}


def parse_request(path: str, body: dict) -> Request:
    model, method = re.search(PATH, path).groups()
    user_texts = [
        extract_text(turn["parts"]) for turn in body["contents"] if turn.get("role") == "user"
    ]
    stream, tools = method.startswith("stream"), bool(body.get("tools"))
    return Request(body, model, stream, tools, "\n".join(user_texts))


def build_response(request: Request, reply: Reply) -> dict:
    action, usage = reply.action, reply.usage
    if isinstance(action, Call):
        part = {"functionCall": {"name": action.tool, "args": action.arguments}}
    else:
        part = {"text": action}
    content = {"role": "model", "parts": [{"text": THOUGHT, "thought": True}, part]}
    return {
        "responseId": f"scripted-{reply.number}",
        "modelVersion": request.model,
        "candidates": [{"index": 0, "content": content, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": usage.input,
            "cachedContentTokenCount": usage.cache_read,
            "candidatesTokenCount": usage.output - usage.reasoning,
            "thoughtsTokenCount": usage.reasoning,
            "totalTokenCount": usage.input + usage.output,
        },
    }


def generate_events(request: Request, reply: Reply):
    yield build_response(request, reply)
