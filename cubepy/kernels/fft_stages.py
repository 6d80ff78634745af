"""The kernel of the FFT, and the plan of its launches for a length with only small prime factors.

A *stage* is one launch. It transforms short *lines* that fit on the chip: in shared memory on a
GPU, and in a local array on the CPU, where each SIMD lane takes a line. A longer transform is cut
into several stages, in Stockham's order, so that nothing has to be transposed:

    stage with lines of n:  (outer, n, rest, done, inner)  ->  (outer, rest, n, done, inner)

Within a stage, each *pass* does butterflies of one radix in place, by decimation in frequency. That
leaves the results in digit-reversed order, which the last pass undoes as it reads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    CUBE_POS,
    UNIT_POS,
    Array,
    Client,
    Comptime,
    Tensor,
    cube,
    dynamic_shared,
    i32,
    local,
    shared,
    sync_cube,
    unroll,
)
from cubepy.kernels.butterflies import least_factor, scaled, transformed
from cubepy.kernels.calls import DType, constant_table, is_cpu
from cubepy.kernels.lines import Shape
from cubepy.kernels.plans import kept, launch, scratch
from cubepy.support.arithmetic import ceil_div, next_power_of_two

GREATEST_PRIME = 13  # that has a butterfly of its own

_UNITS = 128  # in a cube, unless its lines need more
_LOCAL_BYTES = 32 << 10  # of a line on the CPU, so that those of a plane fit the L2 cache
_HOPPER_BYTES = 160 << 10  # of shared memory, which a launch has to ask for


class Ends(NamedTuple):
    """What happens to the items as they come in and go out, besides padding and cutting."""

    sign: float = 1.0  # of the imaginary parts that come in
    real: float = 1.0  # the factors of the parts that go out
    imag: float = 1.0
    before: Tensor[Any] | None = None  # a factor for each item that comes in
    after: Tensor[Any] | None = None  # and for each that goes out
    mirror: int | None = None  # the length of a Hermitian sequence, of which half comes in


class _Stage(NamedTuple):
    dtype: DType
    radices: Shape
    rest: int  # the product of the lines' lengths in later stages
    done: int  # and in earlier ones
    pads: bool  # the input is shorter than the transform
    cuts: bool  # the output is
    lines: int  # in a cube; 0 if each unit takes a line
    workers: int  # units for a line
    across: tuple[bool, bool]  # neighbouring units take neighbouring lines: to load, and to store
    pitches: Shape  # on the chip: of a line, and of the digit of each pass
    is_dynamic: bool  # its shared memory is


@cube
def _read(x: Any, at: int, ends: Any, stage: Any) -> Any:
    source, sign, part = at, ends.sign, np.finfo(stage.dtype).dtype
    if ends.mirror is not None and 2 * at > ends.mirror:
        source, sign = ends.mirror - at, -sign
    value = stage.dtype.type(0)
    if not stage.pads or (source < len(x) and (ends.mirror is None or at < ends.mirror)):
        value = x[source].astype(stage.dtype)
        if ends.mirror is not None and (source == 0 or 2 * source == ends.mirror):
            value = value.real.astype(stage.dtype)
        value = complex(value.real, value.imag * part.type(sign))
        if ends.before is not None:
            value *= ends.before[at]
    return value


@cube
def _write(out: Any, at: int, value: Any, ends: Any, stage: Any) -> None:
    if not stage.cuts or at < len(out):
        value = value if ends.after is None else value * ends.after[at]
        value = scaled(value, ends.real, ends.imag)
        out[at] = value if out.dtype.kind == "c" else value.real


@cube
def _line(x: Any, number: int, stage: Any) -> tuple[Any, int, int]:
    """The whole sequence that a line is part of, and the line's place along `rest` and `done`."""
    number, inner = divmod(number, x.shape[2]) if x.ndim == 3 else (number, 0)
    outer, within = divmod(number, stage.rest * stage.done)
    return (x[outer, :, inner] if x.ndim == 3 else x[outer], *divmod(within, stage.done))


@cube
def _offset(butterfly: Any, number: int, stage: Any) -> Any:
    """Where a butterfly's first item is kept. Its number counts the other passes' digits."""
    last = len(stage.radices) - 1
    # The last pass takes the digits in the other order, which undoes their reversal.
    digits = range(last) if number == last else [n for n in range(last, -1, -1) if n != number]
    offset = 0
    for n in unroll(digits):
        offset += butterfly % stage.radices[n] * stage.pitches[1 + n]
        butterfly //= stage.radices[n]
    return offset


@cube
def _butterfly(b: Any, number: int, load: Any, keep: Any, twiddles: Any, stage: Any) -> None:
    """The `b`th of pass `number`. `load` and `keep` take an item's number and its place."""
    radices, start = stage.radices, _offset(b, number, stage)
    places = [start + t * stage.pitches[1 + number] for t in range(radices[number])]
    first = sum(math.prod(radices[n:]) for n in range(number))  # of this pass's twiddles
    later = math.prod(radices[number + 1 :])
    for u, value in enumerate(transformed([load(t, at) for t, at in enumerate(places)])):
        turned = value * twiddles[first + u * later + b % later] if u and later > 1 else value
        keep(u, places[u], turned)


@cube
def _twiddled(value: Any, tables: Any, b: Any, u: Any, p: int, stage: Any) -> Any:
    """For the stage that follows. Two small tables stand for one as large as the data."""
    return value * (tables[1][b, p] * tables[2][u, p]) if stage.rest > 1 else value


@cube
def _pass(out: Any, x: Any, store: Any, tables: Any, ends: Any, stage: Any, number: int) -> None:
    """The first pass reads the input, and the last writes the output."""
    length, is_last = math.prod(stage.radices), number == len(stage.radices) - 1
    count = length // stage.radices[number]
    if stage.across[is_last]:
        worker, place = divmod(i32(UNIT_POS), stage.lines)
    else:
        place, worker = divmod(i32(UNIT_POS), stage.workers)
    # Units past the last line repeat it, and store nothing.
    lines = len(x) * stage.rest * stage.done * (x.shape[2] if x.ndim == 3 else 1)
    line, own = CUBE_POS * stage.lines + place, place * stage.pitches[0]
    (source, p, q), (target, _, _) = (_line(t, min(line, lines - 1), stage) for t in (x, out))
    for first in unroll(range(0, count, stage.workers)):
        b = first + worker

        def load(t: int, at: Any, b: Any = b) -> Any:
            if number:
                return store[own + at]
            return _read(source, ((b + t * count) * stage.rest + p) * stage.done + q, ends, stage)

        def keep(u: int, at: Any, value: Any, b: Any = b) -> None:
            if not is_last:
                store[own + at] = value
            elif line < lines:
                at = (p * length + b + u * count) * stage.done + q
                _write(target, at, _twiddled(value, tables, b, u, p, stage), ends, stage)

        if first + stage.workers <= count or b < count:
            _butterfly(b, number, load, keep, tables[0], stage)
    if not is_last:
        sync_cube()


@cube(launch_unchecked=True)
def _transform_in_cubes(
    out: Tensor[Any],
    x: Tensor[Any],
    tables: tuple[Array[Any], Tensor[Any], Tensor[Any]],
    ends: Ends,
    stage: Comptime[_Stage],
) -> None:
    size = stage.lines * stage.pitches[0]
    store = dynamic_shared(stage.dtype) if stage.is_dynamic else shared(stage.dtype, size)
    for number in unroll(range(len(stage.radices))):
        _pass(out, x, store, tables, ends, stage, number)


@cube(launch_unchecked=True)
def _transform_in_lanes(
    out: Tensor[Any],
    x: Tensor[Any],
    tables: tuple[Array[Any], Tensor[Any], Tensor[Any]],
    ends: Ends,
    stage: Comptime[_Stage],
) -> None:
    """A unit for each line. Loops of their own read and write it, and so move it in blocks."""
    length, last = math.prod(stage.radices), len(stage.radices) - 1
    (source, p, q), (target, _, _) = (_line(t, ABSOLUTE_POS, stage) for t in (x, out))
    store, count = local(stage.dtype, length), length // stage.radices[last]

    def keep(u: int, at: int, value: Any) -> None:
        store[at] = value

    for t in range(length):
        store[t] = _read(source, (t * stage.rest + p) * stage.done + q, ends, stage)
    for number in unroll(range(last + 1)):
        for b in range(length // stage.radices[number]):
            _butterfly(b, number, lambda t, at: store[at], keep, tables[0], stage)
    for k in range(length):
        u, b = divmod(k, count)
        value = _twiddled(store[_offset(b, last, stage) + u], tables, b, u, p, stage)
        _write(target, (p * length + k) * stage.done + q, value, ends, stage)


def prime_factors(n: int) -> list[int]:
    """The small ones, greatest first. Their product is less than `n` if it has others."""
    primes = [p for p in range(GREATEST_PRIME, 1, -1) if least_factor(p) == p]
    return [p for p in primes for power in range(1, n.bit_length()) if n % p**power == 0]


def _even_factors(n: int, most: int) -> list[int]:
    """The fewest factors of `n` up to `most`, as near to equal as a greedy choice makes them."""
    primes = prime_factors(n)
    for count in range(1, len(primes)):
        factors = [1] * count
        for prime in primes:
            factors[factors.index(min(factors))] *= prime
        if all(factor <= most or factor in primes for factor in factors):
            return sorted(factors)
    return primes[::-1] or [1]


def _radices(length: int, most: int) -> Shape:
    """A power of two gets one small radix and then the greatest, which suits the memory's banks."""
    if length & length - 1 or length <= most:
        return (*_even_factors(length, most),)
    return (*_radices(length // most, most), most)


def _pitches(radices: Shape, is_padded: bool) -> Shape:
    """With gaps, the units of a plane reach different banks of shared memory in every pass."""
    pitches = [1]
    for n in range(len(radices) - 1, 0, -1):
        pitches.append(
            pitches[-1] * radices[n] + is_padded * (max(16 // radices[0], 1) if n == 1 else 1)
        )
    return (pitches[-1] * radices[0] | is_padded, *pitches[::-1])


def _shared_bytes(client: Client) -> int:
    limits = client.properties
    return (
        _HOPPER_BYTES if "warpgroups" in limits.features else min(limits.max_shared_bytes, 48 << 10)
    )


def _lengths(client: Client, dtype: DType, n: int, count: int, is_across: bool) -> list[int]:
    """That of each stage's lines. `count` is the number of sequences."""
    if is_cpu(client):
        if count >= 8 and n * dtype.itemsize <= _LOCAL_BYTES:  # whole sequences fill the lanes
            return [n]
        return _even_factors(n, 256 if n > 256 else 64)
    items = _shared_bytes(client) // dtype.itemsize * 4 // 5  # with room for the gaps
    return [n] if n <= items and not is_across else _even_factors(n, min(items // 8, 1024))


def _cube_layout(
    client: Client, dtype: DType, length: int, is_across: bool
) -> tuple[Shape, Shape, int, int]:
    """The radices, the pitches, the lines in a cube and the workers for each."""
    if is_cpu(client):
        return (radices := _radices(length, 8)), _pitches(radices, False), 0, 1
    radices = _radices(length, 128 // dtype.itemsize)
    pitches, most = _pitches(radices, True), client.properties.max_units
    if pitches[0] * dtype.itemsize > _shared_bytes(client):
        pitches = _pitches(radices, False)
    workers = length // max(radices)
    lines = max(next_power_of_two(_UNITS // workers + 1) // 2, 128 // dtype.itemsize * is_across, 1)
    line_bytes, room = pitches[0] * dtype.itemsize, _shared_bytes(client)
    while lines > 1 and lines * line_bytes > (room // 2 if lines > 8 else room):
        lines //= 2
    # Large cubes leave few registers to each unit.
    while lines * workers > min(most, 512):
        workers = ceil_div(workers, 2)
    return radices, pitches, lines, workers


def turns(numerators: Any, denominator: int) -> Any:
    """`exp(-2j * pi * numerators / denominator)`, in double precision."""
    return np.exp(numerators % denominator * (-2j * np.pi / denominator))


def _twiddles(radices: Shape) -> Any:
    """For each pass, those of each result of a butterfly at each place."""
    spans = [(radix, math.prod(radices[n + 1 :])) for n, radix in enumerate(radices)]
    return np.concatenate(
        [
            turns(np.outer(range(radix), range(later)), radix * later).ravel()
            for radix, later in spans
        ]
    )


def _twiddles_between(count: int, step: int, rest: int, length: int, is_across: bool) -> Any:
    """For every `step`th result of each line, with the axis that units run along last."""
    found = turns(np.outer(np.arange(count) * step, np.arange(rest)), length * rest)
    return found if is_across else found.T


@functools.lru_cache(64)
def _table(client: Client, dtype: DType, make: Callable[..., Any], *arguments: Any) -> Tensor[Any]:
    return constant_table(client, make(*arguments).astype(dtype))


def _is_across(x: Tensor[Any]) -> bool:
    """Whether neighbouring sequences are closer in memory than the items of one."""
    axis = 2 if x.ndim == 3 else 0
    return x.shape[axis] > 1 and abs(x.strides[axis]) < abs(x.strides[1])


def transform(out: Tensor[Any], x: Tensor[Any], n: int, dtype: DType, ends: Ends) -> None:
    """A forward transform of length `n` along axis 1, of (outer, length) or (outer, length, inner).

    `x` is padded with zeros or cut to that length, and the result is cut to that of `out`.
    """
    client, count, done = x.client, out.size // out.shape[1], 1
    for length in _lengths(client, dtype, n, count, _is_across(x) or _is_across(out)):
        rest, is_first = n // done // length, done == 1
        target = out if rest == 1 else scratch(client, (len(x), n, *x.shape[2:]), dtype)
        across = rest * done > 1 or _is_across(x), done > 1 or _is_across(target)
        radices, pitches, lines, workers = _cube_layout(client, dtype, length, any(across))
        size = lines * pitches[0] * dtype.itemsize
        is_dynamic = size > client.properties.max_shared_bytes
        pads, cuts = x.shape[1] < n or (is_first and ends.mirror is not None), target.shape[1] < n
        stage = _Stage(
            dtype, radices, rest, done, pads, cuts, lines, workers, across, pitches, is_dynamic
        )

        tables = [kept(_table(client, dtype, _twiddles, radices))]
        for form in (length // radices[-1], 1), (radices[-1], length // radices[-1]):
            is_across = across[1] or not lines
            table = kept(_table(client, dtype, _twiddles_between, *form, rest, length, is_across))
            tables.append(table if is_across else table.T)
        own = Ends()
        if is_first:
            own = own._replace(sign=ends.sign, before=ends.before, mirror=ends.mirror)
        if rest == 1:
            own = own._replace(real=ends.real, imag=ends.imag, after=ends.after)
        total = count * rest * done
        start = _transform_in_lanes.forall(total, checked=False)
        if lines:
            start = _transform_in_cubes.configure(
                ceil_div(total, lines),
                lines * workers,
                checked=False,
                dynamic_shared=size * is_dynamic,
            )
        launch(start, target, x, (*tables,), own, stage)
        x, done = target, done * length
