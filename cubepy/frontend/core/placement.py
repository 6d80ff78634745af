"""Decides which of a unit's own arrays are kept in local memory, and not in registers.

    stack = np.empty(64, i32)       # only a later line shows that registers will not do
    stack[depth] = node

So a lowering notes the *sites*, the places in the source that made such arrays, and the kernel is
lowered again with those in memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from cubepy.errors import CompileError
from cubepy.ir.nodes import Buffer

Result = TypeVar("Result")


class Placement:
    """What the lowerings of one kernel have learnt so far."""

    def __init__(self) -> None:
        self.in_memory: frozenset[Hashable] = frozenset()
        self.needed: set[Hashable] = set()  # the sites whose arrays cannot be in registers
        self.preferred: set[Hashable] = set()  # those whose arrays would be slow there
        # By id: each NumPy array that is too large for registers, and the site that made it.
        self.large: dict[int, tuple[Any, Hashable]] = {}
        self.tables: dict[Buffer, set[Hashable]] = defaultdict(set)  # the sites of those in each
        # The buffers from which a copied item was read again, which is right only if the kernel
        # never writes them; and those that it has turned out to write.
        self.reread: set[Buffer] = set()
        self.written: set[str] = set()

    def site_of(self, array: Any) -> Hashable:
        """Where the kernel made this large array, or the one that it is a view of; or None."""
        found = self.large.get(id(array)) or self.large.get(id(array.base))
        return found and found[1]

    def note_writes(self, buffers: Iterable[Buffer]) -> None:
        for buffer in set(buffers):
            self.written.update(other.name for other in self.reread if other.may_overlap(buffer))


def settle(lower: Callable[[Placement], Result]) -> Result:
    """Lowers until the placement stops changing. A preference that leads to an error is dropped."""
    placement, follows_preferences = Placement(), True

    def wanted() -> frozenset[Hashable]:
        return frozenset(placement.needed | (placement.preferred if follows_preferences else set()))

    while True:
        placement.in_memory, written = wanted(), len(placement.written)
        placement.large.clear()
        placement.tables.clear()
        placement.reread.clear()
        try:
            result = lower(placement)
        except CompileError:
            if wanted() == placement.in_memory:
                if not (follows_preferences and placement.preferred):
                    raise
                follows_preferences = False
                placement.needed.clear()  # some were needed only beside the preferred ones
        else:
            if wanted() == placement.in_memory and len(placement.written) == written:
                return result
