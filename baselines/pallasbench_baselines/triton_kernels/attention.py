"""Flash attention, and the softmax of its scores alone."""

import triton
import triton.language as tl

from pallasbench_baselines.triton_kernels.formulas import LOG2_E
from pallasbench_baselines.triton_kernels.tiles import halves, load_tile, store_tile


@triton.jit
def flash_attention(
    q,
    k,
    v,
    out,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    SPECIALIZE: tl.constexpr,
    BY_HALVES: tl.constexpr,
    CAUSAL: tl.constexpr,
):
    """Operands are (batch, length, heads * head_dim). CAUSAL needs as many keys as queries."""
    # Under a causal mask the last queries have the most work, so they start first.
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_Q
    left, batch = tl.program_id(1) * HEAD_DIM, tl.program_id(2)
    width: tl.constexpr = HEADS * HEAD_DIM
    scale: tl.constexpr = LOG2_E / HEAD_DIM**0.5
    queries = load_tile(q, batch, top, left, QUERIES, width, TILE_Q, HEAD_DIM)
    peaks = tl.full((TILE_Q,), float("-inf"), tl.float32)
    totals = tl.zeros((TILE_Q,), tl.float32)
    sums = tl.zeros((TILE_Q, HEAD_DIM), tl.float32)

    # One loop over the keys that every query sees, and a second over those that need a mask.
    clear = (top if CAUSAL else KEYS) // TILE_K * TILE_K
    end = tl.minimum(top + TILE_Q, KEYS) if CAUSAL else KEYS
    for masked in tl.static_range(2 if CAUSAL or KEYS % TILE_K != 0 else 1):
        for start in tl.range(
            clear if masked else 0, end if masked else clear, TILE_K, warp_specialize=SPECIALIZE
        ):
            keys = load_tile(k, batch, start, left, KEYS, width, TILE_K, HEAD_DIM)
            scores = tl.dot(queries, keys.T)
            if masked:
                last = top + tl.arange(0, TILE_Q)[:, None] if CAUSAL else KEYS - 1
                seen = start + tl.arange(0, TILE_K)[None, :] <= last
                scores = tl.where(seen, scores, float("-inf"))
            new_peaks = tl.maximum(peaks, tl.max(scores, axis=1) * scale)
            weights = tl.exp2(scores * scale - new_peaks[:, None])
            decay = tl.exp2(peaks - new_peaks)
            added = tl.sum(weights, axis=1)
            sums = _decayed(sums, decay, BY_HALVES)
            values = load_tile(v, batch, start, left, KEYS, width, TILE_K, HEAD_DIM)
            sums = tl.dot(weights.to(values.dtype), values, sums)
            totals, peaks = totals * decay + added, new_peaks
    store_tile(out, batch, top, left, sums * (1.0 / totals)[:, None], QUERIES, width)


@triton.jit
def _decayed(sums, decay, BY_HALVES: tl.constexpr):
    """By halves, the warps that rescale tensor memory hold only half of it in registers."""
    if BY_HALVES:
        left, right = halves(sums)
        joined = tl.join(left * decay[:, None], right * decay[:, None])
        return joined.permute(0, 2, 1).reshape(sums.shape)
    else:
        return sums * decay[:, None]


@triton.jit
def qk_softmax(
    q,
    k,
    out,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
):
    """Computes the scores twice, for their statistics and to be written, and never stores them."""
    top, head = tl.program_id(0) * TILE_Q, tl.program_id(1)
    scale: tl.constexpr = LOG2_E / HEAD_DIM**0.5
    queries = load_tile(q, head, top, 0, QUERIES, HEAD_DIM, TILE_Q, HEAD_DIM)
    peaks = tl.full((TILE_Q,), float("-inf"), tl.float32)
    totals = tl.zeros((TILE_Q,), tl.float32)
    for start in range(0, KEYS, TILE_K):
        scores = tl.dot(queries, load_tile(k, head, start, 0, KEYS, HEAD_DIM, TILE_K, HEAD_DIM).T)
        if KEYS % TILE_K != 0:
            scores = tl.where(tl.arange(0, TILE_K)[None, :] < KEYS - start, scores, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, axis=1) * scale)
        added = tl.sum(tl.exp2(scores * scale - new_peaks[:, None]), axis=1)
        totals, peaks = totals * tl.exp2(peaks - new_peaks) + added, new_peaks
    shifts = (peaks + tl.log2(totals))[:, None]
    for start in range(0, KEYS, TILE_K):
        scores = tl.dot(queries, load_tile(k, head, start, 0, KEYS, HEAD_DIM, TILE_K, HEAD_DIM).T)
        store_tile(out, head, top, start, tl.exp2(scores * scale - shifts), QUERIES, KEYS)
