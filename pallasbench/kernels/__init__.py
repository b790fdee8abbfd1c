"""Pallas (Mosaic GPU) kernels, as plain JAX functions. Call them under `jax.jit`.

Each takes an optional `config`, and raises `Unsupported` for input that it cannot handle.
"""

from pallasbench.errors import Unsupported
from pallasbench.kernels.attention import AttentionConfig, flash_attention
from pallasbench.kernels.blocks import (
    MlpConfig,
    SelfAttentionConfig,
    TransformerConfig,
    gated_mlp,
    multi_head_attention,
    transformer_block,
)
from pallasbench.kernels.elementwise import ElementwiseConfig, add, gelu
from pallasbench.kernels.gemm.config import MatmulConfig
from pallasbench.kernels.gemm.distance import pairwise_distance
from pallasbench.kernels.gemm.ops import (
    batched_matmul,
    geglu,
    grouped_matmul,
    linear_bias_relu,
    matmul,
    matmul_fp8,
    matmul_gelu,
    matmul_relu,
    matmul_silu,
    swiglu,
)
from pallasbench.kernels.normalization import rmsnorm, rmsnorm_residual, softmax
from pallasbench.kernels.rowwise import RowConfig

__all__ = [
    "AttentionConfig",
    "ElementwiseConfig",
    "MatmulConfig",
    "MlpConfig",
    "RowConfig",
    "SelfAttentionConfig",
    "TransformerConfig",
    "Unsupported",
    "add",
    "batched_matmul",
    "flash_attention",
    "gated_mlp",
    "geglu",
    "gelu",
    "grouped_matmul",
    "linear_bias_relu",
    "matmul",
    "matmul_fp8",
    "matmul_gelu",
    "matmul_relu",
    "matmul_silu",
    "multi_head_attention",
    "pairwise_distance",
    "rmsnorm",
    "rmsnorm_residual",
    "softmax",
    "swiglu",
    "transformer_block",
]
