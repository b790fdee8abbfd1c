"""Which rows and keys each block of the MLA kernel takes.

All heads share the one KV head, so a batch's queries are simply rows: row r is head `r % H` at
position `r // H`. A cluster takes a band of rows, `ROWS` for each of its blocks.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallasbench.kernels.attention.decode.split_kv import EvenShares, quotient
from pallasbench.kernels.device import current_device

ROWS = 64
KEYS = 64  # For each of the two consumers, in one step.
STEP_KEYS = 2 * KEYS


class Piece(NamedTuple):
    """A band's steps from `first` up to `end`. There is always one, even if it sees no key."""

    batch: jax.Array
    first_row: jax.Array
    first: Any
    end: jax.Array
    slot: jax.Array


@dataclass(frozen=True)
class Bands:
    """With `split`, each cluster takes one share of all steps. Without, it takes whole bands."""

    batches: int
    queries: int
    heads: int
    keys: int
    cluster: int
    split: bool

    @classmethod
    def of(cls, q: Any, k: Any, cluster: int, split: bool) -> "Bands":
        return cls(q.shape[0], q.shape[1], q.shape[2], k.shape[1], cluster, split)

    @property
    def rows(self) -> int:
        return ROWS * self.cluster

    @property
    def per_batch(self) -> int:
        return pl.cdiv(self.queries * self.heads, self.rows)

    @property
    def shares(self) -> EvenShares:
        """In split-KV's terms, a band is a sequence."""
        steps, room = pl.cdiv(self.keys, STEP_KEYS), current_device().sms // self.cluster
        return EvenShares(self.batches * self.per_batch, steps, room)

    @property
    def clusters(self) -> int:
        shares = self.shares
        if self.split:
            return pl.cdiv(shares.sequences * shares.steps, shares.size)
        return min(shares.sequences, shares.shares)

    def turns(self, cluster: Any) -> jax.Array:
        """How many pieces a cluster takes."""
        if self.split:
            _, step, count = self.shares.start(cluster)
            return quotient(step + count + self.shares.steps - 1, self.shares.steps)
        return quotient(self.shares.sequences - cluster + self.clusters - 1, self.clusters)

    def locate(self, cluster: Any, turn: Any) -> Piece:
        steps = self.shares.steps
        if self.split:
            band, step, count = self.shares.start(cluster)
            band, step = band + turn, step - turn * steps
            first, end = jnp.maximum(step, 0), jnp.minimum(step + count, steps)
        else:
            band, first, end = cluster + turn * self.clusters, 0, steps
        batch = quotient(band, self.per_batch)
        index = band - batch * self.per_batch
        if not self.split:  # Longest first, and a batch at a time, so that L2 holds its keys.
            index = self.per_batch - 1 - index
        last_key = self.last_key((index + 1) * self.rows - 1)
        needed = quotient(jnp.maximum(last_key, 0), STEP_KEYS) + 1
        end = jnp.maximum(jnp.minimum(end, needed), first + 1)
        return Piece(batch, index * self.rows, first, end, band + cluster)

    def last_key(self, row: Any) -> jax.Array:
        """The last key that a row sees, which is negative if it sees none."""
        return quotient(row, self.heads) + (self.keys - self.queries)
