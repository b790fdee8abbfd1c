"""The matmul kernels, and the blocks that are built on them."""

from pallasbench.kernels import blocks
from pallasbench.kernels.gemm import distance, ops
from pallasbench.kernels.gemm.config import MatmulConfig
from pallasbench.suite._entry import pallas

IMPLEMENTATIONS = (
    *(
        pallas(t, getattr(ops, t[3:]), MatmulConfig)
        for t in [
            "L1/matmul",
            "L1/batched_matmul",
            "L1/matmul_fp8",
            "L2/matmul_relu",
            "L2/matmul_gelu",
            "L2/matmul_silu",
            "L2/linear_bias_relu",
            "L2/swiglu",
            "L2/geglu",
            "L2/grouped_matmul",
        ]
    ),
    pallas("L2/pairwise_distance", distance.pairwise_distance, MatmulConfig),
    pallas("L3/gated_mlp", blocks.gated_mlp, blocks.MlpConfig),
    pallas("L3/multi_head_attention", blocks.multi_head_attention, blocks.SelfAttentionConfig),
    pallas("L3/transformer_block", blocks.transformer_block, blocks.TransformerConfig),
)
