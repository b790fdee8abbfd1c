"""How rows reach a block of the mma backward kernels, and how they leave it.

An A100 copies by cp.async and a B200 by TMA. On both, rows beyond the end arrive as zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.kernels.attention.ampere_scores import SCORES, fetch
from pallasbench.kernels.device import current_device

ROW_BYTES = 64  # The wider swizzle takes twice the address registers, and there are none to spare.
_STRIP = 8  # Divides every length.
_STRIP_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 32), (2, 32), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def barriers(slots: int, copies: int = 1) -> Any:
    """Scratch for slots that each take `copies` copies. cp.async needs none."""
    if current_device().major == 8:
        return None
    return plgpu.Barrier(num_arrivals=copies, num_barriers=slots)


def copy(gmem: Any, smem: Any, barrier: Any) -> None:
    """Starts a copy, once every warp has finished with `smem`: Mosaic puts a barrier before it."""
    if barrier is None:
        fetch(gmem, smem)
    else:
        plgpu.copy_gmem_to_smem(gmem, smem, barrier)


def finish_reading() -> None:
    """Call before a copy overwrites what was read. TMA needs a fence besides the barrier."""
    if current_device().major != 8:
        plgpu.commit_smem()


def wait(barrier: Any) -> None:
    if barrier is None:
        plgpu.wait_gmem_to_smem(0)
    else:
        plgpu.barrier_wait(barrier)


def copy_rows(gmem: Any, first: Any, smem: Any, barrier: Any) -> None:
    """`copy`, from row `first` on, which is a multiple of the rows of `smem`."""
    rows, length = smem.shape[0], gmem.shape[0]

    def whole() -> None:
        copy(gmem.at[pl.ds(first, rows)], smem, barrier)

    def ragged() -> None:
        smem[...] = plgpu.layout_cast(jnp.zeros(smem.shape, smem.dtype), _STRIP_LAYOUT)
        _move_strips(gmem, length - length % rows, smem, 0, length % rows)
        if barrier is not None:
            plgpu.commit_smem()
            plgpu.barrier_arrive(barrier)

    # cp.async clips nothing. TMA does, unless its box is longer than the array.
    if barrier is not None and length > rows:
        whole()
    else:
        _whole_or_ragged(first, rows, length, whole, ragged)


def store_rows(x: jax.Array, smem: Any, gmem: Any, first: Any) -> None:
    """Writes the rows that lie within `gmem`. They pass through `smem`, for 16-byte stores."""
    rows, length = smem.shape[0], gmem.shape[0]

    def whole() -> None:
        layout = plgpu.Layout.SMEM_GMEM_COPY(smem.shape, smem.dtype, swizzle=ROW_BYTES)
        gmem[pl.ds(first, rows)] = plgpu.load(smem, layout=layout)

    def ragged() -> None:
        _move_strips(smem, 0, gmem, length - length % rows, length % rows)

    smem[...] = x.astype(smem.dtype)
    _whole_or_ragged(first, rows, length, whole, ragged)


def load_per_row(gmem: Any, first: Any, smem: Any, beyond: float) -> jax.Array:
    """A number for each row of the scores, as many as `smem` holds. Only a ragged end uses it."""
    (rows,), (length,), layout = smem.shape, gmem.shape, SCORES.reduce(1)

    def whole() -> jax.Array:
        return plgpu.load(gmem.at[pl.ds(first, rows)], layout=layout, optimized=False)

    def ragged() -> jax.Array:
        smem[...] = plgpu.layout_cast(jnp.full((rows,), beyond, smem.dtype), layout)

        @pl.loop(0, length % rows // _STRIP)
        def _(i: jax.Array) -> None:
            strip = gmem.at[pl.ds(length - length % rows + i * _STRIP, _STRIP)]
            values = plgpu.load(strip, layout=SCORES.reduce(0), optimized=False)
            smem[pl.ds(i * _STRIP, _STRIP)] = values

        return plgpu.load(smem, layout=layout)

    return _whole_or_ragged(first, rows, length, whole, ragged)


class Stream(NamedTuple):
    """An operand that changes from step to step. `fill(step, slot, barrier)` starts its copy."""

    fill: Callable[[Any, Any, Any], None]
    filled: Any

    def barrier(self, slot: Any) -> Any:
        return None if self.filled is None else self.filled.at[slot]


@dataclass(frozen=True)
class Pipeline:
    """Two operands, of which a step both needs and finishes with the `early` one first.

    With two stages, a step's copies run during the step before. With one, each operand arrives
    during the product that needs only the other. Either way a wait is for every copy in flight, so
    nothing counts cp.async's groups, and a ragged step need not add one.
    """

    early: Stream
    late: Stream
    stages: int
    steps: Any

    def start(self) -> None:
        self._fill(0, *(self.early, self.late)[: self.stages])

    def need_early(self, step: jax.Array) -> Any:
        """Gives the step's slot."""
        wait(self.early.barrier(self._slot(step)))
        if self.stages == 1:
            self._fill(step, self.late)
        else:
            self._fill(step + 1, self.early, self.late)
        return self._slot(step)

    def need_late(self, step: jax.Array) -> None:
        if self.stages == 1 or self.late.filled is not None:
            wait(self.late.barrier(self._slot(step)))

    def release_early(self, step: jax.Array) -> None:
        """Call after `need_late`."""
        if self.stages == 1:
            self._fill(step + 1, self.early)

    def _slot(self, step: Any) -> Any:
        return 0 if self.stages == 1 else jnp.int32(step) & 1

    def _fill(self, step: Any, *streams: Stream) -> None:
        @pl.when(step < self.steps)
        def _() -> None:
            finish_reading()
            slot = self._slot(step)
            for stream in streams:
                stream.fill(step, slot, stream.barrier(slot))


def _whole_or_ragged(
    first: Any, rows: int, length: int, whole: Callable[[], Any], ragged: Callable[[], Any]
) -> Any:
    if length % rows == 0:
        return whole()
    return ragged() if length < rows else lax.cond(first + rows <= length, whole, ragged)


def _move_strips(source: Any, source_row: int, target: Any, target_row: int, rows: int) -> None:
    @pl.loop(0, rows // _STRIP)
    def _(i: jax.Array) -> None:
        strip = source.at[pl.ds(source_row + i * _STRIP, _STRIP)]
        values = plgpu.load(strip, layout=_STRIP_LAYOUT, optimized=False)
        target[pl.ds(target_row + i * _STRIP, _STRIP)] = values
