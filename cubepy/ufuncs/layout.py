"""Turns broadcast operands into as few loops as will do.

    (8, 16, 32, 32) + (16, 1, 1)    ->      loops of 8, 16 and 1024; the second has only the middle

Strides count items. An operand's stride is 0 along an axis that it is broadcast along.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
_NARROWEST_ROW, _WIDEST_ROW = 64, 4096


class Form(NamedTuple):
    shape: Shape
    strides: Shape

    def reach(self) -> tuple[int, int]:
        """The first item that it touches, and one past the last, counted from item 0."""
        ends = [(n - 1) * stride for n, stride in zip(*self, strict=True)]
        return (
            (0, 0)
            if 0 in self.shape
            else (sum(min(x, 0) for x in ends), sum(max(x, 0) for x in ends) + 1)
        )


class Access(NamedTuple):
    """How the kernel sees one operand."""

    form: Form | None  # of the view to pass; None to pass the operand itself
    loops: tuple[int, ...]  # the loop that indexes each of its axes
    is_flat: bool  # it is passed as an `Array`


def stretched(form: Form, shape: Shape) -> Shape:
    """Its strides when it is broadcast to the shape."""
    own = tuple(stride * (n > 1) for n, stride in zip(*form, strict=True))
    return (0,) * (len(shape) - len(own)) + own


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Those of a new array whose axes lie in memory in this order, outermost first."""
    pitches = {axis: math.prod(shape[n] for n in order[k + 1 :]) for k, axis in enumerate(order)}
    return tuple(pitches[axis] for axis in range(len(shape)))


def memory_order(shape: Shape, forms: Sequence[Form]) -> list[int]:
    """The order of the axes that all the operands agree on, as NumPy's "K"; else row-major."""
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    rows = [stretched(form, shape) for form in forms]
    if not (whole := [row for row in rows if all(row[axis] for axis in axes)]):
        return list(range(len(shape)))
    order = sorted(axes, key=lambda axis: -abs(whole[0][axis]))
    for row in rows:
        steps = [abs(row[axis]) for axis in order if row[axis]]
        if steps != sorted(steps, reverse=True):
            order = axes
    places = iter(order)
    return [next(places) if n > 1 else axis for axis, n in enumerate(shape)]


def loops_for(
    shape: Shape, order: Sequence[int], forms: Sequence[Form]
) -> tuple[Shape, list[Access]]:
    """The length of each loop, outermost first, and each operand's access."""
    rows = [stretched(form, shape) for form in forms]
    loops: list[tuple[int, list[int]]] = []
    for axis in (axis for axis in order if shape[axis] > 1):
        n, steps = shape[axis], [row[axis] for row in rows]
        if loops and loops[-1][1] == [n * step for step in steps]:
            n *= loops.pop()[0]
        loops.append((n, steps))
    if len(loops) == 1 and not {0, 1}.issuperset(loops[0][1]):
        # The scheduler compiles for a launch's strides only if it has more than one axis.
        (n, steps), width = loops[0], math.gcd(loops[0][0], _WIDEST_ROW)
        if n > width >= _NARROWEST_ROW:
            loops = [(n // width, [width * step for step in steps]), (width, steps)]
    accesses = []
    for k, form in enumerate(forms):
        used = tuple(loop for loop, (_, steps) in enumerate(loops) if steps[k])
        seen = Form(tuple(loops[n][0] for n in used), tuple(loops[n][1][k] for n in used))
        dense = Form(form.shape, dense_strides(form.shape, range(len(form.shape))))
        is_row = seen.strides in ((), (1,)) and math.prod(seen.shape) == math.prod(form.shape)
        is_flat = is_row and stretched(form, shape) == stretched(dense, shape)
        accesses.append(Access(None if is_flat or seen == form else seen, used, is_flat))
    return tuple(n for n, _ in loops), accesses
