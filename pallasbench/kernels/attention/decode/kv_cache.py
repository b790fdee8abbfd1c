"""A block's way through a dense or paged KV cache, and the ring of slots that it fetches into."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels.attention.ampere_scores import fetch
from pallasbench.kernels.attention.decode.split_kv import quotient


class Cursor(NamedTuple):
    """A step of a sequence, and that sequence's length."""

    sequence: jax.Array
    step: jax.Array
    length: jax.Array


class Run(NamedTuple):
    """Where some consecutive keys start. In a dense cache, each sequence is one page."""

    page: jax.Array
    row: jax.Array


@dataclass(frozen=True)
class Cache:
    """Sequences in (pages, page_size, ...) arrays, in steps of `keys`.

    `lengths` and `table` are references inside a kernel. Without the former every sequence is
    full, and without the latter the cache is dense.
    """

    sequences: int
    pages: int
    page_size: int
    keys: int
    lengths: Any = None
    table: Any = None

    @property
    def capacity(self) -> int:
        return self.page_size * (1 if self.table is None else self.table.shape[1])

    @property
    def run_keys(self) -> int:
        return min(self.keys, self.page_size)

    @property
    def ragged(self) -> bool:
        return self.lengths is not None or self.capacity % self.keys != 0

    def length(self, sequence: Any) -> jax.Array:
        if self.lengths is None:
            return jnp.int32(self.capacity)
        return jnp.clip(self.lengths[sequence], 0, self.capacity)

    def steps(self, length: jax.Array) -> jax.Array:
        return quotient(length + self.keys - 1, self.keys)

    def after(self, cursor: Cursor, steps: Any) -> Cursor:
        """`steps` may reach the end of the sequence, but not pass it. Empty ones are skipped."""

        def spent(at: Cursor) -> jax.Array:
            return (at.step * self.keys >= at.length) & (at.sequence < self.sequences - 1)

        def following(at: Cursor) -> Cursor:
            return Cursor(at.sequence + 1, jnp.int32(0), self.length(at.sequence + 1))

        return lax.while_loop(spent, following, cursor._replace(step=cursor.step + steps))

    def first_key(self, step: jax.Array) -> jax.Array:
        """cp.async clips nothing, so a step that would leave a dense cache slides back."""
        if self.table is None and self.capacity % self.keys:
            return jnp.minimum(step * self.keys, self.capacity - self.keys)
        return step * self.keys

    def runs(self, cursor: Cursor) -> list[Run]:
        """Where a step's keys lie. Its pages beyond the sequence's last repeat that one."""
        first = self.first_key(cursor.step)
        if self.table is None:
            return [Run(cursor.sequence, first)]
        entry, last = (
            quotient(jnp.maximum(n, 0), self.page_size) for n in (first, cursor.length - 1)
        )
        row = first - entry * self.page_size
        entries = (jnp.minimum(entry + i, last) for i in range(self.keys // self.run_keys))
        return [
            Run(jnp.clip(self.table[cursor.sequence, i], 0, self.pages - 1), row) for i in entries
        ]


@dataclass(frozen=True)
class Stream:
    """K and V of one head, on their way to the warpgroup that asked for them.

    With `barriers`, they come by TMA; without, by cp.async. A `turn` counts a block's steps, of
    which there are `count`.
    """

    cache: Cache
    gmems: tuple[Any, Any]
    smems: tuple[Any, Any]
    barriers: Any
    columns: Any
    count: jax.Array

    @property
    def stages(self) -> int:
        return int(self.smems[0].shape[0])

    def slot(self, turn: Any) -> jax.Array:
        return lax.rem(jnp.int32(turn), jnp.int32(self.stages))

    def request(self, turn: Any, runs: list[Run]) -> None:
        slot, keys = self.slot(turn), self.cache.run_keys

        @pl.when(turn < self.count)
        def _() -> None:
            if self.barriers is not None:  # TMA must not overtake the plain loads of this slot.
                plgpu.commit_smem()
            for gmem, smem in zip(self.gmems, self.smems, strict=True):
                for i, run in enumerate(runs):
                    source = gmem.at[run.page, pl.ds(run.row, keys), self.columns]
                    destination = smem.at[slot, pl.ds(i * keys, keys)]
                    if self.barriers is None:
                        fetch(source, destination)
                    else:
                        plgpu.copy_gmem_to_smem(source, destination, self.barriers.at[slot])

    def wait(self, turn: jax.Array) -> tuple[Any, Any]:
        slot = self.slot(turn)
        if self.barriers is None:
            later = (self.stages - 1) * 2 * self.cache.keys // self.cache.run_keys
            lax.cond(
                turn + self.stages <= self.count,
                lambda: plgpu.wait_gmem_to_smem(later),
                lambda: plgpu.wait_gmem_to_smem(0),
            )
        else:
            plgpu.barrier_wait(self.barriers.at[slot])
        return self.smems[0].at[slot], self.smems[1].at[slot]
