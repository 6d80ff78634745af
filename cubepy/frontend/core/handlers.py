"""The protocol by which each kind of value says what Python's operations mean for it.

    @handles(Pair)
    class PairHandlers(Handlers):
        def attribute(self, ctx, pair, name):
            return pair.first if name == "first" else super().attribute(ctx, pair, name)

The functions in `operations` do what is common to all values, and then ask `handlers_of(value)`.
So a new kind of value is one file in `objects`, with a subclass of `RunTime` and its handlers.
Every default here refuses the operation, with an error or by returning `NotImplemented`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from cubepy.frontend.core import hints, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    Iteration,
    Method,
    Record,
    RunTime,
    class_of,
    describe,
    is_comptime,
)
from cubepy.ir.nodes import Value
from cubepy.lang.annotations import Declared
from cubepy.lang.structs import struct_info

# Lowers `holder[key] += operand`, with the statement's own operator.
Update = Callable[[Context, Any, Any, Any], None]


class Handlers:
    """The operations on one kind of value. An instance has no state."""

    # Among the operands of an operator, the kind with the highest priority is asked first.
    priority = 0
    # Whether operators and functions of numbers apply to each element, through `elementwise`.
    is_elementwise = False
    # Whether `elementwise` also takes NumPy arrays of any shape as operands.
    takes_arrays = False
    # Whether the parts that `flatten` gives keep their `Scalar.wide` through a branch.
    carries_wide = True

    # Built-in methods by name. Each is called as `lower(ctx, receiver, *args)`.
    methods: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    # Overloads, as with NumPy's `__array_function__`: where a value of this kind is a positional
    # argument of one of these functions, `lower(ctx, *args)` takes the place of the built-in.
    functions: ClassVar[Mapping[Any, Callable[..., Any]]] = {}

    # What to write instead, for the errors that refuse an operation.
    attribute_hints: ClassVar[Mapping[str, str]] = {}
    index_hint = ""
    truth_hint = ""
    print_hint = ""

    def attribute(self, ctx: Context, value: Any, name: str, /) -> Any:
        """`value.name`, or NotImplemented."""
        if name in self.methods:
            return Method(self.methods[name], value, built_in=True, name=name)
        return NotImplemented

    def attribute_hint(self, name: str, /) -> str:
        own = self.attribute_hints.get(name, "")
        return own or (hints.for_number_method(name) if self.is_elementwise else "")

    def set_attribute(self, ctx: Context, value: Any, name: str, new: Any, /) -> bool:
        """`value.name = new`. Returns False if there is no such field."""
        return False

    def item(self, ctx: Context, value: Any, key: Any, /) -> Any:
        """`value[key]`"""
        raise ctx.error(f"{describe(value)} cannot be indexed", self.index_hint)

    def index_into(self, ctx: Context, container: Any, key: Any, /) -> Any:
        """`container[key]`, where the key has an `ArrayValue` of this kind; or NotImplemented."""
        return NotImplemented

    def set_item(self, ctx: Context, value: Any, key: Any, new: Any, /) -> None:
        """`value[key] = new`"""
        raise ctx.error(f"cannot assign to an item of {describe(value)}", self.index_hint)

    def update(self, ctx: Context, value: Any, operand: Any, each: Update, /) -> bool:
        """`value += operand` for an array in memory, by `each` on every item. False for others."""
        return False

    def update_item(
        self, ctx: Context, value: Any, key: Any, operand: Callable[[], Any], each: Update, /
    ) -> bool:
        """`value[key] += operand()`, if that is not to read the item, update it and assign it."""
        return False

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool, /) -> Any:
        """`a op b` with this kind on either side, or NotImplemented. `elementwise` comes first."""
        return NotImplemented

    def compare(self, ctx: Context, op: ast.cmpop, a: Any, b: Any, /) -> Any:
        """The same for `==`, `<` and the like. If `!=` is not implemented, it negates `==`."""
        return NotImplemented

    def operator_hint(self, op: ast.operator | ast.cmpop, a: Any, b: Any, /) -> str:
        return ""

    def unary(self, ctx: Context, op: ast.unaryop, value: Any, /) -> Any:
        """`-value`, `+value` or `~value`. After NotImplemented, `elementwise` is tried."""
        return NotImplemented

    def elementwise(
        self, ctx: Context, function: Callable[..., Any], operands: Sequence[Any], /
    ) -> Any:
        """Applies a function of numbers to each element, and broadcasts the other operands."""
        return function(*[numbers.number(ctx, operand) for operand in operands])

    def truth(self, ctx: Context, value: Any, /) -> Value:
        """`bool(value)`"""
        raise ctx.error(f"{describe(value)} is neither true nor false", self.truth_hint)

    def contains(self, ctx: Context, value: Any, wanted: Any, /) -> Any:
        """`wanted in value`. After NotImplemented, an unrolled loop compares each item."""
        return NotImplemented

    def length(self, ctx: Context, value: Any, /) -> Any:
        """`len(value)`"""
        raise ctx.error(f"{describe(value)} has no len()")

    def iterate(self, ctx: Context, value: Any, /) -> Iteration:
        """What `for item in value` walks."""
        hint = "" if numbers.as_number(value) is None else "write range(...) around it"
        raise ctx.error(f"cannot loop over {describe(value)}", hint)

    def unpack(self, ctx: Context, value: Any, count: int | None, /) -> list[Any] | None:
        """The items for `a, b = value` if only run time knows the length, or else None.

        With no `count`, they are as many as the value should have, as `x[i:i + 3]` has three.
        """
        return None

    def call(self, ctx: Context, value: Any, args: list[Any], kwargs: dict[str, Any], /) -> Any:
        """`value(*args, **kwargs)`"""
        raise ctx.error(f"{describe(value)} cannot be called", hints.for_calling(ctx.b.location))

    def format(self, ctx: Context, value: Any, spec: str, conversion: str, /) -> list[Any]:
        """The value as the parts of an `FString`, for `print`."""
        message = f"cannot print {describe(value)}" + " with a format" * bool(spec)
        raise ctx.error(message, self.print_hint)

    def python_class(self, value: Any, /) -> Any:
        """The class that `isinstance` sees."""
        return class_of(value)

    def conform(
        self, ctx: Context, value: Any, declared: Declared, bound: dict[Any, Any], what: str, /
    ) -> Any:
        """The value converted to an annotation, or NotImplemented for `declared_types`' rules."""
        return NotImplemented

    def capture(self, ctx: Context, value: Any, /) -> Any:
        """What the kernel sees of a value that comes from Python, such as a global."""
        return value

    def flatten(self, value: Any, /) -> tuple[Hashable, Sequence[Any]] | None:
        """Splits a value into a comptime key and its parts, so that control flow can carry it.

        Two values can merge if their keys are equal. None means that the value is carried as it
        is, which is right only if all its IR values were made before the branch or loop.
        """
        return None

    def unflatten(self, key: Any, parts: tuple[Any, ...], /) -> Any:
        """The inverse of `flatten`."""
        raise NotImplementedError

    def check_merge(self, ctx: Context, condition: Value, /) -> None:
        """Called where a branch on `condition` selects between two values of this kind."""


Subclass = TypeVar("Subclass", bound=type[Handlers])

_BY_CLASS: dict[type, Handlers] = {}
_BY_RECORD_CLASS: dict[type, Handlers] = {}  # by `Record.cls`; `object` stands for plain classes
# These take their arrays in a sequence.
_JOINING = (np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack, np.block)
_OVERLOADED: set[int] = set()  # the ids of the keys of all `Handlers.functions`


def handles(cls: type, *, of: type | None = None) -> Callable[[Subclass], Subclass]:
    """Registers handlers for a class and its subclasses, or for the `Record`s `of` one class."""

    def register(handlers: Subclass) -> Subclass:
        (_BY_RECORD_CLASS if of else _BY_CLASS)[of or cls] = handlers()
        _OVERLOADED.update(map(id, handlers.functions))
        return handlers

    return register


def handlers_of(value: Any) -> Handlers:
    if type(value) is Record and not struct_info(value.cls):
        return next(_BY_RECORD_CLASS[x] for x in value.cls.__mro__ if x in _BY_RECORD_CLASS)
    return _BY_CLASS.get(type(value)) or handlers_of_class(type(value))


def handlers_of_class(cls: type) -> Handlers:
    """`object` has the handlers of comptime values, so there is always an answer."""
    return next(_BY_CLASS[base] for base in cls.__mro__ if base in _BY_CLASS)


def by_priority(operands: Sequence[Any]) -> list[Handlers]:
    """The handlers of these operands, each once, in the order in which to ask them."""
    return sorted(dict.fromkeys(map(handlers_of, operands)), key=lambda own: -own.priority)


def is_overloaded(function: Any) -> bool:
    return id(function) in _OVERLOADED


def overload(function: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """What the kind of one of the arguments puts in place of `function`, if anything."""
    if not is_overloaded(function) or is_comptime((*args,)):
        return None
    kinds = by_priority(args)
    if function in _JOINING and class_of(first := args[0]) in (tuple, list):
        kinds = by_priority(_nested_items(first))
    return next((own.functions[function] for own in kinds if function in own.functions), None)


def _nested_items(value: Any) -> list[Any]:
    if class_of(value) not in (tuple, list):
        return [value]
    return [x for part in getattr(value, "initial", value) for x in _nested_items(part)]


handles(RunTime)(Handlers)
