"""Refuses a gradient that may flow through the host, where Python, NumPy or torch computes.

    scale = x.item()            a `HostRead`: the host gets something that has a gradient
    k(y, 2 * scale)             a `HostInput`: a step takes a float that may have been made from it

Each alone is harmless, as when a loop keeps its frames or is passed its time. A float cannot have
been made from a read if the tape saw the very same object before that read, or if it is a literal.
"""

from __future__ import annotations

import contextlib
import enum
import math
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cubepy.errors import GradientError
from cubepy.gradients import new_arrays
from cubepy.gradients.arithmetic import on_host
from cubepy.gradients.callers import users_frames
from cubepy.gradients.entries import Backward, Obstacle, refusing
from cubepy.gradients.storages import Key, Place, Storage
from cubepy.ir.types import f32
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.tensor import Tensor

_AS_CONSTANT = (
    "do that work in a kernel or a ufunc, and pass the tensor itself. If it is only to be looked "
    "at, or is meant as a constant, use cubepy.stop_gradient(x) in the place of x"
)
# Nothing of these kinds can hold a float that a kernel would compute with.
_HARMLESS: Any = int | str | bytes | None | enum.Enum | np.integer | np.bool_ | np.dtype
_HARMLESS |= types.ModuleType | types.CodeType


def floats_in(value: Any, otherwise: object) -> list[object]:
    """Its floats. If it may have some that can change, the object `otherwise` stands for them."""
    if isinstance(value, float | complex | np.inexact):
        return [value]
    if isinstance(value, tuple | list):
        return [x for part in value for x in floats_in(part, otherwise)]
    is_integers = isinstance(value, np.ndarray) and value.dtype.kind in "biu"
    is_own = type(value).__module__.startswith("cubepy.")  # a type, a position or a tensor
    is_harmless = is_integers or is_own or isinstance(value, _HARMLESS) or callable(value)
    return [] if is_harmless else [otherwise]


def arrays_in(value: Any) -> Iterator[NDArray]:
    if isinstance(value, np.ndarray) and value.size and floats_in(value, value):
        yield value
    for part in value if isinstance(value, tuple | list) else ():
        yield from arrays_in(part)


def _floats_so_far() -> list[float]:
    """Those in the variables of the user's running functions, and in their objects' attributes."""
    scopes = {id(x): x for frame in users_frames() for x in (frame.f_globals, frame.f_locals)}
    values = [x for scope in (vars(math), vars(np)) for x in scope.values()]
    for value in (x for scope in scopes.values() for x in list(scope.values())):
        values.append(value)
        if type(value).__dictoffset__ and not issubclass(type(value), types.ModuleType):
            with contextlib.suppress(AttributeError):  # this way runs none of the object's code
                values += object.__getattribute__(value, "__dict__").values()
    return [x for x in values if type(x) is float]


class Host:
    """What one tape knows of the host's reads, and of the floats that come from the host."""

    def __init__(self) -> None:
        self.read_count = 0
        self.marks: set[str] = set()  # of the arrays that NumPy has made within the block
        self.key = Key(Storage(0, 0), f32)  # varied once the host has read a varied value
        self.first_read: HostRead | None = None  # the one that made it so, in the present trace
        self._seen: dict[int, tuple[object, int]] = {}  # by id, with `read_count` at that time

    def see(self, floats: Iterable[object]) -> int:
        """Notes the floats, and gives how many reads came before the newest of them."""
        seen, now = self._seen, self.read_count
        return max([seen.setdefault(id(x), (x, now))[1] for x in floats], default=0)

    def new_read(self, has_gradient: Callable[[set[Key]], bool], how: str) -> HostRead:
        if not self.read_count:
            self.see(_floats_so_far())
        found = HostRead(self, has_gradient, how)
        self.read_count += 1
        return found

    def new_input(self, floats: Iterable[object], writes: Sequence[Place]) -> HostInput | None:
        """For a step that has just used these floats."""
        if not self.see(floats := list(floats)):
            return None
        literals = (x for frame in users_frames() for x in floats_in(frame.f_code.co_consts, None))
        self._seen.update({id(x): (x, 0) for x in literals})
        return HostInput(self, writes, count) if (count := self.see(floats)) else None

    def first_use(self, tensor: Tensor[Any], place: Place) -> HostInput | None:
        """For another library's array."""
        is_new = new_arrays.mark_of(tensor._memory.handle) in self.marks
        if not (is_new or self.read_count):
            return None
        is_zeros = tensor.client._has_host_addresses and not on_host(tensor).tobytes().strip(b"\0")
        return FirstUse(self, place, is_new, is_zeros)


class HostRead(Obstacle):
    def __init__(self, host: Host, has_gradient: Callable[[set[Key]], bool], how: str) -> None:
        reason = (
            f"{how} something that has a gradient, and floats that may have been made from it come "
            "back from the host afterwards, so the gradient could lack a part"
        )
        super().__init__([], [], reason, _AS_CONSTANT)
        self.host, self.has_gradient, self.number = host, has_gradient, host.read_count

    def trace(self, varied: set[Key], sources: set[Key]) -> None:
        if self.host.key not in varied and self.has_gradient(varied):
            varied.add(self.host.key)
            self.host.first_read = self


def in_place(place: Place) -> Callable[[set[Key]], bool]:
    return lambda varied: any(key.type.is_float for key in place.keys & varied)


def in_span(first: int, last: int) -> Callable[[set[Key]], bool]:
    """For another library's memory, which need not be kept alive if it is only an address."""

    def overlaps(storage: Storage) -> bool:
        return storage.is_exposed and storage.low < last and first < storage.high

    return lambda varied: any(overlaps(key.storage) for key in varied)


class HostInput(Obstacle):
    def __init__(self, host: Host, writes: Sequence[Place], read_count: int) -> None:
        """What it `writes` may have been made from any of the host's first `read_count` reads."""
        super().__init__([], writes, "")
        self.host, self.read_count = host, read_count

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        first = self.host.first_read
        if self.host.key not in varied or not first or first.number >= self.read_count:
            return None
        back = f" (one does at line {self.location.line})" if self.location else ""
        error = GradientError(first.reason + back, first.location, first.hint)
        return self._refusing(varied, error)

    def _refusing(self, varied: set[Key], error: GradientError) -> Backward:
        affected = [(x, key) for x in self.writes for key in x.keys if key.type.is_float]
        varied.update(key for _, key in affected)
        return refusing(affected, error)


class FirstUse(HostInput):
    """Of another library's array. One that `is_new` was made by NumPy within the block, perhaps
    from memory that NumPy reads with no word to cubepy.
    """

    def __init__(self, host: Host, place: Place, is_new: bool, is_zeros: bool) -> None:
        super().__init__(host, [place], host.read_count)
        self.place, self.is_new, self.is_zeros = place, is_new, is_zeros

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        own = self.place.keys
        is_output = self.is_zeros and self.place.storage.root.is_written
        if is_output or not sources.isdisjoint(own):  # a source is independent by definition
            return None
        is_reachable = any(key.storage.is_exposed and key.type.is_float for key in varied - own)
        if not (self.is_new and is_reachable):
            return super().trace(varied, sources)
        error = GradientError(
            "NumPy made this array within the tape's block, perhaps from one that has a gradient, "
            "and the tape cannot see into NumPy",
            self.location,
            "do that work in a kernel or a ufunc. If it is a constant, make it before the block, "
            "or pass cubepy.stop_gradient(array)",
        )
        return self._refusing(varied, error)


class Tables(HostInput):
    """The launch was compiled for the contents of these arrays."""

    def __init__(self, host: Host, writes: Sequence[Place], arrays: Sequence[NDArray]) -> None:
        super().__init__(host, writes, 0)
        self.arrays = arrays

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        if not any(in_span(*byte_bounds(x))(varied) for x in self.arrays):
            return None
        reason = "this kernel reads an array that has a gradient as a global or a comptime value"
        return self._refusing(varied, GradientError(reason, self.location, "pass it as a tensor"))
