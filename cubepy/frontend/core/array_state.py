"""What one lowering remembers for the code in `array_expressions`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubepy.frontend.core.values import Integer, View
from cubepy.ir.nodes import Buffer, Op, Value
from cubepy.ir.updates import Premise

# Answers a question about the launch, which later launches then test. None: only run time knows.
AskLaunch = Callable[[Premise], bool | None]


class Slice(NamedTuple):
    """A slice along one axis, as written. It has no `start` if it has a step, or no `stop`."""

    axis_size: Integer
    start: Integer | None = None
    stop: Integer | None = None


@dataclass
class ArrayState:
    ask: AskLaunch = lambda premise: None
    lengths: dict[Value, Slice] = field(default_factory=dict)  # by a slice's clamped length
    starts: dict[Value, list[Slice]] = field(default_factory=dict)  # by its clamped start
    arguments: dict[Buffer, View] = field(default_factory=dict)  # each whole tensor
    numbers: list[Buffer] = field(default_factory=list)  # of the tensors given for numbers
    uses: list[tuple[Op, Any]] = field(default_factory=list)  # markers, and what is read there
    counts_repeats: bool = False  # within `np.add.at`: an update counts each repeat of an index
