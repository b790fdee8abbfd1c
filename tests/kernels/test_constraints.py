"""Kernels refuse what they cannot do, and choose configurations that fit."""

import functools
import random

import jax
import pytest

from pallasbench import kernels
from pallasbench.kernels._vectors import aligned_vector, cover


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, "bfloat16")


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def configured(kernel, config):
    return functools.partial(kernel, config=config)


QKV = [bf16(1, 256, 2, 128)] * 3
SQUARES = [bf16(256, 256)] * 2


@pytest.mark.parametrize(
    ("kernel", "operands", "constraint"),
    [
        (kernels.add, [bf16(4, 128), bf16(128)], "does not broadcast"),
        (kernels.add, [bf16(128), f32(128)], "one dtype"),
        (kernels.gelu, [bf16(127)], "128 to"),
        (kernels.gelu, [bf16(2**16, 2**15)], r"2\^31"),
        (kernels.gelu, [jax.ShapeDtypeStruct((128,), "int32")], "got int32"),
        (configured(kernels.gelu, kernels.ElementwiseConfig(0)), [bf16(128)], "vectors >= 1"),
        (kernels.softmax, [bf16(4, 100)], "128 elements or more"),
        (kernels.softmax, [bf16(0, 128)], "128 elements or more"),
        (kernels.softmax, [bf16()], "128 elements or more"),
        (configured(kernels.softmax, kernels.RowConfig(1024, 100, True)), SQUARES[:1], "of 1024"),
        (
            configured(kernels.softmax, kernels.RowConfig(8192, 8192, True)),
            [bf16(1, 2**20)],
            "shared memory",
        ),
        (kernels.rmsnorm, [bf16(4, 128), bf16(256)], "need shape"),
        (kernels.matmul, [f32(128, 128)] * 2, "bfloat16 or float16"),
        (kernels.matmul, [bf16(128, 128), bf16(64, 128)], r"\(M, K\) by \(K, N\)"),
        (kernels.matmul, [bf16(199, 128), bf16(128, 128)], "multiple of 8"),
        (kernels.matmul, [bf16(128, 100), bf16(100, 128)], "of 64"),
        (configured(kernels.matmul, kernels.MatmulConfig(256, 5, 2, 8)), SQUARES, "2 to 4 stages"),
        (configured(kernels.matmul, kernels.MatmulConfig(96, 2, 2, 8)), SQUARES, "tile_n"),
        (
            configured(kernels.matmul, kernels.MatmulConfig(128, 2, 1, 1)),
            [bf16(128, 128), bf16(128, 64)],
            "at most N",
        ),
        (kernels.flash_attention, [bf16(1, 256, 2, 96)] * 3, "64 or 128"),
        (kernels.flash_attention, [bf16(1, 200, 2, 64)] * 3, "multiples of 128"),
        (kernels.flash_attention, [QKV[0], *[bf16(1, 256, 1, 128)] * 2], "alike but for S"),
        (
            functools.partial(kernels.flash_attention, causal=True),
            [QKV[0], *[bf16(1, 128, 2, 128)] * 2],
            "as many keys",
        ),
        (
            configured(kernels.flash_attention, kernels.AttentionConfig(3, 3, True, True)),
            QKV,
            "5 in all",
        ),
    ],
)
def test_the_message_states_the_constraint(kernel, operands, constraint):
    with pytest.raises(kernels.Unsupported, match=constraint):
        jax.eval_shape(kernel, *operands)


def test_spans_cover_each_element_once_and_stay_aligned_and_inside():
    rng = random.Random(0)
    for stop in [*range(128, 2200), *(rng.randrange(2200, 40_000) for _ in range(500))]:
        start = rng.randrange(stop // 1024 + 1) * 1024
        position = start
        for whole in cover(start, stop, aligned_vector("bfloat16", stop)):
            for span in whole.split(2):
                assert span.start >= 0
                assert span.start + span.overlap == position
                assert span.start % span.vector == 0
                assert span.size % (128 * span.vector) == 0
                position = span.start + span.size
        assert position == stop
