"""The worst error of each maths function, in units in the last place, on the clients present.

    python -m benchmarks.accuracy [--clients cuda,cpu] [--samples N | --exhaustive] [FUNCTION...]

f32 is compared with f64, and f64 with x86's long double, or with mpmath where that is lacking.
It exits with 1 if a function that is not `fast_math` is off by more than 4 ulp.
"""

import argparse
import concurrent.futures
import functools
import itertools
import math
import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

import mpmath
import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, Array, F, bitcast, cube, f32, f64, i64, u32

BOUND = 4
_HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant >= 63
_SWEEPERS = 1 << 18  # units that share the 2**32 floats
_MPMATH_SHARE = 100  # mpmath gets this many times fewer samples


def _inverse_root(x):
    return 1 / np.sqrt(x)


def _total(function, at_error):
    def each(x):
        try:
            return function(x)
        except (ValueError, OverflowError):
            return at_error(x)

    return np.vectorize(each, otypes=[np.float64])


@dataclass(frozen=True)
class Case:
    in_kernel: Callable
    usual: tuple[float, float]  # where most samples lie, and all of those for `fast_math`
    precise: Callable  # in mpmath
    on_arrays: Callable | None = None  # if `in_kernel` is no ufunc
    exact: bool = False  # NumPy's result in the same type is the right one, bit for bit

    @property
    def reference(self):
        return self.on_arrays or self.in_kernel

    @property
    def arity(self):
        return getattr(self.in_kernel, "nin", 1)

    def takes_long_double(self):
        return _HAS_LONG_DOUBLE and not isinstance(self.reference, np.vectorize)


CASES = {
    "exp": Case(np.exp, (-20, 20), mpmath.exp),
    "exp2": Case(np.exp2, (-20, 20), lambda x: 2**x),
    "expm1": Case(np.expm1, (-3, 3), mpmath.expm1),
    "log": Case(np.log, (0.01, 8), mpmath.log),
    "log2": Case(np.log2, (0.01, 8), lambda x: mpmath.log(x, 2)),
    "log10": Case(np.log10, (0.01, 8), mpmath.log10),
    "log1p": Case(np.log1p, (-1, 3), mpmath.log1p),
    "pow": Case(np.power, (0.1, 10), mpmath.power),
    "sin": Case(np.sin, (-7, 7), mpmath.sin),
    "cos": Case(np.cos, (-7, 7), mpmath.cos),
    "tan": Case(np.tan, (-1.5, 1.5), mpmath.tan),
    "asin": Case(np.arcsin, (-1, 1), mpmath.asin),
    "acos": Case(np.arccos, (-1, 1), mpmath.acos),
    "atan": Case(np.arctan, (-3, 3), mpmath.atan),
    "atan2": Case(np.arctan2, (-3, 3), mpmath.atan2),
    "sinh": Case(np.sinh, (-5, 5), mpmath.sinh),
    "cosh": Case(np.cosh, (-5, 5), mpmath.cosh),
    "tanh": Case(np.tanh, (-5, 5), mpmath.tanh),
    "asinh": Case(np.arcsinh, (-3, 3), mpmath.asinh),
    "acosh": Case(np.arccosh, (1, 3), mpmath.acosh),
    "atanh": Case(np.arctanh, (-1, 1), mpmath.atanh),
    "erf": Case(math.erf, (-4, 4), mpmath.erf, _total(math.erf, None)),
    "erfc": Case(math.erfc, (-3, 9), mpmath.erfc, _total(math.erfc, None)),
    "gamma": Case(
        math.gamma,
        (-20, 30),
        mpmath.gamma,
        _total(math.gamma, lambda x: math.copysign(math.inf, x) if x > -1 else math.nan),
    ),
    "lgamma": Case(
        math.lgamma,
        (-6, 4),
        lambda x: mpmath.loggamma(x).real,
        _total(math.lgamma, lambda x: math.inf),
    ),
    "rsqrt": Case(cubepy.rsqrt, (0.01, 4), lambda x: 1 / mpmath.sqrt(x), _inverse_root),
    "cbrt": Case(np.cbrt, (-8, 8), lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x))),
    "hypot": Case(np.hypot, (-3, 3), mpmath.hypot),
    "sqrt": Case(np.sqrt, (0, 4), mpmath.sqrt),
    "div": Case(np.divide, (-4, 4), mpmath.fdiv),
    "fmod": Case(np.fmod, (-50, 50), None, exact=True),
    "mod": Case(np.remainder, (-50, 50), None, exact=True),
    "floordiv": Case(np.floor_divide, (-50, 50), None, exact=True),
}


@functools.cache
def kernel_for(name, fast=False):
    function, arity = CASES[name].in_kernel, CASES[name].arity

    @cube(launch=True, fast_math=fast)
    def apply(x: Array[F], y: Array[F], out: Array[F]):
        i = ABSOLUTE_POS
        out[i] = function(x[i]) if arity == 1 else function(x[i], y[i])

    return apply


def evaluate(client, name, operands, fast=False):
    x, y = (client.array(operands[n]) for n in (0, -1))
    out = client.empty(x.shape, x.dtype)
    kernel_for(name, fast).forall(x.shape[0])(x, y, out)
    return out.numpy()


def edges(dtype):
    """Zeros, subnormals, limits, small whole and half numbers, and NaN, with both signs."""
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 3 * info.smallest_subnormal, info.tiny, info.tiny / 2]
    sizes += [info.eps, 0.1, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5, 3, 4, 7, 10]
    sizes += [1 / info.eps - 0.5, 1 / info.eps + 1, 2 / info.eps, info.max / 2, info.max]
    sizes = np.array([*sizes, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def _around(points, dtype, rng, count):
    """Numbers at every scale of distance from the points, down to their nearest neighbours."""
    digits = np.finfo(dtype).nmant
    offsets = rng.uniform(-1, 1, count) * 2.0 ** -rng.uniform(0, digits + 4, count)
    return rng.choice(points, count) * (1 + offsets)


def _anything(dtype, rng, count):
    numbers = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isnan(numbers), np.nan, numbers)  # none that signals


def _hard_points(name, dtype, rng, count):
    info = np.finfo(dtype)
    octaves = np.array([info.maxexp, info.maxexp + 1, info.minexp, info.minexp - info.nmant])
    if name in ("sin", "cos", "tan"):
        turns = np.rint(2.0 ** rng.uniform(0, 36, count)) * np.longdouble(np.pi / 2)
        # The floats that are nearest of all to a multiple of pi / 2.
        turns[:2] = 16367173 * 2.0**72, 6381956970095103 * 2.0 ** (797 if info.bits == 64 else 0)
        return turns
    points = [-1.0, 1.0, 2.0, *octaves, *octaves * math.log(2)]
    if name in ("gamma", "lgamma"):
        zeros = [-2.4570247382208006, -2.7476826467274127, -3.14358088834998, -3.955294284858598]
        points = [1.0, 2.0, 35.04, 171.62, -41.5, -177.5, *zeros, *range(-25, -2)]
    if name == "erfc":
        points = [9.2, 10.0, 26.5, 27.2]
    return _around(points, dtype, rng, count)


def samples(name, dtype, count, fast=False):
    """The operands: a quarter each are usual, of any bits, of moderate size, and hard."""
    case, rng = CASES[name], np.random.default_rng(0)
    if fast:
        return [rng.uniform(*case.usual, count).astype(dtype) for _ in range(case.arity)]
    count, operands = count // 4, []
    for corners in zip(*itertools.product(edges(dtype), repeat=case.arity), strict=True):
        moderate = rng.choice([-1, 1], count) * 2.0 ** rng.uniform(-14, 20, count)
        parts = [_hard_points(name, dtype, rng, count), rng.uniform(*case.usual, count)]
        parts += [moderate, _anything(dtype, rng, count), np.array(corners)]
        operands.append(np.concatenate([part.astype(dtype) for part in parts]))
    if name == "pow":  # results of every size, where an error in the logarithm is magnified most
        x, y = operands
        octaves = rng.uniform(-1.2, 1.05, count) * np.finfo(dtype).maxexp
        x[:count] = _around([0.71, 1.0, 1.41], dtype, rng, count)
        y[:count] = octaves / np.log2(x[:count])
        y[2 * count : 3 * count : 2] = rng.integers(-9, 9, -(-count // 2))
    return operands


def _errors_by_mpmath(case, operands, found, rough):
    """f64 errors where the true value is finite and not zero; NaN elsewhere."""
    errors = np.full(len(found), np.nan)
    ordinary = np.isfinite(rough) & ((rough != 0) | (found != 0)) & np.isfinite(found)
    for x in operands:
        ordinary &= np.isfinite(x) & (x != 0)
    with mpmath.workprec(90):
        for n in np.flatnonzero(ordinary):
            true = case.precise(*(mpmath.mpf(float(x[n])) for x in operands))
            place = max(mpmath.frexp(true)[1] - 53, -1074)
            errors[n] = mpmath.ldexp(abs(float(found[n]) - true), -place)
    return errors


def ulp_errors(name, operands, found):
    """Each result's error. A wrong NaN, infinity or sign of zero is an infinite one."""
    case, info = CASES[name], np.finfo(found.dtype)
    wide = np.longdouble if info.bits == 64 and case.takes_long_double() else np.float64
    true = case.reference(*(operands if case.exact else [x.astype(wide) for x in operands]))
    true, nearest = true.astype(wide), true.astype(found.dtype)
    place = np.where(true == 0, info.minexp + 1, np.maximum(np.frexp(true)[1], info.minexp + 1))
    errors = np.ldexp(abs(found - true), info.nmant + 1 - place).astype(np.float64)
    errors[~np.isfinite(errors) | (np.signbit(found) != np.signbit(nearest))] = np.inf
    errors[(np.isinf(found) & (found == nearest)) | (np.isnan(found) & np.isnan(nearest))] = 0
    if info.bits == 64 and wide is np.float64 and not case.exact:
        precise = _errors_by_mpmath(case, operands, found, true)
        return np.where(np.isnan(precise), errors, precise)
    return errors


@np.errstate(all="ignore")
def worst_error(client, name, dtype, count, fast=False):
    """The error, and the operands and result that have it."""
    case = CASES[name]
    if dtype is np.float64 and not (case.exact or case.takes_long_double()):
        count //= _MPMATH_SHARE
    operands = samples(name, dtype, count, fast)
    found = evaluate(client, name, operands, fast)
    errors = ulp_errors(name, operands, found)
    if fast:  # near a zero of these the approximations are good only in absolute terms
        true = case.reference(*(x.astype(np.float64) for x in operands))
        absolute = name in ("sin", "cos", "tan", "log", "log2", "log10")
        errors = abs(found - true) / np.maximum(abs(true), 1 if absolute else 1e-30)
    n = np.argmax(errors)
    return float(errors[n]), [x[n] for x in operands], found[n]


@cube
def _widened(x):
    """A cast may flush a subnormal on Vulkan."""
    bits = bitcast(u32, x)
    subnormal = f64(bits & 0x7FFFFF) * (-(2.0**-149) if bits >> 31 else f64(2.0**-149))
    return f64(x) if bits & 0x7F800000 else subnormal


@cube
def _sweep(errors, where, function):
    worst, place = f32(0), u32(0)
    for step in range(2**32 // _SWEEPERS):
        bits = u32(step * _SWEEPERS + ABSOLUTE_POS)
        x = bitcast(f32, bits)
        found, true = function(x), function(_widened(x))
        octave = min(max(bitcast(i64, true) >> 52 & 0x7FF, 1023 - 126), 1023 + 127)
        error = f32(abs(_widened(found) - true) * bitcast(f64, 2 * 1023 + 23 - octave << 52))
        if (math.isinf(found) and found == f32(true)) or (found != found and true != true):
            error = f32(0)
        if not error <= worst:
            worst, place = np.fmin(error, np.inf), bits
    errors[ABSOLUTE_POS], where[ABSOLUTE_POS] = worst, place


def worst_of_all(client, name):
    """Every f32 against the f64 routine, whose own error is 2**29 times less."""
    function = CASES[name].in_kernel

    @cube(launch=True)
    def sweep(errors: Array[f32], where: Array[u32]):
        _sweep(errors, where, function)

    errors, where = np.zeros(_SWEEPERS, np.float32), np.zeros(_SWEEPERS, np.uint32)
    sweep.launch(client, _SWEEPERS // 256, 256, errors, where)
    x = where.view(np.float32)[[np.argmax(errors)]]
    return float(errors.max()), [x[0]], evaluate(client, name, [x])[0]


def _measure(count, job):
    kind, name, column = job
    if column == "every f32":
        return worst_of_all(cubepy.client(kind), name)
    dtype = np.float64 if column == "f64" else np.float32
    try:
        return worst_error(cubepy.client(kind), name, dtype, count, column == "fast")
    except cubepy.FeatureNotSupported:
        return math.nan, [], None


def _present(kinds):
    for kind in kinds:
        try:
            print(f"{kind}: {cubepy.client(kind).properties.name}")
        except cubepy.DeviceError:
            continue
        yield kind


def _table(results, names, kinds, columns, form):
    cells = list(itertools.product(columns, kinds))
    print("\n| function |", " | ".join(f"{column} {kind}" for column, kind in cells), "|")
    print("| --- |" + " --: |" * len(cells))
    for name in names:
        errors = [format(results[kind, name, column][0], form) for column, kind in cells]
        print(f"| `{name}` |", " | ".join(errors), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", help=" ".join(CASES))
    parser.add_argument("--clients", default="cuda,wgpu,cpu")
    parser.add_argument("--samples", type=int, default=1 << 20)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 12))
    parser.add_argument("--exhaustive", action="store_true", help="try every f32; one operand only")
    args = parser.parse_args()
    if unknown := set(args.functions) - set(CASES):
        parser.error(f"no such function: {', '.join(sorted(unknown))}")
    names, kinds = args.functions or list(CASES), list(_present(args.clients.split(",")))
    inexact = [name for name in names if not CASES[name].exact]
    tables = [(names, ["f32", "f64"], ".2f"), (inexact, ["fast"], ".1e")]
    if args.exhaustive:
        tables = [([name for name in names if CASES[name].arity == 1], ["every f32"], ".2f")]
    jobs = [job for rows, columns, _ in tables for job in itertools.product(kinds, rows, columns)]
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(args.processes, spawn) as pool:
        measured = pool.map(functools.partial(_measure, args.samples), jobs)
        results = dict(zip(jobs, measured, strict=True))
    for rows, columns, form in tables:
        _table(results, rows, kinds, columns, form)
    failed = False
    for (kind, name, column), (error, operands, found) in results.items():
        if column != "fast" and error > (0 if CASES[name].exact else BOUND):
            print(f"{kind}: {name}{tuple(operands)} gave {found!r}, off by {error:.2f} ulp")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
