"""OpenAI's Chat Completions API. Its counts include the cache and the reasoning."""

import json
import time

from tools.harnesses.model.exchange import Call, Reply, Request, extract_text

PATH = r"/chat/completions$"
COUNTS = {"cache_read", "reasoning"}


def parse_request(path: str, body: dict) -> Request:
    user_texts = [
        extract_text(turn["content"]) for turn in body["messages"] if turn["role"] == "user"
    ]
    stream, tools = bool(body.get("stream")), bool(body.get("tools"))
    return Request(body, body["model"], stream, tools, "\n".join(user_texts))


def build_response(request: Request, reply: Reply) -> dict:
    action, usage = reply.action, reply.usage
    if isinstance(action, Call):
        function = {"name": action.tool, "arguments": json.dumps(action.arguments)}
        call = {"index": 0, "id": f"call_scripted_{reply.number}", "type": "function"}
        message, reason = (
            {"content": None, "tool_calls": [call | {"function": function}]},
            "tool_calls",
        )
    else:
        message, reason = {"content": action}, "stop"
    return {
        "id": f"chatcmpl-scripted-{reply.number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [
            {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": reason}
        ],
        "usage": {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cache_read},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        },
    }


def generate_events(request: Request, reply: Reply):
    chunk = build_response(request, reply) | {"object": "chat.completion.chunk"}
    usage, (choice,) = chunk.pop("usage"), chunk.pop("choices")
    yield chunk | {"choices": [{"index": 0, "delta": choice.pop("message")}]}
    yield chunk | {"choices": [choice | {"delta": {}}]}
    yield chunk | {"choices": [], "usage": usage}
    yield "[DONE]"
