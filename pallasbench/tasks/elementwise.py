"""Elementwise tasks."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Task
from pallasbench.tasks.models import MODELS, Model


def gelu(x: jax.Array) -> jax.Array:
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _task(
    name: str,
    category: str,
    reference: Callable[..., jax.Array],
    *,
    operands: int,
    flops_each: int,
    width: Callable[[Model], int],
) -> Task:
    matrix = Operand("rows columns")
    return Task(
        name=name,
        category=category,
        reference=reference,
        inputs=(matrix,) * operands,
        outputs=(matrix,),
        sizes={"SMALL": {"rows": 33, "columns": 1000}}
        | {size: {"rows": m.tokens, "columns": width(m)} for size, m in MODELS.items()},
        flops=lambda rows, columns: flops_each * rows * columns,
        independent="rows",
    )


TASKS = (
    _task("L1/gelu", "activation", gelu, operands=1, flops_each=9, width=lambda m: m.mlp),
    _task("L1/add", "elementwise", jnp.add, operands=2, flops_each=1, width=lambda m: m.hidden),
)
