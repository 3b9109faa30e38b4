import os

import pytest

from cognition_protocols.judge import JudgeService, JudgeSettings
from cognition_protocols.sandbox.judge import ScriptedJudge


@pytest.fixture
def server():
    with ScriptedJudge() as server:
        yield server


@pytest.fixture
def service(server, monkeypatch):
    """Factory of a JudgeService that calls `server`. A variable given as None is not set."""
    monkeypatch.setattr(
        "cognition_protocols.judge.builtin_middleware._INITIAL_DELAY_SECONDS", 0.001
    )
    # With these set, LangChain would send every call to its tracing service.
    for name in [name for name in os.environ if name.startswith(("LANGSMITH_", "LANGCHAIN_"))]:
        monkeypatch.delenv(name)

    def build(**variables):
        env = {**server.env, "LLM_BASE_MODEL_URL_MCE": None, **variables}
        assert "127.0.0.1" in env["LLM_BASE_MODEL_URL"]
        with monkeypatch.context() as patch:
            for name, value in env.items():
                if value is not None:
                    prefix = "COGNITION_PROTOCOLS_" if name.startswith("JUDGE_") else ""
                    patch.setenv(prefix + name, str(value))
            return JudgeService(JudgeSettings.load())

    return build
