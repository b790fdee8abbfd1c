"""Attention, forward: its limits, and the choice of a kernel for each GPU."""

import jax

from pallasbench.errors import Unsupported
from pallasbench.kernels.attention import ampere_attention, blackwell_attention, hopper_attention
from pallasbench.kernels.attention.configs import AttentionConfig
from pallasbench.kernels.device import HALF_DTYPES, current_device, require_dtype

_KERNELS = {8: ampere_attention.attend, 9: hopper_attention.attend, 10: blackwell_attention.attend}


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
