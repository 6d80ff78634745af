"""`@cubepy.ufunc`: a function of numbers, applied to whole arrays by one ordinary launch.

`layout.py` works out the loops for a call's shapes and strides, `code.py` makes the kernel, and
`libraries.py` makes views and results in the arguments' own library.
"""

from cubepy.ufuncs.calls import Ufunc, ufunc

__all__ = ["Ufunc", "ufunc"]
