"""Takes the index of an access apart again, into a coordinate for each axis of its tensor.

    index = (y + 1) * stride[0] + x     ->      {0: y + 1, None: x}

If the tensor's items are distinct, two accesses in bounds meet only where all coordinates agree.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from cubepy.analysis.races.executions import Execution
from cubepy.analysis.races.inequalities import Polynomial, Variable
from cubepy.analysis.races.symbols import ZERO, Symbols
from cubepy.analysis.uses import depending_on
from cubepy.ir.facts import LARGE, Slot, TensorArgument
from cubepy.ir.nodes import Buffer, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.types import i64

# By axis, with None for what no stride multiplies. A coordinate that is not known is None.
Coordinates = dict[int | None, Polynomial | None]


class Indexes:
    def __init__(self, symbols: Symbols, tensors: Sequence[TensorArgument]) -> None:
        self._symbols = symbols
        self._tensors = {tensor.position: tensor for tensor in tensors}
        self._with_strides: dict[Buffer, set[Value]] = {}

    def tensor(self, buffer: Buffer) -> TensorArgument:
        return self._tensors[buffer.argument or 0]

    def coordinates(self, execution: Execution, access: Op, by_axis: bool) -> Coordinates:
        """Modulo 64 bits. Unless `by_axis`, the whole index is the one coordinate."""
        index, tensor = execution.modular(access.args[0]), self.tensor(access.buffer)
        axes = {x: _axis_of(x, access.buffer) for x in sorted(index.variables) if by_axis}
        strides = {x: axis for x, axis in axes.items() if axis is not None}
        parts: Coordinates = {axis: index.coefficient(x) for x, axis in strides.items()}
        parts[None] = index.substituted(dict.fromkeys(strides, ZERO))
        hidden = by_axis and not tensor.flat and self._hides_stride(index.variables, access.buffer)
        if hidden or any(part and part.variables & strides.keys() for part in parts.values()):
            return dict.fromkeys([None, *range(tensor.facts.ndim)])
        return parts

    def _hides_stride(self, variables: Iterable[Variable], buffer: Buffer) -> bool:
        """Whether one of them stands for a part of the index that has a stride in it."""
        for variable in variables:
            operands = self._symbols.operands.get(variable, ())
            if any(_axis_of(x, buffer) is not None for x in operands):
                return True
            if self._hides_stride(operands, buffer):
                return True
            if (value := self._symbols.values.get(variable)) and value in self._strided(buffer):
                return True
        return False

    def _strided(self, buffer: Buffer) -> set[Value]:
        if buffer not in self._with_strides:
            ops = [op for op in self._symbols.function.walk() if op.regions or is_pure(op)]
            strides = [op.result for op in ops if _is_stride(op.attrs.get("slot"), buffer)]
            self._with_strides[buffer] = depending_on(ops, strides)
        return self._with_strides[buffer]

    def in_bounds(self, access: Op, coordinates: Coordinates) -> list[Polynomial]:
        """Facts that rule out the case in which a slice starts at the very end of its array."""
        tensor = self.tensor(access.buffer)
        index = coordinates.get(None if tensor.facts.unit_stride else 0)
        is_number = tensor.facts.item.itemsize == access.moved[0].type.itemsize
        if index is None or tensor.facts.ndim != 1 or not is_number:
            return []
        slot = Slot("length" if tensor.flat else "shape", i64, tensor.position)
        return [index, self._symbols.number(slot, (0, LARGE)) - 1 - index]

    def merged(self, accesses: Iterable[Coordinates]) -> list[Coordinates]:
        """One for each group that differs only in its fixed parts, as unrolled copies do.

        `i`, `i + n` and `i + 2 * n` become `i + k * n`, for a new variable `k` from 0 to 2.
        """
        groups: dict[Hashable, list[Coordinates]] = defaultdict(list)
        for each in accesses:
            moving = {n: None if x is None else x - fixed_part(x) for n, x in each.items()}
            groups[frozenset(pair for pair in moving.items() if pair[1] != ZERO)].append(each)
        return [
            {
                axis: self._covering([each.get(axis, ZERO) for each in group])
                for axis in dict.fromkeys(axis for each in group for axis in each)
            }
            for group in groups.values()
        ]

    def _covering(self, copies: Sequence[Polynomial | None]) -> Polynomial | None:
        known = [copy for copy in copies if copy is not None]
        found = ZERO
        for monomial in dict.fromkeys(monomial for copy in known for monomial in copy.terms):
            factors = [copy.terms.get(monomial, 0) for copy in known]
            least = min(factors)
            step = math.gcd(*(factor - least for factor in factors))
            which = self._symbols.choice((max(factors) - least) // step + 1) if step else ZERO
            found += Polynomial([(monomial, 1)]) * (which * step + least)
        return found if known else None


def exact(execution: Execution, coordinates: Coordinates) -> Coordinates:
    """Without those that may wrap."""
    return {
        axis: x if x is not None and execution.fits(x, i64) else None
        for axis, x in coordinates.items()
    }


def pairs(first: Coordinates, second: Coordinates) -> list[tuple[Polynomial, Polynomial]]:
    """Those that are equal if the two name one item."""
    both = ((first.get(n, ZERO), second.get(n, ZERO)) for n in dict.fromkeys([*first, *second]))
    return [(a, b) for a, b in both if a is not None and b is not None]


def fixed_part(polynomial: Polynomial) -> Polynomial:
    """The terms that are the same throughout a launch."""
    terms = polynomial.terms.items()
    return Polynomial((m, c) for m, c in terms if all(x.expression is not None for x in m))


def _is_stride(slot: object, buffer: Buffer) -> bool:
    return isinstance(slot, Slot) and (slot.kind, slot.position) == ("stride", buffer.argument)


def _axis_of(variable: Variable, buffer: Buffer) -> int | None:
    """If the variable is one of the buffer's strides."""
    return variable.expression.axis if _is_stride(variable.expression, buffer) else None
