"""How a decoding step's query heads become the rows of tiles."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallasbench.kernels.attention.split_kv import quotient


@dataclass(frozen=True)
class Packing:
    """A tile holds the `group` of query heads that share a KV head, or a part of a large one."""

    kv_heads: int
    group: int
    head_dim: int

    @classmethod
    def of(cls, q: Any, k: Any) -> "Packing":
        return cls(k.shape[2], q.shape[-2] // k.shape[2], q.shape[-1])

    @property
    def tiles_per_group(self) -> int:
        """Unless four warps can share out its heads to move them, a tile of 64 rows spills."""
        fewest = pl.cdiv(self.group, 64)
        return fewest if self.group % (4 * fewest) == 0 else pl.cdiv(self.group, 32)

    @property
    def tiles(self) -> int:
        return self.kv_heads * self.tiles_per_group

    @property
    def heads(self) -> int:
        return pl.cdiv(self.group, self.tiles_per_group)

    @property
    def rows(self) -> int:
        return max(16, pl.next_power_of_2(self.heads))

    def kv_head(self, tile: jax.Array) -> jax.Array:
        return quotient(tile, self.tiles_per_group)

    def with_heads(self, tile: jax.Array, action: Callable[[Any], None]) -> None:
        """Calls `action` on the slice of a tile's query heads. A group's last may be shorter."""
        within = (tile - self.kv_head(tile) * self.tiles_per_group) * self.heads
        first = self.kv_head(tile) * self.group + within
        whole, short = (
            functools.partial(action, pl.ds(first, count))
            for count in (self.heads, self.group % self.heads)
        )
        if self.group % self.heads:
            lax.cond(within + self.heads <= self.group, whole, short)
        else:
            whole()

    def smem_bytes(self, keys: int, stages: int) -> int:
        """K and V; the output and the weights; and 5 KiB for reductions, barriers and alignment."""
        staging = self.rows * (4 * self.head_dim + 2 * keys)
        return 4 * stages * keys * self.head_dim + staging + 5 * 1024
