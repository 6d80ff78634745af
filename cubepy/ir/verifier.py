"""Checks that a function is well formed. A failure here is a fault of cubepy's, not the user's."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Const, Function, Op, Region, Undefined, Value
from cubepy.ir.ops import OPS
from cubepy.ir.printer import print_function
from cubepy.ir.types import BOOL, TYPES, DType, i32, i64


class InvalidIR(AssertionError):
    pass


def verify(function: Function) -> None:
    try:
        _region(function.body, set())
    except InvalidIR as error:
        raise InvalidIR(f"{error}\n{print_function(function)}") from None


def _region(region: Region, visible: set[Value]) -> None:
    defined: list[Value] = []

    def define(values: Sequence[Value]) -> None:
        if visible.intersection(values):
            raise InvalidIR("a value is defined twice")
        visible.update(values)
        defined.extend(values)

    define(region.params)
    for op in region.ops:
        _in_scope(op.name, op.args, visible)
        _signature(op)
        _structure(op)
        for inner in op.regions:
            _region(inner, visible)
        define(op.results)
    _in_scope("yield", region.yields, visible)
    visible.difference_update(defined)


def _in_scope(user: str, values: Sequence[Value], visible: set[Value]) -> None:
    for place, value in enumerate(values):
        if value not in visible and not isinstance(value, Const | Undefined):
            raise InvalidIR(f"{user}: operand {place} is not defined at this point")


def _types(values: Sequence[Value]) -> list[DType]:
    return [value.type for value in values]


def _signature(op: Op) -> None:
    info = OPS.get(op.name)
    if info is None:
        raise InvalidIR(f"unknown operation {op.name}")
    bound: dict[str, DType] = {}

    def accepts(word: str, dtype: DType) -> bool:
        if word == "T":
            return bound.setdefault(word, dtype) is dtype and dtype.kind in info.kinds
        return dtype in (i32, i64) if word == "index" else TYPES.get(word, dtype) is dtype

    for words, values in ((info.operands, op.args), (info.results, op.results)):
        if words and words[-1].endswith("*"):
            words = words[:-1] + [words[-1][:-1]] * (len(values) - len(words) + 1)
        if len(words) != len(values) or not all(map(accepts, words, _types(values))):
            raise InvalidIR(
                f"{op.name}: expected {info.signature} with T among {info.kinds!r}, "
                f"found {_types(op.args)} -> {_types(op.results)}"
            )
    if op.name == "bitcast" and op.args[0].type.bits != op.result.type.bits:
        raise InvalidIR(f"bitcast: {op.args[0].type} and {op.result.type} differ in width")


def _structure(op: Op) -> None:
    results = _types(op.results)
    expected: list[tuple[list[DType], list[DType]]] = []
    if op.name == "if":
        expected = [([], results)] * 2
    elif op.name == "loop":
        expected = [(_types(op.args), [BOOL, *results])]
        if _types(op.args[1:]) != results:
            raise InvalidIR(f"loop: expected to start from {results}, found {_types(op.args[1:])}")
    found = [(_types(region.params), _types(region.yields)) for region in op.regions]
    if found != expected:
        raise InvalidIR(f"{op.name}: expected regions {expected}, found {found}")
