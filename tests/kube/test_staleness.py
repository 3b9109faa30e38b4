"""The operator marks finished analyses as stale after a CognitionProtocol changes."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest

from cognition_protocols.base.errors import GraphUnavailable
from cognition_protocols.kube import reanalysis
from cognition_protocols.kube.client import Expired
from cognition_protocols.kube.controller import to_body
from cognition_protocols.kube.status import build_outcome_status
from cognition_protocols.kube.types import Analysis
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.summary import SessionSummary
from tests.storage.test_revisions_contract import build_definition, build_pipeline
from tests.support.rules import build_call, build_session

OLD, NEW = build_definition(0), build_definition(1)
TEAM_A, TEAM_B = (build_definition(selector={"matchLabels": {"team": team}}) for team in "ab")


class FakeCluster:
    """The API client and the store of a `StalenessController`. Each session has `team: a`."""

    def __init__(self):
        self.catalog, self.resources, self.summaries = Catalog(), {}, {}
        self.written_names, self.listing_errors = [], []
        self.has_live_work = mock.Mock(return_value=False)
        self.controller = reanalysis.StalenessController(
            self, self, self.catalog, self.has_live_work
        )

    def finish_analysis(self, name, *definitions, **status_fields):
        session = build_session(build_call("refund"), labels={"team": "a"})
        session.id = name
        result = build_pipeline(*definitions).analyze(session)
        metadata = {"name": name, "uid": name, "generation": 1, "resourceVersion": "1"}
        analysis = Analysis(metadata=metadata, spec={"sessionId": name})
        status = build_outcome_status(analysis, result, datetime.now(UTC), 0)
        analysis.status = status.model_copy(update=status_fields)
        self.resources[name] = to_body(analysis)
        self.summaries[name] = SessionSummary.from_result(result)
        self.controller.handle_event(analysis)

    async def list_pages(self, *_):
        if self.listing_errors:
            raise self.listing_errors.pop()
        yield {"items": list(self.resources.values())}

    async def replace_status(self, kind, namespace, name, status, *, resource_version):
        self.written_names.append(name)
        self.resources[name] = self.resources[name] | {"status": status}
        self.controller.handle_event(Analysis.model_validate(self.resources[name]))
        return self.resources[name]

    async def scan_summaries(self, selection, catalog, add, metrics):
        for session_id in selection.sessions:
            add(self.summaries[session_id])

    @asynccontextmanager
    async def run_controller(self):
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(self.controller.run([None], None))
            yield
            task.cancel()

    async def read_stale_protocols(self, name):
        """Let the controller finish its work, and return the field of analysis `name`."""
        for _ in range(50):
            await asyncio.sleep(0)
        return self.resources[name]["status"].get("staleProtocols")


@pytest.fixture
def fake(monkeypatch):
    for name in ("_STALENESS_POLL_SECONDS", "_RETRY_SECONDS", "_IDLE_DELAY_SECONDS"):
        monkeypatch.setattr(reanalysis, name, 0)
    return FakeCluster()


CASES = {
    "same revision": ([NEW], {}, NEW, False),
    "older revision": ([OLD], {}, NEW, True),
    "new protocol that selects the session": ([], {}, TEAM_A, True),
    "new protocol that does not select it": ([], {}, TEAM_B, False),
    "new protocol for other skills": ([], {}, build_definition(skillPrefixes=["shop-"]), False),
    "now selected": ([TEAM_B], {}, TEAM_A, True),
    "no longer selected": ([TEAM_A], {}, TEAM_B, True),
    "revision lost to truncation": ([], {"truncated": True}, NEW, False),
    "failed without a result": ([], {"phase": "Failed", "protocols": None}, NEW, False),
    "retrying": ([OLD], {"phase": "Retrying"}, NEW, False),
}


@pytest.mark.parametrize(("analyzed", "fields", "current", "is_stale"), CASES.values(), ids=CASES)
async def test_only_a_stale_analysis_is_written_and_a_restart_writes_nothing(
    fake, analyzed, fields, current, is_stale
):
    fake.finish_analysis("a", *analyzed, **fields)
    fake.catalog.add_definition(current)
    for _ in range(2):
        async with fake.run_controller():
            assert await fake.read_stale_protocols("a") == (["shop"] if is_stale else None)

    assert fake.written_names == ["a"] * is_stale


async def test_a_revert_clears_the_field_and_a_deletion_keeps_it(fake):
    fake.finish_analysis("a", OLD)
    async with fake.run_controller():
        for definition, expected in ((OLD, None), (NEW, ["shop"]), (OLD, None), (NEW, ["shop"])):
            fake.catalog.add_definition(definition)
            assert await fake.read_stale_protocols("a") == expected
        fake.catalog.remove_definition("shop")
        assert await fake.read_stale_protocols("a") == ["shop"]


async def test_an_analysis_that_finishes_after_the_listing_is_marked(fake):
    fake.catalog.add_definition(NEW)
    fake.finish_analysis("current", NEW)
    async with fake.run_controller():
        assert await fake.read_stale_protocols("current") is None
        # Its status was built before the listing, and written after it.
        fake.finish_analysis("late", OLD, completion_time=datetime.now(UTC) - timedelta(seconds=5))
        assert await fake.read_stale_protocols("late") == ["shop"]


async def test_a_failed_listing_is_retried(fake):
    fake.listing_errors = [Expired("too old"), GraphUnavailable("no graph"), ValueError("damaged")]
    fake.finish_analysis("a", OLD)
    fake.catalog.add_definition(NEW)
    async with fake.run_controller():
        assert await fake.read_stale_protocols("a") == ["shop"]


async def test_an_invalid_resource_does_not_stop_the_listing(fake):
    for name in "ab":
        fake.finish_analysis(name, OLD)
    fake.resources["a"]["spec"]["sessionId"] = ""
    fake.catalog.add_definition(NEW)
    async with fake.run_controller():
        assert await fake.read_stale_protocols("b") == ["shop"]


async def test_live_work_delays_the_next_write(fake, monkeypatch):
    monkeypatch.setattr(reanalysis, "_BUSY_DELAY_SECONDS", 3600)
    fake.has_live_work.return_value = True
    for name in "ab":
        fake.finish_analysis(name, OLD)
    fake.catalog.add_definition(NEW)
    async with fake.run_controller():
        assert [await fake.read_stale_protocols(name) for name in "ab"] == [["shop"], None]
