"""The back end of the `debug` client, whose program is the IR itself."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from cubepy.codegen.abi import Program, plan_launch
from cubepy.ir.facts import Slot
from cubepy.ir.nodes import Function, Op
from cubepy.ir.printer import print_function
from cubepy.ir.reports import Reports
from cubepy.ir.target import Target
from cubepy.ir.types import f64, i64

EXTENT = tuple(Slot("extent", i64, axis=axis) for axis in range(3))
# For some f64 operands, NumPy's and Python's versions are less accurate than cubepy promises.
_INACCURATE = ("cbrt", "sin", "cos", "tan", "gamma", "lgamma")


@dataclass(frozen=True)
class InterpretedProgram(Program):
    function: Function
    namespace: dict[str, Any]  # the kernel's globals, for the debugger


def is_legal(target: Target, op: Op) -> bool:
    """False for what the interpreter should not give to NumPy: `stdlib` supplies those."""
    return op.name not in _INACCURATE or op.result.type is not f64


def interpreted(function: Function, target: Target, namespace: dict[str, Any]) -> Program:
    plan = plan_launch(function, target, Reports((), ()), EXTENT)
    plan = replace(plan, grid=replace(plan.grid, folded=False))
    return InterpretedProgram(plan, b"", lambda: print_function(function), function, namespace)


def drop_optional_checks(function: Function) -> None:
    """Removes the checks of divisions and `assert`s, in place, for an unchecked launch.

    The `debug` client always compiles with checks, so that it can report an index out of bounds.
    But on every client an unchecked division by zero gives 0, and an unchecked `assert` is skipped.
    """
    for region in [function.body, *(region for op in function.walk() for region in op.regions)]:
        region.ops = [
            op
            for op in region.ops
            if op.name != "check" or op.attrs["fault"].kind not in ("division", "assert")
        ]
