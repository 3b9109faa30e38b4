import json

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import Limits
from cognition_protocols.judge import JudgeService, JudgeSettings
from cognition_protocols.prices import PriceList
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.results.timeline import Timeline, TimelineItemNotFound
from cognition_protocols.sandbox.examples import EXAMPLES, Scenario, generate_session
from cognition_protocols.sandbox.judge import Response, ScriptedJudge
from cognition_protocols.session import parse_context, to_context
from cognition_protocols.traces import read_sessions
from tests.golden.test_golden import DECLARED, iter_recorded_runs
from tests.support import accord, concord
from tests.support.command import ROOT
from tests.support.protocols import StubProtocol, make_pipeline
from tests.support.rules import START, build_session, build_shell_call, write_protocol

SPAN_KEYS = ("agent_spans", "llm_spans", "tool_spans")


def generate_example(name):
    return generate_session(name, EXAMPLES[name])


def build_timeline(context, pipeline=None):
    session = parse_context(context) if isinstance(context, dict) else context
    result = (pipeline or make_pipeline()).analyze(session)
    return Timeline(session, result, Catalog.load()), result


def get_linked_calls(timeline, key):
    return timeline.get_page(about=key, limit=500).calls


def get_primary_call(timeline, key):
    (link,) = [item for item in timeline.get_page().links if item.key == key]
    return next(call for call in get_linked_calls(timeline, key) if call.id == link.call)


def get_texts(timeline, call, **options):
    return [part.text for part in timeline.get_text(call, **options).parts]


def find_unlinked_keys(timeline, result):
    """Return the keys of findings that lack a link. Metrics with the value 0 need none."""
    expected_keys = {f"{protocol.name}/verdict" for protocol in result.protocols}
    for protocol in result.protocols:
        name, details = protocol.name, protocol.details
        expected_keys |= {
            f"{name}/metric/{m.name}" for m in protocol.metrics if getattr(m, "value", 0)
        }
        expected_keys |= {f"{name}/term/{term['term']}" for term in details.get("terms", ())}
        for candidate in details.get("candidates", ()):
            expected_keys.add(f"{name}/candidate/{candidate['id']}")
            scores = zip(details["agents"], candidate["scores"], strict=True)
            expected_keys |= {
                f"{name}/score/{candidate['id']}/{a}" for a, s in scores if s is not None
            }
    return expected_keys - {link.key for link in timeline.get_page().links}


@pytest.fixture(scope="module")
def both_protocols():
    return build_timeline(generate_example("both-protocols"))


@pytest.fixture
def judge(monkeypatch):
    with ScriptedJudge() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        catalog = Catalog.load()
        catalog.add_definition(DECLARED)
        server.pipeline = Pipeline(catalog, JudgeService(JudgeSettings.load()))
        yield server


def test_pages_give_every_call_once_and_in_order(both_protocols):
    timeline, result = both_protocols
    pages = [timeline.get_page(limit=50)]
    while pages[-1].next_cursor:
        pages.append(timeline.get_page(cursor=pages[-1].next_cursor, limit=50))
    calls = [call for page in pages for call in page.calls]

    assert [len(page.calls) for page in pages] == [50, 50, 24]
    assert [call.position for call in calls] == list(range(124))
    assert [call.start for call in calls] == sorted(call.start for call in calls)
    assert {lane.agent: lane.model_calls for lane in pages[0].lanes} == {
        agent: counts.llm_calls for agent, counts in result.agent_counts.items()
    }
    assert timeline.get_page(around=calls[77].id, limit=50).offset == 50
    agent_calls = [call for call in calls if call.agent == "api"]
    assert timeline.get_page(agent="api", position=agent_calls[3].position + 1, limit=1).calls == [
        agent_calls[4]
    ]
    assert timeline.get_page(trace=False).links == []


def test_phases_and_rounds_follow_each_other(both_protocols):
    phases = both_protocols[0].get_page().phases
    assert [(item.title, item.round) for item in phases] == [
        *((name, None) for name in ("Init", "Roster", "Frame", "Glossary", "Verify")),
        *((name, 1) for name in ("Anchors", "Seeds", "Scores")),
        ("Repair 1 by support", 2),
    ]
    bounds = [position for item in phases for position in (item.first, item.last)]
    assert bounds == sorted(set(bounds))


def test_the_calls_linked_to_a_token_metric_sum_to_its_value(both_protocols):
    timeline, result = both_protocols
    accord, concord = ({m.name: m for m in item.metrics} for item in result.protocols)
    for metric in (item for item in concord.values() if item.unit == "tokens"):
        calls = get_linked_calls(timeline, f"concord/metric/{metric.name}")
        assert sum(call.input_tokens + call.output_tokens for call in calls) == metric.value
    calls = get_linked_calls(timeline, "accord/metric/AccordProtocolPromptTokens")
    assert sum(call.input_tokens for call in calls) == accord["AccordProtocolPromptTokens"].value


def test_no_agreement_links_to_the_least_satisfied_agent():
    timeline, _ = build_timeline(generate_example("no-agreement"))
    call = get_primary_call(timeline, "concord/verdict")

    assert (call.agent, call.quotes) == ("database", ["This leaves my part broken."])
    assert 'candidate_id="r2-api"><raw>57</raw>' in get_texts(timeline, call.id)[1]


def test_a_missed_term_leads_to_its_definitions(both_protocols):
    calls = get_linked_calls(both_protocols[0], "accord/term/backlog")
    assert [(call.agent, call.quotes) for call in calls] == [
        ("database", ["transactions waiting on a lock"]),
        ("support", ["unanswered customer e-mails"]),
    ]
    assert all(call.quotes[0] in get_texts(both_protocols[0], call.id)[0] for call in calls)


def test_a_stalled_run_links_to_the_reply_of_the_awaited_agent():
    run = concord.make_seeded_recording()
    run.handle(concord.make_score_reply("a", {"seed-a": 90, "seed-b": 20}))
    run.delegate("b", "Score them.", "I will not score these.")
    timeline, _ = build_timeline(run.session)

    assert "I will not" in get_texts(timeline, get_primary_call(timeline, "concord/verdict").id)[1]
    assert [item.status for item in timeline.get_page().phases][-1] == "unfinished"


def test_an_ignored_score_is_not_linked():
    run = concord.make_seeded_recording()
    run.handle(concord.make_score_reply("a", {"seed-a": (90, "First."), "seed-b": 20}))
    run.handle(concord.make_score_reply("a", {"seed-a": (10, "Too late."), "seed-b": 20}))
    calls = get_linked_calls(build_timeline(run.session)[0], "concord/score/seed-a/a")
    assert [call.quotes for call in calls] == [["First."]]


def test_a_judged_metric_leads_to_what_the_judge_objected_to(judge):
    def respond_with_stances(request):
        if "items" not in request.data:
            return Response()
        stances = [
            (item["item"], item["reasoning"].split(",")[0]) for item in request.data["items"]
        ]
        return Response({"stances": [{"item": item, "stance": word} for item, word in stances]})

    judge.respond = respond_with_stances
    run = concord.make_seeded_recording()
    run.activate()
    run.handle(
        concord.make_score_reply("a", {"seed-a": (90, "for, me"), "seed-b": (20, "against, it")})
    )
    run.handle(
        concord.make_score_reply(
            "b", {"seed-a": (85, "against, firmly"), "seed-b": (90, "for, me")}
        )
    )
    timeline, _ = build_timeline(run.session, judge.pipeline)

    for name in ("ConcordScoreFair", "ConcordOutcomeSatisfied"):
        assert [c.quotes for c in get_linked_calls(timeline, f"concord/metric/{name}")] == [
            ["against, firmly"]
        ]


def test_uptake_leads_to_the_message_that_the_judge_quoted(judge):
    quote = "Taking lag as milliseconds until the first byte"
    entry = {"term": "lag", "handling": "explicit_definition", "evidence": quote}
    judge.respond = lambda request: Response(
        {"terms": [entry]} if "terms" in request.data else None
    )
    timeline, result = build_timeline(generate_example("both-protocols"), judge.pipeline)
    call = get_primary_call(timeline, "accord/metric/AccordGlossaryUptake")

    assert call.quotes == [quote]
    assert quote in get_texts(timeline, call.id)[1]
    assert find_unlinked_keys(timeline, result) == set()


def test_every_finding_of_the_recorded_runs_links_to_calls(recorded_data, judge):
    files = [str(path) for path in sorted((recorded_data / "faults/protocols").glob("concord-*"))]
    sessions = [parse_context(run) for _, run in iter_recorded_runs(recorded_data)]
    for session in (*sessions, *read_sessions(files, Limits.load(), pytest.fail)):
        assert find_unlinked_keys(*build_timeline(session, judge.pipeline)) == set(), session.id


def test_declared_steps_are_phases_without_their_definition():
    catalog = Catalog.load([ROOT / "examples/release-protocol.yaml"])
    context = json.loads((ROOT / "examples/release-session.json").read_bytes())
    timeline, result = build_timeline(context, Pipeline(catalog, JudgeService(None)))

    assert [item.status for item in timeline.get_page().phases] == [
        "done",
        "done",
        "not_run",
        "done",
    ]
    assert [item.count for item in timeline.get_page().phases] == [2, 4, 0, 2]
    assert get_primary_call(timeline, "release/metric/StepOrderViolations").name.endswith("publish")
    assert find_unlinked_keys(timeline, result) == set()


@pytest.mark.parametrize("removed_keys", [("startTime", "endTime"), ("spanId",)])
def test_findings_are_traced_without_times_or_span_ids(removed_keys):
    context = dict(to_context(parse_context(generate_example("no-agreement"))))
    for span in (span for kind in SPAN_KEYS for span in context[kind]):
        for key in removed_keys:
            span.pop(key)
    timeline, _ = build_timeline(context)
    page, has_times = timeline.get_page(), "startTime" not in removed_keys

    assert len({call.id for call in page.calls}) == 77
    assert get_primary_call(timeline, "concord/verdict").quotes == ["This leaves my part broken."]
    assert {call.start is not None for call in page.calls} == {has_times}
    assert (bool(page.phases), "no times" in "".join(page.notes)) == (has_times, not has_times)


def test_calls_with_duplicate_ids_or_no_time_remain_distinct():
    spans = [
        {"spanId": "x", "toolName": "untimed"},
        {"spanId": "x", "toolName": "late", "startTime": 1.7e9 + 2},
        {"spanId": "tool-3", "toolName": "early", "startTime": 1.7e9, "failed": True},
    ]
    page = build_timeline({"session_id": "s", "tool_spans": spans})[0].get_page()

    assert [(call.id, call.name, call.start) for call in page.calls] == [
        ("tool-3", "early", 0),
        ("tool-3_", "late", 2),
        ("x", "untimed", None),
    ]
    assert page.lanes[0].strip == "xtt"
    assert page.notes == ["Listed last, for lack of a time: 1 call."]


def test_text_is_decoded_and_paginated():
    arguments = json.dumps({"command": "a\nb", "flags": ["-x"]})
    span = {"spanId": "t", "toolName": "sh", "toolArguments": arguments, "toolOutput": "é" * 9000}
    timeline, _ = build_timeline({"session_id": "s", "tool_spans": [span, {"spanId": "bare"}]})
    input_part, output_part = timeline.get_text("t").parts

    assert input_part.text == "command:\na\nb\nflags:\n  - -x"
    assert (len(output_part.text), output_part.length, output_part.next_offset) == (
        8000,
        9000,
        8000,
    )
    assert get_texts(timeline, "t", part="output", offset=8000) == ["é" * 1000]
    assert get_texts(timeline, "t", part="input", recorded=True) == [arguments]
    assert get_texts(timeline, "bare") == [None, None]


def test_a_prompt_omits_repeated_messages():
    first = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    second = [*first, {"role": "user", "content": "And?"}]
    spans = [{"spanId": str(n), "prompt": json.dumps(p)} for n, p in enumerate((first, second))]
    timeline, _ = build_timeline({"session_id": "s", "llm_spans": spans})
    later = timeline.get_text("1").parts[0]

    assert get_texts(timeline, "0")[0] == "[system]\nBe brief.\n\n[user]\nHi"
    assert (later.title, later.text) == ("Prompt (2 repeated messages left out)", "[user]\nAnd?")


def test_page_size_is_bounded():
    spans = [
        {"agentName": f"{n}" + "a" * 999, "toolName": "t" * 999, "toolArguments": "x" * 9999}
        for n in range(300)
    ]
    page = build_timeline({"session_id": "s", "tool_spans": spans})[0].get_page()

    assert len(page.model_dump_json()) < 80_000
    assert "Only the first 50 of 300 agents have a lane." in page.notes


def test_a_result_that_cannot_be_traced_still_shows_the_calls():
    catalog = Catalog.load()
    spec = {"skillPrefixes": ["concord-"], "steps": ["concord-initiator"]}
    catalog.add_definition(ProtocolDefinition(name="own", spec=spec))
    session = parse_context(generate_session("s", Scenario(concord_ending="SUCCESS")))
    result = Pipeline(catalog, JudgeService(None)).analyze(session)
    next(item for item in result.protocols if item.name == "own").details["steps"] = [1]
    page = Timeline(session, result, Catalog.load()).get_page()

    assert page.notes == ["The findings of own could not be traced; see the log."]
    assert page.calls and "concord/verdict" in {link.key for link in page.links}


def test_a_plugin_and_a_session_with_no_calls_give_an_empty_timeline():
    page = build_timeline({"session_id": "s"}, make_pipeline(StubProtocol("plugin")))[0].get_page()
    assert (page.call_count, page.lanes, page.links, page.notes) == (0, [], [], [])


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"cursor": "-1"}, InputError),
        ({"cursor": "²"}, InputError),
        ({"limit": 501}, InputError),
        ({"about": "concord/none"}, TimelineItemNotFound),
        ({"around": "none"}, TimelineItemNotFound),
    ],
)
def test_an_invalid_query_is_refused(both_protocols, arguments, error):
    with pytest.raises(error):
        both_protocols[0].get_page(**arguments)


def test_an_unparsable_score_names_no_least_satisfied_agent():
    context = generate_session(
        "made-up", Scenario(concord_ending="BEST_EFFORT", repairs=1, history_length=1)
    )
    malformed_json = json.dumps(context).replace(
        "This leaves my part broken.", "It breaks <b class=x>."
    )
    timeline, result = build_timeline(json.loads(malformed_json))
    assert "least satisfied" not in "".join(item.summary for item in result.protocols)
    (link,) = [item for item in timeline.get_page().links if item.key == "concord/verdict"]
    assert link.title == "Where the run ended"


def build_span(span_id, agent, start, end, **fields):
    times = {"startTime": START + start, "endTime": START + end}
    return {"spanId": span_id, "agentName": agent, **times, **fields}


def list_nested_calls(**spans):
    timeline, _ = build_timeline({"session_id": "s", **spans})
    return [" " * call.depth + call.id for call in timeline.get_page(nested=True).calls]


def test_concurrent_subagents_are_nested_under_their_delegations():
    assert list_nested_calls(
        agent_spans=[
            build_span("lead", "lead", 0, 20),
            build_span("a", "a", 1, 9, parentSpanId="lead"),
            build_span("b", "b", 2, 9),
        ],
        llm_spans=[build_span("b1", "b", 3, 4), build_span("a1", "a", 5, 6)],
        tool_spans=[
            build_span(f"to-{name}", "lead", 1, 9, toolName=f"delegate_to_{name}", toolOutput="ok")
            for name in "ab"
        ],
    ) == ["lead", " to-a", "  a", "   a1", " to-b", "  b", "   b1"]


def test_a_call_is_not_nested_by_time_in_overlapping_turns():
    turns = [build_span("first", "a", 0, 9), build_span("second", "a", 1, 9)]
    calls = [build_span("recorded", "a", 2, 3, parentSpanId="first"), build_span("x", "a", 4, 5)]
    nested = list_nested_calls(agent_spans=turns, llm_spans=calls)
    assert nested == ["first", " recorded", "second", "x"]


def test_a_cycle_of_parents_loses_no_call_and_has_a_bounded_depth():
    spans = [build_span(str(n), "a", n, n, parentSpanId=str((n - 1) % 40)) for n in range(40)]
    nested = list_nested_calls(tool_spans=spans)
    assert nested == [" " * min(n, 16) + str(n) for n in range(40)]


def test_the_costs_of_calls_and_of_the_outer_turn_equal_the_sessions(both_protocols):
    timeline, result = both_protocols
    calls, counts = timeline.get_page(limit=500).calls, result.counts

    assert sum(call.dollars or 0 for call in calls) == pytest.approx(counts.dollars)
    assert dict(calls[0].subtotal) == counts.model_dump(
        include=set(dict(calls[0].subtotal)), by_alias=False
    )


def test_calls_have_no_cost_unless_the_prices_are_those_of_the_analysis(tmp_path):
    (path := tmp_path / "prices.yaml").write_text("models: [{name: gpt-4o, input: 1, output: 1}]")
    session = parse_context(generate_example("no-protocol"))
    result = make_pipeline().analyze(session)
    page = Timeline(session, result, Catalog.load(), PriceList.load(path)).get_page()

    assert {call.dollars for call in page.calls} == {None}
    assert "other prices" in page.notes[0]


def test_each_user_message_is_listed_and_found_once():
    messages = [
        {"role": role, "content": text}
        for role, text in (("user", "Hi"), ("assistant", "Yes?"), ("user", "Ship (it)"))
    ]
    prompts = messages[:1], messages, [*messages, {"role": "assistant", "content": "Done"}]
    spans = [build_span(str(n), "a", n, n, prompt=json.dumps(p)) for n, p in enumerate(prompts)]
    timeline, _ = build_timeline({"session_id": "s", "llm_spans": spans})

    calls = timeline.get_page(only="messages").calls
    assert [call.user_messages for call in calls] == [["Hi"], ["Ship (it)"]]
    assert [call.id for call in timeline.get_page(query="ship (").calls] == ["1"]


@pytest.mark.parametrize("span_id", ["", "t0", "not printable"])
def test_a_violation_marks_its_call_whatever_its_span_id(span_id):
    session = build_session(*map(build_shell_call, ("ls", "git push -f", "git push -f")))
    session.tool_calls[2].span_id = span_id
    pipeline = Pipeline.from_environment([ROOT / "examples/rules/coding.yaml"])
    result = pipeline.analyze(session)

    timeline = Timeline(session, result, pipeline.catalog)
    assert [call.id for call in timeline.get_page(only="problems").calls] == ["t1", "tool-3"]
    linked_calls = get_linked_calls(timeline, "coding/rule/NoForcePush")
    assert [call.id for call in linked_calls] == ["t1", "tool-3"]

    # After a change, the third tool call may be another one.
    result.stale = True
    timeline = Timeline(session, result, pipeline.catalog)
    assert [call.id for call in timeline.get_page(only="problems").calls] == ["t1"]


def test_a_violation_of_a_message_marks_its_call_without_a_span_id(tmp_path):
    rule = (
        "name: NoPromise, when: {messages: [agent], where: 'event.text == \"Sure\"'}, maxCount: 0"
    )
    pipeline = Pipeline.from_environment([write_protocol(tmp_path, rule)])
    spans = [{"completion": text} for text in ("Hello", "Sure", "Bye")]
    timeline, _ = build_timeline({"session_id": "s", "llm_spans": spans}, pipeline)

    assert [call.id for call in timeline.get_page(only="violations").calls] == ["model-2"]


def test_an_invalid_contract_links_to_the_subject_of_its_error():
    contract = accord.make_contract(accord.make_agreed_term("region") | {"definition": ""})
    recording = accord.Recording().activate().lock(contract)
    timeline, _ = build_timeline(recording.context)
    (link,) = [item for item in timeline.get_page().links if item.key == "accord/verdict"]

    assert "agreed term 'region' has no definition" in link.title
    assert get_primary_call(timeline, link.key).quotes == ["region"]
