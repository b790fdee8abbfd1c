"""Runs Triton kernels on the CPU, on NumPy arrays. TRITON_INTERPRET=1 must precede the import."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton.language as tl
from ml_dtypes import bfloat16
from triton.runtime import interpreter


@dataclass(frozen=True)
class _Pointer:
    """As much of a torch tensor as the interpreter looks at."""

    array: np.ndarray

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def data_ptr(self) -> int:
        return int(self.array.ctypes.data)


def run(kernel: Any, grid: tuple[int, ...], arrays: Sequence[np.ndarray], **constants: Any) -> None:
    if not isinstance(kernel, interpreter.InterpretedFunction):
        raise RuntimeError("Triton was imported before TRITON_INTERPRET=1 was set")
    _mend_interpreter()
    with np.errstate(all="ignore"):  # A GPU computes on masked-off lanes without complaint.
        kernel[grid](*map(_Pointer, arrays), **constants)


@functools.cache
def _mend_interpreter() -> None:
    """Triton 3.6 to 3.9 compute on the bits of bf16 as integers, and truncate when casting."""
    builder = interpreter.InterpreterBuilder
    binary_op, create_dot, cast = builder.binary_op, builder.create_dot, builder.cast_impl
    patch_tensor = interpreter._patch_lang_tensor

    def widen(value: Any) -> Any:
        if not value.dtype.is_bf16():
            return value
        return interpreter.TensorHandle(value.data.view(bfloat16).astype(np.float32), tl.float32)

    def narrow(value: Any) -> Any:
        return interpreter.TensorHandle(value.data.astype(bfloat16).view(np.uint16), tl.bfloat16)

    def mended_binary_op(self: Any, left: Any, right: Any, op: Any) -> Any:
        result = binary_op(self, widen(left), widen(right), op)
        return narrow(result) if left.dtype.is_bf16() and result.data.dtype != bool else result

    def mended_cast(self: Any, value: Any, to: Any) -> Any:
        return narrow(value) if to.scalar.is_bf16() else cast(self, widen(value), to)

    def mended_patch_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # Triton 3.6 takes int() of a one-element array, which NumPy 2.5 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.binary_op = mended_binary_op
    builder.cast_impl = mended_cast
    builder.create_dot = lambda self, a, b, *rest: create_dot(self, widen(a), widen(b), *rest)
    interpreter._patch_lang_tensor = mended_patch_tensor
    # The arrays are on the host already, and these two steps would need torch.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (list(args), kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
