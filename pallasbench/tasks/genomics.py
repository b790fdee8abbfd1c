"""Tasks on DNA, whose four bases are indices or one-hot rows."""

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Shape, Task
from pallasbench.tasks.indexing import one_hot_task
from pallasbench.tasks.operands import indices

_MOTIF = 12


def pwm_scan(sequence: jax.Array, pwm: jax.Array) -> jax.Array:
    motif = pwm.shape[1]
    windows = sequence.shape[0] - motif + 1
    terms = (sequence[p : p + windows] * pwm[:, p] for p in range(motif))
    return sum(terms, start=jnp.float32(0)).sum(axis=-1)


def _dna(key: jax.Array, shape: Shape) -> jax.Array:
    return jax.nn.one_hot(indices(key, shape[:1], 4), 4)


TASKS = (
    one_hot_task("L1/nucleotide_onehot", "genomics", 4, rows=(5003, 2**24, 2**26)),
    Task(
        name="L2/pwm_scan",
        category="genomics",
        reference=pwm_scan,
        inputs=(Operand("length bases", _dna), Operand("bases motif")),
        outputs=(Operand("windows"),),
        sizes={
            size: {"length": length, "bases": 4, "motif": _MOTIF, "windows": length - _MOTIF + 1}
            for size, length in (("SMALL", 5003), ("MEDIUM", 2**24), ("LARGE", 2**26))
        },
        flops=lambda length, bases, motif, windows: 2 * bases * motif * windows,
    ),
)
