"""Times one case in two workers by turns, so that a drifting clock slows both alike."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from pallasbench.results.record import Result
from pallasbench.results.statistics import Estimate, estimate

BATCH = 5
LONG_CALL_US = 10_000  # Of these, a turn takes one sample.
ROUNDS_BETWEEN_LOOKS = 8
MOST_ROUNDS = 128
BUDGET_US = 1e6  # Of sampled time, on both sides together.


@dataclass(frozen=True)
class Batch:
    samples_us: Sequence[float]
    throttled: bool = False


class Contender(Protocol):
    """One side's worker. It holds the case that was last built, until that fails."""

    def renew(self, draw: int) -> None: ...

    def close(self) -> None: ...

    def build(self, case: Result) -> Result: ...

    def check(self) -> Result: ...

    def sample(self, count: int) -> Batch:
        """Raises `Failed`."""

    def check_again(self) -> Result: ...


class Failed(Exception):
    def __init__(self, contender: Contender, result: Result) -> None:
        self.contender, self.result = contender, result


@dataclass(frozen=True)
class Timing:
    """What one pair of workers showed. `ratio` is new over old."""

    ratio: Estimate
    old_us: float
    throttled: bool  # In every batch of either side.


def time_in_turns(old: Contender, new: Contender, precision: float) -> Timing:
    """Rounds of ABBA and BAAB, each of which gives a ratio in which a steady drift cancels."""
    sides = (old, new)
    count = BATCH if max(side.sample(1).samples_us[0] for side in sides) < LONG_CALL_US else 1
    ratios: list[float] = []
    medians_us: tuple[list[float], list[float]] = ([], [])
    throttled, spent_us = [True, True], 0.0
    while True:
        for _ in range(ROUNDS_BETWEEN_LOOKS):
            outer = len(ratios) % 2
            for index in (outer, 1 - outer, 1 - outer, outer):
                batch = sides[index].sample(count)
                medians_us[index].append(statistics.median(batch.samples_us))
                throttled[index] &= batch.throttled
                spent_us += sum(batch.samples_us)
            ratios.append(math.sqrt(math.prod(medians_us[1][-2:]) / math.prod(medians_us[0][-2:])))
        ratio = estimate(ratios)
        if ratio.uncertainty <= precision or spent_us >= BUDGET_US or len(ratios) >= MOST_ROUNDS:
            return Timing(ratio, statistics.median(medians_us[0]), any(throttled))
