"""Awkward cases for the attention kernels."""

import functools
from dataclasses import replace

import jax

from pallasbench import kernels
from pallasbench.edge_suite._edge import SUITE_TASKS, Edge, edge
from pallasbench.task import Operand
from pallasbench.tasks.attention import attention, attention_flops, lengths


def _causal(suffix: str, axes: dict[str, int]) -> Edge:
    task, kernel = edge(
        "L3/flash_attention",
        suffix,
        axes,
        reference=functools.partial(attention, causal=True),
        flops=functools.partial(attention_flops, causal=True),
        independent="batch heads",
    )
    return task, replace(
        kernel,
        function=functools.partial(kernels.flash_attention, causal=True),
        configure=functools.partial(kernels.AttentionConfig.choose, causal=True),
    )


_LOUD_QUERIES = Operand(
    "batch queries heads head_dim", lambda key, shape: 30 * jax.random.normal(key, shape)
)


EDGES = (
    edge("L3/flash_attention", "one_step", lengths(2, 128, 128, 1, 64)),
    edge(
        "L3/flash_attention",
        "large_logits",
        lengths(1, 128, 384, 1, 64),
        kernels.AttentionConfig(k_stages=2, v_stages=2, ping_pong=False, persistent=True),
        inputs=(_LOUD_QUERIES, *SUITE_TASKS["L3/flash_attention"].inputs[1:]),
    ),
    _causal("causal", lengths(1, 384, 384, 1, 128)),
    _causal("causal_more_keys", lengths(1, 256, 512, 1, 64)),
)
