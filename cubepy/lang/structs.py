"""`@struct`: a dataclass that kernels can take, make and keep in tensors."""

from __future__ import annotations

import dataclasses
import sys
from functools import cached_property
from types import FunctionType
from typing import Any, TypeVar, dataclass_transform

from cubepy.errors import CompileError
from cubepy.ir.types import ItemType, StructType
from cubepy.lang import annotations
from cubepy.lang.function import CubeFunction, annotation_scope

Class = TypeVar("Class", bound=type)


class StructInfo:
    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.scope = annotation_scope(cls)
        # Taken before `dataclass` adds methods that have no source.
        self.methods = {
            function: CubeFunction(function)
            for base in cls.__mro__[:-1]
            for member in vars(base).values()
            for function in (member, getattr(member, "__func__", 0), getattr(member, "fget", 0))
            if isinstance(function, FunctionType)
        }

    @cached_property
    def fields(self) -> dict[str, annotations.Declared]:
        names = vars(sys.modules[self.cls.__module__]) if self.cls.__module__ in sys.modules else {}
        return {
            field.name: annotations.declared(field.type, names, self.scope)
            for field in dataclasses.fields(self.cls)
        }

    @cached_property
    def item_type(self) -> StructType:
        """The layout as a tensor's item."""
        fields: list[tuple[str, ItemType]] = []
        for name, field in self.fields.items():
            item = annotations.item_type(field.type) if field.role == "value" else None
            if item is None:
                raise CompileError(
                    f"{self.cls.__name__} cannot be a tensor's item: its field `{name}` is not a "
                    "number, vector or struct of one fixed type"
                )
            fields.append((name, item))
        return StructType(self.cls, tuple(fields))


@dataclass_transform()
def struct(cls: Class) -> Class:
    """Makes a dataclass that kernels can use. Its methods can be called in kernels too."""
    cls.__cubepy_struct__ = StructInfo(cls)  # type: ignore[attr-defined]
    if "__dataclass_fields__" not in vars(cls):
        dataclasses.dataclass(cls)
    return cls


def struct_info(cls: Any) -> StructInfo | None:
    return vars(cls).get("__cubepy_struct__") if isinstance(cls, type) else None
