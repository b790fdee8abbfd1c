"""Hopper attention, backward: a dQ kernel and then a dK/dV kernel, both warp-specialised."""

import jax

from pallasbench.errors import Unsupported
from pallasbench.kernels.attention.backward_config import AttentionBackwardConfig
from pallasbench.kernels.attention.hopper_backward_dkv import key_gradients
from pallasbench.kernels.attention.hopper_backward_dq import query_gradients
from pallasbench.kernels.attention.scoring import Scoring


def gradients(
    dout: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    out: jax.Array,
    lse: jax.Array,
    scoring: Scoring,
    config: AttentionBackwardConfig,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    # Longer steps would not fit a consumer's registers beside its sums.
    for name, widest in ("dq_keys", 128), ("dkv_queries", 64):
        if getattr(config, name) not in ((64, 128) if q.shape[-1] <= widest else (64,)):
            raise Unsupported(f"on Hopper, {name} is 64, or 128 up to D = {widest}; got {config}")
    if min(config.dq_stages, config.dkv_stages) < 2:
        raise Unsupported(f"on Hopper, dq_stages and dkv_stages are 2 or more; got {config}")
    dq, lse2, minus_delta = query_gradients(dout, q, k, v, out, lse, scoring, config)
    return dq, *key_gradients((q, dout, lse2, minus_delta), k, v, scoring, config)
