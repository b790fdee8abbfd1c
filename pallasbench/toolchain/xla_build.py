"""Compiles a traced JAX program for a GPU, and reads what was built from the compilers' dumps."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from pallasbench.toolchain.ptx import Build, Kernel
from pallasbench.toolchain.ptxas import assemble

_MODULE_SUFFIX = ".after_layout_inference.txt"
_VISIBLE_CALLS = {"mosaic_gpu_v2", "AllocateBuffer"}

# jax 0.12.1 dumps no PTX for a module that this process has compiled before.
_seen: dict[str, Kernel] = {}


def compile_traced(traced: Any) -> tuple[Any, Build]:
    """The executable and its GPU code."""
    with tempfile.TemporaryDirectory() as mosaic_dump, tempfile.TemporaryDirectory() as xla_dump:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=mosaic_dump):
            options = {"xla_dump_to": xla_dump, "xla_dump_emitter_re": "ptx"}
            executable = traced.lower().compile(options)
        modules = dict(map(_read_mosaic, sorted(Path(mosaic_dump).glob(f"*{_MODULE_SUFFIX}"))))
        generated = [p.read_text(encoding="utf-8") for p in sorted(Path(xla_dump).glob("*.ptx"))]
    mosaic = [kernel for kernel in modules.values() if kernel]
    kernels = [*mosaic, *(assemble(ptx) for ptx in generated if ".entry" in ptx)]

    hlo = executable.as_text()
    calls = set(re.findall(r'custom_call_target="([^"]+)"', hlo))
    dumped = len(mosaic) == len(modules) and bool(mosaic) == ("mosaic_gpu_v2" in calls)
    dumped &= bool(generated) or " fusion(" not in hlo
    visible = dumped and calls <= _VISIBLE_CALLS and "__cudnn" not in hlo
    # A Mosaic module holds what PTX does not: the grid, the cluster and the TMA descriptors.
    context = "\n".join([*sorted(modules), _clean_hlo(hlo)]) if visible else None
    return executable, Build(kernels, context)


def _read_mosaic(path: Path) -> tuple[str, Kernel | None]:
    module = re.sub(r'dump_basename = "[^"]*"', "", path.read_text(encoding="utf-8"))
    stem = str(path).removesuffix(_MODULE_SUFFIX)
    if Path(f"{stem}.ptx").exists():
        ptx, log = (Path(f"{stem}.{kind}").read_text(encoding="utf-8") for kind in ("ptx", "ptxas"))
        smem = re.search(r"dynamic_shared_memory_size %c(\d+)_i32", module)
        _seen[module] = Kernel(ptx, log, int(smem[1]) if smem else None)
    return module, _seen.get(module)


def _clean_hlo(hlo: str) -> str:
    """The optimised computations, without source locations or placement."""
    hlo = hlo[re.search(r"^(ENTRY )?%", hlo, re.MULTILINE).start() :]  # type: ignore[union-attr]
    hlo = re.sub(r", backend_config=\{kernel_hash.*", "", hlo)
    return re.sub(r', metadata=\{(?:[^}"]|"(?:[^"\\]|\\.)*")*\}|, sharding=\{mesh.*?\]\}', "", hlo)
