"""Eager torch. Its matmul is cuBLAS."""

import operator

from pallasbench import Implementation
from pallasbench.runtimes.torch_runtime import TORCH

IMPLEMENTATIONS = (
    Implementation(
        name="torch", task="L1/matmul", function=operator.matmul, runtime=TORCH, baseline=True
    ),
)
