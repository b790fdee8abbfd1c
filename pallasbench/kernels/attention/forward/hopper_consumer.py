"""A consumer of Hopper's attention kernel: 64 query rows, from their scores to their output.

Softmax hides behind the tensor cores twice over, as in FlashAttention-3: a consumer issues the next
scores together with the previous P V and works on the former while the latter runs, and the
consumers take turns to issue. Here that goes on from one tile to the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels._inline import any_in_warp
from pallasbench.kernels._ring import Ring
from pallasbench.kernels.attention.forward.hopper_plan import ROWS, Buffers, Plan
from pallasbench.kernels.attention.forward.schedules import Schedule, Work
from pallasbench.kernels.attention.online_softmax import (
    LaneSoftmax,
    along_rows,
    filled,
    hide,
    weigh,
)
from pallasbench.kernels.attention.scoring import Scoring

_SCORES = plgpu.Layout.WGMMA
_EIGHT_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


class _Step(NamedTuple):
    """The `i`th block of keys of a block's `turn`th tile, and its `number` among all the steps."""

    work: Work
    turn: jax.Array
    i: Any
    number: jax.Array

    @property
    def block(self) -> Any:
        return self.work.tile.end - 1 - self.i

    @property
    def is_first(self) -> bool:
        """A tile's first step is outside its loop."""
        return isinstance(self.i, int) and self.i == 0

    @property
    def is_last(self) -> Any:
        return jnp.equal(self.i, self.work.tile.steps - 1)


@dataclass(frozen=True)
class Consumer:
    plan: Plan
    scoring: Scoring
    index: jax.Array
    smem: Buffers
    q_ring: Ring
    k_ring: Ring
    v_ring: Ring
    turns: Any

    def run(self, schedule: Schedule, table: Any, store: Callable[..., None]) -> None:
        """Calls `store(work, q_smem, sums, softmax)` as each tile ends."""
        plan = self.plan

        def compute_tile(carry: Any) -> Any:
            cursor, turn, number, *pending = carry
            # Where LLVM can tell a slot, it hoists its descriptors out of the loops. They spill.
            turn, number = lax.optimization_barrier((turn, number))
            work, following = schedule.locate(cursor), schedule.after(table, cursor)
            steps = work.tile.steps
            if not plan.strips:
                pending = self._begin(_Step(work, turn, 0, number))

            def advance(i: jax.Array, carry: Any) -> Any:
                step, previous = (_Step(work, turn, j, number + j) for j in (i, i - 1))
                sums, weights, softmax, rescale = self._overlap(step, previous, *carry)
                moved = any_in_warp(rescale < 1, _SCORES.reduce(1))
                sums = lax.cond(moved, lambda x: x * along_rows(rescale, x), lambda x: x, sums)
                return sums, weights, softmax

            carry = _zeros(plan.v_shape[3]), *pending
            sums, weights, softmax = lax.fori_loop(1, steps, advance, carry)
            last = _Step(work, turn, steps - 1, number + steps - 1)

            def carry_on() -> Any:
                step = _Step(schedule.locate(following), turn + 1, 0, number + steps)
                self._wait_for_tile(step)
                return self._overlap(step, last, sums, weights, softmax)[:3]

            def stop() -> Any:
                return self._finish(last, sums, weights), weights, softmax

            if plan.strips:
                sums, *pending = lax.cond(schedule.exists(following), carry_on, stop)
                store(work, None, sums, softmax.joined())
                return following, turn + 1, number + steps, *pending
            store(work, self._queries(turn), stop()[0], softmax.joined())
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self.q_ring.release(self._q_step(turn))
            return following, turn + 1, number + steps

        first, zero = schedule.first(table, lax.axis_index("block")), jnp.int32(0)

        @pl.when(schedule.exists(first))
        def _() -> None:
            if plan.config.ping_pong:
                pl.when(self.index == plan.consumers - 1)(self._pass_turn)
            pending = (
                self._begin(_Step(schedule.locate(first), zero, 0, zero)) if plan.strips else ()
            )
            carry = first, zero, zero, *pending
            lax.while_loop(lambda carry: schedule.exists(carry[0]), compute_tile, carry)
            if plan.config.ping_pong:
                pl.when(self.index == 0)(lambda: plgpu.barrier_wait(self.turns.at[0]))

    def _begin(self, step: _Step) -> tuple[jax.Array, LaneSoftmax]:
        """A tile's first weights, with no P V to overlap."""

        def product(scores_acc: Any) -> jax.Array:
            self._issue_scores(scores_acc, step)
            self._pass_turn()
            return scores_acc[...]

        self._wait_for_tile(step)
        self._await_turn()
        scores = pl.run_scoped(product, plgpu.ACC((ROWS, self.plan.config.keys), jnp.float32))
        weights, softmax, _ = self._soften(step, scores, None)
        return weights.astype(self.smem.q.dtype), softmax

    def _overlap(
        self,
        step: _Step,
        previous: _Step,
        sums: jax.Array,
        weights: jax.Array,
        softmax: LaneSoftmax,
    ) -> tuple[jax.Array, jax.Array, LaneSoftmax, jax.Array]:
        """Scores and softmax for `step`, beside P V for the step before it.

        Gives the sums, the new weights, their softmax, and the factor that the sums now need.
        """

        def both(refs: Any) -> None:
            scores_acc, sums_acc, *result_refs = refs
            self._issue_scores(scores_acc, step)
            self._wait_for_values(previous)
            self._issue_sums(sums_acc, weights, previous)
            self._pass_turn()
            scores = plgpu.wgmma_accumulator_load(scores_acc, wait_n=len(self.smem.v))
            results = jax.tree.leaves(
                self._soften(step, scores, None if step.is_first else softmax)
            )
            for ref, result in zip(result_refs, results, strict=True):
                ref[...] = result

        self._await_turn()
        zeros = _zeros(self.plan.config.keys)
        accs = plgpu.ACC.init(zeros), plgpu.ACC.init(sums)
        _, sums, new, *state, rescale = pl.run_state(both)((*accs, zeros, *softmax, softmax.peak))
        self.v_ring.release(previous.number)
        return sums, new.astype(weights.dtype), LaneSoftmax(*state), rescale

    def _finish(self, step: _Step, sums: jax.Array, weights: jax.Array) -> jax.Array:
        """A tile's last P V, with no scores to overlap."""

        def product(sums_acc: Any) -> None:
            self._issue_sums(sums_acc, weights, step)
            self._pass_turn()

        self._await_turn()
        self._wait_for_values(step)
        sums = pl.run_state(product)(plgpu.ACC.init(sums))
        self.v_ring.release(step.number)
        return sums

    def _soften(
        self, step: _Step, scores: jax.Array, softmax: LaneSoftmax | None
    ) -> tuple[jax.Array, LaneSoftmax, jax.Array]:
        self.k_ring.release(step.number)
        if self.plan.strips:
            pl.when(step.is_last)(lambda: self.q_ring.release(self._q_step(step.turn)))
        scale = self.scoring.exponent_scale
        scores = self._mask(step, self.scoring.capped(scores))
        if softmax is None:
            softmax = LaneSoftmax.fitting(scores, scale)
            rescale = filled((ROWS,), 1, _SCORES.reduce(1))
        else:
            softmax, rescale = softmax.lag(scores, scale)
        weights = weigh(scores, scale, softmax.peak, self.plan.config.polynomial_keys)
        # The wait for P V must come after the softmax. The barrier holds LLVM to that order, and
        # the branch holds ptxas to it.
        weights, softmax = lax.optimization_barrier((weights, softmax.including(weights)))

        @pl.when(~step.is_last)
        def _() -> None:
            self.k_ring.wait(step.number + 1)

        return weights, softmax, rescale

    def _mask(self, step: _Step, scores: jax.Array) -> jax.Array:
        tiling, tile, _, own = step.work
        first_key = step.block * tiling.keys

        def masked(scores: jax.Array) -> jax.Array:
            first_row = tile.first_row + self.plan.place(self.index)[1]
            scores = tiling.mask(scores, first_row, first_key, _SCORES)
            if own is None:
                return scores
            head = hide(scores[:, :8], _SCORES, lambda _: own[0] - first_key, before=True)
            return jnp.concatenate([head, scores[:, 8:]], axis=1)

        if own is None and not (tiling.masked if step.is_first else tiling.masks_several):
            return scores
        if step.is_first:
            return masked(scores)
        clear = (step.block >= tile.clear_start) & (step.block < tile.clear_end)
        if own is not None:
            clear &= first_key >= own[0]
        return lax.cond(clear, lambda x: x, masked, scores)

    def _issue_scores(self, scores_acc: Any, step: _Step) -> None:
        keys = self.smem.k.at[self.k_ring.slot(step.number)]
        plgpu.wgmma(scores_acc, self._queries(step.turn), keys.T)

    def _issue_sums(self, sums_acc: Any, weights: jax.Array, step: _Step) -> None:
        slot = self.v_ring.slot(step.number)
        for (keys, _), values in zip(self.plan.v_parts, self.smem.v, strict=True):
            plgpu.wgmma(sums_acc, weights[:, keys], values.at[slot])

    def _wait_for_tile(self, step: _Step) -> None:
        self.q_ring.wait(self._q_step(step.turn))
        self.k_ring.wait(step.number)

    def _wait_for_values(self, step: _Step) -> None:
        slot = self.v_ring.wait(step.number)
        if step.work.own is None:
            return
        first, end = (bound - step.block * self.plan.config.keys for bound in step.work.own)
        # The others read these values only after the first consumer has passed the turn on.
        strays = (first > 0) | (end < self.plan.config.keys)
        pl.when(strays & (self.index == 0))(
            lambda: _zero_outside(self.smem.v[0].at[slot], first, end)
        )

    def _q_step(self, turn: jax.Array) -> jax.Array:
        return lax.optimization_barrier(turn * self.plan.consumers + self.index)

    def _queries(self, turn: jax.Array) -> Any:
        return self.smem.q.at[self.q_ring.slot(self._q_step(turn))]

    def _await_turn(self) -> None:
        if self.plan.config.ping_pong:
            plgpu.barrier_wait(self.turns.at[self.index])

    def _pass_turn(self) -> None:
        if self.plan.config.ping_pong:
            last = self.index == self.plan.consumers - 1
            plgpu.barrier_arrive(self.turns.at[jnp.where(last, 0, self.index + 1)])


def _zero_outside(values: Any, first: jax.Array, end: jax.Array) -> None:
    """A neighbouring sequence's keys have a weight of 0, but 0 * NaN is NaN."""
    keys, width = values.shape

    @pl.loop((end >> 3) - (first > 0).astype(jnp.int32), jnp.maximum(end >> 3, keys // 8))
    def _(group: jax.Array) -> None:
        # Where the sequence starts in this block, an extra round takes the first eight rows.
        top = jnp.where(group < end >> 3, 0, group) * 8
        rows = values.at[pl.ds(top, 8)]
        row = plgpu.broadcasted_iota(jnp.int32, (8, width), 0, layout=_EIGHT_ROWS) + top
        x = plgpu.load(rows, layout=_EIGHT_ROWS, optimized=False)
        rows[...] = jnp.where((row >= first) & (row < end), x, 0)

    plgpu.commit_smem()


def _zeros(columns: int) -> jax.Array:
    return filled((ROWS, columns), 0, _SCORES)
