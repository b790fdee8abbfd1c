"""The configurations of the kernels that read a KV cache."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from jax.experimental import pallas as pl

from pallasbench.kernels.attention.mla_tiles import ROWS, STEP_KEYS, Bands
from pallasbench.kernels.attention.packing import Packing
from pallasbench.kernels.device import current_device

_STEP_VALUES = 8192  # Of K, and as many of V: 32 KiB a step.
_RESERVED_BYTES = 1024  # The shared memory that CUDA takes for each block.
_SPLIT_STEPS = 5  # An estimate, in MLA's steps, of the time to write and combine partial outputs.


@dataclass(frozen=True)
class DecodeConfig:
    """How `decode_attention` and `paged_attention` run.

    Attributes:
        keys: Keys a step: 32, 64 or 128.
        stages: The steps of K and V that shared memory holds at once.
        shares: Equal parts into which the whole batch's keys are cut. Each takes a block for each
            KV head.
    """

    keys: int
    stages: int
    shares: int

    @classmethod
    def choose(cls, q: Any, k: Any, _: Any = None, *tables: Any) -> "DecodeConfig":
        """Two blocks to an SM, so that one's arithmetic covers the other's waits."""
        keys = min(_STEP_VALUES // q.shape[-1], _most_keys(k, tables))
        if Packing.of(q, k).rows == 64:  # Each warp then holds all of a step's scores.
            keys = 32
        return cls._filling(q, k, tables, keys, blocks_per_sm=2)

    @classmethod
    def candidates(cls, q: Any, k: Any, _: Any = None, *tables: Any) -> Iterator["DecodeConfig"]:
        found = [cls.choose(q, k, None, *tables)]
        for keys, blocks_per_sm in itertools.product((32, 64, 128), (1, 2, 3)):
            if keys <= _most_keys(k, tables):
                fullest = cls._filling(q, k, tables, keys, blocks_per_sm)
                found += [fullest, replace(fullest, stages=2)]
        yield from dict.fromkeys(found)

    @classmethod
    def _filling(cls, q: Any, k: Any, tables: Any, keys: int, blocks_per_sm: int) -> "DecodeConfig":
        """One wave of blocks, with as many stages as fit. Steps shrink until two stages do."""
        device, packing = current_device(), Packing.of(q, k)
        room = (device.smem_bytes + _RESERVED_BYTES) // blocks_per_sm - _RESERVED_BYTES
        while keys > 32 and packing.smem_bytes(keys, 2) > room:
            keys //= 2
        stages = max((n for n in range(2, 7) if packing.smem_bytes(keys, n) <= room), default=2)
        shares, sequences = max(1, blocks_per_sm * device.sms // packing.tiles), q.shape[0]
        if all(table is None for table in tables):
            # If shares of whole sequences leave few blocks unused, there is nothing to combine.
            whole = pl.cdiv(sequences, pl.cdiv(sequences, shares))
            if whole >= 0.9 * shares and sequences % whole == 0:
                shares = whole
        return cls(keys, stages, shares)


def _most_keys(k: Any, tables: Any) -> int:
    """A step may span pages, but must fit in a dense cache."""
    return 128 if len(tables) == 2 else 1 << (min(k.shape[1], 128).bit_length() - 1)


@dataclass(frozen=True)
class MlaConfig:
    """How `mla_attention` runs.

    Attributes:
        cluster: Blocks of 64 rows that share K and V by multicast: 1 or 2.
        split: Cuts the keys into an equal share for each cluster, and combines the results.
        prefetch: Brings the next step's keys into L2 before shared memory has room for them.
        ping_pong: The consumers take turns at the tensor cores.
    """

    cluster: int
    split: bool
    prefetch: bool
    ping_pong: bool = True

    @classmethod
    def choose(cls, q: Any, k: Any, *_: Any) -> "MlaConfig":
        tiles = pl.cdiv(q.shape[1] * q.shape[2], ROWS)
        cluster = 2 if tiles % 2 == 0 or tiles > 32 else 1
        bands = Bands(*q.shape[:3], k.shape[1], cluster, split=False)
        shares, mean_keys = bands.shares, bands.keys - min(bands.queries, bands.keys) // 2
        whole = pl.cdiv(shares.sequences, shares.shares) * pl.cdiv(mean_keys, STEP_KEYS)
        split = shares.size + _SPLIT_STEPS < 0.95 * whole
        # With many bands to a batch, all but the first find its keys in L2 already.
        return cls(cluster, split, prefetch=bands.per_batch <= 8)

    @classmethod
    def candidates(cls, q: Any, k: Any, *_: Any) -> Iterator["MlaConfig"]:
        chosen, flags = cls.choose(q, k), (True, False)
        clusters = (1, 2) if q.shape[1] * q.shape[2] > ROWS else (1,)
        # In prefill, the partial outputs of a split would be twice the size of the output.
        splits = flags if chosen.split or chosen.prefetch else (False,)
        yield from itertools.starmap(cls, itertools.product(clusters, splits, flags, flags))
