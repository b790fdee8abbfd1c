"""Plain JAX, as an expert would write it: f32 arithmetic, 16-bit matmul operands, XLA's fusion."""

from collections.abc import Callable
from typing import Any

import jax

from pallasbench import Implementation
from pallasbench.runtimes.base import Program, Specs
from pallasbench.runtimes.jax_runtime import JAX, JaxRuntime, blocking
from pallasbench.toolchain import deviceless, xla_build
from pallasbench.toolchain.gpus import Gpu, Mode, Target
from pallasbench.toolchain.ptx import Build
from pallasbench_baselines import limits, xla_matmul, xla_streaming


class CublasRuntime(JaxRuntime):
    """JAX without XLA's Triton matmuls, which claim a dot before cuBLASLt's patterns are sought."""

    def prepare(self, function: Callable[..., Any], inputs: Specs, target: Target) -> Program:
        if target.mode != Mode.GPU:
            return super().prepare(function, inputs, target)
        executable, build = self.build(function, inputs)
        return Program(blocking(executable), build=build)

    def compile(self, function: Callable[..., Any], inputs: Specs, gpu: Gpu) -> Build:
        return self.build(function, deviceless.place(inputs, gpu))[1]

    def build(self, function: Callable[..., Any], inputs: Specs) -> tuple[Any, Build]:
        jitted = jax.jit(function, compiler_options={"xla_gpu_enable_triton_gemm": False})
        return xla_build.compile_traced(jitted.trace(*inputs))


_THROUGH_CUBLAS = ("L1/matmul_fp8", "L2/matmul_gelu")
_ATTENTION = (
    "L2/qk_softmax",
    "L3/flash_attention",
    "L3/multi_head_attention",
    "L3/transformer_block",
)
_LIMITS = {"L1/matmul_fp8": limits.lacks_fp8} | dict.fromkeys(_ATTENTION, limits.scores_do_not_fit)

IMPLEMENTATIONS = tuple(
    Implementation(
        name="xla",
        task=task,
        function=function,
        runtime=CublasRuntime() if task in _THROUGH_CUBLAS else JAX,
        unsupported=_LIMITS.get(task),
        baseline=True,
    )
    for task, function in (xla_streaming.FUNCTIONS | xla_matmul.FUNCTIONS).items()
)
