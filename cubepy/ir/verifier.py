"""Checks that a function is well formed. A failure here is a fault of cubepy's, not the user's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from cubepy.ir.nodes import Const, Function, Op, Region, Undefined, Value
from cubepy.ir.ops import OPS
from cubepy.ir.printer import print_function
from cubepy.ir.types import BOOL, TYPES, DType, i32, i64

_type = operator.attrgetter("type")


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
        if not visible.isdisjoint(values):
            raise InvalidIR("a value is defined twice")
        visible.update(values)
        defined.extend(values)

    define(region.params)
    for op in region.ops:
        if not visible.issuperset(op.args):
            _in_scope(op.name, op.args, visible)
            visible.update(op.args)  # the constants among them
        _check_signature(op.name, tuple(map(_type, op.args)), tuple(map(_type, op.results)))
        if op.regions or op.name in ("if", "loop"):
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
    return list(map(_type, values))


@functools.lru_cache(4096)
def _check_signature(name: str, operands: tuple[DType, ...], results: tuple[DType, ...]) -> None:
    info = OPS.get(name)
    if info is None:
        raise InvalidIR(f"unknown operation {name}")
    bound: dict[str, DType] = {}

    def accepts(word: str, dtype: DType) -> bool:
        if word == "T":
            return bound.setdefault(word, dtype) is dtype and dtype.kind in info.kinds
        return dtype in (i32, i64) if word == "index" else TYPES.get(word, dtype) is dtype

    for words, types in ((info.operands, operands), (info.results, results)):
        if words and words[-1].endswith("*"):
            words = words[:-1] + [words[-1][:-1]] * (len(types) - len(words) + 1)
        if len(words) != len(types) or not all(map(accepts, words, types)):
            raise InvalidIR(
                f"{name}: expected {info.signature} with T among {info.kinds!r}, "
                f"found {list(operands)} -> {list(results)}"
            )
    if name == "bitcast" and operands[0].bits != results[0].bits:
        raise InvalidIR(f"bitcast: {operands[0]} and {results[0]} differ in width")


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
