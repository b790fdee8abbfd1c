"""How a launcher and its configuration become an `Implementation`."""

from collections.abc import Callable
from typing import Any

from pallasbench import Implementation
from pallasbench.runtimes.triton_runtime import TRITON
from pallasbench.task import Problem
from pallasbench.toolchain.gpus import Target


def entry(
    task: str,
    function: Callable[..., Any],
    config: Any,
    unsupported: Callable[[Problem, Target], str | None] | None = None,
) -> Implementation:
    return Implementation(
        name="triton",
        task=task,
        function=function,
        runtime=TRITON,
        configure=config.choose,
        candidates=config.candidates,
        unsupported=unsupported or _before_ampere,
        baseline=True,
    )


def _before_ampere(problem: Problem, target: Target) -> str | None:
    if target.gpu.major < 8:
        return f"Triton needs compute capability 8 or more; this GPU has {target.gpu.major}"
    return None


def half_only(problem: Problem, target: Target) -> str | None:
    if problem.dtype == "f32":
        return "it runs on tensor cores, which would round f32 to TF32; use bf16 or f16"
    return _before_ampere(problem, target)


def distinct[T](*configs: T) -> list[T]:
    return list(dict.fromkeys(configs))
