"""Runs the compiler's stages in order. A `Request` goes in, and a `Compiled` comes out.

`driver` calls the frontend and the disk cache; `pipeline` lists the passes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from cubepy.codegen.abi import Program
from cubepy.ir.facts import Argument, Grid, Slot
from cubepy.ir.schedules import Size

if TYPE_CHECKING:
    from cubepy.autodiff.derived import Derived
    from cubepy.frontend.core.guards import Guards
    from cubepy.ir.nodes import Function
    from cubepy.ir.notes import Note
    from cubepy.ir.target import Target
    from cubepy.ir.updates import Premise, PremiseTest
    from cubepy.lang.function import CubeFunction


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `@cube`."""

    print_ir: bool = False
    optimize: bool = True
    reassociate: bool = False
    fast_math: bool = False
    schedule: int = 0  # which of the cost model's best schedules to use; only `@autotune` sets it


@dataclasses.dataclass(frozen=True)
class Request:
    """All that a compilation depends on, but for the globals that the kernel reads."""

    kernel: CubeFunction
    options: Options
    arguments: tuple[Argument, ...]
    bound: dict[Any, Any]  # type variables
    grid: Grid
    target: Target
    checked: bool
    sizes: tuple[tuple[Slot, Size], ...] = ()  # those of the launch that bear on its schedule
    # Answers questions about the launch at hand. An export has none.
    holds: PremiseTest | None = dataclasses.field(default=None, compare=False)
    derived: Derived | None = None  # code made from the kernel's, to compile in its place
    # For what others work out from this request, and want to live as long as it does.
    memo: dict[str, Any] = dataclasses.field(default_factory=dict, init=False, compare=False)


class Compiled(NamedTuple):
    program: Program
    guards: Guards
    notes: list[Note]  # which rewrites fired, and why the others did not
    final_ir: Callable[[], Function]  # for a program from the cache, this compiles it again
    premises: Mapping[Premise, bool] = {}  # it suits only the launches that give these answers

    @property
    def function(self) -> Function:
        """As the back end got it."""
        return self.final_ir()
