"""Hopper's dK/dV kernel. It forms P and dS transposed, so that they stay in registers for wgmma.

Up to D = 128, each consumer sums both dK and dV for 64 keys of its own. Wider sums would not fit
its registers, so the two split one set of 64 keys: the first forms P and dV, and the second forms
dS and dK, with P from the first. Nothing is computed twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels._ring import CONSUMERS, Ring
from pallasbench.kernels.attention import hopper_backward_pipeline as pipeline
from pallasbench.kernels.attention.backward_config import AttentionBackwardConfig
from pallasbench.kernels.attention.gradients import score_gradients
from pallasbench.kernels.attention.hopper_backward_pipeline import buffer
from pallasbench.kernels.attention.hopper_backward_step import (
    ROWS,
    Step,
    Turns,
    anew,
    opaque,
    retire,
    sums,
)
from pallasbench.kernels.attention.hopper_backward_sweep import Sweep, Tile
from pallasbench.kernels.attention.scoring import Scoring


class _Queries(NamedTuple):
    """Whole operands, the slots of the ring, or those of one step."""

    q: Any
    dout: Any
    lse2: Any
    minus_delta: Any


@dataclass(frozen=True)
class _Consumer:
    sweep: Sweep
    me: jax.Array
    ring: Ring
    slots: _Queries
    gmems: Sequence[Any]  # K, V, dK and dV.
    smems: Sequence[Any]  # The same, or K and V alone if the results leave through those.
    loaded: Any

    def sum_both(self, turns: Turns) -> None:
        def add_step(dk_acc: Any, dv_acc: Any, step: Step, place: jax.Array) -> None:
            block = self._wait(place)
            k_rows, v_rows = (x.at[anew(self.me, place)] for x in self.smems[:2])
            minus_delta = _by_column(block.minus_delta)
            retire(self.ring, place, step.i)
            operands = step.gradients(
                (k_rows, block.q),
                (v_rows, block.dout),
                lambda: _by_column(block.lse2),
                minus_delta,
                turns,
            )
            weights, dscores = lax.optimization_barrier(operands)
            plgpu.wgmma(dv_acc, weights, block.dout)
            plgpu.wgmma(dk_acc, dscores, block.q)

        def compute(_: jax.Array, tile: Tile, first_step: jax.Array) -> Any:
            def sum_over_queries(dk_acc: Any, dv_acc: Any) -> Any:
                @pl.loop(0, tile.steps)
                def _(i: jax.Array) -> None:
                    step = Step(self.sweep, tile, self.me * ROWS, i)
                    add_step(dk_acc, dv_acc, step, opaque(first_step + i))

                retire(self.ring, first_step + tile.steps, tile.steps)
                return dk_acc[...] * self.sweep.scoring.scale, dv_acc[...]

            return pl.run_scoped(sum_over_queries, *(sums(x.shape) for x in mine[:2]))

        mine = [x.at[self.me] for x in self.smems]
        loads = list(zip(self.gmems[:2], mine[:2], strict=True))
        stores = list(zip(self.gmems[2:], mine[-2:], strict=True))
        turns.open()
        self._consume(self.me * ROWS, loads, stores, compute)
        turns.close()

    def sum_dv(self, passing: Ring, passed_smem: Any) -> None:
        def operands(k_rows: Any, block: _Queries, step: Step, place: jax.Array) -> Any:
            weights, sloped = step.weights(_product(k_rows, block.q), _by_column(block.lse2))
            _, passed = passing.claim(place)
            passed_smem[...] = sloped
            plgpu.barrier_arrive(passed)
            return weights, block.dout

        passing.drain(self._sum_one(operands, held=0, factor=1))

    def sum_dk(self, passing: Ring, passed_smem: Any) -> None:
        def operands(v_rows: Any, block: _Queries, _: Step, place: jax.Array) -> Any:
            dweights = _product(v_rows, block.dout)
            passing.wait(place)
            sloped = plgpu.load(passed_smem, layout=plgpu.Layout.WGMMA)
            passing.release(place)
            delta = -_by_column(block.minus_delta)
            return score_gradients(sloped, dweights, delta, transposed=True), block.q

        self._sum_one(operands, held=1, factor=self.sweep.scoring.scale)

    def _sum_one(self, operands: Callable[..., Any], held: int, factor: float) -> jax.Array:
        """The consumer that has K (`held` is 0) sums dV, and the one that has V sums dK."""
        rows = self.smems[held].at[0]
        result = rows if self._in_place else self.smems[3 - held].at[0]

        def compute(_: jax.Array, tile: Tile, first_step: jax.Array) -> Any:
            def sum_over_queries(acc: Any) -> jax.Array:
                @pl.loop(0, tile.steps)
                def _(i: jax.Array) -> None:
                    step, place = Step(self.sweep, tile, 0, i), opaque(first_step + i)
                    own = self.smems[held].at[anew(0, place)]
                    left, right = operands(own, self._wait(place), step, place)
                    plgpu.wgmma(acc, left.astype(right.dtype), right)
                    plgpu.wgmma_wait(0)
                    self.ring.release(place)

                return acc[...]

            return [pl.run_scoped(sum_over_queries, sums(result.shape)) * factor]

        loads, stores = [(self.gmems[held], rows)], [(self.gmems[3 - held], result)]
        return self._consume(0, loads, stores, compute)

    def _wait(self, place: jax.Array) -> _Queries:
        slot = self.ring.wait(place)
        return _Queries(*(x.at[slot] for x in self.slots))

    def _consume(self, offset: Any, loads: Any, stores: Any, compute: Any) -> jax.Array:
        return pipeline.consume(
            self.sweep, offset, loads, self.loaded, stores, compute, in_place=self._in_place
        )

    @property
    def _in_place(self) -> bool:
        return len(self.smems) == 2


def key_gradients(
    queries: tuple[jax.Array, ...],
    k: jax.Array,
    v: jax.Array,
    scoring: Scoring,
    config: AttentionBackwardConfig,
) -> tuple[jax.Array, jax.Array]:
    """`queries` are Q, dO, the base-2 lse, and minus delta."""
    split, columns = k.shape[-1] > 128, config.dkv_queries
    rows = ROWS if split else CONSUMERS * ROWS
    sweep = Sweep(
        queries[0].shape, k.shape, scoring, rows, columns, config.persistent, transposed=True
    )

    def attention_dkv_body(*refs: Any) -> None:
        slots, own_smems, passed_smems, bars, loaded, signals = refs[8:]
        ring, copies = Ring(*bars), list(zip(refs[:4], slots, strict=True))

        def feed_tile(turn: jax.Array, first_step: jax.Array) -> jax.Array:
            tile = sweep.locate(turn)

            @pl.loop(0, tile.steps)
            def _(i: jax.Array) -> None:
                head, block = sweep.source(tile, i)
                pipeline.fill(ring, first_step + i, copies, tile.batch, head, block * columns)

            return first_step + tile.steps

        def producer() -> None:
            ring.drain(lax.fori_loop(0, sweep.turns(), feed_tile, jnp.int32(0)))

        def consumer(me: jax.Array) -> None:
            this = _Consumer(sweep, me, ring, _Queries(*slots), refs[4:8], own_smems, loaded.at[me])
            if not split:
                return this.sum_both(Turns(signals, me, config.ping_pong))
            passing = Ring(*signals), passed_smems[0].at[:, :columns]
            pl.when(me == 0)(lambda: this.sum_dv(*passing))
            pl.when(me == 1)(lambda: this.sum_dk(*passing))

        pipeline.specialise(producer, consumer)

    barriers = [
        Ring.barriers(config.dkv_stages, copies=len(queries)),
        plgpu.Barrier(num_arrivals=1 if split else 2, num_barriers=CONSUMERS),
        [plgpu.Barrier(num_barriers=1)] * 2 if split else plgpu.Barrier(num_barriers=CONSUMERS),
    ]
    scratch = [*_buffers(k, v, split, config), *barriers]
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)]
    dk, dv = pipeline.launch(attention_dkv_body, sweep, results, scratch)(*queries, k, v)
    return dk, dv


def _buffers(k: Any, v: Any, split: bool, config: AttentionBackwardConfig) -> tuple[Any, Any, Any]:
    """The ring's slots; K and V, and dK and dV if there is room; and P on its way across."""
    steps = config.dkv_stages, config.dkv_queries
    slots = [buffer(k, *steps), buffer(v, *steps), *[plgpu.SMEM(steps, jnp.float32)] * 2]
    own = [buffer(x, 1 if split else CONSUMERS, ROWS) for x in (k, v)]
    # The padding keeps the rows that a half-warp touches in different banks.
    passed = [plgpu.SMEM((ROWS, config.dkv_queries + 8), jnp.float32, transforms=())] * split
    for buffers in own * 2, own:
        if pipeline.fits(*slots, *buffers, *passed):
            return slots, buffers, passed
    raise Unsupported(f"shared memory cannot hold that many dkv_stages and queries; got {config}")


def _product(own: Any, streamed: Any) -> jax.Array:
    def issue(acc: Any) -> jax.Array:
        plgpu.wgmma(acc, own, streamed.T)
        return acc[...]

    return pl.run_scoped(issue, sums((ROWS, streamed.shape[0])))


def _by_column(smem: Any) -> jax.Array:
    return plgpu.load(smem, layout=plgpu.Layout.WGMMA.reduce(0))
