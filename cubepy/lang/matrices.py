"""Declares the functions of `cubepy.cmma`, which work on matrices that a plane holds."""

from __future__ import annotations

from typing import Any

from cubepy.lang.intrinsics import kernel_only


@kernel_only
def load(
    source: Any,
    index: Any,
    shape: tuple[int, int],
    *,
    stride: int | None = None,
    column_major: bool = False,
) -> Any:
    """The matrix whose first element is at `index`: a row and a column of a 2-D tensor.

    In a flat array `index` is one number, and `stride` is the distance between rows or, with
    `column_major`, between columns.
    """


@kernel_only
def store(
    target: Any, index: Any, matrix: Any, *, stride: int | None = None, column_major: bool = False
) -> None:
    """Writes a matrix where `load` would read it."""


@kernel_only
def fill(shape: tuple[int, int], value: Any, dtype: Any = None) -> Any:
    """A matrix with one value everywhere."""


@kernel_only
def from_units(rows: Any) -> Any:
    """A matrix of numbers that the 32 units of a plane have computed, with no trip through memory.

    Each unit gives 1, 2 or 4 rows of 2, 4 or 8 numbers. Unit `u`'s `rows[i][j]` becomes the element
    in row `8 * i + u // 4` and column `8 * (j // 2) + 2 * (u % 4) + j % 2`.
    """


@kernel_only
def mma(a: Any, b: Any, acc: Any, *, tf32: bool = False) -> Any:
    """`acc + a @ b`, in the type of `acc`.

    With `tf32`, a device may cut f32 factors to 10 bits of fraction, to use its tensor cores.
    """
