"""The attention kernels' configurations: what is chosen on each GPU, and what is worth trying."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pallasbench.kernels.device import current_device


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


@dataclass(frozen=True)
class QkSoftmaxConfig:
    """How `qk_softmax` runs.

    Attributes:
        stages: The blocks of K that shared memory holds at once.
        stagger: Half of the SMs run a pass behind, so that some are always writing. Not on Ampere.
        polynomial_keys: Keys in every 128 whose exponential comes from a polynomial. Not on Ampere.
    """

    stages: int
    stagger: bool = False
    polynomial_keys: int = 0

    @classmethod
    def choose(cls, q: Any, *_: Any) -> "QkSoftmaxConfig":
        if (major := current_device().major) == 8:
            return cls(stages=2 if q.shape[-1] > 64 else 3)  # An SM then holds two blocks.
        # Exponentials would take a B200 longer than its stores do.
        return cls(stages=3, stagger=True, polynomial_keys=32 if major == 10 else 0)

    @classmethod
    def candidates(cls, q: Any, *_: Any) -> Iterator["QkSoftmaxConfig"]:
        chosen, major = cls.choose(q), current_device().major
        if major == 8:
            yield from (cls(stages) for stages in (2, 3, 4, 5))
            return
        shares = (0, 16, 32, 48, 64) if major == 10 else (0, 16)
        for stagger, keys in itertools.product((True, False), shares):
            yield replace(chosen, stagger=stagger, polynomial_keys=keys)
