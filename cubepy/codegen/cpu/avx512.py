"""Arithmetic for which AVX-512 has a quicker form than LLVM finds."""

from __future__ import annotations

from cubepy.codegen.cpu.simd import Simd
from cubepy.codegen.llvm.writer import number_text, type_text
from cubepy.ir.nodes import Op
from cubepy.ir.types import BOOL, f32

_FEATURES = frozenset(["avx512f", "avx512bw", "avx512dq"])
_REGISTER = 16  # lanes of f32
_MASK_NAMES = {16: "w", 32: "d", 64: "q"}  # by lanes


class SimdAvx512(Simd):
    def compute(self, op: Op) -> None:
        if op.name == "rsqrt":
            lanes = self.width * self.varies(op.result)
            self.values[op.result] = self._inverse_root(
                self.as_held_by(op.result, op.args[0]), lanes
            )
        elif self._skips_update(op):
            skips, old, new = map(self.vector, op.args)
            self.values[op.result] = self.blend(op.result.type, self._inverted(skips), new, old)
        else:
            super().compute(op)

    def _skips_update(self, op: Op) -> bool:
        """Whether it is `select(c, x, fma(a, b, x))`, a masked fma once its arms are swapped."""
        update = op.args[2].made_by("fma") if op.name == "select" else None
        if not update or update.args[2] is not op.args[1] or not self.varies(op.args[0]):
            return False
        return self.features >= _FEATURES and self.width in _MASK_NAMES

    def _inverted(self, mask: str) -> str:
        """Adding zero hides the negation, which LLVM would undo."""
        kind, inverse = self.mask_kind, self.arithmetic("not", BOOL, BOOL, [mask], self.width)
        name = f"llvm.x86.avx512.kadd.{_MASK_NAMES[self.width]}"
        return self.call(kind, name, (kind, inverse), (kind, "zeroinitializer"))

    def _inverse_root(self, x: str, lanes: int) -> str:
        """Refines a 14-bit estimate by one step of Newton's method.

        At 0 and infinity the step gives NaN, and the estimate is already exact.
        """

        def apply(name: str, *args: str) -> str:
            return self.arithmetic(name, f32, BOOL if name == "eq" else f32, args, lanes)

        if lanes:
            guess = self._estimate(x, lanes)
        else:
            guess = self.extract(f32, self._estimate(self.splat(f32, x), self.width), "0")
        error = apply(
            "fma", apply("neg", apply("mul", x, guess)), guess, number_text(f32, 1.0, lanes)
        )
        better = apply("fma", apply("mul", guess, number_text(f32, 0.5, lanes)), error, guess)
        return apply("select", apply("eq", error, error), better, guess)

    def _estimate(self, x: str, lanes: int) -> str:
        if lanes > _REGISTER:
            half = lanes // 2
            parts = (self.shuffle(f32, lanes, x, "poison", range(n, n + half)) for n in (0, half))
            low, high = (self._estimate(part, half) for part in parts)
            return self.shuffle(f32, half, low, high, range(lanes))
        kind, name = type_text(f32, _REGISTER), "llvm.x86.avx512.rsqrt14.ps.512"
        padded = self.shuffle(f32, lanes, x, "poison", [n % lanes for n in range(_REGISTER)])
        found = self.call(kind, name, (kind, padded), (kind, "zeroinitializer"), ("i16", "-1"))
        return self.shuffle(f32, _REGISTER, found, "poison", range(lanes))
