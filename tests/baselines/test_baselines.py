"""FA4, and the reasons that baselines give for not running."""

from dataclasses import replace

import pytest

from harness import SUITE, cli, needs, results_in
from pallasbench import packages
from pallasbench.task import Problem
from pallasbench.toolchain.gpus import GPUS, Mode, Target


@pytest.mark.matrix
@needs(packages.CUDA_PLUGIN, packages.FA4)
@pytest.mark.parametrize(
    ("gpu", "tensor"), [("a100", "mma"), ("h100", "wgmma"), ("b200", "tcgen05_mma")]
)
def test_fa4_compiles_to_each_gpus_tensor_instruction(gpu, tensor, tmp_path):
    done = cli("compile", "--gpu", gpu, "--size", "LARGE", "--impls", "fa4", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    result = results_in(tmp_path / "results")["L3/flash_attention", "fa4"]
    assert result["evidence"] == "compiled"
    assert tensor in result["instructions"]


@pytest.mark.parametrize(
    ("task", "impl", "dtype", "mode", "gpu", "reason"),
    [
        ("L3/flash_attention", "fa4", "bf16", Mode.CPU, {}, "needs a GPU"),
        ("L3/flash_attention", "fa4", "bf16", Mode.GPU, {"major": 7}, "compute capability"),
        ("L3/flash_attention", "fa4", "f32", Mode.GPU, {}, "bf16 and f16"),
        ("L3/flash_attention", "xla", "bf16", Mode.GPU, {"memory_bytes": 10**10}, "17 GB, of 10"),
        ("L3/transformer_block", "xla", "f32", Mode.GPU, {"memory_bytes": 10**9}, "9 GB, of 1 GB"),
        ("L2/qk_softmax", "torch", "bf16", Mode.GPU, {"memory_bytes": 10**9}, "4 GB, of 1 GB"),
        ("L2/grouped_matmul", "torch_compile", "f16", Mode.GPU, {}, "bf16 only"),
        ("L1/matmul_fp8", "xla", "bf16", Mode.COMPILE, {"major": 8}, "this GPU has 8.0"),
        ("L1/matmul_fp8", "torch", "bf16", Mode.GPU, {"major": 8}, "this GPU has 8.0"),
        ("L1/matmul_fp8", "torch_compile", "bf16", Mode.CPU, {"major": 8}, "this GPU has 8.0"),
    ],
)
def test_a_baseline_says_why_it_cannot_run(task, impl, dtype, mode, gpu, reason):
    large, unsupported = SUITE.tasks[task], SUITE.implementations[task, impl].unsupported
    target = Target(mode, replace(GPUS["h100"], **gpu))
    assert reason in unsupported(Problem(large, "LARGE", dtype), target)
    assert unsupported(Problem(large, "LARGE", "bf16"), Target(Mode.GPU, GPUS["h100"])) is None
