"""GGUF's block formats, described once for the kernels that read and write them.

A row of weights is cut into blocks. Each weight is `scale * level - minimum`. Its level is
`code - zero`, and its code a small unsigned integer. In every format, a *run* of 16 adjacent
weights shares its scale, and keeps each field of its codes in 16 adjacent bytes, at one shift. A
*piece* is two runs, its *sides*, which share bytes where the format packs two codes in one.

The functions here take a piece's number within its block, which may be known only at run time,
and a comptime side. They read no memory: `block_reading` does that.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy import bitcast, cube, f16, f32, i8, select, u16, u32

RUN = 16
PIECE = 2 * RUN


class Run(NamedTuple):
    column: Any  # of its first weight, within the block
    fields: Any  # from the lowest bits up: each one's byte offset, shift and number of bits


class Format(NamedTuple):
    items: int  # weights in a block
    size: int  # bytes in a block
    zero: int
    run: Any  # (piece, side) -> Run
    header: Any  # piece -> the offset and the size, up to 4 bytes, of each part of its scales
    scales: Any  # (those parts as u32, piece, side) -> the scale, and the minimum or None
    is_signed: bool = False  # a code is stored with its top bit flipped


@cube
def _half(bits: Any) -> Any:
    return bitcast(f16, bits.astype(u16)).astype(f32)


@cube
def _one_half(piece: Any) -> Any:
    return [(0, 2)]


@cube
def _one_scale(header: Any, piece: Any, side: int) -> Any:
    return _half(header[0]), None


@cube
def _q8_0_run(piece: Any, side: int) -> Run:
    return Run(RUN * side, [(2 + RUN * side, 0, 8)])


@cube
def _q4_0_run(piece: Any, side: int) -> Run:
    return Run(RUN * side, [(2, 4 * side, 4)])


@cube
def _q4_k_run(piece: Any, side: int) -> Run:
    return Run(64 * (piece >> 1) + 32 * side + RUN * (piece & 1), [(16 + RUN * piece, 4 * side, 4)])


@cube
def _q5_k_run(piece: Any, side: int) -> Run:
    fields = [(48 + RUN * piece, 4 * side, 4), (16 + RUN * (piece & 1), (piece & 6) + side, 1)]
    return Run(_q4_k_run(piece, side).column, fields)


@cube
def _four_words(piece: Any) -> Any:
    return [(offset, 4) for offset in (0, 4, 8, 12)]


@cube
def _six_bit_scales(header: Any, piece: Any, side: int) -> Any:
    """Each 32 weights have a 6-bit multiple of each of two halves.

    Those of the first four such groups are the low bits of bytes 4 to 7 and 8 to 11. The last four
    have their low bits in bytes 12 to 15, and their top two in the bits that the first left free.
    """
    halves, scales, minima, rest = header
    # Shifts and masks, which a loop over rows works out once, and not a choice between formulas.
    shift, is_early = 8 * (piece & 2), piece < 4
    own_shift = select(is_early, shift, shift + 2)
    own_mask, rest_mask = (
        select(is_early, u32(a), u32(b)) for a, b in ((0x3F3F, 0x3030), (0, 0xF0F))
    )
    pairs = [
        own >> own_shift & own_mask | rest >> shift + more & rest_mask
        for own, more in ((scales, 0), (minima, 4))
    ]
    scale, minimum = [f32(pair >> 8 * side & 255) for pair in pairs]
    return _half(halves) * scale, _half(halves >> 16) * minimum


@cube
def _q6_k_run(piece: Any, side: int) -> Run:
    top = 128 + 32 * (piece >> 2) + RUN * (piece & 1), (piece & 2) + 4 * side, 2
    column = 128 * (piece >> 2) + 64 * side + RUN * (piece & 3)
    return Run(column, [(RUN * piece, 4 * side, 4), top])


@cube
def _q6_k_header(piece: Any) -> Any:
    return [(208, 2), *[(192 + 8 * (piece >> 2) + 4 * side + (piece & 3), 1) for side in range(2)]]


@cube
def _q6_k_scales(header: Any, piece: Any, side: int) -> Any:
    return _half(header[0]) * f32(header[1 + side].astype(i8)), None


FORMATS = {
    "Q8_0": Format(32, 34, 128, _q8_0_run, _one_half, _one_scale, is_signed=True),
    "Q4_0": Format(32, 18, 8, _q4_0_run, _one_half, _one_scale),
    "Q4_K": Format(256, 144, 0, _q4_k_run, _four_words, _six_bit_scales),
    "Q5_K": Format(256, 176, 0, _q5_k_run, _four_words, _six_bit_scales),
    "Q6_K": Format(256, 210, 32, _q6_k_run, _q6_k_header, _q6_k_scales),
}


@cube
def codes_of(format: Any, run: Any, fields: Any, ones: int) -> Any:
    """Joins the bytes, or words, that hold each field. `ones` has a 1 in each of their bytes."""
    codes: Any = 0
    position = 0
    for (_, shift, bits), field in zip(run.fields, fields, strict=True):
        codes, position = (
            codes | (field >> shift & ones * ((1 << bits) - 1)) << position,
            position + bits,
        )
    return codes ^ ones * 128 if format.is_signed else codes
