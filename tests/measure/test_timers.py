import sys
import time
from types import SimpleNamespace

import pytest

from fake_gpu import FakeGpu, Kind
from harness import needs
from pallasbench import packages
from pallasbench.measure.timers import CuptiTimer, HostTimer


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu()
    monkeypatch.setitem(sys.modules, "cupti", SimpleNamespace(cupti=gpu))
    return gpu


def test_cupti_spans_first_start_to_last_end_and_leaves_out_the_flush(gpu):
    def call():
        gpu.work(10, Kind.MEMSET, bytes=64)
        gpu.work(100, delay_us=7)
        gpu.work(20, Kind.MEMCPY, delay_us=-50)  # On another stream, inside the kernel's span.

    timer = CuptiTimer(gpu)
    gpu.work(9999)  # Such as an earlier check.
    assert timer.sample_us(call, 3) == [117] * 3
    assert gpu.events.count("flush") == 3


def test_cupti_gives_no_time_for_a_call_that_it_did_not_see(gpu):
    with pytest.raises(RuntimeError, match="no work"):
        CuptiTimer(gpu).sample_us(lambda: None, 2)


def test_cupti_gives_no_time_when_records_are_lost(gpu):
    with pytest.raises(RuntimeError, match="0 of 2 calls"):
        CuptiTimer(gpu).sample_us(lambda: gpu._buffer.clear(), 2)


@needs(packages.CUPTI)
def test_the_fake_has_the_names_that_cupti_has():
    from cupti import cupti

    assert all(cupti.ActivityKind[kind.name] == kind for kind in Kind)
    assert all(hasattr(cupti, name) for name in dir(FakeGpu) if name.startswith("activity_"))
    assert all(hasattr(cupti.ActivityMemset4, name) for name in ("kind", "start", "end", "bytes"))


def test_the_host_clock_flushes_outside_its_span_and_waits_inside_it(gpu, monkeypatch):
    monkeypatch.setattr(time, "perf_counter_ns", lambda: gpu.events.append("clock") or gpu.now_ns)
    timer = HostTimer(gpu)
    assert timer.sample_us(lambda: gpu.work(100), 1) == [105]
    assert gpu.events == ["flush", "clock", "synchronize", "clock"]
    assert timer.cache == "cold"
