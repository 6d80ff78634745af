"""Arithmetic that keeps more bits than its type has, where they matter and cost little.

A `float` that is made of scalar arguments, integers and literals is computed twice, in f32 and in
f64, and removing dead code leaves whichever is used:

    n / 1000        ->      value = div f32(n), 1000        what a store or a comparison takes
                            wide = div f64(n), 1000         what `int`, `floor` and `f64` take

If it is the same for every unit, its f32 is the f64 rounded, and a launch works it out on the host.
Likewise a product of 16-bit tiles, a `math` function of 16-bit floats, and what is made of those
stay in f32 until 16 bits are asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.numbers import FLOAT32, Number
from cubepy.frontend.core.values import Complex, Kind, Scalar
from cubepy.ir.nodes import FALSE, TRUE, Value
from cubepy.ir.ops import OPS, is_pure
from cubepy.ir.types import BOOL, DType, f32, f64

# A small error in an operand can change the result of these by a whole step.
_ROUNDINGS = frozenset(["floor", "ceil", "trunc", "rint", "floordiv", "mod", "fmod"])
# These give the same whether their operands or their result are rounded.
_EXACT = frozenset(["neg", "abs", "min", "max", "fmin", "fmax", "copysign", "select"])
_F32_INTEGERS = 1 << 24  # an f32 holds every integer below this
_PRODUCT_DEPTH = 6  # products of products that are redone for a sum, which bounds the work

Build = Callable[..., Value]  # makes an operation's IR, from operands of any one type


def compute(
    ctx: Context, name: str, kind: Kind, operands: Sequence[Number], build: Build
) -> Scalar:
    """The operation `name`, on operands converted to `kind`."""

    def built_in(dtype: DType) -> Value:
        return build(*[numbers.convert(ctx, operand, dtype) for operand in operands])

    compares = OPS[name].fixed_result is BOOL
    if kind == FLOAT32 and all(map(numbers.has_64_bits, operands)):
        wide = built_in(f64)
        cancels = (compares or name in ("add", "sub")) and _may_cancel(operands)
        if compares:
            return Scalar(wide if cancels or is_uniform(ctx, wide) else built_in(f32))
        rounded = cancels or name in _ROUNDINGS or (name not in _EXACT and is_uniform(ctx, wide))
        return Scalar(ctx.b.cast(wide, f32) if rounded else built_in(f32), True, wide=wide)
    if numbers.is_half(kind) and any(map(is_unrounded, operands)):
        wide = built_in(f32)
        return Scalar(wide) if compares else unrounded(ctx, wide, kind)
    if numbers.is_half(kind) and any(map(_is_long_integer, operands)):
        wide = built_in(f32)  # f16 would take 70000 for infinite, and bf16 257 for 256
        return Scalar(wide if compares else ctx.b.cast(wide, kind.type))
    if numbers.is_half(kind) and name == "mul" and not any(map(_is_long_product, operands)):
        return Scalar(built_in(kind.type), factors=(*operands,))
    if name in ("add", "sub") and kind.type in (f32, f64):
        return Scalar(build(*[_term(ctx, operand, kind.type) for operand in operands]), kind.weak)
    return Scalar(built_in(kind.type), kind.weak and not compares)


def _may_cancel(operands: Sequence[Number]) -> bool:
    """Whether both may be too large for an f32's digits, as a timestamp and its origin are.

    An `int` does not count: most are positions, and f64 would slow the kernels that use them.
    """
    scalars = [x for x in operands if isinstance(x, Scalar)]
    sized = any(x.kind.type.is_integer and x.kind.type.bits >= 32 and not x.weak for x in scalars)
    return sized and all(isinstance(x, Scalar) or abs(x) >= _F32_INTEGERS for x in operands)


def _is_long_integer(value: Number) -> bool:
    return isinstance(value, Scalar) and value.kind.type.is_integer and value.kind.type.bits > 8


def _term(ctx: Context, value: Number, dtype: DType) -> Value:
    """An operand of a sum. A product of 16-bit floats is redone unrounded, as in an `fma`."""
    if not (isinstance(value, Scalar) and value.factors):
        return numbers.convert(ctx, value, dtype)
    return ctx.b.op("mul", *[_term(ctx, factor, dtype) for factor in value.factors])


def _is_long_product(value: Number, depth: int = _PRODUCT_DEPTH) -> bool:
    if not (isinstance(value, Scalar) and value.factors):
        return False
    return depth == 1 or any(_is_long_product(factor, depth - 1) for factor in value.factors)


def unrounded(ctx: Context, wide: Value, kind: Kind) -> Scalar:
    """A 16-bit float, from an f32 that later arithmetic goes on with."""
    return Scalar(ctx.b.cast(wide, kind.type), wide=wide)


def is_unrounded(value: Number) -> bool:
    return isinstance(value, Scalar) and value.wide is not None and not value.weak


def moved(element: Scalar, move: Callable[[Value], Sequence[Value]]) -> list[Scalar]:
    """Applies `move`, which rearranges a tile's elements, to the value and to its wide form."""
    if isinstance(element, Complex):
        return list(map(Complex, moved(element.real, move), moved(element.imag, move)))
    values = move(element.value)
    if not element.wide:
        return [Scalar(value, element.weak) for value in values]
    pairs = zip(values, move(element.wide), strict=True)
    return [Scalar(value, element.weak, wide=wide) for value, wide in pairs]


def is_uniform(ctx: Context, value: Value) -> bool:
    """Whether it is made of scalar arguments and constants alone, without a loop."""
    b, pending = ctx.b, [value]

    def verdict(x: Value) -> Value | None:
        return b.recalled(("uniform", x)) if x.id else TRUE

    while pending:
        inputs = _inputs(top := pending[-1])
        verdicts: list[Value | None] = [FALSE] if inputs is None else list(map(verdict, inputs))
        if inputs and FALSE not in verdicts and None in verdicts:
            pending.append(inputs[verdicts.index(None)])
        else:
            b.remember(("uniform", top), FALSE if FALSE in verdicts else TRUE)
            pending.pop()
    return verdict(value) is TRUE


def _inputs(value: Value) -> Sequence[Value] | None:
    """What it is computed from, or None if it comes from memory, a position or a loop."""
    if (op := value.op) is None:
        return None
    if op.name == "param":
        return () if op.attrs["slot"].kind == "scalar" else None
    if op.name == "if":
        return [*op.args, *(arm.yields[op.results.index(value)] for arm in op.regions)]
    return op.args if is_pure(op) and OPS[op.name].evaluate else None
