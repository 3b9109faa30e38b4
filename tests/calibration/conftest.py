import json
from types import SimpleNamespace

import pytest

from cognition_protocols.cli import main
from cognition_protocols.sandbox.judge import ScriptedJudge


@pytest.fixture
def server(monkeypatch):
    with ScriptedJudge() as server:
        for name, value in (server.env | {"COGNITION_PROTOCOLS_JUDGE_RETRIES": "0"}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def run_check(server, capsys):
    """Runs `judge check` in-process. With JSON output, ``metrics`` maps names to results."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main.run_command(lambda: main.app(["judge", "check", *map(str, arguments)]))
        out, err = capsys.readouterr()
        result = json.loads(out) if out.startswith("{") else {"metrics": []}
        metrics = {metric["name"]: metric for metric in result["metrics"]}
        return SimpleNamespace(
            code=exit_info.value.code, out=out, err=err, json=result, metrics=metrics
        )

    return run
