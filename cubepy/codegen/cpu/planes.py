"""Emits plane operations, such as shuffles and reductions, over the active SIMD lanes."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.analysis.reductions import identity
from cubepy.codegen.cpu.simd import Mask, Simd
from cubepy.codegen.llvm.writer import number_text, type_text
from cubepy.ir.nodes import Const, Op, Value
from cubepy.ir.ops import OPS
from cubepy.ir.types import BOOL, DType, i32, unsigned
from cubepy.support.arithmetic import floor_log2


class SimdPlanes(Simd):
    def combine(self, kind: str, dtype: DType, a: str, b: str, lanes: int = 0) -> str:
        if not (dtype.is_float and kind in ("min", "max")):
            return self.arithmetic(kind, dtype, dtype, [a, b], lanes)
        wins = self.arithmetic("lt", dtype, BOOL, [a, b] if kind == "min" else [b, a], lanes)
        is_nan = self.arithmetic("ne", dtype, BOOL, [a, a], lanes)
        keep = self.arithmetic("or", BOOL, BOOL, [wins, is_nan], lanes)
        return self.arithmetic("select", dtype, dtype, [keep, a, b], lanes)

    def padded(self, kind: str, dtype: DType, vector: str, mask: Mask) -> str:
        """With the identity in the lanes that are off."""
        neutral = number_text(dtype, identity(kind, dtype).value, self.width)
        return self.blend(dtype, mask, vector, neutral)

    def reduce(self, kind: str, dtype: DType, vector: str) -> str:
        """All the lanes, by halves."""
        size = self.width
        while half := size // 2:
            low, high = (
                self.shuffle(dtype, size, vector, "poison", range(start, start + half))
                for start in (0, half)
            )
            vector, size = self.combine(kind, dtype, low, high, half), half
        return self.let(f"extractelement {type_text(dtype, 1)} {vector}, i32 0")

    def _plane_reduce(self, op: Op) -> None:
        (value,), kind = op.args, op.attrs["kind"]
        if value.type is not BOOL:
            vector = self.padded(kind, value.type, self.vector(value), self.mask)
            self.values[op.result] = self.reduce(kind, value.type, vector)
        elif kind in ("or", "max", "add"):
            self.values[op.result] = self.any(self.mask_with(value))
        else:
            failing = self.arithmetic("not", BOOL, BOOL, [self.vector(value)], self.width)
            some = self.any(self.both(self.mask, failing))
            self.values[op.result] = self.arithmetic("not", BOOL, BOOL, [some])

    def _plane_scan(self, op: Op) -> None:
        dtype, kind, width = op.result.type, op.attrs["kind"], self.width

        def shifted(vector: str, distance: int, fill: float) -> str:
            picks = [n - distance if n >= distance else width for n in range(width)]
            return self.shuffle(dtype, width, vector, number_text(dtype, fill, width), picks)

        neutral = identity(kind, dtype).value
        vector = self.padded(kind, dtype, self.vector(op.args[0]), self.mask)
        if not op.attrs["inclusive"]:
            vector = shifted(vector, 1, abs(neutral))  # an empty sum is +0
        for step in range(floor_log2(width)):
            vector = self.combine(kind, dtype, shifted(vector, 1 << step, neutral), vector, width)
        self.values[op.result] = vector

    def _known_lanes(self, value: Value, depth: int = 8) -> Any:
        """Each lane's integer, if it follows from the lane's number alone. Else None."""
        if isinstance(value, Const):
            return np.full(self.width, value.type(value.value))
        if (op := value.op) is None or not depth or not value.type.is_integer:
            return None
        if op.name == "register" and op.attrs["kind"] == "lane":
            return np.arange(self.width, dtype=np.int32)
        if not (info := OPS[op.name]).evaluate or not info.exact:
            return None
        args = [self._known_lanes(arg, depth - 1) for arg in op.args]
        if any(arg is None for arg in args):
            return None
        with np.errstate(all="ignore"):
            return info.evaluate(*[value.type] * info.is_told_result, *args)

    def _plane_shuffle(self, op: Op) -> None:
        (value, lane), width = op.args, self.width
        if self.lanes.uniform(value):
            self.values[op.result] = self.get(value)
        elif self.lanes.uniform(lane):
            source = self.let(f"and i32 {self.get(lane)}, {width - 1}")
            self.values[op.result] = self.in_lane(value, source)
        elif (picks := self._known_lanes(lane)) is not None:
            vector, order = self.vector(value), (picks % width).tolist()
            self.values[op.result] = self.shuffle(value.type, width, vector, "poison", order)
        else:  # LLVM makes one permutation of this
            last = number_text(i32, width - 1, width)
            sources = self.arithmetic("and", i32, i32, [self.vector(lane), last], width)
            vector, kind, result = self.vector(value), self.kind(op.result), "poison"
            for n in range(width):
                item = self.extract(value.type, vector, self.extract(i32, sources, str(n)))
                result = self.let(
                    f"insertelement {kind} {result}, {type_text(value.type)} {item}, i32 {n}"
                )
            self.values[op.result] = result

    def _plane_ballot(self, op: Op) -> None:
        bits = self.bits(self.mask_with(op.args[0]))
        self.values[op.result] = self.arithmetic(
            "cast", BOOL if self.width == 1 else unsigned(self.width), op.result.type, [bits]
        )
