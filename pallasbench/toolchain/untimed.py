"""Compiles the harness's own programs, which are never timed, as quickly as XLA can."""

from collections.abc import Callable
from typing import Any

import jax

# On a GPU, plain cuBLAS calls compile far sooner than a search among generated matmuls.
_ON_A_GPU = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# What the CPU is given is so small that LLVM would take longer than it saves.
_ON_THE_CPU = {"xla_backend_optimization_level": 0}


def jit(function: Callable[..., Any], **keywords: Any) -> Any:
    """This opens the device, so call it in a worker and not on import."""
    options = _ON_A_GPU | (_ON_THE_CPU if jax.default_backend() == "cpu" else {})
    return jax.jit(function, compiler_options=options, **keywords)
