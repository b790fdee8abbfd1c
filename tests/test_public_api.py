"""Calls that programs already make. Positional fields keep their order, and new ones a default."""

import functools

import jax
import pytest

from pallasbench import Operand, kernels

MATRIX, ROW, HEADS = (
    jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((256, 256), (256,), (1, 256, 2, 128))
)


@pytest.mark.parametrize(
    ("kernel", "operands", "keywords", "config"),
    [
        (kernels.add, [MATRIX] * 2, {}, kernels.ElementwiseConfig(3)),
        (kernels.gelu, [MATRIX], {}, kernels.ElementwiseConfig(vectors=2)),
        (kernels.softmax, [MATRIX], {}, kernels.RowConfig(2048, 1024, True)),
        (kernels.rmsnorm, [MATRIX, ROW], {"eps": 1e-6}, kernels.RowConfig(1024, 1024, False)),
        (kernels.rmsnorm_residual, [MATRIX, ROW, MATRIX], {}, kernels.RowConfig(8192, 4096, True)),
        (kernels.matmul, [MATRIX] * 2, {"epilogue": abs}, kernels.MatmulConfig(192, 4, 2, 8)),
        (kernels.matmul_gelu, [MATRIX] * 2, {}, kernels.MatmulConfig(64, 8, 1, 1)),
        (
            kernels.flash_attention,
            [HEADS] * 3,
            {"causal": True},
            kernels.AttentionConfig(3, 2, False, True),
        ),
    ],
)
def test_a_kernel_takes_its_config_or_the_chosen_one(kernel, operands, keywords, config):
    for given in (config, type(config).choose(*operands), None):
        out = jax.eval_shape(functools.partial(kernel, **keywords, config=given), *operands)
        assert (out.shape, out.dtype) == (operands[0].shape, operands[0].dtype)


def test_an_operand_takes_axes_draw_and_dtype_in_that_order():
    assert Operand("rows", jax.random.uniform, "int32") == Operand(
        axes="rows", draw=jax.random.uniform, dtype="int32"
    )
