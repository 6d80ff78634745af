"""Tracks which records may be the same object, because a run-time condition selected among them.

p = a if c else b
p.x = 1             # changes `a.x` or `b.x`, so neither can be read afterwards
"""

from __future__ import annotations

from cubepy.errors import Location
from cubepy.frontend.core.values import Record


class MayAlias:
    """A union-find over the source locations that select. Records in one set may be aliases."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._linked: dict[Location, Location] = {}

    def _root(self, location: Location) -> Location:
        while location in self._linked:
            location = self._linked[location]
        return location

    def link(self, a: Location | None, b: Location | None) -> Location | None:
        """Unites the sets of two locations, either of which may be None. Returns one of them."""
        if a and b and (root := self._root(a)) != (other := self._root(b)):
            self._linked[other] = root
        return a or b

    def add(self, record: Record, location: Location | None) -> None:
        if location and not record.selected_at:
            self.records.append(record)
        record.selected_at = self.link(record.selected_at, location)

    def candidates(self, record: Record) -> list[Record]:
        """The records that this one may be, itself among them."""
        if record.selected_at is None:
            return []
        root, like = self._root(record.selected_at), (record.cls, len(record.initial))
        return [
            other
            for other in self.records
            if (other.cls, len(other.initial)) == like and other.selected_at
            if self._root(other.selected_at) == root
        ]

    def known_before(self, time: int) -> tuple[int, int]:
        """A version number, which changes when more is learnt about records older than `time`."""
        return len(self._linked), sum(record.created < time for record in self.records)
