"""Brings loops that hold products to the form that software pipelining expects.

A `while` is rotated, so that it tests at its end:

    while test(k): acc = ...        ->    if test(k): do acc = ... while test(k)

A load that the user has prefetched by hand is moved back to its product:

    x = load(0)                           at = 0
    for k: mma x; x = load(k + 1)   ->    for k: mma load(at); at = k + 1
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.uses import operands_within
from cubepy.ir.nodes import FALSE, TRUE, UNBOUNDED, Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.dead_code import remove_dead_code


def canonicalize_loops(function: Function) -> Function:
    if not any(map(_multiplies, function.walk())):
        return function
    return remove_dead_code(_UndoPrefetch(remove_dead_code(_LoopRotation(function).run())).run())


def _multiplies(loop: Op) -> bool:
    return loop.name == "loop" and any(op.name == "tile_mma" for op in loop.walk())


def _can_repeat(op: Op) -> bool:
    return is_pure(op) or op.is_steady_load or op.name in ("check", "if")


class _LoopRotation(Rewriter):
    """A loop that tests first needs each accumulator twice: for the next trip and for the exit."""

    def visit(self, op: Op) -> Sequence[Value]:
        if not _multiplies(op) or op.args[0] is not UNBOUNDED:
            return self.copy(op)
        b, (body,), initial = self.b, op.regions, self.args(op)[1:]
        (*head, branch), (trip, *params), test = body.ops, body.params, body.yields[0]
        if (
            branch.name != "if"
            or branch.args[0] is not test
            or test.id < body.opened
            or trip in operands_within(op)
            or not all(_can_repeat(inner) for each in head for inner in each.walk())
        ):
            return self.copy(op)

        def goes_on(carried: Sequence[Value]) -> Value:
            self.values.update(zip(params, carried, strict=True))
            self.ops(head)
            return self.get(test)

        def run(taken: bool, carried: Sequence[Value]) -> list[Value]:
            goes_on(carried)
            self.values[test] = TRUE if taken else FALSE
            results = self.region(branch.regions[not taken])
            self.values.update(zip(branch.results, results, strict=True))
            return [self.get(value) for value in body.yields[1:]]

        def again(_: Value, carried: list[Value]) -> list[Value]:
            later = run(True, carried)
            return [goes_on(later), *later]

        last = b.if_(goes_on(initial), lambda: b.loop(UNBOUNDED, initial, again), lambda: initial)
        return run(False, last)


class _UndoPrefetch(Rewriter):
    """The compiler prefetches into shared memory, which it cannot do for a tile in registers."""

    def visit(self, op: Op) -> Sequence[Value]:
        if not _multiplies(op):
            return self.copy(op)
        (body,), b = op.regions, self.b
        pairs = enumerate(zip(self.args(op)[1:], body.yields[1:], strict=True))
        moved = {n: (x.op, y.op) for n, (x, y) in pairs if x.op and y.op and _alike(x.op, y.op)}
        if not moved:
            return self.copy(op)

        def with_loads(carried: Sequence[Value]) -> list[Value]:
            """The loop carries the load's changing operands in place of its tile."""
            values, rest = list(carried[: len(op.results)]), iter(carried[len(op.results) :])
            for n, (first, _) in moved.items():
                args = [next(rest) if k in changing[n] else x for k, x in enumerate(first.args)]
                (values[n],) = b.copy(first, args)
            return values

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            yields = self.region(body, [number, *with_loads(carried)])
            return yields + [self.get(moved[n][1].args[k]) for n in moved for k in changing[n]]

        changing = {
            n: [k for k, x in enumerate(first.args) if x is not self.get(later.args[k])]
            for n, (first, later) in moved.items()
        }
        count, *initial = self.args(op)
        initial += [moved[n][0].args[k] for n in moved for k in changing[n]]
        return with_loads(b.loop(count, initial, trip, **op.attrs))


def _alike(first: Op, later: Op) -> bool:
    loads = first.name == later.name == "tile_load"
    return loads and first.buffer.invariant and first.attrs == later.attrs
