"""Run one scenario in separate Linux namespaces, and leave its output in a directory."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from aiohttp import web

from tools.harnesses import receiver
from tools.harnesses.catalog import HARNESSES
from tools.harnesses.harness import HOME, MODEL_PORT, OTLP_PORT, PROJECT, ROOT, Harness
from tools.harnesses.model import server
from tools.harnesses.model.script import Script
from tools.harnesses.scenarios import SKILLS, build_scenario

_TIMEOUT_SECONDS = 300
# The PID namespace ends any process that a harness leaves running after the scenario.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]


def run_isolated(harness: Harness, name: str, bin_directory: Path, directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    command = [sys.executable, "-m", __name__, harness.name, name, bin_directory, directory]
    subprocess.run([*_UNSHARE, *command], check=True, timeout=_TIMEOUT_SECONDS)


def _set_up_namespace(harness: Harness, directory: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["mount", "--bind", directory, ROOT], check=True)
    socket.sethostname("localhost")
    Path(HOME).mkdir()
    Path(ROOT, "tmp").mkdir()
    shutil.copytree(SKILLS, Path(PROJECT, harness.skills))
    for argument in harness.command:
        if argument.endswith(".py"):
            shutil.copy(Path(__file__).with_name("agents") / argument, PROJECT)
    for settings in (harness.scripting, harness.tracing):
        for name, text in settings.files.items():
            path = Path(PROJECT, name.replace("~", HOME))
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                file.write(text)


def _run_prompts(harness: Harness, prompts: tuple[str, ...], bin_directory: str) -> None:
    search_path = [bin_directory, os.defpath]
    if harness.installer == "npm":
        search_path.insert(1, str(Path(shutil.which("node")).parent))
    variables = {"HOME": HOME, "TMPDIR": f"{ROOT}/tmp", "TZ": "UTC", "PATH": ":".join(search_path)}
    variables |= {**harness.scripting.variables, **harness.tracing.variables}

    first, *later = prompts
    resume = harness.resume or harness.command
    commands = [[*harness.command, first], *([*resume, prompt] for prompt in later)]
    if harness.export:
        commands.append(["sh", "-ec", harness.export])
    with Path(ROOT, "output.log").open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        for command in commands:
            subprocess.run(command, cwd=PROJECT, env=variables, check=True, **streams)


async def _run_scenario(harness: Harness, name: str, bin_directory: str) -> list[str]:
    scenario = build_scenario(harness, name)
    script = Script(harness, scenario)
    apps = {
        MODEL_PORT: server.create_app(script),
        OTLP_PORT: receiver.create_app(Path(ROOT, "otel.jsonl")),
    }
    for port, app in apps.items():
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        await asyncio.to_thread(_run_prompts, harness, scenario.prompts, bin_directory)
    except subprocess.CalledProcessError as error:
        script.errors.append(str(error))
    await asyncio.to_thread(Path(ROOT, "model.json").write_text, json.dumps(script.log))
    unfinished = [f"the {agent} stopped early" for agent, steps in script.steps.items() if steps]
    return script.errors + unfinished


if __name__ == "__main__":
    _harness, _name, _bin_directory, _directory = sys.argv[1:]
    _set_up_namespace(HARNESSES[_harness], Path(_directory))
    if _errors := asyncio.run(_run_scenario(HARNESSES[_harness], _name, _bin_directory)):
        sys.exit(f"{'; '.join(_errors)}; see output.log and model.json in {_directory}")
