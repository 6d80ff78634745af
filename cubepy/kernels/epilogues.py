"""What `linear` does to a product before storing it: scale, bias, activation and residual."""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Comptime, Tensor, cube, tile, ufunc
from cubepy.kernels.plans import launch


class Epilogue(NamedTuple):
    """`scales` and `bias` have an item for each column, and `residual` one for each result."""

    factor: float | None = None
    scales: Tensor[Any] | None = None
    bias: Tensor[Any] | None = None
    activation: Comptime[Any] = None
    residual: Tensor[Any] | None = None

    def of_columns(self, columns: slice) -> Epilogue:
        fields: list[Any] = [x[..., columns] if isinstance(x, Tensor) else x for x in self]
        return Epilogue(*fields)


NOTHING = Epilogue()


@ufunc
def _activated(value: Any, activation: Any) -> Any:
    """As a ufunc, it gives the activation one number at a time, and never a tile."""
    return activation(value)


@cube
def _finished(value: Any, epilogue: Any, of_column: Any, of_item: Any) -> Any:
    dtype = value.dtype
    if epilogue.factor is not None:
        value = value * epilogue.factor
    if epilogue.scales is not None:
        value = value * of_column(epilogue.scales).astype(dtype)
    if epilogue.bias is not None:
        value = value + of_column(epilogue.bias).astype(dtype)
    if epilogue.activation is not None:
        value = _activated(value, epilogue.activation)
    if epilogue.residual is not None:
        value = value + of_item(epilogue.residual).astype(dtype)
    return value


@cube
def finished_item(value: Any, epilogue: Any, row: int, column: int) -> Any:
    return _finished(value, epilogue, lambda x: x[column], lambda x: x[row, column])


@cube
def item_finisher(epilogue: Any, row: int, column: int, is_wanted: Any) -> Any:
    """As `finished_item`, as a function of the value. The loads start now, if it `is_wanted`."""

    def fetched(x: Any, *index: int) -> Any:
        return None if x is None else x[index] if is_wanted else x.dtype(0)

    scales, bias = fetched(epilogue.scales, column), fetched(epilogue.bias, column)
    loaded = epilogue._replace(
        scales=scales, bias=bias, residual=fetched(epilogue.residual, row, column)
    )
    return lambda value: _finished(value, loaded, lambda x: x, lambda x: x)


@cube
def finished_tile(values: Any, epilogue: Any, row: int, column: int) -> Any:
    """The row and the column count tiles."""
    shape = values.shape
    return _finished(
        values,
        epilogue,
        lambda x: tile.load(x, column, shape[1]),
        lambda x: tile.load(x, (row, column), shape),
    )


@cube(launch=True)
def _finish(out: Tensor[Any], parts: Tensor[Any], epilogue: Epilogue) -> None:
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    total = parts[0, row, column]
    for part in range(1, len(parts)):
        total += parts[part, row, column]
    out[row, column] = finished_item(total, epilogue, row, column)


def finish(out: Tensor[Any], parts: Tensor[Any], epilogue: Epilogue) -> None:
    """Adds up `parts`, of (parts, rows, columns), and applies the epilogue item by item."""
    launch(_finish.forall(out.shape[::-1]), out, parts, epilogue)
