"""Expands `tie_slope`, by which the rules of `svd` and `eigh` find limits where values repeat.

Such a rule divides a sum of cotangents, `top`, by the gap between two values. For a function such
as `u * f(s) @ vh` both are 0 at a tie, and the quotient is `d top / d gap`, by l'Hôpital's rule.
That derivative runs through the user's code and its adjoint, so it is taken here, in forward mode,
once the adjoint is complete.

It is the whole answer only if that code does not depend on which vectors were chosen for the tied
values. Then `top` is 0 whatever else the code reads, so a *probe* changes all that, and sees.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from cubepy.autodiff import rules
from cubepy.autodiff.activity import Node, reached
from cubepy.autodiff.forward import Forward
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Function, Op, Region, Value, const, merged_values
from cubepy.ir.ops import is_pure
from cubepy.ir.types import BOOL

# The kinds of `tie_slope`, in the order of their expansion. A `second` is that of a `first`.
_KINDS = ("probe", "first", "second")
_UNCHANGED = frozenset(["stop_gradient", "rule_input", "custom_rule"])


def expand_limits(function: Function) -> Function:
    """The last decomposition comes first, so that no other one's slopes are differentiated."""
    slopes = [op for op in function.walk() if op.name == "tie_slope"]
    for tag in dict.fromkeys(op.attrs["tag"] for op in reversed(slopes)):
        for kind in _KINDS:
            function = _Slopes(function, tag, kind).run()
    return function


def _carried_by(op: Op) -> list[tuple[Value, Value]]:
    """Each operand that a result is a known function of, with that result."""
    if op.regions:
        return [(x, merged) for merged, sources in merged_values(op) for x in sources]
    if op.name in _UNCHANGED:
        return [] if "tag" in op.attrs else list(zip(op.args, op.results, strict=False))
    is_known = op.name in rules.RULES or op.name in rules.STEPS or op.name == "select"
    operands = op.args if is_known else op.args[: op.name in rules.IDENTITIES]
    return [(x, op.result) for x in operands]


class _Slopes(Forward):
    def __init__(self, function: Function, tag: object, kind: str) -> None:
        self.tag, self.kind = tag, kind
        later, earlier = defaultdict[Node, list[Node]](list), defaultdict[Node, list[Node]](list)
        sources, wanted = list[Node](), list[Node]()
        for op in function.walk():
            for x, result in _carried_by(op):
                if x.type.is_float and result.type.is_float:
                    later[x].append(result)
                    earlier[result].append(x)
            # A choice such as `2 if s > 1 else 3` is no input: it follows from the values.
            if (
                kind == "probe"
                and is_pure(op)
                and BOOL in (x.type for x in (*op.args, *op.results))
            ):
                for x in op.args:
                    later[x].append(op.result)
            if self._is_asked(op):
                wanted += op.args
            elif op.name == "custom_rule" and op.attrs.get("tag") is tag:
                sources += op.results if kind == "probe" else _values_of(op, op.results)
        b = Builder(Region([x.type for x in function.body.params]))
        super().__init__(function, b, reached(later, sources) & reached(earlier, wanted))
        self._factors: dict[Value, float] = {}

    def _is_asked(self, op: Op) -> bool:
        return op.name == "tie_slope" and op.attrs == {"tag": self.tag, "kind": self.kind}

    def tangent(self, value: Value) -> Value:
        if self.kind != "probe" or value in self.active or not value.id:
            return super().tangent(value)
        # Each input changes by a factor of its own, which no simple sum of the others matches.
        factor = self._factors.setdefault(value, 1 + math.sqrt(len(self._factors) + 1.1) * 97 % 1)
        return self.b.op(
            "mul", self.b.cast(self.get(value), rules.working_type(value.type)), factor
        )

    def visit(self, op: Op) -> Sequence[Value]:
        if self._is_asked(op):
            return [self.tangent(op.args[0])]
        if not op.regions and self.active.isdisjoint(op.results):
            return self.copy(op)
        is_step = op.name in rules.STEPS or (op.name == "cast" and not op.args[0].type.is_float)
        if op.name not in _UNCHANGED and not is_step:
            return super().visit(op)
        results = self.copy(op)
        if "tag" in op.attrs and self.kind != "probe":
            steps = self._steps(_values_of(op, results))
            self.tangents.update(zip(_values_of(op, op.results), steps, strict=True))
        for x, result in _carried_by(op) if op.name in _UNCHANGED else ():
            if result in self.active:
                self.tangents[result] = self.tangent(x)
        return results

    def _steps(self, values: Sequence[Value]) -> list[Value]:
        """They change every gap and sum of two values. The last is the largest value, or else 1."""
        b, scale = self.b, self.b.op("abs", values[0])
        scale = b.op("max", scale, b.op("abs", values[-1]))  # the values are sorted
        scale = b.op("select", b.op("eq", scale, 0), const(scale.type, 1), scale)
        return [b.op("mul", scale, len(values) - n) for n in range(len(values))]


def _values_of(rule: Op, results: Sequence[Value]) -> Sequence[Value]:
    return [results[n] for n in rule.attrs["values"]]
