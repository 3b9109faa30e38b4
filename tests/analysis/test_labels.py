import json

import pytest

from cognition_protocols.analysis.labels import compute_labels
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import Limits
from cognition_protocols.cli.options import build_selection, parse_labels
from cognition_protocols.session import parse_context
from cognition_protocols.traces import read_sessions
from tools.harnesses.catalog import RECORDINGS


def read_path(path):
    return read_sessions([str(path)], Limits.load(), lambda error: pytest.fail(str(error)))


def test_the_model_is_the_one_with_the_most_tokens_or_else_calls():
    def get_model_label(*calls):
        spans = [{"modelName": name, "promptTokenCount": tokens} for name, tokens in calls]
        return compute_labels(parse_context({"llm_spans": spans})).labels.get("model")

    assert get_model_label(("small", 10), ("small", 10), ("large", 30), ("", 99)) == "large"
    assert get_model_label(("a", 0), ("b", 0), ("b", 0)) == "b"
    assert get_model_label(("", 10)) is None


def test_explicit_labels_override_the_selected_resource_attributes():
    resource = {"service.name": "shop", "service.version": "1", "deployment.environment": "prod"}
    resource |= {"k8s.namespace.name": "web", "host.name": "private"}
    explicit_labels = {
        "service.version": 2,
        " team ": " ü ",
        "canary": True,
        "empty": "",
        "none": None,
    }
    session = parse_context({"resource": resource, "labels": explicit_labels})
    assert compute_labels(session, ["k8s.namespace.name", "absent"]).labels == {
        "canary": "true",
        "deployment.environment.name": "prod",
        "k8s.namespace.name": "web",
        "service.name": "shop",
        "service.version": "2",
        "team": "ü",
    }


def test_labels_beyond_the_limits_are_dropped_with_a_warning():
    explicit_labels = {"long": "x" * 1025} | {f"k{number}": "v" for number in range(70)}
    labels, (warning,), _ = compute_labels(parse_context({"labels": explicit_labels}))
    assert len(labels) == 64
    assert warning.startswith("the label 'long' and 6 more cannot be kept")


def test_labels_of_session_parts_are_merged_and_a_list_is_ignored(tmp_path):
    parts = [{"labels": {"a": "1"}}, {"labels": {"b": "2"}}, {"labels": ["c=3"]}]
    (tmp_path / "s.json").write_text(json.dumps([{"session_id": "s"} | part for part in parts]))
    (session,) = read_path(tmp_path)
    assert session.labels == {"a": "1", "b": "2"}
    assert "not an object" in session.warnings[0]


@pytest.mark.parametrize(
    "directory", sorted(RECORDINGS.glob("*/used")), ids=lambda p: p.parent.name
)
def test_a_harness_has_one_name_in_its_telemetry_and_its_history(directory):
    name = directory.parent.name.removesuffix("-direct")
    sessions = list(read_path(directory / "otel.jsonl"))
    if name in ("claude-code", "codex", "gemini-cli", "qwen-code"):
        sessions += read_path(directory / "history")
    assert {compute_labels(session).labels.get("harness") for session in sessions} == {name}


def test_label_options_accept_spaces_equals_signs_and_repeated_keys():
    assert parse_labels(["team = a b", "query=x=1", "team=a b"]) == {"team": "a b", "query": "x=1"}
    selection = build_selection((), (), (), None, None, ["model=a", "model=b", "team=c"])
    assert selection.labels == {"model": ["a", "b"], "team": ["c"]}


@pytest.mark.parametrize(
    "texts", [["team"], ["=a"], ["a="], ["a==1"], ["a!=1"], ["a>=1"], ["a=1,b=2"], ["a=1", "a=2"]]
)
def test_an_ambiguous_label_pair_is_rejected(texts):
    with pytest.raises(InputError, match="--label"):
        parse_labels(texts)
