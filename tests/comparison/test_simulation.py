"""A small, seeded part of ``make simulate``."""

import pytest

from tools import simulation
from tools.simulation import MAX_FALSE_POSITIVE_RATE, MIN_COVERAGE, SHAPES

pytestmark = pytest.mark.slow

DESIGNS = [((5, 5), False), ((20, 20), False), ((500, 20), False), ((5, 5), True), ((20, 20), True)]


@pytest.mark.parametrize(("sizes", "paired"), DESIGNS)
def test_identical_groups_rarely_get_a_verdict(sizes, paired):
    assert (
        simulation.measure_false_positive_rate(sizes, 150, paired=paired, measures=6)
        <= MAX_FALSE_POSITIVE_RATE
    )


@pytest.mark.parametrize(("sizes", "paired"), DESIGNS)
def test_intervals_cover_the_true_value(sizes, paired):
    rates = {
        n: simulation.measure_coverage(s, sizes, 250, paired=paired) for n, s in SHAPES.items()
    }
    assert min(rates.values()) >= MIN_COVERAGE, rates


@pytest.mark.parametrize("shape", SHAPES)
def test_a_real_change_is_found_among_other_measures(shape):
    _, among_others = simulation.measure_power(SHAPES[shape], (150, 150), 40, paired=False)
    assert among_others >= 0.7


@pytest.mark.parametrize("size", [12, 20, 50])
@pytest.mark.parametrize("shape", ["Yes/no, 77% to 50%", "Very skewed (σ 1), +100%"])
def test_a_large_change_is_rarely_called_no_difference(shape, size):
    assert (
        simulation.measure_miss_rate(SHAPES[shape], (size, size), 100, paired=False)
        <= MAX_FALSE_POSITIVE_RATE
    )


@pytest.mark.parametrize("is_rollout", [False, True])
def test_a_monitor_of_identical_groups_rarely_alarms(is_rollout):
    rate = simulation.measure_alarm_rate(300, 120, is_rollout=is_rollout)
    assert rate <= MAX_FALSE_POSITIVE_RATE


def test_repeated_tests_at_the_usual_level_would_alarm_too_often():
    rate = simulation.measure_alarm_rate(60, 30, is_rollout=False, alpha=0.05)
    assert rate > MAX_FALSE_POSITIVE_RATE
