"""Attention, and the softmax of its scores."""

from dataclasses import dataclass
from typing import Any, Self

from jax.experimental.pallas import cdiv

from pallasbench import Unsupported
from pallasbench.kernels.device import current_device
from pallasbench.runtimes.triton_plan import Buffer, launch
from pallasbench_baselines.triton_ops._entry import entry, half_only

HEAD_DIMS = (16, 32, 64, 128)


@dataclass(frozen=True)
class AttentionConfig:
    tile_q: int
    tile_k: int
    num_warps: int
    num_stages: int
    tma: bool = False
    warp_specialize: bool = False
    max_registers: int = 0  # For a thread, on average over the specialised warps. 0 sets no limit.

    @classmethod
    def choose(cls, *inputs: Any) -> Self:
        return cls.candidates(*inputs)[0]

    @classmethod
    def candidates(cls, *inputs: Any, causal: bool = False) -> list[Self]:
        """The heuristic's choice comes first."""
        major = current_device().major
        if major == 9:
            tiles = ((128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (64, 64, 4, 3))
            return [*(cls(*tile, tma=True) for tile in tiles), cls(128, 64, 8, 3)]
        if major == 10:
            widths = (64, 128) if causal else (128, 64)  # With a mask, the wider spills.
            return [
                *(cls(128, k, 4, stages, True, True, 168) for k in widths for stages in (3, 2)),
                cls(128, 64, 4, 2, tma=True),
                cls(128, 128, 8, 2, tma=True),
            ]
        # With 32 queries a warp, each key is read from shared memory half as often as with 16. But
        # there is then no register to spare for a mask.
        tall = [] if causal else [cls(128, 32, 4, 3), cls(128, 32, 4, 4)]
        return [
            *tall,
            cls(128, 64, 8, 3),
            cls(128, 128, 8, 2),
            cls(64, 64, 4, 3),
            cls(64, 32, 4, 3),
        ]


@dataclass(frozen=True)
class ScoresConfig:
    tile_q: int
    tile_k: int
    num_warps: int
    num_stages: int
    tma: bool = False

    @classmethod
    def choose(cls, q: Any, k: Any) -> Self:
        return cls.candidates(q, k)[0]

    @classmethod
    def candidates(cls, q: Any, k: Any) -> list[Self]:
        tma = current_device().major in (9, 10) and k.shape[1] % 8 == 0
        # Two programs of the first fit in an SM, so that one's exp overlaps the other's products.
        tiles = ((128, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 3), (128, 64, 4, 2))
        return [cls(*tile, tma) for tile in (*tiles, (256, 64, 8, 3))]


def _require_head_dim(head_dim: int) -> None:
    if head_dim not in HEAD_DIMS:
        raise Unsupported(f"needs a head_dim among {HEAD_DIMS}; got {head_dim}")


def flash_attention(
    q: Buffer, k: Buffer, v: Buffer, *, config: AttentionConfig, causal: bool = False
) -> Buffer:
    from pallasbench_baselines.triton_kernels import attention

    (batch, queries, heads, head_dim), keys = q.shape, k.shape[1]
    _require_head_dim(head_dim)
    if causal and queries != keys:
        raise Unsupported(f"a causal mask needs as many keys as queries; got {keys} and {queries}")
    out = Buffer(q.shape, q.dtype)

    def stack(x: Buffer, height: int) -> Buffer:
        x = x.reshape(batch, -1, heads * head_dim)
        return x.tiled(height, head_dim) if config.tma else x

    launch(
        attention.flash_attention,
        (stack(q, config.tile_q), stack(k, config.tile_k), stack(v, config.tile_k)),
        (stack(out, config.tile_q),),
        grid=(cdiv(queries, config.tile_q), heads, batch),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        maxnreg=config.max_registers,
        QUERIES=queries,
        KEYS=keys,
        HEADS=heads,
        HEAD_DIM=head_dim,
        TILE_Q=config.tile_q,
        TILE_K=config.tile_k,
        SPECIALIZE=config.warp_specialize,
        BY_HALVES=config.warp_specialize and current_device().major == 10,
        CAUSAL=causal,
    )
    return out


def qk_softmax(q: Buffer, k: Buffer, *, config: ScoresConfig) -> Buffer:
    from pallasbench_baselines.triton_kernels import attention

    (heads, queries, head_dim), keys = q.shape, k.shape[1]
    _require_head_dim(head_dim)
    target = out = Buffer((heads, queries, keys), q.dtype)
    if config.tma:
        q, k = q.tiled(config.tile_q, head_dim), k.tiled(config.tile_k, head_dim)
        target = out.tiled(config.tile_q, config.tile_k)
    launch(
        attention.qk_softmax,
        (q, k),
        (target,),
        grid=(cdiv(queries, config.tile_q), heads),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        QUERIES=queries,
        KEYS=keys,
        HEAD_DIM=head_dim,
        TILE_Q=config.tile_q,
        TILE_K=config.tile_k,
    )
    return out


IMPLEMENTATIONS = (
    entry("L2/qk_softmax", qk_softmax, ScoresConfig, half_only),
    entry("L3/flash_attention", flash_attention, AttentionConfig, half_only),
)
