"""The Hopper matmul family: a persistent, warp-specialised kernel, handed an epilogue.

One warpgroup feeds a ring of shared-memory stages by TMA. Two others each multiply half the tile's
rows with wgmma. Two blocks form a cluster along M and share each B tile by multicast.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels import activations
from pallasbench.kernels._ring import (
    CONSUMER_REGISTERS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    Ring,
    tiles_of_this_block,
)
from pallasbench.kernels.device import (
    HALF_DTYPES,
    SWIZZLED,
    current_device,
    require_dtype,
    require_hopper,
)

WGMMA_M = 64
TILE_M = CONSUMERS * WGMMA_M
TILE_K = 64  # One 128-byte swizzle row.
STORE_N = 64  # The output leaves in strips this wide, through two buffers a consumer.
STORE_BYTES = CONSUMERS * 2 * WGMMA_M * STORE_N * 2
BARRIER_BYTES = 1024


@dataclass(frozen=True)
class MatmulConfig:
    """A block computes 128 x `tile_n`. Tiles are visited in bands `band` clusters high."""

    tile_n: int
    stages: int
    cluster: int
    band: int

    @classmethod
    def choose(cls, a: Any, b: Any) -> "MatmulConfig":
        device = current_device()
        m_tiles, n = pl.cdiv(a.shape[0], TILE_M), b.shape[-1]
        # The widest wgmma reads the least shared memory per FLOP; narrow it only to fill the chip.
        fills = (t for t in (256, 128) if n >= t and m_tiles * pl.cdiv(n, t) > device.sms // 2)
        tile_n = next(fills, 64)
        cluster = 2 if m_tiles % 2 == 0 else 1
        # Bands of 2,048 rows make one wave of tiles about square, which minimises its L2 misses.
        return cls(tile_n, _most_stages(tile_n), cluster, band=2048 // (TILE_M * cluster))


def matmul(
    a: jax.Array,
    b: jax.Array,
    *,
    epilogue: Callable[[jax.Array], jax.Array] | None = None,
    config: MatmulConfig | None = None,
) -> jax.Array:
    """`epilogue(a @ b)` for (M, K) by (K, N). The epilogue is elementwise, on the f32 sums."""
    _validate_operands(a, b)
    config = config or MatmulConfig.choose(a, b)
    _validate_config(config, b.shape[1])
    (m, k), n, tile_n = a.shape, b.shape[1], config.tile_n
    k_steps = k // TILE_K
    tile_grid = (pl.cdiv(m, TILE_M * config.cluster), pl.cdiv(n, tile_n))
    tiles = tile_grid[0] * tile_grid[1]
    clusters = min(tiles, current_device().sms // config.cluster)
    cluster_axis = "cluster" if config.cluster > 1 else None

    def matmul_body(
        a_gmem: Any, b_gmem: Any, out_gmem: Any, a_smem: Any, b_smem: Any, out_smem: Any, bars: Any
    ) -> None:
        ring = Ring(*bars)
        warpgroup = lax.axis_index("warpgroup")
        my_tiles = tiles_of_this_block(tiles, clusters)

        def origin(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
            tile = lax.axis_index("block") + turn * clusters
            i, j = plgpu.planar_snake(tile, tile_grid, 0, min(config.band, tile_grid[0]))
            return (i * config.cluster + lax.axis_index("cluster")) * TILE_M, j * tile_n

        def load_tile(turn: jax.Array) -> None:
            row, column = origin(turn)

            @pl.loop(0, k_steps)
            def _(i: jax.Array) -> None:
                slot, filled = ring.claim(turn * k_steps + i)
                ks = pl.ds(i * TILE_K, TILE_K)
                plgpu.copy_gmem_to_smem(a_gmem.at[pl.ds(row, TILE_M), ks], a_smem.at[slot], filled)
                plgpu.copy_gmem_to_smem(
                    b_gmem.at[ks, pl.ds(column, tile_n)],
                    b_smem.at[slot],
                    filled,
                    collective_axes=cluster_axis,
                )

        def multiply(first_step: jax.Array, acc: Any) -> jax.Array:
            def issue(step: jax.Array) -> None:
                slot = ring.slot(step)
                a_half = a_smem.at[slot, pl.ds(warpgroup * WGMMA_M, WGMMA_M)]
                plgpu.wgmma(acc, a_half, b_smem.at[slot])

            issue(first_step)

            @pl.loop(1, k_steps)
            def _(i: jax.Array) -> None:
                ring.wait(first_step + i)
                issue(first_step + i)
                plgpu.wgmma_wait(1)  # Keeps this step in flight; the one before has finished.
                ring.release(first_step + i - 1)

            sums = acc[...]
            ring.release(first_step + k_steps - 1)
            return sums

        def compute_tile(turn: jax.Array) -> None:
            row, column = origin(turn)
            acc_type = plgpu.ACC((WGMMA_M, tile_n), jnp.float32)
            # With no wait between zeroing and the first wgmma, ptxas folds the one into the other.
            ring.wait(turn * k_steps)
            sums = pl.run_scoped(lambda acc: multiply(turn * k_steps, acc), acc_type)
            rows = pl.ds(row + warpgroup * WGMMA_M, WGMMA_M)
            buffers = min(2, tile_n // STORE_N)
            for index, start in enumerate(range(0, tile_n, STORE_N)):
                strip = sums[:, start : start + STORE_N]
                strip = (epilogue(strip) if epilogue else strip).astype(a.dtype)
                strip_smem = out_smem.at[warpgroup, index % buffers]
                plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
                strip_smem[...] = strip
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(
                    strip_smem, out_gmem.at[rows, pl.ds(column + start, STORE_N)]
                )

        @pl.when(warpgroup == CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            pl.loop(0, my_tiles)(load_tile)
            ring.drain(my_tiles * k_steps)

        @pl.when(warpgroup < CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            pl.loop(0, my_tiles)(compute_tile)
            plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        matmul_body,
        out_type=jax.ShapeDtypeStruct((m, n), a.dtype),
        scratch_types=[
            plgpu.SMEM((config.stages, TILE_M, TILE_K), a.dtype, transforms=SWIZZLED),
            plgpu.SMEM((config.stages, TILE_K, tile_n), a.dtype, transforms=SWIZZLED),
            plgpu.SMEM((CONSUMERS, 2, WGMMA_M, STORE_N), a.dtype, transforms=SWIZZLED),
            Ring.barriers(config.stages, copies=2, cluster_axis=cluster_axis),
        ],
        grid=(clusters,),
        grid_names=("block",),
        cluster=(config.cluster,),
        cluster_names=("cluster",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(a, b)


def matmul_gelu(a: jax.Array, b: jax.Array, *, config: MatmulConfig | None = None) -> jax.Array:
    """gelu(a @ b), with GELU in its tanh form."""
    return matmul(a, b, epilogue=activations.gelu, config=config)


def _most_stages(tile_n: int) -> int:
    stage_bytes = (TILE_M + tile_n) * TILE_K * 2
    return (current_device().smem_bytes - STORE_BYTES - BARRIER_BYTES) // stage_bytes


def _validate_operands(a: jax.Array, b: jax.Array) -> None:
    require_hopper("matmul")
    require_dtype("matmul", HALF_DTYPES, a, b)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0] or 0 in (a.size, b.size):
        raise Unsupported(f"matmul needs (M, K) by (K, N), none 0; got {a.shape} by {b.shape}")
    if a.shape[0] % 8 or b.shape[0] % 64 or b.shape[1] % 64:
        raise Unsupported(
            f"matmul needs M a multiple of 8, and K and N of 64; got {a.shape} by {b.shape}"
        )


def _validate_config(config: MatmulConfig, n: int) -> None:
    if config.tile_n not in (64, 128, 192, 256) or config.cluster not in (1, 2) or config.band < 1:
        raise Unsupported(
            f"matmul needs tile_n 64, 128, 192 or 256, cluster 1 or 2, and band >= 1; got {config}"
        )
    # When N is one strip wide, Mosaic drops the TMA index that would clip the strips beyond it.
    if config.tile_n > n:
        raise Unsupported(f"matmul needs tile_n to be at most N, which is {n}; got {config}")
    if not 2 <= config.stages <= (most := _most_stages(config.tile_n)):
        raise Unsupported(f"matmul has room for 2 to {most} stages; got {config}")
