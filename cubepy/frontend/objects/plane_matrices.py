"""The matrices of `cubepy.cmma`, whose elements are spread over the lanes of a plane.

With tensor cores a matrix is held twice, in the layouts of a left and of a right operand, so that
users need not say which it is. A copy that nothing uses is removed as dead code.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import ArrayValue, Scalar
from cubepy.frontend.operations import declared_types, elementwise
from cubepy.ir.layouts import Layout
from cubepy.ir.mma import COLUMNS, LANES, ROWS
from cubepy.ir.nodes import TRUE, Value, const
from cubepy.ir.tiles import Bit, Shape, bits_of, doubling_runs
from cubepy.ir.types import BOOL, i32, u64, unsigned
from cubepy.lang.annotations import Declared
from cubepy.support.arithmetic import floor_log2

_LEAST_BITS = bits_of((8, 8))  # every matrix has these


@dataclass(eq=False)
class PlaneMatrix(ArrayValue):
    """A matrix of `cubepy.cmma`: this unit's share of the elements that its plane holds."""

    shape: tuple[int, ...]
    elements: tuple[Scalar, ...]

    noun = "matrix"

    def describe(self) -> str:
        return f"a matrix of {self.elements[0].kind} with shape {self.shape}"


def lanes_used(ctx: Context) -> int:
    """The lanes that hold a matrix. Any others hold copies."""
    return min(ctx.target.plane or ctx.target.least_plane, LANES)


def _flipped(fragment: Layout) -> Layout:
    return fragment.renamed({(a, n): (ROWS + COLUMNS - a, n) for a, n in fragment.bits})


def as_operand(shape: Shape, summed: int) -> Layout:
    """The layout of a factor that is summed along the axis `summed`, as `mma` takes it."""
    lanes = ((summed, 1), (summed, 2), *((ROWS + COLUMNS - summed, n) for n in range(3)))
    rest = [bit for bit in bits_of(shape) if bit not in lanes]
    rest.sort(key=lambda bit: (bit != (summed, 0), bit != (ROWS, 3)))
    return Layout(tuple(rest), lanes)


def fragments(ctx: Context, shape: Shape) -> list[Layout]:
    """The layout of each copy of a matrix."""
    if ctx.target.has("mma"):
        return [as_operand(shape, COLUMNS), as_operand(shape, ROWS)]
    bits, count = bits_of(shape), floor_log2(lanes_used(ctx))
    # A copy for each way in which the first cooperative product spreads a matrix over the lanes.
    spreads = [layout.lanes for how in ctx.target.matrices[:1] for layout in how.layouts[::-1]]
    if fitting := [lanes for lanes in dict.fromkeys(spreads) if set(lanes) <= {*_LEAST_BITS}]:
        return [Layout(tuple(x for x in bits if x not in lanes), lanes) for lanes in fitting]
    return [Layout(tuple(bits[count:]), tuple(bits[:count]))]


def copies(ctx: Context, matrix: PlaneMatrix) -> list[tuple[Layout, list[Value]]]:
    """The layout and this lane's values, for each copy."""
    values = iter(matrix.elements)
    return [
        (fragment, [next(values).value for _ in fragment.elements()])
        for fragment in fragments(ctx, matrix.shape)
    ]


def _lane_bit(ctx: Context, n: int) -> Value:
    return ctx.b.op("and", ctx.b.op("shr", ctx.b.op("register", kind="lane"), n), 1)


def lane_part(ctx: Context, lanes: Sequence[Bit | None], weights: dict[Bit, int]) -> Value:
    """The sum of the weights of the coordinates' bits that this lane's number sets."""
    total: Value = const(i32, 0)
    steps = [weights.get(bit, 0) if bit else 0 for bit in lanes]
    for n, run in doubling_runs(steps):
        number = ctx.b.op("shr", ctx.b.op("register", kind="lane"), n)
        if 1 << n + run != ctx.target.plane:
            number = ctx.b.op("and", number, (1 << run) - 1)
        total = ctx.b.op("add", total, ctx.b.op("mul", number, steps[n]))
    return total


def reader(
    ctx: Context, held: Layout, values: Sequence[Value], lanes: Sequence[Bit | None]
) -> Callable[[Collection[Bit]], Value]:
    """A function that fetches one element, by a shuffle if another lane holds it.

    Its argument has the element's comptime coordinate bits. `lanes` says which others come from
    the number of the lane that asks.
    """
    b, weights = ctx.b, {bit: 1 << n for n, bit in enumerate(held.lanes)}
    chosen = [(n, bit) for n, bit in enumerate(lanes) if bit and bit in held.registers]

    @functools.cache
    def fetch(ones: frozenset[Bit], depth: int = 0) -> Value:
        if depth < len(chosen):
            n, bit = chosen[depth]
            both = fetch(ones | {bit}, depth + 1), fetch(ones, depth + 1)
            return b.op("select", b.op("ne", _lane_bit(ctx, n), 0), *both)
        value = values[held.register(ones)]
        if not value.id or tuple(lanes) == held.lanes:
            return value
        lane = b.op("add", lane_part(ctx, lanes, weights), sum(weights.get(x, 0) for x in ones))
        return b.emit("plane_shuffle", [value, lane], [value.type])[0]

    return lambda ones: fetch(frozenset(ones))


def from_copies(
    ctx: Context,
    shape: Shape,
    given: Sequence[tuple[Layout, Sequence[Value]]],
    weak: bool = False,
) -> PlaneMatrix:
    """A matrix from some of its copies. The others are shuffled out of the first."""
    values: list[Value] = []
    for wanted in fragments(ctx, shape):
        held, own = next((copy for copy in given if copy[0].lanes == wanted.lanes), given[0])
        values += map(reader(ctx, held, own, wanted.lanes), wanted.elements())
    return PlaneMatrix(shape, tuple(Scalar(value, weak) for value in values))


def transposed(ctx: Context, matrix: PlaneMatrix) -> PlaneMatrix:
    given = [(_flipped(fragment), values) for fragment, values in copies(ctx, matrix)]
    return from_copies(ctx, matrix.shape[::-1], given, matrix.elements[0].weak)


def require_plane(ctx: Context) -> Value:
    """Checks that the whole plane is here, and gives the mask for what follows."""
    if ctx.partitions is not None:
        raise ctx.error("a tile kernel has no planes, so no cmma", "use tile.mma(...)")
    if ctx.grid.units % (lanes := lanes_used(ctx)):
        raise ctx.error(
            f"cmma needs whole planes, of {lanes} units here, but the cube has {ctx.grid.units}",
            f"a multiple of {LANES} suits every device",
        )
    if not ctx.checked:
        return TRUE
    b, everyone = ctx.b, (1 << lanes) - 1
    here = b.op("and", b.emit("plane_ballot", [TRUE], [u64])[0], everyone)
    return ctx.check(b.op("eq", here, everyone), "value", "only part of a plane reaches this cmma")


def require_agreement(ctx: Context, values: Sequence[Any], what: str) -> Value:
    """Checks that the plane's units have the same numbers, and gives the mask for what follows."""
    b, same = ctx.b, []
    for value in (x.value for x in values if isinstance(x, Scalar) and x.value.id and ctx.checked):
        bits = b.cast(value, i32) if value.type is BOOL else value
        bits = b.op("bitcast", bits, type=unsigned(bits.type.bits))
        same.append(
            b.op("eq", bits, b.emit("plane_shuffle", [bits, const(i32, 0)], [bits.type])[0])
        )
    if not same:
        return TRUE
    (agreed,) = b.emit("plane_reduce", [b.all(same)], [BOOL], kind="and")
    return ctx.check(agreed, "value", f"{what} must be the same for all the units of a plane")


@handles(PlaneMatrix)
class PlaneMatrixHandlers(Handlers):
    priority = 2
    is_elementwise = True
    carries_wide = False
    methods = {"astype": elementwise.astype, "copy": elementwise.copy}

    def attribute(self, ctx: Context, matrix: PlaneMatrix, name: str) -> Any:
        match name:
            case "T" | "mT":
                require_plane(ctx)
                return ctx.aliases.view(transposed(ctx, matrix), matrix)
            case "shape":
                return matrix.shape
            case "dtype":
                return matrix.elements[0].value.type
        return super().attribute(ctx, matrix, name)

    def elementwise(
        self, ctx: Context, function: Callable[..., Any], operands: Sequence[Any]
    ) -> Any:
        first, *others = (x for x in operands if isinstance(x, PlaneMatrix))
        if other := next((x for x in others if x.shape != first.shape), None):
            raise ctx.error(
                f"matrices of shapes {first.shape} and {other.shape} cannot be combined"
            )
        require_plane(ctx)
        require_agreement(ctx, operands, "a number that meets a matrix")
        columns = [
            x.elements
            if isinstance(x, PlaneMatrix)
            else [numbers.number(ctx, x)] * len(first.elements)
            for x in operands
        ]
        results = [function(*row) for row in zip(*columns, strict=True)]

        def matrix(elements: Sequence[Any]) -> PlaneMatrix:
            return PlaneMatrix(first.shape, tuple(numbers.as_scalar(ctx, x) for x in elements))

        if isinstance(results[0], tuple):
            return tuple(map(matrix, zip(*results, strict=True)))
        return matrix(results)

    def operator_hint(self, op: ast.operator | ast.cmpop, a: Any, b: Any) -> str:
        is_product = isinstance(op, ast.MatMult) and isinstance(a, PlaneMatrix)
        return "use cmma.mma(a, b, acc)" if is_product else ""

    def conform(
        self,
        ctx: Context,
        matrix: PlaneMatrix,
        declared: Declared,
        bound: dict[Any, Any],
        what: str,
    ) -> Any:
        """A function of numbers takes matrices too."""
        if declared.role != "value":
            return NotImplemented
        elements = (declared_types.conform(ctx, x, declared, bound, what) for x in matrix.elements)
        return PlaneMatrix(matrix.shape, tuple(numbers.as_scalar(ctx, x) for x in elements))

    def flatten(self, matrix: PlaneMatrix) -> tuple[Shape, Sequence[Any]]:
        return matrix.shape, matrix.elements

    def unflatten(self, shape: Shape, parts: tuple[Any, ...]) -> PlaneMatrix:
        return PlaneMatrix(shape, parts)

    def check_merge(self, ctx: Context, condition: Value) -> None:
        """Each unit holds a share of a matrix, so units that chose differently would mix two."""
        if ctx.checked and condition.id:
            every, some = (
                ctx.b.emit("plane_reduce", [condition], [BOOL], kind=kind)[0]
                for kind in ("and", "or")
            )
            message = "the units of a plane must choose alike between matrices"
            ctx.check(ctx.b.op("or", every, ctx.b.op("not", some)), "value", message)
