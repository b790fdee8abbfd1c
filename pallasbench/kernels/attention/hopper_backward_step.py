"""One step of a consumer in Hopper's backward kernels: S and dP by wgmma, and then P and dS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels._inline import end_basic_block
from pallasbench.kernels._ring import Ring
from pallasbench.kernels.attention.gradients import weights_of
from pallasbench.kernels.attention.hopper_backward_sweep import Sweep, Tile
from pallasbench.kernels.attention.online_softmax import filled

ROWS = 64  # A consumer's.


@dataclass(frozen=True)
class Turns:
    """Consumers take turns to issue S and dP, so that one's exponentials meet the other's wgmma."""

    barriers: Any
    me: jax.Array
    enabled: bool

    def open(self) -> None:
        if self.enabled:
            pl.when(self.me == 1)(self.give)

    def take(self) -> None:
        if self.enabled:
            plgpu.barrier_wait(self.barriers.at[self.me])

    def give(self) -> None:
        if self.enabled:
            plgpu.barrier_arrive(self.barriers.at[1 - self.me])

    def close(self) -> None:
        if self.enabled:
            pl.when(self.me == 0)(self.take)


@dataclass(frozen=True)
class Step:
    """A tile's i-th step, for the consumer whose rows start at `offset` within the tile."""

    sweep: Sweep
    tile: Tile
    offset: Any
    i: jax.Array

    def weights(self, products: jax.Array, lse2: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As `weights_of`. Only a block on an edge is masked."""
        sweep, band, transposed = self.sweep, self.sweep.band, self.sweep.transposed

        def mask(x: jax.Array) -> jax.Array:
            _, block = sweep.source(self.tile, self.i)
            return lax.cond(self.tile.span.is_clear(block), lambda x, _: x, hide, x, block)

        def hide(x: jax.Array, block: jax.Array) -> jax.Array:
            row, column = self.tile.first_row + self.offset, block * sweep.columns
            query, key = (column, row) if transposed else (row, column)
            return band.mask(x, query, key, plgpu.Layout.WGMMA, transposed=transposed)

        edged = sweep.scoring.causal or (not transposed and band.kv_length % sweep.columns)
        return weights_of(
            products, lse2, sweep.scoring, mask if edged else None, transposed=transposed
        )

    def gradients(
        self,
        scored: tuple[Any, Any],
        valued: tuple[Any, Any],
        lse2: Callable[[], jax.Array],
        minus_delta: jax.Array,
        turns: Turns,
        *,
        before_scores: Callable[[], Any] = lambda: None,
        before_values: Callable[[], Any] = lambda: None,
    ) -> tuple[jax.Array, jax.Array]:
        """P and dS in 16 bits. S is the product of the `scored` buffers, and dP of the `valued`."""
        dtype, shape = scored[0].dtype, (ROWS, self.sweep.columns)
        apart = self.sweep.transposed and self.sweep.scoring.softcap is not None

        def issue(dweights_acc: Any, scores_acc: Any) -> jax.Array:
            plgpu.wgmma(scores_acc, scored[0], scored[1].T)
            before_values()
            plgpu.wgmma(dweights_acc, valued[0], valued[1].T)
            turns.give()
            return plgpu.wgmma_accumulator_load(scores_acc, wait_n=1)

        def overlap(refs: Any) -> None:
            dweights_acc, weights_ref, sloped_ref = refs
            before_scores()
            turns.take()
            # ptxas spares the clearing only of an accumulator that is made just before its wgmma.
            scores = pl.run_scoped(lambda acc: issue(dweights_acc, acc), sums(shape))
            weights, sloped = self.weights(scores, lse2())
            # This scope ends by waiting for dP, which must come after the exponentials. The
            # barriers hold LLVM to that order, and the block's end holds ptxas to it.
            if apart:
                weights_ref[...] = lax.optimization_barrier(weights.astype(dtype))
            sloped_ref[...] = lax.optimization_barrier(sloped)
            end_basic_block()

        # dP's registers would have to be cleared. Starting them at -delta saves the subtraction.
        start = lax.broadcast_in_dim(minus_delta, shape, [1 if self.sweep.transposed else 0])
        zeros = filled(shape, 0, plgpu.Layout.WGMMA)
        differences, weights, sloped = pl.run_state(overlap)(
            (plgpu.ACC.init(start), zeros.astype(dtype), zeros)
        )
        return weights if apart else sloped.astype(dtype), (sloped * differences).astype(dtype)


def retire(ring: Ring, step: Any, steps_taken: Any) -> None:
    """Ends the step before `step`, whose last wgmma runs on while the next one is set up."""
    plgpu.wgmma_wait(0)
    pl.when(steps_taken > 0)(lambda: ring.release(step - 1))


def opaque(step: jax.Array) -> jax.Array:
    """Or LLVM turns `step % slots` into 64-bit sums, which cannot use the uniform registers."""
    return lax.optimization_barrier(step)


def anew(index: Any, step: jax.Array) -> jax.Array:
    """`index`, made to seem to depend on an `opaque` step.

    Hoisted out of the loop, a buffer's wgmma descriptors would take two registers each, and spill.
    """
    return index + (step >> 31)


def sums(shape: tuple[int, ...]) -> Any:
    return plgpu.ACC(shape, jnp.float32)
