"""A way into the interpreter's loop, which offers none."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import callback
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret

Interpreter: Any = jaxpr_interpret.JaxprInterpreter


def intercept(wanted: Callable[[Any], bool], rule: Callable[[Any, Any, Any, Any], Any]) -> None:
    """`rule(interpreter, equation, token, operands)` gives the next token, for wanted equations.

    They must have no results. They travel through the loop disguised as commit_smem.
    """
    interpret, commit_smem = Interpreter.interpret, Interpreter._interpret_commit_smem_p

    def disguise(e: Any) -> Any:
        return e.replace(primitive=primitives.commit_smem_p, params={"real": e, "rule": rule})

    def interpret_disguised(self: Any, jaxpr: Any, *args: Any) -> Any:
        equations = [disguise(e) if wanted(e) else e for e in jaxpr.eqns]
        return interpret(self, jaxpr.replace(eqns=equations), *args)

    def unmask(self: Any, equation: Any, token: Any, read_operands: Any) -> Any:
        if equation.params.get("rule") is rule:
            return rule(self, equation.params["real"], token, read_operands()), []
        return commit_smem(self, equation, token, read_operands)

    Interpreter.interpret = interpret_disguised
    Interpreter._interpret_commit_smem_p = unmask


def on_host(action: Callable[..., None], interpreter: Any, token: Any, **operands: Any) -> Any:
    """Runs `action(thread, location, **operands)` in program order, and gives the next token."""

    # The decorator wakes the other warpgroups when this one fails; without it they wait for ever.
    @gpu_callbacks.fail_on_exception
    def run(*, token: Any, thread: Any, mesh_location: Any, operands: Any) -> Any:
        action(thread, mesh_location, **operands)
        return token

    return callback.io_callback(
        run,
        gpu_callbacks.TOKEN_SHAPE_DTYPE,
        token=token,
        thread=interpreter.thread,
        mesh_location=interpreter.mesh_location,
        operands=operands,
    )


def state(name: str, initial: Callable[[], Any]) -> Any:
    """A shim's own state, which lasts for one kernel launch."""
    return vars(gpu_callbacks._get_shared_memory()).setdefault(f"shim {name}", initial())


def identity(thread: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in jax.tree.leaves(thread))


def locate(key_array: Any, transforms: Any) -> tuple[Any, Any]:
    """A reference's buffer, and the part of it that the reference shows."""
    key = gpu_callbacks.HostAllocationKey.from_array(key_array)
    return key, gpu_callbacks._get_shared_memory().access(key, jax.tree.map(int, transforms))
