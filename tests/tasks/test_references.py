"""The tasks themselves: a reference that shared a kernel's mistake would hide it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from harness import SUITE, needs, problem
from pallasbench import Operand, Task, packages
from pallasbench.errors import WrongResult
from pallasbench.measure import checker, inputs
from pallasbench.measure.runner import CPU_MAX_BYTES
from pallasbench.task import Problem
from pallasbench.tasks.attention import attention, attention_flops


def independent_references():
    import torch
    from torch.nn import functional

    def gelu(x):
        return functional.gelu(x, approximate="tanh")

    def rmsnorm(x, scale):
        return functional.rms_norm(x, scale.shape, scale, eps=1e-5)

    def sdpa(*qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        return functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)

    return {
        "L1/gelu": gelu,
        "L1/add": torch.add,
        "L1/softmax": lambda x: torch.softmax(x, -1),
        "L1/rmsnorm": rmsnorm,
        "L1/matmul": torch.matmul,
        "L2/rmsnorm_residual": lambda x, scale, residual: rmsnorm(x, scale) + residual,
        "L2/matmul_gelu": lambda x, w: gelu(x @ w),
        "L3/flash_attention": sdpa,
    }


@needs(packages.TORCH)
@pytest.mark.parametrize("task", SUITE.tasks)
def test_the_reference_agrees_with_torch(task):
    import torch

    arrays = [np.array(x, np.float64) for x in inputs.draw(problem(task), 1)]
    with jax.enable_x64(True):
        ours = SUITE.tasks[task].reference(*map(jnp.asarray, arrays))
    theirs = independent_references()[task](*map(torch.from_numpy, arrays))
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-10, atol=1e-13)


def test_the_causal_mask_is_aligned_to_the_last_row():
    q, k, v = (np.random.default_rng(n).normal(size=(1, n, 1, 4)) for n in (2, 5, 5))
    out = attention(q, k, v, causal=True)
    for row, visible in enumerate((4, 5)):
        weights = scipy.special.softmax(k[0, :visible, 0] @ q[0, row, 0] / 2)
        np.testing.assert_allclose(out[0, row, 0], weights @ v[0, :visible, 0], atol=1e-5)


@pytest.mark.parametrize("task", SUITE.tasks)
def test_changing_any_one_input_changes_the_reference(task):
    small = problem(task)
    ours, others = inputs.draw(small, 1), inputs.draw(small, 2)
    for index in range(len(ours)):
        mixed = [x.astype("float32") for x in (*ours[:index], others[index], *ours[index + 1 :])]
        with pytest.raises(WrongResult):
            checker.check(small, ours, [small.task.reference(*mixed).astype("bfloat16")])


@pytest.mark.parametrize("eps", [0, 1e-6])
def test_the_inputs_show_a_wrong_eps(eps):
    small = problem("L1/rmsnorm", rows=64)
    x, scale = arrays = inputs.draw(small, 1)
    x = x.astype("float32")
    out = x / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps) * scale
    with pytest.raises(WrongResult):
        checker.check(small, arrays, [out.astype("bfloat16")])


@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (16, 256), (256, 16), (1, 100)])
def test_causal_flops_agree_with_a_counted_mask(queries, keys):
    pairs = np.tri(queries, keys, keys - queries).sum() - min(queries, keys) / 2
    assert attention_flops(2, queries, keys, 3, 8, causal=True) == 2 * 3 * pairs * 4 * 8


def test_attention_flops_match_flashattention():
    assert attention_flops(8, 4096, 4096, 16, 128) / 1e12 == pytest.approx(1.0995, abs=1e-4)


def test_costs_of_a_matmul():
    large = Problem(SUITE.tasks["L1/matmul"], "LARGE", "bf16")
    assert (large.flops, large.traffic_bytes) == (2 * 8192**3, 3 * 2 * 8192**2)


@pytest.mark.parametrize("task", SUITE.tasks.values(), ids=SUITE.tasks)
def test_sizes_grow_and_medium_overflows_l2(task):
    small, medium, large = (Problem(task, size, "bf16") for size in ("SMALL", "MEDIUM", "LARGE"))
    assert small.traffic_bytes < CPU_MAX_BYTES < medium.traffic_bytes
    assert small.flops < medium.flops < large.flops
    assert jax.eval_shape(task.reference, *large.inputs).shape == large.outputs[0].shape


@pytest.mark.parametrize(
    ("name", "axes", "message"), [("softmax", "n", "look like"), ("L1/x", "n m", "no length for m")]
)
def test_a_malformed_task_is_refused(name, axes, message):
    operands = {"inputs": (Operand(axes),), "outputs": ()}
    with pytest.raises(ValueError, match=message):
        Task(
            name=name, category="", reference=abs, sizes={"SMALL": {"n": 1}}, flops=int, **operands
        )
