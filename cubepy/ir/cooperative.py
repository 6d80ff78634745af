"""Vulkan's cooperative matrices, as data: the shape of a product, and its three fragments.

Vulkan does not say which lane holds which element of a matrix. A client finds that out when it
opens the device (`runtime/vulkan/matrices.py`). With the answer as three `Layout`s, a product is
an `mma` on ordinary values, as it is on CUDA, and any other operation can work on its results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubepy.ir.layouts import Layout
from cubepy.ir.types import DType, f32, i32

LEFT, RIGHT, RESULT = range(3)  # the roles of a matrix, by SPIR-V's numbers for them


class CooperativeProduct(NamedTuple):
    """Adds to a matrix of `rows` by `columns` the product of two matrices of `dtype`."""

    dtype: DType
    rows: int
    columns: int
    depth: int
    lanes: int  # of the plane
    layouts: tuple[Layout, ...] = ()  # by role

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}.{self.dtype}"

    @property
    def result_type(self) -> DType:
        return f32 if self.dtype.is_float else i32

    def shape(self, role: int) -> tuple[int, int]:
        return ((self.rows, self.depth), (self.depth, self.columns), (self.rows, self.columns))[
            role
        ]

    def values(self, role: int) -> int:
        """How many values each lane has of that matrix. A factor's items are packed into words."""
        rows, columns = self.shape(role)
        return rows * columns * (4 if role == RESULT else self.dtype.itemsize) // (4 * self.lanes)


def product_for(
    products: Sequence[CooperativeProduct], left: DType, right: DType, total: DType
) -> CooperativeProduct | None:
    suited = (how for how in products if left is right is how.dtype and total is how.result_type)
    return next(suited, None)
