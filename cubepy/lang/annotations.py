"""What a parameter's annotation declares. The launcher and the frontend both read it."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cubepy.errors import CompileError
from cubepy.ir.types import DType, ItemType, StructType, VectorType, c64, f32, i64, scalar_type
from cubepy.lang.function import CubeFunction
from cubepy.lang.records import record_type
from cubepy.lang.types import COMPTIME, Array, Strided, Tiled, VectorOf


class Declared(NamedTuple):
    """`role` is array, tensor, partition, value, tuple, comptime, enum, or any (unchecked).

    `type` is that of the value or of its items: a `DType`, `int`, `float`, `complex`, a
    `TypeVar`, a `VectorOf`, a `@struct` class, a NumPy record's dtype, or None for any. A tuple's
    is its annotation.
    """

    role: str
    type: Any = None
    optional: bool = False

    def or_none(self) -> Declared:
        return Declared(self.role) if self.role == "comptime" else self._replace(optional=True)


def evaluated(annotation: Any, names: dict[str, Any], scope: Mapping[str, Any]) -> Any:
    while isinstance(annotation, str | typing.ForwardRef):
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        try:
            annotation = eval(text, names, dict(scope))
        except Exception as error:
            raise CompileError(f"cannot evaluate the annotation `{text}`: {error}") from None
    return annotation


def declared(annotation: Any, names: dict[str, Any], scope: Mapping[str, Any]) -> Declared:
    annotation = evaluated(annotation, names, scope)
    origin, args = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if COMPTIME in getattr(annotation, "__metadata__", ()):
        return Declared("comptime", args[0])
    if origin is typing.Annotated:
        return declared(args[0], names, scope)
    if origin in (typing.Union, types.UnionType) and len(args) == 2 and types.NoneType in args:
        return declared(args[args[0] is types.NoneType], names, scope).or_none()
    if isinstance(origin, type) and issubclass(origin, tuple):
        return Declared("tuple", annotation)
    if isinstance(origin, type) and issubclass(origin, Array | Strided | Tiled):
        item = declared(args[0], names, scope) if args else Declared("any")
        if args and args[0] is not Any and (item.role != "value" or item.optional):
            raise CompileError(f"{args[0]!r} is not a type that a tensor can hold")
        if issubclass(origin, Tiled):
            return Declared("partition", item.type)
        return Declared("array" if issubclass(origin, Array) else "tensor", item.type)
    if isinstance(origin, np.dtype) and origin.names:
        return Declared("value", origin)
    if dtype := scalar_type(origin):
        return Declared("value", dtype)
    if (
        origin is int
        or origin is float
        or origin is complex
        or isinstance(origin, TypeVar | VectorOf)
    ):
        return Declared("value", origin)
    return Declared("value", origin) if hasattr(origin, "__cubepy_struct__") else Declared("any")


def declared_parameters(function: CubeFunction) -> dict[str, Declared]:
    """By name, and `return`. Those with no annotation are left out."""
    found: dict[str, Declared] | None = function.__dict__.get("_declared")
    if found is None:
        plain = function._function
        try:
            found = {
                name: _or_any(name, annotation, function)
                for name, annotation in inspect.get_annotations(plain).items()
            }
        except CompileError as error:
            raise CompileError(error.message, function._location) from None
        for name, parameter in inspect.signature(plain).parameters.items():
            if parameter.default is None and name in found:
                found[name] = found[name].or_none()
        function.__dict__["_declared"] = found
    return found


def _or_any(name: str, annotation: Any, function: CubeFunction) -> Declared:
    try:
        return declared(annotation, function._function.__globals__, function._annotation_scope)
    except CompileError:
        # A method may name its own class, which a function's locals did not hold yet.
        if isinstance(annotation, str) and annotation.strip("'\"") in function.__qualname__.split(
            "."
        ):
            return Declared("any")
        raise


def item_type(spelling: Any, bound: Mapping[Any, Any] | None = None) -> ItemType | None:
    """The type in memory that a declared type stands for, if it is definite."""
    if isinstance(spelling, TypeVar):
        return (bound or {}).get(spelling)
    if isinstance(spelling, ItemType):
        return spelling
    if spelling is int or spelling is float:
        return i64 if spelling is int else f32
    if spelling is complex:
        return c64
    if isinstance(spelling, VectorOf):
        element = item_type(spelling.element, bound)
        if not isinstance(element, DType):
            return None
        return VectorType(element, spelling.length, spelling.columns)
    if isinstance(spelling, type) and hasattr(spelling, "__cubepy_struct__"):
        return typing.cast(ItemType, spelling.__cubepy_struct__.item_type)
    return record_type(spelling) or scalar_type(spelling)


_FAMILIES = {float: ("f", "a float"), int: ("iu", "an integer"), complex: ("iufc", "a number")}


def describe(spelling: Any, bound: Mapping[Any, Any]) -> str:
    """A declared type, for a message."""
    if isinstance(spelling, TypeVar):
        if spelling in bound:
            return f"{spelling.__name__}, which is {bound[spelling]} here"
        if spelling.__constraints__:
            return " or ".join(str(item_type(option)) for option in spelling.__constraints__)
        spelling = spelling.__bound__
    if isinstance(spelling, type):
        return _FAMILIES[spelling][1] + " type" if spelling in _FAMILIES else spelling.__name__
    return str(spelling)


def admits(spelling: Any, item: ItemType, bound: dict[Any, Any]) -> bool:
    """Whether items of this type meet a declared type. It binds a type variable that is free."""
    if spelling is None:
        return True
    if isinstance(spelling, TypeVar):
        options = spelling.__constraints__ or [spelling.__bound__]
        fits = any(admits(option, item, bound) for option in options)
        return fits and bound.setdefault(spelling, item) == item
    if isinstance(spelling, type) and spelling in _FAMILIES:
        return isinstance(item, DType) and item.kind in _FAMILIES[spelling][0]
    if isinstance(spelling, VectorOf):
        if not isinstance(item, VectorType) or item.shape != spelling.shape:
            return False
        return admits(spelling.element, item.element, bound)
    if isinstance(item, StructType) and isinstance(wanted := item_type(spelling), StructType):
        return wanted.cls is item.cls
    return item_type(spelling) == item
