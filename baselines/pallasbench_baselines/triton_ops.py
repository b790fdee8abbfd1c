"""Configurations and launches for the Triton kernels."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental.pallas import cdiv, next_power_of_2

from pallasbench import Implementation, Unsupported
from pallasbench.kernels.device import current_device
from pallasbench.runtimes.triton_runtime import TRITON, launch

MAX_SOFTMAX_COLUMNS = 32768  # 32 warps, with 32 elements in each thread's registers.


@dataclass(frozen=True)
class SoftmaxConfig:
    num_warps: int

    @classmethod
    def choose(cls, x: Any) -> "SoftmaxConfig":
        return cls(num_warps=min(max(next_power_of_2(x.shape[-1]) // 1024, 1), 32))


@dataclass(frozen=True)
class MatmulConfig:
    tile_m: int
    tile_k: int
    tile_n: int
    band: int
    num_warps: int
    num_stages: int

    @classmethod
    def choose(cls, a: Any, b: Any) -> "MatmulConfig":
        if a.dtype.itemsize == 4:  # No tensor cores.
            return cls(128, 16, 128, band=8, num_warps=8, num_stages=3)
        # A stage takes 48 KiB, of which an A100 has room for three.
        stages = 3 if current_device().major < 9 else 4
        return cls(128, 64, 256, band=16, num_warps=8, num_stages=stages)


def softmax(x: jax.Array, *, config: SoftmaxConfig) -> jax.Array:
    from pallasbench_baselines import triton_kernels

    rows, columns = x.shape
    if columns > MAX_SOFTMAX_COLUMNS:
        raise Unsupported(f"holds a row in registers, up to {MAX_SOFTMAX_COLUMNS} columns")
    return launch(
        triton_kernels.softmax,
        x,
        out=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(rows,),
        num_warps=config.num_warps,
        num_stages=1,
        COLUMNS=columns,
        BLOCK=next_power_of_2(columns),
    )


def matmul(a: jax.Array, b: jax.Array, *, config: MatmulConfig) -> jax.Array:
    from pallasbench_baselines import triton_kernels

    (m, k), n = a.shape, b.shape[1]
    if max(m * k, k * n, m * n) >= 2**31:
        raise Unsupported("uses 32-bit offsets, so each matrix must have under 2^31 elements")
    return launch(
        triton_kernels.matmul,
        a,
        b,
        out=jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(cdiv(m, config.tile_m) * cdiv(n, config.tile_n),),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        M=m,
        K=k,
        N=n,
        TILE_M=config.tile_m,
        TILE_K=config.tile_k,
        TILE_N=config.tile_n,
        BAND=config.band,
    )


IMPLEMENTATIONS = tuple(
    Implementation(
        name="triton", task=task, function=function, configure=choose, runtime=TRITON, baseline=True
    )
    for task, function, choose in (
        ("L1/softmax", softmax, SoftmaxConfig.choose),
        ("L1/matmul", matmul, MatmulConfig.choose),
    )
)
