"""Planted bugs that the interpreter must catch, and kernels that it must be able to run."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from harness import SUITE, case, problem, run_one
from pallasbench import kernels
from pallasbench.kernels._ring import Ring

GELU = problem("L1/gelu", "f32", rows=4, columns=128)


def staged_gelu(commit=True, rows=4):
    def body(x_gmem, out_gmem, out_smem):
        out_smem[...] = jax.nn.gelu(x_gmem[...])
        if commit:
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem.at[:rows], out_gmem.at[:rows])
        plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM((4, 128), jnp.float32)]
    return case(GELU, plgpu.kernel(body, out_type=GELU.outputs[0], scratch_types=scratch))


def test_a_race_is_wrong_and_leaves_the_interpreter_usable():
    result = run_one(staged_gelu(commit=False))
    assert result.status == "wrong"
    assert "data race" in result.reason
    assert "test_mosaic_interpreter.py:" in result.reason
    assert run_one(staged_gelu()).status == "ok"


def test_an_unwritten_row_is_wrong():
    assert "is nan" in run_one(staged_gelu(rows=3)).reason


def test_a_store_that_would_run_on_into_the_next_row_fails():
    def body(x_gmem, out_gmem, row_smem):
        for row in reversed(range(4)):
            row_smem[:128] = jax.nn.gelu(x_gmem[row])
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(row_smem, out_gmem.at[row, pl.ds(jnp.int32(0), 256)])
            plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM((256,), jnp.float32)]
    kernel = plgpu.kernel(body, out_type=GELU.outputs[0], scratch_types=scratch)
    assert "into the next row on a GPU" in run_one(case(GELU, kernel)).reason


def test_a_slot_released_while_a_wgmma_reads_it_is_a_race(monkeypatch):
    wait = plgpu.wgmma_wait
    monkeypatch.setattr(plgpu, "wgmma_wait", lambda in_flight: wait(in_flight + 1))
    result = run_one(SUITE.case("L1/matmul", "pallas", "SMALL", "bf16"))
    assert result.status == "wrong"
    assert "data race" in result.reason


def test_keys_released_before_their_scores_are_waited_for_are_a_race(monkeypatch):
    load = plgpu.wgmma_accumulator_load
    monkeypatch.setattr(plgpu, "wgmma_accumulator_load", lambda acc, wait_n: load(acc, wait_n=2))
    longer_than_the_ring = problem("L3/flash_attention", queries=128, keys=768, heads=1)
    # With a third stage of K, the wait for V's slot would keep the refill back anyway.
    config = kernels.AttentionConfig(k_stages=2, v_stages=2, ping_pong=True, persistent=True)
    result = run_one(
        case(longer_than_the_ring, kernels.flash_attention, configure=lambda *_: config)
    )
    assert result.status == "wrong"
    assert "data race" in result.reason


def test_a_wgmma_that_does_not_wait_for_its_data_fails(monkeypatch):
    monkeypatch.setattr(Ring, "wait", Ring.slot)
    small = problem("L1/matmul", m=128, k=64, n=64)
    assert run_one(case(small, kernels.matmul)).failed


def test_a_pipeline_with_out_specs():
    def body(x_gmem, out_gmem):
        def step(_, x_smem, out_smem):
            out_smem[...] = jax.nn.gelu(x_smem[...])

        spec = plgpu.BlockSpec((1, 128), lambda i: (i, 0))
        plgpu.emit_pipeline(step, grid=(4,), in_specs=[spec], out_specs=[spec])(x_gmem, out_gmem)

    assert run_one(case(GELU, plgpu.kernel(body, out_type=GELU.outputs[0]))).status == "ok"


def test_mma():
    small = problem("L1/matmul", m=64, k=64, n=64)

    def body(a_gmem, b_gmem, out_gmem):
        sums = plgpu.mma(jnp.zeros((64, 64), jnp.float32), a_gmem[...], b_gmem[...])
        out_gmem[...] = sums.astype(out_gmem.dtype)

    assert run_one(case(small, plgpu.kernel(body, out_type=small.outputs[0]))).status == "ok"
