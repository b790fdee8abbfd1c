"""Gives the interpreter's callbacks NumPy arrays.

JAX would first make a device array of every argument, which takes most of the interpreter's time.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import callback
from jax._src.pallas.mosaic_gpu.interpret import shared_memory


@contextlib.contextmanager
def in_callbacks() -> Iterator[None]:
    with (
        mock.patch.object(callback, "io_callback_impl", _call),
        mock.patch.object(shared_memory, "_to_int", _to_int),
    ):
        yield


def _call(*args: Any, callback: Callable[..., Any], **_: Any) -> Any:
    # Copies, since XLA lends its buffers for this call only.
    return jax.tree.map(np.asarray, callback(*map(np.array, args)))


def _to_int(x: Any) -> Any:
    return x if isinstance(x, jax.core.Tracer) else int(x)
