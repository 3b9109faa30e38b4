"""The contract of `annotate_session`, and of the scores that `load` stores."""

import asyncio

import pytest

from cognition_protocols.base.errors import InputError, SessionNotFound
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.filters import Selection
from cognition_protocols.session import Session
from cognition_protocols.storage.annotations import Annotations
from tests.storage.test_results_contract import store_result
from tests.storage.test_spans_contract import forget_session, make_call
from tests.support.in_process_intake import (
    analyze_stored,
    expire_everything,
    read_report,
    receive_spans,
)

RATING = Annotations(scores={"rating": 4}, notes={"rating": "polite"}, labels={"team": "y"})


async def test_every_read_has_the_annotations_without_an_analysis(store):
    await store_result(store, "s1", team="x", site="a")

    assert await store.annotate_session("s1", RATING) == RATING

    items, catalog = [await read_report(store, "s1")], Catalog.load()
    assert items[0].score_notes == {"rating": "polite"}
    assert not items[0].stale
    await store.scan_summaries(Selection(), catalog, items.append)
    await store.scan_detections(Selection(), items.append)
    items += [result async for result in store.iter_results(Selection(), catalog)]
    items += [(await store.read("s1")).session, await store.read_conversation("s1")]
    expected = {"rating": 4}, {"site": "a", "team": "y"}
    assert [(item.scores, item.labels) for item in items] == [expected] * 6


async def test_filters_use_the_annotated_labels(store):
    await store_result(store, "s1", team="x", site="a", tier="1")

    await store.annotate_session("s1", Annotations(labels={"team": "y", "tier": None}))

    for where, expected in [
        ({"team": "y"}, 1),
        ({"site": "a", "team": "y"}, 1),
        ({"team": "x"}, 0),
        ({"tier": "1"}, 0),
    ]:
        assert await store.count_results(Selection(where=where)) == expected, where


async def test_an_update_replaces_or_removes_only_what_it_names(store):
    await store.load_session(Session("s1", scores={"reward": 1.0, "speed": 2.0}))
    await store.annotate_session("s1", RATING)
    await analyze_stored(store, "s1")

    await store.annotate_session("s1", Annotations(scores={"rating": 2, "reward": None}))

    for result in (await read_report(store, "s1"), await analyze_stored(store, "s1")):
        assert (result.scores, result.score_notes) == ({"rating": 2, "speed": 2}, {})
        assert result.labels == {"team": "y"}


async def test_concurrent_updates_are_all_kept(store):
    await store_result(store, "s1")
    updates = [Annotations(scores={name: 1}) for name in "abcd"]

    await asyncio.gather(*(store.annotate_session("s1", update) for update in updates))

    assert list((await read_report(store, "s1")).scores) == list("abcd")


async def test_a_refused_update_writes_nothing(store):
    with pytest.raises(SessionNotFound):
        await store.annotate_session("s1", RATING)
    await store_result(store, "s1")
    scores = {f"score{index}": 1 for index in range(64)}
    await store.annotate_session("s1", Annotations(scores=scores))

    with pytest.raises(InputError, match="at most 64"):
        await store.annotate_session("s1", RATING)

    result = await read_report(store, "s1")
    assert (result.scores, result.labels) == (scores, {})


async def test_annotations_survive_loads_and_expiry_until_the_session_is_forgotten(store):
    await receive_spans(store, make_call("a"))
    await analyze_stored(store, "s1")
    await store.annotate_session("s1", RATING)

    await expire_everything(store)
    await store.annotate_session("s1", Annotations(scores={"resolved": 1}))
    expired = await read_report(store, "s1")
    await store.load_session(Session("s1", scores={"rating": 0.0}))

    for result in (expired, await analyze_stored(store, "s1")):
        assert (result.scores, result.labels["team"]) == ({"rating": 4, "resolved": 1}, "y")

    await forget_session(store, "s1")
    await store.load_session(Session("s1"))
    result = await analyze_stored(store, "s1")
    assert (result.scores, result.score_notes, result.labels) == ({}, {}, {})


@pytest.mark.parametrize("has_received_calls", [False, True])
async def test_a_load_keeps_the_loaded_scores_that_it_does_not_name(store, has_received_calls):
    await store.load_session(Session("s1", scores={"reward": 1.0, "speed": 2.0}))
    if has_received_calls:
        await receive_spans(store, make_call("a"))

    assert not await store.load_session(Session("s1"))
    assert await store.load_session(Session("s1", scores={"speed": 3.0}))

    assert (await analyze_stored(store, "s1")).scores == {"reward": 1, "speed": 3}


async def test_an_annotation_changes_the_version(store):
    await store_result(store, "s1")
    while not (update := await store.poll_versions()).is_complete:
        pass
    versions = [update.versions["s1"]]

    for rating in (1, 2):
        await store.annotate_session("s1", Annotations(scores={"rating": rating}))
        versions.append((await store.poll_versions()).versions["s1"])

    assert len(set(versions)) == 3
