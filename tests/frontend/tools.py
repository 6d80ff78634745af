"""Short ways to make kernels from text, and to compare a function with Python's own run of it."""

import itertools
import linecache
import textwrap

import numpy as np

from cubepy import ABSOLUTE_POS, Tensor, cube, unroll
from cubepy.compiler import Options, driver
from cubepy.launch.export import export_request, export_target

_numbers = itertools.count()

PRELUDE = "import copy, dataclasses, functools, itertools, math, operator; import numpy as np; "
PRELUDE += "from cubepy import *"


def define(source, **names):
    """Runs text as a module would be run. Its first line is line 1."""
    source, file = textwrap.dedent(source).lstrip("\n"), f"<kernel {next(_numbers)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names |= {"__name__": "kernels", "__file__": file}
    exec(PRELUDE, names)
    exec(compile(source, file, "exec"), names)
    return names


def lowered(kernel, checked=True, **values):
    """The frontend's work alone."""
    target = export_target("ptx", None)
    request = export_request(kernel, Options(), target, values, 4, checked, False)
    return driver.lower(request)[0]


def on_rows(client, function, rows, width, dtype):
    """`function(*row)` for each row, a unit to a row. It gives `width` numbers."""
    compiled, arity = cube(function), rows.shape[1]

    @cube(launch=True)
    def each_row(x: Tensor, out: Tensor):
        results = compiled(*[x[ABSOLUTE_POS, k] for k in range(arity)])
        assert len(results) == width
        for k in unroll(range(width)):
            out[ABSOLUTE_POS, k] = results[k]

    out = np.zeros((len(rows), width), dtype)
    each_row.launch(client, 1, len(rows), rows, out)
    return out


def agrees(client, function, rows, dtype=np.int32, result=None, rtol=0.0, oracle=None):
    """Checks a function of numbers, which gives a sequence of them, against CPython's results."""
    rows = np.array(rows, dtype).reshape(len(rows), -1)
    result = result or (np.int64 if rows.dtype.kind in "iub" else dtype)
    with np.errstate(all="ignore"):
        right = [[np.array(v).astype(result) for v in (oracle or function)(*row)] for row in rows]
    right = np.array(right, result)
    found = on_rows(client, function, rows, right.shape[1], result)
    if right.dtype.kind not in "iub":  # not every NumPy sees that two bf16 NaNs match
        found, right = found.astype(np.float64), right.astype(np.float64)
    if rtol:
        np.testing.assert_allclose(found, right, rtol=rtol)
    else:
        np.testing.assert_array_equal(found, right)
    zeros = (right == 0) & (found == 0)
    np.testing.assert_array_equal(np.signbit(found) & zeros, np.signbit(right) & zeros, "sign of 0")
