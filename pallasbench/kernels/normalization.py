"""Softmax and RMS normalisation, as members of the row family."""

import jax
import jax.numpy as jnp
from jax import lax

from pallasbench.kernels.rowwise import RowConfig, RowOp, Statistics, Stretch, rowwise


def softmax(x: jax.Array, *, config: RowConfig | None = None) -> jax.Array:
    """Softmax along the last axis. Entries of -inf give 0."""

    def accumulate(statistics: Statistics, stretch: Stretch) -> Statistics:
        old_peak, total = statistics
        peak = jnp.maximum(old_peak, stretch.max())
        return peak, total * jnp.exp(old_peak - peak) + stretch.sum(lambda x: jnp.exp(x - peak))

    def finish(statistics: Statistics, x: jax.Array) -> jax.Array:
        peak, total = statistics
        return jnp.exp(x - peak) * (1 / total)

    # A finite first peak keeps a stretch that is all -inf from computing inf - inf.
    initial = (float(jnp.finfo(jnp.float32).min), 0.0)
    return rowwise(RowOp(initial, -jnp.inf, accumulate, finish), x, config=config)


def rmsnorm(
    x: jax.Array, scale: jax.Array, *, eps: float = 1e-5, config: RowConfig | None = None
) -> jax.Array:
    """x / sqrt(mean(x^2) + eps) * scale, along the last axis."""
    return rowwise(_rmsnorm(x, eps), x, scale, config=config)


def rmsnorm_residual(
    x: jax.Array,
    scale: jax.Array,
    residual: jax.Array,
    *,
    eps: float = 1e-5,
    config: RowConfig | None = None,
) -> jax.Array:
    """rmsnorm(x, scale) + residual, rounded once."""
    return rowwise(_rmsnorm(x, eps), x, scale, residual, config=config)


def _rmsnorm(matrix: jax.Array, eps: float) -> RowOp:
    def accumulate(statistics: Statistics, stretch: Stretch) -> Statistics:
        return (statistics[0] + stretch.sum(lambda x: x * x),)

    def finish(
        statistics: Statistics, x: jax.Array, scale: jax.Array, residual: jax.Array | None = None
    ) -> jax.Array:
        y = x * lax.rsqrt(statistics[0] * (1 / matrix.shape[-1]) + eps) * scale
        return y if residual is None else y + residual

    return RowOp((0.0,), 0.0, accumulate, finish)
