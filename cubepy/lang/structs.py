"""`@struct`: a dataclass that kernels can take, make and keep in tensors."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import sys
import typing
from types import FunctionType
from typing import Any, TypeVar, dataclass_transform

import numpy as np

from cubepy.errors import CompileError
from cubepy.ir.types import ItemType, StructType, i32, i64
from cubepy.lang.annotations import Declared, declared, evaluated, item_type
from cubepy.lang.function import CubeFunction, annotation_scope
from cubepy.lang.types import VectorOf

Class = TypeVar("Class", bound=type)

_HOST_ONLY = frozenset(
    ["__init__", "__post_init__", "__repr__", "__str__", "__format__", "__hash__", "__setattr__"]
    + ["__delattr__", "__getstate__", "__reduce__", "__reduce_ex__", "__replace__"]
    + ["__annotate_func__"]
)


def _is_generated(function: FunctionType) -> bool:
    """Whether `dataclass` wrote it, so that it has no source."""
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return code.co_qualname.startswith("__create_fn__")


def _functions_of(cls: type) -> list[FunctionType]:
    return [
        function
        for base in cls.__mro__[:-1]
        for member in vars(base).values()
        for function in (member, *(getattr(member, n, 0) for n in ("__func__", "fget", "fset")))
        if isinstance(function, FunctionType) and not _is_generated(function)
    ]


def _globals_of(cls: type) -> dict[str, Any]:
    return vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}


class StructInfo:
    """What `@struct` records on a class: its fields' types, and its methods as kernel code."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.scope = annotation_scope(cls)
        self.methods = {function: CubeFunction(function) for function in _functions_of(cls)}

    def method(self, function: FunctionType) -> CubeFunction | None:
        """The function as kernel code, if it is a method, even one added to the class later."""
        if function not in self.methods and not _is_generated(function):
            if function in _functions_of(self.cls):
                self.methods[function] = CubeFunction(function)
        return self.methods.get(function)

    @functools.cached_property
    def fields(self) -> dict[str, Declared]:
        found = {}
        for field in dataclasses.fields(self.cls):
            own = self._declared(field.type)
            found[field.name] = own.or_none() if field.default is None else own
        return found

    def _declared(self, annotation: Any) -> Declared:
        """Unlike a helper's parameter, a field can be an `IntEnum`, which is kept as an integer."""
        annotation = evaluated(annotation, _globals_of(self.cls), self.scope)
        if isinstance(annotation, type) and issubclass(annotation, enum.IntEnum | enum.IntFlag):
            members = list(map(int, annotation.__members__.values()))
            fits = i32.min <= min(members, default=0) and max(members, default=0) <= i32.max
            return Declared("enum", i32 if fits else i64)
        return declared(annotation, _globals_of(self.cls), self.scope)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the resolved fields, since their annotations may not evaluate elsewhere."""
        return {"cls": self.cls, "methods": self.methods, "fields": self.fields}

    @functools.cached_property
    def item_type(self) -> StructType:
        """The layout as a tensor's item."""
        fields: list[tuple[str, ItemType]] = []
        for name, field in self.fields.items():
            if (item := _stored_as(field)) is None:
                raise CompileError(
                    f"{self.cls.__name__} cannot be a tensor's item: its field `{name}` is not a "
                    "number, vector, matrix, tuple or struct of one fixed type"
                )
            fields.append((name, item))
        return StructType(self.cls, tuple(fields))


def _stored_as(field: Declared) -> ItemType | None:
    if field.optional or field.role not in ("value", "enum", "tuple"):
        return None
    if field.role != "tuple":
        return item_type(field.type)
    is_named = hasattr(field.type, "_fields")
    parts = [(name, _stored_as(part)) for name, part in parts_of(field).items()]
    items = [
        (name[1:] if is_named else f"f{n}", item) for n, (name, item) in enumerate(parts) if item
    ]
    is_definite = 0 < len(items) == len(parts)
    return StructType(field.type if is_named else tuple, tuple(items)) if is_definite else None


class _Layout:
    """The `dtype` of a struct class, by which NumPy takes the class itself for a dtype."""

    def __get__(self, instance: object, owner: Any) -> np.dtype[Any]:
        info: StructInfo = owner.__cubepy_struct__
        return info.item_type.dtype


@dataclass_transform()
def struct(cls: Class) -> Class:
    """Makes a dataclass that kernels can use. Its methods can be called in kernels too.

    If all its fields are numbers it is also a dtype: `np.zeros(n, Body)`.
    """
    if not isinstance(cls, type):
        raise CompileError(f"@struct needs a class, not {cls!r}")
    target: Any = cls
    target.__cubepy_struct__ = StructInfo(cls)
    if "__dataclass_fields__" not in vars(cls):
        dataclasses.dataclass(cls)
    if not any("dtype" in vars(base) for base in cls.__mro__):
        if "dtype" not in target.__dataclass_fields__:
            target.dtype = _Layout()
    return cls


def struct_info(cls: Any) -> StructInfo | None:
    return vars(cls).get("__cubepy_struct__") if isinstance(cls, type) else None


@functools.lru_cache(maxsize=256)
def overridden(cls: type, base: type) -> str | None:
    """A method or constant of `base` that `cls` replaces, and that a kernel could use."""
    fields = getattr(base, "__dataclass_fields__", None) or getattr(base, "_fields", ())
    for owner in cls.__mro__[: cls.__mro__.index(base)] if base in cls.__mro__ else ():
        for name, member in vars(owner).items():
            is_code = isinstance(member, FunctionType) and not _is_generated(member)
            is_used = is_code and name not in _HOST_ONLY if name.startswith("__") else True
            if is_used and name not in (*fields, "dtype", "_abc_impl") and hasattr(base, name):
                return name
    return None


def parts_of(whole: Declared) -> dict[str, Declared]:
    """The parts of a struct, vector or tuple parameter, keyed by suffix: `.mass` or `[1]`."""
    spelling = whole.type
    if whole.role == "value" and (info := struct_info(spelling)):
        return {
            f".{name}": field._replace(role="value") if field.role == "enum" else field
            for name, field in info.fields.items()
        }
    if whole.role == "value" and isinstance(spelling, VectorOf):
        row = VectorOf(spelling.element, spelling.columns) if spelling.columns else spelling.element
        return {f"[{n}]": Declared("value", row) for n in range(spelling.shape[0])}
    if whole.role != "tuple" or ... in (items := typing.get_args(spelling)):
        return {}
    if not hasattr(spelling, "_fields"):
        return {f"[{n}]": declared(item, {}, {}) for n, item in enumerate(items)}
    cls = typing.get_origin(spelling) or spelling
    owner = next(base for base in cls.__mro__ if "_fields" in vars(base))
    annotations, names = inspect.get_annotations(owner), _globals_of(owner)
    return {f".{name}": declared(annotations.get(name), names, {}) for name in cls._fields}
