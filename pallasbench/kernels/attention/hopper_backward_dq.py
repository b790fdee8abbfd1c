"""Hopper's dQ kernel. It also leaves delta and a base-2 lse for the dK/dV kernel.

A tile is 128 queries. O arrives through one of the rings, ahead of the tile's first keys.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels._inline import end_basic_block
from pallasbench.kernels._ring import CONSUMERS, Ring
from pallasbench.kernels.attention import hopper_backward_pipeline as pipeline
from pallasbench.kernels.attention.backward_config import AttentionBackwardConfig
from pallasbench.kernels.attention.gradients import base2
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

_TILE = CONSUMERS * ROWS


def query_gradients(
    dout: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    out: jax.Array,
    lse: jax.Array,
    scoring: Scoring,
    config: AttentionBackwardConfig,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """dQ, and the base-2 lse and minus delta, each (B, H, Sq)."""
    keys = config.dq_keys
    sweep = Sweep(q.shape, k.shape, scoring, _TILE, keys, config.persistent, transposed=False)
    slots, own, staging = _buffers(q, v, config)
    out_slots = _TILE // keys
    carrier = 0 if q.shape[-1] == v.shape[-1] else 1  # K's ring may be the deeper one.

    def ring_steps(turn: Any, step: Any) -> list[Any]:
        """Where each ring stands at a step of the sweep."""
        return [step + (turn + 1) * out_slots * (i == carrier) for i in range(2)]

    def attention_dq_body(*operands: Any) -> None:
        dout_gmem, q_gmem, k_gmem, v_gmem, out_gmem, lse_gmem, *refs = operands
        *result_gmems, slot_smems, own_smems, staging_smems, bars, loaded, turn_bars = refs
        k_smem, v_smem = slot_smems
        rings = k_ring, v_ring = [Ring(*pair) for pair in bars]
        out_ring, out_smem = rings[carrier], slot_smems[carrier]

        def feed_tile(turn: jax.Array, first_step: jax.Array) -> jax.Array:
            tile = sweep.locate(turn)
            first = ring_steps(turn, first_step)[carrier] - out_slots
            for i in range(out_slots):
                place = tile.batch, tile.head, tile.first_row + i * keys
                pipeline.fill(out_ring, first + i, [(out_gmem, out_smem)], *place)

            @pl.loop(0, tile.steps)
            def _(i: jax.Array) -> None:
                head, block = sweep.source(tile, i)
                k_step, v_step = ring_steps(turn, first_step + i)
                pipeline.fill(k_ring, k_step, [(k_gmem, k_smem)], tile.batch, head, block * keys)
                pipeline.fill(v_ring, v_step, [(v_gmem, v_smem)], tile.batch, head, block * keys)

            return first_step + tile.steps

        def producer() -> None:
            steps = lax.fori_loop(0, sweep.turns(), feed_tile, jnp.int32(0))
            for ring, end in zip(rings, ring_steps(sweep.turns() - 1, steps), strict=True):
                ring.drain(end)

        def consumer(me: jax.Array) -> None:
            turns = Turns(turn_bars, me, config.ping_pong)
            q_smem, dout_smem = (x.at[me] for x in own_smems[:2])
            lse_smem, *statistics_smems = (own_smems[2].at[me, i] for i in range(3))

            def row_dots(first: jax.Array) -> jax.Array:
                for i in range(out_slots):
                    out_ring.wait(first + i)
                if out_slots == 1:
                    mine = out_smem.at[out_ring.slot(first), pl.ds(me * ROWS, ROWS)]
                else:
                    mine = out_smem.at[out_ring.slot(first + me)]
                x, y = (plgpu.load(x, layout=plgpu.Layout.WGMMA) for x in (mine, dout_smem))
                delta = (x.astype(jnp.float32) * y.astype(jnp.float32)).sum(axis=1)
                plgpu.commit_smem()
                for i in range(out_slots):
                    out_ring.release(first + i)
                return delta

            def add_step(dq_acc: Any, step: Step, places: list[Any], lse2: Any, delta: Any) -> None:
                k_step, v_step = map(opaque, places)
                k_block = k_smem.at[k_ring.wait(k_step)]
                v_block = v_smem.at[anew(v_ring.slot(v_step), v_step)]
                q_rows, dout_rows = (x.at[anew(me, k_step)] for x in own_smems[:2])
                if v_ring.slots > 1:  # A single slot needs all the time that it can get.
                    v_ring.wait(v_step)

                def end_last_step() -> None:
                    end_basic_block()
                    retire(k_ring, k_step, step.i)

                _, dscores = step.gradients(
                    (q_rows, k_block),
                    (dout_rows, v_block),
                    lambda: lse2,
                    -delta,
                    turns,
                    before_scores=end_last_step,
                    before_values=lambda: v_ring.wait(v_step) if v_ring.slots == 1 else None,
                )
                v_ring.release(v_step)
                plgpu.wgmma(dq_acc, dscores, k_block)

            def compute(turn: jax.Array, tile: Tile, first_step: jax.Array) -> list[jax.Array]:
                lse2 = base2(plgpu.load(lse_smem, layout=plgpu.Layout.WGMMA.reduce(1)))
                delta = row_dots(ring_steps(turn, first_step)[carrier] - out_slots)

                def sum_over_keys(dq_acc: Any) -> jax.Array:
                    @pl.loop(0, tile.steps)
                    def _(i: jax.Array) -> None:
                        step = Step(sweep, tile, me * ROWS, i)
                        add_step(dq_acc, step, ring_steps(turn, first_step + i), lse2, delta)

                    retire(k_ring, ring_steps(turn, first_step + tile.steps)[0], tile.steps)
                    return dq_acc[...]

                dq = pl.run_scoped(sum_over_keys, sums(q_smem.shape))
                return [dq * scoring.scale, lse2, -delta]

            dq_smem = staging_smems[0].at[me] if staging else q_smem
            loads = (q_gmem, q_smem), (dout_gmem, dout_smem), (lse_gmem, lse_smem)
            stores = list(zip(result_gmems, (dq_smem, *statistics_smems), strict=True))
            turns.open()
            pipeline.consume(
                sweep, me * ROWS, loads, loaded.at[me], stores, compute, in_place=not staging
            )
            turns.close()

        pipeline.specialise(producer, consumer)

    barriers = [
        [Ring.barriers(x.shape[0]) for x in slots],
        plgpu.Barrier(num_arrivals=3, num_barriers=CONSUMERS),
        plgpu.Barrier(num_barriers=CONSUMERS),
    ]
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, lse, lse)]
    kernel = pipeline.launch(attention_dq_body, sweep, results, [slots, own, staging, *barriers])
    dq, lse2, minus_delta = kernel(dout, q, k, v, out, lse)
    return dq, lse2, minus_delta


def _buffers(q: Any, v: Any, config: AttentionBackwardConfig) -> tuple[Any, Any, Any]:
    """The rings' slots, the consumers' own buffers, and one for dQ if there is room."""
    keys, stages = config.dq_keys, config.dq_stages
    statistics = plgpu.SMEM((CONSUMERS, 3, ROWS), jnp.float32)  # lse, in and out, and delta.
    own = [buffer(q, CONSUMERS, ROWS), buffer(v, CONSUMERS, ROWS), statistics]
    for v_stages, staging in (stages, own[:1]), (stages, []), (stages - 1, []):
        slots = [buffer(q, stages, keys), buffer(v, v_stages, keys)]
        if pipeline.fits(*slots, *own, *staging):
            return slots, own, staging
    raise Unsupported(f"shared memory cannot hold that many dq_stages of dq_keys; got {config}")
