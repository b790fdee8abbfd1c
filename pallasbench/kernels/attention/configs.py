"""The attention kernels' configurations: what is chosen on each GPU, and what is worth trying."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pallasbench.kernels.device import current_device

_FLAGS = (True, False)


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
    def choose(cls, q: Any, k: Any = None, v: Any = None, **keywords: Any) -> "AttentionConfig":
        """Takes the kernel's operands and keywords. K and V are like Q unless they are given."""
        return next(_search(q, k, v, **keywords))

    @classmethod
    def candidates(
        cls, q: Any, k: Any = None, v: Any = None, **keywords: Any
    ) -> Iterator["AttentionConfig"]:
        return iter(dict.fromkeys(_search(q, k, v, **keywords)))


class _Problem(NamedTuple):
    q_shape: tuple[int, ...]
    k_shape: tuple[int, ...]
    v_shape: tuple[int, ...]
    causal: bool
    window: int | None
    softcap: float | None


def _search(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> Iterator[AttentionConfig]:
    """The heuristic's choice, and then what else is worth trying."""
    k = q if k is None else k
    problem = _Problem(q.shape, k.shape, (k if v is None else v).shape, causal, window, softcap)
    return {8: _on_ampere, 10: _on_blackwell}.get(current_device().major, _on_hopper)(problem)


def _on_ampere(problem: _Problem) -> Iterator[AttentionConfig]:
    # Stages and keys. First come the most keys that do not spill, and the most stages that leave an
    # SM eight warps.
    choices = {
        64: ((2, 64), (1, 64), (1, 96), (2, 96), (1, 128), (2, 128)),
        128: ((1, 48), (1, 32), (2, 32), (2, 48), (1, 64), (2, 64)),
        192: ((1, 48), (1, 32), (2, 32), (1, 64), (2, 48)),
        256: ((1, 64), (1, 96), (2, 48), (2, 32)),
    }
    if problem.softcap and problem.v_shape[-1] == 128:  # The tanh takes the last registers.
        yield AttentionConfig(1, 1, False, False, keys=32)
    for stages, keys in choices[problem.q_shape[-1]]:
        yield AttentionConfig(stages, stages, False, False, keys)


def _on_blackwell(problem: _Problem) -> Iterator[AttentionConfig]:
    # Causal tiles differ in length, and are left to the hardware's scheduler to balance.
    stages = 2 if problem.q_shape[-1] > 64 else 3
    # The special-function unit has time for every exponential at D = 256, and a cap adds a tanh.
    keys = 64 if problem.softcap else 0 if problem.v_shape[-1] > 128 else 32
    yield (chosen := AttentionConfig(stages, stages, True, not problem.causal, 128, keys))
    for persistent, keys in itertools.product(_FLAGS, (0, 16, 32, 48, 64)):
        yield replace(chosen, persistent=persistent, polynomial_keys=keys)


def _on_hopper(problem: _Problem) -> Iterator[AttentionConfig]:
    # K is released only after the softmax, so it gets the odd stage.
    stages = 2 if problem.q_shape[-1] > 64 else 3
    yield (chosen := AttentionConfig(stages + 1, stages, True, not problem.causal))
    for stages, turns, persistent in itertools.product((chosen.k_stages, 2), _FLAGS, _FLAGS):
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
