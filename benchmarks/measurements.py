"""A benchmark result: values against a baseline for each round, and a target for their ratio."""

import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class Measurement:
    name: str
    against: str
    unit: str
    #: The measured value and the baseline value of each round.
    rounds: list[tuple[float, float]]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return statistics.median(measured / baseline for measured, baseline in self.rounds)

    @property
    def medians(self) -> tuple[float, float]:
        measured, baseline = zip(*self.rounds, strict=True)
        return statistics.median(measured), statistics.median(baseline)

    @property
    def target(self) -> str:
        if not (self.at_least or self.at_most):
            return ""
        return f">= {self.at_least}" if self.at_least else f"<= {self.at_most}"

    @property
    def is_target_met(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"ratio": self.ratio, "met": self.is_target_met}


def time_call(work: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    work()
    return time.perf_counter() - start_time


async def time_awaitable(work: Awaitable[object]) -> float:
    start_time = time.perf_counter()
    await work
    return time.perf_counter() - start_time
