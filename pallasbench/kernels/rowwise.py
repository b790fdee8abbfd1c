"""The row family: gather statistics along a row, then rewrite the row with them.

A block is one warpgroup and owns one row. The end of the row stays in registers. What comes before
it is read in chunks, which wait in shared memory where they fit and are read again where they do
not.

Do not give a block more warpgroups: Mosaic GPU (0.11.2, 0.12.1) hands all of them the same scratch
for cross-warp reductions, a race that its interpreter cannot see.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels._vectors import Span, aligned_vector, cover
from pallasbench.kernels.device import (
    FLOAT_DTYPES,
    WARPGROUP_THREADS,
    current_device,
    require_dtype,
)

type Statistics = tuple[jax.Array, ...]

PIECE_ELEMENTS = 16  # A thread's share of one piece.
REDUCTION_SCRATCH_BYTES = 128
SMEM_RESERVED_BYTES = 2048  # The reduction scratch, and Mosaic's 1 KiB alignment.


@dataclass(frozen=True)
class Stretch:
    """Part of a row, in registers. Its reductions give scalars."""

    pieces: list[jax.Array]

    def max(self) -> jax.Array:
        return self._reduce(jnp.maximum, jnp.max, self.pieces)

    def sum(self, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return self._reduce(jnp.add, jnp.sum, [term(piece) for piece in self.pieces])

    @staticmethod
    def _reduce(combine: Any, collapse: Any, terms: list[jax.Array]) -> jax.Array:
        # Collapsing costs two barriers, so pieces of one size are first combined thread by thread.
        groups = (list(group) for _, group in itertools.groupby(terms, key=len))
        return reduce(combine, (collapse(reduce(combine, group)) for group in groups))


@dataclass(frozen=True)
class RowOp:
    """A row operation, on f32 values.

    `accumulate(statistics, stretch)` folds part of the row into scalars that start at `initial`,
    and must ignore elements equal to `padding`. `finish(statistics, x, *others)` gives the output
    for a stretch, from the same stretch of every operand.
    """

    initial: tuple[float, ...]
    padding: float
    accumulate: Callable[[Statistics, Stretch], Statistics]
    finish: Callable[..., jax.Array]


@dataclass(frozen=True)
class RowConfig:
    """The row's last `resident` elements, at most, stay in registers; the rest go by `chunk`."""

    resident: int
    chunk: int
    park_in_smem: bool

    @classmethod
    def choose(cls, x: Any, *others: Any) -> "RowConfig":
        columns = x.shape[-1]
        # A thread can hold 128 f32 values. Other operands and narrow accesses take registers too.
        packed = aligned_vector(x.dtype, columns) * x.dtype.itemsize >= 4
        lean = x.dtype.itemsize == 2 and packed
        resident = (16384 if lean else 8192) // (2 if len(others) > 1 else 1)
        config = cls(resident, chunk=resident // 2, park_in_smem=True)
        return replace(config, park_in_smem=config.can_park(x))

    def can_park(self, x: Any) -> bool:
        parked_bytes = self.chunks(x.shape[-1]) * self.chunk * x.dtype.itemsize
        return parked_bytes <= current_device().smem_bytes - SMEM_RESERVED_BYTES

    def chunks(self, columns: int) -> int:
        return pl.cdiv(max(0, columns - self.resident), self.chunk)


def rowwise(
    op: RowOp, x: jax.Array, *others: jax.Array, config: RowConfig | None = None
) -> jax.Array:
    """Applies `op` along the last axis. Each of `others` has the shape of `x`, or of one row."""
    _validate(x, others)
    config = config or RowConfig.choose(x, *others)
    if config.chunk < 1024 or config.chunk % 1024 or config.resident < config.chunk:
        raise Unsupported(f"chunk must be a multiple of 1024, and at most resident; got {config}")
    if config.park_in_smem and not config.can_park(x):
        raise Unsupported(f"a row of {x.shape[-1]} does not fit in shared memory; got {config}")
    columns = x.shape[-1]
    rows = x.size // columns
    vector = aligned_vector(x.dtype, columns)
    chunks = config.chunks(columns)
    parks = chunks > 0 and config.park_in_smem

    def pieces(*spans: Span) -> list[Span]:
        # Whole spans would have ptxas widen every operand to f32 at once, and halve the occupancy.
        return [piece for span in spans for piece in span.split(PIECE_ELEMENTS // span.vector)]

    def chunk(index: jax.Array) -> list[Span]:
        return pieces(Span(index * config.chunk, config.chunk, vector))

    def accumulate(statistics: Statistics, spans: list[Span], values: list[Any]) -> Statistics:
        masked = zip(spans, values, strict=True)
        stretch = Stretch([s.without_overlap(v.astype(jnp.float32), op.padding) for s, v in masked])
        return op.accumulate(statistics, stretch)

    def rowwise_body(*refs: Any, parked_smem: Any = None) -> None:
        row = lax.axis_index("row")
        x_gmem, *other_gmems, out_gmem = (ref.at[row] if ref.ndim == 2 else ref for ref in refs)

        def gather(index: jax.Array, statistics: Statistics) -> Statistics:
            spans = chunk(index)
            values = [span.load(x_gmem) for span in spans]
            if parks:
                for span, value in zip(spans, values, strict=True):
                    span.store(parked_smem, value)
            return accumulate(statistics, spans, values)

        def load(span: Span, source: Any) -> list[Any]:
            # An operand that all rows share is in cache, so it is left until it is needed.
            streamed = zip(other_gmems, others, strict=True)
            return [span.load(source), *(span.load(r) if y.ndim > 1 else None for r, y in streamed)]

        def write(statistics: Statistics, spans: list[Span], loaded: list[list[Any]]) -> None:
            for span, values in zip(spans, loaded, strict=True):
                sources = zip(values, (x_gmem, *other_gmems), strict=True)
                operands = [span.load(ref) if v is None else v for v, ref in sources]
                result = op.finish(statistics, *(v.astype(jnp.float32) for v in operands))
                span.store(out_gmem, result)

        statistics = tuple(jnp.float32(value) for value in op.initial)
        if chunks:
            statistics = lax.fori_loop(0, chunks, gather, statistics)
        # No load moves ahead of a barrier or a store, so those from DRAM are all issued first.
        resident = pieces(*cover(chunks * config.chunk, columns, vector))
        loaded = [load(span, x_gmem) for span in resident]
        statistics = accumulate(statistics, resident, [values[0] for values in loaded])
        write(statistics, resident, loaded)

        if chunks:

            @pl.loop(0, chunks)
            def _(step: jax.Array) -> None:
                spans = chunk(chunks - 1 - step)  # Backwards: the newest chunks are still in L2.
                source = parked_smem if parks else x_gmem
                write(statistics, spans, [load(span, source) for span in spans])

    parked = plgpu.SMEM((chunks * config.chunk,), x.dtype)
    out = plgpu.kernel(
        rowwise_body,
        out_type=jax.ShapeDtypeStruct((rows, columns), x.dtype),
        scratch_types={"parked_smem": parked} if parks else {},
        grid=(rows,),
        grid_names=("row",),
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=REDUCTION_SCRATCH_BYTES,
            # Each thread reads back only what it parked itself, so stores need no barriers.
            unsafe_no_auto_barriers=True,
        ),
    )(x.reshape(rows, columns), *(y if y.ndim == 1 else y.reshape(rows, columns) for y in others))
    return out.reshape(x.shape)


def _validate(x: jax.Array, others: Sequence[jax.Array]) -> None:
    require_dtype("a row kernel", FLOAT_DTYPES, x, *others)
    if x.ndim == 0 or x.size == 0 or x.shape[-1] < WARPGROUP_THREADS:
        raise Unsupported(f"a row kernel needs rows of 128 elements or more; got shape {x.shape}")
    for other in others:
        if other.shape not in (x.shape, x.shape[-1:]):
            raise Unsupported(
                f"a row kernel's operands need shape {x.shape} or {x.shape[-1:]}; got {other.shape}"
            )
