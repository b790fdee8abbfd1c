"""Cross-entropy over rows of logits as wide as a vocabulary."""

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Task
from pallasbench.tasks.models import VOCABULARY_LOGITS
from pallasbench.tasks.operands import LOGITS, MATRIX, PER_ROW, gains, indices
from pallasbench.tasks.softmax import PROBABILITIES, log_softmax, logsumexp


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -(labels * log_softmax(logits)).sum(axis=-1)


def fused_softmax_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return logsumexp(logits) - jnp.take_along_axis(logits, labels[:, None], axis=-1)[:, 0]


def fused_softmax_cross_entropy_backward(
    dloss: jax.Array, logits: jax.Array, labels: jax.Array, lse: jax.Array
) -> jax.Array:
    chosen = jnp.arange(logits.shape[-1]) == labels[:, None]
    return (jnp.exp(logits - lse[:, None]) - chosen) * dloss[:, None]


_LABELS = Operand("rows", indices, "int32", given="columns")
_LSE = Operand("rows", dtype="float32", saved=lambda dloss, logits, labels: logsumexp(logits))

TASKS = tuple(
    Task(
        name=name,
        category="loss",
        reference=reference,
        inputs=inputs,
        outputs=(output,),
        sizes=VOCABULARY_LOGITS,
        flops=lambda rows, columns, each=flops_each: each * rows * columns,
        independent="rows",
    )
    for name, reference, inputs, output, flops_each in (
        ("L1/cross_entropy", cross_entropy, (LOGITS, PROBABILITIES), PER_ROW, 7),
        (
            "L2/fused_softmax_cross_entropy",
            fused_softmax_cross_entropy,
            (LOGITS, _LABELS),
            PER_ROW,
            4,
        ),
        (
            "L2/fused_softmax_cross_entropy_backward",
            fused_softmax_cross_entropy_backward,
            (Operand("rows", gains), LOGITS, _LABELS, _LSE),
            MATRIX,
            4,
        ),
    )
)
