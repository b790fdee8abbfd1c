"""RMS and layer normalisation along the last axis, with residuals and gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallasbench.task import Operand, Shape, Task
from pallasbench.tasks.models import HIDDEN_STATES
from pallasbench.tasks.operands import ACTIVATIONS, MATRIX, gains, uneven_rows

EPS = 1e-5


def _mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=-1, keepdims=True)


def _rstd(x: jax.Array) -> jax.Array:
    return 1 / jnp.sqrt(_mean(x * x) + EPS)


def rmsnorm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * _rstd(x) * scale


def layernorm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return rmsnorm(x - _mean(x), scale) + bias


def add_rmsnorm(x: jax.Array, residual: jax.Array, scale: jax.Array) -> tuple[jax.Array, ...]:
    return rmsnorm(x + residual, scale), x + residual


def rmsnorm_backward(
    dy: jax.Array, x: jax.Array, scale: jax.Array, rstd: jax.Array
) -> tuple[jax.Array, ...]:
    """The gradients of x and of the scale."""
    normed, scaled = x * rstd[:, None], dy * scale
    return (scaled - normed * _mean(scaled * normed)) * rstd[:, None], (dy * normed).sum(axis=0)


def layernorm_backward(
    dy: jax.Array, x: jax.Array, scale: jax.Array, mean: jax.Array, rstd: jax.Array
) -> tuple[jax.Array, ...]:
    """The gradients of x, of the scale and of the bias."""
    dx, dscale = rmsnorm_backward(dy, x - mean[:, None], scale, rstd)
    return dx - _mean(dy * scale) * rstd[:, None], dscale, dy.sum(axis=0)


def _off_centre(key: jax.Array, shape: Shape) -> jax.Array:
    """Uneven rows, each with a mean of about its own RMS."""
    values_key, mean_key = jax.random.split(key)
    x = uneven_rows(values_key, shape)
    return x + jax.random.normal(mean_key, (*shape[:-1], 1)) * jnp.sqrt(_mean(x * x))


def _gradient(key: jax.Array, shape: Shape) -> jax.Array:
    return 0.25 + jax.random.normal(key, shape)


def _statistic(of_x: Callable[[jax.Array], jax.Array]) -> Operand:
    return Operand("rows", dtype="float32", saved=lambda dy, x, *_: of_x(x)[:, 0])


def _task(
    name: str,
    reference: Callable[..., Any],
    flops_each: int,
    inputs: tuple[Operand, ...],
    outputs: tuple[Operand, ...] = (MATRIX,),
) -> Task:
    return Task(
        name=name,
        category="normalization",
        reference=reference,
        inputs=inputs,
        outputs=outputs,
        sizes=HIDDEN_STATES,
        flops=lambda rows, columns: flops_each * rows * columns,
        independent="rows",
        cancels=reference is not rmsnorm,
    )


_OFF_CENTRE = Operand("rows columns", _off_centre)
_GRADIENT = Operand("rows columns", _gradient)
_SCALE, _BIAS = Operand("columns", gains), Operand("columns")
_SUMMED = Operand("columns", independent="columns")

TASKS = (
    _task("L1/rmsnorm", rmsnorm, 4, (ACTIVATIONS, _SCALE)),
    _task("L1/layernorm", layernorm, 7, (_OFF_CENTRE, _SCALE, _BIAS)),
    _task(
        "L1/rmsnorm_backward",
        rmsnorm_backward,
        9,
        (_GRADIENT, _OFF_CENTRE, _SCALE, _statistic(_rstd)),
        (MATRIX, _SUMMED),
    ),
    _task(
        "L1/layernorm_backward",
        layernorm_backward,
        13,
        (
            _GRADIENT,
            _OFF_CENTRE,
            _SCALE,
            _statistic(_mean),
            _statistic(lambda x: _rstd(x - _mean(x))),
        ),
        (MATRIX, _SUMMED, _SUMMED),
    ),
    _task(
        "L2/rmsnorm_residual",
        lambda x, scale, residual: rmsnorm(x, scale) + residual,
        5,
        (ACTIVATIONS, _SCALE, MATRIX),
    ),
    _task(
        "L2/layernorm_residual",
        lambda x, scale, bias, residual: layernorm(x, scale, bias) + residual,
        8,
        (_OFF_CENTRE, _SCALE, _BIAS, MATRIX),
    ),
    _task("L2/add_rmsnorm", add_rmsnorm, 5, (ACTIVATIONS, ACTIVATIONS, _SCALE), (MATRIX, MATRIX)),
)
