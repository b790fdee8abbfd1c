"""What Ampere's attention kernels share: Q K^T by mma, and the way into and out of a block."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels.attention.online_softmax import filled

# Every warp reads all of K and V. With 16 rows a warp, that would take all of shared memory's
# bandwidth; these give it 32.
ROWS = 128
SCORES = plgpu.Layout.WGMMA  # Also that of mma's sums: a row stays within four lanes of one warp.

# Any multiple of 8 rows, at 8 bytes a thread.
_FEW_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def fetch(gmem: Any, smem: Any) -> None:
    """One group of cp.async copies."""
    plgpu.copy_gmem_to_smem(gmem, smem, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def left(smem: Any) -> jax.Array:
    return plgpu.load(smem, layout=plgpu.Layout.MMA_LHS(smem.dtype))


def right(smem: Any) -> jax.Array:
    return plgpu.load(smem, layout=plgpu.Layout.MMA_RHS(smem.dtype))


def scores_of(queries: jax.Array, k_smem: Any) -> jax.Array:
    return plgpu.mma(filled((ROWS, k_smem.shape[0]), 0, SCORES), queries, right(k_smem.T))


def store_rows(smem: Any, gmem: Any, first_row: Any, row_bytes: int = 128) -> None:
    """Copies a tile out, less any rows of a tile that slid back which its neighbour has."""

    def whole() -> None:
        layout = plgpu.Layout.SMEM_GMEM_COPY(smem.shape, smem.dtype, swizzle=row_bytes)
        gmem[pl.ds(first_row, ROWS)] = plgpu.load(smem, layout=layout)

    length = gmem.shape[0]
    if not (tail := length % ROWS):
        return whole()
    pl.when(first_row < length - ROWS)(whole)

    @pl.when(first_row == length - ROWS)
    def _() -> None:
        rows = plgpu.load(smem.at[ROWS - tail :], layout=_FEW_ROWS, optimized=False)
        gmem[length - tail :] = rows
