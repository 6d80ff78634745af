"""The built-ins that say where a unit is. With no axis in its name, one is linear, X fastest."""

from __future__ import annotations

from typing import Any


class Position:
    """A built-in that has a value only inside a kernel."""

    def __init__(self, name: str, kind: str, axis: int | None) -> None:
        self.name, self.kind, self.axis = name, kind, axis

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name


def _one(name: str, kind: str, axis: int | None = None) -> Any:
    return Position(name, kind, axis)


def _four(name: str, kind: str) -> tuple[int, int, int, int]:
    x, y, z = (_one(f"{name}_{letter}", kind, axis) for axis, letter in enumerate("XYZ"))
    return _one(name, kind), x, y, z


ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z = _four("ABSOLUTE_POS", "absolute")
UNIT_POS, UNIT_POS_X, UNIT_POS_Y, UNIT_POS_Z = _four("UNIT_POS", "unit")
CUBE_POS, CUBE_POS_X, CUBE_POS_Y, CUBE_POS_Z = _four("CUBE_POS", "cube")
CUBE_DIM, CUBE_DIM_X, CUBE_DIM_Y, CUBE_DIM_Z = _four("CUBE_DIM", "dim")
CUBE_COUNT, CUBE_COUNT_X, CUBE_COUNT_Y, CUBE_COUNT_Z = _four("CUBE_COUNT", "count")

PLANE_DIM: int = _one("PLANE_DIM", "plane_dim")
PLANE_POS: int = _one("PLANE_POS", "plane")
UNIT_POS_PLANE: int = _one("UNIT_POS_PLANE", "lane")
