"""What the optimiser says of each rewrite, for `explain`."""

from __future__ import annotations

from typing import NamedTuple

from cubepy.errors import Location


class Note(NamedTuple):
    rewrite: str
    fired: bool
    reason: str  # what it did, or what prevented it
    location: Location | None = None
