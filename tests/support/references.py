"""Right answers for any task, as NumPy arrays that a test can spoil without compiling anything."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallasbench.measure import checker, inputs


@functools.cache
def _compiled(task, **options):
    reference = functools.partial(task.reference, **options)
    return jax.jit(lambda *xs: jax.tree.leaves(reference(*inputs.widen(xs, jnp.float32))))


def answers(problem, arrays):
    """Every output, in f32."""
    return [np.array(out) for out in _compiled(problem.task, **problem.options)(*arrays)]


def check_rounded(problem, arrays, outputs):
    pairs = zip(outputs, problem.outputs, strict=True)
    return checker.check(problem, arrays, [np.asarray(x).astype(spec.dtype) for x, spec in pairs])
