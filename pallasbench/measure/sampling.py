"""When each case is sampled, and when to stop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pallasbench.measure.cuda import ClockState
from pallasbench.measure.timers import Timer
from pallasbench.results.statistics import estimate

BATCH = 5
FEWEST_ADAPTIVE = 20
MOST_ADAPTIVE = 2000
CPU_BUDGET_S = 0.1  # CPU times seldom settle, and say nothing about a GPU.


@dataclass(frozen=True)
class Sampling:
    """With no `n_trials`, sampling ends once medians are known to `precision`, or time is up."""

    n_trials: int | None = None
    n_warmup: int = 10
    precision: float = 0.005
    budget_s: float = 0.5  # For each case.


@dataclass
class Series:
    samples_us: list[float] = field(default_factory=list)
    clocks: list[ClockState] = field(default_factory=list)  # One reading a batch.


def interleave(
    calls: Sequence[Callable[[], object]],
    timer: Timer,
    sampling: Sampling,
    on_turn: Callable[[int], None] = lambda index: None,
    read_clock: Callable[[], ClockState | None] = lambda: None,
) -> list[Series]:
    """Samples the calls in turns, A B, B A and so on, so that a drifting clock slows all alike."""
    for index, call in enumerate(calls):
        on_turn(index)
        for _ in range(sampling.n_warmup):
            call()

    series = [Series() for _ in calls]
    order = list(range(len(calls)))
    deadline = time.monotonic() + sampling.budget_s * len(calls)
    while count := _next_batch(series, sampling, deadline):
        for index in order:
            on_turn(index)
            series[index].samples_us += timer.sample_us(calls[index], count)
            if clock := read_clock():
                series[index].clocks.append(clock)
        order.reverse()
    return series


def _next_batch(series: Sequence[Series], sampling: Sampling, deadline: float) -> int:
    taken = len(series[0].samples_us)
    if sampling.n_trials is not None:
        return min(BATCH, sampling.n_trials - taken)
    if taken >= MOST_ADAPTIVE or (taken > BATCH and time.monotonic() > deadline):
        return 0
    if taken < FEWEST_ADAPTIVE:
        return BATCH
    known = all(estimate(s.samples_us).uncertainty <= sampling.precision for s in series)
    return 0 if known else BATCH
