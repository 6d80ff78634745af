"""Frees loads from the guards around them, where they are sure to stay within their tensor.

    if 0 <= i - k < n:                          if 0 <= i - k < n:
        acc += x[i - k] * w[k]          ->          acc += x[i - k] * (w[k] if k is within w)

All units can then share `w[k]`, though they disagree on the guard. In a loop that may end early,
such a load can start before it is known whether its trip will come.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.dependence import AXES, Dependence, ends_early
from cubepy.analysis.ranges import decided_with
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Argument, Slot, TensorArgument, leaves
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Region, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i32, i64, u32


def speculate_loads(function: Function, arguments: tuple[Argument, ...]) -> Function:
    """Marks those loads {speculative}.

    Where the index is likely to be always valid, a `check` with {hint} asks the cube's precondition
    to test that, so that the load needs no mask.
    """
    speculator = _Speculator(function, arguments)
    return speculator.run() if speculator.loads else function


class _Speculator(Rewriter):
    def __init__(self, function: Function, arguments: tuple[Argument, ...]) -> None:
        super().__init__(function)
        self.arguments, self.dependence = arguments, Dependence(function)
        self.loads: dict[Op, bool] = {}  # and whether the index is likely to be always valid
        self._find(function.body, [], False)

    def _find(self, region: Region, guards: list[int], may_leave: bool) -> None:
        """`guards` has the variables of each condition that the region is under."""
        variables = self.dependence.variables
        for op in region.ops:
            if op.name == "loop":
                leaves_early = ends_early(op) and op.args[0] is not UNBOUNDED
                self._find(op.regions[0], guards, leaves_early)
            elif op.name == "if":
                for arm, truth in zip(op.regions, (True, False), strict=True):
                    parts = [part for part, _ in decided_with(op.args[0], truth)]
                    self._find(arm, [*guards, *filter(None, map(variables, parts))], may_leave)
            elif has_span(op):
                own = variables(op.args[0])
                if may_leave or any(guard & AXES & ~own for guard in guards):
                    self.loads[op] = all(guard & ~own for guard in guards)

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.loads:
            return self.copy(op)
        b, index = self.b, self.get(op.args[0])
        if not self.loads[op]:
            inside = within_tensor(b, self.arguments, op, index)
        else:  # in a form that interval arithmetic can test
            (first, last), wide = _span(b, self.arguments, op), b.cast(index, i64)
            inside = b.op("and", b.op("le", first, wide), b.op("le", wide, last))
            b.emit("check", [inside, const(i64, 0), const(i64, 0)], hint=True)
        return [b.load(op.buffer, op.result.type, index, inside, speculative=True)]


def has_span(op: Op) -> bool:
    """Whether it is a load for which `within_tensor` can tell if an index is safe."""
    if not op.is_steady_load or op.buffer.argument is None:
        return False
    return op.buffer.small and [value.type for value in op.results] == [op.buffer.item]


def within_tensor(b: Builder, arguments: tuple[Argument, ...], load: Op, index: Value) -> Value:
    """Whether the index lies between the tensor's lowest and highest items, so is safe to load."""
    first, last = _span(b, arguments, load)
    past_first = b.op("sub", b.cast(index, i32), b.cast(first, i32))
    items = b.op("sub", last, first)
    return b.op("lt", b.cast(past_first, u32), b.cast(b.op("add", items, 1), u32))


def nearest_item(b: Builder, arguments: tuple[Argument, ...], load: Op, index: Value) -> Value:
    """The index if it is `within_tensor`, and else one that is. The tensor must not be empty."""
    first, last = (b.cast(end, i32) for end in _span(b, arguments, load))
    past_first, most = (b.cast(b.op("sub", x, first), u32) for x in (b.cast(index, i32), last))
    return b.op("add", b.cast(b.op("min", past_first, most), i32), first)


def _span(b: Builder, arguments: tuple[Argument, ...], load: Op) -> tuple[Value, Value]:
    """The least and the greatest index of the tensor's items. If it has none, they cross."""
    tensor = leaves(arguments)[load.buffer.argument or 0]
    assert isinstance(tensor, TensorArgument)

    def number(kind: str, axis: int = 0) -> Value:
        return b.cast(b.param(Slot(kind, i32, tensor.position, axis)), i64)

    first: Value = const(i64, 0)
    if tensor.flat:
        return first, b.op("sub", number("length"), 1)
    last: Value = first
    has_items: Value = TRUE
    for axis in range(tensor.facts.ndim):
        reach = b.op("mul", b.op("sub", number("shape", axis), 1), number("stride", axis))
        first = first if tensor.facts.forward else b.op("add", first, b.op("min", reach, 0))
        last = b.op("add", last, b.op("max", reach, 0))
        has_items = b.op("and", has_items, b.op("lt", 0, number("shape", axis)))
    ends = first, b.op("select", has_items, last, b.op("sub", first, 1))
    first, last = (b.cast(b.cast(end, i32), i64) for end in ends)  # the tensor is small
    return first, last
