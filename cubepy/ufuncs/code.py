"""The kernel that applies a ufunc's function, and the types of that function's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.compiler import Options, Request
from cubepy.errors import CompileError
from cubepy.ir.facts import Grid, float_type, leaves
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType, complex_type, i64, scalar_type
from cubepy.kernel import Kernel
from cubepy.lang.function import CubeFunction
from cubepy.lang.intrinsics import unroll
from cubepy.lang.positions import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
from cubepy.launch.parameters import describe_arguments, parameters_of

_NUMBERS = (int, float, complex, np.generic)


class Operand(NamedTuple):
    """Where the kernel finds one of the function's arguments, or puts a result."""

    leaf: int  # among what it is given
    loops: tuple[int, ...] | None  # that index it; None if it is no array
    is_flat: bool = False


class Wiring(NamedTuple):
    """All that a kernel is made for."""

    annotations: tuple[Any, ...]  # of each leaf
    reads: tuple[Operand, ...]
    keywords: tuple[str, ...]  # the names of the last reads
    writes: tuple[Operand, ...] = ()


def _named(body: Any, function: CubeFunction, wiring: Wiring, options: Options) -> Kernel:
    body.__annotations__ = {"given": tuple[wiring.annotations]}  # type: ignore[name-defined]
    kernel = Kernel(body, options, unchecked=False)
    kernel.__name__ = kernel.__qualname__ = function.__name__
    kernel._reported_at = function._location
    return kernel


def kernel_for(function: CubeFunction, wiring: Wiring, options: Options) -> Kernel:
    _, reads, keywords, writes = wiring
    count, rank = len(reads) - len(keywords), len(writes[0].loops or ())

    def apply(given: Any) -> None:
        index: tuple[Any, ...] = (ABSOLUTE_POS_Y, ABSOLUTE_POS_X)
        outer = ABSOLUTE_POS_Z
        for axis in unroll(range(rank - 3, 0, -1)):
            outer, along = divmod(outer, given[writes[0].leaf].shape[axis])
            index = (along, *index)
        index = (outer, *index)[-rank:]

        def key(operand: Operand) -> Any:
            at = tuple([index[loop] for loop in operand.loops or ()])
            return at or 0 if operand.is_flat else at

        args = [given[x.leaf] if x.loops is None else given[x.leaf][key(x)] for x in reads]
        found = function(*args[:count], **dict(zip(keywords, args[count:], strict=True)))
        for out, item in zip(writes, found if isinstance(found, tuple) else (found,), strict=True):
            given[out.leaf][key(out)] = given[out.leaf].dtype(item)

    return _named(apply, function, wiring, options)


class _Recorder:
    """Called at compile time, with the types of the results."""

    __slots__ = ("_note",)

    def __init__(self, seen: list[Any]) -> None:
        self._note = seen.__setitem__

    def __call__(self, *kinds: Any) -> None:
        self._note(slice(None), kinds)


class Results(NamedTuple):
    types: tuple[DType, ...]
    are_ints: tuple[bool, ...]  # Python's own, and not of a sized type
    is_tuple: bool
    is_current: Callable[[], bool]  # whether the globals that they may depend on are unchanged


def results_of(
    function: CubeFunction, wiring: Wiring, values: Sequence[Any], target: Target
) -> Results:
    """Lowers a call of the function on numbers, to see what it returns."""
    from cubepy.compiler.driver import lower

    reads, keywords, seen = wiring.reads, wiring.keywords, list[Any]()
    count, record = len(reads) - len(keywords), _Recorder(seen)

    refusal = f"the ufunc {function.__name__} must return a number, or a tuple of numbers"

    def probe(given: Any) -> None:
        def kind_of(x: Any) -> Any:
            if x is None:  # if only run time knows that, the launch raises
                raise TypeError(refusal)
            return isinstance(x, _NUMBERS) and type(x)

        args = [given[x.leaf] for x in reads]
        found = function(*args[:count], **dict(zip(keywords, args[count:], strict=True)))
        items = found if isinstance(found, tuple) else (found,)
        record(isinstance(found, tuple), *[kind_of(x) for x in items])

    kernel = _named(probe, function, wiring, Options())
    arguments, bound = describe_arguments(function.__name__, parameters_of(kernel), values, 0)
    request = Request(kernel, Options(), arguments, bound, Grid(), target, checked=True)
    _, guards = lower(request, plain_updates=True)
    is_tuple, *kinds = seen
    if not (kinds and all(kinds)):
        raise CompileError(refusal, function._location)
    real = float_type(leaves(arguments))
    python = {bool: BOOL, int: i64, float: real, complex: complex_type(real)}
    types = tuple(python.get(kind) or scalar_type(kind) or i64 for kind in kinds)
    return Results(types, tuple(kind is int for kind in kinds), is_tuple, guards.checker())
