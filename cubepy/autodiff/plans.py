"""Chooses, from the numbers of one launch, the kernels that make up its adjoint.

    main        all that is each unit's own; it saves in `scratch` what the gathers cannot recompute
    gathers     one for each shadow to which several units would add
    clearing    zeroes the shadows of what was overwritten, once the gathers have read them

Where one of them is sure to write every item of a new shadow, that need not be cleared or read.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from cubepy.analysis.uses import depending_on
from cubepy.autodiff.accesses import Access, Accesses, NotLinear, Numbers, footprint, paths
from cubepy.autodiff.derived import Derived, Extra, Part
from cubepy.autodiff.gathers import Scatter, Transposed, gather
from cubepy.autodiff.liveness import prune
from cubepy.autodiff.logs import unit_count, unit_number
from cubepy.autodiff.marks import strip_marks
from cubepy.autodiff.replay import Replay, is_repeatable
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import evaluate
from cubepy.ir.facts import Slot, TensorArgument
from cubepy.ir.nodes import Buffer, Function, Op, Region, Value, merged_values, undefined
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import BOOL, f32, f64, i32

# A gather has a grid of its own, so it is told the original's as arguments.
GRID_NUMBERS = tuple((kind, axis) for kind in ("extent", "count") for axis in range(3))


class Plan(NamedTuple):
    # Each with its extent, or with None for the original's launch.
    kernels: list[tuple[Derived, tuple[int, ...] | None]]
    unset: frozenset[Part]  # new shadows that need not be cleared
    scratch: int  # items


class Planner:
    """For one adjoint, as `Reverse` made it."""

    def __init__(self, draft: Derived, summed: Mapping[Buffer, Part]) -> None:
        """`summed` are the shadows that it only adds to."""
        self.draft, self.function, self.summed = draft, draft.function, summed
        self._accesses = Accesses(self.function)
        self.sums = {x: self._accesses.of(x) if not draft.is_guarded else None for x in summed}
        self.scatters: dict[Buffer, tuple[Scatter, list[Value]]] = {}
        for shadow, accesses in self.sums.items():
            tensor = draft.original[summed[shadow].position]
            with contextlib.suppress(NotLinear):
                if accesses and isinstance(tensor, TensorArgument):
                    scatter = Scatter(accesses, tensor, self._accesses.axes)
                    self.scatters[shadow] = scatter, self._to_save(accesses)
        self._kernels = functools.cache(self._make)

    @functools.cached_property
    def _survey(self) -> tuple[set[Value], set[Value], dict[Value, Sequence[Value]]]:
        """What a gather cannot recompute, what a unit has one of, and what makes each value."""
        seeds, single, inputs = list[Value](), set[Value](), dict[Value, Sequence[Value]]()
        for op, path in paths(self.function.body):
            if op.name == "loop" or not is_repeatable(op):
                seeds += [*op.results, *(x for body in op.regions for x in body.params[1:])]
            elif op.name == "if":
                inputs.update({x: [op.args[0], *sources] for x, sources in merged_values(op)})
            else:
                inputs.update(dict.fromkeys(op.results, op.args))
            if all(around.name != "loop" for around, _ in path):
                single.update(op.results)
        return depending_on(self.function.walk(), seeds), single, inputs

    def _to_save(self, accesses: list[Access]) -> list[Value]:
        """The values that the main kernel must hand to a gather."""
        costly, single, inputs = self._survey
        pending = [x.op.args[2] for x in accesses]
        pending += [op.args[0] for x in accesses for op, _ in x.path if op.name == "if"]
        found, seen = [], set()
        for value in pending:
            if value not in costly or value in seen:
                continue
            seen.add(value)
            if value in single and (value.type.is_float or value.type is BOOL):
                found.append(value)
            elif value in inputs:
                pending += inputs[value]
            else:
                raise NotLinear
        return found

    def plan(self, numbers: Numbers, new: Mapping[Part, int], distinct: Container[int]) -> Plan:
        """`new` has the size of each shadow that is still zero, and that one tensor fills.

        `distinct` are the positions of the tensors whose items all have addresses of their own.
        """
        gathers, first = dict[Hashable, list[tuple[Buffer, Any]]](), set()
        for shadow, part in self.summed.items():
            is_possible = shadow in self.scatters and part.position in distinct
            if steps := is_possible and self.scatters[shadow][0].plan(numbers):
                scatter = self.scatters[shadow][0]
                shape = tuple(evaluate(size, numbers) for size in scatter.shape)
                loops = {frozenset(x for step in each for x, _ in step.digits) for each in steps}
                gathers.setdefault((shape, frozenset(loops)), []).append((shadow, steps))
            if part in new and (
                steps or footprint(self.sums[shadow], numbers).covered == new[part]
            ):
                first.add(shadow)
        kernels, saved = self._kernels(tuple(map(tuple, gathers.values())), frozenset(first))
        return Plan(
            [(x, scatter.extent(numbers) if scatter else None) for x, scatter in kernels],
            frozenset(self.summed[shadow] for shadow in first),
            saved and saved * evaluate(unit_count(self.function), numbers),
        )

    def _make(
        self, gathers: tuple[tuple[tuple[Buffer, Any], ...], ...], first: frozenset[Buffer]
    ) -> tuple[list[tuple[Derived, Scatter | None]], int]:
        draft, function = self.draft, self.function
        moved = [shadow for group in gathers for shadow, _ in group]
        saved = list(dict.fromkeys(x for shadow in moved for x in self.scatters[shadow][1]))
        dtype = f64 if any(x.type is f64 for x in saved) else f32
        position = len(draft.original) + len(draft.extras)
        scratch = _Scratch(Buffer("scratch", "global", dtype, argument=position), saved, function)
        extras = (*draft.extras, Extra("scratch", Part(-1, dtype)))

        def derived(made: Function, suffix: str, **changes: Any) -> Derived:
            made = dataclasses.replace(strip_marks(prune(made)), name=function.name + suffix)
            return dataclasses.replace(
                dataclasses.replace(draft, function=made, extras=extras), **changes
            )

        found: list[tuple[Derived, Scatter | None]]
        found = [(derived(_Main(function, scratch, moved, first).run(), ""), None)]
        for group in gathers:
            targets = [Transposed(self.scatters[x][0], steps, x in first) for x, steps in group]
            body = gather(function, targets, self._accesses.axes, scratch.load)
            scatter = targets[0].scatter
            made = _GridAsArguments(dataclasses.replace(function, body=body), position + 1).run()
            numbers = (Extra("numbers"),)
            suffix = "".join(f"_{x.scatter.tensor.name}" for x in targets)
            found.append(
                (derived(made, suffix, extras=extras + numbers, has_own_grid=True), scatter)
            )
        if gathers:
            found.append((derived(_Clearing(function).run(), "_clearing"), None))
        return [(x, scatter) for x, scatter in found if x.written], len(saved)


class _Scratch(NamedTuple):
    buffer: Buffer
    values: list[Value]
    function: Function

    def place(self, b: Builder, value: Value, absolute: Callable[[int], Value]) -> Value:
        units, unit = unit_number(b, self.function, absolute)
        return b.op("add", b.op("mul", units, self.values.index(value)), unit)

    def load(self, b: Builder, value: Value, absolute: Callable[[int], Value]) -> Value | None:
        if value not in self.values:
            return None
        dtype: Any = self.buffer.item
        return b.cast(b.load(self.buffer, dtype, self.place(b, value, absolute)), value.type)


def _is_clearing(op: Op) -> bool:
    return op.name == "store" and op.buffer.space == "global"


class _Main(Rewriter):
    def __init__(
        self, function: Function, scratch: _Scratch, moved: list[Buffer], first: frozenset[Buffer]
    ) -> None:
        super().__init__(function)
        self.scratch, self.moved, self.first = scratch, moved, first

    def visit(self, op: Op) -> Sequence[Value]:
        b, buffer = self.b, op.attrs.get("buffer")
        if self.moved and _is_clearing(op):
            return []
        if buffer in self.moved or buffer in self.first:
            if buffer not in self.moved:
                b.emit("store", self.args(op), buffer=buffer)
            return [undefined(op.result.type)]
        results = self.copy(op)
        for old, new in zip(op.results, results, strict=True):
            if old in self.scratch.values:
                position = functools.partial(b.position, self.function.grid, "absolute")
                dtype: Any = self.scratch.buffer.item
                b.store(
                    self.scratch.buffer, self.scratch.place(b, old, position), b.cast(new, dtype)
                )
        return results


class _Clearing(Replay):
    def visit(self, op: Op) -> Sequence[Value]:
        return self.copy(op) if _is_clearing(op) else super().visit(op)


class _GridAsArguments(Rewriter):
    def __init__(self, function: Function, first: int) -> None:
        super().__init__(function, Builder(Region()))
        self.first = first

    def visit(self, op: Op) -> Sequence[Value]:
        slot = op.attrs["slot"] if op.name == "param" else None
        if slot and (slot.kind, slot.axis) in GRID_NUMBERS:
            position = self.first + GRID_NUMBERS.index((slot.kind, slot.axis))
            return [self.b.cast(self.b.param(Slot("scalar", i32, position)), slot.type)]
        return self.copy(op)
