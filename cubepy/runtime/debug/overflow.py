"""Tells when integer arithmetic wraps, so that the debugger can warn as NumPy's scalars do."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.ir.nodes import Op

_UFUNCS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.absolute,
}


def wraps(name: str, *operands: Any) -> Any:
    """A result that has wrapped is off by a multiple of 2**bits, which f64 is sure to show."""
    ufunc = _UFUNCS[name]
    nearly = ufunc(*(np.asarray(x, np.float64) for x in operands))
    return abs(nearly - ufunc(*operands)) > 2.0 ** (8 * operands[0].itemsize - 1)


def message(op: Op) -> str:
    """NumPy's words, so that the same filters apply."""
    return f"overflow encountered in scalar {_UFUNCS[op.attrs['of']].__name__} of {op.args[0].type}"
