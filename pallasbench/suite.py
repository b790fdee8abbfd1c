"""The built-in suite: its tasks, and the Pallas kernel for each, which has the task's name."""

import functools
from typing import Any

from pallasbench import kernels
from pallasbench.implementation import Implementation
from pallasbench.tasks import TASKS

__all__ = ["IMPLEMENTATIONS", "TASKS"]

_KERNELS_BY_CONFIG: dict[Any, str] = {
    kernels.ElementwiseConfig: (
        "relu gelu silu sigmoid tanh exp log rsqrt clamp add multiply sigmoid_bce"
    ),
    kernels.TileConfig: "outer_product rope embedding_lookup one_hot nucleotide_onehot",
    kernels.PwmConfig: "pwm_scan",
    kernels.RowConfig: (
        "softmax log_softmax softmax_backward rmsnorm layernorm "
        "rmsnorm_residual layernorm_residual add_rmsnorm"
    ),
    kernels.NormBackwardConfig: "rmsnorm_backward layernorm_backward",
    kernels.ReductionConfig: (
        "reduce_sum reduce_max reduce_mean cosine_sim mse_loss "
        "cross_entropy fused_softmax_cross_entropy"
    ),
    kernels.LossBackwardConfig: "fused_softmax_cross_entropy_backward",
    kernels.MatmulConfig: (
        "matmul batched_matmul matmul_fp8 matmul_relu matmul_gelu matmul_silu "
        "linear_bias_relu swiglu geglu grouped_matmul pairwise_distance"
    ),
    kernels.QkSoftmaxConfig: "qk_softmax",
    kernels.AttentionConfig: "flash_attention",
    kernels.MlpConfig: "gated_mlp",
    kernels.SelfAttentionConfig: "multi_head_attention",
    kernels.TransformerConfig: "transformer_block",
    kernels.TriangleConfig: "triangle_update",
}
_CONFIGS = {name: config for config, names in _KERNELS_BY_CONFIG.items() for name in names.split()}


def _pallas(task: str) -> Implementation:
    name = task.partition("/")[2]
    kernel, config = getattr(kernels, name), _CONFIGS[name]
    return Implementation(
        name="pallas",
        task=task,
        function=functools.partial(kernel, classes=1024) if name == "one_hot" else kernel,
        configure=config.choose,
        candidates=config.candidates,
    )


IMPLEMENTATIONS = tuple(_pallas(task.name) for task in TASKS)
