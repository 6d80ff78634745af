"""One row of the library's benchmark."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.timing import Contender


class Case(NamedTuple):
    """Work that is compiled and checked, and ready to be timed."""

    work: str
    ours: Contender
    peers: Mapping[str, Contender]
    targets: Mapping[str, float]  # our speed over a peer's
    amount: float  # bytes, or floating-point operations
    unit: str = "GB/s"  # or TFLOP/s
    group: str = ""  # the rows of a group are judged by their geometric mean
    roofline: float = 0  # seconds for its bytes at the memory's measured speed, if that is its peer
