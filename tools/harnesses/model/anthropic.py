"""Anthropic's Messages API. Its input token count excludes cached tokens."""

import json

from tools.harnesses.model.exchange import THOUGHT, Call, Reply, Request, extract_text

PATH = r"/messages$"
COUNTS = {"cache_read", "cache_write"}


def parse_request(path: str, body: dict) -> Request:
    user_texts = [
        extract_text(turn["content"]) for turn in body["messages"] if turn["role"] == "user"
    ]
    stream, tools = bool(body.get("stream")), bool(body.get("tools"))
    return Request(body, body["model"], stream, tools, "\n".join(user_texts))


def build_response(request: Request, reply: Reply) -> dict:
    action, usage = reply.action, reply.usage
    if isinstance(action, Call):
        block = {"type": "tool_use", "id": f"toolu_scripted_{reply.number}"}
        block |= {"name": action.tool, "input": action.arguments}
    else:
        block = {"type": "text", "text": action}
    return {
        "id": f"msg_scripted_{reply.number}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": [{"type": "thinking", "thinking": THOUGHT, "signature": "scripted"}, block],
        "stop_reason": "tool_use" if isinstance(action, Call) else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.input - usage.cache_read - usage.cache_write,
            "cache_read_input_tokens": usage.cache_read,
            "cache_creation_input_tokens": usage.cache_write,
            "output_tokens": usage.output,
        },
    }


def generate_events(request: Request, reply: Reply):
    message = build_response(request, reply)
    opening = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message | opening}
    for index, block in enumerate(message["content"]):
        empty, deltas = _split_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _split_block(block: dict) -> tuple[dict, list[dict]]:
    if block["type"] == "tool_use":
        arguments = json.dumps(block["input"])
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
    keys = [key for key in block if key != "type"]
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
