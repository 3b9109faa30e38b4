import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cognition_protocols.session.payloads import decode_payload, to_number, to_optional_text
from cognition_protocols.session.prompts import PromptMessage, read_appended_messages, read_messages


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"a": 1}', {"a": 1}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ("{'a': None, 'b': \"it's True\"}", {"a": None, "b": "it's True"}),
        ('["\\ud83d", "\\ud83d\\ude00"]', ["?", "😀"]),
        (None, None),
    ],
)
def test_a_payload_is_decoded(text, value):
    assert decode_payload(text) == decode_payload(text, partial=True) == value


@pytest.mark.parametrize(
    "text", ["12", "[1] hello", "[1 of 3] hello", '"a" b', '["\\uZZZZ"]', "[" * 5000 + "]" * 5000]
)
def test_other_text_stays_text(text):
    assert decode_payload(text) == decode_payload(text, partial=True) == text


@pytest.mark.parametrize("truncation_marker", ["", "...", "…", "... [12 chars truncated]"])
def test_a_truncated_payload_is_decoded_only_with_partial(truncation_marker):
    text = '{"a": [1], "b": "un' + truncation_marker
    assert decode_payload(text) == text
    assert decode_payload(text, partial=True) == {"a": [1], "b": "un"}


@given(st.dictionaries(st.text(st.characters(categories=["L"])), st.text() | st.booleans()))
def test_a_python_repr_is_read_as_its_value(value):
    assert decode_payload(repr(value)) == value


@pytest.mark.parametrize("encode", [json.dumps, repr])
def test_truncation_at_any_offset_keeps_earlier_fields(encode):
    text = encode({"name": "kept", "rest": ["é😀\x01\n'\"", True, None, -1.5e30, {"a": {}}]})
    for end in range(text.index("kept") + 4, len(text)):
        assert decode_payload(text[:end], partial=True)["name"] == "kept", text[:end]


def test_text_can_always_be_encoded():
    assert to_optional_text({"é": "\ud83d"}) == '{"é": "?"}'


def test_only_finite_numbers_are_numbers():
    inputs = ["1.5", True, "nan", 10**400, [], None]
    assert list(map(to_number, inputs)) == [1.5, None, None, None, None, None]


def test_text_with_no_structure_is_one_message_of_unknown_role():
    assert read_messages("[note] hello") == (PromptMessage("", "[note] hello"),)


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_prompt_that_continues_another_gives_only_its_new_messages(separators):
    history = [{"role": "human", "content": text} for text in ("one", "two", "three")]
    first, longer, shifted = (
        json.dumps(part, separators=separators) for part in (history[:1], history, history[1:])
    )
    assert read_appended_messages(first, longer) == (
        PromptMessage("user", "two"),
        PromptMessage("user", "three"),
    )
    assert read_appended_messages(first, shifted) is None
    assert read_appended_messages(first, longer[:-5]) is None


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=5,
)


@given(st.lists(JSON_VALUES, max_size=2))
@example([{"a": "".join(map(chr, range(160))) + "\u2028😀", "b": [[], {}, 10**30]}])
@example([1e-7, 1e16, float("nan")])
@example([{1: "a", None: "b", False: "c"}])
@example([b"bytes", ("a", 1)])
@example(["\ud83d"])
def test_values_are_stored_as_the_standard_library_encodes_them(value):
    expected = json.dumps(value, ensure_ascii=False, default=str)
    assert to_optional_text(value) == expected.encode(errors="replace").decode()
