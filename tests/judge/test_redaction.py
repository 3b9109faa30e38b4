import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.judge.redaction import Redactor, take_prefix, take_suffix
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.sandbox.judge import Response
from cognition_protocols.session import parse_context
from tests.judge.questions import ask_judge

EXAMPLE = Path(__file__).parents[2] / "examples/sessions/both-protocols.json"
PERSONAL_VALUES = [
    ("EMAIL", "ann.o+work@mail.example.com"),
    ("EMAIL", "zoë@exämple.de"),
    ("EMAIL", "ann.o'neil@example.com"),
    ("PHONE", "+1 (415) 555-0132"),
    ("PHONE", "(415) 555-0132"),
    ("PHONE", "415.555.0132"),
    ("PHONE", "+442079460958"),
    ("PHONE", "020 7946 0958"),
    ("PHONE", "06 39 98 12 34"),
    ("CARD", "4111 1111 1111 1111"),
    ("CARD", "4111\u202f1111\u202f1111\u202f1111"),
    ("PHONE", "06\xa039\xa098\xa012\xa034"),
    ("PHONE", "415\u2011555\u20110132"),
    ("CARD", "4111111111111111"),
    ("CARD", "3782-822463-10005"),
    ("SSN", "078-05-1120"),
    ("IP", "192.0.2.17"),
    ("IP", "2001:db8::8a2e:370:7334"),
    ("IP", "2001:0db8:0000:0000:0000:ff00:0042:8329"),
]


@pytest.mark.parametrize(("kind", "value"), PERSONAL_VALUES)
@pytest.mark.parametrize("template", ["{}", "It is {}.", '<a x="{}">', "see: {}, 12/27", "'{}'"])
def test_personal_values_are_redacted(kind, value, template):
    assert Redactor().redact(template.format(value)) == template.format(f"[{kind}_1]")


@pytest.mark.parametrize(
    "text",
    [
        "2026-11-30 14:05:09",
        "0.4111111111111111",
        "version 1.2.3 or 1.2.3.4.5 or 999.1.1.1",
        "order 4111111111111112",
        "1 200 000 rows, +15% in 250 ms, scores 05 10 20",
        "std::vector, face::add, @lead",
    ],
)
def test_similar_text_is_not_redacted(text):
    assert Redactor().redact(text) == text


def test_a_card_is_found_after_other_digits():
    assert Redactor().redact("order 1042 4111 1111 1111 1111") == "order 1042 [CARD_1]"


@pytest.mark.parametrize("value", [value for _, value in PERSONAL_VALUES])
def test_an_excerpt_holds_a_value_whole_or_not_at_all(value):
    before, after = "word " * 200, " word" * 200
    text = before + value + after
    for size in (-3, 0, 1, len(value) // 2, len(value) - 1):
        assert take_prefix(text, 1000 + size) == before[: 1000 + size]
        assert take_suffix(text, 1000 + size) == after[-1000 - size :]
    assert take_prefix(text, 1000 + len(value)) == before + value
    assert take_suffix(text, 1000 + len(value)) == value + after


@given(st.lists(st.sampled_from([value for _, value in PERSONAL_VALUES]) | st.text("1 .-@a:+")))
def test_restoring_reverses_redaction(fragments):
    redaction, text = Redactor(), " ".join(fragments)
    assert redaction.restore(redaction.redact(text)) == text


def test_distinct_values_get_distinct_placeholders_in_keys_and_lists():
    data = {"a@example.com": ["b@example.com", ("a@example.com", 3)]}
    assert Redactor().redact(data) == {"[EMAIL_1]": ["[EMAIL_2]", ["[EMAIL_1]", 3]]}


@pytest.mark.parametrize(("redact", "sent"), [(None, "ann@example.com"), ("true", "[EMAIL_1]")])
def test_redaction_is_opt_in_and_quotes_are_restored(server, service, redact, sent):
    server.respond = lambda request: Response({"score": 1, "quote": request.data["text"]})
    assert (
        ask_judge(service(JUDGE_REDACT=redact), "Ask ann@example.com").quote
        == "Ask ann@example.com"
    )
    assert server.requests[0].data == {"text": f"Ask {sent}"}


def test_truncating_a_long_task_leaks_no_partial_value(server, service):
    catalog = Catalog.load()
    spec = {"skillPrefixes": ["concord-"], "rubrics": [{"name": "A", "question": "Good?"}]}
    catalog.add_definition(ProtocolDefinition(name="declared", spec=spec))
    task = "Pay with: " + "4111 1111 1111 1111, " * 600
    session = parse_context(json.loads(EXAMPLE.read_bytes()) | {"input_text": task})
    Pipeline(catalog, service(JUDGE_REDACT="true")).analyze(session)

    sent = [json.dumps(request.data) for request in server.requests]
    assert sum("Pay with: [CARD_1]" in text for text in sent) == 2
    assert not any("4111" in text for text in sent)
