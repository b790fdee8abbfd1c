"""One matmul, over a batch or over groups of rows, with a gate, an epilogue and an activation."""

import triton
import triton.language as tl

from pallasbench_baselines.triton_kernels.tiles import (
    halves,
    load_span,
    load_tile,
    side_by_side,
    store_rows,
    store_tile,
)


@triton.jit
def matmul(
    a,
    b,
    up,
    p_ptr,
    q_ptr,
    out,
    STACK: tl.constexpr,
    M: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_N: tl.constexpr,
    BAND: tl.constexpr,
    STRIPS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    SPECIALIZE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """ACTIVATION(EPILOGUE(a @ b, p, q)), times a @ up if GATED.

    b is a stack of STACK matrices, each (N, K) if TRANSPOSED. a is a stack too, unless GROUPED:
    then `p_ptr` says how many rows of a each of b's matrices takes. With PROGRAMS set, that many
    programs share the tiles; otherwise each takes one.
    """
    across: tl.constexpr = (N + TILE_N - 1) // TILE_N
    if GROUPED:
        tiles = 0
        for group in tl.static_range(STACK):
            tiles += tl.cdiv(tl.load(p_ptr + group), TILE_M) * across
    else:
        tiles = STACK * ((M + TILE_M - 1) // TILE_M) * across
    first = tl.program_id(0)
    last = tiles if PROGRAMS else first + 1
    if GROUPED and not PROGRAMS and first >= tiles:  # The grid is large enough for any sizes.
        return
    width: tl.constexpr = TILE_N // STRIPS
    step: tl.constexpr = PROGRAMS if PROGRAMS else 1
    # Given two products, Triton gives every warp all columns, and each then reads all of b. Where
    # pointers allow it, the gate and `up` are therefore loaded as one tile.
    joined: tl.constexpr = GATED and isinstance(b, tl.tensor)
    if joined:
        b = side_by_side(b, up, TILE_N)

    # Blackwell's pipeliner cannot share a value between the loads and the epilogue, so the
    # epilogue counts tiles for itself.
    finished = first - step
    for tile in tl.range(
        first, last, step, flatten=PROGRAMS > 0, warp_specialize=SPECIALIZE and PROGRAMS > 0
    ):
        matrix, top, _, left = _locate(
            tile, p_ptr, STACK, M, N, TILE_M, TILE_N, BAND, GROUPED, SPECIALIZE
        )
        sums = tl.zeros((TILE_M, 2 * TILE_N if joined else TILE_N), tl.float32)
        ups = tl.zeros((TILE_M, TILE_N), tl.float32)
        for start in tl.range(0, K, TILE_K, warp_specialize=SPECIALIZE and PROGRAMS == 0):
            x = load_tile(a, 0 if GROUPED else matrix, top, start, M, K, TILE_M, TILE_K, GROUPED)
            if TRANSPOSED:
                sums = _dot(x, load_tile(b, matrix, left, start, N, K, TILE_N, TILE_K).T, sums)
            else:
                sums = _dot(x, load_tile(b, matrix, start, left, K, N, TILE_K, TILE_N), sums)
            if GATED and not joined:
                ups = _dot(x, load_tile(up, matrix, start, left, K, N, TILE_K, TILE_N), ups)
        if joined:
            sums, ups = halves(sums)

        finished += step
        matrix, top, bottom, left = _locate(
            finished, p_ptr, STACK, M, N, TILE_M, TILE_N, BAND, GROUPED, SPECIALIZE
        )
        sums_strips, ups_strips = _strips(sums, STRIPS), _strips(ups, STRIPS)
        for strip in tl.static_range(STRIPS):
            column = left + strip * width
            # A strip may lie wholly past the edge. Blackwell's pipeliner takes no branch here, so
            # it reads the last strip's operands, and stores no row.
            source = column if N % TILE_N == 0 else tl.minimum(column, (N - 1) // width * width)
            values = ACTIVATION(EPILOGUE(sums_strips[strip], p_ptr, q_ptr, top, source, M, N))
            if GATED:
                values *= ups_strips[strip]
            if isinstance(out, tl.tensor) and (GROUPED or N % TILE_N != 0):
                end = bottom if N % TILE_N == 0 else tl.where(column < N, bottom, 0)
                store_rows(out, 0 if GROUPED else matrix, top, end, column, values, M, N)
            else:
                store_tile(out, matrix, top, column, values, M, N)


@triton.jit
def _dot(a, b, sums):
    if a.dtype.is_fp8():  # Hopper sums fp8 products in about 14 bits.
        return tl.dot(a, b, sums, max_num_imprecise_acc=128)
    else:
        return tl.dot(a, b, sums, input_precision="ieee")  # The default rounds f32 to TF32.


@triton.jit
def _strips(values, STRIPS: tl.constexpr):
    """Narrow strips leave through less shared memory, which leaves room for another stage."""
    if STRIPS == 1:
        return (values,)
    else:
        left, right = halves(values)
        return _strips(left, STRIPS // 2) + _strips(right, STRIPS // 2)


@triton.jit
def _locate(
    tile,
    sizes_ptr,
    STACK: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    BAND: tl.constexpr,
    GROUPED: tl.constexpr,
    UNROLLED: tl.constexpr,
):
    """A tile's matrix, first row, the row at which that matrix or group ends, and first column."""
    across: tl.constexpr = (N + TILE_N - 1) // TILE_N
    if GROUPED:
        matrix, start, rows, tile = _find_group(tile, sizes_ptr, STACK, TILE_M, across, UNROLLED)
    else:
        each: tl.constexpr = (M + TILE_M - 1) // TILE_M * across
        matrix, start, rows = tile // each, 0, M
        tile %= each
    # Tiles go column by column through bands of rows, for L2's sake.
    band, position = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = tl.minimum((rows + TILE_M - 1) // TILE_M - band, BAND)
    top = start + (band + position % height) * TILE_M
    return matrix, top, tl.minimum(start + rows, M), position // height * TILE_N


@triton.jit
def _find_group(
    tile,
    sizes_ptr,
    GROUPS: tl.constexpr,
    TILE_M: tl.constexpr,
    ACROSS: tl.constexpr,
    UNROLLED: tl.constexpr,
):
    """A tile's group, that group's first row and its size, and the tile's number within it."""
    if UNROLLED:  # Specialised warps take no `while`. Without them, this form spills.
        group, start, rows, below, left_over = 0, 0, 0, 0, tile
        for index in tl.static_range(GROUPS):
            size, reached = tl.load(sizes_ptr + index), left_over >= 0
            group, tile = tl.where(reached, index, group), tl.where(reached, left_over, tile)
            start, rows = tl.where(reached, below, start), tl.where(reached, size, rows)
            below += size
            left_over -= tl.cdiv(size, TILE_M) * ACROSS
    else:
        group, start, rows = 0, 0, tl.load(sizes_ptr)
        while tile >= tl.cdiv(rows, TILE_M) * ACROSS and group < GROUPS - 1:
            tile -= tl.cdiv(rows, TILE_M) * ACROSS
            group, start = group + 1, start + rows
            rows = tl.load(sizes_ptr + group)
    return group, start, rows, tile


# Epilogues. Each takes a strip of f32 sums whose corner is at (top, left).


@triton.jit
def plain(sums, p_ptr, q_ptr, top, left, M: tl.constexpr, N: tl.constexpr):
    return sums


@triton.jit
def add_bias(sums, bias_ptr, q_ptr, top, left, M: tl.constexpr, N: tl.constexpr):
    return sums + load_span(bias_ptr, left, N, sums.shape[1])[None, :]


@triton.jit
def add_residual(sums, residual_ptr, q_ptr, top, left, M: tl.constexpr, N: tl.constexpr):
    residual = load_tile(residual_ptr, 0, top, left, M, N, sums.shape[0], sums.shape[1])
    return sums + residual.to(tl.float32)


@triton.jit
def rescale(sums, a_scale_ptr, b_scale_ptr, top, left, M: tl.constexpr, N: tl.constexpr):
    return sums * (tl.load(a_scale_ptr) * tl.load(b_scale_ptr))


@triton.jit
def distance(sums, squares_ptr, q_ptr, top, left, M: tl.constexpr, N: tl.constexpr):
    """|x - y| from x.y and the squared norms. On the diagonal only rounding error would be left."""
    rows, columns = top + tl.arange(0, sums.shape[0]), left + tl.arange(0, sums.shape[1])
    of_rows = load_span(squares_ptr, top, M, sums.shape[0])
    of_columns = load_span(squares_ptr, left, N, sums.shape[1])
    squares = tl.maximum(of_rows[:, None] + of_columns[None, :] - 2 * sums, 0.0)
    return tl.where(rows[:, None] == columns[None, :], 0.0, tl.sqrt(squares))
