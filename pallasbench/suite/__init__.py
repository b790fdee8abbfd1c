"""The built-in suite: its tasks, and the Pallas kernel for each."""

from pallasbench.suite import attention, matmul, rows, streaming
from pallasbench.tasks import TASKS

__all__ = ["IMPLEMENTATIONS", "TASKS"]

IMPLEMENTATIONS = tuple(
    kernel for family in (streaming, rows, matmul, attention) for kernel in family.IMPLEMENTATIONS
)
