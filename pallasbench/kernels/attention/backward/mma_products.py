"""The matrix products of the mma backward kernels, in forms that ptxas allocates well."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels._inline import as_mma_operand, relaid
from pallasbench.kernels.attention.ampere_scores import SCORES, left, right
from pallasbench.kernels.attention.online_softmax import filled

# SCORES, with each number by itself instead of in a pair.
_UNPAIRED = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))),
    warp_dims=(-8,),
    lane_dims=(-4, -3),
    vector_dim=-1,
)


def products_of(tile_smem: Any, step_smem: Any) -> jax.Array:
    """Each row of the tile times each row of the step."""
    sums = filled((tile_smem.shape[0], step_smem.shape[0]), 0, SCORES)
    for i in range(0, tile_smem.shape[1], 64):  # Loaded whole, wide operands spill.
        tile, step = (smem.at[:, i : i + 64] for smem in (tile_smem, step_smem))
        sums = plgpu.mma(sums, left(tile), right(step.T))
    return sums


def add_product(sums: jax.Array, x: jax.Array, step_smem: Any) -> jax.Array:
    """sums + x @ step, for an `x` in the layout that `products_of` gives."""
    x = as_mma_operand(x.astype(step_smem.dtype))
    for i in range(0, x.shape[1], 16):
        sums = plgpu.mma(sums, x[:, i : i + 16], right(step_smem.at[i : i + 16]))
    return sums


def accumulate(steps: Any, advance: Callable[[jax.Array, Any], Any], sums: Any) -> Any:
    """`lax.fori_loop`, over sums of mma.

    For Blackwell, LLVM keeps a pair of floats in one 64-bit register. Were the loop to carry those,
    ptxas would copy every sum on its way into an mma and again on its way out.
    """

    def recast(sums: Any, old: Any, new: Any) -> Any:
        return jax.tree.map(lambda x: relaid(x, old, new), sums)

    def step(i: jax.Array, sums: Any) -> Any:
        return recast(advance(i, recast(sums, _UNPAIRED, SCORES)), SCORES, _UNPAIRED)

    sums = lax.fori_loop(0, steps, step, recast(sums, SCORES, _UNPAIRED))
    return recast(sums, _UNPAIRED, SCORES)
