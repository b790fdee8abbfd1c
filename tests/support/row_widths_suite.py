"""The row kernels at the widths where their strategy, or their need for registers, changes."""

from dataclasses import replace

from pallasbench import suite

WIDTHS = (
    768,  # Narrower than one 16-byte access a thread.
    8191,  # The most that stays in registers, one element at a time.
    16382,  # The most that stays in registers, at 4 bytes an access.
    16384,
    114_688,  # Chunks in shared memory, and the registers full as well.
    2**20,  # Two passes.
)

_ROW_TASKS = [task for task in suite.TASKS if task.category in ("softmax", "normalization")]
_KERNELS = {implementation.task: implementation for implementation in suite.IMPLEMENTATIONS}
_PAIRS = [(task, f"{task.name}_{width}", width) for task in _ROW_TASKS for width in WIDTHS]

TASKS = [
    replace(task, name=name, sizes={"LARGE": {"rows": 4096, "columns": width}})
    for task, name, width in _PAIRS
]
IMPLEMENTATIONS = [replace(_KERNELS[task.name], task=name) for task, name, _ in _PAIRS]
