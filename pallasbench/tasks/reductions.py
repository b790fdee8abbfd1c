"""Tasks that give one number a row."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Shape, Task
from pallasbench.tasks.models import HIDDEN_STATES
from pallasbench.tasks.operands import ACTIVATIONS, MATRIX, PER_ROW


def cosine_sim(x: jax.Array, y: jax.Array) -> jax.Array:
    norms = jnp.sqrt((x * x).sum(axis=-1)) * jnp.sqrt((y * y).sum(axis=-1))
    return (x * y).sum(axis=-1) / jnp.maximum(norms, 1e-8)


def _mostly_negative(key: jax.Array, shape: Shape) -> jax.Array:
    """About half of the rows have a maximum below 0, which shows a wrong starting value."""
    values_key, shift_key = jax.random.split(key)
    shifts = jax.random.uniform(shift_key, (*shape[:-1], 1), maxval=8)
    return jax.random.normal(values_key, shape) - shifts


def _task(
    name: str, category: str, reference: Callable[..., jax.Array], flops_each: int, *inputs: Operand
) -> Task:
    return Task(
        name=name,
        category=category,
        reference=reference,
        inputs=inputs,
        outputs=(PER_ROW,),
        sizes=HIDDEN_STATES,
        flops=lambda rows, columns: flops_each * rows * columns,
        independent="rows",
    )


_NEGATIVE = Operand("rows columns", _mostly_negative)

TASKS = (
    _task("L1/reduce_sum", "reduction", lambda x: x.sum(axis=-1), 1, MATRIX),
    _task("L1/reduce_max", "reduction", lambda x: x.max(axis=-1), 1, _NEGATIVE),
    _task("L1/reduce_mean", "reduction", lambda x: x.mean(axis=-1), 1, MATRIX),
    _task("L1/cosine_sim", "reduction", cosine_sim, 6, ACTIVATIONS, ACTIVATIONS),
    _task("L1/mse_loss", "loss", lambda x, y: ((x - y) ** 2).mean(axis=-1), 3, ACTIVATIONS, MATRIX),
)
