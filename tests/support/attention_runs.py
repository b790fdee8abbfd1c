"""Interprets Hopper's attention against the reference.

As a script, it runs the configurations that have more than two consumers.
"""

import functools

import numpy as np

from pallasbench.kernels import AttentionConfig, flash_attention
from pallasbench.tasks.attention_formulas import attention, log_sum_exp
from pallasbench.toolchain.mosaic_interpreter import interpreted


def draw(*shapes):
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype(np.float16) for shape in shapes]


def check_out_and_lse(config, q_shape, kv_shape, **masking):
    q, k, v = draw(q_shape, kv_shape, kv_shape)
    q[:, ::2] *= 8  # Their peaks outgrow the headroom.
    kernel = functools.partial(flash_attention, return_lse=True, config=config, **masking)
    out, lse = interpreted(kernel)(q, k, v)
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    np.testing.assert_allclose(out, attention(q, k, v, **masking), atol=5e-3)
    np.testing.assert_allclose(lse, log_sum_exp(q, k, **masking), atol=1e-3)


if __name__ == "__main__":
    pairs = AttentionConfig(2, 2, True, True, keys=160, cluster=2)
    check_out_and_lse(pairs, (1, 520, 1, 128), (1, 328, 1, 128))
    three = AttentionConfig(2, 2, True, True, keys=64, rows=192, packed_heads=6)
    check_out_and_lse(three, (1, 168, 6, 64), (1, 136, 1, 64), causal=True, window=100)
