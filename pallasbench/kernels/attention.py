"""Attention, forward: its limits, its configurations, and the choice of a kernel for each GPU."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax

from pallasbench.errors import Unsupported
from pallasbench.kernels import hopper_attention
from pallasbench.kernels.device import HALF_DTYPES, current_device, require_dtype

_KERNELS: dict[int, Any] = {9: hopper_attention}


@dataclass(frozen=True)
class AttentionConfig:
    """Stages are the blocks of K and of V that shared memory holds at once."""

    k_stages: int
    v_stages: int
    ping_pong: bool
    persistent: bool

    @classmethod
    def choose(cls, q: Any, *_: Any, causal: bool = False) -> "AttentionConfig":
        # K is released only after the softmax, so it gets the odd stage. Causal tiles differ in
        # length, and are left to the hardware's scheduler to balance.
        v_stages = 2 if q.shape[-1] > 64 else 3
        return cls(v_stages + 1, v_stages, ping_pong=True, persistent=not causal)

    @classmethod
    def candidates(cls, q: Any, *_: Any, causal: bool = False) -> Iterator["AttentionConfig"]:
        chosen = cls.choose(q, causal=causal)
        flags = (True, False)
        for k_stages, ping_pong, persistent in itertools.product(
            (chosen.k_stages, 2), flags, flags
        ):
            yield replace(chosen, k_stages=k_stages, ping_pong=ping_pong, persistent=persistent)


def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool = False,
    config: AttentionConfig | None = None,
) -> jax.Array:
    """softmax(Q K^T / sqrt(D)) V over (B, S, H, D). A causal mask is aligned to the last row."""
    _validate(q, k, v, causal)
    if (major := current_device().major) not in _KERNELS:
        raise Unsupported(f"flash_attention needs compute capability 9; this GPU has {major}")
    config = config or AttentionConfig.choose(q, causal=causal)
    return _KERNELS[major].attend(q, k, v, causal, config)


def _validate(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> None:
    require_dtype("flash_attention", HALF_DTYPES, q, k, v)
    got = f"got q {q.shape}, k {k.shape}, v {v.shape}"
    if q.ndim != 4 or k.shape != v.shape or k.shape[:1] + k.shape[2:] != q.shape[:1] + q.shape[2:]:
        raise Unsupported(f"flash_attention needs (B, S, H, D) operands alike but for S; {got}")
    if q.shape[3] not in (64, 128):
        raise Unsupported(f"flash_attention needs a head dimension of 64 or 128; {got}")
    queries, keys = q.shape[1], k.shape[1]
    if queries % 8 or keys % 8 or min(queries, keys) < 128 or q.size == 0:
        raise Unsupported(
            f"flash_attention needs a head or more, and lengths that are multiples of 8, "
            f"from 128 up; {got}"
        )
    if causal and (keys < queries or (keys - queries) % 128):
        raise Unsupported(
            "causal flash_attention needs as many keys as queries, "
            f"or a multiple of 128 more; {got}"
        )
