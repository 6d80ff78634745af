"""Plane operations as subgroup instructions."""

from __future__ import annotations

from cubepy.codegen.spirv.memory import SUBGROUP, Memory
from cubepy.codegen.spirv.module import Id, Operand
from cubepy.ir.nodes import Op
from cubepy.ir.types import BOOL, DType, u32


class Planes(Memory):
    def _subgroup(self, capability: str, name: str, kind: DType | Id, *operands: Operand) -> Id:
        self.module.require("GroupNonUniform" + capability)
        return self.let("GroupNonUniform" + name, kind, self.number(u32, SUBGROUP), *operands)

    def _plane_reduce(self, op: Op) -> None:
        dtype, kind, value = op.result.type, op.attrs["kind"], self.operand(op.args[0])
        if dtype is BOOL:
            self.values[op.result] = self._subgroup(
                "Vote", "All" if kind == "and" else "Any", BOOL, value
            )
            return
        family = (
            "F"
            if dtype.is_float
            else "I"
            if kind in ("add", "mul")
            else "S"
            if dtype.is_signed
            else "U"
        )
        form = {None: "Reduce", True: "InclusiveScan", False: "ExclusiveScan"}[
            op.attrs.get("inclusive")
        ]
        self.values[op.result] = self._subgroup(
            "Arithmetic", family + kind.title(), dtype, form, value
        )

    _plane_scan = _plane_reduce

    def _plane_shuffle(self, op: Op) -> None:
        value, lane = op.args
        source = self.let("Bitcast", u32, self.operand(lane))
        self.values[op.result] = self._subgroup(
            "Shuffle", "Shuffle", value.type, self.operand(value), source
        )

    def _plane_ballot(self, op: Op) -> None:
        dtype = op.result.type
        words = self._subgroup(
            "Ballot", "Ballot", self.module.vector(u32, 4), self.operand(op.args[0])
        )
        bits, high = (
            self.convert(u32, dtype, self.let("CompositeExtract", u32, words, n))
            for n in (op.attrs.get("word", 0), 1)
        )
        if dtype.bits == 64:
            bits = self.let(
                "BitwiseOr",
                dtype,
                bits,
                self.let("ShiftLeftLogical", dtype, high, self.number(u32, 32)),
            )
        self.values[op.result] = bits
