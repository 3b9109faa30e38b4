"""OpenTelemetry's own conventions for generative AI."""

from cognition_protocols.session.messages import normalize_messages, parse_instructions
from cognition_protocols.session.payloads import JsonObject, to_object
from cognition_protocols.traces.spans.conventions.convention import Convention, build_log_span
from cognition_protocols.traces.spans.model import Kind, Log, Span

# The attributes into which other conventions translate theirs.
OPERATION = "gen_ai.operation.name"
AGENT = "gen_ai.agent.name"
MODEL = "gen_ai.request.model"
PROVIDER = "gen_ai.provider.name"
RESPONSE_ID = "gen_ai.response.id"
INSTRUCTIONS = "gen_ai.system_instructions"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
TOOL = "gen_ai.tool.name"
REQUEST_ID = "gen_ai.tool.call.id"
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE = "gen_ai.usage.cache_write.input_tokens"
REASONING = "gen_ai.usage.reasoning.output_tokens"
TOTAL_TOKENS = "gen_ai.usage.total_tokens"
SKILL = "gen_ai.skill.name"
MCP_METHOD = "mcp.method.name"
ERROR = "error.type"
_AGGREGATED_USAGE = "gen_ai.aggregated_usage"

#: The log record that holds a whole model call.
DETAILS = "gen_ai.client.inference.operation.details"
FETCH_RESPONSE = "fetch_response"
REALTIME_INFERENCE = "realtime_inference"
OPERATIONS = {
    "invoke_agent": Kind.AGENT,
    "chat": Kind.LLM,
    "generate_content": Kind.LLM,
    "text_completion": Kind.LLM,
    REALTIME_INFERENCE: Kind.LLM,
    "execute_tool": Kind.TOOL,
    "load_skill": Kind.TOOL,
    **dict.fromkeys((FETCH_RESPONSE, "invoke_runner", "user_speech"), Kind.OTHER),
    **dict.fromkeys(("create_agent", "invoke_workflow", "execute_task", "plan"), Kind.OTHER),
}


def _classify_span(span: Span) -> Kind | None:
    if operation := span.get_text(OPERATION):
        return OPERATIONS.get(operation)
    if span.name == "cognition.agent.run":
        return Kind.AGENT
    if span.name == DETAILS:
        return Kind.LLM
    return (
        OPERATIONS.get(span.name.partition(" ")[0])
        if span.get_text(MODEL, AGENT, TOOL, SKILL)
        else None
    )


def is_cached_response(span: Span) -> bool:
    return span.get_text("gen_ai.response.cached").lower() == "true"


def parse_log(log: Log) -> Span | None:
    """Convert a details record with token counts to a span. Without, it may be only a request."""
    span = build_log_span(log, DETAILS, to_object(log.body)) if log.name == DETAILS else None
    return span if span and (span.get_text(INPUT_TOKENS) or is_cached_response(span)) else None


def parse_prompt(attributes: JsonObject) -> list[JsonObject]:
    return parse_instructions(attributes.get(INSTRUCTIONS)) + normalize_messages(
        attributes.get(INPUT_MESSAGES)
    )


def parse_completion(attributes: JsonObject) -> list[JsonObject]:
    return normalize_messages(attributes.get(OUTPUT_MESSAGES), "assistant")


GENAI = Convention(
    name="GenAI",
    # Instrumentation that predates the standard variable reads only the deprecated ones.
    capture_setting=(
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT=SPAN_ONLY (for older instrumentation, "
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY or true, "
        "and OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental)"
    ),
    kind=_classify_span,
    parse_log=parse_log,
    get_agent=lambda span: span.get_text(AGENT),
    parse_prompt=lambda span: parse_prompt(span.attributes),
    parse_completion=lambda span: parse_completion(span.attributes),
    input=(ARGUMENTS, INPUT_MESSAGES),
    output=(RESULT, OUTPUT_MESSAGES),
    model=("gen_ai.response.model", MODEL),
    provider=(PROVIDER, "gen_ai.system"),
    # Pydantic AI stores an agent's totals under separate attribute names.
    input_tokens=(INPUT_TOKENS, "gen_ai.usage.prompt_tokens", f"{_AGGREGATED_USAGE}.input_tokens"),
    output_tokens=(
        OUTPUT_TOKENS,
        "gen_ai.usage.completion_tokens",
        f"{_AGGREGATED_USAGE}.output_tokens",
    ),
    cached_tokens=(CACHE_READ,),
    cache_write_tokens=(CACHE_WRITE,),
    reasoning_tokens=(REASONING,),
    total_tokens=(TOTAL_TOKENS,),
)
