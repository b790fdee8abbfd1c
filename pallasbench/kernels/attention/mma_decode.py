"""Decoding by mma, on every GPU: memory is the limit, and the rest need only keep up with it.

A block is one warpgroup. It takes one KV head through one share of the keys, with that head's
queries as the rows of both products. Its neighbours take the other heads through the same share, so
that between them they read whole rows of the cache. The fetches run on from one sequence to the
next without a pause.

Where there are too few rows to give each warp sixteen, the warps share out the keys of Q K^T and
the columns of P V. The weights pass between the two through shared memory.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels._vectors import store
from pallasbench.kernels.attention import split_kv
from pallasbench.kernels.attention.decode_configs import DecodeConfig
from pallasbench.kernels.attention.kv_cache import Cache, Cursor, Stream
from pallasbench.kernels.attention.online_softmax import Softmax, along_rows, filled
from pallasbench.kernels.attention.packing import Packing
from pallasbench.kernels.attention.split_kv import EvenShares, quotient, row_layout
from pallasbench.kernels.device import current_device, swizzled


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: jax.Array | None,
    table: jax.Array | None,
    scale: float,
    config: DecodeConfig,
) -> jax.Array:
    """`q` is (B, H, D), and `scale` turns a product into a power of 2."""
    sequences, heads, head_dim = q.shape
    packing = Packing.of(q, k)
    shapes = Cache(sequences, *k.shape[:2], config.keys, lengths, table)
    even = EvenShares(sequences, pl.cdiv(shapes.capacity, config.keys), config.shares)
    split = lengths is not None or even.cuts
    products = _Products(packing, q.dtype, scale)

    def decode_body(q_gmem: Any, kv_gmems: Any, tables: Any, *refs: Any) -> None:
        *outs, (kv_smems, barriers, (q_smem, out_smem), weights_smem, lse_smem) = refs
        cache = replace(shapes, **tables)
        block = lax.axis_index("block")
        share = quotient(block, packing.tiles)
        tile = block - share * packing.tiles
        if lengths is None:
            sequence, step, count = even.start(share)
        else:
            sequence, step, count = split_kv.uneven_start(
                share, config.shares, sequences, lambda i: cache.steps(cache.length(i))
            )
        columns = pl.ds(packing.kv_head(tile) * head_dim, head_dim)
        stream = Stream(cache, kv_gmems, kv_smems, barriers, columns, count)

        def prime(turn: jax.Array, ahead: Cursor) -> Cursor:
            stream.request(turn, cache.runs(ahead))
            return cache.after(ahead, 1)

        def send(slot: jax.Array, some: Any) -> None:
            _store_heads(out_smem, outs[0].at[slot, some])
            if split:
                layout = row_layout(some.size, head_dim).reduce(1)
                lse = plgpu.load(lse_smem.at[: some.size], layout=layout, optimized=False)
                store(outs[1].at[slot, some], lse, layout)

        def piece(carry: Any) -> Any:
            done, at, ahead = carry
            rest = cache.steps(at.length) - at.step
            steps = jnp.minimum(rest, count - done)
            packing.with_heads(tile, lambda some: _load_heads(q_gmem.at[at.sequence, some], q_smem))
            queries = products.left(q_smem)

            def advance(i: jax.Array, carry: Any) -> Any:
                out, softmax, ahead = carry
                runs = cache.runs(ahead)  # Early, so that the step hides the table's latency.
                k_smem, v_smem = stream.wait(done + i)
                step = functools.partial(products.step, queries, k_smem, v_smem, weights_smem)
                if cache.ragged:
                    start = (at.step + i) * cache.keys
                    first = cache.first_key(at.step + i)
                    edge = functools.partial(step, seen=(start - first, at.length - first))
                    out, softmax = lax.cond(
                        start + cache.keys <= at.length, step, edge, out, softmax
                    )
                else:
                    out, softmax = step(out, softmax)
                stream.request(done + i + config.stages, runs)
                return out, softmax, cache.after(ahead, 1)

            out, softmax, ahead = lax.fori_loop(0, steps, advance, (*products.empty(), ahead))
            out_smem[...] = out * along_rows(1 / softmax.total, out)
            slot = at.sequence + (share if split else 0)
            if split:
                lse_smem[...] = split_kv.log2_total(softmax)
            packing.with_heads(tile, functools.partial(send, slot))
            if lengths is not None:
                for end, is_here in enumerate((at.step == 0, steps == rest)):
                    record = functools.partial(outs[2].__setitem__, (at.sequence, end), slot)
                    pl.when(is_here & (tile == 0))(record)
            return done + steps, cache.after(at, steps), ahead

        @pl.when(count > 0)
        def _() -> None:
            at = Cursor(sequence, step, cache.length(sequence))
            ahead = lax.fori_loop(0, config.stages, prime, at)
            lax.while_loop(lambda carry: carry[0] < count, piece, (jnp.int32(0), at, ahead))

    out_type = jax.ShapeDtypeStruct(q.shape, q.dtype)
    out_types = [out_type]
    if split:
        out_types = split_kv.partial_types(config.shares + sequences - 1, heads, head_dim)
    if lengths is not None:  # Each sequence's first slot and last.
        out_types.append(jax.ShapeDtypeStruct((sequences, 2), jnp.int32))
    tables = {name: x for name, x in (("lengths", lengths), ("table", table)) if x is not None}
    # cp.async tiles the last two axes, and squeezes none between them.
    kv = tuple(x.reshape(*x.shape[:2], -1) for x in (k, v))
    outs = plgpu.kernel(
        decode_body,
        out_type=out_types,
        scratch_types=[_scratch(packing, shapes, config.stages, q.dtype)],
        grid=(config.shares * packing.tiles,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(q, kv, tables)
    if not split:
        return outs[0]
    combine = functools.partial(split_kv.combine, *outs, out_type=out_type)
    if lengths is None:
        return combine(slots=even.slots, most_pieces=even.most_pieces)
    return combine(lengths, slots=_recorded_slots, most_pieces=config.shares)


def _recorded_slots(sequence: Any, slots_gmem: Any, lengths_gmem: Any) -> tuple[Any, Any]:
    """Nothing is recorded for an empty sequence."""
    first, last, any_keys = (
        slots_gmem[sequence, 0],
        slots_gmem[sequence, 1],
        lengths_gmem[sequence] > 0,
    )
    return jnp.where(any_keys, first, 0), jnp.where(any_keys, last, -1)


@dataclass(frozen=True)
class _Products:
    """One step's arithmetic. Rows beyond the last head repeat the first ones."""

    packing: Packing
    dtype: Any
    scale: float

    def layout(self, kind: Any) -> Any:
        return kind(self.dtype, m_warps=self.packing.rows // 16)

    def left(self, smem: Any) -> jax.Array:
        return plgpu.load(smem, layout=self.layout(plgpu.Layout.MMA_LHS))

    def empty(self) -> tuple[jax.Array, Softmax]:
        rows, sums = self.packing.rows, self.layout(plgpu.Layout.MMA_ACC)
        return filled((rows, self.packing.head_dim), 0, sums), Softmax.empty(rows, sums)

    def step(
        self,
        queries: jax.Array,
        k_smem: Any,
        v_smem: Any,
        weights_smem: Any,
        out: jax.Array,
        softmax: Softmax,
        seen: tuple[jax.Array, jax.Array] | None = None,
    ) -> tuple[jax.Array, Softmax]:
        """`seen` is the range of the step's keys that count, if not all do."""
        sums, right = self.layout(plgpu.Layout.MMA_ACC), self.layout(plgpu.Layout.MMA_RHS)
        scores = filled(weights_smem.shape, 0, sums)
        scores = plgpu.mma(scores, queries, plgpu.load(k_smem.T, layout=right))
        if seen:
            key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=sums)
            scores = jnp.where((key >= seen[0]) & (key < seen[1]), scores, -jnp.inf)
        softmax, weights, rescale = softmax.add(scores, self.scale)
        weights_smem[...] = weights.astype(self.dtype)
        values = plgpu.load(v_smem, layout=right)
        if seen:  # A weight of 0 would not stop a NaN.
            key = plgpu.broadcasted_iota(jnp.int32, values.shape, 0, layout=right)
            values = jnp.where(key < seen[1], values, 0)
        return plgpu.mma(out * along_rows(rescale, out), self.left(weights_smem), values), softmax


def _load_heads(gmem: Any, smem: Any) -> None:
    """A group may have any number of heads, which TMA's tiles would not allow."""
    heads = plgpu.load(gmem, layout=row_layout(*gmem.shape), optimized=False)
    smem[...] = jnp.concatenate([heads] * pl.cdiv(smem.shape[0], gmem.shape[0]))[: smem.shape[0]]


def _store_heads(smem: Any, gmem: Any) -> None:
    layout, heads = row_layout(*gmem.shape), gmem.shape[0]
    rows = plgpu.load(smem, layout=layout, optimized=False)
    if heads > 1:
        store(gmem, rows[:heads], layout)
    else:  # Mosaic cannot slice out one row, but here they are all alike.
        store(gmem.at[0], rows.max(axis=0), layout.reduce(0))


def _scratch(packing: Packing, cache: Cache, stages: int, dtype: Any) -> list[Any]:
    rows, head_dim, tma = packing.rows, packing.head_dim, current_device().major > 8
    # With cp.async, each of four warps copies whole tiles of 8 rows.
    row_bytes = 128 if tma else min(128, cache.run_keys * head_dim // 16)
    kv = plgpu.SMEM((stages, cache.keys, head_dim), dtype, transforms=swizzled(dtype, row_bytes))
    copies = 2 * cache.keys // cache.run_keys
    return [
        (kv, kv),
        plgpu.Barrier(num_arrivals=copies, num_barriers=stages) if tma else None,
        plgpu.RefUnion(
            plgpu.SMEM((rows, head_dim), dtype, transforms=swizzled(dtype)),
            plgpu.SMEM((rows, head_dim), jnp.float32, transforms=swizzled(jnp.float32, 32)),
        ),
        plgpu.SMEM((rows, cache.keys), dtype, transforms=swizzled(dtype, min(128, 2 * cache.keys))),
        plgpu.SMEM((rows,), jnp.float32),
    ]
