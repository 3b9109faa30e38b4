"""A LangSmith run, as returned by its API, SDKs and CLI.

A run is converted to the attributes that LangSmith's OpenTelemetry bridge would have set.
"""

from collections.abc import Iterator

from cognition_protocols.session.payloads import (
    JsonObject,
    get_first_value,
    to_list,
    to_object,
    to_text,
)
from cognition_protocols.traces.spans.containers.fields import (
    add_key_prefix,
    get_timestamp,
    parse_attributes,
)
from cognition_protocols.traces.spill import materialize
from cognition_protocols.traces.values import get_object_list
lazy from cognition_protocols.traces.spans.conventions import genai
lazy from cognition_protocols.traces.spans.model import Span


def can_parse(document: JsonObject) -> bool:
    return "run_type" in document and ("id" in document or "run_id" in document)


def parse_records(run: JsonObject, trace: str = "", parent: str = "") -> Iterator[Span]:
    run_id = to_text(get_first_value(run, "id", "run_id"))
    ancestors = to_list(run.get("parent_run_ids"))
    parent = to_text(run.get("parent_run_id") or next(reversed(ancestors), parent))
    # The dotted order lists a run's ancestors, each as a time that ends in Z and an id.
    root = to_text(run.get("dotted_order")).partition(".")[0].partition("Z")[2]
    trace = to_text(run.get("trace_id")) or root or trace or ("" if parent else run_id)
    yield Span(
        trace=trace,
        id=run_id,
        parent=parent,
        name=to_text(run.get("name")),
        start=get_timestamp(run, "start_time"),
        end=get_timestamp(run, "end_time"),
        attributes=_build_attributes(materialize(run | {"child_runs": None})),
        failed=bool(run.get("error")) or to_text(run.get("status")).lower() == "error",
        status_message=to_text(run.get("error")),
    )
    for child in get_object_list(run, "child_runs"):
        yield from parse_records(child, trace, run_id)


def _build_attributes(run: JsonObject) -> JsonObject:
    extra = parse_attributes(run.get("extra"))
    metadata = parse_attributes(
        extra.get("metadata") or get_first_value(run, "metadata", "custom_metadata")
    )
    usage = to_object(run.get("token_usage")) or run
    # Other run types only inherit the model metadata from their parent.
    model = metadata if to_text(run.get("run_type")).lower() == "llm" else {}
    inputs, outputs = (
        _get_token_details(usage, f"{side}_token_details") for side in ("prompt", "completion")
    )
    return add_key_prefix("langsmith.metadata", {"thread_id": run.get("thread_id")} | metadata) | {
        "langsmith.span.kind": run.get("run_type"),
        "gen_ai.prompt": to_text(run.get("inputs")),
        "gen_ai.completion": to_text(run.get("outputs")),
        genai.MODEL: model.get("ls_model_name"),
        genai.PROVIDER: model.get("ls_provider"),
        "llm.invocation_parameters": {
            key: value
            for key, value in to_object(extra.get("invocation_params")).items()
            if key in ("service_tier", "speed")
        },
        genai.REQUEST_ID: extra.get("tool_call_id"),
        # The server writes 0 for an unreported count.
        genai.INPUT_TOKENS: usage.get("prompt_tokens") or None,
        genai.OUTPUT_TOKENS: usage.get("completion_tokens") or None,
        "gen_ai.usage.input_token_details": inputs,
        "gen_ai.usage.output_token_details": outputs,
        genai.CACHE_WRITE: inputs.get("cache_write"),
    }


def _get_token_details(usage: JsonObject, key: str) -> JsonObject:
    """Return the token details at ``key``. Version 2 of the API wraps them in `raw`."""
    details = parse_attributes(usage.get(key))
    return to_object(details.get("raw")) or details
