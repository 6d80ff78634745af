"""Saves, during the forward launch, the values that an adjoint cannot recompute.

Those are loads of memory that changes, and the results of atomics and plane operations. Each unit
appends them to its own column of a *log*. With the log, a unit's code is a pure function again.

    the forward launch                  what is differentiated
    a = load @x, i                      a = logged (load @x, i), (load @log, cursor)
    store @log, cursor, a

Where the launch's sizes bound a loop, each trip has a fixed place. Otherwise the cursor is carried,
and the kernel also reports how far it got, so that the host can make the log large enough.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence

from cubepy.analysis.dependence import ends_early
from cubepy.analysis.expressions import build, expression_of
from cubepy.autodiff.preparation import cooperates
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import Expression, ceil_quotient, term
from cubepy.ir.facts import Slot
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Buffer, Function, Op, Region, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import BOOL, DType, f32, i32, i64, u32, u64, unsigned
from cubepy.transforms.positions import used_axes

LOG = "the log"  # no parameter can have this name
_FEW_TRIPS = 32  # a loop that may end early gets room for all its trips, up to so many


class Layout:
    """Where the log has the results of these `sites`, in words of 32 bits."""

    def __init__(self, function: Function, sites: Container[int], position: int) -> None:
        """The log is the argument at `position`, and the report of its size is the next."""
        self.sites, self._sizes = sites, dict[Op, Expression | None]()
        self.log = Buffer(LOG, "global", u32, argument=position)
        self.reached = Buffer("its size", "global", u32, argument=position + 1)
        self.words = self.size(function.body)  # for each unit; None if only the kernel can tell
        self.units = unit_count(function)

    def size(self, code: Region | Op) -> Expression | None:
        if isinstance(code, Region):
            return _combined("add", [size for op in code.ops if (size := self.size(op)) != 0])
        if code not in self._sizes:
            self._sizes[code] = self._size(code)
        return self._sizes[code]

    def _size(self, op: Op) -> Expression | None:
        if not op.regions:
            is_logged = op.attrs.get("site") in self.sites
            return sum(1 + (x.type.bits > 32) for x in op.results) if is_logged else 0
        inside = _combined("max", [size for arm in op.regions if (size := self.size(arm)) != 0])
        if op.name == "if" or not inside:
            return inside
        count = expression_of(op.args[0])
        if count is None or (ends_early(op) and not 0 < (integer(op.args[0]) or 0) <= _FEW_TRIPS):
            return None
        return term("mul", term("max", count, 0), inside)


def _combined(name: str, sizes: Sequence[Expression | None]) -> Expression | None:
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes):
        return None
    fixed = [size for size in known if isinstance(size, int)]
    start: Expression = sum(fixed) if name == "add" else max(fixed, default=0)
    others = (size for size in known if not isinstance(size, int))
    return functools.reduce(lambda so_far, size: term(name, size, so_far), others, start)


def _widths(function: Function) -> list[Expression]:
    """How many units may run along each axis."""
    grid, found = function.grid, list[Expression]()
    for axis in range(used_axes(grid)[-1] + 1):
        extent = Slot("extent", i32 if grid.small else i64, axis=axis)
        cubes = ceil_quotient(extent, (grid.covers or grid.dim)[axis])
        found.append(term("mul", cubes, grid.dim[axis]) if cooperates(function) else extent)
    return found


def unit_count(function: Function) -> Expression:
    return functools.reduce(functools.partial(term, "mul"), _widths(function))


def unit_number(
    b: Builder, function: Function, absolute: Callable[[int], Value]
) -> tuple[Value, Value]:
    """`unit_count`, and which of them is at this position."""
    unit: Value = const(i64, 0)
    for axis, width in reversed(list(enumerate(_widths(function)))):
        unit = b.op("add", b.op("mul", unit, build(b, width)), absolute(axis))
    return build(b, unit_count(function)), unit


class _WithCursor(Rewriter):
    def __init__(self, function: Function, layout: Layout) -> None:
        super().__init__(function)
        self.layout = layout
        self.cursor: Value = const(i64, 0)

    def body(self) -> list[Value]:
        position = functools.partial(self.b.position, self.function.grid, "absolute")
        self.units, self.unit = unit_number(self.b, self.function, position)
        return super().body()

    def next_word(self) -> Value:
        index = self.b.op("add", self.b.op("mul", self.cursor, self.units), self.unit)
        self.cursor = self.b.op("add", self.cursor, 1)
        return index

    def logged(self, value: Value) -> Value:
        raise NotImplementedError

    def visit(self, op: Op) -> Sequence[Value]:
        b, start = self.b, self.cursor
        if (size := self.layout.size(op)) == 0:
            return self.copy(op)
        if not op.regions:
            return list(map(self.logged, self.copy(op)))
        args, carries = self.args(op), size is None

        def run(region: Region, cursor: Value, params: Sequence[Value] = ()) -> list[Value]:
            self.cursor = cursor
            return self.region(region, params) + [self.cursor] * carries

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            (body,) = op.regions
            if carries:
                return run(body, carried[-1], [number, *carried[:-1]])
            before = b.op("mul", b.cast(number, i64), build(b, self.layout.size(body) or 0))
            return run(body, b.op("add", start, before), [number, *carried])

        if op.name == "if":
            then, otherwise = op.regions
            found = b.if_(
                args[0], lambda: run(then, start), lambda: run(otherwise, start), **op.attrs
            )
        else:
            found = b.loop(args[0], args[1:] + [start] * carries, trip, **op.attrs)
        self.cursor = found[-1] if size is None else b.op("add", start, build(b, size))
        return found[: len(op.results)]


class LogWriter(_WithCursor):
    """If the host cannot size the log, it first passes one of a single word, to learn the size."""

    def body(self) -> list[Value]:
        b, layout = self.b, self.layout
        if layout.words is not None:
            return super().body()
        self.length = b.param(Slot("length", i64, layout.log.argument or 0))
        super().body()
        words = b.cast(b.op("min", self.cursor, i32.max), u32)
        b.atomic("max", layout.reached, const(i64, 0), words)
        return []

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "print" and self.layout.words is None:
            mask, *fields = self.args(op)
            return self.b.copy(
                op, [self.b.op("and", mask, self.b.op("lt", 1, self.length)), *fields]
            )
        return super().visit(op)

    def logged(self, value: Value) -> Value:
        b, bits = self.b, value
        if value.type.is_float:
            bits = b.cast(value, f32) if value.type.bits < 32 else value
            bits = b.op("bitcast", bits, type=unsigned(bits.type.bits))
        for word in (bits, b.op("shr", bits, 32)) if bits.type.bits > 32 else (bits,):
            index = self.next_word()
            fits = [b.op("lt", index, self.length)] if self.layout.words is None else []
            b.store(self.layout.log, index, b.cast(word, u32), b.all(fits))
        return value


class LogReader(_WithCursor):
    def logged(self, value: Value) -> Value:
        return self.b.op("logged", value, self._read(value.type))

    def _read(self, dtype: DType) -> Value:
        b = self.b
        bits = b.load(self.layout.log, u32, self.next_word())
        if dtype.bits > 32:
            high = b.cast(b.load(self.layout.log, u32, self.next_word()), u64)
            bits = b.op("or", b.cast(bits, u64), b.op("shl", high, 32))
        if dtype is BOOL or not dtype.is_float:
            return b.cast(bits, dtype)
        return b.cast(b.op("bitcast", bits, type=dtype if dtype.bits >= 32 else f32), dtype)
