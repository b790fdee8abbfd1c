"""The tolerance: honest rounding always passes, and small mistakes never do."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from harness import SUITE, problem
from pallasbench.errors import WrongResult
from pallasbench.measure import checker, inputs
from pallasbench.task import DTYPES, Problem
from pallasbench.toolchain import jaxprs

every_task = pytest.mark.parametrize("task", SUITE.tasks)
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


def exact(small, arrays):
    return small.task.reference(*(x.astype("float32") for x in arrays))


def check(small, spoil=lambda out: out, seed=0):
    arrays = inputs.draw(small, seed)
    return checker.check(small, arrays, [spoil(exact(small, arrays)).astype(DTYPES[small.dtype])])


@every_task
@every_dtype
def test_rounding_passes_and_a_few_percent_does_not(task, dtype):
    small = problem(task, dtype)
    xla = jax.jit(SUITE.implementations[task, "xla"].function)
    for seed in range(8):
        arrays = inputs.draw(small, seed)
        assert check(small, seed=seed) < 0.6
        assert checker.check(small, arrays, [xla(*arrays)]) < 0.8

    def noisy(out):
        return out * (1 + 0.03 * jax.random.rademacher(jax.random.key(0), out.shape))

    def one_row(out):
        return out.at[(-1,) * (out.ndim - 1)].multiply(1.04)

    for spoil in (jnp.zeros_like, lambda x: x * 1.02, lambda x: x * 0.98, noisy, one_row):
        with pytest.raises(WrongResult):
            check(small, spoil)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("where", ["query", "scores", "unnormalised weights"])
def test_attention_may_round_wherever_a_matmul_begins_or_ends(dtype, where):
    small = problem("L3/flash_attention", dtype, keys=2048)

    def rounded(x, here=True):
        return x.astype(DTYPES[dtype]).astype("float32") if here else x

    for seed in range(5):
        arrays = inputs.draw(small, seed)
        q, k, v = (x.astype("float32") for x in arrays)
        scores = jnp.einsum("bqhd,bkhd->bqhk", rounded(q * 128**-0.5, where == "query"), k)
        weights = jnp.exp(rounded(scores, where == "scores") - scores.max(-1, keepdims=True))
        out = jnp.einsum("bqhk,bkhd->bqhd", rounded(weights), v) / weights.sum(-1, keepdims=True)
        assert checker.check(small, arrays, [out.astype(DTYPES[dtype])]) < 1


def test_zeros_fail_on_a_very_wide_softmax():
    with pytest.raises(WrongResult, match="is 0, not"):
        check(problem("L1/softmax", rows=1, columns=2**21), jnp.zeros_like)


def test_the_smallest_entry_of_a_softmax_cannot_hide():
    with pytest.raises(WrongResult):
        check(problem("L1/softmax"), lambda out: jnp.where(out == out.min(), out * 1.03, out))


@pytest.mark.parametrize("task", ["L1/gelu", "L1/matmul", "L2/matmul_gelu", "L2/rmsnorm_residual"])
def test_flushing_small_entries_to_zero_fails(task):
    with pytest.raises(WrongResult):
        check(problem(task), lambda out: jnp.where(abs(out) < 0.003, 0, out))


@every_task
@pytest.mark.parametrize("value", [jnp.nan, jnp.inf, -jnp.inf])
def test_one_value_that_is_not_finite_fails(task, value):
    with pytest.raises(WrongResult, match=r"is -?(nan|inf), not"):
        check(problem(task), lambda out: out.at[(-1,) * out.ndim].set(value))


@pytest.mark.parametrize("task", ["L1/matmul", "L2/matmul_gelu", "L3/flash_attention"])
def test_tf32_fails_when_f32_was_asked_for(task):
    small = problem(task, "f32")
    arrays = inputs.draw(small, 0)
    tf32 = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=10)
    with pytest.raises(WrongResult):
        checker.check(small, arrays, [exact(small, map(tf32, arrays))])


def test_summing_in_bf16_fails():
    small = problem("L1/matmul")
    a, b = arrays = inputs.draw(small, 0)
    out = sum(a[:, k : k + 32] @ b[k : k + 32] for k in range(0, a.shape[1], 32))
    with pytest.raises(WrongResult):
        checker.check(small, arrays, [out])


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda out: [out, out], "2 outputs, not 1"),
        (lambda out: [], "0 outputs, not 1"),
        (lambda out: [out[None]], "shape"),
        (lambda out: [out.astype("float32")], "dtype float32, not bfloat16"),
    ],
)
def test_structure(outputs, message):
    small = problem("L1/add")
    x, y = inputs.draw(small, 0)
    with pytest.raises(WrongResult, match=message):
        checker.check(small, [x, y], outputs(x + y))


@every_task
def test_slices_reach_the_first_and_last_entries(task, monkeypatch):
    small = problem(task)
    shape = small.outputs[0].shape
    monkeypatch.setattr(checker, "SLICE_ELEMENTS", 60_000 if small.flops > 10**7 else 15_000)
    assert check(small) < 0.6
    for place in ([0] * len(shape), [length - 1 for length in shape]):
        with pytest.raises(WrongResult) as caught:
            check(small, lambda out, place=place: out.at[tuple(place)].add(1))
        assert f"at {place}" in str(caught.value)


@every_task
def test_checking_large_makes_no_large_array(task):
    large = Problem(SUITE.tasks[task], "LARGE", "bf16")
    steps, compare = checker._plan(large, checker.SLICE_ELEMENTS)
    with jax.enable_x64(True):
        program = compare.trace(dict.fromkeys(steps, 0), large.inputs, large.outputs).jaxpr
    made = [v.aval.size for equation in jaxprs.equations(program) for v in equation.outvars]
    assert checker.SLICE_ELEMENTS / 2 < max(made) <= checker.SLICE_ELEMENTS
