"""Runs Mosaic GPU kernels on the CPU, with race detection."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src import callback, dispatch
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import (
    gpu_callbacks,
    jaxpr_interpret,
    race_detection_state,
    shared_memory,
)
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir

from pallasbench.errors import Unsupported, WrongResult
from pallasbench.toolchain.gpus import Gpu

# So few that, at SMALL, each block of a persistent kernel takes several tiles.
INTERPRETED_SMS = 4
OLDEST_JAX = (0, 12, 1)


@contextlib.contextmanager
def posing_as(gpu: Gpu) -> Iterator[None]:
    """Kernels that are traced in this context choose the variant that `gpu` would run."""
    device = SimpleNamespace(
        device_kind=gpu.model,
        compute_capability=f"{gpu.major}.{gpu.minor}",
        core_count=INTERPRETED_SMS,
        shared_memory_per_block_optin=gpu.smem_bytes,
    )
    with mock.patch("jax.extend.backend.get_default_device", lambda: device):
        yield


def interpreted(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its kernels interpreted. A data race raises `WrongResult`."""
    if jax.__version_info__ < OLDEST_JAX:
        raise Unsupported(f"interpreting needs jax 0.12.1 or newer; this is {jax.__version__}")
    _extend_interpreter()
    jitted = jax.jit(lambda *args: function(*args))

    def call(*args: Any) -> Any:
        try:
            with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
                return jax.block_until_ready(jitted(*args))
        except jax.errors.JaxRuntimeError as error:
            gpu_callbacks.reset_gpu_interpret_mode_state()
            dispatch.runtime_tokens.clear()  # Or the next kernel fails with this one's error.
            if "RACE DETECTED" in str(error):
                raise WrongResult(_describe_race(str(error))) from None
            raise
        finally:
            _in_flight.clear()

    return call


def _describe_race(message: str) -> str:
    accesses = []
    for line in message.rpartition("RACE DETECTED")[2].splitlines():
        if line.lstrip().startswith(("read of", "write of")):
            place = re.search(r"[^/ ]+\.py:\d+", line)
            accesses.append(f"{line.split()[0]} at {place[0] if place else 'an unknown line'}")
    return f"data race between the {' and the '.join(accesses)}"


@functools.cache
def _extend_interpreter() -> None:
    """Fills gaps in the interpreter of jax 0.12.1."""
    _honour_store_predicates()
    _lower_mma()
    _ignore_races_on_registers()
    _make_wgmma_asynchronous()


def _honour_store_predicates() -> None:
    """`emit_pipeline` guards the stores of its `out_specs` with a predicate."""
    store = gpu_callbacks.copy_smem_to_gmem

    def guarded_store(*, predicate: Any, token: Any, **rest: Any) -> Any:
        if predicate is not None and not predicate:
            return token
        return store(predicate=None, token=token, **rest)

    gpu_callbacks.copy_smem_to_gmem = guarded_store


def _lower_mma() -> None:
    def mma(acc: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return acc + jnp.matmul(a, b, preferred_element_type=acc.dtype)

    rule = mlir.lower_fun(mma, multiple_results=False)
    mlir.register_lowering(primitives.mma_p, rule, platform="cpu")


def _ignore_races_on_registers() -> None:
    """Registers are private, but their ids are reused from block to block, which looks like one."""
    registers = shared_memory.get_memory_space_idx(plgpu.MemorySpace.REGS)

    def outside_registers(check: Callable[..., None]) -> Callable[..., None]:
        def checked(self: Any, thread: Any, clock: Any, key: Any, *args: Any, **kw: Any) -> None:
            if key.memory_space_id != registers:
                check(self, thread, clock, key, *args, **kw)

        return checked

    for name in ("check_read", "check_write"):
        detector = race_detection_state.GPURaceDetectionState
        setattr(detector, name, outside_registers(getattr(detector, name)))


# For each warpgroup, oldest first: the shared-memory reads of every wgmma not yet waited for.
_in_flight: defaultdict[Any, list[list[Any]]] = defaultdict(list)


def _make_wgmma_asynchronous() -> None:
    """Shows the race detector a wgmma's reads, both when it is issued and when it is waited for.

    The stock interpreter records neither, so it passes a kernel that refills a slot too early.
    """
    interpreter = jaxpr_interpret.JaxprInterpreter
    wgmma, dereference = gpu_callbacks.wgmma, gpu_callbacks.wgmma_accumulator_deref
    interpret, commit_smem = interpreter.interpret, interpreter._interpret_commit_smem_p
    run_state = interpreter._interpret_run_state_p

    def record(thread: Any, reads: list[Any]) -> None:
        memory = gpu_callbacks._get_shared_memory()
        with memory.lock:
            memory.clocks[thread].inc(memory.thread_to_vc_position(thread))
            clock = memory.clocks[thread].async_smem_clock.copy()
        for key, access, source in reads:
            gpu_callbacks.get_races().check_read(thread, clock, key, access, source_info=source)

    # The decorator wakes the other warpgroups when this one fails; without it they wait for ever.
    @gpu_callbacks.fail_on_exception
    def retire(allowed: int, *, thread: Any, token: Any = None) -> Any:
        pending = _in_flight[_identity(thread)]
        while len(pending) > allowed:
            record(thread, pending.pop(0))
        return token

    @gpu_callbacks.fail_on_exception
    def issue(**call: Any) -> Any:
        reads = []
        for operand in "b" if call.get("a_is_value") else "ab":
            key_array = call[f"{operand}_allocation_key_as_array"]
            key = gpu_callbacks.HostAllocationKey.from_array(key_array)
            transforms = jax.tree.map(int, call[f"{operand}_transforms"])
            access = gpu_callbacks._get_shared_memory().access(key, transforms)
            reads.append((key, access, call["source_info"]))
        record(call["thread"], reads)
        _in_flight[_identity(call["thread"])].append(reads)
        return wgmma(**call)

    def wait_then_dereference(**call: Any) -> Any:
        if call["wait_n"] is not None:
            retire(int(call["wait_n"]), thread=call["thread"])
        return dereference(**call)

    def wait(self: Any, allowed: int, token: Any) -> Any:
        action = functools.partial(retire, allowed)
        return callback.io_callback(
            action, gpu_callbacks.TOKEN_SHAPE_DTYPE, thread=self.thread, token=token
        )

    def interpret_with_waits(self: Any, jaxpr: Any, *args: Any) -> Any:
        # `interpret` skips wgmma_wait with no hook, so it travels disguised as commit_smem.
        equations = [
            e.replace(primitive=primitives.commit_smem_p, params={"wait": e})
            if e.primitive is primitives.wgmma_wait_p
            else e
            for e in jaxpr.eqns
        ]
        return interpret(self, jaxpr.replace(eqns=equations), *args)

    def commit_or_wait(self: Any, equation: Any, token: Any, read_operands: Any) -> Any:
        if "wait" in equation.params:
            return wait(self, equation.params["wait"].params["n"], token), []
        return commit_smem(self, equation, token, read_operands)

    def run_state_then_wait(self: Any, *args: Any) -> Any:
        token, results = run_state(self, *args)
        return wait(self, 0, token), results

    gpu_callbacks.wgmma = issue
    gpu_callbacks.wgmma_accumulator_deref = wait_then_dereference
    interpreter.interpret = interpret_with_waits
    interpreter._interpret_commit_smem_p = commit_or_wait
    interpreter._interpret_run_state_p = run_state_then_wait


def _identity(thread: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in jax.tree.leaves(thread))
