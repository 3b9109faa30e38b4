import pytest

from cognition_protocols.base.errors import InputError
from cognition_protocols.evaluation import Failed, Scored, Skipped
from cognition_protocols.evaluation.thresholds import Threshold, check_thresholds, combine_checks
from cognition_protocols.protocols.catalog import Catalog

METRICS = {
    "a": [Scored(name="M", value=0.6), Skipped(name="S", reason="no judge")],
    "b": [Scored(name="M", value=2), Failed(name="F", reason="outage")],
}


@pytest.mark.parametrize(
    ("text", "threshold"),
    [
        ("M>=0.6", Threshold("M", min=0.6)),
        (" a / M <= 1e3 ", Threshold("M", max=1000, protocol="a")),
        ("M<=30%", Threshold("M", max=0.3)),
        ("M >= 0.7 %", Threshold("M", min=0.007)),
        ("M==-1", Threshold("M", -1, -1)),
        ("Qualité du relais=1", Threshold("Qualité du relais", 1, 1)),
    ],
)
def test_a_valid_threshold_is_parsed(text, threshold):
    assert Threshold.parse(text) == threshold


@pytest.mark.parametrize(
    "text", ["", "M", "M>1", ">=1", "M>=", "M>=nan", "M>=0,6", "a/b/M>=1", "M>=%", "M>=1%%"]
)
def test_an_invalid_threshold_is_rejected_with_an_example(text):
    with pytest.raises(InputError, match="as in 'Concord"):
        Threshold.parse(text)


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ("M>=0.6", [(True, "M is 0.6"), (True, "M is 2")]),
        ("M<=0.6", [(True, "M is 0.6"), (False, "M is 2, above 0.6")]),
        ("a/M>=1", [(False, "M is 0.6, below 1")]),
        ("S>=0", [(None, "S was skipped: no judge")]),
        ("F>=0", [(None, "F failed: outage")]),
        ("b/S>=0", [(None, "S was not computed for this session")]),
    ],
)
def test_thresholds_are_checked_against_metrics(text, results):
    assert [
        (c.passed, c.message) for c in check_thresholds([Threshold.parse(text)], METRICS)
    ] == results


@pytest.mark.parametrize(
    ("texts", "passed"), [(["M>=0"], True), (["M>=0", "S>=0"], None), (["S>=0", "M>=1"], False)]
)
def test_a_failed_check_takes_precedence_over_an_unknown(texts, passed):
    assert combine_checks(check_thresholds(map(Threshold.parse, texts), METRICS)) is passed


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("ConcordProtocolShare<=30", "outside its range, 0 to 1; for 30%, write 0.3"),
        ("ConcordWorstOffSatisfaction==60", "outside its range, 0 to 1; for 60%, write 0.6"),
        ("ConcordRounds>=0", "outside its range, 1 or more"),
        ("ConcordBudgetUsed<=50", "far above its usual range"),
        ("ConcordRunTokens>=30%", "is not a share"),
        ("ConcordProtocolShare<=30%", None),
        ("ConcordProtocolShare<=1", None),
        ("ConcordBudgetUsed<=1.5", None),
        ("ConcordSelfPreferenceGap>=-10%", None),
    ],
)
def test_a_bound_in_the_wrong_unit_gives_a_warning(text, expected_message):
    warnings = Catalog.load().list_threshold_warnings([Threshold.parse(text)])
    assert [expected_message in warning for warning in warnings] == (
        [True] if expected_message else []
    )
