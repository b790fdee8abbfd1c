"""The matmul kernels."""

from pallasbench import kernels
from pallasbench.suite._entry import pallas

IMPLEMENTATIONS = (
    pallas("L1/matmul", kernels.matmul, kernels.MatmulConfig),
    pallas("L2/matmul_gelu", kernels.matmul_gelu, kernels.MatmulConfig),
)
