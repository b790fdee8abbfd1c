"""How Blackwell's attention divides a tile, and the memory and barriers that a block has."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels.attention.configs import AttentionConfig
from pallasbench.kernels.device import SWIZZLED, current_device

ROWS = KEYS = 128  # A consumer's scores in one step.
STRIP = 64  # Columns of the output that are handled at once.


class Signals(NamedTuple):
    """Barriers, one a consumer, in the order in which a step passes them."""

    scored: Any  # Its scores are in the shared buffer.
    taken: Any  # It has read them, and the next may follow.
    weighed: Any  # Its weights are stored, and its output is rescaled.
    summed: Any  # Its P V is done.


class Tmem(NamedTuple):
    scores: Any
    weights: Any
    out: Any

    def weights_of(self, consumer: Any) -> Any:
        return self.weights.at[:, pl.ds(consumer * KEYS, KEYS)]


@dataclass(frozen=True)
class Plan:
    head_dim: int
    v_dim: int
    dtype: Any
    config: AttentionConfig

    @property
    def consumers(self) -> int:
        """Tensor memory has 256 columns for the output."""
        return 1 if self.v_dim > 128 else 2

    @property
    def cluster(self) -> int:
        """Two stages of wide K and V fit shared memory only if a pair of blocks holds half each."""
        return 2 if self.head_dim > 128 else 1

    @property
    def pair(self) -> str | None:
        return "cluster" if self.cluster > 1 else None

    @property
    def tile_rows(self) -> int:
        return self.consumers * self.cluster * ROWS

    @property
    def stage_shapes(self) -> list[tuple[int, int, int]]:
        """Of Q, K and V. A block of a pair has half of the keys of K, and half of V's columns."""
        return [
            (self.consumers, ROWS, self.head_dim),
            (self.config.k_stages, KEYS // self.cluster, self.head_dim),
            (self.config.v_stages, KEYS, self.v_dim // self.cluster),
        ]

    def scratch_types(self) -> list[Any]:
        def tmem(columns: int, dtype: Any = jnp.float32, **packing: Any) -> Any:
            return plgpu.TMEM((ROWS, columns), dtype, collective=bool(self.pair), **packing)

        def ordered(count: int) -> Any:
            return plgpu.Barrier(num_barriers=count, orders_tensor_core=True)

        from_mma = from_consumer = ordered(self.consumers)
        if self.pair:  # The first block issues the MMAs, once it has heard from both.
            from_consumer = plgpu.ClusterBarrier(
                collective_axes=(self.pair,),
                num_barriers=self.consumers,
                orders_tensor_core=True,
                leader_tracked=True,
            )
        return [
            [plgpu.SMEM(shape, self.dtype, transforms=SWIZZLED) for shape in self.stage_shapes],
            plgpu.SMEM((self.consumers, ROWS, STRIP), self.dtype, transforms=SWIZZLED),
            plgpu.SMEM((self.consumers, ROWS), jnp.float32),
            Tmem(
                tmem(KEYS),
                tmem(self.consumers * KEYS, self.dtype, packed=True),
                tmem(self.consumers * self.v_dim),
            ),
            [(plgpu.Barrier(num_barriers=n), ordered(n)) for n, _, _ in self.stage_shapes],
            Signals(from_mma, from_consumer, from_consumer, from_mma),
        ]

    def validate(self, q: jax.Array, k: jax.Array) -> None:
        where, config = "on Blackwell, flash_attention", self.config
        if q.shape[1] % 8 or k.shape[1] % 8:
            raise Unsupported(
                f"{where} needs lengths that are multiples of 8; got q {q.shape}, k {k.shape}"
            )
        shares = range(0, 65, 8)
        if config.keys != KEYS or not config.ping_pong or config.polynomial_keys not in shares:
            raise Unsupported(
                f"{where} needs {KEYS} keys a step, ping_pong, and polynomial_keys a multiple of "
                f"8, up to 64; got {config}"
            )
        q_bytes, k_bytes, v_bytes = (2 * rows * width for _, rows, width in self.stage_shapes)
        free = current_device().smem_bytes - self.consumers * (q_bytes + ROWS * (2 * STRIP + 4))
        wanted = config.k_stages * k_bytes + config.v_stages * v_bytes
        if min(config.k_stages, config.v_stages) < 2 or wanted > free:
            room = 2 + (free - 2 * k_bytes) // v_bytes
            raise Unsupported(
                f"{where} needs 2 stages or more each of K and V, at most {room} in all, within "
                f"{free} bytes; got {wanted} bytes for {config}"
            )
