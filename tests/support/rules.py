"""Builds made-up sessions, and checks rules on them."""

import json

import yaml

from cognition_protocols.protocols.rules.checking import CompiledRule
from cognition_protocols.protocols.rules.spec import Rule
from cognition_protocols.session import Session, ToolCall

START = 1_700_000_000


def build_call(name, arguments=None, result="ok", **fields):
    output = result if result is None or isinstance(result, str) else json.dumps(result)
    fields = {"agent": "coder", "input": json.dumps(arguments or {}), "output": output} | fields
    return ToolCall(name=name, **fields)


def build_shell_call(line, exit_code=0, **fields):
    result = f"Exit code {exit_code}\nfailed" if exit_code else "ok"
    return build_call("Bash", {"command": line}, result, **fields)


def build_session(*calls, **fields):
    """Give ``calls`` the span ids t0, t1 and so on, and consecutive times if they have none."""
    for index, call in enumerate(calls):
        call.span_id = f"t{index}"
        if not call.start:
            call.start, call.end = START + 10 * index, START + 10 * index + 1
    return Session("made-up", tool_calls=list(calls), **fields)


def parse_rule(text):
    return Rule.model_validate({"name": "R"} | yaml.safe_load(f"{{{text}}}"))


def check_calls(text, *calls, **fields):
    return check_rule(parse_rule(text), build_session(*calls, **fields)).result


def write_protocol(directory, *rules):
    """Write the protocol `shop`. Each of ``rules`` is the inside of a YAML flow mapping."""
    document = {
        "apiVersion": "protocols.cognition.io/v1alpha1",
        "kind": "CognitionProtocol",
        "metadata": {"name": "shop"},
        "spec": {"rules": [yaml.safe_load(f"{{{text}}}") for text in rules]},
    }
    path = directory / "shop.yaml"
    path.write_text(json.dumps(document))
    return path


def write_refund_logs(directory, passed_count, violated_count):
    """Write chat logs that call `refund`. The first ones call `get_order` before, and score 1."""
    lines = []
    for index in range(passed_count + violated_count):
        has_lookup = index < passed_count
        messages = [{"role": "user", "content": "Refund my order."}]
        for name in ["get_order", "refund"] if has_lookup else ["refund"]:
            function = {"name": name, "arguments": json.dumps({"order_id": index})}
            messages += [
                {"role": "assistant", "tool_calls": [{"id": name, "function": function}]},
                {"role": "tool", "tool_call_id": name, "content": "ok"},
            ]
        log = {"id": f"s{index:03}", "messages": messages, "scores": {"reward": int(has_lookup)}}
        lines.append(json.dumps(log))
    path = directory / "logs.jsonl"
    path.write_text("\n".join(lines))
    return path


def check_rule(rule, session):
    return CompiledRule(rule).check(session)
