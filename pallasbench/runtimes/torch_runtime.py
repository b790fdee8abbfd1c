"""Eager torch functions. They share JAX's buffers through DLPack."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallasbench import packages
from pallasbench.errors import Unsupported
from pallasbench.runtimes.base import Program, Specs
from pallasbench.toolchain.gpus import Gpu, Mode, Target
from pallasbench.toolchain.ptx import Build


class TorchRuntime:
    def packages(self, mode: Mode) -> Sequence[packages.Package]:
        return (packages.TORCH,)

    def prepare(self, function: Callable[..., Any], inputs: Specs, target: Target) -> Program:
        import torch

        on_gpu = target.mode == Mode.GPU
        if on_gpu and not torch.cuda.is_available():
            raise Unsupported(f"torch {torch.__version__} cannot use this GPU")
        # By default cuBLAS may add split-K partial sums in 16 bits; everything else here uses f32.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

        def call(*tensors: Any) -> Any:
            outputs = function(*tensors)
            if on_gpu:
                torch.cuda.synchronize()
            return outputs

        return Program(
            call,
            from_jax=lambda array: torch.from_dlpack(array.block_until_ready()),
            to_jax=lambda tensor: jax.dlpack.from_dlpack(tensor.detach().contiguous()),
        )

    def compile(self, function: Callable[..., Any], inputs: Specs, gpu: Gpu) -> Build:
        raise Unsupported("torch picks a prebuilt kernel on the GPU; there is nothing to compile")


TORCH = TorchRuntime()
