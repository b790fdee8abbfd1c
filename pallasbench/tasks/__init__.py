"""The built-in tasks, one file a family."""

from pallasbench.tasks import (
    attention,
    blocks,
    elementwise,
    genomics,
    indexing,
    losses,
    matmul,
    normalization,
    reductions,
    softmax,
)

_FAMILIES = (
    elementwise,
    softmax,
    normalization,
    reductions,
    losses,
    indexing,
    genomics,
    matmul,
    attention,
    blocks,
)
TASKS = tuple(task for family in _FAMILIES for task in family.TASKS)
