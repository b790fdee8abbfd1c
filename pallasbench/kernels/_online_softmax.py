"""Softmax over scores that arrive a block of keys at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels.activations import LOG2_E


def exponent_scale(head_dim: int) -> float:
    """Turns a raw score into a power of 2, so that a weight costs one multiply-add and one exp2."""
    return LOG2_E / head_dim**0.5


def filled(shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def along_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(x, like.shape, [0])


def weigh(scores: jax.Array, scale: float, peak: jax.Array) -> jax.Array:
    return jnp.exp2(scores * scale - along_rows(peak, scores))


class Softmax(NamedTuple):
    """Per row: the largest score so far, as a power of 2, and the sum of the weights."""

    peak: jax.Array
    total: jax.Array

    @classmethod
    def empty(cls, rows: int, layout: Any) -> "Softmax":
        """`layout` is that of the scores. Every row must see a key in its first step."""
        return cls(*(filled((rows,), value, layout.reduce(1)) for value in (-jnp.inf, 0)))

    def add(self, scores: jax.Array, scale: float) -> tuple["Softmax", jax.Array, jax.Array]:
        """The new state, the scores' weights, and the factor that earlier weights now need."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
        rescale = jnp.exp2(self.peak - peak)
        weights = weigh(scores, scale, peak)
        return Softmax(peak, self.total * rescale + weights.sum(axis=1)), weights, rescale
