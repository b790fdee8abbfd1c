"""Matrix products, with and without an epilogue."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Shape, Task
from pallasbench.tasks.elementwise import gelu
from pallasbench.tasks.models import MODELS, Model

_TOKENS = 8192


def _weights(key: jax.Array, shape: Shape) -> jax.Array:
    """Scaled so that the products are about 1, where an activation is far from linear."""
    return jax.random.normal(key, shape) * shape[-2] ** -0.5


def _task(name: str, reference: Callable[..., jax.Array], width: Callable[[Model], int]) -> Task:
    return Task(
        name=name,
        category="matmul",
        reference=reference,
        inputs=(Operand("m k"), Operand("k n", _weights)),
        outputs=(Operand("m n"),),
        sizes={"SMALL": {"m": 256, "k": 320, "n": 768}}
        | {size: {"m": _TOKENS, "k": m.hidden, "n": width(m)} for size, m in MODELS.items()},
        flops=lambda m, k, n: 2 * m * k * n,
        independent="m n",
    )


TASKS = (
    _task("L1/matmul", jnp.matmul, width=lambda m: m.hidden),
    _task("L2/matmul_gelu", lambda x, w: gelu(x @ w), width=lambda m: m.mlp),
)
