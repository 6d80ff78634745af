"""Fields that are enums or tuples, NumPy's record dtypes, and atomics on fields."""

import enum
from typing import NamedTuple

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    Array,
    CompileError,
    Tensor,
    Vector,
    atomic_add,
    atomic_max,
    cube,
    f32,
    i16,
    i32,
    struct,
    u8,
    vector,
)


class Phase(enum.IntEnum):
    SOLID = 1
    LIQUID = 5


class Span(NamedTuple):
    start: i16
    width: f32


@struct
class Cell:
    phase: Phase
    size: tuple[f32, f32]
    tag: tuple[u8, f32]
    span: Span


def test_enum_and_tuple_fields(client):
    @cube(launch=True)
    def kernel(cells: Array[Cell], like: Cell):
        i = ABSOLUTE_POS
        cell = cells[i]
        width, height = cell.size
        if cell.phase is Phase.SOLID:
            cell.phase, cell.size = like.phase, (height * like.size[1], width)
            cell.tag = i, cell.span.width
        else:
            cells[i] = Cell(Phase.SOLID, (1, 2), like.tag, Span(-i, width))

    cells = np.zeros(2, Cell)
    cells["phase"], cells["size"], cells["span"] = [*Phase], [(3, 4), (5, 6)], (0, 0.5)
    kernel.forall(2, client=client)(cells, Cell(Phase.LIQUID, (0, 10), (7, 8), Span(0, 0)))
    right = [(5, (40, 3), (0, 0.5), (0, 0.5)), (1, (1, 2), (7, 8), (-1, 5))]
    np.testing.assert_array_equal(cells, np.array(right, Cell))


FIELDS = [
    ("flag", "u1"),
    ("mass", "f4"),
    ("at", "f4", 3),
    ("inner", [("id", "i2"), ("m", "i4", (2, 2))]),
]
ALIGNED, PACKED = np.dtype(FIELDS, align=True), np.dtype(FIELDS)


def change(records, i):
    r = records[i]
    r["at"] = r["at"][::-1] * r["mass"] + r["at"][i]
    records[i]["mass"] += r["flag"]
    r["inner"]["m"][1, 0] = int(r["inner"]["id"]) - 70000
    records["flag"][i] = len(r)


@pytest.mark.parametrize(
    ("declared", "dtype"), [(Array, ALIGNED), (Tensor, PACKED), (Array[PACKED], PACKED)]
)
def test_a_record_dtype_is_taken_as_it_is(client, declared, dtype):
    @cube(launch=True)
    def kernel(records: declared):
        change(records, ABSOLUTE_POS)

    rows = [(n + 1, n - 0.5, (1, 2, n), (-n, [[1, 2], [3, 4]])) for n in range(3)]
    records, right = np.array(rows, dtype), np.array(rows, dtype)
    for i in range(3):
        r = right[i]
        r["at"] = r["at"][::-1] * r["mass"] + r["at"][i]
        r["mass"] += r["flag"]
        r["inner"]["m"][1, 0], r["flag"] = int(r["inner"]["id"]) - 70000, 4
    kernel.forall(3, client=client)(records)
    np.testing.assert_array_equal(records, right)


@struct
class Body:
    count: u8
    best: i32
    force: Vector[f32, 3]


def test_a_struct_takes_a_packed_array_of_its_fields():
    @cube(launch=True)
    def kernel(bodies: Array[Body]):
        bodies[ABSOLUTE_POS] = Body(1, -2, vector(3, 4, ABSOLUTE_POS))

    bodies = np.zeros(2, [("count", "u1"), ("best", "i4"), ("force", "f4", 3)])
    kernel.forall(2, client="debug")(bodies)
    assert bodies["best"].tolist() == [-2, -2] and bodies["force"][1].tolist() == [3, 4, 1]


def test_units_cannot_share_a_misaligned_field():
    @cube(launch=True)
    def updates(records: Array):
        records[0]["mass"] += 1

    @cube(launch=True)
    def adds(records: Array):
        atomic_add(records["mass"], 0, 1)

    for kernel, message in ((updates, "no atomic"), (adds, "align=True")):
        with pytest.raises(CompileError, match=message):
            kernel.forall(4, client="debug")(np.zeros(1, PACKED))


def test_atomics_on_fields(client):
    @cube(launch=True)
    def kernel(bodies: Array[Body]):
        i = ABSOLUTE_POS
        atomic_max(bodies["best"], i % 2, i)
        atomic_add(bodies["force"], 0, vector(1, 2, 3))
        atomic_add(bodies[1].force, i % 3, 1)

    bodies = np.zeros(2, Body)
    kernel.forall(10, client=client)(bodies)
    assert bodies["best"].tolist() == [8, 9]
    assert bodies["force"].tolist() == [[10, 20, 30], [4, 3, 3]]
