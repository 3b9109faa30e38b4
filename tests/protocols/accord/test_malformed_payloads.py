"""No payload makes a metric fail, exceed its range or return an unstorable value."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.accord import (
    MARKER,
    Recording,
    format_handover,
    format_script_output,
    make_agreed_term,
    make_contract,
    make_flagged_term,
)

WORDS = ["INTENT-LOCKED", "agreed", "flagged", "LOCKED", "locked", "verify", "api", "延迟", MARKER]
KEYS = ["ok", "phase", "data", "status", "term", "agent", "definition", "variants", "id", "kind"]
VALUES = st.recursive(
    st.one_of(
        st.sampled_from([None, True, 10**400, 1e308, float("nan"), "\ud83d", *WORDS]),
        st.floats(),
        st.text(max_size=8),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)
WRAPPERS = st.lists(
    st.sampled_from(
        [
            json.dumps,
            lambda text: f"```json\n{text}\n```",
            lambda text: f'Voilà {{ "the result: {text} hope that helps }}',
            lambda text: text[: len(text) * 2 // 3],
            lambda text: "[" * 300 + text + "]" * 300,
        ]
    ),
    max_size=2,
)


def iter_container_keys(value):
    """Yield each (container, key) pair in the decoded JSON ``value``."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_container_keys(value[key])


@st.composite
def draw_corrupted(draw, factory):
    value = factory()
    for container, key in draw(
        st.lists(st.sampled_from(list(iter_container_keys(value))), max_size=3)
    ):
        container[key] = draw(VALUES)
    return value


def apply_wrappers(text, wrappers):
    for wrapper in wrappers:
        text = wrapper(text)
    return text


def assert_storable(results):
    for outcome in results.outcomes.values():
        assert outcome.status != "failed", outcome
        if outcome.status == "scored":
            assert 0 <= outcome.value <= (1 if outcome.unit in ("share", "boolean") else 1e18)
        assert len(outcome.model_dump_json()) < 100_000
    evaluation = results.evaluation
    stored = json.dumps(
        [evaluation.summary, evaluation.details], allow_nan=False, ensure_ascii=False
    )
    assert len(stored.encode()) < 100_000


@given(draw_corrupted(make_contract), draw_corrupted(make_contract), WRAPPERS, WRAPPERS)
def test_corrupted_contracts(locked, relayed, lock_wrappers, relay_wrappers):
    stdout = apply_wrappers(
        format_script_output("verify", locked_intent_contract=locked), lock_wrappers
    )
    relay = f"{MARKER}: {apply_wrappers(json.dumps(relayed), relay_wrappers)}"
    recording = Recording().script(["verify"], stdout).turn("api", relay).model(relay)
    assert_storable(recording.tool("send", {"text": relay}).evaluate())


@given(
    st.sampled_from(["handle", "lock", "status", "verify", "--state"]),
    draw_corrupted(
        lambda: json.loads(
            format_script_output("handle", status="SEND", phase="ground", locked=False)
        )
    ),
    WRAPPERS,
)
def test_corrupted_kernel_output(command, envelope, wrappers):
    stdout = apply_wrappers(json.dumps(envelope), wrappers)
    recording = Recording().script([command], stdout).tool("accord_merge", envelope, stdout)
    assert_storable(recording.evaluate())


@given(st.text(), st.text(), st.text(), VALUES, VALUES, VALUES)
def test_arbitrary_text_timestamps_and_token_counts(term, meaning, other, time, tokens, cached):
    recording = Recording(term, other).activate(startTime=time)
    recording.declare(api=f"- {term} means {meaning}", db=f"- {term}: {other}\n* {meaning}")
    recording.model(
        format_handover(make_contract()), tokens, cacheReadTokenCount=cached, startTime=time
    )
    recording.lock(make_contract(make_flagged_term(term, api=meaning, db=other)))
    assert_storable(recording.turn("api", other, term, startTime=time, duration=tokens).evaluate())


@pytest.mark.parametrize(
    "unit",
    [f'{MARKER}: {{"a":', f"{MARKER} ", '{"ok":', '"\\', "{", " ", "- a ", "\n- step", "lag_"],
)
def test_parsing_long_repetitive_input_terminates(unit):
    """At this input length, a quadratic algorithm would exceed the suite's timeout."""
    text = f'- {MARKER}: {{"{unit * (300_000 // len(unit))}'
    recording = Recording().script(["handle"], text).lock().declare(api=text)
    assert_storable(recording.turn("api", text, text).evaluate())


def test_a_huge_glossary_gives_bounded_results():
    entries = [make_agreed_term(f"term {number}") | {"variants": []} for number in range(600)]
    results = Recording().lock(make_contract(*entries)).evaluate()
    assert_storable(results)
    assert results["LockedTerms"] == results.evaluation.details["termCount"] == 600


def test_definitions_too_long_to_compare_are_skipped():
    letters = [chr(0x4E00 + number) for number in range(150)]
    api, db = ("".join(random.Random(seed).choices(letters, k=80_000)) for seed in (1, 2))
    results = Recording().lock(make_contract(make_flagged_term("lag", api=api, db=db))).evaluate()
    assert results["Converged", "LockPrecision"] == (1, "skipped")
    assert "too long" in results.get_reasoning("LockPrecision")
