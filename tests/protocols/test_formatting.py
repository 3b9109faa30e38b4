import pytest

from cognition_protocols.base.formatting import format_list, format_percent, truncate_line


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rows\r\n  behind", "rows behind"),
        (" " * 500 + "rows behind\n", "rows behind"),
        ("a\nb " * 50, "a b a b a b…"),
    ],
)
def test_text_is_collapsed_and_truncated(text, expected):
    assert truncate_line(text, 12) == expected


def test_a_long_list_reports_the_omitted_count():
    assert format_list("abcdefghij") == "a, b, c, d, e, f, g, h and 2 more"


def test_a_small_share_is_not_rounded_to_zero():
    assert [format_percent(share) for share in (0, 0.004, 0.375)] == ["0%", "under 1%", "38%"]
