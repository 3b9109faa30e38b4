"""A row of the table equals the row of its result, although the table keeps only compact facts."""

import hashlib
import json
from collections import Counter
from random import Random

import pytest
from msgspec import msgpack

from cognition_protocols.detection.detector import Evidence
from cognition_protocols.evaluation import Failed, Scored, Skipped
from cognition_protocols.evaluation.outcomes import RuleResult, Violation
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.results import name_columns, row_facts
from cognition_protocols.results.model import (
    Counts,
    Failure,
    ProtocolResult,
    SessionResult,
    SkillResult,
)
from cognition_protocols.results.overview import OverviewQuery, compute_totals, get_page
from cognition_protocols.results.redaction import redact_content
from cognition_protocols.results.revisions import mark_stale_protocols
from cognition_protocols.results.row_facts import (
    EvaluationFacts,
    RowFacts,
    decode_outline,
    decode_row_facts,
)
from cognition_protocols.results.rows import build_row
from cognition_protocols.results.table import SessionTable

CATALOG = Catalog.load()


def list_rows(table):
    return json.loads(json.dumps(get_page(table, OverviewQuery(sort="id"))["rows"]))


@pytest.mark.parametrize("has_content", [True, False])
def test_rows_equal_those_of_their_results(results, has_content):
    copies = {name: result.model_copy(deep=True) for name, result in results.items()}
    copies["odd"] = odd = results["both-protocols"].model_copy(deep=True)
    odd.session_id, odd.scores, odd.mixed_labels = "odd", {"reward": 0.5}, {"team": ["a", "b"]}
    odd.stale, odd.stale_protocols, odd.warnings = True, ["accord", "gone"], ["stale"]
    odd.failures = [Failure(protocol="other", reason="DetectorFailed", message="made up")]
    concord = odd.protocols[1]
    concord.metrics[0] = Failed(name=concord.metrics[0].name, reason="made up")
    concord.summary, concord.details = "CONCORD was cancelled: a quote", {"outcome": "ABORTED"}
    table = SessionTable(CATALOG, has_content=has_content)

    table.add_facts({key: RowFacts.from_result(item, CATALOG) for key, item in copies.items()})

    shown = [item if has_content else redact_content(item, CATALOG) for item in copies.values()]
    shown.sort(key=lambda result: result.session_id)
    assert list_rows(table) == [build_row(result, CATALOG) for result in shown]
    assert get_page(table, OverviewQuery(q="a quote"))["rows"][has_content:] == []


def test_rows_survive_the_removal_of_unused_templates(results):
    table = SessionTable(CATALOG)
    for result in results.values():
        table.add(result)
    *removed_ids, kept_id = results

    table.discard(removed_ids)
    assert list_rows(table) == [build_row(results[kept_id], CATALOG)]

    table.add(results[removed_ids[0]])
    expected_ids = sorted([kept_id, removed_ids[0]])
    assert list_rows(table) == [build_row(results[key], CATALOG) for key in expected_ids]


def build_varied_result(number):
    """Return a made-up result whose agents, skills, warning and rule statuses are its own."""
    random, rules, metrics = Random(number), [], []
    agents = [f"subagent-{number}", *random.sample(["lead", "critic", "coder", "tester"], 2)]
    for name in "ABCDEF":
        status = random.choice(["passed", "violated", "unknown", "not-applicable"])
        violation = Violation(cause="stale", agent=agents[0], message="made up")
        rules.append(
            RuleResult(
                name=name,
                status=status,
                reason=f"reason {number % 3}" if status == "unknown" else "",
                violations=[violation] if status == "violated" else [],
            )
        )
        metrics.append(
            Scored(name=name, value=status == "passed")
            if status in ("passed", "violated")
            else Skipped(name=name, reason="made up")
        )
    run = ProtocolResult(
        name="shop",
        enabled=True,
        activated=True,
        agents_enabled=agents[:2],
        agents_activated=[random.choice(agents)],
        agents_uncertain=[random.choice(agents)],
        rules=rules,
        metrics=metrics,
    )
    skills = [
        SkillResult(name=name, listed=True, used=random.choice([True, False, None]))
        for name in random.sample(["plan", "review", "ship", "test", "pack:handoff-start"], 3)
    ]
    return SessionResult(
        session_id=f"s{number:04}",
        agents=agents,
        skills=skills,
        use_seen=True,
        warnings=[f"{number} made-up calls"],
        protocols=[run],
    )


def build_varied_table(count):
    table, results = SessionTable(CATALOG), list(map(build_varied_result, range(count)))
    table.add_facts({result.session_id: RowFacts.from_result(result) for result in results})
    return table, [build_row(result, CATALOG) for result in results]


def list_all_rows(table):
    return json.loads(json.dumps([table.get_row(i) for i in table.sort_by_id(table.indices)]))


def test_names_and_rule_statuses_add_no_templates():
    table, rows = build_varied_table(100)

    assert list_all_rows(table) == rows
    # One for each status that these sessions have as a whole: violated and unknown.
    assert len(table.count_templates(table.indices)) == 2


def test_totals_count_the_names_of_each_row():
    table, rows = build_varied_table(100)
    counts = Counter(facet for row in rows for facet in row["facets"])
    runs = [row["runs"][0] for row in rows]
    sessions = Counter(
        name for run in runs for name in {*run["agentsEnabled"], *run["agentsUncertain"]}
    )
    agents = [
        {"name": name, "sessions": count}
        | {key: counts[f"agent-{key}=shop/{name}"] for key in ("enabled", "activated", "uncertain")}
        for name, count in sorted(sessions.items())
    ]
    agents.sort(
        key=lambda use: ((use["activated"] + use["uncertain"]) / use["sessions"], -use["sessions"])
    )

    totals = compute_totals(table, OverviewQuery())

    (protocol,) = totals["protocols"]
    assert (protocol["agents"], protocol["agentCount"]) == (agents[:50], 104)
    for kind in ("skill", "violated", "passed"):
        ranking = totals["summary"]["facets"][kind]
        assert [count for _, count in ranking] == [counts[f"{kind}={name}"] for name, _ in ranking]
        assert len(ranking) == 5
    for facet in (
        "agent=lead",
        "skill=ship",
        "unknown=shop/A",
        "unknown-reason=shop/B: reason 1",
        "rules=unknown",
    ):
        query = OverviewQuery.from_parameters([facet.split("=")])
        assert compute_totals(table, query)["matched"] == counts[facet] > 0


def test_rows_survive_the_removal_of_unused_names(monkeypatch):
    monkeypatch.setattr(name_columns, "_MIN_COMPACTED_NAME_COUNT", 10)
    table, rows = build_varied_table(20)

    table.discard([row["id"] for row in rows[2:]])
    table.add(build_varied_result(2))

    assert list_all_rows(table) == rows[:3]
    assert "subagent-3" not in table.name_columns.names


def test_the_skills_of_a_row_decide_whether_a_new_protocol_applies():
    catalog, rule = Catalog.load(), {"name": "Few", "when": {"tools": ["refund"]}, "maxCount": 1}
    spec = {"skillPrefixes": ["handoff-"], "rules": [rule]}
    catalog.add_definition(ProtocolDefinition(name="handoff", spec=spec))
    table, results = SessionTable(catalog), list(map(build_varied_result, range(20)))

    table.add_facts(
        {
            item.session_id: decode_row_facts(RowFacts.from_result(item).encode(), False)
            for item in results
        }
    )

    rows = [build_row(mark_stale_protocols(result, catalog), catalog) for result in results]
    assert list_all_rows(table) == rows
    kinds = {(row["stale"], "unknown=handoff/Few" in row["facets"]) for row in rows}
    assert kinds == {(False, False), (True, False), (True, True)}


def test_the_stored_shape_changes_only_with_the_format():
    violation = Violation(cause="stale", agent="lead", message="made up")
    rules = [
        RuleResult(name="A", status="violated", violations=[violation]),
        RuleResult(name="B", status="unknown"),
        RuleResult(name="C", status="passed"),
    ]
    metrics = [
        Scored(name="A", value=2),
        Skipped(name="B", reason="r"),
        Failed(name="C", reason="r"),
    ]
    common = {"enabled": True, "activated": True, "agents_activated": ["lead"], "metrics": metrics}
    attempt = Evidence(kind="attempted", agent="lead", skill="vote")
    result = SessionResult(
        session_id="s",
        start_time="2026-03-01T00:00:00Z",
        labels={"team": "a"},
        mixed_labels={"model": ["b", "c"]},
        scores={"reward": 0.5},
        agents=["lead"],
        counts=Counts(input_tokens=1, dollars=2, seconds=3, dollars_lower_bound=4),
        failures=[Failure(protocol="other", reason="DetectorFailed", message="made up")],
        skills=[SkillResult(name="ship", listed=True, used=True, agents_failed=["lead"])],
        protocols=[
            ProtocolResult(name="shop", rules=rules, summary="made up", **common),
            ProtocolResult(name="concord", finished=False, counts=Counts(dollars=1), **common),
            ProtocolResult(name="vote", agents_uncertain=["lead"], evidence=[attempt]),
        ],
    )

    def expand_outlines(value):
        """Compressed bytes may differ between versions of zstd."""
        if isinstance(value, list):
            return list(map(expand_outlines, value))
        is_zstd = isinstance(value, bytes) and value.startswith(b"\x28\xb5\x2f\xfd")
        return decode_outline(value) if is_zstd else value

    stored = expand_outlines(msgpack.decode(RowFacts.from_result(result).encode()))
    shape = repr((RowFacts.__struct_fields__, EvaluationFacts.__struct_fields__, stored))

    assert (row_facts._FORMAT, hashlib.sha256(shape.encode()).hexdigest()[:16]) == (
        2,
        "0ee700d1f3ad9947",
    ), "increment row_facts._FORMAT, so that stored facts are rebuilt, and update both values here"
