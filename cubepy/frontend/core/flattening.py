"""Flattens values into IR values, so that an `if` or a loop can yield them, and rebuilds them.

As with JAX's pytrees, a value is a comptime *structure* and a list of *leaves*:

    (2, vector(x, y))   ->   Aggregate(tuple, [Static(2), Aggregate(Vector, [f32, f32])]),  [x, y]

Where two paths meet, `join` finds a structure that holds the values of both.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from cubepy.errors import Location
from cubepy.frontend.core import host_structs, numbers, plain_classes, variants
from cubepy.frontend.core.context import Context, Environment
from cubepy.frontend.core.guards import fingerprint
from cubepy.frontend.core.handlers import handlers_of, handlers_of_class
from cubepy.frontend.core.values import (
    BOOLEAN,
    NOTHING,
    Closure,
    Complex,
    FString,
    Iteration,
    Kind,
    Method,
    Record,
    RunTime,
    RunTimeDict,
    Scalar,
    Tile,
    Unreadable,
    Variant,
    View,
    contained_values,
    is_comptime,
    is_host_vector,
    is_plain_tuple,
    make_tuple,
)
from cubepy.ir.nodes import Buffer, Value, undefined
from cubepy.ir.types import DType, f32, f64
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Vector


@dataclass(frozen=True)
class Static:
    """A value that is the same on every path, and needs no IR value."""

    key: Hashable
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Aggregate:
    """A tuple, record, view or the like, which is rebuilt from its parts."""

    tag: tuple[Any, ...]  # its class, and all else that must match for two to merge
    parts: tuple[Structure, ...]
    buffers: tuple[Buffer, ...] = ()
    frozen: str = ""
    name: str = field(default="", compare=False)
    origins: tuple[Record, ...] = field(default=(), compare=False)  # the records that it replaces
    selected_at: Location | None = None
    is_own: bool = False
    sites: frozenset[Hashable] = field(default=frozenset(), compare=False)


@dataclass(frozen=True)
class WithWide:
    """A float with a `Scalar.wide` too. A branch yields both, but a loop only the narrow one."""

    kind: Kind

    @property
    def wide(self) -> DType:
        return f64 if self.kind.weak else f32


Structure = Kind | WithWide | Static | Aggregate

_OUT_OF_SCOPE = Unreadable(
    "`{name}` holds an iterator, function or string that was made inside a branch or loop",
    "make it where it is used",
)


def static(value: Any) -> Static:
    return Static(fingerprint(value), value)


class PathView:
    """The variables of one path, seen from outside a region that was opened at time `opened`."""

    def __init__(self, ctx: Context, env: Environment, opened: int) -> None:
        self.ctx, self.env, self.opened = ctx, env, opened
        self._references: Counter[Record] | None = None

    def parts(self, value: Any) -> list[Any]:
        if isinstance(value, View):
            return [value.which, value.offset, *value.shape, *value.strides]
        if flat := handlers_of(value).flatten(value):
            return list(flat[1])
        if struct_info(type(value)):
            return host_structs.typed_fields(self.ctx, value)
        if is_host_vector(value):
            return list(value.flat)
        if plain_classes.has_fields(self.ctx, value):
            return plain_classes.fields(self.ctx, value)
        return self.ctx.fields(value, self.env) if isinstance(value, Record) else list(value)

    def structure(self, value: Any) -> Structure:
        """A record that is older than the region is static: its fields merge one by one, by key."""
        if isinstance(value, Scalar):
            return WithWide(value.kind) if value.wide else value.kind
        if isinstance(value, Record):
            return static(value) if value.created < self.opened else self.expanded(value)
        if isinstance(value, View):
            parts = tuple(map(self.structure, self.parts(value)))
            tag = (View, value.item, len(value.shape), value.unit)
            return Aggregate(tag, parts, value.buffers, name=value.name)
        if isinstance(value, RunTime) and (flat := (own := handlers_of(value)).flatten(value)):
            whole = Aggregate((type(value), flat[0]), tuple(map(self.structure, flat[1])))
            return whole if own.carries_wide else without_wide(whole)
        if is_plain_tuple(value):
            return Aggregate((type(value), len(value)), tuple(map(self.structure, value)))
        if isinstance(value, Closure | Method | RunTimeDict):
            return static(
                _OUT_OF_SCOPE if value.created > self.opened and _holds_values(value) else value
            )
        gone = isinstance(value, Iteration | FString | slice) and not is_comptime(value)
        return static(_OUT_OF_SCOPE if gone else value)

    def expanded(self, record: Record) -> Aggregate:
        """A record as an aggregate of its fields, so that a new record can take its place."""
        parts, frozen = tuple(map(self.structure, self.parts(record))), record.root.frozen
        if (source := record.root.source) and not frozen:
            frozen = (
                f"it was read from `{source[0].view.name}`, but after the branch or loop at "
                f"{self.ctx.b.location} it may be another"
            )
        tag = (Record, record.cls, len(parts), record.shape)
        return Aggregate(
            tag,
            parts,
            frozen=frozen,
            origins=(record,),
            selected_at=record.selected_at,
            is_own=record.is_own,
            sites=record.sites,
        )

    def replaceable(self, structure: Structure) -> Structure:
        """The structure to use if control flow may put another value in this one's place."""
        if isinstance(structure, Static) and (
            struct_info(cls := type(structure.value))
            or plain_classes.has_fields(self.ctx, structure.value)
        ):
            parts = tuple(map(self.structure, self.parts(structure.value)))
            return Aggregate((Record, cls, len(parts), ()), parts, frozen=host_structs.UNCHANGEABLE)
        if isinstance(structure, Static) and is_host_vector(structure.value):
            parts = tuple(map(static, structure.value.flat))
            tag = (Record, Vector, len(parts), structure.value.shape)
            return Aggregate(tag, parts, is_own=True)
        if isinstance(structure, Static) and isinstance(structure.value, Record):
            structure = self.expanded(structure.value)
        if isinstance(structure, Aggregate) and any(
            self.reference_count(record) > 1 for record in structure.origins
        ):
            return _marked(self.ctx, structure, "", self.ctx.b.location)
        return structure

    def reference_count(self, record: Record) -> int:
        """How many variables, fields and items hold the record."""
        if self._references is None:
            self._references = Counter()
            pending = [b.value for key, b in self.env.items() if not isinstance(key[0], Record)]
            for value in pending:
                if isinstance(value, Record):
                    self._references[value] += 1
                    pending += self.parts(value) if self._references[value] == 1 else ()
                else:
                    pending += contained_values(value)
        return self._references[record]

    def leaves(self, value: Any, structure: Structure) -> list[Value]:
        """The IR values that carry a value in this structure. It emits any casts that they need."""
        if value is NOTHING:
            return list(map(undefined, leaf_types(structure)))
        if isinstance(structure, Kind | WithWide):
            number = numbers.number(self.ctx, value)
            if isinstance(structure, Kind) and structure.type.is_complex:
                return [part.value for part in numbers.as_kind(self.ctx, number, structure).parts]
            return [numbers.convert(self.ctx, number, dtype) for dtype in leaf_types(structure)]
        if isinstance(structure, Static):
            return []
        pairs = zip(self.parts_for(value, structure), structure.parts, strict=True)
        return [
            leaf for part, part_structure in pairs for leaf in self.leaves(part, part_structure)
        ]

    def parts_for(self, value: Any, structure: Aggregate) -> list[Any]:
        """A part of the value for each part of a structure that it has joined."""
        if structure.tag[0] is Variant:
            return variants.aligned(self.ctx, value, structure.tag[1])
        spread = numbers.as_number(value) is not None  # it has joined a vector or a tile
        return [value] * len(structure.parts) if spread else self.parts(value)


def _holds_values(value: Closure | Method | RunTimeDict) -> bool:
    if isinstance(value, Closure):
        return not is_comptime(tuple(value.defaults.values()))
    return isinstance(value, RunTimeDict) or not is_comptime(value.receiver)


def _marked(
    ctx: Context, structure: Aggregate, frozen: str, selected_at: Location | None
) -> Aggregate:
    """Marks an aggregate and all its parts as frozen, or as selected at run time."""
    selected_at = ctx.may_alias.link(structure.selected_at, selected_at)
    for record in structure.origins:
        ctx.may_alias.add(record, selected_at)
    parts = tuple(
        _marked(ctx, p, frozen, selected_at) if isinstance(p, Aggregate) else p
        for p in structure.parts
    )
    return replace(
        structure, parts=parts, frozen=structure.frozen or frozen, selected_at=selected_at
    )


def _broadcast_to_tile(structure: Structure, other: Structure) -> Structure:
    """A number that merges with a tile is broadcast to that tile's shape."""
    if (
        isinstance(structure, Kind | WithWide)
        and isinstance(other, Aggregate)
        and other.tag[0] is Tile
    ):
        return Aggregate(other.tag, (structure,))
    return structure


def _zero_as_vector(structure: Structure, other: Structure) -> Structure:
    """A zero that merges with a vector fills one, as when a branch skips a sum's first term."""
    if isinstance(other, Aggregate) and other.tag[:2] == (Record, Vector):
        if structure in (static(0), static(0.0)):
            return Aggregate(other.tag, (structure,) * len(other.parts), is_own=other.is_own)
    return structure


def join(a: Structure, b: Structure, left: PathView, right: PathView) -> Structure | None:
    """A structure that can hold the values of both, or None."""
    if isinstance(a, Static) and a == b:
        return a
    for structure in (a, b):
        if isinstance(structure, Static) and isinstance(structure.value, Unreadable):
            return structure
    for one, other, side in ((a, b, right), (b, a, left)):
        if isinstance(one, Static) and one.value is NOTHING:
            return other if isinstance(other, Static) else side.replaceable(other)
    mine, theirs = _options(left.ctx, a), _options(left.ctx, b)
    if len(mine | theirs) > 1:
        return _join_options(mine, theirs, left, right)
    a, b = left.replaceable(a), right.replaceable(b)
    a, b = _merged(left.ctx, _zero_as_vector(a, b)), _merged(left.ctx, _zero_as_vector(b, a))
    if isinstance(a, Kind | WithWide) and isinstance(b, Kind | WithWide):
        return _join_numbers(a, b)
    a, b = _broadcast_to_tile(a, b), _broadcast_to_tile(b, a)
    if not (isinstance(a, Aggregate) and isinstance(b, Aggregate) and a.tag == b.tag):
        return None
    parts = [join(x, y, left, right) for x, y in zip(a.parts, b.parts, strict=True)]
    if None in parts:
        return None
    joined = Aggregate(
        a.tag,
        tuple(part for part in parts if part is not None),
        tuple(dict.fromkeys(a.buffers + b.buffers)),
        a.frozen or b.frozen,
        a.name,
        a.origins + b.origins,
        is_own=a.is_own and b.is_own,
        sites=a.sites and b.sites and a.sites | b.sites,
    )
    selected_at = left.ctx.may_alias.link(a.selected_at, b.selected_at)
    return (
        _marked(left.ctx, joined, joined.frozen, selected_at)
        if joined.frozen or selected_at
        else joined
    )


def _options(ctx: Context, structure: Structure) -> dict[Hashable, Structure]:
    """By key, the options of a variant. Any other structure is one option."""
    if isinstance(structure, Static):
        return {variants.key_of(ctx, structure.value): structure}
    if not isinstance(structure, Aggregate):
        return {variants.ORDINARY: structure}
    cls, detail, *_ = structure.tag
    if cls is Variant:
        return dict(zip(detail, structure.parts[len(detail) :], strict=True))
    return {variants.key_of_class(ctx, detail if cls is Record else cls): structure}


def _join_options(
    a: dict[Hashable, Structure], b: dict[Hashable, Structure], left: PathView, right: PathView
) -> Structure | None:
    """A variant with the options of both, or None."""
    others = [key for key in a | b if key not in variants.ABSENT]
    if variants.ORDINARY in others and len(others) > 1:
        return None
    keys, parts = (*(key for key in variants.ABSENT if key in a | b), *others), []
    for key in keys:
        if key in a and key in b:
            part = join(a[key], b[key], left, right)
        else:
            part, side = (a[key], left) if key in a else (b[key], right)
            part = side.replaceable(part) if isinstance(part, Aggregate) else part
        if part is None or (isinstance(part, Static) and isinstance(part.value, Unreadable)):
            return part
        parts.append(part)
    return Aggregate((Variant, keys), (*[BOOLEAN] * len(keys), *parts))


def _join_numbers(a: Kind | WithWide, b: Kind | WithWide) -> Kind | WithWide | None:
    kind = numbers.join(*(x.kind if isinstance(x, WithWide) else x for x in (a, b)))
    if kind is None or WithWide(kind) not in (a, b):
        return kind
    return kind if numbers.FLOAT32 in (a, b) and kind.weak else WithWide(kind)


def _merged(ctx: Context, structure: Structure) -> Structure:
    """The run-time type that a comptime number gets when it merges with another."""
    if isinstance(structure, Static) and (number := numbers.as_number(structure.value)) is not None:
        kind = numbers.kind_of(ctx, number)
        return WithWide(kind) if kind == numbers.FLOAT32 else kind
    return structure


def carried(ctx: Context, structure: Structure) -> Structure:
    """The structure in which a loop carries a value from one trip to the next."""
    return without_wide(_merged(ctx, structure))


def without_wide(structure: Structure) -> Structure:
    if isinstance(structure, Aggregate):
        return replace(structure, parts=tuple(map(without_wide, structure.parts)))
    return structure.kind if isinstance(structure, WithWide) else structure


def leaf_types(structure: Structure) -> list[DType]:
    if isinstance(structure, Aggregate):
        return [dtype for part in structure.parts for dtype in leaf_types(part)]
    if isinstance(structure, WithWide):
        return [structure.kind.type, structure.wide]
    if isinstance(structure, Kind):
        return [structure.type.part] * (1 + structure.type.is_complex)
    return []


def rebuild(
    ctx: Context, structure: Structure, leaves: Iterator[Value], made: dict[Hashable, Record]
) -> Any:
    """Builds a value from its leaves. Through `made`, names that shared a record still do."""
    if isinstance(structure, Kind):
        real = Scalar(next(leaves), structure.weak)
        return Complex(real, Scalar(next(leaves), real.weak)) if structure.type.is_complex else real
    if isinstance(structure, WithWide):
        return Scalar(next(leaves), structure.kind.weak, wide=next(leaves))
    if isinstance(structure, Static):
        return structure.value
    parts = tuple(rebuild(ctx, part, leaves, made) for part in structure.parts)
    if structure.tag[0] is View:
        _, item, ndim, unit = structure.tag
        which, offset, *sizes = parts
        return View(
            structure.name,
            structure.buffers,
            which,
            item,
            offset,
            (*sizes[:ndim],),
            (*sizes[ndim:],),
            unit,
        )
    if issubclass(structure.tag[0], tuple):
        return make_tuple(structure.tag[0], parts)
    if structure.tag[0] is Record:
        record = Record(structure.tag[1], parts, frozen=structure.frozen, shape=structure.tag[3])
        record.is_own, record.sites = structure.is_own, structure.sites
        ctx.may_alias.add(record, structure.selected_at)
        return made.setdefault(structure.origins, record) if len(structure.origins) == 1 else record
    return handlers_of_class(structure.tag[0]).unflatten(structure.tag[1], parts)
