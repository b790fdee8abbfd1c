"""How attention's backward pass runs: what is chosen on each GPU, and what is worth trying."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pallasbench.kernels.device import current_device


@dataclass(frozen=True)
class AttentionBackwardConfig:
    """How `flash_attention_backward` runs: a dQ kernel over keys, then a dK/dV one over queries.

    Attributes:
        dq_keys: Keys in a step of the dQ kernel.
        dq_stages: The steps of K and V that its shared memory holds at once.
        dkv_queries: Queries in a step of the dK/dV kernel.
        dkv_stages: The steps of Q and dO that its shared memory holds at once.
        ping_pong: Two warpgroups take turns at the tensor cores. Only on Hopper.
        persistent: A block on each SM takes one tile after another. Only on Hopper.
    """

    dq_keys: int
    dq_stages: int
    dkv_queries: int
    dkv_stages: int
    ping_pong: bool = False
    persistent: bool = False

    @classmethod
    def choose(
        cls, dout: Any, q: Any, *_: Any, causal: bool = False, **__: Any
    ) -> "AttentionBackwardConfig":
        if current_device().major == 9:
            return _choose_hopper(q.shape[-1], dout.shape[-1], causal)
        return _choose_mma(q.shape[-1], dout.shape[-1])

    @classmethod
    def candidates(
        cls, dout: Any, q: Any, *_: Any, causal: bool = False, **__: Any
    ) -> Iterator["AttentionBackwardConfig"]:
        if current_device().major == 9:
            return _hopper_candidates(q.shape[-1], dout.shape[-1], causal)
        return _mma_candidates(q.shape[-1], dout.shape[-1])


def _choose_hopper(head_dim: int, v_dim: int, causal: bool) -> AttentionBackwardConfig:
    return AttentionBackwardConfig(64, 2, 64, 2, ping_pong=True, persistent=not causal)


def _hopper_candidates(
    head_dim: int, v_dim: int, causal: bool
) -> Iterator[AttentionBackwardConfig]:
    yield _choose_hopper(head_dim, v_dim, causal)


def _choose_mma(head_dim: int, v_dim: int) -> AttentionBackwardConfig:
    return AttentionBackwardConfig(64, 2, 64, 2)


def _mma_candidates(head_dim: int, v_dim: int) -> Iterator[AttentionBackwardConfig]:
    yield _choose_mma(head_dim, v_dim)
