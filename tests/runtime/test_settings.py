import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import Limits
from cognition_protocols.storage.neo4j.settings import GraphSettings


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        ({"COGNITION_PROTOCOLS_MAX_NESTING": "7"}, {}, 7),
        ({"cognition_protocols_max_nesting": "7"}, {}, 7),
        ({"COGNITION_PROTOCOLS_MAX_NESTING": ""}, {}, 200),
        ({"MAX_NESTING": "7"}, {}, 200),
        ({"COGNITION_PROTOCOLS_MAX_NESTING": "invalid"}, {"max_nesting": 9}, 9),
        ({"COGNITION_PROTOCOLS_MAX_NESTING": "7"}, {"max_nesting": None}, 7),
    ],
)
def test_a_flag_overrides_a_variable_which_overrides_the_default(
    monkeypatch, variables, flags, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Limits.load(**flags).max_nesting == expected


def test_the_first_alias_with_a_value_applies(monkeypatch):
    monkeypatch.setenv("NEO4J_DB", "second")
    monkeypatch.setenv("NEO4J_DATABASE", "")
    assert GraphSettings.load().database == "second"
    monkeypatch.setenv("NEO4J_DATABASE", "first")
    assert GraphSettings.load().database == "first"


def test_an_error_names_the_variable_and_not_its_value(monkeypatch):
    monkeypatch.setenv("COGNITION_PROTOCOLS_MAX_NESTING", "hunter2")
    with pytest.raises(InputError, match=r"^COGNITION_PROTOCOLS_MAX_NESTING: ") as raised:
        Limits.load()
    assert "hunter2" not in str(raised.value)
