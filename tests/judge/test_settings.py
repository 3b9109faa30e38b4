import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.judge import JudgeService, JudgeSettings

URL = "http://127.0.0.1:1/v1"
OPENAI_URL = "https://eu.api.openai.com/v1"
ANTHROPIC = {"LLM_PROVIDER": "anthropic", "LLM_MODEL_NAME": "m"}


@pytest.fixture
def load_settings(monkeypatch):
    for name in ("GOOGLE_API_KEY", "COGNITION_OPENAI_COMPATIBLE_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def load_settings(env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return JudgeSettings.load()

    return load_settings


@pytest.mark.parametrize(
    ("env", "key", "url"),
    [
        ({}, None, None),
        ({"LLM_API_KEY": "", "LLM_BASE_MODEL_URL": "", "LLM_MODEL_NAME": "m"}, None, None),
        ({"LLM_API_KEY": "a", "OPENAI_API_KEY": "b"}, "a", None),
        ({"LLM_API_KEY": "", "OPENAI_API_KEY": "b"}, "b", None),
        ({"LLM_API_KEY": "a\r\n", "LLM_BASE_MODEL_URL": f" {URL}\n"}, "a", URL),
        ({"LLM_BASE_MODEL_URL_MCE": URL, "LLM_BASE_MODEL_URL": f"{URL}/other"}, None, URL),
        ({"LLM_BASE_MODEL_URL_MCE": "", "LLM_BASE_MODEL_URL": URL}, None, URL),
        ({"OPENAI_API_KEY": "sk-proj-b"}, "sk-proj-b", None),
        ({"OPENAI_API_KEY": "sk-proj-b", "LLM_BASE_MODEL_URL": URL}, None, URL),
        (
            {"OPENAI_API_KEY": "sk-proj-b", "LLM_BASE_MODEL_URL": OPENAI_URL},
            "sk-proj-b",
            OPENAI_URL,
        ),
        ({"OPENAI_API_KEY": "sk-gateway", "LLM_BASE_MODEL_URL": URL}, "sk-gateway", URL),
        ({"LLM_API_KEY": "sk-proj-b", "LLM_BASE_MODEL_URL": URL}, "sk-proj-b", URL),
        (ANTHROPIC | {"OPENAI_API_KEY": "b"}, None, None),
        (ANTHROPIC | {"OPENAI_API_KEY": "b", "ANTHROPIC_API_KEY": "c"}, "c", None),
        (
            {
                "LLM_PROVIDER": "openai_compatible",
                "COGNITION_OPENAI_COMPATIBLE_API_KEY": "d",
                "OPENAI_API_KEY": "b",
                "LLM_BASE_MODEL_URL": URL,
            },
            "d",
            URL,
        ),
    ],
)
def test_variable_precedence(load_settings, env, key, url):
    settings = load_settings(env)
    assert (settings.key, settings.url) == (key, url)
    assert JudgeService(settings).is_configured is bool(key or url)


@pytest.mark.parametrize(
    ("env", "expected_message"),
    [
        ({"LLM_PROVIDER": "opnai"}, "LLM_PROVIDER: .*'openai'"),
        ({"LLM_BASE_MODEL_URL": "ann:hunter2@127.0.0.1"}, "LLM_BASE_MODEL_URL.*http://"),
        ({"LLM_BASE_MODEL_URL": "http://ann:hunter2/x@127.0.0.1"}, "LLM_BASE_MODEL_URL.*http://"),
        ({"LLM_API_KEY": "hunter2…"}, "copy it again"),
        ({"LLM_PROVIDER": "anthropic", "LLM_API_KEY": "hunter2"}, "needs LLM_MODEL_NAME"),
        ({"LLM_PROVIDER": "openai_compatible", "LLM_API_KEY": "hunter2"}, "needs LLM_BASE_MODEL"),
        ({"COGNITION_PROTOCOLS_JUDGE_MAX_CALLS": "0"}, "COGNITION_PROTOCOLS_JUDGE_MAX_CALLS"),
    ],
)
def test_an_invalid_setting_is_named_without_its_value(load_settings, env, expected_message):
    with pytest.raises(InputError, match=expected_message) as raised:
        load_settings(env)
    assert "hunter2" not in str(raised.value)
