"""Seeded inputs. They are drawn again whenever they are needed, so no copy has to be trusted."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallasbench.errors import WrongResult
from pallasbench.task import Problem, Shape
from pallasbench.toolchain import untimed


def draw(problem: Problem, seed: int) -> list[jax.Array]:
    arrays: list[jax.Array] = []
    for index, (operand, spec) in enumerate(zip(problem.task.inputs, problem.inputs, strict=True)):
        if operand.saved:
            arrays.append(_saving(operand.saved, spec)(*arrays))
        else:
            arrays.append(_drawing(operand.draw, spec, problem.shape(operand.given))(seed, index))
    return list(jax.block_until_ready(arrays))


def require_intact(used: Sequence[jax.Array], originals: Sequence[jax.Array]) -> None:
    for index, (array, original) in enumerate(zip(used, originals, strict=True)):
        if array.is_deleted() or not _equal(array, original):
            raise WrongResult(f"it overwrote input {index}")


def hold_fp8(problem: Problem) -> bool:
    """Whether tensor cores then work in fp8, whatever the case's dtype is."""
    return any(spec.dtype.name.startswith("float8") for spec in problem.inputs)


def widen(arrays: Sequence[jax.Array], dtype: Any) -> list[jax.Array]:
    return [x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]


@functools.cache
def _drawing(values: Callable[..., jax.Array], spec: Any, given: Shape) -> Any:
    def drawn(seed: int, index: int) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), index)
        return values(key, spec.shape, *given).astype(spec.dtype)

    return untimed.jit(drawn, spec.size)


@functools.cache
def _saving(values: Callable[..., jax.Array], spec: Any) -> Any:
    def saved(*earlier: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return values(*widen(earlier, jnp.float32)).astype(spec.dtype)

    return untimed.jit(saved, spec.size)


_equal = jax.jit(functools.partial(jnp.array_equal, equal_nan=True))
