"""Activations on f32 values, written for the instructions that they become inside a kernel."""

import math

import jax
import jax.numpy as jnp
from jax import lax

LOG2_E = math.log2(math.e)


def relu(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0.0)


def silu(x: jax.Array) -> jax.Array:
    root = _root_of_sigmoid(x * -LOG2_E)
    return x * root * root


def gelu(x: jax.Array) -> jax.Array:
    """Tanh GELU as x * sigmoid(2u), which keeps the negative tail that 1 + tanh(u) cancels."""
    linear = -2 * math.sqrt(2 / math.pi) * LOG2_E
    root = _root_of_sigmoid(x * (linear + 0.044715 * linear * (x * x)))
    return x * root * root


def _root_of_sigmoid(exponent: jax.Array) -> jax.Array:
    """Mosaic GPU has no approximate division, so 1 / d is rsqrt(d) squared."""
    return lax.rsqrt(1 + jnp.exp2(exponent))
