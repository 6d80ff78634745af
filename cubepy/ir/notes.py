"""The notes in which the optimiser reports each rewrite, and the `Explanation` made of them."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterable
from typing import NamedTuple

from cubepy.errors import Location
from cubepy.ir.nodes import Op


class Note(NamedTuple):
    rewrite: str
    fired: bool
    reason: str  # what it did, or what prevented it
    location: Location | None = None

    def __str__(self) -> str:
        text = f"{'yes' if self.fired else 'no':4}{self.rewrite}: {self.reason}"
        if (at := self.location) is None:
            return text
        source = linecache.getline(at.file, at.line).strip()
        return f"{text}\n      {os.path.basename(at.file)}:{at.line}  {source}".rstrip()


class Declined(Exception):
    """Raised inside a pass that finds that it does not apply."""

    def __init__(self, reason: str, op: Op | None = None) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, op.location if op else None

    def note(self, rewrite: str) -> Note:
        return Note(rewrite, False, self.reason, self.location)


class Explanation:
    """Which rewrites fired for a launch, and what prevented the others. Print it."""

    def __init__(self, kernel_name: str, notes: Iterable[Note]) -> None:
        self.kernel_name = kernel_name
        self.notes = tuple(dict.fromkeys(notes))

    @property
    def fired(self) -> tuple[str, ...]:
        """The names of the rewrites that fired."""
        return tuple(dict.fromkeys(note.rewrite for note in self.notes if note.fired))

    def __str__(self) -> str:
        if not self.notes:
            return f"{self.kernel_name} runs in the shape written: no rewrite was tried"
        lines = (line for note in self.notes for line in str(note).splitlines())
        return "\n  ".join([f"{self.kernel_name}:", *lines])

    __repr__ = __str__
