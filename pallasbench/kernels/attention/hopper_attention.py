"""Hopper attention, forward: online softmax in a persistent, warp-specialised kernel.

One warpgroup streams Q, K and V by TMA. Two others each own 64 query rows. Softmax hides behind
the tensor cores twice over, as in FlashAttention-3: a consumer issues the next scores together with
the previous P V and works on the former while the latter runs, and the consumers take turns to
issue.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels._ring import (
    CONSUMER_REGISTERS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    Ring,
    tiles_of_this_block,
)
from pallasbench.kernels.attention.configs import AttentionConfig
from pallasbench.kernels.attention.online_softmax import (
    Softmax,
    along_rows,
    filled,
    weigh,
)
from pallasbench.kernels.attention.scoring import Scoring
from pallasbench.kernels.attention.tiles import Tile, Tiling
from pallasbench.kernels.device import SWIZZLED, current_device

ROWS = 64  # Query rows a consumer.
TILE = CONSUMERS * ROWS  # Query rows a block, and keys a step: only one step meets the diagonal.


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scoring: Scoring,
    config: AttentionConfig,
    with_lse: bool,
) -> tuple[jax.Array, jax.Array | None]:
    _validate_problem(q, k, scoring, with_lse)
    head_dim = q.shape[-1]
    _validate(config, head_dim)
    tiling = Tiling(q.shape, k.shape, TILE, TILE, scoring.causal)
    blocks = tiling.blocks(config.persistent)
    scale = scoring.exponent_scale

    def locate(turn: jax.Array) -> Tile:
        return tiling.locate(lax.axis_index("block") + turn * blocks)

    def attention_body(
        q_gmem: Any, k_gmem: Any, v_gmem: Any, out_gmem: Any, smems: Any, bars: Any, turns: Any
    ) -> None:
        q_smem, k_smem, v_smem, out_smem = smems
        q_ring, k_ring, v_ring = (Ring(*pair) for pair in bars)
        warpgroup = lax.axis_index("warpgroup")
        my_tiles = tiles_of_this_block(tiling.tiles, blocks)

        def load_tile(turn: jax.Array, first_step: jax.Array) -> jax.Array:
            tile = locate(turn)

            def load(ring: Ring, gmem: Any, smem: Any, i: Any) -> None:
                # Keys go from last to first, which puts the one masked step before the loop.
                keys = pl.ds(jnp.int32(tile.steps - 1 - i) * TILE, TILE)
                slot, filled = ring.claim(first_step + i)
                plgpu.copy_gmem_to_smem(gmem.at[tile.batch, keys, tile.head], smem.at[slot], filled)

            load(k_ring, k_gmem, k_smem, 0)
            queries = q_gmem.at[tile.batch, pl.ds(tile.first_row, TILE), tile.head]
            plgpu.copy_gmem_to_smem(queries, q_smem, q_ring.claim(turn)[1])

            @pl.loop(1, tile.steps)
            def _(i: jax.Array) -> None:
                load(k_ring, k_gmem, k_smem, i)
                load(v_ring, v_gmem, v_smem, i - 1)

            load(v_ring, v_gmem, v_smem, tile.steps - 1)
            return first_step + tile.steps

        def issue_scores(scores_acc: Any, step: jax.Array) -> None:
            queries = q_smem.at[pl.ds(warpgroup * ROWS, ROWS)]
            plgpu.wgmma(scores_acc, queries, k_smem.at[k_ring.slot(step)].T)

        def wait_for_keys(step: jax.Array, end_step: jax.Array) -> None:
            @pl.when(step < end_step)
            def _() -> None:
                k_ring.wait(step)

        def first_weights(tile: Tile, step: jax.Array) -> tuple[jax.Array, Softmax]:
            def product(scores_acc: Any) -> jax.Array:
                issue_scores(scores_acc, step)
                return scores_acc[...]

            k_ring.wait(step)
            scores = pl.run_scoped(product, plgpu.ACC((ROWS, TILE), jnp.float32))
            k_ring.release(step)
            if tiling.masked:
                corner = (tile.first_row + warpgroup * ROWS, (tile.steps - 1) * TILE)
                scores = tiling.mask(scores, *corner, plgpu.Layout.WGMMA)
            peak = scores.max(axis=1) * scale
            weights = weigh(scores, scale, peak)
            return weights.astype(q.dtype), Softmax(peak, weights.sum(axis=1))

        def advance(end_step: jax.Array, step: jax.Array, carry: Any) -> Any:
            """Scores and softmax for `step`, overlapped with P V for the step before it."""
            out, old_weights, softmax = carry
            v_slot = v_ring.wait(step - 1)
            if config.ping_pong:
                plgpu.barrier_wait(turns.at[warpgroup])

            def overlap(refs: Any) -> None:
                scores_acc, out_acc, weights_ref, rescale_ref, peak_ref, total_ref = refs
                issue_scores(scores_acc, step)
                plgpu.wgmma(out_acc, old_weights, v_smem.at[v_slot])
                if config.ping_pong:
                    plgpu.barrier_arrive(turns.at[1 - warpgroup])
                scores = plgpu.wgmma_accumulator_load(scores_acc, wait_n=1)
                k_ring.release(step)
                (peak, total), weights, rescale = softmax.add(scores, scale)
                # This scope ends by waiting for P V, which must come after the softmax. The barrier
                # holds LLVM to that order, and the branch in `wait_for_keys` holds ptxas to it.
                weights, total = lax.optimization_barrier((weights, total))
                wait_for_keys(step + 1, end_step)
                weights_ref[...], rescale_ref[...] = weights, rescale
                peak_ref[...], total_ref[...] = peak, total

            zeros = _zeros(TILE)
            accs = (plgpu.ACC.init(zeros), plgpu.ACC.init(out))
            _, out, weights, rescale, *state = pl.run_state(overlap)(
                (*accs, zeros, softmax.peak, *softmax)
            )
            v_ring.release(step - 1)
            return out * along_rows(rescale, out), weights.astype(q.dtype), Softmax(*state)

        def compute_tile(turn: jax.Array, first_step: jax.Array) -> jax.Array:
            tile = locate(turn)
            end_step = first_step + tile.steps
            q_ring.wait(turn)
            carry = (_zeros(head_dim), *first_weights(tile, first_step))
            wait_for_keys(first_step + 1, end_step)
            out, weights, softmax = lax.fori_loop(
                first_step + 1, end_step, functools.partial(advance, end_step), carry
            )
            q_ring.release(turn)

            def last_product(out_acc: Any) -> None:
                plgpu.wgmma(out_acc, weights, v_smem.at[v_slot])

            v_slot = v_ring.wait(end_step - 1)
            out = pl.run_state(last_product)(plgpu.ACC.init(out))
            v_ring.release(end_step - 1)

            out *= along_rows(1 / softmax.total, out)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            out_smem[warpgroup] = out.astype(q.dtype)
            plgpu.commit_smem()
            rows = pl.ds(tile.first_row + warpgroup * ROWS, ROWS)
            plgpu.copy_smem_to_gmem(
                out_smem.at[warpgroup], out_gmem.at[tile.batch, rows, tile.head]
            )
            return end_step

        @pl.when(warpgroup == CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            steps = lax.fori_loop(0, my_tiles, load_tile, jnp.int32(0))
            q_ring.drain(my_tiles)
            k_ring.drain(steps)
            v_ring.drain(steps)

        @pl.when(warpgroup < CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            if config.ping_pong:
                pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
            lax.fori_loop(0, my_tiles, compute_tile, jnp.int32(0))
            if config.ping_pong:
                pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(turns.at[0]))
            plgpu.wait_smem_to_gmem(0)

    smem_rows = [(TILE,), (config.k_stages, TILE), (config.v_stages, TILE), (CONSUMERS, ROWS)]
    out = plgpu.kernel(
        attention_body,
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch_types=[
            [plgpu.SMEM((*rows, head_dim), q.dtype, transforms=SWIZZLED) for rows in smem_rows],
            [Ring.barriers(slots) for slots in (1, config.k_stages, config.v_stages)],
            plgpu.Barrier(num_barriers=CONSUMERS),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(q, k, v)
    return out, None


def _zeros(columns: int) -> jax.Array:
    return filled((ROWS, columns), 0, plgpu.Layout.WGMMA)


def _validate_problem(q: jax.Array, k: jax.Array, scoring: Scoring, with_lse: bool) -> None:
    where, got = "on Hopper, flash_attention", f"got q {q.shape}, k {k.shape}"
    if with_lse or scoring.window or scoring.softcap:
        raise Unsupported(f"{where} has no window, softcap or lse; got {scoring}")
    if q.shape[2] != k.shape[2] or q.shape[3] not in (64, 128):
        raise Unsupported(f"{where} needs as many heads of k as of q, 64 or 128 wide; {got}")
    queries, keys = q.shape[1], k.shape[1]
    if queries % 8 or keys % 8 or min(queries, keys) < 128:
        raise Unsupported(f"{where} needs lengths that are multiples of 8, from 128 up; {got}")
    if scoring.causal and (keys < queries or (keys - queries) % 128):
        raise Unsupported(
            f"{where} needs as many keys as queries, or a multiple of 128 more, if causal; {got}"
        )


def _validate(config: AttentionConfig, head_dim: int) -> None:
    if config.keys != TILE or config.polynomial_keys:
        raise Unsupported(
            f"on Hopper, flash_attention takes {TILE} keys a step, and no polynomial_keys; "
            f"got {config}"
        )
    room = current_device().smem_bytes // (TILE * head_dim * 2) - 2  # Less Q and the output.
    if min(config.k_stages, config.v_stages) < 2 or config.k_stages + config.v_stages > room:
        raise Unsupported(
            f"flash_attention needs 2 stages or more each of K and V, {room} in all; got {config}"
        )
