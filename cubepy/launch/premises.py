"""Premises: facts about a launch that the compiler relied on, and that later launches must test.

An update such as `out[y * n + x] += v` can be a plain load and store only if the launch is at most
`n` units wide. The compiler asks that of the first launch, and each later one starts with:

    if not (launcher._extent[0] <= v1): return otherwise(launcher, v0, v1)
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.errors import CubeError
from cubepy.ir.facts import ScalarArgument, Slot, TensorArgument
from cubepy.ir.updates import Premise, as_python, evaluate
from cubepy.launch.geometry import Geometry
from cubepy.launch.overlap import Addresses
from cubepy.launch.parameters import as_scalar
from cubepy.runtime.interop.host_arrays import have_common_items

_KEPT_FORMS = 1024


class _Items(NamedTuple):
    """Where a tensor's items are. Unlike the tensor, it keeps no memory alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


def _items(tensor: Any) -> _Items:
    return _Items(tensor._address, tensor._shape, tensor._strides, tensor._dtype)


@functools.lru_cache(_KEPT_FORMS)
def _are_distinct(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether no two items share an address. It holds if each stride spans all smaller ones."""
    reach = 0
    for stride, length in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach:
            return 0 in shape
        reach += stride * (length - 1)
    return True


@functools.lru_cache(_KEPT_FORMS)
def _are_apart(a: _Items, b: _Items) -> bool:
    return not have_common_items(Addresses(*a), Addresses(*b))


def are_disjoint(*tensors: Any) -> bool:
    """Whether the items of one tensor are distinct, or those of two are apart."""
    if len(tensors) == 2:
        return _are_apart(*map(_items, tensors))
    return _are_distinct(tensors[0]._shape, tensors[0]._strides)


class Answers:
    """Tests premises for one launch. A `Request` keeps it, so that it always compiles alike."""

    def __init__(
        self,
        geometry: Geometry,
        arguments: Sequence[TensorArgument | ScalarArgument],
        values: Sequence[Any],
    ) -> None:
        self._geometry = geometry
        self._values: list[Any] = [0] * len(values)
        for n, (argument, value) in enumerate(zip(arguments, values, strict=True)):
            if isinstance(argument, TensorArgument):
                self._values[n] = _items(value)
            elif argument.type.kind in "biu":
                with contextlib.suppress(CubeError):  # the launch itself says what is wrong
                    self._values[n] = as_scalar(value, argument.type, argument.name)

    def __call__(self, premise: Premise) -> bool:
        if premise[0] in ("le", "fits"):
            return bool(evaluate(premise, self._number))
        a, b = self._values[premise[1]], self._values[premise[-1]]
        if premise[0] == "distinct":
            return _are_distinct(a.shape, a.strides)
        return _are_apart(a, b) if premise[0] == "apart" else bool(a == b)

    def _number(self, slot: Slot) -> int:
        if slot.kind in ("count", "extent"):
            return int(getattr(self._geometry, slot.kind)[slot.axis])
        value = self._values[slot.position]
        if slot.kind == "gap":
            return int(self._values[slot.axis].address - value.address)
        if slot.kind in ("shape", "stride"):
            return int((value.shape if slot.kind == "shape" else value.strides)[slot.axis])
        return int(np.prod(value.shape) if slot.kind == "length" else value)


class Premises(NamedTuple):
    """The answers that a program was compiled for, and what runs a launch that has others."""

    answers: Mapping[Premise, bool]
    otherwise: Callable[..., None]

    def line(
        self, at: Sequence[str], spell: Callable[[Slot], str], given: str, names: dict[str, Any]
    ) -> str:
        """The test, in Python. `at` names the arguments, and `names` gains what it calls."""
        names.update(otherwise=self.otherwise, items_of=_items)
        names.update(are_distinct=_are_distinct, are_apart=_are_apart)

        def test(premise: Premise) -> str:
            if premise[0] in ("le", "fits"):
                return as_python(premise, spell)
            a, b = at[premise[1]], at[premise[-1]]
            return {
                "distinct": f"are_distinct({a}._shape, {a}._strides)",
                "same": f"({a} is {b} or items_of({a}) == items_of({b}))",
                "apart": f"({a}._last <= {b}._first or {b}._last <= {a}._first"
                f" or are_apart(items_of({a}), items_of({b})))",
            }[premise[0]]

        differences = (f"{'not ' * answer}{test(x)}" for x, answer in self.answers.items())
        return f"if {' or '.join(differences)}: return otherwise({given})"
