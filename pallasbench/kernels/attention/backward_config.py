"""How attention's backward pass runs: what is chosen on each GPU, and what is worth trying."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pallasbench.errors import Unsupported
from pallasbench.kernels.device import current_device

_WIDTHS = ((64, 64), (128, 128), (192, 128), (256, 256))  # Of Q and K, and of V.


@dataclass(frozen=True)
class AttentionBackwardConfig:
    """How `flash_attention_backward` runs: a dQ kernel over keys, then a dK/dV one over queries.

    Attributes:
        dq_keys: Keys in a step of the dQ kernel.
        dq_stages: The steps of K and V that its shared memory holds at once. On Hopper, V has one
            fewer if they would not fit.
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
        cls, dout: Any, q: Any, k: Any, *_: Any, causal: bool = False, **__: Any
    ) -> "AttentionBackwardConfig":
        require_widths(q.shape[-1], dout.shape[-1])
        if current_device().major == 9:
            return _choose_hopper(q.shape, k.shape, causal)
        return _choose_mma(q.shape[-1], dout.shape[-1])

    @classmethod
    def candidates(
        cls, dout: Any, q: Any, k: Any, *_: Any, causal: bool = False, **__: Any
    ) -> Iterator["AttentionBackwardConfig"]:
        chosen = cls.choose(dout, q, k, causal=causal)
        if current_device().major == 9:
            return _hopper_candidates(chosen, q.shape[-1])
        return _mma_candidates(q.shape[-1], dout.shape[-1])


def require_widths(head_dim: int, v_dim: int) -> None:
    if (head_dim, v_dim) not in _WIDTHS:
        raise Unsupported(
            f"flash_attention_backward needs (D, Dv) to be one of {_WIDTHS}; "
            f"got {(head_dim, v_dim)}"
        )


def _choose_hopper(
    q_shape: tuple[int, ...], k_shape: tuple[int, ...], causal: bool
) -> AttentionBackwardConfig:
    """The longest steps that do not spill."""
    head_dim = q_shape[-1]
    sizes = {64: (128, 4, 128, 4), 128: (128, 2, 64, 3), 192: (64, 2, 64, 2), 256: (64, 2, 64, 2)}
    config = AttentionBackwardConfig(*sizes[head_dim], ping_pong=True)
    if head_dim in (128, 192) and k_shape[1] > 4096:
        # A third stage takes the place of dQ's own buffer, which matters less as tiles lengthen.
        config = replace(config, dq_stages=3)

    def fills_its_rounds(shape: tuple[int, ...], rows: int) -> bool:
        rounds = math.prod(shape[:-1]) / (2 * rows * current_device().sms)
        return math.ceil(rounds) <= 1.05 * rounds

    # Persistent causal blocks take two tiles a round, and a last round may leave SMs idle.
    even = fills_its_rounds(q_shape, 128) and fills_its_rounds(
        k_shape, 64 if head_dim > 128 else 128
    )
    return replace(config, persistent=even or not causal)


def _hopper_candidates(
    chosen: AttentionBackwardConfig, head_dim: int
) -> Iterator[AttentionBackwardConfig]:
    """One change at a time."""
    dq = {64: [(128, 2), (64, 4)], 128: [(128, 2), (128, 3), (64, 4)], 192: [(64, 2), (64, 3)]}
    dkv = {64: [(128, 2), (64, 4)], 128: [(64, 2), (64, 4)], 192: [(64, 3), (64, 4)]}
    changes: list[dict[str, Any]] = [
        {},
        {"ping_pong": False},
        {"persistent": not chosen.persistent},
        *({"dq_keys": keys, "dq_stages": stages} for keys, stages in dq.get(head_dim, [])),
        *({"dkv_queries": rows, "dkv_stages": stages} for rows, stages in dkv.get(head_dim, [])),
    ]
    yield from dict.fromkeys(replace(chosen, **change) for change in changes)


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
