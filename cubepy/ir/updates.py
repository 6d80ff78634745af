"""The data with which the compiler decides whether `t[i] += v` needs an atomic.

The frontend marks the store with an `Update`. `transforms.updates` keeps it a plain store if no
other unit touches the item, and else makes it an atomic. The proof may rest on a `Premise`: a fact
about the launch's sizes or addresses, which `launch.premises` tests on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cubepy.ir.facts import Slot
from cubepy.ir.nodes import Op, Value
from cubepy.ir.notes import Note


class Update(NamedTuple):
    """The attribute `update` of a store. `transforms.updates` removes it, before any other pass.

    `kind` is add, sub, and, or or xor. A struct's own operator can also leave a field `unchanged`,
    or make some `other` change, which no atomic makes; those two have no `term`.
    """

    kind: str
    term: Value | None = None
    warnings: tuple[Op, ...] = ()  # the debugger's, which read the old item


# An integer, a `Slot`, or a tuple of one of the names below and its operands. Unlike an
# `expressions.Expression`, which the kernel computes too, it is exact: nothing wraps.
Quantity = Any
_PYTHON = {
    "add": "({} + {})",
    "mul": "{} * {}",
    "floordiv": "({} // ({} or 1))",
    "mod": "({} % ({} or 1))",
    "abs": "abs({})",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "pow2": "(1 << ({} & 63))",
    "le": "{} <= {}",
    "fits": "{} <= {}",
}

# A statement about a launch, which the host can test:
#   ("le", a, b)        of two quantities
#   ("fits", a, b)      the same, where it only rules out an overflow of 64 bits
#   ("distinct", p)     no two items of the tensor at this position have the same address
#   ("apart", p, q)     the two tensors have no item in common
#   ("same", p, q)      they have the same address, shape and strides
Premise = tuple[Any, ...]
PremiseTest = Callable[[Premise], bool]


class Decisions(NamedTuple):
    """How each update was compiled, and the premises that this relied on, with their truth."""

    notes: list[Note]
    premises: dict[Premise, bool]


def as_python(quantity: Quantity, spell: Callable[[Slot], object]) -> str:
    """A quantity or a comparison as Python source. `spell` gives the text for a slot."""
    if isinstance(quantity, int | Slot):
        return str(quantity if isinstance(quantity, int) else spell(quantity))
    name, *operands = quantity
    return _PYTHON[name].format(*(as_python(operand, spell) for operand in operands))


def evaluate(quantity: Quantity, number: Callable[[Slot], int]) -> int:
    result: int = eval(as_python(quantity, lambda slot: f"({number(slot):d})"))
    return result
