"""Absorbed MLA on Hopper, after FlashMLA.

The output of 64 rows fills half of an SM's registers, so two consumers each hold half of its
columns. A step has two blocks of keys, and each consumer scores one of them. The weights go through
shared memory, and both consumers multiply both blocks' weights by their own half of V. They take
turns at the tensor cores, so that each softmax runs beside the other consumer's products:

    tensor cores   scores 0 | scores 1  | P0 V0 left | P0 V0 right | P1 V1 left | P1 V1 right
    consumer 0              | softmax 0 |
    consumer 1                          | softmax 1                |

Shared memory has room for Q and just those two blocks, so each half of V is refilled as soon as its
own product ends. A block's weights overwrite its K, and the output leaves from V1.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels._inline import any_in_warp
from pallasbench.kernels._ring import CONSUMER_REGISTERS, CONSUMERS, PRODUCER_REGISTERS, Ring
from pallasbench.kernels.attention.decode import split_kv
from pallasbench.kernels.attention.decode.configs import MlaConfig
from pallasbench.kernels.attention.decode.mla_tiles import KEYS, ROWS, STEP_KEYS, Bands, Piece
from pallasbench.kernels.attention.online_softmax import Softmax, along_rows, filled, hide, weigh
from pallasbench.kernels.device import SWIZZLED

HEAD_DIM, VALUE_DIM = 64, 512
_HALF = VALUE_DIM // CONSUMERS
_SUMS = plgpu.Layout.WGMMA


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    qv: jax.Array,
    bands: Bands,
    scale: float,
    config: MlaConfig,
) -> jax.Array:
    """`scale` turns a product into a power of 2."""
    cluster_axis = "cluster" if bands.cluster > 1 else None

    def mla_body(inputs: Any, *refs: Any) -> None:
        *outs, smems, pairs, signals = refs
        block = _Block(bands, config, scale, *smems, *(Ring(*pair) for pair in pairs), *signals)
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            _produce(block, cluster_axis, *inputs)

        for consumer in range(CONSUMERS):
            pl.when(warpgroup == consumer)(functools.partial(_consume, block, consumer, outs))

    operands = [x.reshape(x.shape[0], -1, x.shape[3]) for x in (q, k, v, qv)]
    out_type = jax.ShapeDtypeStruct(operands[3].shape, qv.dtype)
    shares = bands.shares
    partials = split_kv.partial_types(shares.sequences + bands.clusters - 1, bands.rows, VALUE_DIM)
    tiles = [(ROWS, HEAD_DIM), (2, ROWS, _HALF), (2, KEYS, HEAD_DIM), (4, KEYS, _HALF)]
    v_filled, v_released = Ring.barriers(4, cluster_axis=cluster_axis)  # One consumer frees a half.
    outs = plgpu.kernel(
        mla_body,
        out_type=partials if bands.split else [out_type],
        scratch_types=[
            [
                *(plgpu.SMEM(shape, q.dtype, transforms=SWIZZLED) for shape in tiles),
                *[plgpu.SMEM((CONSUMERS, ROWS), jnp.float32)] * 2,
            ],
            [
                Ring.barriers(1, copies=3),
                Ring.barriers(2, cluster_axis=cluster_axis),
                (v_filled, replace(v_released, num_arrivals=1)),
            ],
            [plgpu.Barrier(num_barriers=CONSUMERS)] * 2 + [plgpu.Barrier(num_arrivals=CONSUMERS)],
        ],
        grid=(bands.clusters,),
        grid_names=("block",),
        cluster=(bands.cluster,),
        cluster_names=("cluster",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(operands)
    if not bands.split:
        return outs[0].reshape(qv.shape)
    return split_kv.combine(
        *outs, out_type=out_type, slots=shares.slots, most_pieces=shares.most_pieces
    ).reshape(qv.shape)


@dataclass(frozen=True)
class _Block:
    """What a block's warpgroups share. Half h of key block b is in `v_smem[2 * b + h]`."""

    bands: Bands
    config: MlaConfig
    scale: float
    q_smem: Any
    qv_smem: Any
    k_smem: Any
    v_smem: Any
    peaks_smem: Any
    totals_smem: Any
    q_ring: Ring
    k_ring: Ring
    v_ring: Ring
    scored: Any  # A consumer has issued its scores.
    weighed: Any  # Its weights and peaks are in shared memory.
    summed: Any  # Both consumers' totals are.

    @property
    def turns(self) -> jax.Array:
        return self.bands.turns(lax.axis_index("block"))

    def locate(self, turn: jax.Array) -> tuple[Piece, jax.Array]:
        """The cluster's piece, and this block's first row."""
        piece = self.bands.locate(lax.axis_index("block"), turn)
        return piece, piece.first_row + lax.axis_index("cluster") * ROWS


def _half(index: int) -> Any:
    return pl.ds(index * _HALF, _HALF)


def _produce(
    block: _Block, cluster_axis: str | None, q_gmem: Any, k_gmem: Any, v_gmem: Any, qv_gmem: Any
) -> None:
    share = functools.partial(plgpu.copy_gmem_to_smem, collective_axes=cluster_axis)

    def load_piece(turn: jax.Array, done: jax.Array) -> jax.Array:
        piece, first_row = block.locate(turn)
        rows, arrived = pl.ds(first_row, ROWS), block.q_ring.claim(turn)[1]
        plgpu.copy_gmem_to_smem(q_gmem.at[piece.batch, rows], block.q_smem, arrived)
        for h in range(2):
            source = qv_gmem.at[piece.batch, rows, _half(h)]
            plgpu.copy_gmem_to_smem(source, block.qv_smem.at[h], arrived)

        @pl.loop(piece.first, piece.end)
        def _(step: jax.Array) -> None:
            for b in range(2):
                count = 2 * (done + step - piece.first) + b
                keys = pl.ds(step * STEP_KEYS + b * KEYS, KEYS)
                for h in range(2):
                    slot, arrived = block.v_ring.claim(2 * count + h)
                    share(v_gmem.at[piece.batch, keys, _half(h)], block.v_smem.at[slot], arrived)
                slot, arrived = block.k_ring.claim(count)
                share(k_gmem.at[piece.batch, keys], block.k_smem.at[slot], arrived)

            if block.config.prefetch:

                @pl.when(step + 1 < piece.end)
                def _() -> None:
                    # A block of a cluster brings its own part of the keys into L2.
                    some = STEP_KEYS // block.bands.cluster
                    keys = pl.ds((step + 1) * STEP_KEYS + lax.axis_index("cluster") * some, some)
                    for h in range(2):
                        plgpu.async_prefetch(v_gmem.at[piece.batch, keys, _half(h)])
                    plgpu.async_prefetch(k_gmem.at[piece.batch, keys])

        return done + piece.end - piece.first

    steps = lax.fori_loop(0, block.turns, load_piece, jnp.int32(0))
    block.q_ring.drain(block.turns)
    block.k_ring.drain(2 * steps)
    block.v_ring.drain(4 * steps)


def _consume(block: _Block, me: int, outs: Any) -> None:
    """Consumer `me` scores key block `me` of each step, and owns half `me` of the output.

    Both follow the same peaks. Each sums only its own weights, until the end.
    """
    bands, other = block.bands, 1 - me

    def score(first_row: jax.Array, first_key: jax.Array, last: jax.Array) -> jax.Array:
        def product(scores_acc: Any) -> jax.Array:
            zero = _opaque_zero()
            qv_smem, v_smem = block.qv_smem.at[pl.ds(zero, 2)], block.v_smem.at[pl.ds(zero, 4)]
            plgpu.wgmma(scores_acc, qv_smem.at[0], v_smem.at[2 * me].T)
            block.v_ring.wait(2 * me + 1)
            plgpu.wgmma(scores_acc, qv_smem.at[1], v_smem.at[2 * me + 1].T)
            block.k_ring.wait(me)
            plgpu.wgmma(scores_acc, block.q_smem, block.k_smem.at[me + zero].T)
            if block.config.ping_pong:
                plgpu.barrier_arrive(block.scored.at[me])
            return scores_acc[...]

        def mask(scores: jax.Array) -> jax.Array:
            return hide(scores, _SUMS, lambda row: bands.last_key(first_row + row) - first_key)

        block.v_ring.wait(2 * me)
        scores = pl.run_scoped(product, plgpu.ACC((ROWS, KEYS), jnp.float32))
        pl.when(last)(lambda: block.q_ring.release(0))
        return lax.cond(
            first_key + KEYS - 1 <= bands.last_key(first_row), lambda x: x, mask, scores
        )

    def lead(softmax: Softmax, scores: jax.Array) -> tuple[Softmax, jax.Array]:
        softmax, rescale = softmax.lag(scores, block.scale)
        weights = weigh(scores, block.scale, softmax.peak)
        block.peaks_smem[me] = softmax.peak
        block.k_smem[me] = weights.astype(block.k_smem.dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(block.weighed.at[me])
        return softmax.including(weights), rescale

    def follow(softmax: Softmax) -> tuple[Softmax, jax.Array]:
        plgpu.barrier_wait(block.weighed.at[other])
        peak = plgpu.load(block.peaks_smem.at[other], layout=_SUMS.reduce(1), optimized=False)
        rescale = jnp.exp2(softmax.peak - peak)
        return Softmax(peak, softmax.total * rescale), rescale

    def issue_values(b: int, out_acc: Any) -> None:
        at = b + _opaque_zero()
        plgpu.wgmma(out_acc, block.k_smem.at[at], block.v_smem.at[2 * at + me])

    def add_values(b: int, out: jax.Array) -> jax.Array:
        return pl.run_state(functools.partial(issue_values, b))(plgpu.ACC.init(out))

    def wait_for_turn() -> None:
        if block.config.ping_pong:
            plgpu.barrier_wait(block.scored.at[other])

    def advance(piece: Piece, first_row: jax.Array, step: jax.Array, carry: Any) -> Any:
        out, softmax = carry
        last = step == piece.end - 1
        corner = first_row, step * STEP_KEYS + me * KEYS
        if me == 0:
            softmax, rescale = lead(softmax, score(*corner, last))
            out = _rescaled(out, rescale)
            wait_for_turn()
            out = add_values(0, out)
        else:
            wait_for_turn()
            scores = score(*corner, last)
            softmax, rescale = follow(softmax)

            def overlap(refs: Any) -> None:
                out_acc, rescale_ref, peak_ref, total_ref = refs
                issue_values(0, out_acc)
                (peak_ref[...], total_ref[...]), rescale_ref[...] = lead(softmax, scores)

            out_acc = plgpu.ACC.init(_rescaled(out, rescale))
            out, rescale, *state = pl.run_state(overlap)((out_acc, rescale, *softmax))
            softmax = Softmax(*state)
        block.v_ring.release(me)
        block.k_ring.release(0)
        if me == 0:
            softmax, rescale = follow(softmax)
        out = add_values(1, _rescaled(out, rescale))
        pl.when(~last)(lambda: block.v_ring.release(2 + me))
        block.k_ring.release(1)
        return out, softmax

    def compute_piece(turn: jax.Array) -> None:
        piece, first_row = block.locate(turn)
        block.q_ring.wait(0)
        carry = filled((ROWS, _HALF), 0, _SUMS), Softmax.empty(ROWS, _SUMS)
        each_step = functools.partial(advance, piece, first_row)
        out, softmax = lax.fori_loop(piece.first, piece.end, each_step, carry)

        block.totals_smem[me] = softmax.total
        plgpu.barrier_arrive(block.summed)
        plgpu.barrier_wait(block.summed)
        theirs = plgpu.load(block.totals_smem.at[other], layout=_SUMS.reduce(1), optimized=False)
        softmax = Softmax(softmax.peak, softmax.total + theirs)
        out *= along_rows(softmax.reciprocal(), out)
        if bands.split:
            block.v_ring.release(2 + me)
            rows = pl.ds(first_row - piece.first_row, ROWS)
            outs[0][piece.slot, rows, _half(me)] = out
            if me == 0:
                outs[1][piece.slot, rows] = split_kv.log2_total(softmax)
        else:
            out_smem = block.v_smem.at[2 + me]
            out_smem[...] = out.astype(out_smem.dtype)
            plgpu.commit_smem()
            rows = pl.ds(first_row, ROWS)
            plgpu.copy_smem_to_gmem(out_smem, outs[0].at[piece.batch, rows, _half(me)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            block.v_ring.release(2 + me)

    plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
    pl.loop(0, block.turns)(compute_piece)
    plgpu.wait_smem_to_gmem(0)


def _rescaled(out: jax.Array, rescale: jax.Array) -> jax.Array:
    moved = any_in_warp(rescale < 1, _SUMS.reduce(1))
    return lax.cond(moved, lambda x: x * along_rows(rescale, x), lambda x: x, out)


def _opaque_zero() -> jax.Array:
    """Keeps LLVM from hoisting a step's 88 wgmma descriptors out of the loop, where they spill."""
    return lax.optimization_barrier(jnp.int32(0))
