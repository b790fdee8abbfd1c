"""The rows kernels."""

from pallasbench import kernels
from pallasbench.suite._entry import pallas

IMPLEMENTATIONS = (
    pallas("L1/softmax", kernels.softmax, kernels.RowConfig),
    pallas("L1/rmsnorm", kernels.rmsnorm, kernels.RowConfig),
    pallas("L2/rmsnorm_residual", kernels.rmsnorm_residual, kernels.RowConfig),
)
