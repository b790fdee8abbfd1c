"""Coalesced access to global memory by one warpgroup, up to 16 bytes a thread."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels.device import WARPGROUP_THREADS

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Span:
    """A stretch of a 1-D reference, dealt to the threads `vector` elements at a time."""

    start: Any  # An int, or a traced scalar.
    size: int
    vector: int
    overlap: int = 0  # Leading elements that another span covers too; only in one-access spans.

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=self.vector)

    def load(self, ref: Any) -> jax.Array:
        window = ref.at[pl.ds(self.start, self.size)]
        return plgpu.load(window, layout=self.layout, optimized=False)

    def store(self, ref: Any, value: jax.Array) -> None:
        ref[pl.ds(self.start, self.size)] = plgpu.layout_cast(value.astype(ref.dtype), self.layout)

    def split(self, vectors: int) -> list["Span"]:
        """The same stretch, in spans of at most `vectors` accesses a thread."""
        step = WARPGROUP_THREADS * self.vector * vectors
        return [
            Span(self.start + offset, min(step, self.size - offset), self.vector, self.overlap)
            for offset in range(0, self.size, step)
        ]

    def without_overlap(self, value: jax.Array, fill: float) -> jax.Array:
        if not self.overlap:
            return value
        index = plgpu.broadcasted_iota(jnp.int32, (self.size,), 0, layout=self.layout)
        return jnp.where(index >= self.overlap, value, fill)


def widest_vector(dtype: Any) -> int:
    return VECTOR_BYTES // jnp.dtype(dtype).itemsize


def cover(start: int, stop: int, vector: int) -> list[Span]:
    """Spans that cover [start, stop), for `start` a multiple of `vector` and `stop` >= 128.

    Mosaic GPU has no masked access, so a ragged end is covered by a span that slides back over
    its neighbour. Both then store the same values there.
    """
    spans = []
    while vector and start < stop:
        stride = WARPGROUP_THREADS * vector
        if size := (stop - start) // stride * stride:
            spans.append(Span(start, size, vector))
            start += size
        if start < stop and stop >= stride and stop % vector == 0 and (stop - start) * 2 > stride:
            return [*spans, Span(stop - stride, stride, vector, overlap=start - (stop - stride))]
        vector //= 2
    if start < stop:
        back = stop - WARPGROUP_THREADS
        spans.append(Span(back, WARPGROUP_THREADS, 1, overlap=start - back))
    return spans


def aligned_vector(dtype: Any, row_length: int) -> int:
    """The widest vector that is aligned in every row of a contiguous matrix."""
    return math.gcd(widest_vector(dtype), row_length)
