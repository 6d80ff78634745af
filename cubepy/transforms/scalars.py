"""Decides where the 64-bit arithmetic on a kernel's `float` arguments is done.

A launch does it on the host, once, so that the device needs no f64:

    d: f64 = sub (param t), (param t0)
    r: f32 = cast d                         ->      r: f32 = param {f32(t - t0)}

An export does it on the device, and so takes those arguments as f64.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from cubepy.ir import formulas
from cubepy.ir.facts import Formula, Slot
from cubepy.ir.nodes import Const, Function, Op, Value
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import carrier, f64
from cubepy.transforms.dead_code import remove_dead_code

# Past either limit the host would hold up the launch, so the device does it all.
MOST_OPERATIONS = 32
MOST_NUMBERS = 16

Step = tuple[str, Sequence[Value]]


def place_scalar_arithmetic(function: Function, target: Target) -> Function:
    if not any(value.type is f64 for op in function.walk() for value in op.results):
        return function
    return (_with_one_width if target.has("export") else _on_host)(function)


def _with_one_width(function: Function) -> Function:
    """Another host passes each argument once: as an f64, if anything reads it so."""
    read = [op.attrs["slot"] for op in function.walk() if op.name == "param"]
    wide = {slot.position: slot for slot in read if slot.type is f64}

    class Widener(Rewriter):
        def visit(self, op: Op) -> Sequence[Value]:
            if op.name == "param" and (slot := wide.get(op.attrs["slot"].position)):
                return [self.b.cast(self.b.param(slot), op.result.type)]
            return self.copy(op)

    scalars = [wide.get(slot.position, slot) for slot in function.scalars]
    return dataclasses.replace(Widener(function).run(), scalars=scalars)


def _on_host(function: Function) -> Function:
    steps = _host_steps(function)
    derived: list[Value] = []

    class Hoister(Rewriter):
        def visit(self, op: Op) -> Sequence[Value]:
            return list(map(self._passed, op.results, self.copy(op)))

        def _passed(self, old: Value, new: Value) -> Value:
            name, operands = steps.get(old, ("argument", ()))
            if name == "argument" or all(x.type is not f64 for x in (old, *operands)):
                return new
            derived.append(old)
            slot = Slot("derived", carrier(old.type), axis=len(derived) - 1)
            return self.b.cast(self.b.param(slot), old.type)

    # Every such value becomes a parameter, and those that the device still reads get a formula.
    hoisted = remove_dead_code(Hoister(function).run())
    params = [op for op in hoisted.walk() if op.name == "param"]
    params = [op for op in params if op.attrs["slot"].kind == "derived"]
    if len(params) > MOST_NUMBERS:
        return function
    operations: set[Value] = set()
    for op in params:
        needed = _needed_for(derived[op.attrs["slot"].axis], steps)
        operations.update(x for x in needed if x in steps and steps[x][0] != "argument")
        if len(operations) > MOST_OPERATIONS:
            return function
        op.attrs = {"slot": Slot("derived", op.result.type, formula=_formula(needed, steps))}
    return hoisted


def _host_steps(function: Function) -> dict[Value, Step]:
    """How the host would work out each value that it can."""
    steps: dict[Value, Step] = {}

    def offer(value: Value, name: str, operands: Sequence[Value]) -> None:
        known = all(x in steps or isinstance(x, Const) for x in operands)
        if operands and known and formulas.spelling(name, operands[-1].type, value.type):
            steps[value] = name, operands

    def survey(ops: Sequence[Op]) -> None:
        for op in ops:
            for region in op.regions:
                survey(region.ops)
            if op.name == "param" and op.attrs["slot"].kind == "scalar":
                steps[op.result] = "argument", ()
            elif op.name == "if":
                for n, result in enumerate(op.results):
                    offer(result, "select", [*op.args, *(arm.yields[n] for arm in op.regions)])
            elif len(op.results) == 1:
                offer(op.result, op.name, op.args)

    survey(function.body.ops)
    return steps


def _needed_for(value: Value, steps: dict[Value, Step]) -> list[Value]:
    """It and all that it is made of, each after its operands."""
    found, pending = {value: None}, [value]
    for each in pending:
        fresh = [x for x in steps.get(each, ("", ()))[1] if x not in found]
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return sorted(found, key=lambda x: x.id)


def _formula(needed: list[Value], steps: dict[Value, Step]) -> Formula:
    places = {value: n for n, value in enumerate(needed)}

    def step(value: Value) -> tuple[Any, ...]:
        if isinstance(value, Const):
            return (
                "constant",
                value.type,
                repr(value.value if value.type.is_float else +value.value),
            )
        name, operands = steps[value]
        if name == "argument" and value.op:
            return name, value.type, value.op.attrs["slot"].position
        return name, value.type, *(places[x] for x in operands)

    return tuple(map(step, needed))
