"""How a kernel of the suite, its arguments, its reference and its yardstick are described."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It gives NumPy the name "bfloat16".
import numpy as np

import cubepy

SIZES = ("full", "cpu", "tiny")  # fills a large GPU; suits a CPU; odd, and only for checks

# Instructions for one division, square root, exponential or logarithm. Every other operation counts
# as one, and so does a multiply with its add.
COSTLY = 8


class _LazyTorch:
    """Imports torch on first use, so that the processes which only compile start quickly."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch"), name)


torch: Any = _LazyTorch()


class Kind(NamedTuple):
    targets: tuple[float | None, float | None]  # on CUDA: as written, and with `reassociate`
    weight: float = 1.0  # in the overall mean


KINDS = {
    "products": Kind((0.75, 0.85)),
    "products16": Kind((0.75, 0.80)),
    "pairs": Kind((0.75, 0.80)),
    "convolution": Kind((0.60, 0.70)),
    "attention": Kind((0.50, 0.60)),
    "windows": Kind((0.65, 0.65)),
    "permutations": Kind((0.75, 0.75)),
    "rows": Kind((0.65, 0.90)),
    "few": Kind((None, 0.80)),  # as written, the order of the sums bounds the speed
    "csr": Kind((0.50, 0.90), 0.5),
    "csr_skewed": Kind((0.25, 0.70), 0.5),
    "compaction": Kind((0.65, 0.65), 0.5),
    "scatter": Kind((0.65, 0.65), 0.5),
    "ragged": Kind((None, None), 0.0),  # for the comparison with Numba
}


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array argument, described without its items."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    between: tuple[float, float] | None = None  # the range of its random items
    make: Callable[[str], Any] | None = None  # or else its items, given torch's device
    fill: float | None = None  # or else one value; with none of the three, it is poisoned
    is_output: bool = False
    is_counter: bool = False  # it must be zero before each launch, timed ones too
    view: Callable[[Any], Any] = lambda array: array  # what the kernel gets, such as a transpose

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def has_data(self) -> bool:
        return bool(self.between or self.make)


def uniform(*shape: int, low: float = -1, high: float = 1, **more: Any) -> Buffer:
    return Buffer(shape, between=(low, high), **more)


def integers(*shape: int, low: int = 0, high: int, dtype: str = "int32") -> Buffer:
    return Buffer(shape, dtype, between=(low, high))


def output(*shape: int, **more: Any) -> Buffer:
    return Buffer(shape, is_output=True, **more)


def counter() -> Buffer:
    return output(1, dtype="int32", fill=0, is_counter=True)


class Library(NamedTuple):
    """The vendor's routine for the same work, through torch."""

    name: str
    call: Callable[..., Any]  # takes what `prepare` gives
    prepare: Callable[..., tuple[Any, ...]] = lambda *inputs: inputs  # not timed


@dataclasses.dataclass(frozen=True)
class Problem:
    """A launch at one size.

    `reference` takes the buffers that have data, as torch's tensors with floats in float64, and
    gives the output, or a tuple of them. With no `library`, the yardstick is the roofline: the
    longer of a copy of `nbytes`, and `steps` multiply-adds at the rate of a large f32 product.
    """

    args: tuple[Any, ...]  # buffers and numbers
    reference: Callable[..., Any]
    extent: int | tuple[int, ...] | None = None  # for `forall`; or else `count` and `dim`
    count: int | tuple[int, ...] | None = None
    dim: int | tuple[int, ...] | None = None
    library: Library | None = None
    steps: int = 0  # arithmetic instructions that no schedule can avoid
    nbytes: Callable[..., float] | None = None  # from the right outputs; by default, all buffers
    tolerance: float = 1e-4  # of an item's size plus the output's root mean square
    outliers: float = 0.0  # the share of items that a rounding may decide otherwise
    canonical: Callable[..., tuple[Any, ...]] | None = None  # sorts outputs whose order is free

    @property
    def buffers(self) -> list[Buffer]:
        return [arg for arg in self.args if isinstance(arg, Buffer)]

    def launcher(self, kernel: Any, **options: Any) -> Any:
        if self.extent is not None:
            return kernel.forall(self.extent, **options)
        return kernel.configure(self.count, self.dim, **options)

    def empty_args(self, client: cubepy.Client) -> list[Any]:
        """Uninitialised arguments, which are enough to compile or explain the launch."""
        return [
            arg.view(client.empty(arg.shape, np.dtype(arg.dtype)))
            if isinstance(arg, Buffer)
            else arg
            for arg in self.args
        ]


def covering(extent: int | tuple[int, ...], dim: int | tuple[int, ...]) -> dict[str, Any]:
    """The `count` and `dim` of a launch whose kernel has its own guard."""
    if isinstance(extent, int):
        return {"count": -(-extent // dim), "dim": dim}
    return {"count": tuple(-(-n // d) for n, d in zip(extent, dim, strict=True)), "dim": dim}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    kind: str
    function: Callable[..., None]  # the kernel, undecorated
    describe: Callable[..., Problem]  # takes the sizes by name
    sizes: dict[str, Any]  # each is a tuple with a value for each of SIZES, or one value for all
    is_ragged: bool = False  # its units' loops differ in length

    def kernel(self, **options: Any) -> Any:
        """A new kernel, with these options of `@cube`."""
        return cubepy.cube(launch=True, **options)(self.function)

    def sizes_at(self, size: str) -> dict[str, Any]:
        at = SIZES.index(size)
        return {name: n[at] if isinstance(n, tuple) else n for name, n in self.sizes.items()}

    def problem(self, size: str = "full", **sizes: Any) -> Problem:
        return self.describe(**self.sizes_at(size) | sizes)


CASES: dict[str, Case] = {}
HELD_OUT: dict[str, Case] = {}  # only for measuring: nothing may be fitted or tuned on them
ALL_CASES = ChainMap(CASES, HELD_OUT)


def _add_to(
    group: dict[str, Case],
    kind: str,
    kernel: Any,
    /,
    name: str = "",
    ragged: bool = False,
    **sizes: Any,
) -> Any:
    """Adds a case. It decorates a function that takes the sizes and gives the `Problem`."""

    def add(describe: Callable[..., Problem]) -> Callable[..., Problem]:
        new = Case(name or kernel.__name__, kind, kernel.__wrapped__, describe, sizes, ragged)
        if kind not in KINDS or new.name in ALL_CASES:
            raise ValueError(f"{new.name} has an unknown kind, or the name of another case")
        group[new.name] = new
        return describe

    return add


case = functools.partial(_add_to, CASES)
held_out = functools.partial(_add_to, HELD_OUT)


def select(
    words: Sequence[str] = (), kinds: Sequence[str] = (), group: dict[str, Case] = CASES
) -> list[Case]:
    """The cases with one of the words in their name and of one of the kinds, sorted by kind."""
    return [
        found
        for kind in KINDS
        for found in group.values()
        if found.kind == kind
        and (not kinds or kind in kinds)
        and (not words or any(word in found.name for word in words))
    ]


def in_chunks(function: Callable[[Any], Any], rows: Any, items_per_row: int) -> Any:
    """`function(rows)`, a few rows at a time, for a reference with large temporaries."""
    most = 1 << (26 if rows.is_cuda else 20)
    return torch.cat([function(chunk) for chunk in rows.split(max(most // items_per_row, 1))])
