"""Declares the functions of `cubepy.tile`, which tile kernels call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cubepy.lang.intrinsics import kernel_only

Shape = int | tuple[int, ...]


@kernel_only
def index(axis: int) -> int:
    """Which instance this is, along an axis of the grid."""


@kernel_only
def count(axis: int) -> int:
    """The number of instances along an axis of the grid."""


@kernel_only
def num_tiles(tensor: Any, axis: int, size: int) -> int:
    """How many tiles of `size` cover an axis of a tensor."""


@kernel_only
def load(tensor: Any, index: Any, shape: Shape, padding: Any = 0) -> Any:
    """The tile at `index`, which counts tiles. What lies outside the tensor is `padding`."""


@kernel_only
def store(tensor: Any, index: Any, value: Any) -> None:
    """Writes a tile at `index`, which counts tiles. What lies outside the tensor is dropped."""


@kernel_only
def load_like(tensor: Any, partition: Any, padding: Any = 0) -> Any:
    """The tile of `tensor` with the shape and place of this instance's tile of `partition`."""


@kernel_only
def gather(tensor: Any, index: Any, padding: Any = 0, mask: Any = True) -> Any:
    """The items at `index`, a tile of integers for each axis. Those outside are `padding`."""


@kernel_only
def scatter(tensor: Any, index: Any, value: Any, mask: Any = True) -> None:
    """Writes items at `index`, as `gather` reads them. Those outside are dropped."""


@kernel_only
def atomic_add(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """Adds to the items at `index`, as `scatter` writes them, and gives the old items."""


@kernel_only
def atomic_sub(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """Subtracts from the items at `index`, and gives the old items."""


@kernel_only
def atomic_min(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """Keeps the lesser of `value` and each item at `index`, and gives the old items."""


@kernel_only
def atomic_max(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """Keeps the greater of `value` and each item at `index`, and gives the old items."""


@kernel_only
def atomic_fmin(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """As `atomic_min`, but a number is kept in preference to NaN."""


@kernel_only
def atomic_fmax(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """As `atomic_max`, but a number is kept in preference to NaN."""


@kernel_only
def atomic_and(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """Ands `value` into the items at `index`, and gives the old items."""


@kernel_only
def atomic_or(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """Ors `value` into the items at `index`, and gives the old items."""


@kernel_only
def atomic_xor(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """Xors `value` into the items at `index`, and gives the old items."""


@kernel_only
def atomic_swap(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """Puts `value` in the items at `index`, and gives the old items."""


@kernel_only
def atomic_store(tensor: Any, index: Any, value: Any, mask: Any = True) -> Any:
    """Writes items that other instances may be using, and gives the old items."""


@kernel_only
def atomic_load(tensor: Any, index: Any, mask: Any = True) -> Any:
    """Reads items that other instances may be changing."""


@kernel_only
def atomic_cas(tensor: Any, index: Any, expected: Any, value: Any, mask: Any = True) -> Any:
    """Puts `value` in the items whose bits are `expected`'s, and gives the old items."""


@kernel_only
def zeros(shape: Shape, dtype: Any = float) -> Any:
    """A tile of zeros."""


@kernel_only
def ones(shape: Shape, dtype: Any = float) -> Any:
    """A tile of ones."""


@kernel_only
def full(shape: Shape, value: Any, dtype: Any = None) -> Any:
    """A tile of one value."""


@kernel_only
def arange(n: int, dtype: Any = int) -> Any:
    """The tile 0, 1, ... `n - 1`."""


@kernel_only
def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, and `b` elsewhere."""


@kernel_only
def reshape(x: Any, shape: Shape) -> Any:
    """The same elements in row-major order, in another shape. One length may be -1."""


@kernel_only
def permute(x: Any, axes: Sequence[int]) -> Any:
    """The tile with its axes in this order."""


@kernel_only
def broadcast_to(x: Any, shape: Shape) -> Any:
    """The tile repeated along its axes of length 1, and along new leading axes."""


@kernel_only
def extract(x: Any, index: Any, shape: Shape) -> Any:
    """A smaller tile out of `x`. `index` counts such tiles."""


@kernel_only
def concatenate(tiles: Sequence[Any], /, axis: int | None = 0) -> Any:
    """The tiles joined along an axis, or flattened and joined."""


@kernel_only
def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The sum along an axis, or of all, as NumPy gives it."""


@kernel_only
def prod(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The product along an axis, or of all, as NumPy gives it."""


@kernel_only
def min(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The least element along an axis, or of all, as NumPy gives it."""


@kernel_only
def max(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The greatest element along an axis, or of all, as NumPy gives it."""


@kernel_only
def argmin(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The place of the first least element along an axis, or of all, as NumPy gives it."""


@kernel_only
def argmax(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The place of the first greatest element along an axis, or of all, as NumPy gives it."""


@kernel_only
def cumsum(x: Any, axis: int | None = None) -> Any:
    """The running sums along an axis, or of the flattened tile."""


@kernel_only
def reduce(
    x: Any, axis: Any, function: Callable[..., Any], identity: Any, keepdims: bool = False
) -> Any:
    """Combines the elements along an axis by an associative function, keeping their order."""


@kernel_only
def scan(x: Any, axis: int, function: Callable[..., Any], identity: Any) -> Any:
    """The inclusive running results of an associative function along an axis."""


@kernel_only
def mma(a: Any, b: Any, acc: Any, *, tf32: bool = False) -> Any:
    """`acc + a @ b`, computed in the type of `acc`.

    With `tf32`, a device may cut f32 factors to 10 bits of fraction, to use its tensor cores.
    """
