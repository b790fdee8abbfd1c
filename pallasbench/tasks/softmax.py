"""Softmax along the last axis, its logarithm and its gradient."""

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Task
from pallasbench.tasks.models import ATTENTION_SCORES
from pallasbench.tasks.operands import LOGITS, MATRIX, logits


def softmax(x: jax.Array) -> jax.Array:
    weights = jnp.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def logsumexp(x: jax.Array) -> jax.Array:
    peak = x.max(axis=-1)
    return peak + jnp.log(jnp.exp(x - peak[..., None]).sum(axis=-1))


def log_softmax(x: jax.Array) -> jax.Array:
    return x - logsumexp(x)[..., None]


def softmax_backward(dy: jax.Array, y: jax.Array) -> jax.Array:
    return y * (dy - (dy * y).sum(axis=-1, keepdims=True))


PROBABILITIES = Operand("rows columns", lambda key, shape: softmax(logits(key, shape)))
# With a mean of 0, the sum that the gradient subtracts would be too small to show.
_GRADIENT = Operand("rows columns", lambda key, shape: 0.5 + jax.random.normal(key, shape))

TASKS = tuple(
    Task(
        name=name,
        category="softmax",
        reference=reference,
        inputs=inputs,
        outputs=(MATRIX,),
        sizes=ATTENTION_SCORES,
        flops=lambda rows, columns, each=flops_each: each * rows * columns,
        independent="rows",
        cancels=reference is not softmax,
    )
    for name, reference, inputs, flops_each in (
        ("L1/softmax", softmax, (LOGITS,), 5),
        ("L1/log_softmax", log_softmax, (LOGITS,), 5),
        ("L1/softmax_backward", softmax_backward, (_GRADIENT, PROBABILITIES), 4),
    )
)
