"""Inputs that several families share, drawn so that every part of a formula shows in its output."""

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Shape


def uneven_rows(key: jax.Array, shape: Shape) -> jax.Array:
    """Rows whose RMS runs from 2^-8 to 4, so that a normalisation and its eps both show."""
    values_key, scale_key = jax.random.split(key)
    exponents = jax.random.uniform(scale_key, (*shape[:-1], 1), minval=-8, maxval=2)
    return jax.random.normal(values_key, shape) * jnp.exp2(exponents)


def logits(key: jax.Array, shape: Shape) -> jax.Array:
    return 2 * jax.random.normal(key, shape)


def gains(key: jax.Array, shape: Shape) -> jax.Array:
    return 1 + 0.5 * jax.random.normal(key, shape)


def weights(key: jax.Array, shape: Shape, fan_in: int) -> jax.Array:
    """Scaled so that the products are about 1, where an activation is far from linear."""
    return jax.random.normal(key, shape) * fan_in**-0.5


def indices(key: jax.Array, shape: Shape, bound: int) -> jax.Array:
    return jax.random.randint(key, shape, 0, bound)


MATRIX = Operand("rows columns")
LOGITS = Operand("rows columns", logits)
ACTIVATIONS = Operand("rows columns", uneven_rows)
PER_ROW = Operand("rows")
