"""Shows the race detector a wgmma's reads, both when it is issued and when it is waited for.

The stock interpreter records neither, so it passes a kernel that refills a slot too early.
"""

import functools
from typing import Any

from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

from pallasbench.toolchain.shims._hooks import (
    Interpreter,
    identity,
    intercept,
    locate,
    on_host,
    state,
)


def install() -> None:
    wgmma, dereference = gpu_callbacks.wgmma, gpu_callbacks.wgmma_accumulator_deref
    run_state = Interpreter._interpret_run_state_p

    @gpu_callbacks.fail_on_exception
    def issue(**call: Any) -> Any:
        reads = [
            (
                *locate(call[f"{operand}_allocation_key_as_array"], call[f"{operand}_transforms"]),
                call["source_info"],
            )
            for operand in ("b" if call.get("a_is_value") else "ab")
        ]
        _record(call["thread"], reads)
        _in_flight(call["thread"]).append(reads)
        return wgmma(**call)

    @gpu_callbacks.fail_on_exception
    def wait_then_dereference(**call: Any) -> Any:
        if call["wait_n"] is not None:
            _retire(int(call["wait_n"]), call["thread"])
        return dereference(**call)

    def wait(self: Any, allowed: int, token: Any) -> Any:
        return on_host(functools.partial(_retire, allowed), self, token)

    def run_state_then_wait(self: Any, *args: Any) -> Any:
        token, results = run_state(self, *args)
        return wait(self, 0, token), results

    gpu_callbacks.wgmma = issue
    gpu_callbacks.wgmma_accumulator_deref = wait_then_dereference
    Interpreter._interpret_run_state_p = run_state_then_wait
    intercept(
        lambda equation: equation.primitive is primitives.wgmma_wait_p,
        lambda self, equation, token, _: wait(self, equation.params["n"], token),
    )


def _in_flight(thread: Any) -> list[list[Any]]:
    """Oldest first: the shared-memory reads of every wgmma not yet waited for."""
    return state(f"wgmma {identity(thread)}", list)


def _record(thread: Any, reads: list[Any]) -> None:
    memory = gpu_callbacks._get_shared_memory()
    with memory.lock:
        memory.clocks[thread].inc(memory.thread_to_vc_position(thread))
        clock = memory.clocks[thread].async_smem_clock.copy()
    for key, access, source in reads:
        gpu_callbacks.get_races().check_read(thread, clock, key, access, source_info=source)


def _retire(allowed: int, thread: Any, *_: Any) -> None:
    pending = _in_flight(thread)
    while len(pending) > allowed:
        _record(thread, pending.pop(0))
