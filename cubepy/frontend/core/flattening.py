"""How values cross the edge of a region: taken apart into IR values, joined, and put together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from cubepy.errors import Location
from cubepy.frontend.core import host_structs, numbers
from cubepy.frontend.core.context import Context, Environment
from cubepy.frontend.core.guards import fingerprint
from cubepy.frontend.core.values import (
    Closure,
    Iteration,
    Keywords,
    Kind,
    Matrix,
    Method,
    Record,
    Scalar,
    Text,
    Tile,
    Unset,
    View,
    is_comptime,
    is_host_vector,
    is_plain_tuple,
    remade,
)
from cubepy.ir.nodes import Buffer, Value, undefined
from cubepy.ir.types import DType, f32, f64
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Vector


@dataclass(frozen=True)
class Fixed:
    """A value that is the same on every path, and needs no IR value."""

    key: Hashable
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Group:
    """A tuple, record or view, made again from its parts."""

    family: tuple[Any, ...]
    parts: tuple[Shape, ...]
    buffers: tuple[Buffer, ...] = ()
    frozen: str = ""
    name: str = field(default="", compare=False)
    origins: tuple[Record, ...] = field(default=(), compare=False)
    chosen_at: Location | None = None


@dataclass(frozen=True)
class Twofold:
    """A float with a `wide` value. A branch hands on both, but a loop only the narrow one."""

    kind: Kind

    @property
    def wide(self) -> DType:
        return f64 if self.kind.weak else f32


Shape = Kind | Twofold | Fixed | Group

_GONE = Unset(
    "`{name}` holds an iterator, function or string that was made inside a branch or loop",
    "make it where it is used",
)


# What a variable holds until it has a value, when a flag tells so. It joins with anything.
NOTHING = object()


def fixed(value: Any) -> Fixed:
    return Fixed(fingerprint(value), value)


class Side:
    """The variables of one path, as seen from outside a region that was opened at `opened`."""

    def __init__(self, ctx: Context, env: Environment, opened: int) -> None:
        self.ctx, self.env, self.opened = ctx, env, opened
        self._references: Counter[Record] | None = None

    def parts(self, value: Any) -> list[Any]:
        if isinstance(value, View):
            return [value.which, value.offset, *value.shape, *value.strides]
        if isinstance(value, Tile):
            return [value.element]
        if isinstance(value, Matrix):
            return list(value.elements)
        if struct_info(type(value)):
            return host_structs.typed_fields(self.ctx, value)
        return self.ctx.fields(value, self.env) if isinstance(value, Record) else list(value)

    def shape(self, value: Any) -> Shape:
        if isinstance(value, Scalar):
            return Twofold(value.kind) if value.wide else value.kind
        if isinstance(value, Record):
            return fixed(value) if value.born < self.opened else self.opened_up(value)
        if isinstance(value, View):
            parts = tuple(map(self.shape, self.parts(value)))
            return Group(
                (View, value.item, len(value.shape)), parts, value.buffers, name=value.name
            )
        if isinstance(value, Tile):
            return Group((Tile, value.shape), (self.shape(value.element),))
        if isinstance(value, Matrix):
            return Group((Matrix, value.shape), tuple(x.kind for x in value.elements))
        if is_plain_tuple(value):
            return Group((type(value), len(value)), tuple(map(self.shape, value)))
        if isinstance(value, Closure | Method | Keywords):
            return fixed(_GONE if value.born > self.opened and _holds_values(value) else value)
        gone = isinstance(value, Iteration | Text | slice) and not is_comptime(value)
        return fixed(_GONE if gone else value)

    def opened_up(self, record: Record) -> Group:
        """A record as its fields, for a new record to take its place."""
        parts, frozen = tuple(map(self.shape, self.parts(record))), record.frozen
        if record.home and not frozen:
            frozen = (
                f"it was read from `{record.home[0].view.name}`, but after the branch or loop at "
                f"{self.ctx.b.location} it may be another"
            )
        family = (Record, record.cls, len(parts))
        return Group(
            family,
            parts,
            frozen=frozen,
            origins=(record,),
            chosen_at=record.chosen_at,
        )

    def chosen(self, shape: Shape) -> Shape:
        """The shape of a value that control flow may put another in place of."""
        if isinstance(shape, Fixed) and struct_info(cls := type(shape.value)):
            parts = tuple(map(self.shape, self.parts(shape.value)))
            return Group((Record, cls, len(parts)), parts, frozen=host_structs.UNCHANGEABLE)
        if isinstance(shape, Fixed) and is_host_vector(shape.value):
            parts = tuple(map(fixed, shape.value))
            return Group((Record, Vector, len(parts)), parts, frozen=host_structs.HOST_VECTOR)
        if isinstance(shape, Fixed) and isinstance(shape.value, Record):
            shape = self.opened_up(shape.value)
        if isinstance(shape, Group) and any(self.names(record) > 1 for record in shape.origins):
            return _marked(self.ctx, shape, "", self.ctx.b.location)
        return shape

    def names(self, record: Record) -> int:
        """How many variables, fields and items hold the record."""
        if self._references is None:
            self._references = Counter()
            pending = [b.value for key, b in self.env.items() if not isinstance(key[0], Record)]
            for value in pending:
                if isinstance(value, Record):
                    self._references[value] += 1
                    pending += self.parts(value) if self._references[value] == 1 else ()
                elif isinstance(value, tuple):
                    pending += value
                elif isinstance(value, Keywords):
                    pending += value.items.values()
                elif isinstance(value, Method):
                    pending.append(value.receiver)
        return self._references[record]

    def leaves(self, value: Any, shape: Shape) -> list[Value]:
        """The IR values that carry a value in this shape, converted at the builder."""
        if value is NOTHING:
            return list(map(undefined, leaf_types(shape)))
        if isinstance(shape, Kind | Twofold):
            number = numbers.number(self.ctx, value)
            return [numbers.convert(self.ctx, number, dtype) for dtype in leaf_types(shape)]
        if isinstance(shape, Fixed):
            return []
        spread = numbers.as_number(value) is not None  # it has joined a vector or a tile
        parts = [value] * len(shape.parts) if spread else self.parts(value)
        pairs = zip(parts, shape.parts, strict=True)
        return [leaf for part, part_shape in pairs for leaf in self.leaves(part, part_shape)]


def _holds_values(value: Closure | Method | Keywords) -> bool:
    if isinstance(value, Closure):
        return not is_comptime(tuple(value.defaults.values()))
    return isinstance(value, Keywords) or not is_comptime(value.receiver)


def _marked(ctx: Context, shape: Group, frozen: str, chosen_at: Location | None) -> Group:
    """What a record holds has all of its names, so it is marked too."""
    chosen_at = ctx.choices.link(shape.chosen_at, chosen_at)
    for record in shape.origins:
        ctx.choices.add(record, chosen_at)
    parts = tuple(
        _marked(ctx, p, frozen, chosen_at) if isinstance(p, Group) else p for p in shape.parts
    )
    return replace(shape, parts=parts, frozen=shape.frozen or frozen, chosen_at=chosen_at)


def _as_tile(shape: Shape, other: Shape) -> Shape:
    """A number that meets a tile fills one."""
    if isinstance(shape, Kind | Twofold) and isinstance(other, Group) and other.family[0] is Tile:
        return Group(other.family, (shape,))
    return shape


def join(a: Shape, b: Shape, left: Side, right: Side) -> Shape | None:
    """A shape that can hold both, if there is one."""
    if isinstance(a, Fixed) and a == b:
        return a
    for shape in (a, b):
        if isinstance(shape, Fixed) and isinstance(shape.value, Unset):
            return shape
    for one, other, side in ((a, b, right), (b, a, left)):
        if isinstance(one, Fixed) and one.value is NOTHING:
            return side.chosen(other)
    a, b = _merged(left.ctx, left.chosen(a)), _merged(left.ctx, right.chosen(b))
    if isinstance(a, Kind | Twofold) and isinstance(b, Kind | Twofold):
        return _join_numbers(a, b)
    a, b = _as_tile(a, b), _as_tile(b, a)
    if not (isinstance(a, Group) and isinstance(b, Group) and a.family == b.family):
        return None
    parts = [join(x, y, left, right) for x, y in zip(a.parts, b.parts, strict=True)]
    if None in parts:
        return None
    joined = Group(
        a.family,
        tuple(part for part in parts if part is not None),
        tuple(dict.fromkeys(a.buffers + b.buffers)),
        a.frozen or b.frozen,
        a.name,
        a.origins + b.origins,
    )
    chosen_at = left.ctx.choices.link(a.chosen_at, b.chosen_at)
    return (
        _marked(left.ctx, joined, joined.frozen, chosen_at)
        if joined.frozen or chosen_at
        else joined
    )


def _join_numbers(a: Kind | Twofold, b: Kind | Twofold) -> Kind | Twofold | None:
    kind = numbers.join(*(x.kind if isinstance(x, Twofold) else x for x in (a, b)))
    if kind is None or Twofold(kind) not in (a, b):
        return kind
    return kind if numbers.FLOAT32 in (a, b) and kind.weak else Twofold(kind)


def _merged(ctx: Context, shape: Shape) -> Shape:
    """A comptime number's shape once control flow merges it with another."""
    if isinstance(shape, Fixed) and (number := numbers.as_number(shape.value)) is not None:
        kind = numbers.kind_of(ctx, number)
        return Twofold(kind) if kind == numbers.FLOAT32 else kind
    return shape


def carried(ctx: Context, shape: Shape) -> Shape:
    """The shape in which a loop hands a value from one trip to the next."""
    return in_own_types(_merged(ctx, shape))


def in_own_types(shape: Shape) -> Shape:
    if isinstance(shape, Group):
        return replace(shape, parts=tuple(map(in_own_types, shape.parts)))
    return shape.kind if isinstance(shape, Twofold) else shape


def leaf_types(shape: Shape) -> list[DType]:
    if isinstance(shape, Group):
        return [dtype for part in shape.parts for dtype in leaf_types(part)]
    if isinstance(shape, Twofold):
        return [shape.kind.type, shape.wide]
    return [shape.type] if isinstance(shape, Kind) else []


def rebuild(
    ctx: Context, shape: Shape, leaves: Iterator[Value], made: dict[Hashable, Record]
) -> Any:
    """A value from its leaves. `made` keeps names that shared a record sharing one."""
    if isinstance(shape, Kind):
        return Scalar(next(leaves), shape.weak)
    if isinstance(shape, Twofold):
        return Scalar(next(leaves), shape.kind.weak, wide=next(leaves))
    if isinstance(shape, Fixed):
        return shape.value
    parts = tuple(rebuild(ctx, part, leaves, made) for part in shape.parts)
    if shape.family[0] is View:
        _, item, ndim = shape.family
        which, offset, *sizes = parts
        return View(
            shape.name, shape.buffers, which, item, offset, (*sizes[:ndim],), (*sizes[ndim:],)
        )
    if shape.family[0] is Tile:
        return Tile(shape.family[1], parts[0])
    if shape.family[0] is Matrix:
        return Matrix(shape.family[1], parts)
    if shape.family[0] is Record:
        record = Record(shape.family[1], parts, frozen=shape.frozen)
        ctx.choices.add(record, shape.chosen_at)
        return made.setdefault(shape.origins, record) if len(shape.origins) == 1 else record
    return remade(shape.family[0], parts)
