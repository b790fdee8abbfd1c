"""A motif scan, as a product with a banded matrix."""

import triton
import triton.language as tl


@triton.jit
def pwm_scan(
    sequence_ptr,
    pwm_ptr,
    out_ptr,
    LENGTH: tl.constexpr,
    MOTIF: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
    HALO: tl.constexpr,
    TILES: tl.constexpr,
):
    """A row holds SPAN positions. Its windows also reach into the HALO positions that follow.

    Directly, a window takes 48 multiply-adds and as many conversions for 10 bytes of traffic,
    which is more than a GPU has time for.
    """
    windows: tl.constexpr = LENGTH - MOTIF + 1
    own, beyond = _band(pwm_ptr, 0, SPAN, SPAN, MOTIF), _band(pwm_ptr, SPAN, HALO, SPAN, MOTIF)
    for tile in range(TILES):
        first = (tl.program_id(0) * TILES + tile) * (HEIGHT * SPAN)
        starts = first + tl.arange(0, HEIGHT)[:, None] * SPAN
        sums = tl.dot(_bases(sequence_ptr, starts, SPAN, LENGTH), own, input_precision="ieee")
        halo = _bases(sequence_ptr, starts + SPAN, HALO, LENGTH)
        sums = tl.dot(halo, beyond, sums, input_precision="ieee")
        scores = sums.to(out_ptr.dtype.element_ty)
        places = starts + tl.arange(0, SPAN)[None, :]
        if first + HEIGHT * SPAN <= windows:  # A mask with an odd bound would narrow the stores.
            tl.store(out_ptr + places, scores)
        else:
            tl.store(out_ptr + places, scores, mask=places < windows)


@triton.jit
def _bases(sequence_ptr, starts, POSITIONS: tl.constexpr, LENGTH: tl.constexpr):
    places = 4 * starts + tl.arange(0, 4 * POSITIONS)[None, :]
    return tl.load(sequence_ptr + places, mask=places < 4 * LENGTH, other=0.0)


@triton.jit
def _band(
    pwm_ptr, FIRST: tl.constexpr, POSITIONS: tl.constexpr, SPAN: tl.constexpr, MOTIF: tl.constexpr
):
    """What each base at each of these positions adds to each of a row's windows."""
    entries = tl.arange(0, 4 * POSITIONS)[:, None]
    offsets = FIRST + entries // 4 - tl.arange(0, SPAN)[None, :]
    inside = (offsets >= 0) & (offsets < MOTIF)
    return tl.load(pwm_ptr + entries % 4 * MOTIF + offsets, mask=inside, other=0.0)
