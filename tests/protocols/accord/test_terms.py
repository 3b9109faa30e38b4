import json
import unicodedata

import pytest

from cognition_protocols.protocols.accord.glossary import (
    WorkBudget,
    compute_min_similarity,
    normalize_term,
    read_vocabulary,
)
from cognition_protocols.session import parse_context
from tests.support.accord import (
    Recording,
    format_handover,
    make_agreed_term,
    make_contract,
    make_flagged_term,
)


@pytest.mark.parametrize(
    ("term", "name"),
    [
        ("Error rates", "error_rate"),
        ("P95/latency!", "p95_latency"),
        ("access", "access"),
        ("QPS", "qps"),
        (unicodedata.normalize("NFD", "Délais"), "délai"),
        ("विलंब", "विलंब"),
    ],
)
def test_terms_are_normalised(term, name):
    assert normalize_term(term) == name


@pytest.mark.parametrize(
    ("first", "second", "similarity"),
    [
        ("inclusive", "exclusive", 0.78),
        ("p95 latency", "p99 latency", 0.91),
        ("ms", "milliseconds", 0.29),
        ("毫秒", "落后的行数", 0),
        ("Миллисекунды!", "миллисекунды", 1),
        ("दिन", "दान", 0.67),
        ("$", "€", 0),
        ("café", unicodedata.normalize("NFD", "café"), 1),
    ],
)
def test_similarity_in_any_script(first, second, similarity):
    assert round(compute_min_similarity([first, second], WorkBudget()), 2) == similarity


def test_the_order_of_definitions_does_not_matter():
    # difflib scores this pair 0.25 in one argument order and 0.5 in the other.
    assert compute_min_similarity(["tide", "diet"], WorkBudget()) == compute_min_similarity(
        ["diet", "tide"], WorkBudget()
    )


@pytest.mark.parametrize(
    ("prompt", "declared"),
    [
        ('- "Error rates" MEANS failures a second.', {"error_rate": "failures a second"}),
        ("\ufeff* lag: rows\r\n\r\n\t- shards are slices", {"lag": "rows", "shard": "slices"}),
        ("- lag is rows\n- lag is seconds", {"lag": "rows"}),
        ("- задержка: миллисекунды", {"задержка": "миллисекунды"}),
        ("- queue depth - waiting jobs.", {"queue_depth": "waiting jobs"}),
        ("- queue depth in jobs that still wait", None),
        ("lag means rows", None),
        ("- **lag**: rows", None),
        ("- lag means rows whenever asked", None),
        ("- Step 1: read", None),
        (f"- lag means {'x' * 121}", None),
    ],
)
def test_vocabulary_is_read_from_bullets(prompt, declared):
    session = parse_context(Recording().declare(db=prompt).declare(db="- later: ignored").context)
    assert read_vocabulary(session, {"queue_depth"}).get("db") == declared


def test_a_missed_term_is_reported_with_its_definitions():
    recording = Recording().declare(
        api="- severity level means 1 to 5\n- zone means a room",
        db="- severity means a letter\n- zone means a room\n- page means 8 kB",
    )
    results = recording.lock().evaluate()
    assert results["LockRecall", "UnderSelected", "OverSelected"] == (0.5, 1, 1)
    assert "severity (api: '1 to 5', db: 'a letter')" in results.get_reasoning("LockRecall")
    assert "region" in results.get_reasoning("OverSelected")
    assert {term: row["verdict"] for term, row in results.terms().items()} == {
        "lag": "justified",
        "region": "over_selected",
        "severity": "under_selected",
    }


def test_an_agreed_term_is_compared_with_the_declared_definitions():
    recording = Recording().declare(api="- region means a continent", db="- region type: rack")
    assert recording.lock().evaluate()["LockPrecision", "UnderSelected"] == (1, 0)


def test_recall_is_skipped_when_nothing_was_contested():
    recording = Recording().declare(api="- region means a continent")
    results = recording.lock(make_contract(make_agreed_term("region"))).evaluate()
    assert results["LockRecall", "LockPrecision"] == ("skipped", 0)


@pytest.mark.parametrize(
    ("term", "reply", "used"),
    [
        ("error_rate", "Both Error-Rates rose.", 1),
        ("error_rate", "See errorrate.", 1),
        ("error_rate", "The terror rate and error_rate_limit.", 0),
        ("lag", "A flag is lagging.", 0),
        ("lag", json.dumps({"finding": "First line.\nLag is high."}), 1),
        ("lag", "{'glossary' : ['lag']}", 0),
        ("延迟", json.dumps({"finding": "数据库的延迟很高"}), 1),
        ("lag", "数据库的lag很高", 1),
        ("विलंब", "विलंब अधिक है", 1),
        ("лаг", "Это флаг.", 0),
    ],
)
def test_a_term_is_used_as_a_whole_word(term, reply, used):
    recording = Recording().lock(make_contract(make_flagged_term(term, api="ms", db="rows")))
    assert recording.turn("api", "Go on.", reply).evaluate()["TermUtilization"] == used


def test_only_agent_text_after_the_lock_counts_as_use():
    recording = Recording(answer="The region is fine.").turn("api", "What is lag?", "Lag is time.")
    results = recording.lock().turn("db", format_handover(make_contract())).evaluate()
    assert results["TermUtilization"] == 0.5
    assert results.get_reasoning("TermUtilization").endswith("Never used: lag.")


def test_a_turn_that_was_recorded_twice_counts_once():
    recording = Recording().lock().tool("delegate_to_db", {"task": "Check lag."}, "No lag.")
    assert recording.evaluate().terms()["lag"]["references_after_lock"] == 2
    recording.turn("db", "input:db:Check lag.", "output:db:No lag.")
    assert recording.evaluate().terms()["lag"]["references_after_lock"] == 2


@pytest.mark.parametrize("name", ["LockRecall", "UnderSelected"])
def test_a_missed_term_is_in_the_details(name):
    recording = Recording().declare(api="- backlog: requests; queued", db="- backlog: unsent rows")
    assert recording.lock().evaluate().details(name) == {"missed": ["backlog"]}
