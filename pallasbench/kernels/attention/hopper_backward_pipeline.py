"""How operands move in Hopper's backward kernels.

A producer streams blocks through rings. Each of two consumers keeps 64 rows of its own in shared
memory, which it loads and stores itself, so that neither waits for the other between tiles.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels._ring import CONSUMER_REGISTERS, CONSUMERS, PRODUCER_REGISTERS, Ring
from pallasbench.kernels.attention.hopper_backward_sweep import Sweep, Tile
from pallasbench.kernels.device import SWIZZLED, current_device

type Copies = Sequence[tuple[Any, Any]]  # Each is a whole operand, and a buffer for part of it.


def buffer(like: Any, *rows: int) -> Any:
    return plgpu.SMEM((*rows, like.shape[-1]), like.dtype, transforms=SWIZZLED)


def fits(*buffers: Any) -> bool:
    """Mosaic starts each buffer on a new KiB, and the barriers take one more."""
    sizes = (math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in buffers)
    return sum(pl.cdiv(size, 1024) for size in sizes) < current_device().smem_bytes // 1024


def _part(gmem: Any, smem: Any, batch: Any, head: Any, first: Any) -> Any:
    """As much of an operand as fills `smem`. Beyond the end, TMA reads zeros and writes nothing."""
    if gmem.dtype == jnp.float32:  # Statistics, whose last axis is the sequence.
        return gmem.at[batch, head, pl.ds(first, smem.shape[-1])]
    return gmem.at[batch, pl.ds(first, smem.shape[0]), head]


def fill(ring: Ring, step: Any, copies: Copies, batch: Any, head: Any, first: Any) -> None:
    slot, arrived = ring.claim(step)
    if len(copies) > 1:  # Statistics are read by plain loads, which TMA must not overtake.
        plgpu.commit_smem()
    for gmem, slots in copies:
        smem = slots.at[slot]
        plgpu.copy_gmem_to_smem(_part(gmem, smem, batch, head, first), smem, arrived)


def consume(
    sweep: Sweep,
    offset: Any,
    loads: Copies,
    loaded: Any,
    stores: Copies,
    compute: Callable[[jax.Array, Tile, jax.Array], Sequence[jax.Array]],
    *,
    in_place: bool,
) -> jax.Array:
    """A consumer's tiles, of which it has the rows from `offset`. Gives its count of steps.

    `compute(turn, tile, first_step)` gives a value for each store. Stores that are `in_place` go
    through the buffers of the loads, and so hold up the next tile's.
    """

    def load(turn: Any) -> None:
        tile = sweep.locate(turn)
        for gmem, smem in loads:
            rows = _part(gmem, smem, tile.batch, tile.head, tile.first_row + offset)
            plgpu.copy_gmem_to_smem(rows, smem, loaded)

    def load_next(turn: jax.Array) -> None:
        if sweep.persistent:
            pl.when(turn + 1 < sweep.turns())(lambda: load(turn + 1))

    def take_tile(turn: jax.Array, first_step: jax.Array) -> jax.Array:
        tile = sweep.locate(turn)
        plgpu.barrier_wait(loaded)
        values = compute(turn, tile, first_step)
        if not in_place:
            load_next(turn)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for (_, smem), value in zip(stores, values, strict=True):
            smem[...] = value.astype(smem.dtype)
        plgpu.commit_smem()
        for gmem, smem in stores:
            rows = _part(gmem, smem, tile.batch, tile.head, tile.first_row + offset)
            plgpu.copy_smem_to_gmem(smem, rows)
        if in_place:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            load_next(turn)
        return first_step + tile.steps

    load(0)
    steps = lax.fori_loop(0, sweep.turns(), take_tile, jnp.int32(0))
    plgpu.wait_smem_to_gmem(0)
    return steps


def specialise(producer: Callable[[], None], consumer: Callable[[jax.Array], None]) -> None:
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup == CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
        producer()

    @pl.when(warpgroup < CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
        consumer(warpgroup)


def launch(body: Callable[..., None], sweep: Sweep, out_type: Any, scratch: Any) -> Any:
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=(sweep.blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )
