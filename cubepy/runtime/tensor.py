"""A strided view of a device's memory."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import numbers
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cubepy.errors import ArgumentIndexError, ArgumentTypeError, ArgumentValueError
from cubepy.ir.facts import SMALL_TENSOR, WIDE_ACCESS
from cubepy.ir.types import scalar_type
from cubepy.lang.types import Strided, Tiled
from cubepy.runtime import recording
from cubepy.runtime.conversions import NDArray, host_array, storage_dtype
from cubepy.runtime.devices import as_client
from cubepy.runtime.memory import Memory
from cubepy.support.arithmetic import ceil_div

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.operations import Operation

T = TypeVar("T")


class Layout(NamedTuple):
    """All that a compilation may know about a tensor. "Aligned" means to 16 bytes."""

    client: Client
    dtype: np.dtype[Any]
    ndim: int
    contiguous: bool
    unit_stride: bool  # along the last axis
    rows_aligned: bool  # the strides of the other axes are aligned
    small: bool  # 32-bit indices suffice
    by_columns: bool  # the last axis but one has unit stride, and the others' are aligned
    forward: bool  # no stride is negative
    whole_pieces: bool  # each row, or column if `by_columns`, is a whole number of 16-byte pieces
    aligned: bool  # its first item is
    offset: bool  # its first item is not at the start of its binding, as can happen on wgpu
    addressed: bool  # it is too large for a binding, so kernels reach it by its address
    read_only: str  # the reason; empty if it can be written


# Each distinct layout has a number, a tensor's `_key`, by which a launch finds its code quickly.
_layouts: dict[Hashable, tuple[int, Layout]] = {}
_counter = itertools.count()


@functools.lru_cache(4096)
def _shape_facts(
    dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, int, int, tuple[np.dtype[Any], int, bool, bool, bool, bool, bool, bool, bool]]:
    """The size, the bytes spanned around the first item, and the facts that need no address."""
    size, itemsize = math.prod(shape), dtype.itemsize
    low, high = 0, itemsize * (size > 0)
    expected, contiguous, rows_aligned = 1, True, size > 0
    for axis in range(len(shape) - 1, -1, -1) if size else ():
        length, step = shape[axis], strides[axis] * itemsize
        contiguous &= length == 1 or strides[axis] == expected
        rows_aligned &= axis == len(shape) - 1 or step % WIDE_ACCESS == 0
        expected *= length
        low, high = low + min(step * (length - 1), 0), high + max(step * (length - 1), 0)
    scalars = (high - low) // (1 if dtype.names else itemsize >> (dtype.kind == "c"))
    small = max(scalars, size, *shape, *map(abs, strides)) <= SMALL_TENSOR
    unit_stride = not shape or strides[-1] == 1
    pitches = [stride * itemsize % WIDE_ACCESS for stride in (*strides[:-2], *strides[-1:])]
    by_columns = size > 0 and not unit_stride and strides[-2:-1] == (1,) and not any(pitches)
    facts = contiguous, unit_stride, rows_aligned, small, by_columns, min(strides, default=0) >= 0
    has_lines = by_columns or (unit_stride and rows_aligned and len(shape) > 1)
    whole_pieces = has_lines and shape[-1 - by_columns] * itemsize % WIDE_ACCESS == 0
    return size, low, high, (dtype, len(shape), *facts, whole_pieces)


@functools.lru_cache(4096)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(4096)
def _with_every_length(shape: tuple[int, ...], wanted: tuple[int, ...]) -> tuple[int, ...]:
    """The new shape of a `reshape`, in which NumPy has checked the size and replaced a -1."""
    return np.broadcast_to(_NOWHERE[0], shape).reshape(wanted, copy=False).shape


def repeats_items(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether it is broadcast along an axis."""
    if 0 not in strides or 0 in shape:
        return False
    return any(n > 1 and not step for n, step in zip(shape, strides, strict=True))


def as_shape(shape: Any) -> tuple[int, ...]:
    if shape.__class__ is int:
        return (shape,)
    try:
        if isinstance(shape, str | bytes | set | dict):
            raise TypeError
        return tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise ArgumentTypeError(f"a shape is an int or a tuple of ints, not {shape!r}") from None


def _item_dtype(spelling: Any) -> np.dtype[Any]:
    dtype, inner = storage_dtype(spelling)
    if inner:
        raise ArgumentTypeError(f"expected a number type, not {spelling}")
    return dtype


def _alignment(dtype: np.dtype[Any]) -> int:
    """That of its widest number. NumPy's own figure is 1 for a struct with explicit offsets."""
    if dtype.fields:
        return max(_alignment(field[0].base) for field in dtype.fields.values())
    return dtype.itemsize >> (dtype.kind == "c")


def _on_host(comparison: str) -> Any:
    """The method for one of the comparison operators."""

    def compare(tensor: Tensor[Any], other: Any) -> Any:
        """Reads the items, and answers as NumPy does."""
        if not (isinstance(other, numbers.Number | list | tuple) or hasattr(other, "__array__")):
            return NotImplemented
        return getattr(operator, comparison)(tensor._items(), other)

    return compare


class Tensor(Strided, Generic[T]):
    """An array on a device. As an annotation, `Tensor[T]` takes any rank and strides.

    Clients make tensors. `strides` count items, not bytes.
    """

    __slots__ = (
        *("__weakref__", "client", "size", "_dtype", "_shape", "_strides"),
        *("_address", "_first", "_key", "_last", "_layout", "_memory", "_reach"),
        "_hollow",  # set by the first tape that sees it
    )
    _hollow: Tensor[Any]

    def __init__(
        self,
        client: Client,
        memory: Memory,
        address: int,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        read_only: str = "",
    ) -> None:
        self.client, self._dtype, self._shape, self._strides = client, dtype, shape, strides
        self._memory, self._address = memory, address
        self.size, low, high, form = _shape_facts(dtype, shape, strides)
        self._first, self._last = address + low, address + high  # the bytes that it spans
        self._reach = client._reach(self)  # another argument in this range overlaps it
        facts = (
            memory.notice is None,  # launches on the others have one more test
            client,
            form,
            address % WIDE_ACCESS == 0,
            client._offset(self) != 0,
            client._is_addressed(self),
            read_only or memory.read_only,
        )
        self._key, self._layout = _layouts.get(facts) or _layouts.setdefault(
            facts, (next(_counter), Layout(client, *form, *facts[3:]))
        )

    # Unlike NumPy's, these cannot be set: the bounds checks of launches rely on them.
    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in items."""
        return self._strides

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's type for its items."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its items take."""
        return self.size * self._dtype.itemsize

    @property
    def data_ptr(self) -> int:
        """The address of the first item, where the device has addresses."""
        address = self.client._data_ptr(self)
        recording.expose(self)
        return address

    def numpy(self) -> NDArray:
        """A copy on the host, once earlier work is done."""
        return self.client.read(self)[0]

    def _items(self) -> NDArray:
        """The same, with no word to a tape or to autograd."""
        return recording.unseen(lambda: self.client.read(self)[0])

    def _as_constant(self) -> Tensor[T]:
        """A copy, for `stop_gradient`."""
        copy = functools.partial(self.client.array, self)
        if recording.current() and recording.is_listening():
            found: Tensor[T] = recording.submit(recording.Copy(None, self, copy, is_constant=True))
            return found
        return recording.unseen(copy)

    def item(self) -> Any:
        """The only item, as a Python number, once earlier work is done."""
        if self.size != 1:
            raise ArgumentValueError(f"item() needs a tensor of one item, not shape {self.shape}")
        recording.read(self)
        return self._items().item()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ArgumentValueError(f"a tensor of shape {self.shape} is neither true nor false")
        return bool(recording.unseen(self.item))

    def __int__(self) -> int:
        return int(recording.unseen(self.item))

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def tolist(self) -> Any:
        """The items as nested lists of Python numbers, once earlier work is done."""
        recording.read(self)
        return self._items().tolist()

    def __format__(self, spec: str) -> str:
        if spec and self.size != 1:
            raise ArgumentTypeError(f"only a tensor of one item takes a format, not {self!r}")
        return format(recording.unseen(self.item), spec) if spec else str(self)

    def __contains__(self, value: Any) -> bool:
        return value in self._items()

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_on_host, "eq ne lt le gt ge".split())
    __hash__ = object.__hash__

    def _no_arithmetic(self, *_: object) -> NoReturn:
        raise ArgumentTypeError("a tensor has no arithmetic: use a kernel, a ufunc, or .numpy()")

    if not TYPE_CHECKING:  # in a kernel it has
        __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _no_arithmetic
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __neg__ = _no_arithmetic

    def to_host(self) -> Operation[NDArray]:
        """A lazy operation that gives `.numpy()`."""
        return self.client._lazy_read(self)

    def partition(self, shape: int | tuple[int, ...]) -> Partition[T]:
        """This tensor cut into tiles of `shape`, which sets the size of a launch."""
        tile = as_shape(shape)
        if len(tile) != self.ndim or not tile or min(tile) < 1:
            raise ArgumentValueError(
                f"cannot cut shape {self.shape} into tiles of {tile}: a tile has one length of 1 "
                "or more for each axis"
            )
        if repeats_items(self._shape, self._strides) and not self._layout.read_only:
            raise ArgumentValueError(
                "the tiles of this tensor would overlap, since it repeats its items along an "
                "axis: use .contiguous()"
            )
        return Partition(self, tile)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.client._dlpack_device()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return self.client._to_dlpack(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self.client._cuda_array_interface(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.client.array, (self.numpy(),)

    def __deepcopy__(self, memo: object = None) -> Tensor[T]:
        """On the device, where a tape can follow it."""
        return self.client.array(self)

    __copy__ = __deepcopy__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ArgumentValueError("a tensor becomes a NumPy array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def copy_from(self, data: Any) -> Tensor[T]:
        """Overwrites the items with `data`, broadcast, and converted as a kernel's store does."""
        self.client._copy_into(self, data)
        return self

    def fill(self, value: Any) -> None:
        """Sets every item to a number, converted as NumPy's `fill` does."""
        data = value if isinstance(value, Tensor) else host_array(value, self._dtype)
        if data.ndim:
            raise ArgumentValueError(f"fill() takes one value, not shape {data.shape}")
        if recording.recorders and recording.is_listening() and isinstance(value, int | float):
            recording.submit(recording.Copy(self, value, lambda: self.copy_from(data)))
        else:
            self.copy_from(data.astype(self._dtype) if data.dtype != self._dtype else data)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor[Any]:
        """A copy whose items are converted, on the device. Floats become integers by truncation."""
        from cubepy import device_kernels

        if (wanted := _item_dtype(dtype)) == self._dtype:
            return self.client.array(self) if copy else self
        if not (scalar_type(wanted) and scalar_type(self._dtype)):
            raise ArgumentTypeError(f"cannot convert items of {self._dtype} to {wanted}")
        return device_kernels.converted(self, wanted)

    def view(self, dtype: Any) -> Tensor[Any]:
        """The same bytes as items of another type. If its size differs, so does the last axis."""
        wanted, inner = storage_dtype(dtype)
        old, new = self._dtype.itemsize, wanted.itemsize * math.prod(inner)
        shape, strides = self._shape, [stride * old for stride in self._strides]
        if old != new:
            why = ""
            if not shape:
                why = "it has no axes"
            elif strides[-1] != old and shape[-1] != 1 and self.size:
                why = "its last axis is not contiguous"
            elif shape[-1] * old % new:
                why = f"its last axis is no multiple of {new} bytes"
            if why:
                raise ArgumentValueError(f"cannot view {self!r} as {wanted}: {why}")
            shape, strides[-1] = (*shape[:-1], shape[-1] * old // new), new
        return self._retyped(wanted, inner, shape, strides)

    @property
    def real(self) -> Tensor[Any]:
        """A view of the real parts of complex items. Any other tensor is its own real part."""
        return self._part(0) if self._dtype.kind == "c" else self

    @property
    def imag(self) -> Tensor[Any]:
        """A view of the imaginary parts of complex items."""
        if self._dtype.kind != "c":
            raise AttributeError(f"{self!r} is not complex, so it has no `imag`")
        return self._part(1)

    def _part(self, number: int) -> Tensor[Any]:
        part = np.finfo(self._dtype).dtype
        pitches = [stride * self._dtype.itemsize for stride in self._strides]
        return self._retyped(part, (), self._shape, pitches, number * part.itemsize)

    def _retyped(
        self,
        dtype: np.dtype[Any],
        inner: tuple[int, ...],
        shape: tuple[int, ...],
        pitches: Sequence[int],
        skip: int = 0,
    ) -> Tensor[Any]:
        """A view of other items, each with the axes `inner`. `pitches` and `skip` are in bytes."""
        size, address = dtype.itemsize, self._address + skip * (self.size > 0)
        used = [pitch for n, pitch in zip(shape, pitches, strict=True) if n > 1]
        if self.size and (address % _alignment(dtype) or any(pitch % size for pitch in used)):
            raise ArgumentValueError(
                f"cannot view {self!r} as {dtype}: the items would not lie at multiples of "
                f"{size} bytes. View a contiguous copy"
            )
        strides = (*(pitch // size for pitch in pitches), *contiguous_strides(inner))
        read_only = self._layout.read_only
        return self.__class__(
            self.client, self._memory, address, dtype, shape + inner, strides, read_only
        )

    def _field(self, name: str) -> Tensor[Any]:
        if not self._dtype.fields or (field := self._dtype.fields.get(name)) is None:
            raise ArgumentValueError(f"{self!r} has no field {name!r}")
        pitches = [stride * self._dtype.itemsize for stride in self._strides]
        return self._retyped(field[0].base, field[0].shape, self._shape, pitches, field[1])

    def contiguous(self) -> Tensor[T]:
        """This tensor if its items lie in order with no gaps, else such a copy."""
        if self._layout.contiguous:
            return self
        return self.client.empty(self.shape, self.dtype).copy_from(self)

    def to(self, client: Client | str) -> Tensor[T]:
        """This tensor if it is on that client, else a copy there."""
        other = as_client(client)
        return self if other is self.client else other.array(self)

    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], items: int = 0) -> Tensor[T]:
        """A view whose first item is that many items on. Nothing checks that it is in bounds."""
        address = self._address + items * self.dtype.itemsize * (0 not in shape)
        return self.__class__(
            self.client, self._memory, address, self.dtype, shape, strides, self._layout.read_only
        )

    def _dummy(self) -> NDArray:
        """An array of this shape and strides, on which NumPy works out views. Never read it."""
        return as_strided(_NOWHERE, self.shape, self.strides)

    @property
    def T(self) -> Tensor[Any]:
        """A view with the axes reversed."""
        return self._view(self.shape[::-1], self.strides[::-1])

    @property
    def mT(self) -> Tensor[Any]:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ArgumentValueError(f"mT needs two axes or more, unlike shape {self.shape}")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: Any) -> Tensor[Any]:
        """A view with its axes in that order, or reversed, as NumPy's."""
        if _INT.issuperset(map(type, axes)) and sorted(axes) == [*range(len(self._shape))]:
            shape, strides = self._shape, self._strides
            return self._view((*[shape[n] for n in axes],), (*[strides[n] for n in axes],))
        try:
            view = self._dummy().transpose(*axes)
        except (TypeError, ValueError) as error:
            raise ArgumentValueError(f"cannot transpose {self.shape} by {axes}: {error}") from None
        return self._view(view.shape, view.strides)

    def reshape(self, *shape: Any) -> Tensor[Any]:
        """A view where the strides allow one, else a copy. One length may be -1."""
        wanted = as_shape(shape[0] if len(shape) == 1 else shape)
        try:
            wanted = _with_every_length(self._shape, wanted)
        except ValueError as error:
            raise ArgumentValueError(f"cannot reshape {self.shape} to {wanted}: {error}") from None
        if not self._layout.contiguous:
            try:
                return self._view(wanted, self._dummy().reshape(wanted, copy=False).strides)
            except ValueError:
                pass
        return self.contiguous()._view(wanted, contiguous_strides(wanted))

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("a 0-d tensor has no len()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise ArgumentTypeError("cannot iterate over a 0-d tensor: use .item()")
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """NumPy's basic indexing. It gives a view: even of one item, or of a struct's field."""
        if isinstance(key, str):
            return self._field(key)
        keys = key if isinstance(key, tuple) else (key,)
        for part in keys:
            basic = part is None or part is ... or isinstance(part, slice | int | np.integer)
            if not basic or isinstance(part, bool):
                raise ArgumentTypeError(
                    f"a tensor is indexed by ints, slices, None and ..., not {type(part).__name__}"
                )
        try:
            view = self._dummy()[keys if ... in keys else (*keys, ...)]
        except (IndexError, TypeError, ValueError) as error:
            kinds = {IndexError: ArgumentIndexError, TypeError: ArgumentTypeError}
            raise kinds.get(type(error), ArgumentValueError)(str(error)) from None
        moved = (view.ctypes.data - _NOWHERE.ctypes.data + 2**63) % 2**64 - 2**63
        return self._view(view.shape, view.strides, moved)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].copy_from(value)

    def __repr__(self) -> str:
        item = scalar_type(self.dtype) or f"struct({', '.join(self.dtype.names or ())})"
        return f"Tensor(shape={self.shape}, dtype={item}, client={self.client.name!r})"

    def __str__(self) -> str:
        """With its items, as NumPy prints them. Only those that are shown are read."""
        if self.client._current.get().recording or self.__class__ is not Tensor:
            return repr(self)
        items = _items_as_text(self, "Tensor(")
        gap = "\n       " if "\n" in items else " "
        return repr(self).replace("(", f"({items},{gap}", 1)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _items_as_text(tensor: Tensor[Any], prefix: str) -> str:
    options = np.get_printoptions()
    if tensor.size <= options["threshold"]:
        return np.array2string(tensor._items(), separator=", ", prefix=prefix)
    # NumPy prints only the corners, so one item along each axis can stand for all between.
    edge = max(options["edgeitems"], 1)
    shown = np.zeros([min(n, 2 * edge + 1) for n in tensor.shape], tensor.dtype)
    ends = [[np.s_[:edge], np.s_[-edge:]] if n > 2 * edge else [np.s_[:]] for n in tensor.shape]
    corners = list(itertools.product(*ends))
    found = recording.unseen(lambda: tensor.client.read(*(tensor[corner] for corner in corners)))
    for corner, items in zip(corners, found, strict=True):
        shown[corner] = items
    return np.array2string(shown, separator=", ", prefix=prefix, threshold=0)


@dataclasses.dataclass(frozen=True, eq=False)
class Partition(Tiled, Generic[T]):
    """What `tensor.partition(shape)` gives. A kernel takes it as its tensor."""

    tensor: Tensor[T]
    shape: tuple[int, ...]
    """The shape of one tile."""

    @property
    def grid(self) -> tuple[int, ...]:
        """The tiles along each axis."""
        return tuple(
            ceil_div(n, size) for n, size in zip(self.tensor.shape, self.shape, strict=True)
        )

    def unpartition(self) -> Tensor[T]:
        """The tensor that was cut."""
        return self.tensor

    def to_host(self) -> Operation[NDArray]:
        """A lazy operation that reads the tensor."""
        return self.tensor.to_host()


_INT = frozenset([int])
_NOWHERE = np.zeros(1, np.uint8)
