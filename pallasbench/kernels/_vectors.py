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

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=self.vector)

    def load(self, ref: Any) -> jax.Array:
        window = ref.at[pl.ds(self.start, self.size)]
        return plgpu.load(window, layout=self.layout, optimized=False)

    def store(self, ref: Any, value: jax.Array) -> None:
        ref[pl.ds(self.start, self.size)] = plgpu.layout_cast(value.astype(ref.dtype), self.layout)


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
            return [*spans, Span(stop - stride, stride, vector)]
        vector //= 2
    if start < stop:
        spans.append(Span(stop - WARPGROUP_THREADS, WARPGROUP_THREADS, 1))
    return spans


def aligned_vector(dtype: Any, row_length: int) -> int:
    """The widest vector that is aligned in every row of a contiguous matrix."""
    return math.gcd(widest_vector(dtype), row_length)
