import subprocess
import sys
from dataclasses import replace

import pytest

from harness import SUITE, checkout_environment, cli, needs, problem, results_in, run_one
from pallasbench import packages
from pallasbench.implementation import Case
from pallasbench.task import DTYPES, Problem
from pallasbench.toolchain.gpus import GPUS, Mode, Target


@needs(packages.TRITON)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("task", "lengths"),
    [
        ("L1/softmax", {"rows": 37, "columns": 1000}),
        ("L1/matmul", {}),
        ("L1/matmul", {"m": 2200, "k": 70, "n": 300}),  # Ragged everywhere, and a short last band.
    ],
)
def test_triton_is_right_in_its_interpreter(task, lengths, dtype):
    result = run_one(Case(problem(task, dtype, **lengths), SUITE.implementations[task, "triton"]))
    assert (result.status, result.evidence, result.median_us) == ("ok", "interpreted", None)
    assert result.tolerance_used < 0.5  # Truncating to bf16, not rounding, would double it.


@needs(packages.TORCH)
@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_is_right_on_the_cpu(dtype):
    small = problem("L1/matmul", dtype, m=32, n=64)
    assert run_one(Case(small, SUITE.implementations["L1/matmul", "torch"])).timed


@needs(packages.CUDA_PLUGIN, packages.TRITON, packages.FA4)
@pytest.mark.parametrize(
    ("gpu", "tensor"), [("a100", "mma"), ("h100", "wgmma"), ("b200", "tcgen05_mma")]
)
def test_triton_and_fa4_compile_to_each_gpus_tensor_instruction(gpu, tensor, tmp_path):
    done = cli("compile", "--gpu", gpu, "--size", "LARGE", "--impls", "triton", "fa4", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    results = results_in(tmp_path / "results")
    assert all(result["evidence"] == "compiled" for result in results.values())
    softmax, matmul = results["L1/softmax", "triton"], results["L1/matmul", "triton"]
    assert set(softmax["instructions"]) == {"load_16B", "store_16B"}
    assert {tensor, "cp_async"} <= set(matmul["instructions"])
    assert softmax["spill_bytes"] == matmul["spill_bytes"] == 0
    assert tensor in results["L3/flash_attention", "fa4"]["instructions"]


THROUGH_JAX_TRITON = """
import functools
from pallasbench.catalogue import Catalogue, Selection, Sources
from pallasbench.toolchain import deviceless, gpus

gpu = gpus.GPUS["h100"]
with deviceless.compiling_for(gpu):
    for case in Catalogue.load(Sources()).select(Selection(size="LARGE", impls=["triton"])):
        impl, inputs = case.implementation, deviceless.place(case.problem.inputs, gpu)
        function = functools.partial(impl.function, config=impl.configure(*inputs))
        assert impl.runtime.compile(function, inputs, gpu).registers  # As `prepare` does first.
        print(impl.runtime.trace(function, inputs, gpu).lower().compile().as_text())
"""


@needs(packages.CUDA_PLUGIN, packages.JAX_TRITON)
def test_the_program_that_a_gpu_runs_goes_through_jax_triton():
    environment = checkout_environment(TRITON_INTERPRET="0")
    text = subprocess.check_output([sys.executable, "-c", THROUGH_JAX_TRITON], env=environment)
    assert text.count(b'custom_call_target="triton_kernel_call"') == 2


@pytest.mark.parametrize(
    ("impl", "dtype", "mode", "gpu", "reason"),
    [
        ("fa4", "bf16", Mode.CPU, {}, "needs a GPU"),
        ("fa4", "bf16", Mode.GPU, {"major": 7}, "compute capability"),
        ("fa4", "f32", Mode.GPU, {}, "bf16 and f16"),
        ("xla", "bf16", Mode.GPU, {"memory_bytes": 16 * 10**9}, "26 GB, of 16 GB"),
    ],
)
def test_attention_says_why_it_cannot_run(impl, dtype, mode, gpu, reason):
    large = Problem(SUITE.tasks["L3/flash_attention"], "LARGE", dtype)
    unsupported = SUITE.implementations[large.task.name, impl].unsupported
    assert reason in unsupported(large, Target(mode, replace(GPUS["h100"], **gpu)))
