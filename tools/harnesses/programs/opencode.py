"""opencode."""

import json

from tools.harnesses.harness import KEY, MODEL_URL, OTLP_URL, PROJECT, Harness, Settings
from tools.harnesses.model.exchange import Call

_MODEL = {
    "model": "scripted/scripted",
    "provider": {
        "scripted": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{MODEL_URL}/v1", "apiKey": "{env:SCRIPTED_API_KEY}"},
            "models": {"scripted": {}},
        }
    },
}
_EXPORT = """
cd ~/.local/share/opencode && mkdir exports
for id in $(opencode db --format tsv 'select id from session' | grep ses_); do
    opencode export "$id" > "exports/$id.json"
done
"""


def _build_script_call(skill: str, script: str, arguments: str) -> Call:
    command = f"sh {PROJECT}/.opencode/skills/{skill}/{script} {arguments}"
    return Call("bash", {"command": command, "description": "Count"})


HARNESS = Harness(
    name="opencode",
    title="opencode",
    installer="npm",
    packages=("opencode-ai",),
    skills=".opencode/skills",
    command=("opencode", "run"),
    resume=("opencode", "run", "--continue"),
    tracing=Settings(
        {"OTEL_EXPORTER_OTLP_ENDPOINT": OTLP_URL},
        {"opencode.json": '{"experimental": {"openTelemetry": true}}\n'},
    ),
    scripting=Settings(
        {"SCRIPTED_API_KEY": KEY, "OPENCODE_DISABLE_MODELS_FETCH": "1"},
        {"~/.config/opencode/opencode.json": json.dumps(_MODEL)},
    ),
    load=lambda skill: [Call("skill", {"name": skill})],
    run_script=_build_script_call,
    delegate=lambda task: [
        Call("task", {"subagent_type": "general", "description": "Vote", "prompt": task})
    ],
    answer_side_call=lambda request: None if request.has_tools else ("title", "Release day"),
    history_directory="~/.local/share/opencode",
    history=("*.db", "exports/*"),
    id_patterns=(
        r"(?<=(?:ses|msg|prt|evt)_)[0-9A-Za-z]{26}",
        r'"slug": "([\w-]+)"',
        r'opencode.run","value":{"stringValue":"(\w+)',
    ),
    caveats=(
        "The history has no listing. `opencode run` may exit before it exports its last spans."
    ),
    prerequisites="`rg` (ripgrep) must be on the path, or opencode downloads it to load a skill.",
    export=_EXPORT,
    keep_span=lambda span: span["name"].startswith(("ai.", "Tool.execute")),
)
