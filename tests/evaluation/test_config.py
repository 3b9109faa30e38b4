import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.mce.plugins import read_metric_names

VALID_CONFIG = "metrics:\n  Session:\n    - A\n    - Qualité\n"


@pytest.fixture
def read_config(tmp_path):
    def read_config(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_metric_names(path)

    return read_config


@pytest.mark.parametrize(
    "content",
    [
        VALID_CONFIG,
        VALID_CONFIG.encode("utf-8-sig"),
        VALID_CONFIG.encode("utf-16"),
        VALID_CONFIG.replace("\n", "\r\n\r\n"),
        f"---\n# 指标\n{VALID_CONFIG}    - A\n---\n",
        "engine: {max_workers: 4}\ncache:\nmetrics:\n      Session:\n      - A\n      - Qualité",
        '{"metrics": {"LLMCall": [], "Session": ["A", "Qualité"]}, "cache": {"read": false}}',
    ],
)
def test_every_encoding_and_layout_gives_the_same_names(read_config, content):
    assert read_config(content) == ["A", "Qualité"]


def test_every_metric_may_be_commented_out(read_config):
    assert read_config("metrics:\n  Session:\n    # - A\n") == []


def test_other_scopes_get_a_warning(read_config, caplog):
    assert read_config(VALID_CONFIG + "  ToolCall: [B]\n") == ["A", "Qualité"]
    assert "ToolCall" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "must contain one YAML document"),
        ("- A", "must be a mapping"),
        ("metric:\n  Session: [A]", "metric: unknown key"),
        ("metrics:\n  session: [A]", "under Session, not 'session'"),
        ("metrics:\n  Session: A", r"metrics.Session: .*list"),
        ("metrics:\n  Session: [A, {B: 1}]", r"metrics.Session\[1\]: .*string"),
        ("metrics:\n\tSession: [A]", "line 2: not valid YAML"),
        (VALID_CONFIG + "  Session: [B]", "line 5: .*'Session' is repeated"),
        (VALID_CONFIG + "engine: {max_workers: 65}", "engine.max_workers"),
        (VALID_CONFIG + "cache: {path: 2026-13-45}", "not valid YAML"),
        (VALID_CONFIG + '"a\\nb": 1', r"a\\nb: unknown key"),
        (VALID_CONFIG.encode("latin-1"), "UTF-8"),
        ("metrics: !!python/name:os.getcwd", "not valid YAML"),
        pytest.param("- " * 2000, "nested too deeply", id="deep"),
    ],
)
def test_an_invalid_config_gives_a_one_line_error_with_the_file_name(
    read_config, content, expected_message
):
    with pytest.raises(InputError, match=rf"config.yaml: .*{expected_message}") as raised:
        read_config(content)
    assert "\n" not in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: No such file"):
        read_metric_names(tmp_path / "absent.yaml")
