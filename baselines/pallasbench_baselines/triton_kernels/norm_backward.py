"""The gradients of RMS and layer normalisation, in one pass over the rows and with no atomics."""

import triton
import triton.language as tl

from pallasbench_baselines.triton_kernels.tiles import load_span, load_tile, store_span


@triton.jit
def norm_backward(
    dy_ptr,
    x_ptr,
    scale_ptr,
    mean_ptr,
    rstd_ptr,
    dx_ptr,
    partials_ptr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PROGRAMS: tl.constexpr,
    STAGES: tl.constexpr,
    CENTRED: tl.constexpr,
):
    """Each program takes every PROGRAMS-th row, and leaves its share of the sums over rows."""
    program = tl.program_id(0)
    scale = load_span(scale_ptr, 0, COLUMNS, BLOCK)
    dscale, dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    # Triton does not pipeline the loads of scalars, so those of the next row are made by hand.
    mean, rstd = tl.load(mean_ptr + program).to(tl.float32), tl.load(rstd_ptr + program)
    for row in tl.range(program, ROWS, PROGRAMS, num_stages=STAGES):
        following = tl.minimum(row + PROGRAMS, ROWS - 1)
        next_mean = tl.load(mean_ptr + following).to(tl.float32)
        next_rstd = tl.load(rstd_ptr + following)
        offset = tl.cast(row, tl.int64) * COLUMNS
        dy = load_span(dy_ptr + offset, 0, COLUMNS, BLOCK)
        x = load_span(x_ptr + offset, 0, COLUMNS, BLOCK)
        normed = (x - mean) * rstd if CENTRED else x * rstd
        scaled = dy * scale
        dscale += dy * normed
        dx = scaled - normed * (tl.sum(scaled * normed) * (1 / COLUMNS))
        if CENTRED:
            dbias += dy
            dx -= tl.sum(scaled) * (1 / COLUMNS)
        store_span(dx_ptr + offset, 0, dx * rstd, COLUMNS)
        mean, rstd = next_mean, next_rstd
    store_span(partials_ptr + program * COLUMNS, 0, dscale, COLUMNS)
    if CENTRED:
        store_span(partials_ptr + (PROGRAMS + program) * COLUMNS, 0, dbias, COLUMNS)


@triton.jit
def sum_partials(
    partials_ptr,
    dscale_ptr,
    dbias_ptr,
    PROGRAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The grid's second axis has a place for each output. `dbias_ptr` may be None."""
    left, which = tl.program_id(0) * WIDTH, tl.program_id(1)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for top in tl.static_range(0, PROGRAMS, HEIGHT):
        sums += load_tile(partials_ptr, which, top, left, PROGRAMS, COLUMNS, HEIGHT, WIDTH)
    total = tl.sum(sums, axis=0)
    if which == 0:
        store_span(dscale_ptr, left, total, COLUMNS)
    elif dbias_ptr is not None:
        store_span(dbias_ptr, left, total, COLUMNS)
