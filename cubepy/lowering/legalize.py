"""Rewrites each operation that a back end has no instruction for into ones that it has.

    y: f16 = exp x    ->    y: f16 = cast (the library's exp, inlined, of (cast x to f32))

It first widens narrow types to 32 bits, then inlines a routine of `stdlib`, and else raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubepy.errors import FeatureNotSupported
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.ops import OPS, is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import TYPES, DType, f32, f64
from cubepy.transforms.dead_code import remove_dead_code

IsLegal = Callable[[Op], bool]
Library = Callable[[Op], Function | None]

# A wider type does not give these the same result; their routines take narrow types as they are.
_WIDTH_MATTERS = frozenset(
    ["shl", "shr", "count_ones", "leading_zeros", "trailing_zeros", "reverse_bits", "mul_hi"]
    + ["saturating_add", "saturating_sub", "bitcast"]
)


def legalize(function: Function, is_legal: IsLegal, library: Library) -> Function:
    if all(op.regions or is_legal(op) for op in function.walk()):
        return function
    return remove_dead_code(_Legalizer(function, is_legal, library).run())


def refusal(what: str, op: Op, api: str) -> FeatureNotSupported:
    where = f"\n{op.location.traceback()}" if op.location else ""
    return FeatureNotSupported(f"this device does not support {what}{where}", api)


def _widened(dtype: DType) -> DType:
    return TYPES[f"{dtype.kind}32"] if 1 < dtype.bits < 32 else dtype


class _Legalizer(Rewriter):
    def __init__(self, function: Function, is_legal: IsLegal, library: Library) -> None:
        super().__init__(function)
        self.is_legal, self.library = is_legal, library
        self.as_f32: dict[Value, Value] = {}  # 16-bit floats that no rounding has changed

    def visit(self, op: Op) -> Sequence[Value]:
        return self.copy(op) if op.regions else self._legal(op, self.args(op))

    def _legal(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "cast" and op.result.type is f32 and args[0] in self.as_f32:
            return [self.as_f32[args[0]]]
        if self.is_legal(op):
            return self.b.copy(op, args)
        if is_pure(op) and (value := self._through_32_bits(op, args)):
            return [value]
        if routine := self.library(op):
            inliner = _Inliner(routine, self.b)
            return inliner.region(routine.body, args)
        dtype = (op.results or op.args)[-1].type
        name = f"{op.name}_{op.attrs['kind']}" if "kind" in op.attrs else op.name
        raise refusal(f"{name} on {dtype}", op, name)

    def _apply(self, name: str, args: list[Value], dtype: DType) -> Value:
        if name == "cast" and args[0].type is dtype:
            return args[0]
        return self._legal(Op(name, args, [dtype], {}, (), self.b.location), args)[0]

    def _through_32_bits(self, op: Op, args: list[Value]) -> Value | None:
        source, result = args[-1].type, op.result.type
        if op.name == "cast":
            is_narrow = any(t.is_float and t.bits < 32 for t in (source, result))
            if not is_narrow or f32 in (source, result) or source is f64:
                return None
            return self._apply("cast", [self._apply("cast", args, f32)], result)
        if _widened(source) is source or op.name in _WIDTH_MATTERS:
            return None
        wide = [self._apply("cast", [arg], _widened(arg.type)) for arg in args]
        value = self._apply(
            op.name, wide, _widened(result) if OPS[op.name].results != ["R"] else result
        )
        narrow = self._apply("cast", [value], result)
        if op.name in ("neg", "abs") and value.type is f32 and narrow.id > value.id:
            self.as_f32[narrow] = value
        return narrow


class _Inliner(Rewriter):
    """Copies a routine that is legal already. Its operations take the caller's location."""

    def ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.values.update(zip(op.results, self.copy(op), strict=True))
