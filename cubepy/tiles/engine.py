"""How a kernel's matrix products are done. An engine is chosen before any layout is."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from cubepy.ir.nodes import Op, Value
from cubepy.ir.notes import Note
from cubepy.mapping.layouts import Layout, Style

if TYPE_CHECKING:
    from cubepy.tiles.lower import Lowering


class Engine:
    style: Style | None = None  # the units that it wants, in place of the usual
    resident = 0  # cubes that should fit on one multiprocessor
    shared_bytes = 0  # that it takes for itself; then each instance has its own cube
    notes: Sequence[Note] = ()  # for `explain`
    # Loads, and the relabels after them, that it moves itself: they get no layout and no values.
    absorbed: Collection[Op] = ()
    owned: Collection[Op] = ()  # what `lower` is called for, besides its products

    def result_layout(self, product: Op, style: Style) -> Layout:
        raise NotImplementedError

    def operand_layout(self, product: Op, side: int, style: Style) -> Layout | None:
        """The layout in which the left (0) or right (1) operand is wanted, if it matters."""
        return None

    def lower(self, lowering: Lowering, op: Op) -> list[list[Value]]:
        """For each result, a value for each register."""
        raise NotImplementedError

    def watch(self, lowering: Lowering, loop: Op) -> LoopWatcher:
        """Called just before each loop that the whole instance runs."""
        return LoopWatcher()


class LoopWatcher:
    """An engine's part in one loop. It may carry values of its own from trip to trip."""

    def enter(self) -> list[Value]:
        return []

    def begin_trip(self, number: Value, carried: Sequence[Value]) -> None:
        pass

    def end_trip(self, number: Value, carried: Sequence[Value]) -> list[Value]:
        return list(carried)

    def leave(self, carried: Sequence[Value]) -> None:
        pass
