"""Tasks whose every output comes from one or two entries of each input."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Shape, Task
from pallasbench.tasks.models import MODELS, Model
from pallasbench.tasks.operands import LOGITS, MATRIX


def relu(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0)


def gelu(x: jax.Array) -> jax.Array:
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


def silu(x: jax.Array) -> jax.Array:
    return x * sigmoid(x)


def sigmoid_bce(x: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.logaddexp(x, 0) - targets * x


def rope(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotates entry i of each head with entry i + head_dim / 2, as Llama and GPT-NeoX do."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = cos[:, None], sin[:, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _task(
    name: str,
    category: str,
    reference: Callable[..., jax.Array],
    flops_each: int,
    *inputs: Operand,
    cancels: bool = True,
) -> Task:
    def width(model: Model) -> int:
        return model.mlp if category == "activation" else model.hidden

    return Task(
        name=name,
        category=category,
        reference=reference,
        inputs=inputs,
        outputs=(MATRIX,),
        sizes={"SMALL": {"rows": 33, "columns": 1000}}
        | {size: {"rows": m.tokens, "columns": width(m)} for size, m in MODELS.items()},
        flops=lambda rows, columns: flops_each * rows * columns,
        independent="rows",
        cancels=cancels,
    )


def _positive(key: jax.Array, shape: Shape) -> jax.Array:
    return jnp.exp2(jax.random.uniform(key, shape, minval=-10, maxval=10))


def _on_a_circle(key: jax.Array, shape: Shape) -> jax.Array:
    return jnp.cos(jax.random.uniform(key, shape, maxval=math.pi))


_POSITIVE = Operand("rows columns", _positive)
_TARGETS = Operand("rows columns", jax.random.uniform)
_HEADS = Operand("batch length heads head_dim")
_ANGLES = Operand("length pairs", _on_a_circle, "float32")


def _rope_lengths(batch: int, length: int, heads: int) -> dict[str, int]:
    return {"batch": batch, "length": length, "heads": heads, "head_dim": 128, "pairs": 64}


TASKS = (
    _task("L1/relu", "activation", relu, 1, MATRIX, cancels=False),
    _task("L1/gelu", "activation", gelu, 9, MATRIX),
    _task("L1/silu", "activation", silu, 4, LOGITS, cancels=False),
    _task("L1/sigmoid", "activation", sigmoid, 3, LOGITS, cancels=False),
    _task("L1/tanh", "activation", jnp.tanh, 1, MATRIX),
    _task("L1/exp", "elementwise", jnp.exp, 1, MATRIX, cancels=False),
    _task("L1/log", "elementwise", jnp.log, 1, _POSITIVE),
    _task("L1/rsqrt", "elementwise", lambda x: 1 / jnp.sqrt(x), 1, _POSITIVE, cancels=False),
    _task("L1/clamp", "elementwise", lambda x: jnp.clip(x, -1, 1), 2, MATRIX, cancels=False),
    _task("L1/add", "elementwise", jnp.add, 1, MATRIX, MATRIX),
    _task("L1/multiply", "elementwise", jnp.multiply, 1, MATRIX, MATRIX, cancels=False),
    _task("L2/sigmoid_bce", "loss", sigmoid_bce, 6, LOGITS, _TARGETS),
    Task(
        name="L1/outer_product",
        category="elementwise",
        reference=jnp.outer,
        inputs=(Operand("rows"), Operand("columns")),
        outputs=(MATRIX,),
        sizes={"SMALL": {"rows": 33, "columns": 1000}}
        | {size: {"rows": m.hidden, "columns": m.mlp} for size, m in MODELS.items()},
        flops=lambda rows, columns: rows * columns,
        independent="rows",
        cancels=False,
    ),
    Task(
        name="L1/rope",
        category="elementwise",
        reference=rope,
        inputs=(_HEADS, _ANGLES, _ANGLES),
        outputs=(_HEADS,),
        sizes={"SMALL": _rope_lengths(2, 7, 32)}
        | {
            size: _rope_lengths(m.tokens // m.context, m.context, m.heads)
            for size, m in MODELS.items()
        },
        flops=lambda batch, length, heads, head_dim, pairs: 6 * batch * length * heads * pairs,
        independent="batch length",
    ),
)
