import pytest

from cognition_protocols.judge.settings import JudgeSettings
from cognition_protocols.sandbox.stack import get_judge_overrides


@pytest.mark.parametrize(("model", "expected_key"), [("", None), ("gpt-4o", "made-up")])
def test_the_agent_s_openai_key_alone_enables_no_judge(monkeypatch, model, expected_key):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("LLM_MODEL_NAME", model)
    for name, value in get_judge_overrides().items():
        monkeypatch.setenv(name, value)

    settings = JudgeSettings.load()

    assert (settings.key, settings.is_configured) == (expected_key, bool(expected_key))
