"""What to write instead, for habits that users bring from NumPy, CUDA and plain Python."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import sys
from typing import Any

from cubepy.frontend.values import Partition, Tile, View
from cubepy.lang import intrinsics

F_STRING = 'use an f-string, as in f"x = {x}"'
WHOLE_ARRAYS = "a kernel works on items, not on whole arrays: index it, or loop over it"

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
    **dict.fromkeys(["array", "asarray"], "use vector(...), a list, or local(T, shape)"),
    **dict.fromkeys(["zeros", "ones", "empty", "full"], "use local(T, shape), of a comptime shape"),
    **dict.fromkeys(["bin", "hex"], 'use v.bit_count(), or print an f-string such as f"{v:x}"'),
    "deepcopy": "use copy.copy(...), on each struct that is to be copied",
    "filter": "use a generator expression with `if`, or an `if` in the loop",
    "complex": "kernels have no complex type: use a @struct with operators, or two numbers",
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


def for_call(function: Any, name: str) -> str:
    """For a Python function that was given a run-time value."""
    if isinstance(getattr(function, "__self__", None), list):
        return "a kernel cannot change a list from outside it"
    if isinstance(function, enum.EnumType):
        return "at run time an IntEnum's member is a plain number: compare the number with it"
    if isinstance(function, type) and issubclass(function, tuple):
        return "a named tuple with its own __new__, __len__, __iter__ or __getitem__ is comptime"
    if str(getattr(function, "__module__", "")).startswith("cubepy.kernels"):
        return "cubepy.kernels launches kernels, so only the host can call it"
    if hasattr(function, "defer"):
        return "a kernel cannot launch another: put what they share in a @cube function"
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if package not in sys.stdlib_module_names and package not in ("numpy", "cubepy", "None"):
        if inspect.isfunction(function) or inspect.ismethod(function):
            return "decorate it with @cube"
        if isinstance(function, type):
            return "decorate it with @struct" + " too" * dataclasses.is_dataclass(function)
    return _CALLS.get(name, "docs/language.md lists what kernels can call")


def for_tiles(*values: Any) -> str:
    """For a partition or a tensor that is used as if it were a tile."""
    kinds = set(map(type, values))
    if Partition in kinds:
        return "use its .load() and .store(...)"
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
