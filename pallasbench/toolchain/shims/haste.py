"""Spares the interpreter the two things that take most of its time.

JAX makes a device array of every argument of a callback, and optimises each warpgroup's program.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import callback
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu.interpret import shared_memory

from pallasbench.toolchain import untimed


@contextlib.contextmanager
def applied() -> Iterator[None]:
    run = untimed.jit(thread_map._run, static_argnums=0)
    with (
        mock.patch.object(callback, "io_callback_impl", _call),
        mock.patch.object(shared_memory, "_to_int", _to_int),
        mock.patch.object(
            thread_map, "_run_jaxpr", lambda *args: run.lower(*args).compile()(*args[1:])
        ),
    ):
        yield


def _call(*args: Any, callback: Callable[..., Any], **_: Any) -> Any:
    # Copies, since XLA lends its buffers for this call only.
    return jax.tree.map(np.asarray, callback(*map(np.array, args)))


def _to_int(x: Any) -> Any:
    return x if isinstance(x, jax.core.Tracer) else int(x)
