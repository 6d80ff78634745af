"""What every function of the library does on the host: take its arguments and give its result.

Only this module and `plans` see inside the runtime.
"""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import operator
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, DeviceError, LaunchError
from cubepy.ir import types
from cubepy.ir.types import TYPES
from cubepy.kernels.plans import Packed, assign, scratch, unrepeatable
from cubepy.launch.foreign import borrowed_view
from cubepy.runtime import devices, operator_context, recording, waiting
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray, host_array, storage_dtype
from cubepy.runtime.devices import as_client as as_client
from cubepy.runtime.interop import importing, pytorch
from cubepy.runtime.tensor import Tensor, contiguous_strides, repeats_items
from cubepy.runtime.tensor import as_shape as as_shape

DType = np.dtype[Any]


@functools.cache
def _item_type(dtype: DType) -> types.DType | None:
    item = types.scalar_type(dtype)
    return item if item and item.dtype == dtype else None  # its bytes may be in another order


class Types(Collection[DType]):
    """Some of NumPy's types. Only listing them imports ml_dtypes, which can take a second."""

    def __init__(self, items: Iterable[types.DType]) -> None:
        self._items = dict.fromkeys(items)

    def __contains__(self, dtype: object) -> bool:
        return _item_type(dtype) in self._items

    def __iter__(self) -> Iterator[DType]:
        return (item.dtype for item in self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __or__(self, other: Types) -> Types:
        return Types(self._items | other._items)


INDEX = np.dtype(np.int64)  # the type of places in a result
BOOLS = Types([types.BOOL])
COMPLEX = Types([types.c64, types.c128])
INTEGERS = Types(item for item in TYPES.values() if item.is_integer)
FLOATS = Types(item for item in TYPES.values() if item.is_float and item.bits > 8)
# 8-bit floats are for storage and for the factors of products. Most functions take the other types.
BYTE_FLOATS = Types(item for item in TYPES.values() if item.is_fp8)
EVERY_TYPE = BOOLS | INTEGERS | FLOATS
FACTORS, FLOAT_FACTORS = EVERY_TYPE | BYTE_FLOATS, FLOATS | BYTE_FLOATS
# The arguments that may be None.
_OPTIONAL = ("out", "weight", "bias", "residual", "scale", "mask", "lengths", "pages")
_LITERALS = (list, tuple, range, int, float, np.generic)


def working_type(spelling: Any) -> DType:
    """The type of 32 bits or more in which to compute with such items."""
    if (dtype := as_dtype(spelling)).itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if dtype in FLOAT_FACTORS else np.int32)


def name_of(dtype: DType) -> str:
    return str(_item_type(dtype) or dtype)


def fraction_bits(dtype: DType) -> int:
    """Of one of `FLOATS`."""
    item = _item_type(dtype)
    assert item
    return item.fraction_bits


def as_dtype(spelling: Any) -> DType:
    dtype, axes = storage_dtype(spelling)
    if axes:
        raise ArgumentTypeError(f"expected a number type, not {spelling}")
    return dtype


def is_cpu(client: Client) -> bool:
    return client.name.startswith("cpu")


def runs_shaders(client: Client) -> bool:
    """Whether kernels run through a graphics API, which promises less than CUDA does."""
    return client.name.startswith(("vulkan", "wgpu"))


def is_taped() -> bool:
    """Whether a tape, or autograd, records the launches that are made now."""
    return recording.current() is not None and recording.is_listening()


def view(x: Tensor[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor[Any]:
    """A view with any shape and strides, from the first item of `x`. Nothing checks its bounds."""
    return x if shape == x.shape and strides == x.strides else x._view(shape, strides)


def as_words(data: Tensor[Any], most: int) -> Tensor[Any]:
    """Contiguous bytes as one axis of the widest unsigned words, up to `most` bytes, that fit."""
    size = math.gcd(most, data.size, data._address)
    return retyped(data, np.dtype(f"u{size}"), (data.size // size,), (1,))


def retyped(
    x: Tensor[Any], dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor[Any]:
    """As `view`, with items of another type."""
    return x.__class__(x.client, x._memory, x._address, dtype, shape, strides, x._layout.read_only)


def reshaped(x: Tensor[Any], shape: tuple[int, ...]) -> Tensor[Any]:
    """A quicker `reshape`, for a contiguous tensor and a shape of its size."""
    return x if shape == x.shape and 1 not in shape else view(x, shape, _dense_strides(shape))


@functools.lru_cache(1024)
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """An axis of one item gets a stride of 0, so that a single row counts as aligned."""
    steps = contiguous_strides(shape)
    return (*(step * (n > 1) for n, step in zip(shape, steps[:-1], strict=False)), *steps[-1:])


def constant_table(client: Client, items: NDArray) -> Tensor[Any]:
    """A tensor for later calls to share. It is filled now, even while a graph is being recorded."""

    def filled() -> Tensor[Any]:
        table = client._staged(items)
        if client._is_capturing(client._current.get()):  # its stream cannot wait for another
            waiting.finish(client._internal)
            table._memory.writer = None
        return table

    token = operator_context.current.set(None)  # it must outlive any operator of torch's
    try:
        return client._outside_capture(filled)
    finally:
        operator_context.current.reset(token)


def is_contiguous(x: Tensor[Any]) -> bool:
    return x._layout.contiguous


def is_aligned(x: Tensor[Any]) -> bool:
    """Whether the first item is at a multiple of 16 bytes."""
    return x._layout.aligned


class AxisError(ArgumentValueError, np.exceptions.AxisError):
    """An axis that the tensor lacks."""


class Call:
    """One call of a function.

        call = Call("matvec", out, a=a, x=x)
        a, x = call.inputs
        launch(kernel[count, dim], call.result(shape, dtype), a, x)
        return call.finish()

    It runs on the client of the arguments that are on a device, else on `client` or the default.
    """

    __slots__ = (
        *("client", "function", "inputs"),
        *("_lender", "_names", "_on_host", "_out", "_result", "_torch_out", "_waits"),
    )

    def __init__(
        self, function: str, out: Any, client: Client | str | None = None, /, **inputs: Any
    ) -> None:
        self.function, self._waits = function, False
        self._on_host: NDArray | None = None
        self._torch_out = out if out is not None and pytorch.is_torch(out) else None
        self._lender: Any = None  # the torch tensor that `_out` is a passing view of
        values, self._names = [*inputs.values(), out], (*inputs, "out")
        chosen, all_placed = None if client is None else devices.as_client(client), True
        for n, x in enumerate(values):
            if x is None and self._names[n] in _OPTIONAL:
                continue
            if x.__class__ is not Tensor:
                x = values[n] = self._imported(n, x)
            if x.__class__ is not Tensor:
                all_placed = False
            elif x.client is not (chosen := chosen or x.client):
                raise self.refuse(
                    f"{self._names[n]} is on {x.client.name}, but the call is on {chosen.name}: "
                    "move it with .to(client)"
                )
        self.client: Client = chosen or devices.client()
        self._out = values.pop()
        if not all_placed:
            values = [*map(self._placed, inputs, inputs.values(), values)]
        self.inputs: list[Any] = values

    def refuse(self, why: str, kind: type[LaunchError] = ArgumentValueError) -> LaunchError:
        return kind(f"{self.function}: {why}")

    def require(self, name: str, dtype: DType, allowed: Collection[DType] = EVERY_TYPE) -> None:
        if dtype not in allowed:
            choices = ", ".join(map(name_of, allowed))
            raise self.refuse(
                f"{name} must have one of the types {choices}, not {name_of(dtype)}",
                ArgumentTypeError,
            )

    def integers(self, name: str, x: Tensor[Any]) -> Tensor[Any]:
        """An argument of integers. An empty one may have any type: NumPy makes floats of `[]`."""
        if not x.size and x.dtype not in INTEGERS:
            return scratch(self.client, x.shape, np.int64)
        self.require(name, x.dtype, INTEGERS)
        return x

    def common_type(self, first: DType, second: DType) -> DType:
        if first != second and (first in BYTE_FLOATS or second in BYTE_FLOATS):
            first, second = (second, first) if first in BYTE_FLOATS else (first, second)
            return first if first in FLOATS else np.dtype(np.float32)
        try:
            return np.promote_types(first, second)
        except TypeError:
            why = f"{name_of(first)} and {name_of(second)} have no common type"
            raise self.refuse(why, ArgumentTypeError) from None

    def dtype(self, given: Any, allowed: Collection[DType] = EVERY_TYPE) -> DType:
        """The argument `dtype=`."""
        try:
            dtype = as_dtype(given)
        except LaunchError as error:
            raise self.refuse(f"dtype: {error}", type(error)) from None
        self.require("dtype", dtype, allowed)
        return dtype

    def integer(self, name: str, given: Any, least: int = 0) -> int:
        if given.__class__ is bool or not isinstance(given, int | np.integer):
            raise self.refuse(f"{name} must be an int, not {given!r:.60}", ArgumentTypeError)
        if given < least:
            raise self.refuse(f"{name} must be {least} or more, not {given}")
        return int(given)

    def flag(self, name: str, given: Any) -> bool:
        """Only a bool, 0 or 1: a dtype or a mask in the wrong position must not pass for True."""
        if given.__class__ is bool or (
            isinstance(given, int | np.integer | np.bool) and given in (0, 1)
        ):
            return bool(given)
        raise self.refuse(f"{name} must be True or False, not {given!r:.60}", ArgumentTypeError)

    def number(self, name: str, given: Any) -> float:
        """A real, finite argument, as a float."""
        is_real = isinstance(given, float | numbers.Real)
        if not (is_real or (isinstance(given, np.generic) and given.dtype in FLOATS)):
            raise self.refuse(f"{name} must be a number, not {given!r:.60}", ArgumentTypeError)
        with contextlib.suppress(OverflowError):
            if math.isfinite(given):
                return float(given)
        raise self.refuse(f"{name} must be a finite float")

    def axis(self, given: Any, ndim: int) -> int:
        try:
            if given.__class__ is bool:
                raise TypeError
            number = operator.index(given)
        except TypeError:
            raise self.refuse(f"an axis is an int, not {given!r}", ArgumentTypeError) from None
        if not -ndim <= number < ndim:
            why = f"axis {number} is out of bounds for a tensor of {ndim} axes"
            raise self.refuse(why, AxisError)
        return number % ndim

    def axes(self, given: Iterable[Any], ndim: int) -> tuple[int, ...]:
        numbers = tuple(self.axis(axis, ndim) for axis in given)
        if len(set(numbers)) < len(numbers):
            raise self.refuse(f"{given} repeats an axis")
        return numbers

    def _imported(self, n: int, x: Any) -> Tensor[Any] | NDArray:
        is_out = self._names[n] == "out"
        unrepeatable()
        if (passing := borrowed_view(x)) is not None:
            self._lender = x if is_out else None
            return passing
        if operator_context.current.get() is None and pytorch.is_being_captured(x):
            raise DeviceError(
                f"{self.function}: torch.cuda.graph cannot capture a library call on its own. Make "
                "the call in a cubepy.torch.custom_op, which uses torch's stream and allocator, or "
                "record it with client.graph()"
            )
        try:
            if isinstance(x, Packed):
                raise ArgumentTypeError("only dequantize, and linear as its w, take a Quantized")
            if not is_out and isinstance(x, _LITERALS):
                x = host_array(x, None)
            if not isinstance(x, np.ndarray):
                x, stream = importing.imported(x)
                # A library on a stream of its own can be ordered only by waiting.
                self._waits |= isinstance(x, Tensor) and stream != importing.LEGACY_STREAM
            if isinstance(x, np.ndarray):
                if "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray):
                    raise ArgumentTypeError("a kernel would not see a masked array's mask")
                storage_dtype(x.dtype)
        except LaunchError as error:
            raise self.refuse(f"{self._names[n]}: {error}", type(error)) from None
        return x  # type: ignore[no-any-return]

    def _can_share(self, array: NDArray) -> bool:
        return is_cpu(self.client) and importing.is_regular(array)

    def _refuse_in_graph(self, name: str) -> None:
        """For an array that must be copied: a replay would not see its later contents."""
        what = f"{self.function}: {name}, an array on the host,"
        self.client._current.get().refuse_while_recording(what)

    def _placed(self, name: str, given: Any, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        if self._can_share(x) and not self.client._held:
            return importing.from_dlpack(x)
        if not isinstance(given, _LITERALS):
            self._refuse_in_graph(name)
        return self.client.array(x)

    def result(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        in_place: bool = False,
        order: tuple[int, ...] | None = None,
    ) -> Tensor[Any]:
        """A contiguous tensor that overlaps no input: `out` if that will do, else a new one.

        With `in_place` it may also be the very same items as the first input. With `order`, it
        is contiguous once its axes are put in that order.
        """
        out = self._out
        if order is not None:
            return self._result_in_order(shape, dtype, order)
        if out is not None:
            out = self._checked_out(shape, dtype)
            if out is not None and out._layout.contiguous and not self._overlaps(out, in_place):
                self._result = out
                return out
        self._result = scratch(self.client, shape, dtype)
        return self._result

    def _result_in_order(
        self, shape: tuple[int, ...], dtype: DType, order: tuple[int, ...]
    ) -> Tensor[Any]:
        out = None if self._out is None else self._checked_out(shape, dtype)
        if out is None or not is_contiguous(out.transpose(order)) or self._overlaps(out, False):
            out = scratch(self.client, [shape[axis] for axis in order], dtype)
            out = out.transpose(np.argsort(order))
        self._result = out
        return out

    def _checked_out(self, shape: tuple[int, ...], dtype: DType) -> Tensor[Any] | None:
        out = self._out
        if out.shape != shape:
            raise self.refuse(f"out must have the shape {shape}, not {out.shape}")
        if out.dtype != dtype:
            raise self.refuse(
                f"out must have the type {name_of(dtype)}, not {name_of(out.dtype)}",
                ArgumentTypeError,
            )
        on_host = isinstance(out, np.ndarray)
        if why := "read-only" * (not out.flags.writeable) if on_host else out._layout.read_only:
            raise self.refuse(f"cannot write to out: it is {why}")
        if repeats_items(shape, out.strides):
            raise self.refuse("cannot write to out: it is broadcast, so its items overlap")
        if on_host:
            self._waits = True
            if self._can_share(out):
                self._out = importing.from_dlpack(out)
            else:
                self._refuse_in_graph("out")
                self._on_host, self._out = out, None
        return self._out  # type: ignore[no-any-return]

    def _overlaps(self, out: Tensor[Any], in_place: bool) -> bool:
        low, high = out._reach
        for n, x in enumerate(self.inputs):
            if x is not None and x._reach[0] < high and low < x._reach[1]:
                same = (x._address, x._last, x.dtype) == (out._address, out._last, out.dtype)
                if not (in_place and n == 0 and same and x._layout.contiguous):
                    return True
        return False

    def finish(self) -> Tensor[Any]:
        """The result, which is now in `out` too."""
        result, out = self._result, self._out
        if self._torch_out is not None and not operator_context.is_tracing():
            pytorch.mark_written(self._torch_out)
        if self._on_host is not None:
            if is_taped() and importing.is_shareable(self._on_host):
                importing.from_dlpack(self._on_host).copy_from(result)
            else:
                self._on_host[...] = result.numpy()
            return result
        if out is not None and out is not result:
            result = assign(out, result)
        self.wait_if_needed()
        return result if self._lender is None else importing.from_dlpack(self._lender)

    def wait_if_needed(self) -> None:
        """Waits for the device, if an argument is on the host or on an unknown stream."""
        if self._waits and not (queue := self.client._current.get()).recording:
            waiting.finish(queue)


def broadcast(call: Call, name: str, x: Tensor[Any], shape: tuple[int, ...]) -> Tensor[Any]:
    """A view of an argument, with that shape."""
    pairs = [*zip(x.shape[::-1], shape[::-1], strict=False)]
    if x.ndim > len(shape) or any(n not in (1, wanted) for n, wanted in pairs):
        raise call.refuse(f"{name} has the shape {x.shape}, which does not broadcast to {shape}")
    return stretched(x, shape)


def stretched(x: Tensor[Any], shape: tuple[int, ...]) -> Tensor[Any]:
    """As `np.broadcast_to`, for a shape that is known to suit."""
    wanted = shape[len(shape) - x.ndim :]
    steps = [step * (n == m) for n, m, step in zip(x.shape, wanted, x.strides, strict=True)]
    return view(x, shape, (*[0] * (len(shape) - x.ndim), *steps))
