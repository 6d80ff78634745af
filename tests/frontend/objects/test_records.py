"""Structs, vectors and lists."""

import copy
import dataclasses
import heapq
from typing import NamedTuple

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    Array,
    CompileError,
    Comptime,
    F,
    Tensor,
    Vector,
    cross,
    cube,
    dot,
    f16,
    f32,
    f64,
    i32,
    i64,
    length,
    local,
    normalize,
    select,
    shared,
    sqrt,
    struct,
    sync_cube,
    u8,
    unroll,
    vector,
)
from tests.frontend.tools import agrees, define, lowered
from tests.tools import floats, ints, run


@struct
class Point:
    x: i32
    y: i32 = 5

    SCALE = 3

    def shift(self, by):
        self.x += by
        if by > 2:
            self.y -= 1
        return self

    @property
    def area(self):
        return self.x * self.y * self.SCALE

    @classmethod
    def diagonal(cls, v):
        return cls(v, v)

    @staticmethod
    def twice(v):
        return 2 * v

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)

    def __rmul__(self, k):
        return Point(k * self.x, k * self.y)

    def __neg__(self):
        return Point(-self.x, -self.y)

    def __abs__(self):
        return abs(self.x) + abs(self.y)

    def __getitem__(self, axis):
        return self.y if axis else self.x

    def __call__(self, t):
        return self.x + t * self.y


@struct
class Segment:
    start: Point
    end: Point


@struct
class Labelled(Point):
    label: i32 = 0

    def __post_init__(self):
        self.label += self.x


@struct
@dataclasses.dataclass(frozen=True, order=True)
class Version:
    major: i32
    minor: i32


ORIGIN = Point(1, 2)
PAIRS = [(0, 0), (1, 2), (3, -1), (4, 4), (7, 3), (-2, 5)]


def test_methods_and_operators(client):
    def used(a, b):
        p, q = Point(a, b), Point(y=a, x=1)
        r = -(p + 2 * q) + Point.diagonal(b) + ORIGIN
        special = abs(r), r[a > 1], p(3), p == Point(a), p != ORIGIN, Version(a, b) < Version(b, 3)
        tagged = Labelled(a, b, 10)
        return r.x, r.y, r.area, p.twice(a), *special, tagged.label, tagged.shift(b).area

    agrees(client, used, PAIRS)


def test_a_struct_has_an_identity(client):
    def aliased(a, b):
        p = Point(a, b)
        same, copied, changed = p, copy.copy(p), dataclasses.replace(p, y=9)
        line = Segment(p, Point(0, 0))
        for j in range(a):
            same.shift(j)
            if j == b:
                line.end.y += p.x
                break
        line.start.y += 100
        return p.x, p.y, copied.x, changed.y, line.end.y, line.start.x

    agrees(client, aliased, PAIRS)


def test_control_flow_chooses_between_structs(client):
    def chosen(a, b):
        best = ORIGIN
        for j in range(a):
            candidate = Point(b + j, b)
            if candidate.area > best.area:
                best = candidate
        walker = Point(a, a) if a > b else Point(b, b)
        for _ in range(b):
            walker = walker + best
            walker.x += 1
        nearest = Point(0, 0)
        for j in range(b):
            hit = Point(j, a)
            if hit.x % 2:
                nearest = hit
        nearest.x += 100
        first, second = (walker, best) if a % 2 else (best, walker)
        return nearest.x, nearest.y, best.y, first.x, second.y, (best, walker)[a & 1].x

    agrees(client, chosen, PAIRS)


@pytest.mark.parametrize(
    "body",
    [
        "r = p if c else q; r.x = 1; out[0] = p.x",
        "r = p if c else q; p.x = 1; out[0] = r.x",
        "r = ORIGIN if c else Point(1, 1); r.x = 1",
        "r = ps[0] if c else ps[1]; r.x = 1",
        "a = Segment(Point(1), Point(2)); r = a if c else Segment(Point(3), Point(4))\n"
        "r.end.x = 1; out[0] = a.end.x",
        "r = [p, q][out[0]]; r.x = 1; out[0] = q.x",
        "r = p\nfor j in range(out[0]): r.x += 1; r = q\nout[0] = p.x",
        "r = p if c else Point(1)\nfor j in range(out[0]): q.x += 1; out[j] = r.x; r = q",
        "u = v; v += 1; out[0] = u.x",
        "u = v\nfor j in range(out[0]): u += 1\nout[0] = v.x",
        "def bump(w): w *= 2\nbump(v); out[0] = v.x",
        "a = [p.x, 1]\nfor j in a: a.append(j)",
        "a = [p.x, 1]\nfor j in a: a.pop()",
        "a = [1]\nif c: a += [2]",
        "a = [3, 1]; heapq.heapify(a)",
        "Version(1, 2).major = 1",
    ],
)
def test_a_change_that_could_miss_a_name_is_refused(body):
    kernel = define(
        "@cube(launch=True)\ndef kernel(out: Array[i32], ps: Array[Point], c: bool):\n"
        "    p, q, v = Point(out[0]), Point(out[1]), vector(out[0], out[1])\n    "
        + body.replace("\n", "\n    "),
        **{
            "Point": Point,
            "Segment": Segment,
            "Version": Version,
            "ORIGIN": ORIGIN,
            "heapq": heapq,
        },
    )["kernel"]
    with pytest.raises(CompileError, match=r"change|another name|frozen|cannot depend") as caught:
        lowered(kernel)
    assert caught.value.line >= 4


def test_two_names_for_one_object_part_in_a_loop(client):
    def parted(a, b):
        p = q = Point(a, b)
        v = w = Vector[i32, 2](a, b)
        for _ in range(a):
            p, v = p + q, v + w
            q, w = 3 * q, 3 * w
        return p.x, q.y, *v, *w

    agrees(client, parted, PAIRS)


class Hit(NamedTuple):
    index: int
    score: int = 0


def test_named_tuples_and_dicts(client):
    def searched(a, b):
        best = Hit(-1)
        for j in range(a):
            if (j * b) % 5 > best.score:
                best = Hit(score=(j * b) % 5, index=j)
        named = {"a": a, **{"best": best}}
        return *best, named["best"].index, named["a"], *select(a > b, (a, 1), (b, 2))

    agrees(client, searched, PAIRS)


def test_a_sum_that_starts_at_zero_becomes_a_vector(client):
    @cube(launch=True)
    def kernel(x: Array[f32]):
        total = 0
        for half in range(2):
            for pair in x.vectorized(2)[half : half + 1]:
                total += pair
        x[:4] = (*total, *sum(pair * pair for pair in x.vectorized(2)))

    assert run(client, kernel, floats(1, 2, 3, 4))[0].tolist() == [4, 6, 10, 20]


def test_lists(client):
    def listed(a, b):
        items = [a, b] + [0] * 2
        alias, copied = items, items.copy()
        for k in unroll(range(3)):
            alias.append(a * k)
        alias += [b]
        items.insert(1, items.pop())
        items[a % 4] = 50
        for j in range(b):
            items[j] += j
        seen = 0
        for k, item in enumerate(items):
            items[-1] += 1  # the loop must see this
            seen += item * k
        head, *rest = items
        squares = [v * v for v in reversed(rest)]
        return *items, *copied, seen, head, len(rest), squares[b % 3], items[1:3] == [b, b]

    agrees(client, listed, PAIRS)


@struct
class Settings:
    data: Array[F]
    gain: F
    window: Point
    repeats: Comptime[int]

    def apply(self, i):
        for _ in unroll(range(self.repeats)):
            self.data[i] *= self.gain


def test_a_struct_as_an_argument(client):
    @cube(launch=True)
    def kernel(settings: Settings, offset: Vector[f32, 2]):
        if settings.window.x <= ABSOLUTE_POS < settings.window.y:
            settings.apply(ABSOLUTE_POS)
            settings.data[ABSOLUTE_POS] += offset.x - offset.y

    data = client.array(floats(1, 2, 3, 4))
    kernel[1, 4](Settings(data, 2.0, Point(1, 3), 3), (1.0, 0.25))
    assert data.numpy().tolist() == [1, 16.75, 24.75, 4]


@struct
class Particle:
    alive: bool
    at: Vector[f32, 3]
    charge: f16
    cell: Point
    kind: u8
    serial: i64

    def move(self, by):
        self.at += by
        self.at.z = -1


SPAWNED = Particle(True, (1, 2, 3), 0.5, Point(8, 9), 200, 2**40)


def test_structs_as_a_tensors_items(client):
    @cube(launch=True)
    def kernel(ps: Array[Particle]):
        i = ABSOLUTE_POS
        if not ps[i].alive:
            ps[i] = SPAWNED
        ps[i].move(SPAWNED.at * 2)
        p = ps[i]
        p.cell.shift(i)
        p.kind += 100
        p.charge *= 3
        ps[i].serial += p.cell.x

    ps = np.zeros(4, Particle)
    ps["alive"], ps["kind"], ps["charge"] = [True, False, True, True], 7, 2
    (found,) = run(client, kernel, ps, dim=4)
    assert found["alive"].all()
    assert found["at"].tolist() == [[2, 4, -1], [3, 6, -1], [2, 4, -1], [2, 4, -1]]
    assert found["cell"].tolist() == [(0, 0), (9, 9), (2, 0), (3, -1)]
    assert (found["kind"].tolist(), found["charge"].tolist()) == (
        [107, 44, 107, 107],
        [6, 1.5, 6, 6],
    )
    assert found["serial"].tolist() == [0, 2**40 + 9, 2, 3]


def test_structs_swap_and_live_in_shared_and_local_memory(client):
    @cube(launch=True)
    def kernel(ps: Array[Point]):
        i = ABSOLUTE_POS
        everyone, own = shared(Point, 4), local(Point, 2)
        everyone[i] = ps[i]
        sync_cube()
        own[0], own[1] = everyone[3 - i], ps[i]
        own[0], own[1] = own[1], own[0]
        ps[i] = own[i % 2]

    ps = np.array([(0, 1), (2, 3), (4, 5), (6, 7)], np.dtype(Point))
    assert run(client, kernel, ps, dim=4)[0].tolist() == [(0, 1), (4, 5), (4, 5), (0, 1)]


@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_vector_arithmetic(client, dtype):
    def computed(a, b, c):
        v, w = vector(a, b, c), Vector[float, 3](1, -2, 0.5)
        total = v * 2 - w / 4
        for j in range(3):
            total += v * j
            total[j] = total[j] + v[2 - j]
        total.y = 1 - total.x
        picked = select(v > w, v, -w)
        sizes = dot(v, w), v @ v, length(v), sum(v), max(v), v.min(), any(v < 0), len(v)
        return *total, *picked, *cross(v, w), *normalize(v), *sqrt(abs(v)), *v[1:], *sizes

    def numpys(a, b, c):
        v, w = np.array([a, b, c]), np.array([1, -2, 0.5])
        total = v * 5 - w / 4 + v[::-1]
        total[1] = 1 - total[0]
        norm = np.linalg.norm(v)
        sizes = v @ w, v @ v, norm, v.sum(), v.max(), v.min(), (v < 0).any(), 3
        picked = np.where(v > w, v, -w)
        return *total, *picked, *np.cross(v, w), *v / norm, *np.sqrt(abs(v)), *v[1:], *sizes

    agrees(client, computed, [(1, 2, 2), (-3, 0.5, 4)], dtype, rtol=1e-6, oracle=numpys)


def test_an_array_seen_as_vectors(client):
    @cube(launch=True)
    def kernel(x: Array[i32], width: Comptime[int]):
        vectors = x[1:].vectorized(width)
        if ABSOLUTE_POS < len(vectors):
            vectors[ABSOLUTE_POS] = vectors[ABSOLUTE_POS] * 2 + vector(*range(width))
            vectors[ABSOLUTE_POS].x = -1

    (x,) = run(client, kernel, np.arange(11, dtype=np.int32), 4, dim=3)
    assert x.tolist() == [0, -1, 5, 8, 11, -1, 13, 16, 19, 9, 10]


def test_tensors_of_vectors(client):
    @cube(launch=True)
    def kernel(points: Array[Vector[F, 3]], grid: Tensor[Vector[F, 3]], sizes: Array[i32]):
        i = ABSOLUTE_POS
        grid[i, 1] = points[i] + grid[i, 0]
        if i == 0:
            sizes[0], sizes[1], sizes[2] = len(points), grid.ndim, grid.size

    points = np.arange(6, dtype=np.float32).reshape(2, 3)
    grid, sizes = client.ones((2, 4, 3)), client.zeros(3, i32)
    kernel[2, 1](client.array(points), grid[::-1, ::2], sizes)
    right = np.ones((2, 4, 3))
    right[::-1, 2] += points
    np.testing.assert_array_equal(grid.numpy(), right)
    assert sizes.numpy().tolist() == [2, 2, 4]
    with pytest.raises(ValueError, match="`points`"):
        run(client, kernel, floats(1, 2, 3, 4), np.ones((2, 4, 3), f32), ints(0, 0, 0))
    with pytest.raises(ValueError, match="`grid`"):
        run(client, kernel, points, np.ones((2, 4, 6), f32), ints(0, 0, 0))


def test_outside_kernels_a_vector_is_numpys():
    assert Vector[f32, 3](1, 2, 3).tolist() == [1, 2, 3]
    assert Vector[u8, 2](7).dtype == np.uint8
    assert np.zeros(5, Vector[f32, 3]).shape == (5, 3)
