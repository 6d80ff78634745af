"""Integer expressions of a launch's sizes and scalars, which host and kernel evaluate alike."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cubepy.ir.facts import Slot
from cubepy.ir.types import DType, i64, wrap


class Term(NamedTuple):
    """An IR operation on expressions. Its operands are converted to `type`, and it wraps."""

    name: str
    type: DType
    args: tuple[Expression, ...]


Expression = int | Slot | Term

OPERATIONS: dict[str, Callable[..., int]] = {
    "cast": int,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
}


def term(name: str, *args: Expression) -> Expression:
    """An operation on `i64`s, folded where that is easy."""
    made = Term(name, i64, args)
    if all(isinstance(arg, int) for arg in args):
        return evaluate(made, lambda slot: 0)
    neutral = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}.get(name)
    same = name in ("min", "max") and args[0] == args[1]
    return args[0] if same or (neutral is not None and args[1] == neutral) else made


def ceil_quotient(total: Expression, size: Expression) -> Expression:
    return term("floordiv", term("add", total, term("sub", size, 1)), size)


def evaluate(expression: Expression, number: Callable[[Slot], int]) -> int:
    if isinstance(expression, Term):
        args = (wrap(evaluate(arg, number), expression.type) for arg in expression.args)
        return wrap(OPERATIONS[expression.name](*args), expression.type)
    return number(expression) if isinstance(expression, Slot) else expression


def slots_in(expression: Expression) -> Iterator[Slot]:
    if isinstance(expression, Term):
        for arg in expression.args:
            yield from slots_in(arg)
    elif isinstance(expression, Slot):
        yield expression
