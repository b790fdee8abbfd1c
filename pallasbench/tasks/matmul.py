"""Matrix products, with and without an epilogue."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallasbench.task import Operand, Shape, Task
from pallasbench.tasks.elementwise import gelu, relu, silu
from pallasbench.tasks.models import MODELS
from pallasbench.tasks.operands import weights

_TOKENS = 8192


def matmul_fp8(a: jax.Array, b: jax.Array, a_scale: jax.Array, b_scale: jax.Array) -> jax.Array:
    """One scale a tensor. b is (N, K): tensor cores take 8-bit operands only with K innermost."""
    return a @ b.T * a_scale * b_scale


def grouped_matmul(x: jax.Array, w: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """The first group_sizes[0] rows of x by w[0], the next group_sizes[1] by w[1], and so on."""
    group_of_row = (jnp.arange(len(x))[:, None] >= jnp.cumsum(group_sizes)).sum(axis=-1)
    products = (jnp.where(group_of_row[:, None] == g, x @ w[g], 0) for g in range(len(w)))
    return sum(products, start=jnp.float32(0))


def pairwise_distance(x: jax.Array) -> jax.Array:
    return lax.map(lambda row: jnp.sqrt(((x - row) ** 2).sum(axis=-1)), x, batch_size=16)


def _quantised(key: jax.Array, shape: Shape) -> jax.Array:
    """Most of the range of e4m3, which ends at 448."""
    return jnp.clip(64 * jax.random.normal(key, shape), -448, 448)


def _fp8_scale(key: jax.Array, shape: Shape, k: int) -> jax.Array:
    return jax.random.uniform(key, shape, minval=0.5, maxval=2) / 64 / k**0.25


def _uneven_groups(key: jax.Array, shape: Shape, rows: int) -> jax.Array:
    """Sizes that sum to `rows`, in no multiple of a tile. One may be eight times another."""
    loads = jnp.cumsum(jnp.exp2(jax.random.uniform(key, shape, maxval=3)))
    return jnp.diff(jnp.round(loads / loads[-1] * rows), prepend=0)


def _sizes(width: str, **small: int) -> dict[str, dict[str, int]]:
    return {"SMALL": {"m": 256, "k": 320, "n": 768} | small} | {
        size: {"m": _TOKENS, "k": m.hidden, "n": getattr(m, width)} for size, m in MODELS.items()
    }


def _task(
    name: str,
    reference: Callable[..., jax.Array],
    sizes: dict[str, dict[str, int]],
    *parameters: Operand,
) -> Task:
    return Task(
        name=name,
        category="matmul",
        reference=reference,
        inputs=(Operand("m k"), *parameters),
        outputs=(Operand("m n"),),
        sizes=sizes,
        flops=lambda m, k, n: 2 * m * k * n * parameters.count(_W),
        independent="m n",
    )


_W = Operand("k n", weights, given="k")
_FP8_SCALE = Operand("", _fp8_scale, "float32", given="k")
_MLP = _sizes("mlp", k=192, n=256)

TASKS = (
    _task("L1/matmul", jnp.matmul, _sizes("hidden"), _W),
    Task(
        name="L1/batched_matmul",
        category="matmul",
        reference=jnp.matmul,
        inputs=(Operand("batch m k"), Operand("batch k n", weights, given="k")),
        outputs=(Operand("batch m n"),),
        sizes={
            "SMALL": {"batch": 3, "m": 128, "k": 192, "n": 256},
            "MEDIUM": {"batch": 64, "m": 1024, "k": 1024, "n": 1024},
            "LARGE": {"batch": 64, "m": 2048, "k": 2048, "n": 2048},
        },
        flops=lambda batch, m, k, n: 2 * batch * m * k * n,
        independent="batch m",
    ),
    Task(
        name="L1/matmul_fp8",
        category="matmul",
        reference=matmul_fp8,
        inputs=(
            Operand("m k", _quantised, "float8_e4m3fn"),
            Operand("n k", _quantised, "float8_e4m3fn"),
            _FP8_SCALE,
            _FP8_SCALE,
        ),
        outputs=(Operand("m n"),),
        sizes=_sizes("hidden", k=384, n=256),
        flops=lambda m, k, n: 2 * m * k * n,
        independent="m n",
        passes_dtype=True,
    ),
    _task("L2/matmul_relu", lambda x, w: relu(x @ w), _MLP, _W),
    _task("L2/matmul_gelu", lambda x, w: gelu(x @ w), _sizes("mlp"), _W),
    _task("L2/matmul_silu", lambda x, w: silu(x @ w), _MLP, _W),
    _task("L2/linear_bias_relu", lambda x, w, b: relu(x @ w + b), _MLP, _W, Operand("n")),
    _task("L2/swiglu", lambda x, gate, up: silu(x @ gate) * (x @ up), _MLP, _W, _W),
    _task("L2/geglu", lambda x, gate, up: gelu(x @ gate) * (x @ up), _MLP, _W, _W),
    Task(
        name="L2/grouped_matmul",
        category="matmul",
        reference=grouped_matmul,
        inputs=(
            Operand("m k"),
            Operand("groups k n", weights, given="k"),
            Operand("groups", _uneven_groups, "int32", given="m"),
        ),
        outputs=(Operand("m n"),),
        sizes={
            "SMALL": {"groups": 3, "m": 384, "k": 128, "n": 256},
            # A quarter of the experts of Qwen3-30B-A3B, and all those of Mixtral 8x7B.
            "MEDIUM": {"groups": 32, "m": 32768, "k": 2048, "n": 1536},
            "LARGE": {"groups": 8, "m": 16384, "k": 4096, "n": 14336},
        },
        flops=lambda groups, m, k, n: 2 * m * k * n,
        independent="n",
    ),
    Task(
        name="L2/pairwise_distance",
        category="matmul",
        reference=pairwise_distance,
        inputs=(Operand("points features"),),
        outputs=(Operand("points points"),),
        sizes={
            "SMALL": {"points": 256, "features": 128},
            "MEDIUM": {"points": 8192, "features": 256},
            "LARGE": {"points": 16384, "features": 768},
        },
        flops=lambda points, features: 2 * points * points * features,
    ),
)
