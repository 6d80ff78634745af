"""The descriptors that Hopper's TMA takes, made by the driver and kept for reuse."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from cubepy.ir.warpgroups import TensorMap
from cubepy.runtime.cuda.driver import Context, failure, library

MAP_BYTES = 128
_ALIGNMENT = 64
_KEPT = 1024  # for each parameter of each kernel
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # by size: a copy does not look at the items
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_FETCH_128_BYTES = 2

Encoder = Callable[..., bytes]


def encoder(context: Context, described: TensorMap) -> Encoder:
    """From a tensor's address, shape and strides to its map, which depends on nothing else.

    For a map of a view, it is from the address and the numbers in `view.slots`.
    """
    axes, size = described.axes, described.type.itemsize
    words, longs = ctypes.c_uint32 * len(axes), ctypes.c_uint64 * len(axes)
    box, steps = words(*described.box, *[1] * (len(axes) - 2)), words(*[1] * len(axes))
    options = 0, _SWIZZLES[described.width], _FETCH_128_BYTES, 0

    @functools.lru_cache(_KEPT)
    def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
        room = ctypes.create_string_buffer(MAP_BYTES + _ALIGNMENT)
        start = -ctypes.addressof(room) % _ALIGNMENT
        tensor = (
            _UNSIGNED_TYPES[size],
            len(axes),
            ctypes.c_void_p(address),
            longs(*[shape[axis] for axis in axes]),
            longs(*[strides[axis] * size for axis in axes[1:]]),
        )
        make = library().cuTensorMapEncodeTiled
        if code := context.attempt(make, ctypes.byref(room, start), *tensor, box, steps, *options):
            raise failure(code, f"describe a tensor of shape {shape} and strides {strides}")
        return room.raw[start : start + MAP_BYTES]

    if (view := described.view) is None:
        return encode

    @functools.lru_cache(_KEPT)
    def evaluated(*numbers: int) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        return view.in_launch(dict(zip(view.slots, map(int, numbers), strict=True)).__getitem__)

    def encode_view(address: int, *numbers: int) -> bytes:
        offset, shape, strides = evaluated(*numbers)
        return encode(address + offset * size, shape, strides)

    return encode_view
