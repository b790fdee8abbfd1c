"""How attention's backward pass runs: what is chosen on each GPU, and what is worth trying."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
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
    """The longest steps that do not spill, and the most stages that leave an SM two blocks."""
    if current_device().major == 8:  # Above 128, only steps of 16 would leave room for two.
        sizes = {64: (32, 2, 32, 2), 128: (32, 1, 64, 1), 192: (32, 1, 32, 1), 256: (32, 2, 32, 2)}
    else:
        sizes = {64: (32, 2, 32, 2), 128: (32, 2, 64, 2), 192: (64, 1, 32, 2), 256: (32, 1, 32, 1)}
    return AttentionBackwardConfig(*sizes[head_dim])


def _mma_candidates(head_dim: int, v_dim: int) -> Iterator[AttentionBackwardConfig]:
    """The two kernels' times add up, so each is varied with the other as chosen."""
    chosen = _choose_mma(head_dim, v_dim)
    steps = [(16, 1), (16, 2), (32, 1), (32, 2), (64, 1)] + [(64, 2)] * (head_dim <= 128)
    for_dq = [replace(chosen, dq_keys=keys, dq_stages=stages) for keys, stages in steps]
    for_dkv = [replace(chosen, dkv_queries=queries, dkv_stages=stages) for queries, stages in steps]
    yield from dict.fromkeys(for_dq + for_dkv)
