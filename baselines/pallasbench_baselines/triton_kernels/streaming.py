"""Kernels with no reduction, whose programs each write one span or tile."""

import triton
import triton.language as tl

from pallasbench_baselines.triton_kernels.formulas import exp
from pallasbench_baselines.triton_kernels.tiles import load_span, load_tile, store_span, store_tile


@triton.jit
def elementwise(
    x_ptr,
    y_ptr,
    out_ptr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMULA: tl.constexpr,
    BINARY: tl.constexpr,
):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    x = load_span(x_ptr, start, SIZE, BLOCK)
    out = FORMULA(x, load_span(y_ptr, start, SIZE, BLOCK)) if BINARY else FORMULA(x)
    store_span(out_ptr, start, out, SIZE)


@triton.jit
def _corner(COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Programs take tiles in the order of memory."""
    across: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    return tl.program_id(0) // across * HEIGHT, tl.program_id(0) % across * WIDTH


@triton.jit
def _per_row(ptr, top, ROWS: tl.constexpr, HEIGHT: tl.constexpr):
    rows = top + tl.arange(0, HEIGHT)[:, None]
    return tl.load(ptr + (rows if ROWS % HEIGHT == 0 else tl.minimum(rows, ROWS - 1)))


@triton.jit
def outer_product(
    a_ptr,
    b_ptr,
    out_ptr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    top, left = _corner(COLUMNS, HEIGHT, WIDTH)
    a = _per_row(a_ptr, top, ROWS, HEIGHT).to(tl.float32)
    b = load_span(b_ptr, left, COLUMNS, WIDTH)
    store_tile(out_ptr, 0, top, left, a * b[None, :], ROWS, COLUMNS)


@triton.jit
def embedding_lookup(
    table_ptr,
    ids_ptr,
    out_ptr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    top, left = _corner(COLUMNS, HEIGHT, WIDTH)
    ids = _per_row(ids_ptr, top, ROWS, HEIGHT).to(tl.int64)
    columns = left + tl.arange(0, WIDTH)[None, :]
    values = tl.load(table_ptr + ids * COLUMNS + columns, mask=columns < COLUMNS)
    store_tile(out_ptr, 0, top, left, values, ROWS, COLUMNS)


@triton.jit
def cross_entropy_backward(
    dloss_ptr,
    logits_ptr,
    labels_ptr,
    lse_ptr,
    out_ptr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    top, left = _corner(COLUMNS, HEIGHT, WIDTH)
    logits = load_tile(logits_ptr, 0, top, left, ROWS, COLUMNS, HEIGHT, WIDTH).to(tl.float32)
    dloss = _per_row(dloss_ptr, top, ROWS, HEIGHT).to(tl.float32)
    chosen = tl.arange(0, WIDTH)[None, :] == _per_row(labels_ptr, top, ROWS, HEIGHT) - left
    weights = exp(logits - _per_row(lse_ptr, top, ROWS, HEIGHT))
    store_tile(out_ptr, 0, top, left, tl.where(chosen, weights - 1, weights) * dloss, ROWS, COLUMNS)


@triton.jit
def one_hot(
    ids_ptr,
    out_ptr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    top, left = _corner(COLUMNS, HEIGHT, WIDTH)
    chosen = tl.arange(0, WIDTH)[None, :] == _per_row(ids_ptr, top, ROWS, HEIGHT) - left
    out = tl.where(chosen, 1.0, 0.0).to(out_ptr.dtype.element_ty)
    if WIDTH == COLUMNS:  # As a span, so that stores are 16 bytes wide however short a row is.
        store_span(out_ptr, top.to(tl.int64) * COLUMNS, out.reshape(HEIGHT * WIDTH), ROWS * COLUMNS)
    else:
        store_tile(out_ptr, 0, top, left, out, ROWS, COLUMNS)


@triton.jit
def rope(
    x_ptr,
    cos_ptr,
    sin_ptr,
    out_ptr,
    LENGTH: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
):
    """A program takes HEIGHT heads of one token, and reads that token's angles once."""
    per_token: tl.constexpr = (HEADS + HEIGHT - 1) // HEIGHT
    token, top = tl.program_id(0) // per_token, tl.program_id(0) % per_token * HEIGHT
    first = load_tile(x_ptr, token, top, 0, HEADS, 2 * PAIRS, HEIGHT, PAIRS).to(tl.float32)
    second = load_tile(x_ptr, token, top, PAIRS, HEADS, 2 * PAIRS, HEIGHT, PAIRS).to(tl.float32)
    cos = load_tile(cos_ptr, 0, token % LENGTH, 0, LENGTH, PAIRS, 1, PAIRS)
    sin = load_tile(sin_ptr, 0, token % LENGTH, 0, LENGTH, PAIRS, 1, PAIRS)
    store_tile(out_ptr, token, top, 0, first * cos - second * sin, HEADS, 2 * PAIRS)
    store_tile(out_ptr, token, top, PAIRS, second * cos + first * sin, HEADS, 2 * PAIRS)


@triton.jit
def transpose(
    x_ptr,
    other_ptr,
    out_ptr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ADDS: tl.constexpr,
):
    """x.T + other if ADDS, and otherwise (x * other[:, None]).T."""
    top, left = _corner(COLUMNS, HEIGHT, WIDTH)
    x = load_tile(x_ptr, 0, top, left, ROWS, COLUMNS, HEIGHT, WIDTH)
    if ADDS:
        other = load_tile(other_ptr, 0, left, top, COLUMNS, ROWS, WIDTH, HEIGHT)
        out = x.T.to(tl.float32) + other.to(tl.float32)
    else:
        out = (x.to(tl.float32) * _per_row(other_ptr, top, ROWS, HEIGHT).to(tl.float32)).T
    store_tile(out_ptr, 0, left, top, out, COLUMNS, ROWS)
