"""Hopper attention, forward: online softmax in a persistent, warp-specialised kernel.

One warpgroup streams Q, K and V by TMA, and two or three consumers each own 64 query rows.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels._ring import Ring
from pallasbench.kernels.attention.configs import AttentionConfig
from pallasbench.kernels.attention.forward.hopper_consumer import Consumer
from pallasbench.kernels.attention.forward.hopper_plan import Buffers, Plan
from pallasbench.kernels.attention.forward.hopper_stores import store_tile
from pallasbench.kernels.attention.forward.schedules import Batches, Schedule
from pallasbench.kernels.attention.scoring import Scoring
from pallasbench.kernels.device import current_device


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scoring: Scoring,
    config: AttentionConfig,
    with_lse: bool,
) -> tuple[jax.Array, jax.Array | None]:
    if q.shape[1] % 8 or k.shape[1] % 8:
        raise Unsupported(
            "on Hopper, flash_attention needs lengths that are multiples of 8; "
            f"got q {q.shape}, k {k.shape}"
        )
    plan = Plan(config, q.shape, v.shape, with_lse)
    tiling = plan.tiling(scoring)
    most = current_device().sms // config.cluster if config.persistent else tiling.tiles
    schedule = Batches(tiling, min(tiling.tiles, most))
    return launch(q, k, v, schedule.table(), scoring, plan, schedule)


def launch(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    table: Any,
    scoring: Scoring,
    plan: Plan,
    schedule: Schedule,
) -> tuple[jax.Array, jax.Array | None]:
    def attention_body(
        inputs: Any, out_gmem: Any, lse_gmem: Any, smem: Buffers, bars: Any, turns: Any
    ) -> None:
        *operands, table_gmem = inputs
        q_ring, k_ring, v_ring = (Ring(*pair) for pair in bars)
        rings = q_ring, k_ring, v_ring
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == plan.consumers)
        def _producer() -> None:
            plgpu.set_max_registers(plan.registers[0], action="decrease")
            _produce(plan, schedule, table_gmem, operands, smem, rings)

        @pl.when(warpgroup < plan.consumers)
        def _consumer() -> None:
            plgpu.set_max_registers(plan.registers[1], action="increase")
            store = functools.partial(store_tile, plan, warpgroup, smem, out_gmem, lse_gmem)
            Consumer(plan, scoring, warpgroup, smem, *rings, turns).run(schedule, table_gmem, store)
            plgpu.wait_smem_to_gmem(0)

    batches, queries, heads, _ = q.shape
    lse = jax.ShapeDtypeStruct((batches, heads, queries), jnp.float32) if plan.with_lse else None
    cluster = {"cluster": (2,), "cluster_names": ("cluster",)} if plan.cluster_axis else {}
    return plgpu.kernel(
        attention_body,
        out_type=(jax.ShapeDtypeStruct((batches, queries, heads, v.shape[3]), q.dtype), lse),
        scratch_types=[
            plan.buffers(q.dtype),
            plan.rings(),
            plgpu.Barrier(num_barriers=plan.consumers),
        ],
        grid=(schedule.blocks,),
        grid_names=("block",),
        num_threads=plan.consumers + 1,
        thread_name="warpgroup",
        # No reduction crosses a warp.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        **cluster,
    )((q, k, v, table))


def _produce(
    plan: Plan, schedule: Schedule, table: Any, operands: Any, smem: Buffers, rings: Any
) -> None:
    (q_gmem, k_gmem, v_gmem), (q_ring, k_ring, v_ring) = operands, rings
    keys = plan.config.keys

    def load_tile(carry: Any) -> Any:
        cursor, turn, first_step = carry
        _, tile, origin, _ = schedule.locate(cursor)

        def load(ring: Ring, gmem: Any, smems: Any, i: Any) -> None:
            # Keys go from last to first, which starts a tile at its diagonal or its ragged end.
            key = origin + jnp.int32(tile.end - 1 - i) * keys
            slot, filled = ring.claim(first_step + i)
            for part in smems:
                rows = pl.ds(pl.multiple_of(key, 8), part.shape[1])
                window = gmem.at[tile.batch, rows, tile.kv_head]
                plgpu.copy_gmem_to_smem(
                    window, part.at[slot], filled, collective_axes=plan.cluster_axis
                )
                key += part.shape[1]

        load(k_ring, k_gmem, [smem.k], 0)

        @pl.loop(0, plan.consumers)
        def _queries(consumer: jax.Array) -> None:
            slot, filled = q_ring.claim(turn * plan.consumers + consumer)
            for offset, head, row in plan.runs(consumer, tile.head, origin + tile.first_row):
                window = q_gmem.at[tile.batch, pl.ds(row, plan.run), head]
                plgpu.copy_gmem_to_smem(window, smem.q.at[slot, pl.ds(offset, plan.run)], filled)

        @pl.loop(1, tile.steps)
        def _step(i: jax.Array) -> None:
            load(k_ring, k_gmem, [smem.k], i)
            load(v_ring, v_gmem, smem.v, i - 1)

        load(v_ring, v_gmem, smem.v, tile.steps - 1)
        return schedule.after(table, cursor), turn + 1, first_step + tile.steps

    carry = schedule.first(table, lax.axis_index("block")), jnp.int32(0), jnp.int32(0)
    _, tiles, steps = lax.while_loop(lambda carry: schedule.exists(carry[0]), load_tile, carry)
    q_ring.drain(tiles * plan.consumers)
    k_ring.drain(steps)
    v_ring.drain(steps)
