"""The attribute conventions."""

from cognition_protocols.traces.spans.conventions.adk import ADK
from cognition_protocols.traces.spans.conventions.any_agent import ANY_AGENT
from cognition_protocols.traces.spans.conventions.claude_code import CLAUDE_CODE
from cognition_protocols.traces.spans.conventions.codex import CODEX
from cognition_protocols.traces.spans.conventions.copilot import COPILOT_CLI
from cognition_protocols.traces.spans.conventions.gemini_cli import GEMINI_CLI
from cognition_protocols.traces.spans.conventions.genai import GENAI
from cognition_protocols.traces.spans.conventions.ioa_observe import IOA_OBSERVE
from cognition_protocols.traces.spans.conventions.laminar import LAMINAR, OPENHANDS
from cognition_protocols.traces.spans.conventions.langfuse import LANGFUSE
from cognition_protocols.traces.spans.conventions.langsmith import LANGSMITH
from cognition_protocols.traces.spans.conventions.mlflow import MLFLOW
from cognition_protocols.traces.spans.conventions.monocle import MONOCLE
from cognition_protocols.traces.spans.conventions.opencode import OPENCODE
from cognition_protocols.traces.spans.conventions.openinference import OPENINFERENCE
from cognition_protocols.traces.spans.conventions.openllmetry import OPENLLMETRY
from cognition_protocols.traces.spans.conventions.strands import STRANDS
from cognition_protocols.traces.spans.conventions.vercel import VERCEL

#: A span may mix these conventions, so every attribute lookup tries all of them, in this order.
#: Those before GENAI also write GenAI attributes, with a narrower meaning. LANGFUSE is last, since
#: its server derives its attributes from the others.
SHARED_CONVENTIONS = (LANGSMITH, OPENINFERENCE, ADK, IOA_OBSERVE, OPENLLMETRY, GENAI, LANGFUSE)
#: Program-specific conventions, which translate their spans into GenAI attributes.
_PROGRAMS = (
    *(CLAUDE_CODE, CODEX, COPILOT_CLI, GEMINI_CLI, OPENCODE),
    *(VERCEL, ANY_AGENT, MONOCLE, STRANDS, MLFLOW),
)
#: A span belongs to the first convention that recognizes its kind. LangSmith and OpenInference come
#: first, because their span processors rewrite other programs' spans.
CONVENTIONS = (*SHARED_CONVENTIONS[:2], *_PROGRAMS, OPENHANDS, *SHARED_CONVENTIONS[2:], LAMINAR)
CONVENTIONS_BY_NAME = {convention.name: convention for convention in CONVENTIONS}

#: Session id attributes, best first. With both, a conversation id is only a thread of the session.
SESSION_ATTRIBUTES = (
    "session.id",
    "execution.id",
    "gen_ai.conversation.id",
    "gcp.vertex.agent.session_id",
    "traceloop.association.properties.session_id",
    "traceloop.association.properties.thread_id",
    "langsmith.metadata.session_id",
    "langsmith.metadata.thread_id",
    "langsmith.metadata.conversation_id",
    "langfuse.session.id",
    "ai.telemetry.metadata.sessionId",
    "scope.agentic.session",
    "lmnr.association.properties.session_id",
)
