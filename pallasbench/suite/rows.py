"""The rows kernels."""

from pallasbench.kernels import normalization, row_gradients, row_losses, row_reductions
from pallasbench.kernels.row_gradients import NormBackwardConfig
from pallasbench.kernels.row_losses import LossBackwardConfig
from pallasbench.kernels.row_reductions import ReductionConfig
from pallasbench.kernels.rowwise import RowConfig
from pallasbench.suite._entry import pallas

IMPLEMENTATIONS = (
    pallas("L1/softmax", normalization.softmax, RowConfig),
    pallas("L1/log_softmax", normalization.log_softmax, RowConfig),
    pallas("L1/softmax_backward", normalization.softmax_backward, RowConfig),
    pallas("L1/rmsnorm", normalization.rmsnorm, RowConfig),
    pallas("L1/layernorm", normalization.layernorm, RowConfig),
    pallas("L2/rmsnorm_residual", normalization.rmsnorm_residual, RowConfig),
    pallas("L2/layernorm_residual", normalization.layernorm_residual, RowConfig),
    pallas("L2/add_rmsnorm", normalization.add_rmsnorm, RowConfig),
    pallas("L1/rmsnorm_backward", row_gradients.rmsnorm_backward, NormBackwardConfig),
    pallas("L1/layernorm_backward", row_gradients.layernorm_backward, NormBackwardConfig),
    pallas("L1/reduce_sum", row_reductions.reduce_sum, ReductionConfig),
    pallas("L1/reduce_max", row_reductions.reduce_max, ReductionConfig),
    pallas("L1/reduce_mean", row_reductions.reduce_mean, ReductionConfig),
    pallas("L1/cosine_sim", row_reductions.cosine_sim, ReductionConfig),
    pallas("L1/mse_loss", row_reductions.mse_loss, ReductionConfig),
    pallas("L1/cross_entropy", row_losses.cross_entropy, ReductionConfig),
    pallas(
        "L2/fused_softmax_cross_entropy", row_losses.fused_softmax_cross_entropy, ReductionConfig
    ),
    pallas(
        "L2/fused_softmax_cross_entropy_backward",
        row_losses.fused_softmax_cross_entropy_backward,
        LossBackwardConfig,
    ),
)
