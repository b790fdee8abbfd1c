"""FlashAttention-4, called from torch."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from pallasbench import Implementation, packages
from pallasbench.runtimes.base import Program, Specs
from pallasbench.runtimes.torch_runtime import TORCH
from pallasbench.task import Problem
from pallasbench.toolchain.gpus import Gpu, Mode, Target
from pallasbench.toolchain.ptx import Build
from pallasbench.toolchain.ptxas import assemble


class Fa4Runtime:
    """torch, except that FA4's kernels are compiled from source and so can be with no GPU."""

    def packages(self, mode: Mode) -> Sequence[packages.Package]:
        return (packages.FA4, packages.TORCH)

    def prepare(self, function: Callable[..., Any], inputs: Specs, target: Target) -> Program:
        return TORCH.prepare(function, inputs, target)

    def compile(self, function: Callable[..., Any], inputs: Specs, gpu: Gpu) -> Build:
        # All of these are read once, when FA4 is first imported or called.
        dump = Path(tempfile.gettempdir(), "fa4")
        dump.mkdir(exist_ok=True)
        os.environ.update(
            FLASH_ATTENTION_ARCH=f"sm_{gpu.capability}",
            FLASH_ATTENTION_NUM_SMS=str(gpu.sms),
            FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
            CUTE_DSL_ARCH=f"sm_{gpu.capability}{'a' if gpu.major >= 9 else ''}",
            CUTE_DSL_KEEP="ptx",
            CUTE_DSL_DUMP_DIR=str(dump),
        )
        import torch
        from torch._subclasses.fake_tensor import FakeTensorMode

        # On Blackwell, FA4 asks the driver for the number of SMs.
        hardware = SimpleNamespace(get_device_multiprocessor_count=lambda: gpu.sms)
        with FakeTensorMode(), mock.patch("cutlass.utils.HardwareInfo", lambda: hardware):
            dtypes = [getattr(torch, x.dtype.name) for x in inputs]
            pairs = zip(inputs, dtypes, strict=True)
            function(*(torch.empty(x.shape, dtype=dtype, device="cuda") for x, dtype in pairs))
        kernels = []
        for path in sorted(dump.glob("*.ptx")):
            kernels.append(assemble(path.read_text(encoding="utf-8").rstrip("\0")))
            path.unlink()
        return Build(kernels, context=None)  # Its launch parameters are out of sight.


def attention(q: Any, k: Any, v: Any) -> Any:
    from flash_attn.cute import flash_attn_func

    out, _ = flash_attn_func(q, k, v, causal=False)
    return out


def _unsupported(problem: Problem, target: Target) -> str | None:
    if target.mode == Mode.CPU:
        return "FA4 has no interpreter; it needs a GPU"
    if not 8 <= target.gpu.major <= 12:
        return f"FA4 needs compute capability 8 to 12; this GPU has {target.gpu.major}"
    return "FA4 takes bf16 and f16 only" if problem.dtype == "f32" else None


IMPLEMENTATIONS = (
    Implementation(
        name="fa4",
        task="L3/flash_attention",
        function=attention,
        runtime=Fa4Runtime(),
        unsupported=_unsupported,
        baseline=True,
    ),
)
