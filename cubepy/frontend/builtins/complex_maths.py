"""`complex`, `cmath`, and what NumPy's functions do with complex numbers."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.builtins import complex_gradients, complex_prelude  # noqa: F401  (rules)
from cubepy.frontend.builtins.maths import on_complex, on_numbers
from cubepy.frontend.core import arithmetic, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.numbers import Number
from cubepy.frontend.core.values import Complex, Kind, Scalar
from cubepy.frontend.objects import scalars
from cubepy.frontend.operations import attributes, calls, elementwise
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.types import DType, c64, c128


def _as_complex(ctx: Context, x: Number) -> Scalar:
    return numbers.as_kind(ctx, x, numbers.promote(ctx, (x, 1j)))


def _from_parts(ctx: Context, kind: Kind, real: Number, imag: Number | None) -> Scalar:
    """`real + imag * 1j`, with no arithmetic if both are real, so that zeros keep their signs."""
    if imag is None:
        return numbers.as_kind(ctx, real, kind)
    (a, b), (c, d) = (numbers.as_kind(ctx, x, kind).parts for x in (real, imag))
    if numbers.is_complex(imag):
        a = arithmetic.apply(ctx, "sub", kind.part, (a, d))
    if numbers.is_complex(real):
        c = arithmetic.apply(ctx, "add", kind.part, (b, c))
    return Complex(a, c)


@builtin(complex)
def _complex(ctx: Context, real: Any = 0, imag: Any = None) -> Any:
    def make(a: Number, b: Number | None = None) -> Scalar:
        return _from_parts(ctx, numbers.promote(ctx, (a, 0 if b is None else b, 1j)), a, b)

    return elementwise.apply(ctx, make, [real] if imag is None else [real, imag])


def _cast(dtype: DType, ctx: Context, real: Any = 0, imag: Any = None, /) -> Any:
    if imag is None:
        return calls.cast(dtype, ctx, real)
    return elementwise.apply(ctx, functools.partial(_from_parts, ctx, Kind(dtype)), [real, imag])


for _type in (c64, c128):
    builtin(_type, _type.dtype.type, always=True)(functools.partial(_cast, _type))

builtin(np.real)(scalars.real)
builtin(np.imag)(scalars.imag)
builtin(np.conjugate)(scalars.conjugate)


def _inline(helper: Callable[..., Any], ctx: Context, z: Number) -> Scalar:
    z = _as_complex(ctx, z)
    return numbers.as_kind(ctx, calls.call_prelude(ctx, helper, z), z.kind)


for _name in (
    "exp exp2 expm1 log log2 log10 log1p sqrt sign "
    "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
).split():
    _lower = functools.partial(_inline, getattr(complex_prelude, _name))
    on_complex(getattr(np, _name))(_lower)
    if hasattr(cmath, _name) and _name != "log":
        on_complex(getattr(cmath, _name))(on_numbers(getattr(cmath, _name))(_lower))


@builtin(cmath.log)
def _log(ctx: Context, z: Any, base: Any = None, /) -> Any:
    def log(*args: Number) -> Number:
        kind = numbers.promote(ctx, (*args, 1j))
        top, *bottom = (
            _inline(complex_prelude.log, ctx, numbers.as_kind(ctx, x, kind)) for x in args
        )
        return arithmetic.binary(ctx, "div", top, bottom[0]) if bottom else top

    return elementwise.apply(ctx, log, [z] if base is None else [z, base])


@on_complex(cmath.phase)
@on_numbers(cmath.phase)
def _phase(ctx: Context, z: Number) -> Scalar:
    z = _as_complex(ctx, z)
    return arithmetic.apply(ctx, "atan2", z.kind.part, z.parts[::-1])


@builtin(np.angle)
def _angle(ctx: Context, z: Any, deg: Any = False) -> Any:
    angle = elementwise.apply(ctx, functools.partial(_phase, ctx), [z])
    return calls.call(ctx, np.degrees, [angle], {}) if ctx.comptime(deg, "`deg`") else angle


@builtin(cmath.polar)
def _polar(ctx: Context, z: Any, /) -> tuple[Any, Any]:
    z = _complex(ctx, z)
    return calls.call(ctx, abs, [z], {}), _angle(ctx, z)


@on_numbers(cmath.rect, count=2)
def _rect(ctx: Context, r: Number, phi: Number) -> Any:
    polar = _complex(ctx, r, phi)
    return calls.call_prelude(ctx, complex_prelude.rect, *polar.parts)


def _test_parts(test: Any, join: str, ctx: Context, z: Number) -> Scalar:
    parts = _as_complex(ctx, z).parts
    return Scalar(ctx.b.op(join, *(calls.call(ctx, test, [x], {}).value for x in parts)))


for _name, _join in {"isnan": "or", "isinf": "or", "isfinite": "and"}.items():
    _lower = functools.partial(_test_parts, getattr(math, _name), _join)
    on_numbers(getattr(cmath, _name))(_lower)
    on_complex(getattr(cmath, _name), getattr(np, _name))(_lower)


def _has_imaginary_part(relation: str, ctx: Context, z: Any, /) -> Any:
    imag = scalars.imag(ctx, z)
    return elementwise.apply(ctx, lambda x: arithmetic.compare(ctx, relation, x, 0), [imag])


builtin(np.iscomplex)(functools.partial(_has_imaginary_part, "ne"))
builtin(np.isreal)(functools.partial(_has_imaginary_part, "eq"))


@builtin(np.iscomplexobj)
def _iscomplexobj(ctx: Context, x: Any, /) -> bool:
    return bool(getattr(attributes.attribute(ctx, x, "dtype"), "is_complex", False))


@on_complex(np.rint)
def _rint(ctx: Context, z: Number) -> Complex:
    z = _as_complex(ctx, z)
    return Complex(*(arithmetic.apply(ctx, "rint", x.kind, [x]) for x in z.parts))


@on_complex(np.reciprocal)
def _reciprocal(ctx: Context, z: Number) -> Number:
    return arithmetic.binary(ctx, "div", 1.0, z)


@on_complex(np.float_power)
def _float_power(ctx: Context, base: Number, exponent: Number) -> Number:
    return arithmetic.power(ctx, numbers.as_kind(ctx, base, Kind(c128)), exponent)


@builtin(cmath.isclose)
def _isclose(ctx: Context, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    def isclose(x: Number, y: Number, *tolerances: Number) -> Any:
        pair = (_as_complex(ctx, z) for z in (x, y))
        return calls.call_prelude(ctx, complex_prelude.isclose, *pair, *tolerances)

    return elementwise.apply(ctx, isclose, [a, b, rel_tol, abs_tol])
