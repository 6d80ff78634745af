"""Hints for error messages: what to write in place of a habit from NumPy, CUDA, Triton or torch."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Collection
from typing import Any

from cubepy.errors import Location
from cubepy.frontend.core.values import Partition, Scalar, Tile, View
from cubepy.lang import intrinsics, maths

F_STRING = 'use an f-string, as in f"x = {x}"'
PARTITION = "use its .load() and .store(...)"

_NAMES = {
    "threadIdx": "UNIT_POS_X",
    "blockIdx": "CUBE_POS_X",
    "blockDim": "CUBE_DIM_X",
    "gridDim": "CUBE_COUNT_X",
    "warpSize": "PLANE_DIM",
    "syncthreads": "sync_cube",
    "atomicAdd": "atomic_add",
}
_CALLS = {
    **dict.fromkeys(["str", "repr", "format"], F_STRING),
    **dict.fromkeys(["bin", "hex"], 'use v.bit_count(), or print an f-string such as f"{v:x}"'),
    "deepcopy": "use copy.copy(...), on each struct that is to be copied",
}
_OF_TILES = {
    **dict.fromkeys(["dot", "matmul"], "write a @ b, or tile.mma(a, b, acc)"),
    **dict.fromkeys(["transpose", "trans"], "write x.T, or tile.permute(x, axes)"),
    **dict.fromkeys(["program_id", "bid"], "cubepy's name is tile.index"),
    **dict.fromkeys(["num_programs", "num_blocks"], "cubepy's name is tile.count"),
    **dict.fromkeys(["astype", "cast"], "write x.astype(dtype)"),
    **{
        name: f"NumPy's takes tiles: write np.{name}(...)"
        for name in "abs clip expand_dims full_like mean ones_like squeeze tril zeros_like".split()
    },
}
_NO_MASK = "what lies outside the tensor is {}, so the edges need no mask; for others, use tile.{}"
# Other libraries' keywords; a parameter that cubepy's function has, if the hint holds; the hint.
_KEYWORDS = [
    ("dim", "axis", "write axis="),
    ("dim", "items", "an array or vector is reduced whole: take one row, as in t[i].max()"),
    ("dims", "axes", "write axes="),
    ("keepdim keep_dims", "keepdims", "write keepdims="),
    ("unbiased correction", "ddof", "write ddof=1"),
    ("allow_tf32 input_precision", "tf32", "write tf32=True"),
    ("mask boundary_check", "padding", _NO_MASK.format("padding=", "gather(t, index, mask=)")),
    ("mask boundary_check", "value", _NO_MASK.format("dropped", "scatter(t, index, v, mask=)")),
    ("other padding_mode padding_option", "padding", "write padding=value"),
]
_CASTS = {"float": "f32", "half": "f16", "bfloat16": "bf16", "double": "f64", "long": "i64"}
_CASTS |= {"int": "i32", "bool": "bool", "to": "dtype", "type": "dtype", "cast": "dtype"}
_ELEMENT_METHODS = {
    **{name: f"write x.astype({dtype})" for name, dtype in _CASTS.items()},
    "abs": "write abs(x)",
    "pow": "write x ** y",
    "square": "write x * x",
    "relu": "write np.maximum(x, 0)",
    "sigmoid": "write 1 / (1 + exp(-x))",
}
_POSITION = re.compile(r"\b(?:ABSOLUTE_POS|UNIT_POS|CUBE_POS|CUBE_DIM|CUBE_COUNT)\b")


def for_keywords(unknown: Collection[str], parameters: Collection[str]) -> str:
    """For keywords that a function with these parameters does not take."""
    for keywords, own, hint in _KEYWORDS:
        if own in parameters and any(keyword in unknown for keyword in keywords.split()):
            return hint
    return ""


def for_number_method(name: str) -> str:
    """For a method that torch or Triton applies to each element, such as `x.exp()`."""
    is_function = not name.startswith("_") and name in vars(maths) and name.islower()
    return _ELEMENT_METHODS.get(name) or f"write {name}(x, ...)" * is_function


def for_axes(value: Any, location: Location | None) -> str:
    """For a number that is unpacked or indexed as if it had a part for each axis."""
    text = location.text if location and isinstance(value, Scalar | int) else ""
    if found := _POSITION.search(text):
        return f"each axis has its own name: write {found[0]}_X and {found[0]}_Y"
    return "call it once for each axis" if re.search(r"tile\.(index|count)\(", text) else ""


def for_calling(location: Location | None) -> str:
    """For an attribute that is called, as torch's `x.size(0)` is."""
    found = re.search(r"\.(size|shape|strides)\(", location.text if location else "")
    if not found:
        return ""
    tuple_name = "strides" if found[1] == "strides" else "shape"
    return f"`{found[1]}` is an attribute, as in NumPy: for one axis, write x.{tuple_name}[axis]"


def for_changing(function: Any) -> str:
    """For a function that draws random numbers, or reads the clock."""
    receiver, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    owners = f"{getattr(function, '__module__', '')} {type(receiver).__module__}"
    instead = "pass its result as an argument"
    if "random" in owners:
        is_normal = "normal" in name or name in ("gauss", "randn")
        drawn = "random_normal_at" if is_normal else "random_uniform_at"
        instead = f"for a number of each unit's own, write kernels.{drawn}(ABSOLUTE_POS, seed)"
    return f"{instead}; or write comptime(...) around it, if one will do"


def for_call(function: Any, name: str) -> str:
    """For a Python function that was given a run-time value."""
    if isinstance(getattr(function, "__self__", None), list):
        return "a kernel cannot change a list from outside it"
    if isinstance(function, type) and issubclass(function, tuple):
        return "a named tuple with its own __new__, __len__, __iter__ or __getitem__ is comptime"
    if str(getattr(function, "__module__", "")).startswith("cubepy.kernels"):
        return "cubepy.kernels launches kernels, so only the host can call it"
    if hasattr(function, "py_func"):
        return "take Numba's decorator off it, or call its `.py_func`"
    if hasattr(function, "defer"):
        return "a kernel cannot launch another: put what they share in a @cube function"
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if package not in sys.stdlib_module_names and package not in ("numpy", "cubepy", "None"):
        if isinstance(function, type):
            return "a kernel makes instances only of classes with no __new__, hooks or library base"
    return _CALLS.get(name, "docs/language.md lists what kernels can call")


def for_tiles(*values: Any) -> str:
    """For a partition or a tensor that is used as if it were a tile."""
    kinds = set(map(type, values))
    if Partition in kinds:
        return PARTITION
    return "use tile.load(...) and tile.store(...)" if {View, Tile} <= kinds else ""


def for_name(name: str) -> str:
    """For a name that is not defined."""
    own = _NAMES.get(name.lstrip("_"))
    return f"cubepy's name is {own}" if own else ""


def for_attribute(holder: Any, name: str) -> str:
    """For a name that `cubepy.tile` or `cubepy.cmma` lacks."""
    module = holder.__name__ if inspect.ismodule(holder) else ""
    if module == "cubepy.tile":
        return _OF_TILES.get(name, "docs/tiles.md lists what tiles can do")
    if module == "cubepy.cmma":
        return (
            "make a matrix with cmma.load or cmma.fill, multiply with cmma.mma, and cmma.store it"
        )
    return ""


def usage(name: str) -> str:
    """For one of cubepy's built-ins that was given the wrong arguments."""
    function = getattr(intrinsics, name, None)
    if not inspect.isfunction(function):
        return ""
    return f"write {name}({', '.join(inspect.signature(function).parameters)})"
