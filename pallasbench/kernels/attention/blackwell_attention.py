"""Blackwell attention, forward: scores, weights and output all pass through tensor memory.

One warp streams Q, K and V by TMA, and another issues the MMAs for two tiles of 128 queries.
Each tile has a warpgroup for its softmax, with a whole row to a thread.

FlashAttention-4 writes the weights over the scores, so a tile's next Q K^T has to follow its P V.
Here both tiles share one buffer of scores, which leaves room for the weights. The next scores are
then ready when a softmax ends, and each softmax has the time of all four MMAs, not of two.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels._inline import any_in_warp, wait_load_tmem_in_warp
from pallasbench.kernels._ring import (
    CONSUMER_REGISTERS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    Ring,
    tiles_of_this_block,
)
from pallasbench.kernels.attention.configs import AttentionConfig
from pallasbench.kernels.attention.online_softmax import Softmax, along_rows, weigh
from pallasbench.kernels.attention.scoring import Scoring
from pallasbench.kernels.attention.tiles import Tile, Tiling
from pallasbench.kernels.device import SWIZZLED, current_device

ROWS = KEYS = 128  # A consumer's scores in one step.
STRIP = 64  # Columns of the output that are handled at once.
LOAD_WARP, MMA_WARP = 0, 1
LAYOUT = plgpu.Layout.TCGEN05_TMEM_NATIVE


class _Signals(NamedTuple):
    """Barriers, one a consumer, in the order in which a step passes them."""

    scored: Any  # Its scores are in the shared buffer.
    taken: Any  # It has read them, and the other's may follow.
    weighed: Any  # Its weights are stored, and its output is rescaled.
    summed: Any  # Its P V is done.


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
    tiling = Tiling(q.shape, k.shape, CONSUMERS * ROWS, KEYS, scoring.causal)
    blocks = tiling.blocks(config.persistent)
    scale = scoring.exponent_scale

    def attention_body(
        q_gmem: Any,
        k_gmem: Any,
        v_gmem: Any,
        out_gmem: Any,
        smems: Any,
        tmems: Any,
        ring_bars: Any,
        signals: _Signals,
    ) -> None:
        q_smem, k_smem, v_smem, out_smem = smems
        scores_tmem, weights_tmem, out_tmem = tmems
        q_ring, k_ring, v_ring = (Ring(*pair) for pair in ring_bars)
        warpgroup = lax.axis_index("warpgroup")
        my_tiles = tiles_of_this_block(tiling.tiles, blocks)
        first_tile = lax.axis_index("block")

        def locate(turn: jax.Array) -> Tile:
            return tiling.locate(first_tile + turn * blocks)

        def weights_of(consumer: Any) -> Any:
            return weights_tmem.at[:, pl.ds(consumer * KEYS, KEYS)]

        def out_of(consumer: Any, start: int, columns: int) -> Any:
            return out_tmem.at[:, pl.ds(consumer * head_dim + start, columns)]

        def load_tile(turn: jax.Array, first_step: jax.Array) -> jax.Array:
            tile = locate(turn)

            def load(ring: Ring, gmem: Any, smem: Any, step: Any, first_row: Any) -> None:
                slot, filled = ring.claim(step)
                rows = gmem.at[tile.batch, pl.ds(first_row, ROWS), tile.head]
                plgpu.copy_gmem_to_smem(rows, smem.at[slot], filled)

            def load_keys(ring: Ring, gmem: Any, smem: Any, step: jax.Array) -> None:
                load(ring, gmem, smem, step, (step - first_step) * KEYS)

            end_step = first_step + tile.steps
            load_keys(k_ring, k_gmem, k_smem, first_step)
            for consumer in range(CONSUMERS):
                first_row = tile.first_row + consumer * ROWS
                load(q_ring, q_gmem, q_smem, turn * CONSUMERS + consumer, first_row)

            @pl.loop(first_step + 1, end_step)
            def _(step: jax.Array) -> None:
                load_keys(k_ring, k_gmem, k_smem, step)
                load_keys(v_ring, v_gmem, v_smem, step - 1)

            load_keys(v_ring, v_gmem, v_smem, end_step - 1)
            return end_step

        def issue_sum(consumer: int, step: jax.Array, accumulate: jax.Array) -> None:
            slot = v_ring.wait(step) if consumer == 0 else v_ring.slot(step)
            plgpu.barrier_wait(signals.weighed.at[consumer])
            operands = out_of(consumer, 0, head_dim), weights_of(consumer), v_smem.at[slot]
            plgpu.tcgen05_mma(*operands, signals.summed.at[consumer], accumulate=accumulate)
            if consumer == CONSUMERS - 1:
                plgpu.tcgen05_commit_arrive(v_ring.released.at[slot])

        def issue_tile(turn: jax.Array, carry: Any) -> Any:
            """P V trails Q K^T by a step, even from one tile to the next."""
            steps = locate(turn).steps

            def issue_step(i: jax.Array, carry: Any) -> Any:
                step, previous_i = carry
                slot = k_ring.wait(step)
                for consumer in range(CONSUMERS):
                    q_filled, q_released = q_ring.filled.at[consumer], q_ring.released.at[consumer]
                    pl.when(i == 0)(functools.partial(plgpu.barrier_wait, q_filled))
                    plgpu.barrier_wait(signals.taken.at[1 - consumer])
                    operands = scores_tmem, q_smem.at[consumer], k_smem.at[slot].T
                    plgpu.tcgen05_mma(*operands, signals.scored.at[consumer], accumulate=False)
                    if consumer == CONSUMERS - 1:
                        plgpu.tcgen05_commit_arrive(k_ring.released.at[slot])
                    pl.when(i == steps - 1)(
                        functools.partial(plgpu.tcgen05_commit_arrive, q_released)
                    )
                    pl.when(step > 0)(
                        functools.partial(issue_sum, consumer, step - 1, previous_i > 0)
                    )
                return step + 1, i

            return lax.fori_loop(0, steps, issue_step, carry)

        def rescale_output(rescale: jax.Array) -> None:
            for start in range(0, head_dim, STRIP):
                strip = out_of(warpgroup, start, STRIP)
                out = plgpu.async_load_tmem(strip, layout=LAYOUT)
                wait_load_tmem_in_warp()
                plgpu.async_store_tmem(strip, out * along_rows(rescale, out))

        def soften(tile: Tile, masked: bool, i: jax.Array, softmax: Softmax) -> Softmax:
            plgpu.barrier_wait(signals.scored.at[warpgroup])
            scores = plgpu.async_load_tmem(scores_tmem, layout=LAYOUT)
            wait_load_tmem_in_warp()  # The arrival gathers the warps.
            plgpu.barrier_arrive(signals.taken.at[warpgroup])
            if masked:
                scores = tiling.mask(scores, tile.first_row + warpgroup * ROWS, i * KEYS, LAYOUT)
            softmax, rescale = softmax.lag(scores, scale)
            weights = weigh(scores, scale, softmax.peak, config.polynomial_keys)
            # The barrier holds the exponentials above the wait, so that they run beside P V.
            weights, softmax = lax.optimization_barrier(
                (weights.astype(q.dtype), softmax.including(weights))
            )

            @pl.when(i > 0)
            def _() -> None:
                plgpu.barrier_wait(signals.summed.at[warpgroup])
                pl.when(any_in_warp(rescale < 1, LAYOUT.reduce(1)))(lambda: rescale_output(rescale))

            plgpu.async_store_tmem(weights_of(warpgroup), weights)
            plgpu.commit_tmem()
            plgpu.barrier_arrive(signals.weighed.at[warpgroup])
            return softmax

        def finish_tile(turn: jax.Array) -> None:
            tile = locate(turn)
            # One loop with a branch around the mask would copy the scores at every step.
            clear, masked = (functools.partial(soften, tile, flag) for flag in (False, True))
            softmax = lax.fori_loop(0, tile.clear_end, clear, Softmax.empty(ROWS, LAYOUT))
            if tiling.masked:
                softmax = lax.fori_loop(tile.clear_end, tile.steps, masked, softmax)
            reciprocal = 1 / softmax.total
            rows = pl.ds(tile.first_row + warpgroup * ROWS, ROWS)
            plgpu.barrier_wait(signals.summed.at[warpgroup])
            for start in range(0, head_dim, STRIP):
                out = plgpu.async_load_tmem(out_of(warpgroup, start, STRIP), layout=LAYOUT)
                out = (out * along_rows(reciprocal, out)).astype(q.dtype)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                out_smem[warpgroup] = plgpu.layout_cast(out, LAYOUT(8))
                plgpu.commit_smem()
                strip = out_gmem.at[tile.batch, rows, tile.head, pl.ds(start, STRIP)]
                plgpu.copy_smem_to_gmem(out_smem.at[warpgroup], strip)
            plgpu.wait_load_tmem()

        @pl.when(warpgroup == CONSUMERS)
        def _producers() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")

            @plgpu.warp_map
            def _(warp: jax.Array) -> None:
                @pl.when(warp == LOAD_WARP)
                def _load() -> None:
                    steps = lax.fori_loop(0, my_tiles, load_tile, jnp.int32(0))
                    q_ring.drain(my_tiles * CONSUMERS)
                    k_ring.drain(steps)
                    v_ring.drain(steps)

                @pl.when(warp == MMA_WARP)
                def _multiply() -> None:
                    steps, last_i = lax.fori_loop(0, my_tiles, issue_tile, (jnp.int32(0),) * 2)
                    for consumer in range(CONSUMERS):
                        issue_sum(consumer, steps - 1, last_i > 0)
                    plgpu.barrier_wait(signals.taken.at[1])

        @pl.when(warpgroup < CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(signals.taken.at[1]))
            pl.loop(0, my_tiles)(finish_tile)
            plgpu.wait_smem_to_gmem(0)

    def ordered(count: int) -> Any:
        return plgpu.Barrier(num_barriers=count, orders_tensor_core=True)

    slots = (CONSUMERS, config.k_stages, config.v_stages)
    smem_shapes = [*((n, ROWS, head_dim) for n in slots), (CONSUMERS, ROWS, STRIP)]
    out = plgpu.kernel(
        attention_body,
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch_types=[
            [plgpu.SMEM(shape, q.dtype, transforms=SWIZZLED) for shape in smem_shapes],
            [
                plgpu.TMEM((ROWS, KEYS), jnp.float32),
                plgpu.TMEM((ROWS, CONSUMERS * KEYS), q.dtype, packed=True),
                plgpu.TMEM((ROWS, CONSUMERS * head_dim), jnp.float32),
            ],
            [(plgpu.Barrier(num_barriers=n), ordered(n)) for n in slots],
            _Signals(*[ordered(CONSUMERS)] * 4),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(q, k, v)
    return out, None


def _validate_problem(q: jax.Array, k: jax.Array, scoring: Scoring, with_lse: bool) -> None:
    where, got = "on Blackwell, flash_attention", f"got q {q.shape}, k {k.shape}"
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
    if config.keys != KEYS or not config.ping_pong or config.polynomial_keys not in range(0, 65, 8):
        raise Unsupported(
            f"on Blackwell, flash_attention needs {KEYS} keys a step, ping_pong, and "
            f"polynomial_keys a multiple of 8, up to 64; got {config}"
        )
    row_bytes = current_device().smem_bytes // ROWS - CONSUMERS * (head_dim + STRIP) * 2
    room = row_bytes // (head_dim * 2)
    if min(config.k_stages, config.v_stages) < 2 or config.k_stages + config.v_stages > room:
        raise Unsupported(
            f"flash_attention needs 2 stages or more each of K and V, {room} in all; got {config}"
        )
