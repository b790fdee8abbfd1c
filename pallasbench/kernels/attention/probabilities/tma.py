"""`qk_softmax` on Hopper and Blackwell, which differ only in how they form the scores.

The grid is persistent. A producer streams Q and K by TMA to two consumers of 128 queries each; with
fewer to a block, K's two passes would outrun L2.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels._ring import (
    CONSUMER_REGISTERS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    Ring,
    tiles_of_this_block,
)
from pallasbench.kernels.activations import LOG2_E
from pallasbench.kernels.attention.configs import QkSoftmaxConfig
from pallasbench.kernels.attention.online_softmax import Softmax, exponent_scale, weigh
from pallasbench.kernels.attention.tiles import Tile, Tiling
from pallasbench.kernels.device import SWIZZLED, current_device

ROWS = KEYS = 128  # A consumer's scores in one step.


@dataclass(frozen=True)
class _Wgmma:
    """The consumers take turns at the tensor cores, so that one's softmax meets the other's MMA."""

    turns: Any
    layout = store_layout = plgpu.Layout.WGMMA

    @staticmethod
    def scratch() -> list[Any]:
        return [plgpu.Barrier(num_barriers=CONSUMERS)]

    def run(self, consumer: jax.Array, work: Callable[[], object]) -> None:
        pl.when(consumer == 1)(lambda: plgpu.barrier_arrive(self.turns.at[0]))
        work()
        pl.when(consumer == 0)(lambda: plgpu.barrier_wait(self.turns.at[0]))

    def start(self, consumer: jax.Array, operands: Callable[[], Any]) -> None:
        """There are no registers for a second set of scores."""

    def finish(self, consumer: jax.Array, operands: Callable[[], Any]) -> jax.Array:
        def product(scores_acc: Any) -> jax.Array:
            ready = operands()
            plgpu.barrier_wait(self.turns.at[consumer])
            plgpu.wgmma(scores_acc, *ready)
            plgpu.barrier_arrive(self.turns.at[1 - consumer])
            return scores_acc[...]

        return pl.run_scoped(product, plgpu.ACC((ROWS, KEYS), jnp.float32))


@dataclass(frozen=True)
class _Tcgen05:
    """Each consumer issues its own MMA, for the next step, as soon as it has read this step's."""

    scored: Any
    scores_tmem: Any
    layout = plgpu.Layout.TCGEN05_TMEM_NATIVE  # A row to a thread.
    store_layout = layout(8)

    @staticmethod
    def scratch() -> list[Any]:
        scored = plgpu.Barrier(num_barriers=CONSUMERS, orders_tensor_core=True)
        return [scored, plgpu.TMEM((ROWS, CONSUMERS * KEYS), jnp.float32)]

    def run(self, consumer: jax.Array, work: Callable[[], object]) -> None:
        work()

    def start(self, consumer: jax.Array, operands: Callable[[], Any]) -> None:
        scored = self.scored.at[consumer]
        plgpu.tcgen05_mma(self._scores(consumer), *operands(), scored, accumulate=False)

    def finish(self, consumer: jax.Array, operands: Callable[[], Any]) -> jax.Array:
        plgpu.barrier_wait(self.scored.at[consumer])
        scores = plgpu.async_load_tmem(self._scores(consumer), layout=self.layout)
        plgpu.wait_load_tmem()
        return scores

    def _scores(self, consumer: jax.Array) -> Any:
        return self.scores_tmem.at[:, pl.ds(consumer * KEYS, KEYS)]


def normalise(q: jax.Array, k: jax.Array, config: QkSoftmaxConfig) -> jax.Array:
    (heads, q_length, head_dim), kv_length = q.shape, k.shape[1]
    _validate(config, head_dim)
    shapes = (heads, q_length, 1, head_dim), (heads, kv_length, 1, head_dim)
    tiling = Tiling(*shapes, CONSUMERS * ROWS, KEYS)
    blocks, steps = tiling.blocks(persistent=True), pl.cdiv(kv_length, KEYS)
    scale = exponent_scale(head_dim)
    engine: Any = _Wgmma if current_device().major == 9 else _Tcgen05

    def qk_softmax_body(
        q_gmem: Any, k_gmem: Any, out_gmem: Any, smems: Any, bars: Any, engine_refs: Any
    ) -> None:
        q_smem, k_smem, out_smem = smems
        q_ring, k_ring = (Ring(*pair) for pair in bars)
        mma = engine(*engine_refs)
        block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
        my_tiles = tiles_of_this_block(tiling.tiles, blocks)
        # A block's passes go M0 W0 M1 W1 ..., measuring and writing. If it lags, M0 M1 W0 M2 W1 ...
        passes, lag = 2 * my_tiles, block & int(config.stagger)

        def tile_of(number: jax.Array) -> Tile:
            turn = (number >> 1) + lag * (2 * (number & 1) - 1)
            return tiling.locate(block + jnp.clip(turn, 0, my_tiles - 1) * blocks)

        def load(number: jax.Array) -> None:
            tile = tile_of(number)
            queries = q_gmem.at[tile.batch, pl.ds(tile.first_row, CONSUMERS * ROWS)]

            @pl.loop(0, steps)
            def _step(i: jax.Array) -> None:
                slot, filled = k_ring.claim(number * steps + i)
                keys = k_gmem.at[tile.batch, pl.ds(i * KEYS, KEYS)]
                plgpu.copy_gmem_to_smem(keys, k_smem.at[slot], filled)

                @pl.when(i == 0)
                def _queries() -> None:
                    plgpu.copy_gmem_to_smem(queries, q_smem, q_ring.claim(number)[1])

        def sweep(number: jax.Array, use: Any, initial: Any) -> Any:
            def operands(i: Any) -> Callable[[], Any]:
                queries = q_smem.at[pl.ds(warpgroup * ROWS, ROWS)]
                return lambda: (queries, k_smem.at[k_ring.wait(number * steps + i)].T)

            def step(i: jax.Array, carry: Any) -> Any:
                scores = mma.finish(warpgroup, operands(i))
                k_ring.release(number * steps + i)
                lax.cond(
                    i + 1 < steps,
                    lambda: mma.start(warpgroup, operands(i + 1)),
                    lambda: q_ring.release(number),
                )
                return use(i, scores, carry)

            q_ring.wait(number)
            mma.start(warpgroup, operands(0))
            return lax.fori_loop(0, steps, step, initial)

        def measure(number: jax.Array) -> jax.Array:
            """Each row's log2 of its total. Taken off an exponent, it also normalises."""

            def use(i: jax.Array, scores: jax.Array, softmax: Softmax) -> Softmax:
                if tiling.masked:
                    mask = functools.partial(
                        tiling.mask, first_row=0, first_key=i * KEYS, layout=mma.layout
                    )
                    scores = lax.cond(i < steps - 1, lambda x: x, mask, scores)
                return softmax.add(scores, scale, config.polynomial_keys)[0]

            peak, total = sweep(number, use, Softmax.empty(ROWS, mma.layout))
            return peak + jnp.log(total) * LOG2_E

        def write(number: jax.Array, log_total: jax.Array) -> None:
            tile = tile_of(number)
            rows = pl.ds(tile.first_row + warpgroup * ROWS, ROWS)

            def use(i: jax.Array, scores: jax.Array, _: None) -> None:
                out = weigh(scores, scale, log_total, config.polynomial_keys).astype(q.dtype)
                # The exponentials must come before the wait for the last store. The barrier holds
                # LLVM to that order, and the branch holds ptxas to it.
                out = lax.optimization_barrier(out)
                pl.when(i > 0)(lambda: plgpu.wait_smem_to_gmem(0, wait_read_only=True))
                out_smem[warpgroup] = plgpu.layout_cast(out, mma.store_layout)
                plgpu.commit_smem()
                target = out_gmem.at[tile.batch, rows, pl.ds(i * KEYS, KEYS)]
                plgpu.copy_smem_to_gmem(out_smem.at[warpgroup], target)

            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            sweep(number, use, None)

        def make_pass(number: jax.Array, measured: tuple[jax.Array, jax.Array]) -> Any:
            earlier, latest = measured
            last = number == passes - 1

            def write_due() -> Any:
                write(number, lax.cond((lag == 0) | last, lambda: latest, lambda: earlier))
                return measured

            measuring = (number == 0) | (((number & 1) == lag) & ~last)
            return lax.cond(measuring, lambda: (latest, measure(number)), write_due)

        @pl.when(warpgroup == CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            pl.loop(0, passes)(load)
            q_ring.drain(passes)
            k_ring.drain(passes * steps)

        @pl.when(warpgroup < CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            nothing = Softmax.empty(ROWS, mma.layout).total
            mma.run(warpgroup, lambda: lax.fori_loop(0, passes, make_pass, (nothing, nothing)))
            plgpu.wait_smem_to_gmem(0)

    smem_shapes = (
        (CONSUMERS * ROWS, head_dim),
        (config.stages, KEYS, head_dim),
        (CONSUMERS, ROWS, KEYS),
    )
    return plgpu.kernel(
        qk_softmax_body,
        out_type=jax.ShapeDtypeStruct((heads, q_length, kv_length), q.dtype),
        scratch_types=[
            [plgpu.SMEM(shape, q.dtype, transforms=SWIZZLED) for shape in smem_shapes],
            [Ring.barriers(slots) for slots in (1, config.stages)],
            engine.scratch(),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(q, k)


def _validate(config: QkSoftmaxConfig, head_dim: int) -> None:
    spare = current_device().smem_bytes // 2 - CONSUMERS * ROWS * (head_dim + KEYS)
    room = spare // (KEYS * head_dim)
    if not 2 <= config.stages <= room or config.polynomial_keys not in range(0, 65, 8):
        raise Unsupported(
            f"qk_softmax needs 2 to {room} stages, and polynomial_keys a multiple of 8, up to 64; "
            f"got {config}"
        )
