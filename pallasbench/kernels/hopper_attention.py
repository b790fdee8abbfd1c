"""Hopper attention, forward: online softmax in a persistent, warp-specialised kernel.

One warpgroup streams Q, K and V by TMA. Two others each own 64 query rows. Softmax hides behind
the tensor cores twice over, as in FlashAttention-3: a consumer issues the next scores together with
the previous P V and works on the former while the latter runs, and the consumers take turns to
issue.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from pallasbench.kernels.activations import LOG2_E
from pallasbench.kernels.device import (
    HALF_DTYPES,
    SWIZZLED,
    current_device,
    require_dtype,
    require_hopper,
)

ROWS = 64  # Query rows a consumer.
TILE = CONSUMERS * ROWS  # Query rows a block, and keys a step: only one step meets the diagonal.


@dataclass(frozen=True)
class AttentionConfig:
    """Stages are the blocks of K and of V that shared memory holds at once."""

    k_stages: int
    v_stages: int
    ping_pong: bool
    persistent: bool

    @classmethod
    def choose(cls, q: Any, *_: Any, causal: bool = False) -> "AttentionConfig":
        # K is released only after the softmax, so it gets the odd stage. Causal tiles differ in
        # length, and are left to the hardware's scheduler to balance.
        v_stages = 2 if q.shape[-1] > 64 else 3
        return cls(v_stages + 1, v_stages, ping_pong=True, persistent=not causal)


class _Softmax(NamedTuple):
    """Per row: the largest score so far, in base-2 exponent units, and the sum of the weights."""

    peak: jax.Array
    total: jax.Array


class _Tile(NamedTuple):
    batch: jax.Array
    head: jax.Array
    first_row: jax.Array
    steps: Any


def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool = False,
    config: AttentionConfig | None = None,
) -> jax.Array:
    """softmax(Q K^T / sqrt(D)) V over (B, S, H, D). A causal mask is aligned to the last row."""
    _validate_operands(q, k, v, causal)
    config = config or AttentionConfig.choose(q, causal=causal)
    batches, q_length, heads, head_dim = q.shape
    _validate_config(config, head_dim)
    q_tiles, kv_tiles = q_length // TILE, k.shape[1] // TILE
    tiles = batches * heads * q_tiles
    blocks = min(tiles, current_device().sms) if config.persistent else tiles
    scale = LOG2_E / head_dim**0.5

    def locate(turn: jax.Array) -> _Tile:
        # Blocks that run together share a head's K and V in L2. Long causal tiles start first.
        pair, position = _divmod(lax.axis_index("block") + turn * blocks, q_tiles)
        steps = kv_tiles - position if causal else kv_tiles
        batch, head = _divmod(pair, heads)
        return _Tile(batch, head, (q_tiles - 1 - position) * TILE, steps)

    def attention_body(
        q_gmem: Any, k_gmem: Any, v_gmem: Any, out_gmem: Any, smems: Any, bars: Any, turns: Any
    ) -> None:
        q_smem, k_smem, v_smem, out_smem = smems
        q_ring, k_ring, v_ring = (Ring(*pair) for pair in bars)
        warpgroup = lax.axis_index("warpgroup")
        my_tiles = tiles_of_this_block(tiles, blocks)

        def load_tile(turn: jax.Array, first_step: jax.Array) -> jax.Array:
            tile = locate(turn)

            def load(ring: Ring, gmem: Any, smem: Any, i: Any) -> None:
                # Keys go from last to first, which puts the one masked step before the loop.
                keys = pl.ds((tile.steps - 1 - i) * TILE, TILE)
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

        def first_weights(step: jax.Array) -> tuple[jax.Array, _Softmax]:
            def product(scores_acc: Any) -> jax.Array:
                issue_scores(scores_acc, step)
                return scores_acc[...]

            k_ring.wait(step)
            scores = pl.run_scoped(product, plgpu.ACC((ROWS, TILE), jnp.float32))
            k_ring.release(step)
            if causal:
                scores = jnp.where(_index(0) + warpgroup * ROWS >= _index(1), scores, -jnp.inf)
            peak = scores.max(axis=1) * scale
            weights = jnp.exp2(scores * scale - _along_rows(peak, TILE))
            return weights.astype(q.dtype), _Softmax(peak, weights.sum(axis=1))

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
                peak = jnp.maximum(softmax.peak, scores.max(axis=1) * scale)
                rescale = jnp.exp2(softmax.peak - peak)
                weights = jnp.exp2(scores * scale - _along_rows(peak, TILE))
                total = softmax.total * rescale + weights.sum(axis=1)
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
            return out * _along_rows(rescale, head_dim), weights.astype(q.dtype), _Softmax(*state)

        def compute_tile(turn: jax.Array, first_step: jax.Array) -> jax.Array:
            tile = locate(turn)
            end_step = first_step + tile.steps
            q_ring.wait(turn)
            carry = (_zeros(head_dim), *first_weights(first_step))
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

            out *= _along_rows(1 / softmax.total, head_dim)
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
    return plgpu.kernel(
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


def _divmod(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))


def _zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def _index(axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, TILE), axis, layout=plgpu.Layout.WGMMA)


def _along_rows(x: jax.Array, columns: int) -> jax.Array:
    return lax.broadcast_in_dim(x, (ROWS, columns), [0])


def _validate_operands(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> None:
    require_hopper("flash_attention")
    require_dtype("flash_attention", HALF_DTYPES, q, k, v)
    got = f"got q {q.shape}, k {k.shape}, v {v.shape}"
    if q.ndim != 4 or k.shape != v.shape or k.shape[:1] + k.shape[2:] != q.shape[:1] + q.shape[2:]:
        raise Unsupported(f"flash_attention needs (B, S, H, D) operands alike but for S; {got}")
    if q.shape[3] not in (64, 128):
        raise Unsupported(f"flash_attention needs a head dimension of 64 or 128; {got}")
    if q.shape[1] % TILE or k.shape[1] % TILE or 0 in (q.size, k.size):
        raise Unsupported(f"flash_attention needs lengths that are multiples of {TILE}; {got}")
    if causal and q.shape[1] > k.shape[1]:
        raise Unsupported(f"causal flash_attention needs at least as many keys as queries; {got}")


def _validate_config(config: AttentionConfig, head_dim: int) -> None:
    room = current_device().smem_bytes // (TILE * head_dim * 2) - 2  # Less Q and the output.
    if min(config.k_stages, config.v_stages) < 2 or config.k_stages + config.v_stages > room:
        raise Unsupported(
            f"flash_attention needs 2 stages or more each of K and V, {room} in all; got {config}"
        )
