"""The elementwise family: one streaming kernel, handed a function of f32 values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallasbench.errors import Unsupported
from pallasbench.kernels import activations
from pallasbench.kernels._vectors import Span, cover, widest_vector
from pallasbench.kernels.device import FLOAT_DTYPES, WARPGROUP_THREADS, require_dtype

MAX_ELEMENTS = 2**31 - 1  # Offsets are 32-bit.


@dataclass(frozen=True)
class ElementwiseConfig:
    """`vectors` is the number of 16-byte loads that a thread makes from each operand."""

    vectors: int

    @classmethod
    def choose(cls, *_: Any) -> "ElementwiseConfig":
        # Two loads a thread keep about 48 KiB in flight on an SM, enough to cover DRAM latency.
        return cls(vectors=2)


def elementwise(
    op: Callable[..., jax.Array], *operands: jax.Array, config: ElementwiseConfig | None = None
) -> jax.Array:
    """`op(*operands)`, computed in f32 and rounded once. The operands have one shape and dtype."""
    config = config or ElementwiseConfig.choose(*operands)
    shape, dtype, size = operands[0].shape, operands[0].dtype, operands[0].size
    require_dtype("an elementwise kernel", FLOAT_DTYPES, *operands)
    if any(x.shape != shape for x in operands):
        shapes = [x.shape for x in operands]
        raise Unsupported(f"an elementwise kernel does not broadcast; got shapes {shapes}")
    if not WARPGROUP_THREADS <= size <= MAX_ELEMENTS:
        raise Unsupported(f"an elementwise kernel needs 128 to 2^31 - 1 elements; got {size}")
    if config.vectors < 1:
        raise Unsupported(f"an elementwise kernel needs vectors >= 1; got {config.vectors}")

    vector = widest_vector(dtype)
    tile = WARPGROUP_THREADS * vector * config.vectors
    full_tiles = size // tile
    blocks = max(full_tiles, 1)
    remainder = cover(full_tiles * tile, size, vector)

    def elementwise_body(*refs: Any) -> None:
        *in_gmems, out_gmem = refs
        block = lax.axis_index("block")

        def apply(*spans: Span) -> None:
            for span in spans:
                span.store(out_gmem, op(*(span.load(x).astype(jnp.float32) for x in in_gmems)))

        if full_tiles:
            apply(Span(block * tile, tile, vector))
        if remainder:  # It can overlap the last full tile, so the same block takes both.
            pl.when(block == blocks - 1)(lambda: apply(*remainder))

    out = plgpu.kernel(
        elementwise_body,
        out_type=jax.ShapeDtypeStruct((size,), dtype),
        grid=(blocks,),
        grid_names=("block",),
        # No address is both read and written, so stores need no barriers around them.
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
    )(*(x.reshape(size) for x in operands))
    return out.reshape(shape)


def add(x: jax.Array, y: jax.Array, *, config: ElementwiseConfig | None = None) -> jax.Array:
    """x + y."""
    return elementwise(jnp.add, x, y, config=config)


def gelu(x: jax.Array, *, config: ElementwiseConfig | None = None) -> jax.Array:
    """GELU in its tanh form."""
    return elementwise(activations.gelu, x, config=config)
