"""Pallas (Mosaic GPU) kernels, as plain JAX functions. Call them under `jax.jit`.

Each takes an optional `config`, and raises `Unsupported` for input that it cannot handle.
"""

from pallasbench.errors import Unsupported
from pallasbench.kernels.attention import AttentionConfig, flash_attention
from pallasbench.kernels.elementwise import ElementwiseConfig, add, gelu
from pallasbench.kernels.gemm.config import MatmulConfig
from pallasbench.kernels.gemm.ops import matmul, matmul_gelu
from pallasbench.kernels.normalization import rmsnorm, rmsnorm_residual, softmax
from pallasbench.kernels.rowwise import RowConfig

__all__ = [
    "AttentionConfig",
    "ElementwiseConfig",
    "MatmulConfig",
    "RowConfig",
    "Unsupported",
    "add",
    "flash_attention",
    "gelu",
    "matmul",
    "matmul_gelu",
    "rmsnorm",
    "rmsnorm_residual",
    "softmax",
]
