"""How a consumer's finished rows leave Hopper's attention kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels.attention.forward.hopper_plan import ROWS, STRIP, Buffers, Plan
from pallasbench.kernels.attention.forward.schedules import Work
from pallasbench.kernels.attention.online_softmax import Softmax, along_rows
from pallasbench.kernels.attention.tiles import send_per_row


def store_tile(
    plan: Plan,
    consumer: jax.Array,
    smem: Buffers,
    out_gmem: Any,
    lse_gmem: Any,
    work: Work,
    q_smem: Any,
    sums: jax.Array,
    softmax: Softmax,
) -> None:
    """Stages the output in `q_smem` if it has no buffer of its own. TMA clips at the end."""
    tile, run = work.tile, plan.run
    runs = list(plan.runs(consumer, tile.head, tile.first_row))
    out = (sums * along_rows(softmax.reciprocal(), sums)).astype(out_gmem.dtype)

    def send(pieces: list[tuple[Any, slice]]) -> None:
        def copy(skip: Any, count: int) -> None:
            for offset, head, row in runs:
                rows = pl.ds(work.origin + row + skip, count)
                for piece, columns in pieces:
                    window = out_gmem.at[tile.batch, rows, head, columns]
                    source = piece.at[pl.ds(offset + skip, count)]
                    plgpu.copy_smem_to_gmem(source, window, commit_group=False)

        if work.own is None:
            copy(0, run)
        else:
            first, end = (bound - runs[0][2] for bound in work.own)  # Runs differ only in head.
            _cover(first, end, run, copy)

    if smem.out is None:
        rounds = [[(q_smem, slice(0, out.shape[1]))]]
    else:
        strips = [
            (smem.out.at[consumer, i % plan.strips], slice(i * STRIP, (i + 1) * STRIP))
            for i in range(out.shape[1] // STRIP)
        ]
        rounds = [strips[i : i + plan.strips] for i in range(0, len(strips), plan.strips)]

    for pieces in rounds:
        with_lse = plan.with_lse and pieces is rounds[0]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for piece, columns in pieces:
            piece[...] = out[:, columns]
        if with_lse:
            # A copy must start on a multiple of 128 bytes, so each run is shifted to one.
            lse = softmax.lse()
            for i, (offset, _, _) in enumerate(runs):
                smem.lse[consumer, i, pl.ds(ROWS - offset, ROWS)] = lse
        plgpu.commit_smem()
        send(pieces)
        for i, (_, head, row) in enumerate(runs if with_lse else ()):
            source = smem.lse.at[consumer, i, pl.ds(ROWS, run)]
            send_per_row(source, lse_gmem.at[tile.batch, head], row)
        plgpu.commit_smem_to_gmem_group()


def _cover(first: jax.Array, end: jax.Array, rows: int, copy: Callable[[Any, int], None]) -> None:
    """Calls `copy(offset, count)` on those of `rows` that lie from `first` to `end`."""
    first = jnp.maximum(first, 0)
    count = jnp.clip(end, first, jnp.maximum(first, rows)) - first
    for size in (64, 32, 16, 8, 4, 2, 1):
        if size <= rows:  # One copy for each bit of the count.
            offset = first + (count & -2 * size)
            pl.when(count & size != 0)(lambda offset=offset, size=size: copy(offset, size))
