"""Every kernel is right in the interpreter, with the race detector on."""

import functools

import pytest

from harness import CATALOGUE, SUITE, case, problem, run_one
from pallasbench import kernels

HOPPER_ONLY = ("matmul", "attention")
PORTABLE = [name for name, task in SUITE.tasks.items() if task.category not in HOPPER_ONLY]


def interpret(task, dtype="bf16", gpu="h100"):
    return run_one(CATALOGUE.case(task, "pallas", "SMALL", dtype), gpu=gpu)


def assert_right(result):
    assert (result.status, result.reason) == ("ok", None)
    assert result.evidence == "interpreted"
    assert result.median_us is None
    assert 0 < result.tolerance_used < 0.75


@pytest.mark.parametrize("task", CATALOGUE.tasks)
def test_bf16(task):
    assert_right(interpret(task))


@pytest.mark.parametrize("task", SUITE.tasks)
def test_f16(task):
    assert_right(interpret(task, "f16"))


@pytest.mark.parametrize("task", [*PORTABLE, "L2/rmsnorm_residual_chunked", "L1/add_odd_size"])
def test_f32(task):
    assert_right(interpret(task, "f32"))


@pytest.mark.parametrize("gpu", ["a100", "b200"])
def test_other_gpus_run_the_portable_kernels_and_refuse_the_rest(gpu):
    for task in SUITE.tasks:
        result = interpret(task, gpu=gpu)
        if task in PORTABLE:
            assert_right(result)
        else:
            assert result.status == "unsupported"
            assert "compute capability 9" in result.reason


@pytest.mark.parametrize(("gpu", "parks"), [("h100", True), ("a100", False)])
def test_a_row_takes_one_pass_where_it_fits_on_chip(gpu, parks):
    result = interpret("L1/softmax_vocabulary", gpu=gpu)
    assert_right(result)
    assert result.config["park_in_smem"] is parks


@pytest.mark.parametrize("columns", [128, 129, 255, 1016, 1026, 2049, 3071, 5120])
def test_rows_of_any_width(columns):
    config = kernels.RowConfig(resident=1024, chunk=1024, park_in_smem=columns % 2 == 0)
    softmax = functools.partial(kernels.softmax, config=config)
    assert_right(run_one(case(problem("L1/softmax", rows=2, columns=columns), softmax)))
