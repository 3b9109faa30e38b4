"""Billing details in each convention, and OpenTelemetry's current GenAI conventions."""

import json

import pytest

from cognition_protocols.detection.ambiguous_calls import find_agents_without_arguments
from cognition_protocols.detection.skills import get_skill_uses
from cognition_protocols.intake.chunks import ChunkPacker, unpack_chunk
from cognition_protocols.sandbox.examples.otlp import to_protobuf
from cognition_protocols.session import Usage
from cognition_protocols.storage.sources import decode_session, encode_session
from cognition_protocols.traces.spans.containers import otlp
from cognition_protocols.traces.spans.records import build_sessions
from tests.support.protocols import make_pipeline
from tests.traces.builders import (
    EPOCH,
    build_agent_span,
    build_chat_span,
    build_flat_span,
    build_tool_span,
    to_otlp_attributes,
)

LIFETIMES = {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 30}
GPT_5 = {"gen_ai.request.model": "gpt-5"}


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"gen_ai.response.service_tier": "flex"}, "flex"),
        ({"gen_ai.response.service_tier": "ON_DEMAND_PRIORITY"}, "priority"),
        ({"gen_ai.openai.response.service_tier": "priority"}, "priority"),
        ({"gen_ai.request.service_tier": "priority"}, "priority"),
        ({"openai.request.service_tier": "flex", "openai.response.service_tier": "default"}, ""),
        ({"service_tier": "priority"}, "priority"),
        ({"speed": "fast", "gen_ai.response.service_tier": "standard"}, "fast"),
        ({"llm.invocation_parameters": {"service_tier": "flex"}}, "flex"),
        ({"langfuse.observation.model.parameters": {"service_tier": "flex"}}, "flex"),
        ({"langfuse.observation.usage_details": {"input_priority": 8}}, "priority"),
        ({"gen_ai.usage.input_token_details": {"flex": 8}}, "flex"),
        ({"output.value": {"choices": [], "service_tier": "flex"}}, "flex"),
        ({"mlflow.spanOutputs": {"usage": {"service_tier": "batch"}}}, "batch"),
        ({"ai.response.providerMetadata": {"openai": {"serviceTier": "flex"}}}, "flex"),
        (
            {
                "gen_ai.completion": {
                    "generations": [[{"generation_info": {"service_tier": "flex"}}]]
                }
            },
            "flex",
        ),
        ({"request_data": {"model": "gpt-5", "service_tier": "flex"}}, "flex"),
        ({"lmnr.span.output": {"choices": [], "service_tier": "flex"}}, "flex"),
        # The application's own data is no tier.
        ({"customer.service_tier": "gold", "output.value": {"service_tier": "gold"}}, ""),
        ({"output.value": {"usage": {}, "content": [{"input": {"speed": "fast"}}]}}, ""),
    ],
)
def test_the_service_tier_is_read(read_files, attributes, expected):
    (call,) = read_files([build_chat_span("c", "", attributes)]).only_session.llm_calls
    assert call.service_tier == expected


@pytest.mark.parametrize(
    "attributes",
    [
        {f"gen_ai.usage.cache_creation.{name}": count for name, count in LIFETIMES.items()},
        {"cache_creation_5m_tokens": 10, "cache_creation_1h_tokens": 30},
        {"gen_ai.usage.input_token_details": LIFETIMES},
        {"output.value": {"usage": {"cache_creation": LIFETIMES}}},
        {"metadata.usage_object": {"cache_creation_token_details": LIFETIMES}},
        {
            "gen_ai.usage.cache_write.input_tokens": 40,
            "output.value": {"usage": {"cacheDetails": [{"ttl": "1h", "inputTokens": 30}]}},
        },
        {"ai.response.providerMetadata": {"anthropic": {"usage": {"cache_creation": LIFETIMES}}}},
        {
            "langfuse.observation.usage_details": {
                "input_cache_creation_5m": 10,
                "input_cache_creation_1h": 30,
            }
        },
    ],
)
def test_one_hour_cache_writes_are_read(read_files, attributes):
    session = read_files([build_chat_span("c", "", attributes, tokens=(100, 2))]).only_session
    assert session.llm_calls[0].usage == Usage(100, 2, cache_write=40, cache_write_1h=30)


@pytest.mark.parametrize(
    ("address", "expected"),
    [("openrouter.ai", "openrouter.ai"), ("api.openai.com", ""), ("127.0.0.1", ""), ("proxy", "")],
)
def test_only_another_sellers_address_is_kept(read_files, address, expected):
    attributes = {"server.address": address, "gen_ai.provider.name": "openai"}
    (call,) = read_files([build_chat_span("c", "", attributes)]).only_session.llm_calls
    assert call.server_address == expected


@pytest.mark.parametrize(
    ("lifetimes", "expected"), [(["1h", "1h"], 40), (["1h", "5m"], 0), ([], 0)]
)
def test_the_requests_breakpoints_give_the_cache_lifetime(read_files, lifetimes, expected):
    quoted = json.dumps({"cache_control": {"ttl": "1h"}})
    blocks = [{"text": quoted}] + [{"cache_control": {"ttl": ttl}} for ttl in lifetimes]
    attributes = {"gen_ai.usage.cache_write.input_tokens": 40, "input.value": {"system": blocks}}
    session = read_files([build_chat_span("c", "", attributes, tokens=(100, 2))]).only_session
    assert session.llm_calls[0].usage.cache_write_1h == expected


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ((10, 2), [("second", Usage(10, 2)), ("first", Usage(9, 1))]),
        ((19, 3), [("second", Usage(19, 3))]),
    ],
)
def test_a_fallbacks_first_attempt_counts_once(read_files, tokens, expected):
    iterations = [
        {"type": "message", "model": "first", "input_tokens": 9, "output_tokens": 1},
        {"type": "fallback_message", "model": "second", "input_tokens": 10, "output_tokens": 2},
    ]
    attributes = {"gen_ai.request.model": "first"}
    attributes["output.value"] = {"usage": {"iterations": iterations}}
    calls = read_files([build_chat_span("c", "", attributes, tokens)]).only_session.llm_calls
    assert [(call.model, call.usage) for call in calls] == expected


def test_langfuse_counts_without_details_are_read(read_files):
    observation = {"id": "o", "traceId": "t", "type": "GENERATION", "startTime": EPOCH}
    session = read_files([observation | {"inputUsage": 7, "outputUsage": 3}]).only_session
    assert session.llm_calls[0].usage == Usage(7, 3)


@pytest.mark.parametrize("tokens", [None, (10, 2)])
def test_a_cached_response_is_free(read_files, tokens):
    answer = [{"role": "assistant", "parts": [{"type": "text", "content": "Hello"}]}]
    attributes = GPT_5 | {"gen_ai.response.cached": True, "gen_ai.output.messages": answer}
    spans = [build_chat_span("c1", "", GPT_5), build_chat_span("c2", "", attributes, tokens)]

    counts = make_pipeline().analyze(read_files(spans).only_session).counts

    assert (counts.llm_calls, counts.input_tokens, counts.uncounted_calls) == (2, 10, 0)
    assert counts.dollars == pytest.approx((10 * 1.25 + 2 * 10) / 1e6)


@pytest.mark.parametrize("tokens", [None, (10, 2)])
def test_a_fetched_response_counts_once(read_files, tokens):
    response = {"gen_ai.response.id": "resp_1"}
    fetch = response | {"gen_ai.operation.name": "fetch_response"}
    spans = [build_chat_span("c", "", response, tokens)]
    spans += [build_chat_span(f"f{time}", "", fetch, at=(time, time + 1)) for time in (2, 4)]

    session = read_files(spans).only_session

    assert ([call.usage for call in session.llm_calls], session.warnings) == ([Usage(10, 2)], [])


def test_realtime_inference_is_a_model_call_with_audio_tokens(read_files):
    attributes = {
        "gen_ai.operation.name": "realtime_inference",
        "gen_ai.usage.audio.input_tokens": 6,
        "gen_ai.usage.audio.output_tokens": 1,
    }
    session = read_files([build_chat_span("c", "", attributes)]).only_session
    assert session.llm_calls[0].usage == Usage(10, 2, audio_prompt=6, audio_completion=1)
    assert session.warnings == []


@pytest.mark.parametrize("subagent", ["helper", "lead"])
def test_an_agents_usage_excludes_its_subagents(read_files, subagent):
    def build_usage(tokens):
        return {"gen_ai.usage.input_tokens": tokens, "gen_ai.usage.output_tokens": tokens // 10}

    spans = [
        build_agent_span("a", "", "lead", build_usage(10_000), at=(0, 9)),
        build_tool_span("t", "a", "delegate", at=(1, 2)),
        build_agent_span("b", "t", subagent, build_usage(6000), at=(1, 2)),
    ]
    calls = read_files(spans).only_session.llm_calls
    assert [(c.agent, c.usage.prompt) for c in calls] == [("lead", 10_000), (subagent, 6000)]


@pytest.mark.parametrize(
    ("outer_name", "call_count"),
    [("get-stock", 1), ("mcp__shop__get_stock", 1), ("plan_menu", 2), ("forget-stock", 2)],
)
def test_an_mcp_request_is_part_of_its_tool_call(read_files, outer_name, call_count):
    request = {"mcp.method.name": "tools/call"}
    spans = [
        build_tool_span("tool", "", outer_name, at=(0, 9)),
        build_tool_span("client", "tool", "get-stock", request, at=(1, 8)),
        build_flat_span("http", "client", at=(2, 7)),
        build_tool_span("server", "http", "get-stock", request, at=(3, 6)),
    ]
    assert len(read_files(spans).only_session.tool_calls) == call_count


@pytest.mark.parametrize(
    "result",
    [
        {"locked": True},
        {"value": {"locked": True}},
        {"value": '{"locked": true}'},
        {"parts": [{"type": "text", "content": '{"locked": true}'}]},
        {"value": None, "parts": [{"type": "text", "content": '{"locked": true}'}]},
        {"value": {"locked": True}, "parts": [{"type": "text", "content": "Locked."}]},
    ],
)
def test_a_tool_result_is_unwrapped(read_files, result):
    span = build_tool_span("t", "", "lock", {"gen_ai.tool.call.result": result})
    assert read_files([span]).only_session.tool_calls[0].result == {"locked": True}


@pytest.mark.parametrize("transport", ["json", "protobuf", "intake"])
def test_log_records_keep_their_resource(read_files, transport):
    attributes = {"session.id": "s1", "input_tokens": 5, "output_tokens": 1}
    record = {"timeUnixNano": str(EPOCH * 10**9), "attributes": to_otlp_attributes(attributes)}
    record["body"] = {"stringValue": "claude_code.api_request"}
    resource = {"attributes": to_otlp_attributes({"service.version": "2.1"})}
    request = {"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": [record]}]}]}

    if transport == "intake":
        ((chunk,),) = ChunkPacker().iter_batches(otlp.parse_records(request))
        session = build_sessions(unpack_chunk(chunk.data)[1])["s1"]
    else:
        content = json.dumps(request) if transport == "json" else to_protobuf(request)
        session = read_files(content).only_session

    assert session.resource == {"service.version": "2.1"}


@pytest.mark.parametrize(
    ("tool", "attributes", "expected"),
    [
        ("load_skill", {}, ["activated"]),
        ("load_skill", {"gen_ai.tool.call.arguments": {"name": "accord-lead"}}, ["activated"]),
        ("fetch_playbook", {}, ["activated"]),
        ("execute", {"gen_ai.skill.resource.name": "scripts/accord.py"}, ["activated"]),
        ("load_skill", {"error.type": "NotFound"}, ["attempted"]),
        ("unload_skill", {}, []),
        ("delete_skill", {}, []),
        ("get_skill_reference", {}, []),
    ],
)
def test_the_skill_attribute_shows_a_use_without_content(read_files, tool, attributes, expected):
    span = build_tool_span("t", "", tool, {"gen_ai.skill.name": "accord-lead"} | attributes)
    session = read_files([span]).only_session

    for copy in (session, decode_session(encode_session(session))):
        assert [use.kind for use in get_skill_uses(copy)] == expected
        assert not find_agents_without_arguments(copy)


@pytest.mark.parametrize("skill", ["accord-initiator", "concord-initiator"])
@pytest.mark.parametrize("tool", ["execute", "run_anything"])
def test_a_protocol_without_content_has_an_unknown_outcome(read_files, skill, tool):
    spans = [
        build_tool_span("load", "", "load_skill", {"gen_ai.skill.name": skill}),
        build_tool_span("run", "", tool, at=(2, 3)),
    ]
    result = make_pipeline().analyze(read_files(spans).only_session)

    (protocol,) = (protocol for protocol in result.protocols if protocol.activated)
    assert "does not show whether" in protocol.summary
    assert [metric.name for metric in protocol.metrics if metric.status == "scored"] == []
