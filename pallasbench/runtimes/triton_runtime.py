"""JAX functions that call Triton kernels through `launch`."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasbench import packages
from pallasbench.errors import Unsupported, WrongResult
from pallasbench.runtimes.base import Program, Specs
from pallasbench.runtimes.jax_runtime import blocking, trace
from pallasbench.toolchain.gpus import Gpu, Mode, Target
from pallasbench.toolchain.ptx import Build, Kernel
from pallasbench.toolchain.ptxas import assemble

_POINTER_TYPES = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32", "int32": "*i32"}


@dataclass(frozen=True)
class _Launch:
    kernel: Any
    out: jax.ShapeDtypeStruct
    grid: tuple[int, ...]
    options: Mapping[str, int]
    constants: Mapping[str, Any]


_launcher: ContextVar[Callable[..., jax.Array]] = ContextVar("launcher")


def launch(
    kernel: Any,
    *arrays: jax.Array,
    out: jax.ShapeDtypeStruct,
    grid: tuple[int, ...],
    num_warps: int,
    num_stages: int,
    **constants: Any,
) -> jax.Array:
    """Runs a kernel whose parameters are the arrays, the output, and then `tl.constexpr` values."""
    options = {"num_warps": num_warps, "num_stages": num_stages}
    return _launcher.get()(_Launch(kernel, out, grid, options, constants), *arrays)


class TritonRuntime:
    def packages(self, mode: Mode) -> Sequence[packages.Package]:
        return (packages.TRITON, packages.JAX_TRITON) if mode == Mode.GPU else (packages.TRITON,)

    def prepare(self, function: Callable[..., Any], inputs: Specs, target: Target) -> Program:
        if target.mode == Mode.CPU:
            return Program(blocking(_using(_interpret, function)), interpreted=True)
        build = self.compile(function, inputs, target.gpu)
        executable = self.trace(function, inputs, target.gpu).lower().compile()
        return Program(blocking(executable), build=build)

    def trace(self, function: Callable[..., Any], inputs: Specs, gpu: Gpu) -> Any:
        """The JAX program that a GPU runs."""
        return trace(_using(functools.partial(_call, gpu), function), inputs)

    def compile(self, function: Callable[..., Any], inputs: Specs, gpu: Gpu) -> Build:
        kernels, launches = [], []

        def build(call: _Launch, *arrays: jax.Array) -> jax.Array:
            kernels.append(_compile(gpu, call, *arrays))
            launches.append(f"{call.grid} {call.options}")
            return jnp.zeros_like(call.out)

        around = trace(_using(build, function), inputs).jaxpr
        return Build(kernels, "\n".join([*launches, str(around)]))


def _using(launcher: Callable[..., jax.Array], function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*args: jax.Array) -> Any:
        token = _launcher.set(launcher)
        try:
            return function(*args)
        finally:
            _launcher.reset(token)

    return wrapped


def _call(gpu: Gpu, call: _Launch, *arrays: jax.Array) -> jax.Array:
    import jax_triton

    return jax_triton.triton_call(
        *arrays,
        kernel=call.kernel,
        out_shape=call.out,
        grid=call.grid,
        compute_capability=gpu.capability,
        **call.options,
        **call.constants,
    )


def _interpret(call: _Launch, *arrays: jax.Array) -> jax.Array:
    from pallasbench.toolchain import triton_interpreter

    inputs = [np.array(array) for array in arrays]
    # Whatever the kernel leaves unwritten then fails the check.
    unwritten = np.nan if jnp.issubdtype(call.out.dtype, jnp.floating) else -1
    out = np.full(call.out.shape, unwritten, call.out.dtype)
    triton_interpreter.run(call.kernel, call.grid, [*inputs, out], **call.constants)
    if any(a.tobytes() != b.tobytes() for a, b in zip(inputs, arrays, strict=True)):
        raise WrongResult("it overwrote an input")
    return jnp.asarray(out)


def _compile(gpu: Gpu, call: _Launch, *arrays: jax.Array) -> Kernel:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    pointers = [_POINTER_TYPES[x.dtype.name] for x in (*arrays, call.out)]
    types = [*pointers, *["constexpr"] * len(call.constants)]
    signature = dict(zip(call.kernel.arg_names, types, strict=True))
    # jax-triton promises the same alignment; without it, loads are neither wide nor pipelined.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    # Importing jax-triton 0.3.1 blanks TRITON_CACHE_DIR, and `compile` cannot do without a cache.
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        compiled = triton.compile(
            ASTSource(call.kernel, signature, dict(call.constants), aligned),
            target=GPUTarget("cuda", gpu.capability, 32),
            options=dict(call.options),
        )
    if (needed := compiled.metadata.shared) > gpu.smem_bytes:
        raise Unsupported(f"needs {needed} bytes of shared memory; the GPU has {gpu.smem_bytes}")
    return assemble(compiled.asm["ptx"], needed)


TRITON = TritonRuntime()
