"""Ampere attention, forward, after FlashAttention-2.

A block is one warpgroup with 128 query rows, and two blocks share an SM, so that one's softmax runs
beside the other's mma. V arrives by cp.async during Q K^T, and the next K during the softmax and
P V. The weights never leave the registers, and no reduction crosses a warp.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels._inline import any_in_warp, as_mma_operand
from pallasbench.kernels.attention.ampere_scores import (
    ROWS,
    SCORES,
    fetch,
    left,
    right,
    scores_of,
    store_rows,
)
from pallasbench.kernels.attention.configs import AttentionConfig
from pallasbench.kernels.attention.online_softmax import (
    Softmax,
    along_rows,
    filled,
    hide,
    weigh,
)
from pallasbench.kernels.attention.scoring import Scoring
from pallasbench.kernels.attention.tiles import Tiling
from pallasbench.kernels.device import SWIZZLED, current_device, swizzled

_Q_ROW_BYTES = 64  # A narrower swizzle takes fewer address registers, and there are none to spare.


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scoring: Scoring,
    config: AttentionConfig,
    with_lse: bool,
) -> tuple[jax.Array, jax.Array | None]:
    _validate_problem(q, k, scoring, with_lse)
    kv_length, head_dim = k.shape[1], k.shape[3]
    _validate(config, head_dim)
    stages, keys = config.k_stages, config.keys
    tiling = Tiling(q.shape, k.shape, ROWS, keys, scoring.causal)
    scale = scoring.exponent_scale

    def attention_body(
        q_gmem: Any, k_gmem: Any, v_gmem: Any, out_gmem: Any, q_smem: Any, k_smem: Any, v_smem: Any
    ) -> None:
        tile = tiling.locate(lax.axis_index("block"), slide_back=True)
        head = pl.ds(tile.head * head_dim, head_dim)

        def first_key(step: Any) -> jax.Array:
            # cp.async clips nothing. A ragged last step slides back, and so do the few that are
            # fetched past the end to keep the count of groups in flight constant.
            return jnp.minimum(step * keys, kv_length - keys)

        def slot(step: Any) -> Any:
            return lax.rem(jnp.int32(step), jnp.int32(stages)) if stages > 1 else 0

        def fetch_step(gmem: Any, smem: Any, step: Any) -> None:
            fetch(gmem.at[tile.batch, pl.ds(first_key(step), keys), head], smem.at[slot(step)])

        def mask(step: jax.Array, scores: jax.Array) -> jax.Array:
            if scoring.causal:
                scores = tiling.mask(scores, tile.first_row, first_key(step), SCORES)
            if kv_length % keys:
                scores = hide(scores, SCORES, lambda _: step * keys - first_key(step), before=True)
            return scores

        def advance(step: jax.Array, carry: Any) -> Any:
            out, softmax = carry
            # Each wait is also a barrier, after which no warp still reads the slot to be refilled.
            plgpu.wait_gmem_to_smem(2 * (stages - 1))
            fetch_step(v_gmem, v_smem, step + stages - 1)
            scores = scores_of(left(q_smem), k_smem.at[slot(step)])
            plgpu.wait_gmem_to_smem(2 * (stages - 1))
            fetch_step(k_gmem, k_smem, step + stages)
            if tiling.masked:
                scores = lax.cond(
                    step < tile.clear_end, lambda x: x, lambda x: mask(step, x), scores
                )
            softmax, rescale = softmax.lag(scores, scale)
            moved = any_in_warp(rescale < 1, SCORES.reduce(1))
            out = lax.cond(moved, lambda x: x * along_rows(rescale, x), lambda x: x, out)
            weights = weigh(scores, scale, softmax.peak)
            softmax = softmax.including(weights)
            weights = as_mma_operand(weights.astype(q.dtype))
            # With 16 keys at a time, V's ldmatrix needs half as many address registers.
            for i in range(0, keys, 16):
                out = plgpu.mma(
                    out, weights[:, i : i + 16], right(v_smem.at[slot(step), i : i + 16])
                )
            return out, softmax

        fetch(q_gmem.at[tile.batch, pl.ds(tile.first_row, ROWS), head], q_smem)
        fetch_step(k_gmem, k_smem, 0)
        for step in range(1, stages):
            fetch_step(v_gmem, v_smem, step - 1)
            fetch_step(k_gmem, k_smem, step)

        carry = filled((ROWS, head_dim), 0, SCORES), Softmax.empty(ROWS, SCORES)
        out, softmax = lax.fori_loop(0, tile.steps, advance, carry)

        plgpu.wait_gmem_to_smem(0)
        q_smem[...] = (out * along_rows(1 / softmax.total, out)).astype(q.dtype)
        store_rows(q_smem, out_gmem.at[tile.batch, :, head], tile.first_row, _Q_ROW_BYTES)

    # cp.async tiles the last two axes, and squeezes none between them.
    operands = [x.reshape(*x.shape[:2], -1) for x in (q, k, v)]
    out = plgpu.kernel(
        attention_body,
        out_type=jax.ShapeDtypeStruct(operands[0].shape, q.dtype),
        scratch_types=[
            plgpu.SMEM((ROWS, head_dim), q.dtype, transforms=swizzled(q.dtype, _Q_ROW_BYTES)),
            *[plgpu.SMEM((stages, keys, head_dim), q.dtype, transforms=SWIZZLED)] * 2,
        ],
        grid=(tiling.tiles,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(*operands)
    return out.reshape(q.shape), None


def _validate_problem(q: jax.Array, k: jax.Array, scoring: Scoring, with_lse: bool) -> None:
    where, got = "on Ampere, flash_attention", f"got q {q.shape}, k {k.shape}"
    if with_lse or scoring.window or scoring.softcap:
        raise Unsupported(f"{where} has no window, softcap or lse; got {scoring}")
    if q.shape[2] != k.shape[2] or q.shape[3] not in (64, 128):
        raise Unsupported(f"{where} needs as many heads of k as of q, 64 or 128 wide; {got}")
    if q.shape[2] * q.shape[3] >= 2**24:  # Offsets within a tile of 128 rows are 32 bits wide.
        raise Unsupported(f"{where} needs H * D below 2^24; {got}")
    queries, keys = q.shape[1], k.shape[1]
    if queries % 8 or keys % 8 or min(queries, keys) < 128:
        raise Unsupported(f"{where} needs lengths that are multiples of 8, from 128 up; {got}")
    if scoring.causal and (keys < queries or (keys - queries) % 128):
        raise Unsupported(
            f"{where} needs as many keys as queries, or a multiple of 128 more, if causal; {got}"
        )


def _validate(config: AttentionConfig, head_dim: int) -> None:
    if config.ping_pong or config.persistent or config.polynomial_keys:
        raise Unsupported(
            "on Ampere, flash_attention has no ping_pong, persistent or polynomial_keys; "
            f"got {config}"
        )
    least = 2048 // head_dim  # Four warps copy a whole number of 8 x 64 tiles each.
    if config.keys not in range(least, 129, least):
        raise Unsupported(
            f"on Ampere, flash_attention needs keys to be a multiple of {least}, up to 128; "
            f"got {config}"
        )
    room = (current_device().smem_bytes // (2 * head_dim) - ROWS) // (2 * config.keys)
    if config.k_stages != config.v_stages or not 1 <= config.k_stages <= room:
        raise Unsupported(
            f"on Ampere, flash_attention needs 1 to {room} stages, as many of K as of V; "
            f"got {config}"
        )
