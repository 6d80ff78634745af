"""`x ** y` as `exp(y * log(x))`, with enough extra bits that exact powers come out exact."""

from __future__ import annotations

import math
from typing import Any

from cubepy.ir.target import Target
from cubepy.ir.types import DType
from cubepy.lang.maths import floor, fma, select
from cubepy.stdlib import helper, routine
from cubepy.stdlib.exponentials import exp_of_pair, fast_exp2
from cubepy.stdlib.float_helpers import (
    Format,
    abs_bits,
    format_of,
    is_finite_nonzero,
    is_negative,
    magnitude,
    scaled,
    shifted,
    times_sign,
    two_product,
)
from cubepy.stdlib.logarithms import log2, log_as_pair, reduced


@helper
def _signed(size: Any, x: Any, y: Any, f: Format) -> Any:
    """`x ** y`, from `abs(x) ** y`."""
    is_whole = abs_bits(floor(y), f) == abs_bits(y, f)
    is_odd = is_whole & (floor(0.5 * y) != 0.5 * y)
    size = select((abs_bits(x, f) == f.one_bits) | (abs_bits(y, f) == 0), 1.0, size)
    is_complex = is_negative(x, f) & is_finite_nonzero(x, f) & ~is_whole
    is_lost = (x == -1) & (y != y)
    return select(is_complex | is_lost, math.nan, select(is_odd, times_sign(size, x, f), size))


@routine("pow", "f")
def _pow(x: Any, y: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    a = magnitude(x, f)
    if f.fast:
        result = fast_exp2(y * log2(a, f), f)
        if not (x > 0) & (x < math.inf) & (abs(y) < math.inf):
            result = _signed(result, x, y, f)
        return result
    m, e = reduced(a, f)
    log, log_low = log_as_pair(m, e, f)
    z, z_low = two_product(log, y, f)
    head, tail, k = exp_of_pair(z, fma(log_low, y, z_low), f)
    result = shifted(head + tail, k, f)
    if is_negative(x, f) | ~(abs(z) < (f.bias - 3) * math.log(2)):
        beyond = select((a > 1) != is_negative(y, f), f.T(math.inf), 0.0)
        beyond = select((x != x) | (y != y), math.nan, beyond)
        size = select(abs(z) < 2 * f.bias, scaled(head + tail, k, f), beyond)
        result = _signed(size, x, y, f)
    return result
