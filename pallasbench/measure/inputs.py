"""Seeded inputs. They are drawn again whenever they are needed, so no copy has to be trusted."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallasbench.errors import WrongResult
from pallasbench.task import Problem


def draw(problem: Problem, seed: int) -> list[jax.Array]:
    specs = enumerate(zip(problem.task.inputs, problem.inputs, strict=True))
    arrays = [_draw(operand.draw, spec, seed, index) for index, (operand, spec) in specs]
    return list(jax.block_until_ready(arrays))


def require_intact(used: Sequence[jax.Array], originals: Sequence[jax.Array]) -> None:
    for index, (array, original) in enumerate(zip(used, originals, strict=True)):
        if array.is_deleted() or not _equal(array, original):
            raise WrongResult(f"it overwrote input {index}")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(values: Callable[..., jax.Array], spec: Any, seed: int, index: int) -> jax.Array:
    return values(jax.random.fold_in(jax.random.key(seed), index), spec.shape).astype(spec.dtype)


_equal = jax.jit(jnp.array_equal)
