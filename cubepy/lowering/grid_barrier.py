"""Builds `sync_grid` from atomic counters.

    barrier scope=grid   ->   barrier; in unit 0: arrive, and spin until released; barrier

Word 0 of `arrivals` counts the cubes that wait, and from bit 16 those that have finished, which
count as arrived. The cube that completes the count releases the others, by adding to word 1.

A kernel that uses its cluster's shared memory also gets a barrier at its end here, so that no cube
exits while another may still read its memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubepy.ir.nodes import TRUE, UNBOUNDED, Buffer, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i32, u32

_COUNTS, _ROUND = const(i32, 0), const(i32, 1)
_FINISHED = 1 << 16


def lower_grid_barriers(function: Function) -> Function:
    spans_grid = any(op.attrs.get("scope") == "grid" for op in function.walk())
    if not spans_grid and not function.buffers_in("cluster"):
        return function
    lowering = _Lowering(function, spans_grid)
    return lowering.run().with_buffers(*[lowering.arrivals] * spans_grid)


class _Lowering(Rewriter):
    def __init__(self, function: Function, spans_grid: bool) -> None:
        super().__init__(function)
        self.spans_grid = spans_grid
        self.arrivals = Buffer("arrivals", "global", u32, 2, alignment=4, written=True)

    def body(self) -> list[Value]:
        yields = super().body()
        if self.spans_grid:
            self._once_for_the_cube(self._finish)
        if self.function.buffers_in("cluster"):
            self.b.emit("barrier", scope="cluster")
        return yields

    def visit(self, op: Op) -> Sequence[Value]:
        if op.attrs.get("scope") != "grid":
            return self.copy(op)
        self._once_for_the_cube(self._wait)
        return self.b.emit("barrier", scope="cube")

    def _once_for_the_cube(self, step: Callable[[], None]) -> None:
        self.b.emit("barrier", scope="cube")
        self.b.if_(self.b.op("eq", self.b.position(self.function.grid, "unit", None), 0), step)

    def _round(self) -> Value:
        return self.b.emit("atomic", [_ROUND, TRUE], [u32], buffer=self.arrivals, kind="load")[0]

    def _arrive(self, amount: int) -> Value:
        """Gives the number of cubes that have finished."""
        b = self.b
        b.emit("fence")
        counts = b.op("add", b.atomic("add", self.arrivals, _COUNTS, const(u32, amount)), amount)
        waiting, finished = b.op("mod", counts, _FINISHED), b.op("floordiv", counts, _FINISHED)

        def release() -> None:
            b.atomic("add", self.arrivals, _COUNTS, b.op("neg", waiting))
            b.emit("fence")
            b.atomic("add", self.arrivals, _ROUND, const(u32, 1))

        b.if_(b.op("eq", b.op("add", waiting, finished), self._cubes()), release)
        return finished

    def _cubes(self) -> Value:
        return self.b.cast(self.b.position(self.function.grid, "count", None), u32)

    def _wait(self) -> None:
        before = self._round()
        self._arrive(1)
        self.b.loop(UNBOUNDED, [], lambda *_: [self.b.op("eq", self._round(), before)])
        self.b.emit("fence")

    def _finish(self) -> None:
        last = self.b.op("eq", self._arrive(_FINISHED), self._cubes())
        self.b.atomic("swap", self.arrivals, _COUNTS, const(u32, 0), mask=last)
