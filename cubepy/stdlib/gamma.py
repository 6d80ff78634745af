"""The gamma function and its logarithm, from Stirling's formula in pairs of floats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.ir.target import Target
from cubepy.ir.types import DType, i32
from cubepy.lang.intrinsics import bitcast, unroll
from cubepy.lang.maths import floor, fma, select
from cubepy.stdlib import helper, routine
from cubepy.stdlib.coefficients import HALF_PI, STIRLING, STIRLING_BASE
from cubepy.stdlib.exponentials import exp_of_pair
from cubepy.stdlib.float_helpers import (
    Format,
    abs_bits,
    at_most,
    fast_two_sum,
    format_of,
    is_negative,
    magnitude,
    polynomial,
    quotient,
    residual,
    scaled,
    split,
    times_sign,
    two_product,
    two_sum,
)
from cubepy.stdlib.gamma_zeros import ZEROS_32, ZEROS_64
from cubepy.stdlib.logarithms import log_as_pair, reduced
from cubepy.stdlib.trigonometry import sin_pi

_STIRLING_FROM = 10
_REFLECTED_FROM = {32: -12, 64: -20}  # past the last zero of the logarithm that a float is near
_ZEROS = {32: np.array(ZEROS_32, "f4").view("u4"), 64: np.array(ZEROS_64, "f8").view("u8")}


@helper
def _log_of_pair(high: Any, low: Any, doublings: Any, f: Format) -> Any:
    m, e = reduced(high, f)
    log, log_low = log_as_pair(m, e + f.T(doublings), f)
    return log, log_low + quotient(low, at_most(high, 2.0**100), f)


@helper
def _stirling(z: Any, z_low: Any, f: Format) -> Any:
    """`(z - 1/2) * (log(z) - 1)`, a constant, and a series in `1 / z`."""
    log, log_low = _log_of_pair(z, z_low, 0, f)
    factor, factor_low = fast_two_sum(z, -0.5)
    log, carried = fast_two_sum(log, -1.0)
    high, low = two_product(factor, log, f)
    low = fma(factor, log_low + carried, fma(factor_low + z_low, log, low))
    inverse = quotient(1.0, at_most(z, 2.0**100), f)
    base, base_low = STIRLING_BASE[f.bits]
    high, carried = fast_two_sum(high, base)
    series = polynomial(inverse * inverse, STIRLING[f.bits])
    return high, fma(inverse, series, low + carried + base_low)


@helper
def _log_gamma(x: Any, f: Format) -> Any:
    """`log(abs(gamma(x)))` as a pair. Recurrence or reflection brings `x` into Stirling's range."""
    divisor, doublings = split(x, f)
    divisor_low, z, z_low = f.T(0), abs(x), f.T(0)
    is_reflected = x < _REFLECTED_FROM[f.bits]
    if is_reflected:  # gamma(x) gamma(-x) = -pi / (x sin(pi x))
        top, top_low = two_product(divisor, abs(sin_pi(z - floor(z), f)), f)
        pi, pi_low = 2 * HALF_PI[f.bits][0], 2 * HALF_PI[f.bits][1]
        divisor = top * (1 / math.pi)
        divisor_low = fma(divisor, -pi_low, residual(top, divisor, pi, f) + top_low) * (1 / math.pi)
    elif x < _STIRLING_FROM:  # gamma(x + 1) = x gamma(x)
        step = f.T(1)
        z, z_low = two_sum(x, step)
        while z < _STIRLING_FROM:
            product, low = two_product(divisor, z, f)
            divisor, divisor_low = product, fma(divisor_low, z, fma(divisor, z_low, low))
            step += 1
            z, z_low = two_sum(x, step)
        divisor, divisor_low = abs(divisor), times_sign(divisor_low, divisor, f)
    else:
        divisor, doublings = f.T(1), i32(0)
    high, low = _stirling(z, z_low, f)
    high, low = select(is_reflected, -high, high), select(is_reflected, -low, low)
    log, log_low = _log_of_pair(divisor, divisor_low, doublings, f)
    total, carried = two_sum(high, -log)
    total, low = two_sum(total, carried + (low - log_low))
    return select(abs(high) < math.inf, total, high), low


@helper
def _is_pole(x: Any, f: Format) -> Any:
    a = magnitude(x, f)
    return (x <= 0) & (abs_bits(floor(a), f) == abs_bits(a, f))


@routine("gamma", "f")
def _gamma(x: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    log, log_low = _log_gamma(x, f)
    head, tail, k = exp_of_pair(log, log_low, f)
    size = select(abs(log) < f.bias, scaled(head + tail, k, f), select(x < 0, 0.0, x + math.inf))
    is_flipped = is_negative(x, f) & (floor(0.5 * abs(x)) == 0.5 * floor(abs(x)))
    pole = select(abs_bits(x, f) == 0, times_sign(f.T(math.inf), x, f), math.nan)
    return select(_is_pole(x, f), pole, select(is_flipped, times_sign(size, x, f), size))


@routine("lgamma", "f")
def _lgamma(x: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    result, _ = _log_gamma(x, f)
    if abs(result) < 1 / 16:  # too much has cancelled
        whole = floor(-x)
        row = _ZEROS[f.bits][
            select(x > 0, i32(x > 1.5), 2 * i32(whole) - 2 + i32(-x - whole > 0.6))
        ]
        t = (x - bitcast(T, row[0]) - bitcast(T, row[1])) * bitcast(T, row[2])
        total = bitcast(T, row[-1])
        for column in unroll(range(len(row) - 2, 2, -1)):
            total = fma(total, t, bitcast(T, row[column]))
        result = fma(total, t, 0.0)
    return select(_is_pole(x, f) | (x == math.inf), math.inf, result)
