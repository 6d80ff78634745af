"""Lets the host find out whether the driver will run a kernel's cubes at all.

    body        ->        if trial[0] == 0: body
                          else: trial[1] = 1

Metal skips a launch, and reports nothing, if a cube needs more registers than a core has. Only its
compiler knows how many that is. So the host first launches one cube with `trial[0]` set, and looks
for the answer in `trial[1]`. In every other launch the buffer holds zeros.
"""

from __future__ import annotations

from cubepy.ir.facts import THREADS
from cubepy.ir.nodes import Buffer, Function, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i32, u32


def allow_trial_launch(function: Function) -> Function:
    """Cubes of up to `THREADS` units fit, however many registers each unit takes."""
    if function.grid.units <= THREADS:
        return function
    trial = Buffer("trial", "global", u32, 2, alignment=4, written=True)

    class Wrapper(Rewriter):
        def body(self) -> list[Value]:
            b = self.b
            is_real = b.op("eq", b.load(trial, u32, const(i32, 0)), 0)
            return b.if_(
                is_real, super().body, lambda: b.store(trial, const(i32, 1), const(u32, 1))
            )

    return Wrapper(function).run().with_buffers(trial)
