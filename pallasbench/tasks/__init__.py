"""The built-in tasks, one file a family."""

from pallasbench.tasks import attention, elementwise, matmul, rowwise

TASKS = (*elementwise.TASKS, *rowwise.TASKS, *matmul.TASKS, *attention.TASKS)
