"""Values, operations, regions and functions.

The IR describes one unit, in scalars. Control flow is a tree of two operations:

    results = if(condition) {... yield a} else {... yield b}
    results = loop(count, *initial) {trip, *carried: ... yield go_on, *next}

A loop runs its body for `trip` in `range(count)`, and stops early once `go_on` is false. Its
results are the last `next`, or `initial` after no trips. A `while` has the count `UNBOUNDED`.
With {units: True}, each trip runs another of the user's units, so a fault ends only that trip.
With {streams: True}, each trip moves on through memory, which a back end may fetch ahead.
With {most: n}, the count is at most `n`.
"""

from __future__ import annotations

import functools
import itertools
import struct
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cubepy.errors import Location
from cubepy.ir.facts import Grid, Slot
from cubepy.ir.types import BOOL, DType, ItemType, i64, u64, wrap

# Ids only grow, so a value made after a region was opened has a larger id than any made before.
# Constants and `Undefined` have the id 0, so `if value.id` asks whether it is computed at run time.
clock = itertools.count(1).__next__


class Value:
    """The result of an operation, or a parameter of a region (then `op` is None)."""

    __slots__ = ("id", "op", "type")

    def __init__(self, type: DType, op: Op | None = None) -> None:
        self.type = type
        self.op = op
        self.id = clock()

    def made_by(self, name: str) -> Op | None:
        return self.op if self.op is not None and self.op.name == name else None


class Const(Value):
    """A number. Equal constants are one object; make them with `const`."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, type: DType, value: Any) -> None:
        self.type, self.op, self.id = type, None, 0
        self.value = value


class Undefined(Value):
    """Stands where no path reads the value. Back ends spell it as zero."""

    __slots__ = ()

    def __init__(self, type: DType) -> None:
        self.type, self.op, self.id = type, None, 0


_constants: weakref.WeakValueDictionary[tuple[DType, Any], Const] = weakref.WeakValueDictionary()
_undefined: dict[DType, Undefined] = {}


def const(dtype: DType, value: Any) -> Const:
    """The constant nearest to `value`: integers wrap and floats round."""
    if type(value) is int or (type(value) is float and value):  # 0.0 equals -0.0
        return _recent_constant(dtype, value)
    return _constant(dtype, value)


def _constant(dtype: DType, value: Any) -> Const:
    key: Any
    if dtype.is_float:
        with np.errstate(all="ignore"):
            value = float(dtype(value))
        key = struct.pack("d", value)
    else:
        key = value = bool(value) if dtype is BOOL else wrap(int(value), dtype)
    return _constants.get((dtype, key)) or _constants.setdefault((dtype, key), Const(dtype, value))


_recent_constant = functools.lru_cache(4096, typed=True)(_constant)


def undefined(dtype: DType) -> Undefined:
    return _undefined.get(dtype) or _undefined.setdefault(dtype, Undefined(dtype))


TRUE, FALSE = const(BOOL, True), const(BOOL, False)
UNBOUNDED = Const(i64, i64.max)


@dataclass(eq=False)
class Buffer:
    """Memory that loads and stores name. An index counts items of the type that is accessed."""

    name: str
    space: str  # global, shared, local, constant or cluster
    item: ItemType
    size: int | None = None  # in items; None where only the launch knows
    argument: int | None = None  # which of the kernel's flattened arguments; None if cubepy's own
    alignment: int = 1  # of the first item, in bytes
    small: bool = True  # every index fits in 31 bits
    aliased: bool = False  # it may overlap the other aliased buffers
    written: bool = False
    retyped: bool = False  # by `view(dtype)`, so that accesses of any type may overlap
    updated: bool = False  # by a `+=` or the like that became an atomic
    invariant: bool = False  # nothing changes it while the kernel runs
    filled: bool = False  # made by a pass, which writes each item before it reads it
    reread: bool = False  # the kernel may read what it has written there
    addressed: bool = False  # SPIR-V reaches it by its address, and not through a binding
    contents: np.ndarray[Any, Any] | None = None  # of a constant table
    mappable_axes: int = 0  # its rank if its address and strides suit the TMA, or else 0
    forward: bool = False  # no item has a negative index
    whole_pieces: bool = False  # each line of stride 1 is a multiple of 16 bytes long
    keeps_step: bool = False  # a counter that others wait on, so even a faulted unit writes it
    window_on: Buffer | None = None  # for a cluster buffer: the shared one that it maps, by cube

    @property
    def bytes(self) -> int:
        """0 where only the launch knows."""
        return (self.size or 0) * self.item.itemsize

    @property
    def address(self) -> Slot:
        """Of the first item, if it is `addressed`."""
        assert self.argument is not None
        return Slot("address", u64, self.argument)

    def may_overlap(self, other: Buffer) -> bool:
        return self is other or (self.aliased and other.aliased)


class Op:
    """One operation. `ops.OPS` says what each name means."""

    __slots__ = ("args", "attrs", "location", "name", "regions", "result", "results")

    def __init__(
        self,
        name: str,
        args: Sequence[Value],
        types: Sequence[DType],
        attrs: dict[str, Any],
        regions: Sequence[Region] = (),
        location: Location | None = None,
    ) -> None:
        self.name = name
        self.args = list(args)
        if len(types) == 1:
            self.result = result = Value(types[0], self)  # the first, if there is any
            self.results = [result]
        else:
            self.set_results(list(map(Value, types, itertools.repeat(self))))
        self.attrs = attrs
        self.regions = regions
        self.location = location

    def set_results(self, results: list[Value]) -> None:
        self.results = results
        if results:
            self.result = results[0]

    @property
    def buffer(self) -> Buffer:
        buffer: Buffer = self.attrs["buffer"]
        return buffer

    @property
    def is_steady_load(self) -> bool:
        """Whether it loads from an invariant buffer, which nothing writes while the kernel runs."""
        return self.name == "load" and self.buffer.invariant

    @property
    def moved(self) -> list[Value]:
        """The items that a load, store or atomic moves."""
        return self.args[2:] if self.name == "store" else self.results

    def walk(self) -> Iterator[Op]:
        """This operation and all those inside it."""
        return iter(_flattened([self], []) if self.regions else (self,))


class Region:
    """A list of operations with one entry and one exit."""

    __slots__ = ("opened", "ops", "params", "yields")

    def __init__(self, types: Sequence[DType] = ()) -> None:
        self.opened = clock()
        self.params = [Value(dtype) for dtype in types]
        self.ops: list[Op] = []
        self.yields: list[Value] = []

    def walk(self) -> Iterator[Op]:
        """Every operation inside, in the order written."""
        return iter(_flattened(self.ops, []))


def _flattened(ops: list[Op], found: list[Op]) -> list[Op]:
    for op in ops:
        found.append(op)
        if op.regions:
            for region in op.regions:
                _flattened(region.ops, found)
    return found


def deciders(op: Op) -> list[Value]:
    """The values that control an `if` or a `loop`: its condition, or its count and `go_on` flag."""
    return [op.args[0], *op.regions[0].yields[: op.name == "loop"]]


def merged_values(op: Op) -> Iterator[tuple[Value, tuple[Value, Value]]]:
    """Each value that an `if` or `loop` merges, with the two that it may come from."""
    if op.name == "if":
        then, otherwise = op.regions
        yield from zip(op.results, zip(then.yields, otherwise.yields, strict=True), strict=True)
    elif op.name == "loop":
        (body,) = op.regions
        sources = list(zip(op.args[1:], body.yields[1:], strict=True))
        yield from zip(body.params[1:], sources, strict=True)
        yield from zip(op.results, sources, strict=True)


@dataclass
class Function:
    """A kernel, or a routine of the standard library. Only a routine's body has parameters."""

    name: str
    body: Region
    grid: Grid = field(default_factory=Grid)
    buffers: list[Buffer] = field(default_factory=list)  # the global ones, in binding order
    scalars: list[Slot] = field(default_factory=list)  # all those declared, read or not
    reassociate: bool = False
    fast_math: bool = False

    def walk(self) -> Iterator[Op]:
        return self.body.walk()

    def has(self, name: str) -> bool:
        """Whether any operation has this name."""
        return name in [op.name for op in self.walk()]

    def regions(self) -> list[Region]:
        return [self.body, *(region for op in self.walk() for region in op.regions)]

    def with_buffers(self, *added: Buffer) -> Function:
        """With more global buffers, after the tensors: the status buffer stays last."""
        tensors = sum(buffer.argument is not None for buffer in self.buffers)
        return replace(self, buffers=[*self.buffers[:tensors], *added, *self.buffers[tensors:]])

    def buffers_in(self, space: str) -> list[Buffer]:
        """The buffers of one memory space that the body touches."""
        touched = [op.buffer for op in self.walk() if "buffer" in op.attrs]
        touched += [buffer.window_on for buffer in touched if buffer.window_on]
        return list(dict.fromkeys(buffer for buffer in touched if buffer.space == space))

    def bytes_in(self, space: str) -> int:
        return sum(buffer.bytes for buffer in self.buffers_in(space))
