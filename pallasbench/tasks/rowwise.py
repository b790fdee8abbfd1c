"""Tasks that act along the last axis."""

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Shape, Task
from pallasbench.tasks.models import MODELS

EPS = 1e-5


def softmax(x: jax.Array) -> jax.Array:
    weights = jnp.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def rmsnorm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + EPS) * scale


def _uneven_rows(key: jax.Array, shape: Shape) -> jax.Array:
    """Rows whose RMS runs from 2^-8 to 4, so that the normalisation and eps both show."""
    values_key, scale_key = jax.random.split(key)
    exponents = jax.random.uniform(scale_key, (*shape[:-1], 1), minval=-8, maxval=2)
    return jax.random.normal(values_key, shape) * jnp.exp2(exponents)


_MATRIX = Operand("rows columns")
_LOGITS = Operand("rows columns", lambda key, shape: 2 * jax.random.normal(key, shape))
_ACTIVATIONS = Operand("rows columns", _uneven_rows)
_SCALE = Operand("columns", lambda key, shape: 1 + 0.5 * jax.random.normal(key, shape))

_SMALL = {"SMALL": {"rows": 16, "columns": 5000}}
_HIDDEN_STATES = _SMALL | {
    size: {"rows": m.tokens, "columns": m.hidden} for size, m in MODELS.items()
}
_ATTENTION_SCORES = _SMALL | {  # Of four heads.
    size: {"rows": 4 * m.context, "columns": m.context} for size, m in MODELS.items()
}

TASKS = (
    Task(
        name="L1/softmax",
        category="softmax",
        reference=softmax,
        inputs=(_LOGITS,),
        outputs=(_MATRIX,),
        sizes=_ATTENTION_SCORES,
        flops=lambda rows, columns: 5 * rows * columns,
        independent="rows",
        cancels=False,
    ),
    Task(
        name="L1/rmsnorm",
        category="normalization",
        reference=rmsnorm,
        inputs=(_ACTIVATIONS, _SCALE),
        outputs=(_MATRIX,),
        sizes=_HIDDEN_STATES,
        flops=lambda rows, columns: 4 * rows * columns,
        independent="rows",
        cancels=False,
    ),
    Task(
        name="L2/rmsnorm_residual",
        category="normalization",
        reference=lambda x, scale, residual: rmsnorm(x, scale) + residual,
        inputs=(_ACTIVATIONS, _SCALE, _MATRIX),
        outputs=(_MATRIX,),
        sizes=_HIDDEN_STATES,
        flops=lambda rows, columns: 5 * rows * columns,
        independent="rows",
    ),
)
