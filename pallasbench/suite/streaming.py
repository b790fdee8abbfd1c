"""The streaming kernels."""

from pallasbench import kernels
from pallasbench.suite._entry import pallas

IMPLEMENTATIONS = (
    pallas("L1/gelu", kernels.gelu, kernels.ElementwiseConfig),
    pallas("L1/add", kernels.add, kernels.ElementwiseConfig),
)
