"""Attention, forward: its limits, its configurations, and the choice of a kernel for each GPU."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax

from pallasbench.errors import Unsupported
from pallasbench.kernels.attention import ampere_attention, blackwell_attention, hopper_attention
from pallasbench.kernels.device import HALF_DTYPES, current_device, require_dtype

_KERNELS = {8: ampere_attention.attend, 9: hopper_attention.attend, 10: blackwell_attention.attend}


@dataclass(frozen=True)
class AttentionConfig:
    """How `flash_attention` runs.

    Attributes:
        k_stages, v_stages: The blocks of K and of V that shared memory holds at once.
        ping_pong: Two warpgroups take turns at the tensor cores. Never on Ampere, and always on
            Blackwell.
        persistent: A block on each SM takes one tile after another. Not on Ampere.
        keys: Keys in a block of K. Only Ampere can change it.
        polynomial_keys: On Blackwell, how many of those get their exponential from a polynomial.
    """

    k_stages: int
    v_stages: int
    ping_pong: bool
    persistent: bool
    keys: int = 128
    polynomial_keys: int = 0

    @classmethod
    def choose(cls, q: Any, *_: Any, causal: bool = False) -> "AttentionConfig":
        major, wide = current_device().major, q.shape[-1] > 64
        if major == 8:
            # The most keys that do not spill, and the most stages that leave an SM two blocks.
            return cls(1, 1, False, False, keys=48) if wide else cls(2, 2, False, False, keys=64)
        # Causal tiles differ in length, and are left to the hardware's scheduler to balance.
        stages, persistent = 2 if wide else 3, not causal
        if major == 10:
            return cls(stages, stages, True, persistent, polynomial_keys=32)
        # K is released only after the softmax, so it gets the odd stage.
        return cls(stages + 1, stages, True, persistent)

    @classmethod
    def candidates(cls, q: Any, *_: Any, causal: bool = False) -> Iterator["AttentionConfig"]:
        chosen, flags = cls.choose(q, causal=causal), (True, False)
        if current_device().major == 8:
            sizes = (32, 48, 64) if q.shape[-1] > 64 else (64, 96, 128)
            for stages, keys in itertools.product((1, 2), sizes):
                yield replace(chosen, k_stages=stages, v_stages=stages, keys=keys)
        elif current_device().major == 10:
            for persistent, keys in itertools.product(flags, (0, 16, 32, 48, 64)):
                yield replace(chosen, persistent=persistent, polynomial_keys=keys)
        else:
            for stages, turns, persistent in itertools.product((chosen.k_stages, 2), flags, flags):
                yield replace(chosen, k_stages=stages, ping_pong=turns, persistent=persistent)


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
        raise Unsupported(
            f"flash_attention needs compute capability 8, 9 or 10; this GPU has {major}"
        )
    config = config or AttentionConfig.choose(q, causal=causal)
    return _KERNELS[major](q, k, v, causal, config)


def _validate(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> None:
    require_dtype("flash_attention", HALF_DTYPES, q, k, v)
    got = f"got q {q.shape}, k {k.shape}, v {v.shape}"
    if q.ndim != 4 or k.shape != v.shape or k.shape[:1] + k.shape[2:] != q.shape[:1] + q.shape[2:]:
        raise Unsupported(f"flash_attention needs (B, S, H, D) operands alike but for S; {got}")
    if q.shape[3] not in (64, 128):
        raise Unsupported(f"flash_attention needs a head dimension of 64 or 128; {got}")
    if q.shape[2] * q.shape[3] >= 2**24:  # Offsets within a tile of 128 rows are 32 bits wide.
        raise Unsupported(f"flash_attention needs H * D below 2^24; {got}")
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
