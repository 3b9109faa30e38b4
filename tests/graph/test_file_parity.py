"""For every readable file, `analyze FILE` equals `load FILE`, an analysis and `report`."""

import json
from dataclasses import fields

from cognition_protocols.base.settings import Limits
from cognition_protocols.session.context import NO_CONTENT
from cognition_protocols.storage.neo4j.result_queries import Selection, iter_results
from cognition_protocols.storage.neo4j.session_writer import load_session
from cognition_protocols.traces import read_sessions
from tests.support.protocols import make_pipeline
from tools.harnesses.catalog import RECORDINGS


def iter_sessions(directory):
    """Yield the path and session for each file and each history directory in `directory`."""
    limits = Limits.load()
    for path in sorted(directory.rglob("*")):
        if path.is_file() or path.name == "history":
            for session in read_sessions([str(path)], limits, lambda error: None):
                yield path.relative_to(directory), session


def get_comparable_fields(session):
    """Return the session's fields except `properties`, which the graph extends."""
    calls = [
        {
            field.name: getattr(call, field.name)
            for field in fields(call)
            if field.name != "properties"
        }
        for call in session.calls
    ]
    for call in calls:
        # The platform's schema does not distinguish empty from missing content.
        call |= {side: None for side in ("input", "output") if call[side] in ("", NO_CONTENT)}
    return session.input_text, session.output_text, session.resource, session.warnings, calls


async def assert_results_match(store, directory):
    pipeline, compared = make_pipeline(), set()
    for path, session in iter_sessions(directory):
        await load_session(store, session)
        assert get_comparable_fields(
            (await store.read(session.id)).session
        ) == get_comparable_fields(session), path
        await pipeline.run(store, session.id)
        reports = [report async for report in iter_results(store, Selection([session.id]))]
        assert [report.model_dump() for report in reports] == [
            pipeline.analyze(session).model_dump()
        ], path
        compared.add(path)
    return compared


async def test_recorded_data(store, recorded_data):
    assert len(await assert_results_match(store, recorded_data)) >= 45


async def test_recordings_of_the_harnesses(store):
    assert len(await assert_results_match(store, RECORDINGS)) >= 30


async def test_billing_fields_and_skill_names(store, tmp_path):
    call = {"modelName": "gpt-5", "promptTokenCount": 9, "completionTokenCount": 1}
    variants = (
        {"serviceTier": "flex"},
        {"serverAddress": "api.acme.example"},
        {"responseIsCached": True},
        {"cacheWriteTokenCount": 4, "cacheWrite1hTokenCount": 3, "audioPromptTokenCount": 2},
    )
    session = {
        "session_id": "s1",
        "llm_spans": [call | variant for variant in variants],
        "tool_spans": [{"toolName": "fetch_playbook", "skillName": "menu-planner"}],
    }
    (tmp_path / "s1.json").write_text(json.dumps(session))

    assert len(await assert_results_match(store, tmp_path)) == 1
