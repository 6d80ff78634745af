"""Describes an access as a linear function of *variables*: positions, and the trips of loops.

    x[i // n, j]  in  `for j in range(m)`    ->    index = stride * q + j,  q < extent / n,  j < m

A position that the index takes apart with `//` and `%` gives a variable for each part. Coefficients
and ranges are expressions of the launch's numbers, so the host can tell, for one launch, whether
the accesses hit any item twice, and whether they hit all.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from cubepy.analysis.dependence import ends_early
from cubepy.analysis.expressions import expression_of
from cubepy.analysis.polynomials import Polynomial, Polynomials
from cubepy.analysis.ranges import comparison_of, decided_with
from cubepy.autodiff.liveness import checked_conditions, is_checked
from cubepy.ir.expressions import Expression, ceil_quotient, evaluate, term
from cubepy.ir.facts import Slot
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Buffer, Function, Op, Region, Value, const
from cubepy.ir.types import i32, i64
from cubepy.support.arithmetic import is_power_of_two
from cubepy.transforms.positions import used_axes

T = TypeVar("T")
Numbers = Callable[[Slot], int]
Path = tuple[tuple[Op, Region], ...]  # the branches and loops around an operation, outermost first
_KEPT_ANSWERS = 1024
_LIMIT = 1 << 31  # the polynomials hold modulo 2 ** 32, and so exactly for sums within this


class ByNumbers(Generic[T]):
    """Caches a function of a launch's numbers, by those that it has ever read."""

    def __init__(self, function: Callable[[Numbers], T]) -> None:
        self._function, self.reads_scalars = function, False
        self._known: tuple[tuple[Slot, ...], dict[tuple[int, ...], T]] = (), {}

    def __call__(self, numbers: Numbers) -> T:
        slots, answers = self._known
        if (key := tuple(map(numbers, slots))) in answers:
            return answers[key]
        read = dict(zip(slots, key, strict=True))
        answer = self._function(lambda slot: read.setdefault(slot, numbers(slot)))
        if len(read) > len(slots) or len(answers) >= _KEPT_ANSWERS:
            answers = {}
        answers[tuple(read.values())] = answer
        self.reads_scalars |= any(slot.kind == "scalar" for slot in read)
        self._known = tuple(read), answers
        return answer


class NotLinear(Exception):
    """The access has no such form."""


class Split(NamedTuple):
    """A variable is `quotient * divisor + remainder`."""

    quotient: Value
    remainder: Value
    divisor: Value


class Access(NamedTuple):
    op: Op
    path: Path
    place: Polynomial  # the index, in the variables and in values that the launch's numbers decide
    ranges: dict[Value, Expression]  # of every variable, those that are split too
    splits: dict[Value, Split]
    parts: dict[Value, Value]  # the variable that each quotient or remainder in the code is
    is_exact: bool  # it runs for all values of its variables, if the divisions come out even

    @property
    def variables(self) -> list[Value]:
        return [x for x in self.ranges if x not in self.splits]

    def coefficient(self, variable: Value | None, of: Polynomial | None = None) -> Polynomial:
        """With None, what no variable multiplies."""
        terms = (self.place if of is None else of).items()
        if variable is None:
            return {m: c for m, c in terms if self.ranges.keys().isdisjoint(m)}
        return {tuple(x for x in m if x is not variable): c for m, c in terms if variable in m}


def as_expression(polynomial: Polynomial) -> Expression:
    total: Expression = 0
    for monomial, coefficient in polynomial.items():
        product: Expression = coefficient
        for factor in monomial:
            product = term("mul", expression_of(factor) or 0, product)
        total = term("add", product, total)
    return total


def paths(region: Region, around: Path = ()) -> Iterator[tuple[Op, Path]]:
    for op in region.ops:
        yield op, around
        for inner in op.regions:
            yield from paths(inner, (*around, (op, inner)))


class Accesses:
    """Those of one function. Its positions are the same variables in all of them."""

    def __init__(self, function: Function) -> None:
        self.function, self.polynomials = function, Polynomials(32)
        self.axes: list[Value] = [Value(i64) for _ in range(3)]
        self.checked = checked_conditions(function)
        self._splits: dict[tuple[Value, Expression], Split] = {}

    def of(self, buffer: Buffer) -> list[Access] | None:
        """None unless all of the buffer's accesses are linear."""
        if not (buffer.small and self.function.grid.small):
            return None
        found = [x for x in paths(self.function.body) if x[0].attrs.get("buffer") is buffer]
        try:
            return [_Reader(self, *each).read() for each in found]
        except NotLinear:
            return None

    def split(self, variable: Value, divisor: Value) -> Split:
        if (size := expression_of(divisor)) is None:
            raise NotLinear
        return self._splits.setdefault((variable, size), Split(Value(i64), Value(i64), divisor))


class _Reader:
    def __init__(self, accesses: Accesses, op: Op, path: Path) -> None:
        self.accesses: Accesses = accesses
        self.op, self.path = op, path
        self.grid = accesses.function.grid
        self.roots: dict[Value, Expression] = {
            accesses.axes[axis]: Slot("extent", i32, axis=axis) for axis in used_axes(self.grid)
        }
        for loop, body in path:
            if loop.name == "loop":
                if ends_early(loop) or (count := expression_of(loop.args[0])) is None:
                    raise NotLinear
                self.roots[body.params[0]] = count
        self.splits: dict[Value, Split] = {}
        self.parts: dict[Value, Value] = {}

    def read(self) -> Access:
        # A mask that no check stands behind is a guard of another kind.
        if len(self.op.moved) != 1 or not is_checked(self.op.args[1], self.accesses.checked):
            raise NotLinear
        index = self.accesses.polynomials.of(self.op.args[0])
        atoms = dict.fromkeys(x for monomial in index for x in monomial)
        meanings = {x: self._variable(x, True) for x in atoms if expression_of(x) is None}
        found: Polynomial = {}
        for monomial, coefficient in index.items():
            fixed = tuple(x for x in monomial if x not in meanings)
            moving = [self._expanded(meanings[x]) for x in monomial if x in meanings]
            if len(moving) > 1:
                raise NotLinear
            for factors, scale in (moving[0] if moving else {(): 1}).items():
                key = tuple(sorted(fixed + factors, key=lambda x: x.id))
                found[key] = found.get(key, 0) + coefficient * scale
        bounds, is_exact = self._bounds()
        ranges: dict[Value, Expression] = {}
        pending = list(self.roots.items())
        for variable, size in pending:
            size = functools.reduce(functools.partial(term, "min"), bounds.get(variable, ()), size)
            ranges[variable] = size
            if split := self.splits.get(variable):
                divisor = expression_of(split.divisor) or 0
                pending += [
                    (split.quotient, ceil_quotient(size, divisor)),
                    (split.remainder, divisor),
                ]
        index = {monomial: coefficient for monomial, coefficient in found.items() if coefficient}
        return Access(self.op, self.path, index, ranges, self.splits, self.parts, is_exact)

    def _variable(self, atom: Value, may_split: bool) -> Value:
        if atom in self.roots:
            return atom
        if (op := atom.op) is None:
            raise NotLinear
        if op.name == "position" and (axis := op.attrs["axis"]) is not None:
            whole: Value = self.accesses.axes[axis]
            kind = op.attrs["kind"]
            if kind == "absolute":
                return whole
            if kind == "count":
                raise NotLinear
            divisor: Value = const(i64, self.grid.dim[axis])
            is_quotient = kind == "cube"
        else:
            is_quotient, divisor = _division(op)
            whole = self._variable(self._only_atom(op.args[0]), may_split)
        split = self.accesses.split(whole, divisor)
        if self.splits.get(whole, split if may_split else None) is not split:
            raise NotLinear
        self.splits[whole] = split
        return self.parts.setdefault(atom, split.quotient if is_quotient else split.remainder)

    def _only_atom(self, value: Value) -> Value:
        match [*self.accesses.polynomials.of(value).items()]:
            case [((atom,), 1)]:
                return atom
        raise NotLinear

    def _expanded(self, variable: Value) -> Polynomial:
        if (split := self.splits.get(variable)) is None:
            return {(variable,): 1}
        divisor = self.accesses.polynomials.of(split.divisor)
        if any(expression_of(x) is None for monomial in divisor for x in monomial):
            raise NotLinear
        pairs = itertools.product(divisor.items(), self._expanded(split.quotient).items())
        return {m + n: c * d for (m, c), (n, d) in pairs} | self._expanded(split.remainder)

    def _bounds(self) -> tuple[dict[Value, list[Expression]], bool]:
        """The limits that guards such as `i < n` set, and whether there are no other guards."""
        bounds: dict[Value, list[Expression]] = {}
        is_exact = True
        for op, arm in self.path:
            for part in decided_with(op.args[0], arm is op.regions[0]) if op.name == "if" else ():
                if part[0].made_by("and" if part[1] else "or") or part[0].made_by("not"):
                    continue  # its operands are among the parts
                try:
                    name, left, right = comparison_of(*part) or ("", op.args[0], op.args[0])
                    if name != "lt" or (limit := expression_of(right)) is None:
                        raise NotLinear
                    bounds.setdefault(self._variable(self._only_atom(left), False), []).append(
                        limit
                    )
                except NotLinear:
                    is_exact = False
        return bounds, is_exact


def _division(op: Op) -> tuple[bool, Value]:
    """Whether it is a quotient and not a remainder, and the divisor."""
    if op.name in ("floordiv", "mod"):
        return op.name == "floordiv", op.args[1]
    amount = integer(op.args[1]) if op.name in ("shr", "and") else None
    if op.name == "shr" and amount in range(31):
        return True, const(i64, 1 << (amount or 0))
    if (
        op.name == "and"
        and amount is not None
        and 0 < amount < _LIMIT
        and is_power_of_two(amount + 1)
    ):
        return False, const(i64, amount + 1)
    raise NotLinear


class Box(NamedTuple):
    """An index or a coordinate in one launch: `offset + sum(step * variable)`."""

    offset: int
    steps: dict[Value, int]
    sizes: dict[Value, int]

    @classmethod
    def of(cls, access: Access, numbers: Numbers, polynomial: Polynomial | None = None) -> Box:
        def number(variable: Value | None) -> int:
            return evaluate(as_expression(access.coefficient(variable, polynomial)), numbers)

        divisors = (expression_of(split.divisor) or 0 for split in access.splits.values())
        sizes = {x: max(evaluate(size, numbers), 0) for x, size in access.ranges.items()}
        box = cls(number(None), {x: number(x) for x in access.variables}, sizes)
        reach = abs(box.offset) + sum(abs(step) * sizes[x] for x, step in box.steps.items())
        if max(reach, *sizes.values()) >= _LIMIT or any(evaluate(x, numbers) < 1 for x in divisors):
            raise NotLinear
        return box


class Footprint(NamedTuple):
    """What a buffer's accesses do in one launch."""

    is_injective: bool = False  # none of its items is hit twice
    covered: int = 0  # if each of the items from 0 up to some number is hit just once, that number


def footprint(accesses: Sequence[Access] | None, numbers: Numbers) -> Footprint:
    """Several accesses must differ only by constants, as those to the fields of a vector do."""
    if not accesses:
        return Footprint()
    try:
        first, *others = boxes = [Box.of(access, numbers) for access in accesses]
    except NotLinear:
        return Footprint()
    if any(box[1:] != first[1:] for box in others):
        return Footprint()
    for (a, x), (b, y) in itertools.combinations(zip(accesses, boxes, strict=True), 2):
        if x.offset == y.offset and not _are_alternatives(a.path, b.path):
            return Footprint()
    offsets = sorted({box.offset for box in boxes})
    axes = [(abs(step), first.sizes[x]) for x, step in first.steps.items()]
    axes.append((1, offsets[-1] - offsets[0] + 1))
    reach, is_dense = 1, len(offsets) == len(boxes) == axes[-1][1]
    for step, size in sorted(axis for axis in axes if axis[1] != 1):
        if step < reach or not size:
            return Footprint()
        reach, is_dense = reach + step * (size - 1), is_dense and step == reach
    lowest = offsets[0] + sum(min(s, 0) * (first.sizes[x] - 1) for x, s in first.steps.items())
    sizes = first.sizes
    is_even = all(sizes[x] == sizes[q] * sizes[r] for x, (q, r, _) in accesses[0].splits.items())
    is_whole = is_dense and is_even and lowest == 0 and all(x.is_exact for x in accesses)
    return Footprint(True, reach if is_whole else 0)


def _are_alternatives(first: Path, second: Path) -> bool:
    """Whether they lie in the two arms of one branch."""
    return any(a is b and x is not y for (a, x), (b, y) in zip(first, second, strict=False))
