import json

from cognition_protocols.activity import list_dialogue_events, list_distinct_turns, list_events
from cognition_protocols.session import AgentCall, LLMCall, Session, ToolCall


def build_session():
    """Build a session in which lead runs a script and delegates to db, recorded twice."""
    script = json.dumps({"skill": "relay-send", "script": "send.py", "args": ["--to", "db"]})
    script_output = json.dumps({"exit_code": 0, "stdout": "sent"})
    delegation_fields = {"input": '{"task": "Why?"}', "output": "Lag.", "start": 5, "end": 8}
    return Session(
        "s",
        [
            AgentCall(span_id="a1", agent="lead", start=1, end=9, input="Fix it.", output="Done."),
            AgentCall(span_id="a2", agent="db", start=6, end=7, input="Why?", output="Lag."),
        ],
        [LLMCall(span_id="m1", agent="lead", start=1.5, end=2, output="Let me see.")],
        [
            ToolCall(
                span_id="t1",
                name="run_skill_script",
                agent="lead",
                start=3,
                end=4,
                input=script,
                output=script_output,
            ),
            ToolCall(span_id="t2", name="delegate_to_db", agent="lead", **delegation_fields),
        ],
    )


def test_events_are_ordered_and_have_speakers_and_span_ids():
    assert [
        (e.kind, e.speaker, e.text.strip(), e.span_id) for e in list_events(build_session())
    ] == [
        ("task", "", "Fix it.", ""),
        ("request", "", "Fix it.", "a1"),
        ("completion", "lead", "Let me see.", "m1"),
        ("activation", "lead", "relay-send", "t1"),
        ("command", "lead", "send.py --to db", "t1"),
        ("output", "send.py", "sent", "t1"),
        ("request", "lead", "Why?", "t2"),
        ("request", "", "Why?", "a2"),
        ("reply", "db", "Lag.", "a2"),
        ("reply", "db", "Lag.", "t2"),
        ("reply", "lead", "Done.", "a1"),
        ("answer", "lead", "Done.", ""),
    ]


def test_a_turn_that_was_recorded_twice_is_in_the_dialogue_once():
    messages = [(e.speaker, e.recipient, e.text) for e in list_dialogue_events(build_session())]
    assert messages == [("lead", "db", "Why?"), ("db", "lead", "Lag.")]
    assert [turn.span_id for turn in list_distinct_turns(build_session())] == ["a1", "t2"]
