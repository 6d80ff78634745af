"""What users of Python and NumPy write without thinking: it works, or the error says what to do."""

import collections
import random
import sys
import time
from typing import NamedTuple

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, Tensor, Vector, cube, f16, f32, i32, struct, tile, u8
from tests.frontend.tools import agrees, define, lowered

GRID = [[1, 2, 3], [4, 5, 6]]
RAGGED = [[1], [2, 3]]
STEPS = np.array([[0, 1], [1, 0], [-1, 2]])
DIGITS = b"0123456789abcdef"


@struct
class Tally:
    count: i32
    total: i32 = 0

    def add(self, value):
        self.count += 1
        self.total += value
        return self

    def __iadd__(self, value):
        self.total += value
        return self

    @property
    def rest(self):
        return self.total % self.count


class Point(NamedTuple):
    x: int
    y: int

    def moved(self, by):
        return Point(self.x + by, self.y)

    @property
    def area(self):
        return self.x * self.y


def test_a_change_reaches_the_item_that_a_run_time_index_picks(client):
    def picks(a, b):
        sums = [[0] * 3 for _ in range(2)]
        first = sums[0]
        for i in range(2):
            for j in range(3):
                sums[i][j] += a * i + j
        sums[a % 2][b % 3] = 77
        tallies = [Tally(0), Tally(0), Tally(1)]
        tallies[a % 3].add(b)
        tallies[b % 3].total -= 5
        tallies[a % 2] += 100
        scale = (lambda v: v + 1, lambda v: v * 2)[a % 2](b)
        rest = tallies[a % 3].rest  # only the picked one may divide
        return *first, sums[1][b % 3], *[t.total for t in tallies], scale, rest

    agrees(client, picks, [(a, b) for a in range(4) for b in range(3)])


def test_vectors_in_a_list_accumulate(client):
    @cube(launch=True)
    def spread(x: Array[Vector[f32, 2]], out: Array[Vector[f32, 2]]):
        sums = [Vector[f32, 2](0) for _ in range(3)]
        for n, v in enumerate(x):
            sums[n % 3] += v
            sums[n % 2].y += 1
        out[0], out[1], out[2] = sums

    x, out = np.arange(14, dtype="f4").reshape(7, 2), np.zeros((3, 2), "f4")
    spread.launch(client, 1, 1, x, out)
    assert out.tolist() == [
        (x[n::3].sum(0) + (0, more)).tolist() for n, more in enumerate((4, 3, 0))
    ]


def test_comptime_tables_of_any_spelling(client):
    def looked_up(a):
        p, q, r = GRID[a % 2]
        doubled = [2 * v for v in STEPS[a % 3]]
        return p, q + r, GRID[a % 2][a % 3], RAGGED[a % 2][-1], *doubled, DIGITS[a]

    agrees(client, looked_up, range(16))


def test_a_row_of_a_table_is_still_checked(client):
    @cube(launch=True)
    def read(out: Array[i32], row: int):
        out[0], out[1] = STEPS[row]

    out = client.full(2, 9, i32)
    with pytest.raises(IndexError, match="index 3 is out of bounds for axis 0 of `STEPS`"):
        read[1, 1](out, 3)
        client.sync()
    assert out.numpy().tolist() == [9, 9]


def test_a_row_unpacks_if_it_has_that_many_items(client):
    @cube(launch=True)
    def volumes(boxes: Tensor[f32], out: Array[f32]):
        w, h, d = boxes[ABSOLUTE_POS]
        out[ABSOLUTE_POS] = w * h * d + Vector[f32, 3](boxes[ABSOLUTE_POS]).z

    boxes, out = np.arange(16, dtype="f4").reshape(4, 4), np.zeros(4, "f4")
    volumes.launch(client, 1, 4, boxes[:, :3], out)
    assert out.tolist() == (boxes[:, :3].prod(1) + boxes[:, 2]).tolist()
    for width in (2, 4):
        with pytest.raises(ValueError, match="unpacks 3 items, but `boxes` has another number"):
            volumes.launch(client, 1, 4, boxes[:, :width], out)


def test_named_tuples_and_dicts_have_their_methods(client):
    def used(a, b):
        point, named = Point(a, 2).moved(b)._replace(y=b), dict(a=a, b=b)
        weighted = sum(len(key) * value for key, value in named.items())
        return point.area, weighted, named.get("c", 7), max(named.values()), len([*named])

    agrees(client, used, [(1, 2), (-3, 5)])


@pytest.mark.parametrize("dtype", [u8, i32, f16, f32], ids=str)
def test_reductions_of_arrays_and_vectors_follow_numpy(client, dtype):
    @cube(launch=True)
    def reduce(x: Array, out: Array[f32]):
        v = x.vectorized(4)[0]
        out[:5] = x.sum(), v.sum(), x[2:5].prod(), x.mean(), np.dot(x[3:6], x[4:7])
        out[5:] = x.argmax(), np.argmin(x), v.argmax(), max(x[:0], default=-1), x[3:7] @ v

    x, out = np.ones(3000, dtype), np.zeros(10, "f4")
    x[:7] = 200, 250, 250, 3, 0, 5, 0
    reduce.launch(client, 1, 1, x, out)
    sums = x.sum(), x[:4].sum(), x[2:5].prod(), x.mean(), np.dot(x[3:6], x[4:7])
    np.testing.assert_allclose(out, [*sums, 1, 4, 1, -1, x[3:7] @ x[:4]], rtol=1e-6)


def test_the_first_nan_is_the_extreme(client):
    @cube(launch=True)
    def extremes(x: Array[f32], out: Array[i32]):
        out[:] = x.argmin(), x.argmax(), x[0].view(i32)
        x[1:].fill(2)

    x, out = np.array([1, -5, np.nan, 9, np.nan], "f4"), np.zeros(3, "i4")
    right = [x.argmin(), x.argmax(), x[0].view("i4")]
    extremes.launch(client, 1, 1, x, out)
    assert (out.tolist(), x.tolist()) == (right, [1, 2, 2, 2, 2])


def test_numpys_functions_take_tiles(client):
    def of_rows(x):
        ends = np.where(x > 0, x, 0).mean(1) + np.sum(x, axis=1) + np.argmax(x, 1) + len(x)
        tests = (x > 7).any(1) * 2 + np.all(x > -8, axis=1) * 4
        return ends + tests + np.dot(x, np.transpose(x)).max(0) + np.cumsum(x.ravel())[:6]

    compiled = cube(of_rows)

    @tile.kernel
    def run(out: tile.Partition[f32], x: Tensor[f32]):
        out.store(compiled(tile.load(x, (0, 0), (6, 10))))

    x, out = np.random.default_rng(0).integers(-9, 10, (6, 10)).astype("f4"), client.zeros(6)
    run(out.partition(6), x)
    np.testing.assert_allclose(out.numpy(), of_rows(x), rtol=1e-6)


def test_an_assert_shows_its_numbers(client):
    @cube(launch=True)
    def positive(x: Array):
        assert x[ABSOLUTE_POS] > 0, f"item {ABSOLUTE_POS} is {x[ABSOLUTE_POS]:.2f}"

    for dtype in ("f2", "f4", "f8", "i1"):
        with pytest.raises(AssertionError, match=r"failed: item 2 is -3\.00, in kernel"):
            positive.launch(client, 1, 4, np.array([1, 2, -3, 4], dtype))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sync_cube", r"(?s)is not called.*write sync_cube\(\)"),
        ("x[i] = random.random()", "give every unit and launch one value"),
        ("x[i] = random.gauss(0, 1)", "give every unit and launch one value"),
        ("x[i] = np.random.rand()", "give every unit and launch one value"),
        ("x[i] = rng.normal()", "give every unit and launch one value"),
        ("x[i] = time.time()", "give every unit and launch one value"),
        ("if i > 2: sys.exit(1)", "`return` ends the unit"),
        ("if i > 2: exit()", "`return` ends the unit"),
        ("queue.append(1)", "cannot change a comptime deque"),
        ("x[threadIdx.x] = 1", "cubepy's name is UNIT_POS_X"),
        ("x[i] = tensor[i]", "pass it as an argument"),
        ("atomic_add(x[0], 1)", r"write atomic_add\(\w+, index, value\)"),
        ("print('%d' % i)", "use an f-string"),
        ("print('x' + str(i))", "use an f-string"),
        ("for j in len(x): pass", r"write range\(\.\.\.\)"),
        ("x[i] = x[1:]", "index it, to get one number"),
        ("x[i] = u8(300)", "u8 holds 0 to 255"),
    ],
)
def test_a_habit_that_cannot_work_is_told_what_to_write(line, message):
    names = dict(
        random=random, sys=sys, time=time, rng=np.random.default_rng(0), queue=collections.deque()
    )
    source = f"@cube(launch=True)\ndef k(x: Array[f32]):\n    i = ABSOLUTE_POS\n    {line}"
    with pytest.raises(cubepy.CompileError, match=message) as caught:
        lowered(define(source, tensor=cubepy.client("cpu").ones(2), **names)["k"])
    assert caught.value.location.line == 4


def test_one_random_number_can_be_asked_for():
    @cube(launch=True)
    def drawn(x: Array[f32]):
        x[ABSOLUTE_POS] = cubepy.comptime(random.Random(5).random())

    drawn.launch("cpu", 1, 2, x := np.zeros(2, "f4"))
    assert x.tolist() == [np.float32(random.Random(5).random())] * 2
