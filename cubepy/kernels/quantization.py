"""`Quantized`, `quantize` and `dequantize`: weights in GGUF's block formats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    CUBE_POS,
    UNIT_POS,
    Array,
    Client,
    Comptime,
    Tensor,
    bitcast,
    clamp,
    cube,
    f16,
    f32,
    local,
    u8,
    u16,
    unroll,
)
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.kernels.block_formats import FORMATS, PIECE, RUN
from cubepy.kernels.block_reading import (
    header_at,
    level_of_byte,
    levels_of,
    readable,
    scales_at,
    some_codes,
    weight_of,
)
from cubepy.kernels.calls import FLOATS, Call, as_client, as_shape, is_cpu
from cubepy.kernels.lines import unchecked
from cubepy.kernels.plans import Packed, launch, library_function
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div


def _data_shape(function: str, format: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(format, str) or format not in FORMATS:
        choices = ", ".join(FORMATS)
        raise ArgumentValueError(f"{function}: format must be one of {choices}, not {format!r:.60}")
    items, size = FORMATS[format][:2]
    if not shape or min(shape) < 0 or shape[-1] % items:
        raise ArgumentValueError(
            f"{function}: {format} needs a last axis that is a multiple of {items}, unlike {shape}"
        )
    return (*shape[:-1], shape[-1] // items * size)


class Quantized(Packed):
    """A tensor of `shape` in one of GGUF's formats: "Q8_0", "Q4_0", "Q4_K", "Q5_K" or "Q6_K".

    `data` holds its bytes as a GGUF file does, in a tensor or array of `u8` of any shape. It is not
    copied. `shape` is in NumPy's order, so the blocks run along its last axis.
    """

    def __init__(self, data: Any, format: str, shape: Any) -> None:
        shape = as_shape(shape)
        self._needed = math.prod(_data_shape("Quantized", format, shape))
        self._facts, self.data = (format, shape), data

    @property
    def data(self) -> Any:
        """The bytes."""
        return self._data

    @data.setter
    def data(self, data: Any) -> None:
        if isinstance(data, bytes | bytearray | memoryview):
            data = np.frombuffer(data, np.uint8)
        if not str(getattr(data, "dtype", "")).endswith("uint8"):
            given = getattr(data, "dtype", type(data).__name__)
            raise ArgumentTypeError(f"Quantized: data must be an array of u8, not {given}")
        if (size := math.prod(data.shape)) != self._needed:
            raise ArgumentValueError(
                f"Quantized: {self.format} of the shape {self.shape} takes {self._needed:,} bytes, "
                f"not {size:,}"
            )
        self._data = data

    @property
    def format(self) -> str:
        """The format's name."""
        return self._facts[0]  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights."""
        return self._facts[1]  # type: ignore[no-any-return]

    def to(self, client: Client | str) -> Quantized:
        """The same weights, with their bytes on that client."""
        data, client = self._data, as_client(client)
        moved = data.to(client) if isinstance(data, Tensor) else client.array(data)
        return Quantized(moved, *self._facts)

    def __repr__(self) -> str:
        return f"Quantized(format={self.format!r}, shape={self.shape})"


@cube(launch_unchecked=True)
def _dequantize(out: Array[Any], words: Array[Any], name: Comptime[str]) -> None:
    """A unit stores 16 bytes of each side of a piece, so that a plane's stores fill sectors."""
    format, count = FORMATS[name], max(16 // out.dtype.itemsize, 4)
    rest, part = divmod(ABSOLUTE_POS, RUN // count)
    number, piece = divmod(rest, format.items // PIECE)
    start = number * format.size
    header = header_at(format, words, start, piece)
    for side in unroll(range(2)):
        run, scales = format.run(piece, side), format.scales(header, piece, side)
        first = number * format.items + run.column + part * count
        codes = some_codes(format, words, start, run, part * count, count)
        for n, level in enumerate(levels_of(format, codes)):
            out[first + n] = weight_of(level, *scales)


@cube(launch_unchecked=True)
def _dequantize_in_lanes(out: Array[Any], data: Array[u8], name: Comptime[str], each: int) -> None:
    """A cube of 16 units takes `each` blocks, and a run at a time."""
    format = FORMATS[name]
    for number in range(CUBE_POS * each, min((CUBE_POS + 1) * each, len(out) // format.items)):
        start = number * format.size
        for piece, side in unroll(np.ndindex(format.items // PIECE, 2)):
            run = format.run(piece, side)
            level = level_of_byte(format, data, start, run, UNIT_POS)
            value = weight_of(level, *scales_at(format, data, start, piece, side))
            out[number * format.items + run.column + UNIT_POS] = value


def dequantize_into(out: Tensor[Any], data: Tensor[Any], name: str) -> None:
    words, each = readable(data), 8192 // FORMATS[name].items
    if is_cpu(out.client):
        launch(
            unchecked(_dequantize_in_lanes, ceil_div(out.size, 8192), RUN), out, words, name, each
        )
    else:
        launch(
            _dequantize.forall(out.size // max(32 // out.dtype.itemsize, 8), checked=False),
            out,
            words,
            name,
        )


@library_function
def dequantize(w: Quantized, *, dtype: Any = f32, out: Any = None) -> Tensor[Any]:
    """The weights as floats. In `f32` they are exact."""
    if not isinstance(w, Quantized):
        raise ArgumentTypeError(f"dequantize: w must be a Quantized, not {type(w).__name__}")
    call = Call("dequantize", out, w=w.data)
    result = call.result(w.shape, call.dtype(dtype, FLOATS))
    if result.size:
        dequantize_into(result, call.inputs[0], w.format)
    return call.finish()


@cube
def _ratio(value: Any, scale: Any) -> Any:
    return 0 if scale == 0 else value / scale


@cube
def _store_half(packed: Any, offset: int, value: Any) -> Any:
    """Stores an `f16` and gives it. A subnormal one is rounded away from 0, so that codes fit."""
    bits = bitcast(u16, f16(value))
    if abs(value) < 2**-14:
        bits = u16(math.ceil(abs(value) * 2**24)) | u16(0x8000 if value < 0 else 0)
    packed[offset], packed[offset + 1] = u8(bits), u8(bits >> 8)
    return f32(bitcast(f16, bits))


@cube
def _ends(values: Any) -> tuple[Any, Any]:
    """The least and the greatest of the values and 0."""
    low = high = f32(0)
    for value in values:
        low, high = min(low, f32(value)), max(high, f32(value))
    return low, high


@cube
def _furthest(low: Any, high: Any) -> Any:
    return low if -low > high else high


@cube
def _choose_one_scale(format: Any, values: Any, packed: Any, scales: Any, minima: Any) -> None:
    """In Q4_0 the weight furthest from 0 gets the level -8, which has no opposite."""
    furthest = _furthest(*_ends(values))
    scale = abs(furthest) / 127 if format.is_signed else furthest / -format.zero
    scales[:] = _store_half(packed, 0, scale)


@cube
def _choose_six_bit_scales(format: Any, values: Any, packed: Any, scales: Any, minima: Any) -> None:
    top = (1 << sum(bits for _, _, bits in format.run(0, 0).fields)) - 1
    ends = [_ends(values[32 * n :][:32]) for n in range(8)]
    step = _store_half(packed, 2, max(-low for low, _ in ends) / 63)
    below = [min(math.ceil(_ratio(-low, step)), 63) for low, _ in ends]
    wanted = [(high + step * m) / top for (_, high), m in zip(ends, below, strict=True)]
    unit = _store_half(packed, 0, max(wanted) / 63)
    sizes = [clamp(math.ceil(_ratio(scale, unit) - 0.25), 1, 63) for scale in wanted]
    for n in unroll(range(8)):
        scales[2 * n : 2 * n + 2], minima[2 * n : 2 * n + 2] = unit * sizes[n], step * below[n]
    for n in unroll(range(4)):
        packed[4 + n] = sizes[n] | sizes[n + 4] >> 4 << 6
        packed[8 + n] = below[n] | below[n + 4] >> 4 << 6
        packed[12 + n] = sizes[n + 4] & 15 | (below[n + 4] & 15) << 4


@cube
def _choose_byte_scales(format: Any, values: Any, packed: Any, scales: Any, minima: Any) -> None:
    for n in range(len(scales)):
        scales[n] = _furthest(*_ends(values[RUN * n :][:RUN])) / -format.zero
    unit = _store_half(packed, 208, abs(_furthest(*_ends(scales))) / 127)
    for n in range(len(scales)):
        size = clamp(math.ceil(_ratio(abs(scales[n]), unit) - 0.25), 1, 127)
        multiple = -size if scales[n] < 0 else size
        packed[192 + n], scales[n] = multiple, unit * multiple


_CHOOSERS = {
    "Q8_0": _choose_one_scale,
    "Q4_0": _choose_one_scale,
    "Q4_K": _choose_six_bit_scales,
    "Q5_K": _choose_six_bit_scales,
    "Q6_K": _choose_byte_scales,
}


@cube(launch_unchecked=True, optimize=False)
def _quantize(out: Array[u8], x: Array[Any], name: Comptime[str]) -> None:
    """A unit for each block. It chooses each run's scale and minimum, then the codes."""
    format = FORMATS[name]
    values, packed = x[ABSOLUTE_POS * format.items :][: format.items], local(u8, format.size)
    scales, minima = local(f32, format.items // RUN), local(f32, format.items // RUN)
    packed[:], minima[:] = 0, 0
    _CHOOSERS[name](format, values, packed, scales, minima)
    for piece in range(format.items // PIECE):
        for side in unroll(range(2)):
            run = format.run(piece, side)
            top = (1 << sum(bits for _, _, bits in run.fields)) - 1
            scale, minimum = scales[run.column // RUN], minima[run.column // RUN]
            for n in range(RUN):
                level = round(_ratio(f32(values[run.column + n]) + minimum, scale))
                code = (
                    clamp(level, -format.zero, top - format.zero) + format.zero
                ) ^ 128 * format.is_signed
                for offset, shift, bits in run.fields:
                    packed[offset + n] |= u8((code & (1 << bits) - 1) << shift)
                    code >>= bits
    for n in range(format.size):
        out[ABSOLUTE_POS * format.size + n] = packed[n]


def quantize(x: Any, format: str) -> Quantized:
    """`x` in one of GGUF's formats. An infinite, NaN or huge item spoils its block."""
    call = Call("quantize", None, x=x)
    (x,) = call.inputs
    call.require("x", x.dtype, FLOATS)
    data = call.result(_data_shape("quantize", format, x.shape), np.dtype(np.uint8))
    if x.size:
        blocks = x.size // FORMATS[format].items
        launch(_quantize.forall(blocks, checked=False), data, contiguous(x), format)
    return Quantized(call.finish(), format, x.shape)
