"""The functions of Python, NumPy and cubepy that a kernel can call with run-time values.

Each registers its lowering with `operations.calls.builtin`, under the function that users call.
"""

from cubepy.frontend.builtins import (  # noqa: F401  (importing each one registers it)
    array_calls,
    array_constructors,
    bitcasts,
    cmma,
    complex_maths,
    cooperation,
    cuda,
    derived_maths,
    gradients,
    iterables,
    lazy,
    linalg,
    maths,
    output,
    searches,
    standard,
    ufunc_methods,
)
