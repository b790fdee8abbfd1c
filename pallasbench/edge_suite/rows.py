"""Awkward cases for the rows kernels."""

import jax
import jax.numpy as jnp

from pallasbench.edge_suite._edge import matrix_edge
from pallasbench.task import Operand, Shape


def _masked_logits(key: jax.Array, shape: Shape) -> jax.Array:
    """Whole chunks of -inf, then values on which exp overflows unless the peak is taken off."""
    logits = 200 + 4 * jax.random.normal(key, shape)
    return jnp.where(jnp.arange(shape[-1]) < shape[-1] // 2, -jnp.inf, logits)


EDGES = (
    matrix_edge("L1/softmax", "ragged", 37, 1000),
    matrix_edge("L1/softmax", "odd_width", 2, 50257),  # GPT-2's vocabulary: rows are not aligned.
    matrix_edge("L1/softmax", "vocabulary", 1, 128256),  # Llama 3's: nearly fills an H100's SM.
    matrix_edge("L1/softmax", "two_passes", 1, 150000),
    matrix_edge(
        "L1/softmax", "masked", 2, 40000, inputs=(Operand("rows columns", _masked_logits),)
    ),
    matrix_edge("L1/rmsnorm", "narrow", 5, 768),
    matrix_edge("L2/rmsnorm_residual", "chunked", 2, 20000),
)
