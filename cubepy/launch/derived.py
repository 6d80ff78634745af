"""Generates the Python with which a launch computes the formulas of `ir.formulas` on the host.

The fast lines use Python's own arithmetic. They raise where that could differ from the IR's:

    try:
        h0 = v1 - v2
        h1 = h0 if -3.4e38 < h0 < 3.4e38 else overflow()
    except (ArithmeticError, ValueError):
        h1 = evaluate(formula_h1, (v0, v1, v2))
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.ir import formulas
from cubepy.ir.facts import Formula, Slot
from cubepy.ir.types import f32, f64

_CHEAP_LINES = 8  # each takes some 25 ns


class Derived:
    def __init__(self, slots: Sequence[Slot], at: Sequence[str]) -> None:
        """`at` has the variable of each run-time argument."""
        self.names: dict[str, Any] = formulas.NAMES | {"evaluate": formulas.evaluate}
        self._at = at
        self._computed: dict[str, str] = {}  # the variable of each expression
        self.variables = {slot: self._spell(slot.formula) for slot in slots if slot.formula}

    def lines(self) -> list[str]:
        if not self.variables:
            return []
        arguments = "".join(f"{v}, " for v in self._at)
        lines = [
            "try:",
            *(f"    {variable} = {text}" for text, variable in self._computed.items()),
            "except (ArithmeticError, ValueError):",
            *(f"    {v} = evaluate(formula_{v}, ({arguments}))" for v in self.variables.values()),
        ]
        return lines if len(self._computed) <= _CHEAP_LINES else self._remembering(lines)

    def _remembering(self, lines: list[str]) -> list[str]:
        """Skips the lines for the last launch's arguments. It uses `is`, since 0.0 == -0.0."""
        steps = (step for slot in self.variables for step in slot.formula)
        read = sorted({self._at[step[2]] for step in steps if step[0] == "argument"})
        results = list(self.variables.values())
        self.names["last_derived"] = [(None,) * (len(read) + len(results))]
        return [
            f"{', '.join([*(f'last_{v}' for v in read), *results])}, = last_derived[0]",
            f"if {' or '.join(f'{v} is not last_{v}' for v in read) or f'{results[0]} is None'}:",
            *(f"    {line}" for line in lines),
            f"    last_derived[0] = {', '.join([*read, *results])},",
        ]

    def _spell(self, formula: Formula) -> str:
        values: list[str] = []
        for step in formula:
            name, dtype, *operands = step
            is_last = len(values) == len(formula) - 1
            if name == "constant":
                value = formulas.constant(step)
                is_literal = isinstance(value, int) or math.isfinite(value)
                values.append(f"({value!r})" if is_literal else f"float('{value!r}')")
            elif name == "argument":
                v = self._at[operands[0]]
                values.append(self._let(formulas.ROUNDED_TO_F32.format(v)) if dtype is f32 else v)
            else:
                source = formula[operands[-1]][1]
                text = formulas.spelling(name, source, dtype)
                if is_last and (source, dtype) == (f64, f32):
                    text = formulas.WITHIN_F32
                assert text is not None
                text = text.format(*(values[n] for n in operands))
                values.append(text if text.isidentifier() and not is_last else self._let(text))
        self.names[f"formula_{values[-1]}"] = formula
        return values[-1]

    def _let(self, text: str) -> str:
        return self._computed.setdefault(text, f"h{len(self._computed)}")
