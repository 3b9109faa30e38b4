"""Measures how often `compare` is wrong, on made-up values whose truth is known.

``make simulate`` prints the tables that docs/guides/compare.md quotes from, and fails if a false
positive rate or a coverage is out of bounds. Paired values have a correlation of 0.81 before they
are skewed or reduced to yes/no.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from cognition_protocols.base.formatting import pluralize
from cognition_protocols.results.comparison.inference import (
    IndependentEstimate,
    PairedEstimate,
    draw_conclusions,
)
from cognition_protocols.results.monitors.evaluator import REPEATED_TEST_ALPHA

MAX_FALSE_POSITIVE_RATE, MIN_COVERAGE = 0.05, 0.93
SIZES = [(5, 5), (10, 10), (20, 20), (50, 50), (150, 150), (500, 500), (5, 500), (500, 20)]
MEASURES = 20
#: A monitor's defaults: a test every minute for 24 hours, on groups of at least 20 sessions.
TESTS_PER_WINDOW, MIN_GROUP_SIZE = 1440, 20
WINDOW_SIZES = [100, 1000]


class Shape(NamedTuple):
    #: Of a generator, each task's difficulty (standard normal), and the mean.
    draw: Callable
    baseline: float
    candidate: float
    yes_or_no: bool = False


def _draw_latent(random, tasks):
    """Standard normal, and mostly decided by the task."""
    return 0.9 * tasks + math.sqrt(1 - 0.9**2) * random.standard_normal(len(tasks))


def _make_lognormal_sampler(sigma):
    return lambda random, tasks, mean: (
        mean * np.exp(sigma * _draw_latent(random, tasks) - sigma**2 / 2)
    )


def _draw_binary(random, tasks, mean):
    return 1.0 * (ndtr(_draw_latent(random, tasks)) < mean)


def _draw_rounds(random, tasks, mean):
    return 1.0 + random.poisson((mean - 1) * np.exp(0.5 * tasks - 0.125))


def _draw_mostly_zero(random, tasks, mean):
    return _draw_binary(random, tasks, mean) * random.lognormal(-0.125, 0.5, len(tasks))


SHAPES = {
    "Skewed (σ 0.5), +30%": Shape(_make_lognormal_sampler(0.5), 1, 1.3),
    "Very skewed (σ 1), +100%": Shape(_make_lognormal_sampler(1), 1, 2),
    "Yes/no, 77% to 50%": Shape(_draw_binary, 0.77, 0.5, yes_or_no=True),
    "Yes/no, 97% to 80%": Shape(_draw_binary, 0.97, 0.8, yes_or_no=True),
    "Tied counts, 1.3 to 2": Shape(_draw_rounds, 1.3, 2),
    "Mostly zero, 20% to 50% not": Shape(_draw_mostly_zero, 0.2, 0.5),
}
SMALL_CHANGE = Shape(_make_lognormal_sampler(0.02), 1, 1.01)


def simulate_estimate(random, shape, sizes, *, paired, changed):
    tasks = [random.standard_normal(size) for size in sizes]
    baseline = shape.draw(random, tasks[0], shape.baseline)
    mean = shape.candidate if changed else shape.baseline
    candidate = shape.draw(random, tasks[0 if paired else 1], mean)
    if paired:
        return PairedEstimate(baseline, candidate, is_boolean=shape.yes_or_no)
    return IndependentEstimate(baseline, candidate, is_boolean=shape.yes_or_no)


def measure_false_positive_rate(sizes, runs, *, paired, measures=MEASURES):
    """The share of runs on identical groups in which any measure gets a verdict of a difference.

    The measures are of every shape in turn, and independent, which is the hardest case.
    """
    random, shapes = np.random.default_rng([1, *sizes]), list(SHAPES.values())
    false_positive_count = 0
    for run in range(runs):
        chosen = (shapes[(run + number) % len(shapes)] for number in range(measures))
        estimates = [
            simulate_estimate(random, s, sizes, paired=paired, changed=False) for s in chosen
        ]
        false_positive_count += any(
            conclusion.finding in ("higher", "lower") for conclusion in draw_conclusions(estimates)
        )
    return false_positive_count / runs


def measure_coverage(shape, sizes, runs, *, paired, changed=True):
    random = np.random.default_rng([2, *sizes])
    true_difference = shape.candidate - shape.baseline if changed else 0
    estimates = (
        simulate_estimate(random, shape, sizes, paired=paired, changed=changed) for _ in range(runs)
    )
    return (
        sum(
            low <= true_difference <= high
            for low, high in (e.compute_interval() for e in estimates)
        )
        / runs
    )


def measure_power(shape, sizes, runs, *, paired):
    """How often the change is found: as the only measure, and among unchanged others."""
    random = np.random.default_rng([3, *sizes])
    expected = "higher" if shape.candidate > shape.baseline else "lower"
    alone = among = 0
    for _ in range(runs):
        (conclusion,) = draw_conclusions(
            [simulate_estimate(random, shape, sizes, paired=paired, changed=True)]
        )
        alone += conclusion.finding == expected
        # Holm's correction asks at most this of it.
        among += (
            conclusion.finding == expected
            and conclusion.p_value * MEASURES <= MAX_FALSE_POSITIVE_RATE
        )
    return alone / runs, among / runs


def measure_miss_rate(shape, sizes, runs, *, paired):
    """How often groups that differ by the change are said to have no difference."""
    random = np.random.default_rng([4, *sizes])
    estimates = (
        simulate_estimate(random, shape, sizes, paired=paired, changed=True) for _ in range(runs)
    )
    return sum(draw_conclusions([sample])[0].finding == "alike" for sample in estimates) / runs


def measure_small_change_rate(sizes, runs, *, paired):
    """Return how often a 1% rise of a nearly deterministic measure is called higher."""
    random = np.random.default_rng([5, *sizes])
    estimates = (
        simulate_estimate(random, SMALL_CHANGE, sizes, paired=paired, changed=True)
        for _ in range(runs)
    )
    return sum(draw_conclusions([sample])[0].finding == "higher" for sample in estimates) / runs


def _compute_z_scores(shape, values, bounds):
    """Return the |z| of a normal approximation of the real test, for each window.

    `values` has an array per group, and `bounds` the start and end indices of each window in it.
    """
    moments = []
    for group, (starts, ends) in zip(values, bounds, strict=True):
        sums = np.cumulative_sum([group, group**2], axis=1, include_initial=True)
        mean, mean_square = (sums[:, ends] - sums[:, starts]) / (ends - starts)
        moments.append((ends - starts, mean, np.maximum(mean_square - mean**2, 1e-12)))
    (size, mean, variance), (other_size, other_mean, other_variance) = moments
    if shape.yes_or_no:
        difference = 2 * (np.arcsin(np.sqrt(other_mean)) - np.arcsin(np.sqrt(mean)))
        return abs(difference) / np.sqrt(1 / size + 1 / other_size)
    unpooled = variance / size + other_variance / other_size
    pooled = variance / other_size + other_variance / size
    return abs(other_mean - mean) / np.sqrt(np.maximum(pooled, unpooled))


def _simulate_window(random, shapes, window_size, *, is_rollout, changed, alpha):
    """Slide a window by its own length, and return whether any test finds a measure worse.

    The groups get equal traffic, or in a rollout the candidate replaces the baseline.
    """
    times = np.sort(random.uniform(-1, 1, 2 * window_size))
    is_candidate = times > 0 if is_rollout else random.random(len(times)) < 0.5
    group_times = times[~is_candidate], times[is_candidate]
    end_times = np.linspace(0, 1, TESTS_PER_WINDOW)
    bounds = np.array([np.searchsorted(group, [end_times - 1, end_times]) for group in group_times])
    bounds = np.unique(bounds[..., (bounds[:, 1] - bounds[:, 0]).min(0) >= MIN_GROUP_SIZE], axis=2)
    samples = [
        [
            shape.draw(random, random.standard_normal(len(group)), mean)
            for group, mean in zip(
                group_times,
                (shape.baseline, shape.candidate if changed else shape.baseline),
                strict=True,
            )
        ]
        for shape in shapes
    ]
    # The real tests are slow, so skip the windows that a z-test puts at over 10 times `alpha`.
    z_scores = np.max(
        [_compute_z_scores(*pair, bounds) for pair in zip(shapes, samples, strict=True)], axis=0
    )
    for index in np.argsort(-z_scores)[: (z_scores > -ndtri(5 * alpha / len(shapes))).sum()]:
        slices = [slice(*group) for group in bounds[..., index]]
        estimates = [
            IndependentEstimate(first[slices[0]], second[slices[1]], is_boolean=shape.yes_or_no)
            for shape, (first, second) in zip(shapes, samples, strict=True)
        ]
        for shape, conclusion in zip(shapes, draw_conclusions(estimates), strict=True):
            worse = "higher" if shape.candidate > shape.baseline else "lower"
            if conclusion.finding == worse and conclusion.p_value <= alpha:
                return True
    return False


def measure_alarm_rate(
    window_size, runs, *, is_rollout, measures=1, changed=False, alpha=REPEATED_TEST_ALPHA
):
    """Return the share of windows in which a monitor's comparison fails at least once."""
    random, shapes = np.random.default_rng([6, window_size]), list(SHAPES.values())
    alarm_count = 0
    for run in range(runs):
        chosen = [shapes[(run + number) % len(shapes)] for number in range(measures)]
        alarm_count += _simulate_window(
            random, chosen, window_size, is_rollout=is_rollout, changed=changed, alpha=alpha
        )
    return alarm_count / runs


def print_monitor_table(runs=300):
    """Print the alarm rates of monitors, and return whether the false ones are within bounds."""
    _print_heading("Sessions per window", [(size, size) for size in WINDOW_SIZES])
    false_rates = []
    for is_rollout, traffic in ((False, "equal traffic"), (True, "rollout")):
        for measures in (1, len(SHAPES)):
            rates = [
                measure_alarm_rate(size, runs, is_rollout=is_rollout, measures=measures)
                for size in WINDOW_SIZES
            ]
            name = f"False alarm, {traffic}, {pluralize(measures, 'measure')}"
            _print_row(name, [f"{rate:.1%}" for rate in rates])
            false_rates += rates
    rates = [measure_alarm_rate(n, runs // 2, is_rollout=False, changed=True) for n in WINDOW_SIZES]
    _print_row("Real change found, equal traffic, 1 measure", [f"{rate:.0%}" for rate in rates])
    return max(false_rates) <= MAX_FALSE_POSITIVE_RATE


def _print_row(name, cells):
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _print_heading(name, sizes):
    print()
    _print_row(name, [str(a) if a == b else f"{a} and {b}" for a, b in sizes])
    print("|---" * (len(sizes) + 1) + "|")


def main(runs=2000):
    is_within_bounds = True
    for paired in (False, True):
        sizes = [size_pair for size_pair in SIZES if not paired or size_pair[0] == size_pair[1]]
        _print_heading("Pairs" if paired else "Sessions per group", sizes)
        for measures, name in ((1, "1 measure"), (MEASURES, f"{MEASURES} measures")):
            count = runs * 2 if measures == 1 else runs // 2
            rates = [
                measure_false_positive_rate(n, count, paired=paired, measures=measures)
                for n in sizes
            ]
            _print_row(f"Any false verdict, {name}", [f"{rate:.1%}" for rate in rates])
            is_within_bounds &= max(rates) <= MAX_FALSE_POSITIVE_RATE
        rates = [
            min(
                measure_coverage(shape, size_pair, runs, paired=paired, changed=changed)
                for shape in SHAPES.values()
                for changed in (False, True)
            )
            for size_pair in sizes
        ]
        _print_row("Coverage, worst case", [f"{rate:.1%}" for rate in rates])
        is_within_bounds &= min(rates) >= MIN_COVERAGE
        rates = [
            max(
                measure_miss_rate(shape, size_pair, runs // 5, paired=paired)
                for shape in SHAPES.values()
            )
            for size_pair in sizes
        ]
        _print_row("Change overlooked, worst case", [f"{rate:.0%}" for rate in rates])
        rates = [
            measure_small_change_rate(size_pair, runs // 5, paired=paired) for size_pair in sizes
        ]
        _print_row("Rise of 1% reported", [f"{rate:.1%}" for rate in rates])
        is_within_bounds &= max(rates) <= MAX_FALSE_POSITIVE_RATE
        for name, shape in SHAPES.items():
            powers = (
                measure_power(shape, size_pair, runs // 5, paired=paired) for size_pair in sizes
            )
            _print_row(f"Power: {name}", [f"{alone:.0%} / {among:.0%}" for alone, among in powers])
    is_within_bounds &= print_monitor_table()
    return 0 if is_within_bounds else 1


if __name__ == "__main__":
    sys.exit(main())
