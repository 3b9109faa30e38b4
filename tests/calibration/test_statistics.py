from random import Random

import pytest
from scipy import stats

from cognition_protocols.calibration.result import compute_kappa, compute_rate


def expand_answers(table):
    """Expand counts of ``(expected, actual)`` pairs into answers, each in its own family."""
    pairs = [pair for pair, count in table.items() for _ in range(count)]
    return [(str(number), *pair) for number, pair in enumerate(pairs)]


@pytest.mark.parametrize(("count", "total"), [(0, 1), (0, 9), (7, 20), (9, 9)])
def test_independent_trials_get_the_exact_binomial_interval(count, total):
    estimate = compute_rate([(str(number), number < count) for number in range(total)])
    exact = stats.binomtest(count, total).proportion_ci()
    assert (estimate.low, estimate.high) == pytest.approx(exact, abs=1e-4)


def test_repeated_trials_do_not_narrow_the_interval():
    answers = expand_answers({(1, 1): 8, (1, 0): 2, (0, 0): 7, (0, 1): 3})
    assert compute_kappa(answers * 50) == compute_kappa(answers)


def test_one_large_family_does_not_count_as_many_observations():
    estimate = compute_rate([("large", True)] * 100 + [(str(number), True) for number in range(10)])
    assert estimate.low < 0.1


@pytest.mark.parametrize(
    ("table", "value"),
    [
        ({(1, 1): 20, (1, 0): 5, (0, 1): 10, (0, 0): 15}, 0.4),
        ({(1, 1): 90, (0, 1): 10}, 0),
        ({(1, 0): 5, (0, 1): 5}, -1),
        ({(1, 1): 2, (0, 0): 2, (1, 0.5): 2, (0, 0.5): 2}, 0.3333),
        ({(1, 1): 5}, None),
        ({(1, 1): 5, (1, 0): 1}, None),
        ({}, None),
    ],
)
def test_kappa(table, value):
    estimate = compute_kappa(expand_answers(table))
    assert (estimate and estimate.value) == value


@pytest.mark.parametrize("accuracy", [0.5, 0.8, 0.97])
@pytest.mark.parametrize("positive_rate", [0.5, 0.8])
def test_the_kappa_interval_covers_the_true_value_with_correlated_errors(accuracy, positive_rate):
    random = Random(1)
    predicted_positive_rate = positive_rate * accuracy + (1 - positive_rate) * (1 - accuracy)
    chance = positive_rate * predicted_positive_rate + (1 - positive_rate) * (
        1 - predicted_positive_rate
    )
    truth, covered = (accuracy - chance) / (1 - chance), []
    for _ in range(300):
        samples = []
        for family in map(str, range(16)):
            expected, is_correct = random.random() < positive_rate, random.random() < accuracy
            samples += [(family, expected, expected == is_correct)] * 3
        if estimate := compute_kappa(samples):
            covered.append(estimate.low <= truth <= estimate.high)
    assert sum(covered) / len(covered) >= 0.94
