import json

import pytest
import yaml

from cognition_protocols.base.errors import InputError
from cognition_protocols.protocols.declared import read_definitions

VALID_YAML = """\
apiVersion: protocols.cognition.io/v1alpha1
kind: CognitionProtocol
metadata:
  name: relay
spec:
  skillPrefixes: [relais-, 交接-]
  rubrics:
    - name: Qualité du relais
      question: Всё ли передано?
"""
RESOURCE = yaml.safe_load(VALID_YAML)
API_SERVER_RESOURCE = RESOURCE | {
    "metadata": {"name": "relay", "uid": "u"},
    "status": {"conditions": []},
}


@pytest.fixture
def parse_definitions(tmp_path):
    def parse_definitions(text):
        (tmp_path / "p.yaml").write_bytes(text.encode())
        return read_definitions(tmp_path / "p.yaml")

    return parse_definitions


@pytest.mark.parametrize(
    "text",
    [
        VALID_YAML,
        "\ufeff" + VALID_YAML.replace("\n", "\r\n\r\n"),
        f"---\n# comment\n---\n{VALID_YAML}---\n",
        yaml.safe_dump(RESOURCE, indent=6, sort_keys=True),
        json.dumps(RESOURCE, indent=2),
        yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [API_SERVER_RESOURCE]}),
    ],
)
def test_every_serialization_gives_the_same_protocol(parse_definitions, text):
    assert [definition.model_dump() for definition in parse_definitions(text)] == [
        {"name": "relay", "spec": RESOURCE["spec"]}
    ]


def test_a_file_may_hold_several_and_rubrics_may_be_commented_out(parse_definitions):
    other = VALID_YAML.replace("name: relay", "name: other").partition("    - name")[0]
    definitions = parse_definitions(f"{VALID_YAML}---\n{other}")
    assert [(d.name, len(d.spec.rubrics)) for d in definitions] == [("relay", 1), ("other", 0)]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        (VALID_YAML, "", "contains no CognitionProtocol"),
        (VALID_YAML, "hello", "must be a mapping"),
        (
            VALID_YAML,
            f"{VALID_YAML}---\n{VALID_YAML}",
            "document 2: protocol 'relay' is declared twice",
        ),
        (VALID_YAML, VALID_YAML * 2, "line 10: .*'apiVersion' is repeated"),
        ("kind: CognitionProtocol", "kind: Pod", "kind: .*'CognitionProtocol'"),
        ("v1alpha1", "v1", "apiVersion: .*v1alpha1"),
        ("name: relay", "name: Relay", "metadata.name: must be lower-case"),
        ("skillPrefixes", "skillPrefix", "spec.skillPrefix: unknown key"),
        ("skillPrefixes", "skill_prefixes", "spec.skill_prefixes: unknown key"),
        ("[relais-, 交接-]", "relais-", "spec.skillPrefixes: .*list"),
        ("[relais-, 交接-]", "[]", "spec.skillPrefixes: .*at least 1"),
        ("relais-,", "'',", r"spec.skillPrefixes\[0\]"),
        ("relais-,", "relais-*,", r"spec.skillPrefixes\[0\]: must be the literal start"),
        ("Qualité du relais", "a/b", r"spec.rubrics\[0\].name: cannot contain /"),
        ("Qualité du relais", "ScriptCalls", "name of a general metric"),
        ("Всё ли передано?", "' '", "question: cannot be blank"),
        ("  rubrics:\n", "  rubrics:\n    - {name: Qualité du relais, question: x}\n", "repeated"),
        (VALID_YAML, VALID_YAML + "  steps: [a, b, a]", "spec.steps: the step 'a' is repeated"),
        (VALID_YAML, VALID_YAML + "  steps: ['*.py']", r"spec.steps\[0\]: must be a literal name"),
        (
            VALID_YAML,
            VALID_YAML + "  steps: [script: a.py]",
            r"spec.steps\[0\]: must be just the name",
        ),
        (
            VALID_YAML,
            VALID_YAML + f"  steps: {list('abcdefghijklmnopq')}",
            "spec.steps: .*at most 16",
        ),
        (
            VALID_YAML,
            VALID_YAML.replace("Qualité du relais", "Step2Tokens") + "  steps: [a]",
            "Step2Tokens",
        ),
        (VALID_YAML, VALID_YAML + "rubrics: []", ": rubrics: unknown key"),
    ],
)
def test_an_invalid_definition_names_the_error(parse_definitions, old, new, expected_message):
    with pytest.raises(InputError, match=rf"p\.yaml.*{expected_message}"):
        parse_definitions(VALID_YAML.replace(old, new))
