"""Reads the blocks of `block_formats` from memory.

`words` is all the weights' bytes, from `readable`, and `start` is the byte at which a block starts.
Some formats' blocks start at any even byte. A GPU spends a cycle on each cache line that each of a
plane's loads touches, so it pays to load wide, aligned chunks and to shift them in registers.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cubepy import Tensor, bitcast, cube, f32, fma, i8, i32, i64, select, tile, u32, u64, unroll
from cubepy.kernels.block_formats import PIECE, Format, codes_of
from cubepy.kernels.calls import as_words, is_cpu
from cubepy.kernels.transposition import contiguous

_ONES = 0x01010101


class Loaded(NamedTuple):
    """A piece's words as they were loaded. Nothing waits for them until `decoded` is called.

    They are in tuples, since a loop that carries lists within a tuple is compiled twice.
    """

    start: Any
    header: Any
    fields: Any  # for each side that has bytes of its own, and each field of its run


def readable(data: Tensor[Any]) -> Tensor[Any]:
    """The bytes with one axis, as the widest words that their address and number allow.

    The CPU gets bytes, since each of its lanes takes one.
    """
    return as_words(contiguous(data), 1 if is_cpu(data.client) else 4)


def chunk_for(words: Tensor[Any], most: int) -> int:
    """How many words to load at once, so that no load passes the end."""
    return math.gcd(most, len(words))


def takes_many_registers(format: Format) -> bool:
    """Whether a piece has two fields, and a header apart from them, that are not aligned."""
    return format.size % 16 != 0 and format.items > PIECE


def counted(number: int, *tensors: Tensor[Any]) -> Any:
    """The number, in the narrowest type that is safe for offsets into these tensors."""
    return (i32 if max(x.nbytes for x in tensors) < 1 << 30 else i64)(number)


@cube
def _joined(words: Any, at: int, size: int) -> Any:
    """The `size` bytes from byte `at`, as a `u32`. They are whole words, or lie within one."""
    width = words.dtype.itemsize
    first = at >> width // 2
    if width <= size:
        return sum(u32(words[first + n]) << 8 * width * n for n in range(size // width))
    return u32(words[first]) >> u32(8 * (at & width - 1)) & (1 << 8 * size) - 1


@cube
def _chunk(words: Any, number: Any, count: int) -> Any:
    """The `number`th chunk of `count` words. With a tile of numbers, each word is a tile."""
    if isinstance(number, int | np.integer):
        return tuple(words.vectorized(count)[number])
    return tuple(tile.gather(words.reshape(-1, count), (number, n)) for n in range(count))


@cube
def _shifted(words: Any, count: Any) -> list[Any]:
    """All but one word's worth of bytes, from the byte `count`, which is 0 to 4."""
    pairs = [u64(words[n]) | u64(words[n + 1]) << 32 for n in range(len(words) - 1)]
    return [u32(pair >> u64(8 * count)) for pair in pairs]


@cube
def header_at(format: Any, words: Any, start: Any, piece: Any) -> Any:
    if words.dtype.itemsize == 4 and format.size % 16 == 0:
        return _chunk(words, start >> 4, 4)
    return [_joined(words, start + offset, size) for offset, size in format.header(piece)]


@cube
def scales_at(format: Any, words: Any, start: int, piece: Any, side: int) -> Any:
    return format.scales(header_at(format, words, start, piece), piece, side)


@cube
def some_codes(format: Any, words: Any, start: int, run: Any, first: int, count: int) -> list[Any]:
    """`count` of a run's codes from the `first`, four in each word."""
    fields = []
    for offset, _, _ in run.fields:
        at = start + offset + first
        if words.dtype.itemsize < 4:
            fields.append([_joined(words, at + n, 4) for n in range(0, count, 4)])
        elif format.size % 16 == 0:
            fields.append([*words.vectorized(count // 4)[at // count]])
        else:
            found = [*[words[(at >> 2) + n] for n in range(count // 4)], words[at + count - 2 >> 2]]
            fields.append(_shifted(found, at & 2))
    return [codes_of(format, run, parts, _ONES) for parts in zip(*fields, strict=True)]


@cube
def loaded(format: Any, words: Any, start: Any, piece: Any, chunk: int) -> Loaded:
    """Starts to load a piece. Blocks that are not aligned are read `chunk` words at a time.

    In a tile kernel, `start` and `piece` may be tiles.
    """

    def field(offset: Any) -> Any:
        if words.dtype.itemsize < 4:
            return tuple(_joined(words, start + offset + n, 4) for n in range(0, 16, 4))
        if format.size % 16 == 0:
            return _chunk(words, (start >> 4) + (offset >> 4), 4)
        first = start // (4 * chunk) + offset // (4 * chunk)
        return tuple(x for n in range(4 // chunk + 1) for x in _chunk(words, first + n, chunk))

    sides = 1 if format.size < format.items else 2  # codes of under 8 bits share their bytes
    fields = tuple(tuple(field(x[0]) for x in format.run(piece, n).fields) for n in range(sides))
    if words.dtype.itemsize < 4 or format.size % 16 == 0:
        return Loaded(start, tuple(header_at(format, words, start, piece)), fields)
    if format.items == PIECE:  # the scale lies in the first field's chunks
        return Loaded(start, (), fields)
    header = tuple(_chunk(words, start + offset >> 2, 1)[0] for offset, _ in format.header(piece))
    return Loaded(start, header, fields)


@cube
def _from_word_of(start: Any, words: Any) -> Any:
    """Five of some chunks' words, from the one that the block's start falls in."""
    for step in unroll((2, 1)):
        if len(words) > 4 + step:
            is_later = start & 4 * step != 0
            words = [select(is_later, words[n + step], words[n]) for n in range(4 + step)]
    return words


@cube
def decoded(format: Any, words: Any, found: Loaded, piece: Any, side: int) -> tuple[Any, Any, Any]:
    """A run's scale, its minimum or None, and its codes, four in each word."""
    start, header, fields, run = (
        found.start,
        found.header,
        found.fields[side % len(found.fields)],
        format.run(piece, side),
    )
    if words.dtype.itemsize == 4 and format.size % 16:
        if not header:
            header = _from_word_of(start, found.fields[0][0])[:1]
        header = [
            word >> u32(8 * (start + offset & 3))
            for word, (offset, _) in zip(header, format.header(piece), strict=True)
        ]
        fields = [
            _shifted(_from_word_of(start, field), (start & 2) + (offset & 2))
            for field, (offset, _, _) in zip(fields, run.fields, strict=True)
        ]
    scale, minimum = format.scales(header, piece, side)
    return scale, minimum, [codes_of(format, run, x, _ONES) for x in zip(*fields, strict=True)]


@cube
def levels_of(format: Any, codes: Any) -> list[Any]:
    """The levels of the codes in some words, as floats."""
    items = [word >> 8 * n & 255 for word in codes for n in range(4)]
    # In the significand of 2^23, a code needs no conversion, which is slow.
    return [bitcast(f32, item | 0x4B000000) - (2.0**23 + format.zero) for item in items]


@cube
def level_of_byte(format: Any, words: Any, start: int, run: Any, n: int) -> Any:
    """The level of a run's `n`th weight."""
    fields = [_joined(words, start + offset + n, 1) for offset, _, _ in run.fields]
    if format.is_signed:
        return f32(i8(fields[0]))
    return f32(i32(codes_of(format, run, fields, 1)) - format.zero)


@cube
def weight_of(level: Any, scale: Any, minimum: Any) -> Any:
    return scale * level if minimum is None else scale * level - minimum


@cube
def weights_of(
    format: Any, scale: Any, minimum: Any, codes: Any, places: Any = range(4)
) -> list[Any]:
    """The weights at these places in each word of codes, near enough to round to 16 bits.

    A code goes into a byte of a power of two's significand, and one multiply-add does the rest.
    That is exact unless there is a minimum. Then `offset` is rounded, which moves a weight by up to
    2^-17 of the scale and 2^-24 of the minimum.
    """
    base, shift = (f32(2**15), 8) if format.is_signed else (f32(2**7), 16)
    offset = scale * (base + format.zero) + (0 if minimum is None else minimum)
    items = [word >> 8 * n & 255 for word in codes for n in places]
    return [fma(scale, bitcast(f32, item << shift | bitcast(u32, base)), -offset) for item in items]
