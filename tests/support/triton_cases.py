"""Ways of configuring, checking and building Triton's cases."""

import functools
import json
import subprocess
import sys
from dataclasses import replace

from harness import ROOT, SUITE, checkout_environment, run_one
from pallasbench.toolchain.gpus import GPUS
from pallasbench.toolchain.mosaic_interpreter import posing_as

TRITON = {task: impl for (task, name), impl in SUITE.implementations.items() if name == "triton"}
TENSOR_INSTRUCTIONS = {"a100": "mma", "h100": "wgmma", "b200": "tcgen05_mma"}


def configured(task, **changes):
    impl = TRITON[task]
    return replace(impl, configure=lambda *x, **k: replace(impl.configure(*x, **k), **changes))


def function_of(problem, gpu="h100", **changes):
    impl = configured(problem.task.name, **changes)
    with posing_as(GPUS[gpu]):
        config = impl.configure(*problem.inputs, **problem.keywords)
    return functools.partial(impl.function, **problem.keywords, config=config)


def assert_right(case, gpu):
    result = run_one(case, gpu=gpu)
    assert (result.status, result.reason) == ("ok", None)
    assert (result.evidence, result.median_us) == ("interpreted", None)
    assert result.tolerance_used < 0.5  # Truncating to bf16, not rounding, would double it.


def built(*arguments):
    command = [sys.executable, ROOT / "tests/support/triton_builds.py", *arguments]
    environment = checkout_environment(TRITON_INTERPRET="0")
    return json.loads(subprocess.check_output(command, env=environment))
