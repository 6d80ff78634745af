"""Which records may be one and the same, because run-time control flow chose between them."""

from __future__ import annotations

from cubepy.errors import Location
from cubepy.frontend.core.values import Record


class Choices:
    """Two records may be one if the places that chose them are linked, directly or not."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._linked: dict[Location, Location] = {}

    def _root(self, place: Location) -> Location:
        while place in self._linked:
            place = self._linked[place]
        return place

    def link(self, a: Location | None, b: Location | None) -> Location | None:
        """Gives one of the two."""
        if a and b and (root := self._root(a)) != (other := self._root(b)):
            self._linked[other] = root
        return a or b

    def add(self, record: Record, place: Location | None) -> None:
        if place and not record.chosen_at:
            self.records.append(record)
        record.chosen_at = self.link(record.chosen_at, place)

    def candidates(self, record: Record) -> list[Record]:
        """The records that this one may be, itself among them."""
        if record.chosen_at is None:
            return []
        root, like = self._root(record.chosen_at), (record.cls, len(record.initial))
        return [
            other
            for other in self.records
            if (other.cls, len(other.initial)) == like and other.chosen_at
            if self._root(other.chosen_at) == root
        ]

    def known_before(self, time: int) -> tuple[int, int]:
        """Grows when more is learnt about the records that are older than `time`."""
        return len(self._linked), sum(record.born < time for record in self.records)
