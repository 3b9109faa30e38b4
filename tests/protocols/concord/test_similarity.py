from difflib import SequenceMatcher

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cognition_protocols.protocols.concord.metrics.judged import CandidateComparator


def is_similar(first, second):
    return CandidateComparator({"x": first, "y": second}).is_similar("x", "y")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Restart the API! | RATIONALE fast", "restart-the-api |rationale: safe", True),
        ("restart the api servers now", "restart the api server now", True),
        ("restart the api", "add an index", False),
        ("use c++", "use c", False),
        ("Перезапустить сервис", "перезапустить сервис.", True),
        ("перезапустить сервис", "добавить индекс", False),
        ("サービスを再起動", "索引を追加する", False),
        ("काम", "कीम", False),
        ("café", "cafe\u0301", True),
        ("👍", "👎", False),
        ("", "", False),
    ],
)
def test_candidate_similarity(first, second, expected):
    assert is_similar(first, second) is expected


@given(st.text("abcdefgh", min_size=10, max_size=120), st.data())
def test_fast_paths_agree_with_difflib(text, data):
    edited = list(text)
    for index in data.draw(st.lists(st.integers(0, len(text) - 1), max_size=len(text) // 5)):
        edited[index] = data.draw(st.sampled_from(["", "x", "xy"]))
    other = "".join(edited)
    assert is_similar(text, other) == (SequenceMatcher(None, text, other).ratio() >= 0.9)
