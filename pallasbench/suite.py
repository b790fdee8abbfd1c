"""The built-in suite: its tasks, and the Pallas kernel for each."""

from pallasbench import kernels
from pallasbench.implementation import Implementation
from pallasbench.tasks import TASKS

__all__ = ["IMPLEMENTATIONS", "TASKS"]

IMPLEMENTATIONS = tuple(
    Implementation(name="pallas", task=task, function=kernel, configure=config.choose)
    for task, kernel, config in (
        ("L1/gelu", kernels.gelu, kernels.ElementwiseConfig),
        ("L1/add", kernels.add, kernels.ElementwiseConfig),
        ("L1/softmax", kernels.softmax, kernels.RowConfig),
        ("L1/rmsnorm", kernels.rmsnorm, kernels.RowConfig),
        ("L1/matmul", kernels.matmul, kernels.MatmulConfig),
        ("L2/rmsnorm_residual", kernels.rmsnorm_residual, kernels.RowConfig),
        ("L2/matmul_gelu", kernels.matmul_gelu, kernels.MatmulConfig),
        ("L3/flash_attention", kernels.flash_attention, kernels.AttentionConfig),
    )
)
