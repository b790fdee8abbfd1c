"""Which queries a block of an attention kernel takes, and which keys they see."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallasbench.kernels.attention.online_softmax import hide
from pallasbench.kernels.device import current_device

# The most K and V that heads which run together may have: half of the smallest L2.
_SHARED_L2_BYTES = 20 * 2**20


class Tile(NamedTuple):
    """Some queries of one head. Of its `steps` blocks of keys, the first `clear` need no mask."""

    batch: jax.Array
    head: jax.Array
    first_row: jax.Array
    steps: Any
    clear: Any


@dataclass(frozen=True)
class Tiling:
    """Attention over (B, S, H, D), in tiles of `rows` queries and steps of `keys` keys."""

    q_shape: tuple[int, ...]
    kv_length: int
    causal: bool
    rows: int
    keys: int

    @property
    def tiles(self) -> int:
        batches, q_length, heads, _ = self.q_shape
        return batches * heads * pl.cdiv(q_length, self.rows)

    @property
    def masked(self) -> bool:
        return self.causal or self.kv_length % self.keys != 0

    def blocks(self, persistent: bool) -> int:
        return min(self.tiles, current_device().sms) if persistent else self.tiles

    def locate(self, index: jax.Array, *, slide_back: bool = False) -> Tile:
        """A ragged last tile hangs over the end, unless it is to `slide_back` inside."""
        _, q_length, heads, _ = self.q_shape
        positions, together = pl.cdiv(q_length, self.rows), self._heads_together()
        group, within = _divmod(index, positions * together)
        from_last, member = _divmod(within, together)
        batch, head = _divmod(group * together + member, heads)
        first_row = (positions - 1 - from_last) * self.rows
        if slide_back and q_length % self.rows:
            first_row = jnp.minimum(first_row, q_length - self.rows)
        if not self.causal:
            steps = pl.cdiv(self.kv_length, self.keys)
            return Tile(batch, head, first_row, steps, self.kv_length // self.keys)
        diagonal = first_row + self.kv_length - q_length
        seen = jnp.minimum(diagonal + self.rows, self.kv_length)
        steps, clear = (_divmod(n, self.keys)[0] for n in (seen + self.keys - 1, diagonal + 1))
        return Tile(batch, head, first_row, steps, clear)

    def mask(self, scores: jax.Array, first_row: Any, first_key: Any, layout: Any) -> jax.Array:
        """Hides the keys that lie beyond the diagonal, or beyond the end."""
        if not self.causal:
            return hide(scores, layout, lambda _: self.kv_length - 1 - first_key)
        diagonal = first_row + self.kv_length - self.q_shape[1] - first_key
        return hide(scores, layout, lambda row: row + diagonal)

    def _heads_together(self) -> int:
        """Blocks that run together share a head's K and V in L2.

        Causal tiles go from longest to shortest, across as many heads as L2 can serve, so that the
        last tiles to start are short ones.
        """
        batches, _, heads, head_dim = self.q_shape
        most = _SHARED_L2_BYTES // (4 * self.kv_length * head_dim) if self.causal else 1
        return max(n for n in range(1, max(most, 1) + 1) if batches * heads % n == 0)


def _divmod(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))
