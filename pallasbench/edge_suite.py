"""Awkward shapes and values for the Pallas kernels. These are checked, never benchmarked."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from pallasbench import kernels, suite
from pallasbench.implementation import Implementation
from pallasbench.task import Operand, Shape, Task
from pallasbench.tasks.attention import attention, attention_flops, lengths

_TASKS = {task.name: task for task in suite.TASKS}
_KERNELS = {implementation.task: implementation for implementation in suite.IMPLEMENTATIONS}

type _Edge = tuple[Task, Implementation]


def _edge(
    base: str, suffix: str, axes: dict[str, int], config: Any = None, **changes: Any
) -> _Edge:
    task = replace(_TASKS[base], name=f"{base}_{suffix}", sizes={"SMALL": axes}, **changes)
    kernel = replace(_KERNELS[base], task=task.name)
    return task, replace(kernel, configure=lambda *_: config) if config else kernel


def _rows(base: str, suffix: str, rows: int, columns: int, **changes: Any) -> _Edge:
    return _edge(base, suffix, {"rows": rows, "columns": columns}, **changes)


def _causal(suffix: str, axes: dict[str, int]) -> _Edge:
    task, kernel = _edge(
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


def _masked_logits(key: jax.Array, shape: Shape) -> jax.Array:
    """Whole chunks of -inf, then values on which exp overflows unless the peak is taken off."""
    logits = 200 + 4 * jax.random.normal(key, shape)
    return jnp.where(jnp.arange(shape[-1]) < shape[-1] // 2, -jnp.inf, logits)


_LOUD_QUERIES = Operand(
    "batch queries heads head_dim", lambda key, shape: 30 * jax.random.normal(key, shape)
)

_EDGES = (
    _rows("L1/add", "odd_size", 7, 1001),  # The last elements are not 16-byte aligned.
    _rows("L1/gelu", "under_a_tile", 1, 129),
    _rows("L1/softmax", "ragged", 37, 1000),
    _rows("L1/softmax", "odd_width", 2, 50257),  # GPT-2's vocabulary: rows are not aligned.
    _rows("L1/softmax", "vocabulary", 1, 128256),  # Llama 3's: nearly fills an H100's SM.
    _rows("L1/softmax", "two_passes", 1, 150000),
    _rows("L1/softmax", "masked", 2, 40000, inputs=(Operand("rows columns", _masked_logits),)),
    _rows("L1/rmsnorm", "narrow", 5, 768),
    _rows("L2/rmsnorm_residual", "chunked", 2, 20000),
    _edge("L1/matmul", "one_step", {"m": 8, "k": 64, "n": 64}),
    _edge(  # No tile divides M or N, and the second block of a cluster can be wholly outside.
        "L1/matmul",
        "ragged",
        {"m": 328, "k": 384, "n": 320},
        kernels.MatmulConfig(tile_n=192, stages=2, cluster=2, band=1),
    ),
    _edge("L3/flash_attention", "one_step", lengths(2, 128, 128, 1, 64)),
    _edge(
        "L3/flash_attention",
        "large_logits",
        lengths(1, 128, 384, 1, 64),
        kernels.AttentionConfig(k_stages=2, v_stages=2, ping_pong=False, persistent=True),
        inputs=(_LOUD_QUERIES, *_TASKS["L3/flash_attention"].inputs[1:]),
    ),
    _causal("causal", lengths(1, 384, 384, 1, 128)),
    _causal("causal_more_keys", lengths(1, 256, 512, 1, 64)),
)

TASKS, IMPLEMENTATIONS = zip(*_EDGES, strict=True)
