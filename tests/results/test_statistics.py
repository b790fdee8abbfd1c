import random

import pytest

from harness import timed
from pallasbench.results.record import Status
from pallasbench.results.statistics import Estimate, estimate, fast_p, speedup, with_speedups


def test_the_interval_matches_the_textbook_ranks():
    assert estimate(range(1, 101)) == Estimate(50.5, 40, 61)
    assert estimate(range(1, 7)) == Estimate(3.5, 1, 6)
    assert estimate([3.0]) == Estimate(3, 3, 3)


def test_the_interval_covers_the_median_of_a_skewed_distribution():
    rng = random.Random(0)
    found = [estimate([rng.lognormvariate(0, 1) for _ in range(30)]) for _ in range(2000)]
    assert 0.94 < sum(e.low <= 1 <= e.high for e in found) / len(found) < 0.98


@pytest.mark.parametrize(
    ("ours", "changes", "verdict"),
    [
        ([200] * 9, {}, "faster"),
        ([800] * 9, {}, "slower"),
        ([390, 410] * 5, {}, "same"),
        ([200] * 9, {"throttled_share": 0.5}, "faster"),
        ([200] * 9, {"throttled_share": 1.0}, "cannot tell"),
        ([200] * 5, {}, "cannot tell"),
    ],
)
def test_verdicts(ours, changes, verdict):
    assert speedup(timed("pallas", ours, **changes), timed("xla", [400] * 9)).verdict == verdict


@pytest.mark.parametrize(
    "difference",
    [
        {"timer": "host"},
        {"cache": "warm"},
        {"device": "NVIDIA H200"},
        {"dtype": "f16"},
        {"shape": {"rows": 1}},
        {"ranks": 2},
        {"status": Status.WRONG},
    ],
)
def test_unlike_results_are_not_compared(difference):
    assert speedup(timed("pallas", [200] * 9, **difference), timed("xla", [400] * 9)) is None


@pytest.mark.parametrize(("ours_us", "compared"), [(99, False), (100, True)])
def test_a_host_clock_gives_no_ratio_for_a_short_gpu_kernel(ours_us, compared):
    ours, theirs = timed("pallas", [ours_us], timer="host"), timed("xla", [400], timer="host")
    assert (speedup(ours, theirs) is not None) == compared


def test_the_best_baseline_comes_first_and_fast_p_counts_failures():
    results = with_speedups(
        [
            timed("pallas", [100]),
            timed("xla", [300]),
            timed("triton", [120]),
            timed("pallas", [100], "L1/gelu"),
            timed("xla", [80], "L1/gelu"),
            timed("pallas", [1], "L1/softmax", status=Status.WRONG),
            timed("pallas", [1], "L1/matmul", status=Status.UNSUPPORTED),
            timed("pallas", [1], "L1/rmsnorm"),  # Has no baseline, so it is left out.
        ]
    )
    assert [(s.baseline, s.ratio) for s in results[0].speedups] == [("triton", 1.2), ("xla", 3)]
    scores = {score.p: score.share for score in fast_p(results)}
    assert scores == {0: 0.5, 0.9: 0.25, 1: 0.25, 1.5: 0, 2: 0}
