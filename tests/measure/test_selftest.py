"""The timer's self-test must be able to fail."""

import pytest

from harness import timed
from pallasbench.measure.selftest import judge
from pallasbench.results.record import Status


def copies(single_us, double_us, gbps=3000):
    return [timed("copy", [single_us]), timed("copy", [double_us], gbps=gbps)]


HOST = copies(740, 1460)


@pytest.mark.parametrize(
    ("cupti", "failure"),
    [
        (copies(715, 1430), None),
        (copies(1200, 1430), "twice the bytes"),
        (copies(715, 1430, gbps=4000), "datasheet"),
        (copies(715, 1430, gbps=300), "datasheet"),
        (copies(600, 1200), None),
        (copies(800, 1600), "host clock"),
        ([timed("copy", [1], status=Status.ERROR, median_us=None, reason="lost")] * 2, "lost"),
    ],
)
def test_judgement(cupti, failure):
    failed = [check for check in judge({"host": HOST, "cupti": cupti}) if not check.passed]
    assert [(c.timer, failure in c.finding) for c in failed] == [("cupti", True)] * bool(failure)
