"""Golden files for the result and the judge prompts of every recorded session.

A changed prompt makes users pay for their stored verdicts again. After a deliberate correction,
`make golden` rewrites the pinned files; read their diff before you commit it. Text that quotes a
session is pinned by its hash, because the recordings are not ours to copy.
"""

import hashlib
import json
import os
from pathlib import Path

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.settings import Limits
from cognition_protocols.judge import JudgeService, JudgeSettings
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.sandbox.judge import ScriptedJudge
from cognition_protocols.session import parse_context
from cognition_protocols.traces import read_sessions
from tests.support import accord, concord
from tests.support.command import EXAMPLES

GOLDEN_DIRECTORY = Path(__file__).with_name("pinned")
DIRECTORIES = (
    "traces/generated",
    "traces/public",
    "faults/traces",
    "faults/harness",
    "faults/protocols",
)
# Matches the skills of both built-in protocols, so that rubric prompts are covered too.
DECLARED = ProtocolDefinition(
    name="declared",
    spec={
        "skillPrefixes": ["accord-", "concord-", "l9-"],
        "rubrics": [{"name": "Polite", "question": "Were the agents polite?"}],
    },
)


@pytest.fixture(scope="module")
def describe_session():
    with ScriptedJudge() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        catalog = Catalog.load()
        catalog.add_definition(DECLARED)
        pipeline = Pipeline(catalog, JudgeService(JudgeSettings.load()))

        def iter_lines(session):
            server.requests.clear()
            yield from iter_result_lines(pipeline.analyze(session).model_dump(mode="json"))
            for request in server.requests:
                yield f"  prompt: {hash_json([request.system, request.user])}"

        yield iter_lines


def hash_json(value):
    return "#" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def iter_result_lines(result):
    yield f"session {result.pop('sessionId')}"
    protocols = result.pop("protocols")
    skills = result.pop("skills")
    assert set(result.pop("caveats", ())) <= set(result["warnings"])
    assert "Other" not in result.pop("warningCodes"), result["warnings"]
    result["agentCounts"] = hash_json(result["agentCounts"])
    yield from (f"  {key}: {json.dumps(value)}" for key, value in result.items() if value)
    for skill in skills:
        yield "  skill {name}: listed {listed}, used {used}, {listingTokens} tokens".format(**skill)
    for protocol in protocols:
        yield f"  protocol {protocol.pop('name')}"
        metrics = protocol.pop("metrics")
        protocol["details"] = protocol["details"] and hash_json(protocol["details"])
        protocol["evidence"] = [" ".join(item.values()) for item in protocol["evidence"]]
        nonempty_fields = {key: value for key, value in protocol.items() if value or value is False}
        yield from (f"    {key}: {json.dumps(value)}" for key, value in nonempty_fields.items())
        for metric in metrics:
            assert metric.pop("code", None) != "Other", metric
            value = metric.get("value", metric["status"])
            yield f"    {metric['name']} {value} {hash_json(metric)}"


def compare_with_golden(name, lines):
    path, text = GOLDEN_DIRECTORY / f"{name}.txt", "".join(f"{line}\n" for line in lines)
    if os.environ.get("UPDATE_GOLDEN"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return [] if path.exists() and path.read_text(encoding="utf-8") == text else [name]


def iter_file_lines(path, describe_session):
    errors = []
    for session in read_sessions([str(path)], Limits.load(), errors.append):
        yield from describe_session(session)
    # The hint after the semicolon lists the supported formats, so it is not compared.
    for error in errors:
        yield "error: " + str(error).replace(str(path), path.name).partition(";")[0]


def find_changed_files(directory, name, describe_session):
    files = [
        p for p in sorted(directory.iterdir()) if p.name not in ("SOURCES.md", "expected.json")
    ]
    assert files
    return [
        c
        for path in files
        for c in compare_with_golden(f"{name}/{path.name}", iter_file_lines(path, describe_session))
    ]


UPDATE_HINT = "run `make golden`, and read the diff"


@pytest.mark.parametrize("directory", DIRECTORIES)
def test_recorded_files(recorded_data, describe_session, directory):
    assert find_changed_files(recorded_data / directory, directory, describe_session) == [], (
        UPDATE_HINT
    )


def test_examples(describe_session):
    assert find_changed_files(EXAMPLES, "examples", describe_session) == [], UPDATE_HINT


def iter_recorded_runs(recorded_data):
    yield "concord-scripted", concord.load_scripted_session(recorded_data)
    yield "concord-exchanged", concord.load_delegation_session(recorded_data)
    cases = json.loads((recorded_data / "concord/synthetic/reference-test-cases.json").read_bytes())
    for name, session in cases["cases"].items():
        for span in session["tool_spans"]:
            arguments = json.loads(span["toolArguments"])
            span["toolArguments"] = json.dumps({"skill": "concord-initiator", **arguments})
        yield f"concord-{name}", session
    for path in sorted((recorded_data / "accord/transcripts").iterdir()):
        recording = accord.Recording()
        for args, code, out, err in accord.iter_transcript_commands(recorded_data, path.name):
            recording.script(args, out, code, err)
        yield f"accord-{path.stem}", recording.context


def test_recorded_runs(recorded_data, describe_session):
    runs = iter_recorded_runs(recorded_data)
    changed = [
        c
        for name, run in runs
        for c in compare_with_golden(f"runs/{name}", describe_session(parse_context(run)))
    ]
    assert changed == [], UPDATE_HINT
