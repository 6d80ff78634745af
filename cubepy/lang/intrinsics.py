"""The built-in functions of kernels. Most exist only there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from cubepy.errors import CubeError

T = TypeVar("T")
Signature = TypeVar("Signature", bound=Callable[..., Any])


def kernel_only(declaration: Signature) -> Signature:
    """Declares a built-in: its signature and its documentation."""

    @functools.wraps(declaration)
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise CubeError(f"{declaration.__name__}() can only be called inside a @cube function")

    return cast(Signature, refuse)


def comptime(value: T) -> T:
    """Demands that `value` is known at compile time."""
    return value


def unroll(items: Iterable[T]) -> Iterable[T]:
    """Compiles a `for` loop's body once for each item, which is then known at compile time."""
    return items


@kernel_only
def shared(dtype: Any, shape: int | tuple[int, ...]) -> Any:
    """An uninitialised array that the units of one cube share."""


@kernel_only
def local(dtype: Any, shape: int | tuple[int, ...]) -> Any:
    """An uninitialised array of the unit's own."""


@kernel_only
def sync_cube() -> None:
    """Waits for the cube's units, and orders their shared and global memory."""


@kernel_only
def sync_plane() -> None:
    """Waits for the plane's units, and orders their memory."""


@kernel_only
def sync_storage() -> None:
    """As `sync_cube`, and the cube's earlier writes reach the whole device first."""


@kernel_only
def sync_cube_count(condition: Any) -> int:
    """As `sync_cube`, and gives the number of the cube's units in which the condition holds."""


@kernel_only
def sync_cube_and(condition: Any) -> bool:
    """As `sync_cube`, and tells whether the condition holds in all units that make this call."""


@kernel_only
def sync_cube_or(condition: Any) -> bool:
    """As `sync_cube`, and tells whether the condition holds in any unit that makes this call."""


@kernel_only
def memory_fence() -> None:
    """The whole device sees this unit's earlier accesses to memory before its later ones."""


@kernel_only
def plane_sum(value: Any) -> Any:
    """The sum of `value` over the plane's units that make this call."""


@kernel_only
def plane_prod(value: Any) -> Any:
    """The product of `value` over the plane's units that make this call."""


@kernel_only
def plane_min(value: Any) -> Any:
    """The least of `value` over the plane's units that make this call."""


@kernel_only
def plane_max(value: Any) -> Any:
    """The greatest of `value` over the plane's units that make this call."""


@kernel_only
def plane_all(condition: Any) -> bool:
    """Whether the condition holds for all the plane's units that make this call."""


@kernel_only
def plane_any(condition: Any) -> bool:
    """Whether the condition holds for any of the plane's units that make this call."""


@kernel_only
def plane_inclusive_sum(value: Any) -> Any:
    """The sum over this lane and the lower ones that make this call."""


@kernel_only
def plane_exclusive_sum(value: Any) -> Any:
    """The sum over the lower lanes that make this call."""


@kernel_only
def plane_inclusive_prod(value: Any) -> Any:
    """The product over this lane and the lower ones that make this call."""


@kernel_only
def plane_exclusive_prod(value: Any) -> Any:
    """The product over the lower lanes that make this call."""


@kernel_only
def plane_broadcast(value: Any, lane: int) -> Any:
    """`value` as one lane has it, for the whole plane."""


@kernel_only
def plane_shuffle(value: Any, lane: int) -> Any:
    """`value` as `lane` has it; beyond the plane's edge, the unit's own."""


@kernel_only
def plane_shuffle_xor(value: Any, mask: int) -> Any:
    """`plane_shuffle(value, UNIT_POS_PLANE ^ mask)`."""


@kernel_only
def plane_shuffle_up(value: Any, delta: int) -> Any:
    """`plane_shuffle(value, UNIT_POS_PLANE - delta)`."""


@kernel_only
def plane_shuffle_down(value: Any, delta: int) -> Any:
    """`plane_shuffle(value, UNIT_POS_PLANE + delta)`."""


@kernel_only
def plane_ballot(condition: Any) -> Any:
    """A u64 with bit `n` set if lane `n` makes this call and its condition holds."""


@kernel_only
def plane_elect() -> bool:
    """True for the lowest lane that makes this call."""


@kernel_only
def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Adds `value` to `array[index]` in one step, and gives the old item."""


@kernel_only
def atomic_sub(array: Any, index: Any, value: Any) -> Any:
    """Subtracts `value` from `array[index]` in one step, and gives the old item."""


@kernel_only
def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Keeps the lesser of `value` and `array[index]` in one step, and gives the old item."""


@kernel_only
def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Keeps the greater of `value` and `array[index]` in one step, and gives the old item."""


@kernel_only
def atomic_fmin(array: Any, index: Any, value: Any) -> Any:
    """As `atomic_min`, but a number is kept in preference to NaN, as by `np.fmin`."""


@kernel_only
def atomic_fmax(array: Any, index: Any, value: Any) -> Any:
    """As `atomic_max`, but a number is kept in preference to NaN, as by `np.fmax`."""


@kernel_only
def atomic_and(array: Any, index: Any, value: Any) -> Any:
    """Ands `value` into `array[index]` in one step, and gives the old item."""


@kernel_only
def atomic_or(array: Any, index: Any, value: Any) -> Any:
    """Ors `value` into `array[index]` in one step, and gives the old item."""


@kernel_only
def atomic_xor(array: Any, index: Any, value: Any) -> Any:
    """Xors `value` into `array[index]` in one step, and gives the old item."""


@kernel_only
def atomic_swap(array: Any, index: Any, value: Any) -> Any:
    """Puts `value` in `array[index]` in one step, and gives the old item."""


@kernel_only
def atomic_load(array: Any, index: Any) -> Any:
    """Reads `array[index]`, which other units may be changing."""


@kernel_only
def atomic_store(array: Any, index: Any, value: Any) -> Any:
    """Writes `array[index]`, which other units may be using, and gives the old item."""


@kernel_only
def atomic_cas(array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Puts `value` in `array[index]` if its bits are `expected`'s, and gives the old item."""


@kernel_only
def bitcast(dtype: Any, value: Any) -> Any:
    """The same bits as another type of the same size, which may be a vector."""


@kernel_only
def count_ones(value: Any) -> Any:
    """The number of set bits, in the type of `value`."""


@kernel_only
def leading_zeros(value: Any) -> Any:
    """The number of zeros above the highest set bit; the width for 0."""


@kernel_only
def trailing_zeros(value: Any) -> Any:
    """The number of zeros below the lowest set bit; the width for 0."""


@kernel_only
def reverse_bits(value: Any) -> Any:
    """The bits in the opposite order."""


@kernel_only
def mul_hi(a: Any, b: Any) -> Any:
    """The upper half of the full product of two integers."""


@kernel_only
def saturating_add(a: Any, b: Any) -> Any:
    """`a + b`, held to the limits of the type."""


@kernel_only
def saturating_sub(a: Any, b: Any) -> Any:
    """`a - b`, held to the limits of the type."""


def vector(*items: Any) -> Any:
    """A vector of these numbers, in their common type. Outside kernels it is a NumPy array."""
    return np.array(items)


def dot(a: Any, b: Any) -> Any:
    """The sum of the products of two vectors' elements."""
    return np.dot(a, b)


def cross(a: Any, b: Any) -> Any:
    """The cross product of two vectors of three."""
    return np.cross(a, b)


def length(v: Any) -> Any:
    """A vector's Euclidean length."""
    return np.linalg.norm(v)


def normalize(v: Any) -> Any:
    """A vector divided by its length."""
    return np.divide(v, length(v))


@kernel_only
def primitive(name: str, dtype: Any, *operands: Any) -> Any:
    """One pure IR operation with a result of type `dtype`. For cubepy's own routines."""


@kernel_only
def dynamic_shared(dtype: Any) -> Any:
    """The shared memory that the launch asks for with `dynamic_shared=`, as an array."""
