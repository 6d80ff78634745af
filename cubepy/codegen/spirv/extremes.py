"""`min` and `max` of f32, which give NaN if an operand is one. No instruction of SPIR-V does that.

    m = max (max a, b), c       ->      m = NaN if |a| + |b| + |c| is NaN else FMax (FMax a, b), c

A sum of magnitudes is NaN only if a term is. So a whole chain needs one test and one select.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.spirv.matrices import Matrices
from cubepy.codegen.spirv.module import Id
from cubepy.ir.nodes import Const, Function, Op, Value
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, f32, u32

_INFINITY = 0x7F800000


class _Chain(NamedTuple):
    extreme: Id  # anything, if a term is NaN
    total: Id | None  # of the magnitudes of the terms that may be NaN


class Extremes(Matrices):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(function, plan, target)
        self._chains: dict[Value, _Chain] = {}

    def _chain(self, value: Value) -> _Chain:
        if value in self._chains and self._uses[value] == 1:
            return self._chains[value]
        if isinstance(value, Const) and not math.isnan(value.value):
            return _Chain(self.get(value), None)
        return _Chain(self.get(value), self.arithmetic("abs", f32, f32, [self.get(value)]))

    def _min(self, op: Op) -> None:
        if op.result.type is not f32:
            return self.compute(op)
        chains, name = [*map(self._chain, op.args)], "F" + op.name.title()
        extreme = self.let("ExtInst", f32, self.glsl, name, *(chain.extreme for chain in chains))
        terms = [chain.total for chain in chains if chain.total]
        total = self.let("FAdd", f32, *terms) if len(terms) > 1 else next(iter(terms), None)
        self._chains[op.result] = _Chain(extreme, total)
        if total:
            extreme = self.let("Select", f32, self._is_nan(total), self._nan(), extreme)
        self.values[op.result] = extreme
        return None

    _max = _min

    def _fmin(self, op: Op) -> None:
        """`fmin` and `fmax` ignore a NaN operand, as `NMin` and `NMax` do."""
        name = "N" + op.name[1:].title()
        self.values[op.result] = self.let("ExtInst", f32, self.glsl, name, *map(self.get, op.args))

    _fmax = _fmin

    def _is_nan(self, magnitude: Id) -> Id:
        if self.target.has("obeys_controls"):
            return self.let("IsNan", BOOL, magnitude)
        limit = self._xor_unknown_zero(u32, self.number(u32, _INFINITY), for_branch=True)
        bits = self.let("Bitcast", u32, magnitude)  # it may be -0.0, if the driver drops an `abs`
        size = self.let("BitwiseAnd", u32, bits, self.number(u32, u32.max >> 1))
        return self.let("ULessThan", BOOL, limit, size)

    def _nan(self) -> Id:
        """Opaque, unless the driver knows that there are NaNs."""
        nan = self.number(f32, math.nan)
        return nan if self.target.has("obeys_controls") else self._xor_unknown_zero(f32, nan)
