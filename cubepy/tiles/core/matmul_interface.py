"""What the core of the tile compiler asks of the code that lowers matrix products.

That code is chosen before any layout is, since matrix instructions dictate layouts. It may also
take over the loads of the products' operands. `tiles.matmul` and `tiles.hopper` implement this.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import Op, Value
from cubepy.ir.notes import Note
from cubepy.mapping.blocking import Blocking

if TYPE_CHECKING:
    from cubepy.tiles.core.lowering import TileLowering


class MatmulLowering:
    """The base class itself serves a kernel that has no products."""

    blocking: Blocking | None = None  # in place of the one that the core would choose
    resident = 0  # cubes that should fit on one multiprocessor
    shared_bytes = 0  # that it reserves. If it reserves any, each instance has its own cube.
    notes: Sequence[Note] = ()  # for `explain`
    # Loads that it performs itself, and the relabels after them. The core emits nothing for these.
    skipped_ops: Collection[Op] = ()
    own_ops: Collection[Op] = ()  # other operations than products that the core passes to `lower`

    def result_layout(self, product: Op, blocking: Blocking) -> Layout:
        raise NotImplementedError

    def operand_layout(self, product: Op, side: int, blocking: Blocking) -> Layout | None:
        """The layout in which the left (0) or right (1) operand is wanted, if it matters."""
        return None

    def lower(self, lowering: TileLowering, op: Op) -> list[list[Value]]:
        """Emits a product or one of `own_ops`. Gives, for each result, each register's value."""
        raise NotImplementedError

    def loop_hooks(self, lowering: TileLowering, loop: Op) -> LoopHooks:
        """Called just before each loop that the whole instance runs."""
        return LoopHooks()


class LoopHooks:
    """Adds code around the trips of one loop, such as loads for later trips.

    It may carry values of its own from trip to trip: `enter` gives the first ones, `end_trip` the
    next ones, and `leave` gets the last.
    """

    def enter(self) -> list[Value]:
        return []

    def begin_trip(self, number: Value, carried: Sequence[Value]) -> None:
        pass

    def end_trip(self, number: Value, carried: Sequence[Value]) -> list[Value]:
        return list(carried)

    def leave(self, carried: Sequence[Value]) -> None:
        pass
