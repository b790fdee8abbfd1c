"""Configurations and launches for the Triton kernels. See docs/baselines/triton.md."""

from pallasbench_baselines.triton_ops import attention, blocks, genomics, matmul, rows, streaming

IMPLEMENTATIONS = tuple(
    implementation
    for family in (streaming, rows, genomics, matmul, attention, blocks)
    for implementation in family.IMPLEMENTATIONS
)
