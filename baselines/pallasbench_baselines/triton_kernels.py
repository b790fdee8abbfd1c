"""Triton kernels. Shapes are compile-time constants, as they are for Pallas and XLA."""

import triton
import triton.language as tl


@triton.jit
def softmax(x_ptr, out_ptr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """One program a row, in one pass."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * COLUMNS + columns
    inside = columns < COLUMNS
    x = tl.load(x_ptr + offsets, mask=inside, other=float("-inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, axis=0))
    out = weights * (1.0 / tl.sum(weights, axis=0))
    tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), mask=inside)


@triton.jit
def matmul(
    a_ptr,
    b_ptr,
    out_ptr,
    M: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_N: tl.constexpr,
    BAND: tl.constexpr,
):
    """One program a tile. Tiles go column by column through bands of rows, for L2's sake."""
    band_tiles = BAND * tl.cdiv(N, TILE_N)
    top = tl.program_id(0) // band_tiles * BAND
    height = tl.minimum(tl.cdiv(M, TILE_M) - top, BAND)
    position = tl.program_id(0) % band_tiles
    rows = (top + position % height) * TILE_M + tl.arange(0, TILE_M)
    columns = position // height * TILE_N + tl.arange(0, TILE_N)
    depth = tl.arange(0, TILE_K)

    # Rows and columns past the edge wrap around, so only a ragged K needs masks in the loop.
    a_ptrs = a_ptr + (rows % M)[:, None] * K + depth[None, :]
    b_ptrs = b_ptr + depth[:, None] * N + (columns % N)[None, :]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, K, TILE_K):
        if K % TILE_K == 0:
            a, b = tl.load(a_ptrs), tl.load(b_ptrs)
        else:
            a = tl.load(a_ptrs, mask=depth[None, :] < K - start, other=0.0)
            b = tl.load(b_ptrs, mask=depth[:, None] < K - start, other=0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")  # The default rounds f32 to TF32.
        a_ptrs += TILE_K
        b_ptrs += TILE_K * N

    inside = (rows[:, None] < M) & (columns[None, :] < N)
    out_ptrs = out_ptr + rows[:, None] * N + columns[None, :]
    tl.store(out_ptrs, sums.to(out_ptr.dtype.element_ty), mask=inside)
