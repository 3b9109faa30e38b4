"""Qwen Code."""

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, PROJECT, Harness, Settings
from tools.harnesses.model.exchange import Call, Request


def _build_script_call(skill: str, script: str, arguments: str) -> Call:
    command = f"sh {PROJECT}/.qwen/skills/{skill}/{script} {arguments}"
    return Call("run_shell_command", {"command": command})


def _build_delegation_calls(task: str) -> list[Call]:
    arguments = {"subagent_type": "general-purpose", "description": "Vote", "prompt": task}
    return [Call("agent", arguments | {"run_in_background": False})]


def _answer_side_call(request: Request) -> tuple[str, str] | None:
    system = str(request.body["messages"][0]["content"])
    return ("memory", "Nothing to keep.") if "memory extraction" in system[:200] else None


HARNESS = Harness(
    name="qwen-code",
    title="Qwen Code",
    installer="npm",
    packages=("@qwen-code/qwen-code",),
    skills=".qwen/skills",
    command=("qwen", "--yolo", "--prompt"),
    resume=("qwen", "--yolo", "--continue", "--prompt"),
    tracing=Settings(
        {
            "QWEN_TELEMETRY_ENABLED": "true",
            "QWEN_TELEMETRY_LOG_PROMPTS": "true",
            "QWEN_TELEMETRY_INCLUDE_SENSITIVE_SPAN_ATTRIBUTES": "true",
            "QWEN_TELEMETRY_OTLP_PROTOCOL": "http",
            "QWEN_TELEMETRY_OTLP_ENDPOINT": OTLP_URL,
        }
    ),
    scripting=Settings(
        {"OPENAI_MODEL": "scripted", "OPENAI_BASE_URL": f"{MODEL_URL}/v1", "OPENAI_API_KEY": KEY},
        {"~/.qwen/settings.json": '{"privacy": {"usageStatisticsEnabled": false}}\n'},
    ),
    load=lambda skill: [Call("skill", {"skill": skill})],
    run_script=_build_script_call,
    delegate=_build_delegation_calls,
    answer_side_call=_answer_side_call,
    preserved_patterns=(
        r"^The following skills are available for use with the Skill tool\.",
        r"^[a-z][a-z-]*$",
        r"^(Output|Process Group PGID): .*",
    ),
    history_directory="~/.qwen",
    history=("projects/*/chats/*.jsonl", "projects/*/subagents/**/*"),
    caveats="The history has no listing. A refused tool call has no span.",
    id_patterns=(r"memory-extractor-([0-9a-f]{8})", r"toolu__[0-9a-z]{9}"),
    prerequisites="It needs Node.js 22 or later. `--yolo` runs every tool call without asking.",
)
