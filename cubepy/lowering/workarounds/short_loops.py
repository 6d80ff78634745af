"""Unrolls short loops of constant count, where asking the driver to is not enough.

NVIDIA's Vulkan driver copies accumulators between registers at each trip of such a loop. The SPIR-V
emitter marks it `Unroll`, but naga drops that mark. A chain of minima is unrolled here too, so that
all its trips share one test for NaN.
"""

from __future__ import annotations

from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op
from cubepy.ir.target import Target
from cubepy.ir.types import f32
from cubepy.transforms.unrolling import unroll_fully

_MOST_OPERATIONS = 2400  # once unrolled
_MOST_COPIES = 16


def is_short(loop: Op) -> bool:
    """Whether its count is a constant, and it would be straight code of moderate length."""
    ops, trips = loop.regions[0].ops, 0 if loop.args[0] is UNBOUNDED else integer(loop.args[0])
    return 0 < (trips or 0) * len(ops) <= _MOST_OPERATIONS and not any(op.regions for op in ops)


def unroll_short_loops(function: Function, target: Target) -> Function:
    loops = {op for op in function.walk() if op.name == "loop" and _needs_copies(op, target)}
    return unroll_fully(function, loops) if loops else function


def _needs_copies(loop: Op, target: Target) -> bool:
    go_on, *carried = loop.regions[0].yields
    if go_on is not TRUE or not is_short(loop) or (integer(loop.args[0]) or 0) > _MOST_COPIES:
        return False
    floats = [x for x in carried if x.type is f32]
    return target.has("naga") or (
        bool(floats) and all(x.made_by("min") or x.made_by("max") for x in floats)
    )
