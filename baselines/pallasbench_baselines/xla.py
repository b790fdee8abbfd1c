"""Plain JAX, as an expert would write it: f32 arithmetic, 16-bit matmul operands, XLA's fusion."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallasbench import Implementation
from pallasbench.task import Problem
from pallasbench.toolchain.gpus import Target


def _in_f32(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda *xs: function(*(x.astype(jnp.float32) for x in xs)).astype(xs[0].dtype)


def _precision(x: jax.Array) -> Any:
    """By default a GPU rounds f32 operands to TF32."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def _rmsnorm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5) * scale


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    # Sums are f32 either way. Asking for an f32 result could cost a pass to convert it.
    return jnp.matmul(a, b, precision=_precision(a))


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = jnp.einsum(
        "bqhd,bkhd->bhqk", q, k, precision=_precision(q), preferred_element_type=jnp.float32
    )
    weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision=_precision(q))


def _scores_do_not_fit(problem: Problem, target: Target) -> str | None:
    q, k, _ = problem.inputs
    batch, queries, heads, _ = q.shape
    needed = batch * heads * queries * k.shape[1] * (4 + q.dtype.itemsize)
    if needed <= target.gpu.memory_bytes:
        return None
    return f"its scores take {needed / 1e9:.0f} GB, of {target.gpu.memory_bytes / 1e9:.0f} GB"


def _baseline(task: str, function: Callable[..., jax.Array], **rest: Any) -> Implementation:
    return Implementation(name="xla", task=task, function=function, baseline=True, **rest)


IMPLEMENTATIONS = (
    _baseline("L1/gelu", _in_f32(jax.nn.gelu)),
    _baseline("L1/add", _in_f32(jnp.add)),
    _baseline("L1/softmax", _in_f32(jax.nn.softmax)),
    _baseline("L1/rmsnorm", _in_f32(_rmsnorm)),
    _baseline("L1/matmul", matmul),
    _baseline("L2/rmsnorm_residual", _in_f32(lambda x, scale, r: _rmsnorm(x, scale) + r)),
    _baseline("L2/matmul_gelu", lambda x, w: _in_f32(jax.nn.gelu)(matmul(x, w))),
    _baseline("L3/flash_attention", attention, unsupported=_scores_do_not_fit),
)
