"""Runs cp.async, the `copy_gmem_to_smem` of an A100, as late as the hardware may.

A copy's destination is NaN from its issue until the wait that covers it, so a kernel that reads too
soon, or refills too soon, gives a wrong result. Nothing is clipped: a source out of bounds raises.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret

from pallasbench.toolchain.shims._hooks import identity, intercept, on_host, state


def install() -> None:
    intercept(
        lambda e: e.primitive is primitives.copy_gmem_to_smem_p and not e.params["has_barrier"],
        _copy,
    )
    intercept(
        lambda e: e.primitive is primitives.wait_gmem_to_smem_p,
        lambda self, e, token, _: on_host(functools.partial(_land, e.params["n"]), self, token),
    )


def _copy(interpreter: Any, equation: Any, token: Any, operands: Any) -> Any:
    trees = [equation.params[f"{end}_transforms_treedef"] for end in ("src", "dst")]
    transforms = jax.tree_util.treedef_tuple(trees).unflatten(operands[2:])
    source, destination = (
        jaxpr_interpret.resolve_ref(equation.invars[end].aval, operands[end], transforms[end])
        for end in (0, 1)
    )
    issue = functools.partial(_issue, equation.source_info)
    return on_host(issue, interpreter, token, source=source, destination=destination)


def _in_flight(thread: Any) -> list[Any]:
    return state(f"cp.async {identity(thread)}", list)


def _issue(line: Any, thread: Any, location: Any, source: Any, destination: Any) -> None:
    _, values = gpu_callbacks._get(None, location, thread, *source, source_info=line)
    write = functools.partial(
        gpu_callbacks._swap, None, location, thread, *destination, mask=None, source_info=line
    )
    write(np.full_like(values, -1 if np.issubdtype(values.dtype, np.integer) else np.nan))
    _in_flight(thread).append(functools.partial(write, np.array(values)))


def _land(allowed: int, thread: Any, _: Any) -> None:
    pending = _in_flight(thread)
    while len(pending) > allowed:
        pending.pop(0)()
