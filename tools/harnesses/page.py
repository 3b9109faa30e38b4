"""Writes the harness recipes in the manual from the recorder's settings and the recordings."""

import json
import shlex
from pathlib import Path

from tools.harnesses.catalog import HARNESSES, RECORDINGS
from tools.harnesses.harness import Harness
from tools.harnesses.scenarios import PROMPT, PROTOCOL

PAGE = Path(__file__).parents[2] / "docs/guides/collect-traces.md"
_MARKER = "<!-- `make record` writes the rest of this page from the recorder's settings. -->"


def render() -> str:
    introduction = PAGE.read_text().partition(_MARKER)[0]
    recipes = [
        _render_recipe(harness)
        for harness in HARNESSES.values()
        if (RECORDINGS / harness.name).exists() and not harness.variant_of
    ]
    return "\n\n".join([introduction + _MARKER, *recipes]) + "\n"


def _render_recipe(harness: Harness) -> str:
    metadata = json.loads((RECORDINGS / harness.name / "listed/expected.json").read_text())
    version = next(iter(metadata["versions"].values()))
    notes = [f"Tested with {version}.", harness.prerequisites, harness.caveats]
    if (example := harness.scripting.variables.get("MODEL", "scripted")) != "scripted":
        notes.append(f"`MODEL` has the form `{example.replace('scripted', '...')}`.")
    parts = [f"### {harness.title}", " ".join(filter(None, notes))]
    for name, text in harness.tracing.files.items():
        parts += [f"Add to `{name}`:", f"```{Path(name).suffix[1:]}\n{text}```"]
    parts.append("\n".join(["```sh", *_list_commands(harness), "```"]))
    if harness.export:
        parts += ["To export its history as JSON:", f"```sh{harness.export}```"]
    return "\n\n".join(parts)


def _list_commands(harness: Harness) -> list[str]:
    installer = "npm install --global" if harness.installer == "npm" else "pip install"
    commands = [
        f"{installer} {shlex.join(harness.packages)}",
        f'mkdir -p {harness.skills} && cp -r "$REPO"/tools/harnesses/skills/{PROTOCOL} '
        + harness.skills,
    ]
    if harness.installer == "pip":
        commands.append(f'cp "$REPO"/tools/harnesses/agents/{harness.command[-1]} .')
    commands += [f"export {name}={value}" for name, value in harness.tracing.variables.items()]
    return [*commands, shlex.join([*harness.command, PROMPT])]
