"""PallasBench: checks, times and publishes GPU kernels beside their baselines."""

import importlib
from typing import TYPE_CHECKING, Any

from pallasbench.errors import Unsupported

if TYPE_CHECKING:
    from pallasbench.implementation import Implementation
    from pallasbench.task import Operand, Task

__all__ = ["Implementation", "Operand", "Task", "Unsupported"]

# These import JAX, which code that only reads results must not wait for.
_LAZY = {"Implementation": "implementation", "Operand": "task", "Task": "task"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
