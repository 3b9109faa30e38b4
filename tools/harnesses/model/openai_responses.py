"""OpenAI's Responses API. Its counts include the cache and the reasoning."""

import json
import time

from tools.harnesses.model.exchange import THOUGHT, Call, Reply, Request, extract_text

PATH = r"/responses$"
COUNTS = {"cache_read", "reasoning"}


def parse_request(path: str, body: dict) -> Request:
    turns = [turn for turn in body["input"] if turn.get("role") == "user" or "recipient" in turn]
    user_texts = [extract_text(turn["content"]) for turn in turns]
    stream, tools = bool(body.get("stream")), bool(body.get("tools"))
    return Request(body, body["model"], stream, tools, "\n".join(user_texts))


def build_response(request: Request, reply: Reply) -> dict:
    summary = [{"type": "summary_text", "text": THOUGHT}]
    thought = {"type": "reasoning", "id": f"rs_scripted_{reply.number}", "summary": summary}
    usage = reply.usage
    return {
        "id": f"resp_scripted_{reply.number}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "completed",
        "model": request.model,
        "output": [thought, _build_output_item(reply) | {"status": "completed"}],
        "parallel_tool_calls": False,
        "tool_choice": "auto",
        "tools": request.body.get("tools", []),
        "instructions": request.body.get("instructions"),
        "usage": {
            "input_tokens": usage.input,
            "input_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.input + usage.output,
        },
    }


def generate_events(request: Request, reply: Reply):
    response = build_response(request, reply)
    opening = {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": response | opening}
    for index, item in enumerate(response["output"]):
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": response}


def _build_output_item(reply: Reply) -> dict:
    action, number = reply.action, reply.number
    if not isinstance(action, Call):
        text = [{"type": "output_text", "text": action, "annotations": []}]
        item = {"type": "message", "id": f"msg_scripted_{number}"}
        return item | {"role": "assistant", "content": text}
    item = {
        "id": f"fc_scripted_{number}",
        "call_id": f"call_scripted_{number}",
        "name": action.tool,
    }
    if isinstance(action.arguments, str):
        item |= {"type": "custom_tool_call", "input": action.arguments}
    else:
        item |= {"type": "function_call", "arguments": json.dumps(action.arguments)}
    return item | ({"namespace": action.namespace} if action.namespace else {})
