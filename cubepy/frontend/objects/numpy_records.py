"""The items of an array that has a NumPy record dtype. A field is `item["mass"]` or `item.mass`."""

from __future__ import annotations

import copy
from typing import Any

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import Integer, Iteration, Record
from cubepy.frontend.operations import array_parts, calls, formatting, records, write_through
from cubepy.ir.types import DType, VectorType
from cubepy.lang.records import NumpyRecord, record_type
from cubepy.lang.types import Vector


def _index(ctx: Context, record: Record, key: Any) -> int:
    names = record.cls.dtype.names
    if not isinstance(key, str):
        return int(ctx.python(range(len(names)).__getitem__, ctx.comptime_int(key, "a field")))
    if key not in names:
        raise ctx.error(f"this record has no field {key!r}", f"it has {', '.join(names)}")
    return int(names.index(key))


def _in_type_of_field(ctx: Context, record: Record, index: int, value: Any) -> Any:
    layout = record_type(record.cls.dtype)
    assert layout
    name, item = layout.fields[index]
    if isinstance(item, DType):
        return numbers.as_stored(ctx, value, item, f"`{name}`, which is {item}")
    if isinstance(item, VectorType):
        given = array_parts.broadcast(ctx, value, item.shape)
        what = f"`{name}`, which is {item}"
        elements = tuple(numbers.as_stored(ctx, x, item.element, what) for x in given)
        return Record(Vector, elements, shape=item.shape)
    return calls.call(ctx, copy.copy, [value], {})


@handles(Record, of=NumpyRecord)
class NumpyRecordHandlers(Handlers):
    methods = {"copy": records.copy}
    functions = {copy.copy: records.copy}

    def attribute(self, ctx: Context, record: Record, name: str) -> Any:
        if name in record.cls.dtype.names:
            return self.item(ctx, record, name)
        return record.cls.dtype if name == "dtype" else super().attribute(ctx, record, name)

    def set_attribute(self, ctx: Context, record: Record, name: str, new: Any) -> bool:
        self.set_item(ctx, record, name, new)
        return True

    def item(self, ctx: Context, record: Record, key: Any) -> Any:
        return records.field(ctx, record, _index(ctx, record, key))

    def set_item(self, ctx: Context, record: Record, key: Any, new: Any) -> None:
        index = _index(ctx, record, key)
        write_through.assign_field(ctx, record, index, _in_type_of_field(ctx, record, index, new))

    def length(self, ctx: Context, record: Record) -> int:
        return len(record.initial)

    def iterate(self, ctx: Context, record: Record) -> Iteration:
        def field(n: Integer) -> Any:
            return self.item(ctx, record, n)

        return Iteration(len(record.initial), field, unrolled=True)

    def format(self, ctx: Context, record: Record, spec: str, conversion: str) -> list[Any]:
        if spec:
            return super().format(ctx, record, spec, conversion)
        return formatting.listed(ctx, "(", records.fields(ctx, record), ")")
