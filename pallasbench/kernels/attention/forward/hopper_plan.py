"""How Hopper's attention kernel shares out a tile's rows, and its shared memory and registers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels._ring import Ring
from pallasbench.kernels.attention.configs import AttentionConfig
from pallasbench.kernels.attention.scoring import Scoring
from pallasbench.kernels.attention.tiles import Tiling
from pallasbench.kernels.device import SWIZZLED, current_device, swizzled

ROWS = 64  # Query rows a consumer.
STRIP = 64  # Columns of the output that one copy takes.
_BARRIER_BYTES = 1024


class Buffers(NamedTuple):
    q: Any
    k: Any
    v: Any  # One for each of `Plan.v_parts`.
    out: Any  # None if the output leaves through Q's buffer.
    lse: Any


@dataclass(frozen=True)
class Plan:
    """A tile is `span` queries of each of `packed_heads` heads, one head after another.

    Its rows are dealt out, 64 at a time, to the consumers of all the blocks in a cluster.
    """

    config: AttentionConfig
    q_shape: tuple[int, ...]
    v_shape: tuple[int, ...]
    with_lse: bool

    def __post_init__(self) -> None:
        config, head_dim, value_dim = self.config, self.q_shape[3], self.v_shape[3]
        where, got = "on Hopper, attention needs", f"got {config}"
        if config.rows not in (128, 192) or config.cluster not in (1, 2):
            raise Unsupported(f"{where} 128 or 192 rows, and a cluster of 1 or 2; {got}")
        # A thread holds half a row each of the scores and the sums, and the weights in pairs.
        most = min((self.registers[1] - 32 - value_dim // 2) * 4 // 3 // 16 * 16, 176)
        if config.keys not in range(64, most + 1, 16):
            limit = f"from 64 to {most}" if most >= 64 else "and fewer rows"
            raise Unsupported(f"{where} keys to be a multiple of 16, {limit}; {got}")
        if config.polynomial_keys not in range(0, min(config.keys, 65), 8):
            raise Unsupported(
                f"{where} polynomial_keys to be a multiple of 8, up to 64 and below keys; {got}"
            )
        group, packed = self.q_shape[2] // self.v_shape[2], config.packed_heads
        if packed < 1 or group % packed or (self.span % ROWS and self.span not in (8, 16, 32)):
            raise Unsupported(
                f"{where} packed_heads to divide a group of {group} heads, and to leave each "
                f"8, 16, 32 or a multiple of 64 rows; {got}"
            )
        too_full = self._spare_bytes < 0 or (head_dim != value_dim and not self.strips)
        if min(config.k_stages, config.v_stages) < 2 or too_full:
            raise Unsupported(
                f"{where} 2 stages or more each of K and V, which fit shared memory; {got}"
            )

    @property
    def consumers(self) -> int:
        return self.config.rows // ROWS

    @property
    def registers(self) -> tuple[int, int]:
        """Of a producer's thread, and of a consumer's."""
        return (24, 240) if self.consumers == 2 else (32, 160)

    @property
    def cluster_axis(self) -> str | None:
        return "cluster" if self.config.cluster > 1 else None

    @property
    def span(self) -> int:
        rows, odd = divmod(self.config.rows * self.config.cluster, self.config.packed_heads)
        return -1 if odd else rows

    @property
    def run(self) -> int:
        """How many of a consumer's rows in succession are of one head."""
        return min(self.span, ROWS)

    @property
    def v_parts(self) -> list[tuple[slice, int]]:
        """The keys of each buffer of V, and its swizzle.

        Mosaic's wgmma sums over a whole number of swizzle widths, so the keys beyond a multiple of
        64 have a narrower buffer of their own.
        """
        keys = self.config.keys
        whole = keys // 64 * 64
        rest = [(slice(whole, keys), 32 if keys % 32 else 64)] if whole < keys else []
        return [(slice(0, whole), 128), *rest]

    @property
    def strips(self) -> int:
        """How many strips of the output each consumer has room to stage."""
        return min(self._spare_bytes // (self.config.rows * STRIP * 2), self.v_shape[3] // STRIP)

    @property
    def q_slots(self) -> int:
        """One for each consumer, and where there is room, as many for the next tile."""
        wanted = self.config.rows * (self.q_shape[3] + self.v_shape[3]) * 2
        return self.consumers * (2 if self.config.persistent and self._spare_bytes >= wanted else 1)

    def tiling(self, scoring: Scoring) -> Tiling:
        """Its heads are packs of heads."""
        batches, queries, heads, head_dim = self.q_shape
        packs = (batches, queries, heads // self.config.packed_heads, head_dim)
        k_shape = (*self.v_shape[:3], head_dim)
        return Tiling(packs, k_shape, self.span, self.config.keys, scoring.causal, scoring.window)

    def place(self, consumer: Any) -> tuple[Any, Any]:
        """The head and the query at which this block's consumer starts, within a tile."""
        rank = lax.axis_index("cluster") * self.consumers if self.cluster_axis else 0
        row = jnp.int32(rank + consumer) * ROWS
        if self.config.packed_heads == 1:
            return 0, row
        return lax.div(row, jnp.int32(self.span)), lax.rem(row, jnp.int32(self.span))

    def runs(self, consumer: Any, pack: Any, first_row: Any) -> Iterator[tuple[int, Any, Any]]:
        """For each run of a consumer's rows: where it is among them, its head and its query."""
        head, row = self.place(consumer)
        head += pack * self.config.packed_heads
        for i in range(ROWS // self.run):
            yield i * self.run, head + i, pl.multiple_of(first_row + row, 8)

    def buffers(self, dtype: Any) -> Buffers:
        config, head_dim, value_dim = self.config, self.q_shape[3], self.v_shape[3]

        def values(keys: slice, swizzle: int) -> Any:
            shape = config.v_stages, keys.stop - keys.start, value_dim
            return plgpu.SMEM(shape, dtype, transforms=swizzled(dtype, swizzle))

        staging = self.consumers, self.strips, ROWS, STRIP
        return Buffers(
            plgpu.SMEM((self.q_slots, ROWS, head_dim), dtype, transforms=SWIZZLED),
            plgpu.SMEM((config.k_stages, config.keys, head_dim), dtype, transforms=SWIZZLED),
            [values(*part) for part in self.v_parts],
            # Only without tiling can a copy start on any row.
            plgpu.SMEM(staging, dtype, transforms=SWIZZLED[1:]) if self.strips else None,
            plgpu.SMEM(self._lse_shape, jnp.float32) if self.with_lse else None,
        )

    def rings(self) -> list[Any]:
        """The barriers of Q, K and V."""
        config, readers = self.config, self.consumers
        return [
            Ring.barriers(self.q_slots, ROWS // self.run, consumers=1),
            Ring.barriers(config.k_stages, 1, self.cluster_axis, readers),
            Ring.barriers(config.v_stages, len(self.v_parts), self.cluster_axis, readers),
        ]

    @property
    def _lse_shape(self) -> tuple[int, int, int]:
        return self.consumers, ROWS // self.run, 2 * ROWS

    @property
    def _spare_bytes(self) -> int:
        """What is left by K, V, one tile of Q and lse."""
        config, head_dim, value_dim = self.config, self.q_shape[3], self.v_shape[3]
        stages = config.keys * (config.k_stages * head_dim + config.v_stages * value_dim)
        lse = self.with_lse * pl.cdiv(math.prod(self._lse_shape), 256) * 1024
        used = 2 * (config.rows * head_dim + stages) + lse + _BARRIER_BYTES
        return int(current_device().smem_bytes - used)
