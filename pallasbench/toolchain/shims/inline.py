"""Runs an `inline_mgpu` whose function has a `meaning`: the same operation, in Pallas."""

from typing import Any

import jax

from pallasbench.toolchain.shims._hooks import Interpreter


def install() -> None:
    refuse = Interpreter._interpret_inline_mgpu_p

    def run(self: Any, equation: Any, token: Any, read_operands: Any) -> Any:
        if meaning := getattr(equation.params["mgpu_fn"], "meaning", None):
            operands = read_operands()
            return self.interpret(jax.make_jaxpr(meaning)(*operands).jaxpr, token, *operands)
        return refuse(self, equation, token, read_operands)

    Interpreter._interpret_inline_mgpu_p = run
