"""Python's sequences, classes and iterators mean in a kernel what they mean outside it."""

import collections
import dataclasses
import enum
import itertools
import math
import operator
from typing import NamedTuple

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    UNIT_POS,
    Array,
    Tensor,
    Vector,
    atomic_add,
    cross,
    cube,
    dot,
    f32,
    i32,
    kernels,
    local,
    normalize,
    plane_shuffle_xor,
    struct,
    tile,
    vector,
)
from tests.frontend.tools import agrees, define, lowered

ROWS = [(3, 1, 2), (0, 0, 5), (4, 4, -1), (1, 7, 7)]
GRAVITY, LIGHT = Vector[f32, 3](0, -9.5, 0), normalize(vector(1, 2, 2))
TURN = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 2]])
only_debug = pytest.mark.only("debug")


class Pair(NamedTuple):
    first: int
    second: int = 0

    def __add__(self, other):
        return Pair(self.first + other.first, self.second + other.second)

    def __rmul__(self, factor):
        return Pair(self.first * factor, self.second * factor)

    def __eq__(self, other):
        return self.first == other.first

    def __lt__(self, other):
        return self.second < other.second

    def __bool__(self):
        return bool(self.first > 2)

    def __contains__(self, value):
        return self.first <= value <= self.second

    @classmethod
    def twice(cls, value):
        return cls(value, value)


class Span(collections.namedtuple("Span", "low high")):
    def width(self):
        return self.high - self.low


@struct
class Counter:
    count: i32
    note: i32 = dataclasses.field(default=0, compare=False)

    def step(self):
        self.count += 1
        return self.count

    def __add__(self, other):
        return Counter(self.count + other.count) if type(other) is Counter else NotImplemented

    @property
    def double(self):
        return self.count * 2

    @double.setter
    def double(self, value):
        self.count = value // 2


@struct
class Leaper(Counter):
    def step(self):
        return super().step() * 10

    def __radd__(self, other):
        return other.count - self.count


@struct
class Range:
    low: i32
    high: i32
    __steps: i32 = 1

    def __init__(self, a, b):
        self.low, self.high = (a, b) if a < b else (b, a)
        if a == b:
            self.__steps = 0

    def size(self):
        return self.high - self.low + self.__steps


@struct
class Square:
    side: i32
    area: i32 = dataclasses.field(init=False)
    scale: dataclasses.InitVar[int] = 1

    def __post_init__(self, scale):
        self.area = self.side**2 * scale


@only_debug
def test_a_struct_can_make_itself(client):
    def made(a, b, c):
        wider = dataclasses.replace(Square(a), side=b)
        return Range(a, b).low, Range(a, b).size(), Square(a, c).area, wider.area

    agrees(client, made, ROWS)


@only_debug
def test_a_named_tuples_own_operators_and_methods_are_used(client):
    def used(a, b, c):
        p, q = Pair(a, b), Pair(b, c)
        tests = p == q, p != Pair(a, c), p < q, p > q, bool(p), c in p
        return *(p + 2 * q), *tests, Pair.twice(c).second, Span(a, c).width(), len(p._fields)

    agrees(client, used, ROWS)


@only_debug
def test_a_struct_follows_pythons_object_model(client):
    def used(a, b, c):
        plain, leaper = Counter(a, b), Leaper(b)
        same = plain == Counter(a, c)
        plain.double = c
        present = hasattr(plain, "note"), getattr(plain, "other", 9)
        return same, plain.count, leaper.step(), plain + leaper, (plain + plain).count, *present

    agrees(client, used, ROWS)


@only_debug
def test_a_search_through_an_iterator_stops_at_its_answer(client):
    def searched(a, b, c):
        n = Counter(a)
        some = any(map(lambda _: n.step() % 3 == 0, range(c)))
        every = all(map(lambda _: n.step() % 4, range(9)))
        return some, every, b in map(lambda _: n.step() % 8, range(9)), n.count

    agrees(client, searched, ROWS)


def test_comprehensions_of_a_run_time_length_reduce(client):
    def reduced(a, b, c):
        nearest = min((abs(k * k - c), k) for k in range(a + 1))
        return (
            *nearest,
            sum([k * b for k in range(a) if k != 1]),
            sum((k for k in range(a)), start=c),
            max((k for k in range(a)), key=lambda k: k * b % 3, default=-1),
            next((k for k in range(b) if k * k > c), -1),
            next(k for k in range(100) if k > a),
        )

    agrees(client, reduced, ROWS)


def test_sequences_are_ordered_and_searched(client):
    def ordered(a, b, c):
        items = [a, b, c, 1]
        by_parity = sorted(items, key=lambda v: v % 2, reverse=True)
        found = items.index(max(items)), (a, b, c).count(b)
        items.sort()
        items[1:3] = items[2:0:-1]
        place, _ = max(enumerate((a, b, c)), key=operator.itemgetter(1))
        return *by_parity, *found, *items, place, *min((a, b), (b, c))

    agrees(client, ordered, ROWS)


@only_debug
def test_products_of_run_time_ranges_and_dicts_from_pairs(client):
    def walked(a, b, c):
        digest = 0
        for i, j, k in itertools.product(range(a), range(c, 0, -2), (b, 2)):
            digest = (digest * 7 + i + 3 * j + k) % 1000
        for i, j in np.ndindex(a, b):
            digest = (digest * 5 + i - j) % 1000
        powers, named = {n: a**n for n in range(3)}, dict(zip("xy", (b, c), strict=True))
        late = [lambda: n + a for n in range(3)]  # noqa: B023
        return digest, powers[2], named["y"], late[0]()

    agrees(client, walked, ROWS)


def test_numpy_arrays_from_outside_are_vectors_too(client):
    @cube(launch=True)
    def shade(v: Array[Vector[f32, 3]]):
        own, tint = v[ABSOLUTE_POS], LIGHT
        for _ in range(ABSOLUTE_POS):
            tint = tint * own.x + (1, 2, 3)
        own[:2] = TURN[:2] @ own
        v[ABSOLUTE_POS] = own @ TURN + GRAVITY * dot(own, LIGHT) + cross(tint, LIGHT) + GRAVITY.y

    v = np.arange(9, dtype="f4").reshape(3, 3)
    right = v.astype("f8")
    for n, own in enumerate(right):
        tint = light = np.array([1, 2, 2]) / 3
        for _ in range(n):
            tint = tint * own[0] + (1, 2, 3)
        own[:2] = TURN[:2] @ own
        own[:] = own @ TURN + GRAVITY * (own @ light) + np.cross(tint, light) - 9.5
    shade.launch(client, 1, 3, v)
    np.testing.assert_allclose(v, right, rtol=1e-5)


@cube
def lift(v: Vector[f32, 2], by):
    v.y += by


@only_debug
def test_an_annotated_function_changes_the_callers_vector_of_literals(client):
    @cube(launch=True)
    def lifted(out: Array[f32]):
        v = vector(1.0, 2.0)
        for k in range(len(out)):
            lift(v, k)
        out[0] = v.y

    lifted.launch(client, 1, 1, out := np.zeros(4, "f4"))
    assert out[0] == 8


def test_atomics_take_vectors_and_shuffles_take_tuples_and_structs(client):
    @cube(launch=True)
    def gather(totals: Array[Vector[f32, 3]], swapped: Tensor[i32]):
        atomic_add(totals, UNIT_POS % 2, vector(1, UNIT_POS, 0.5))
        place, counter = plane_shuffle_xor((UNIT_POS, Counter(UNIT_POS * 10)), 1)
        swapped[UNIT_POS] = place, counter.count

    totals, swapped = np.zeros((2, 3), "f4"), np.zeros((4, 2), "i4")
    gather.launch(client, 1, 4, totals, swapped)
    assert totals.tolist() == [[2, 2, 1], [2, 4, 1]]
    assert swapped.tolist() == [[1, 10], [0, 0], [3, 30], [2, 20]]


@only_debug
def test_a_name_can_hold_a_new_local_array_in_a_later_loop(client):
    @cube(launch=True)
    def reused(out: Tensor[f32]):
        scratch = local(f32, 2)
        for k in range(len(out)):
            scratch = local(f32, (2, 2))[0]
            scratch[:] = k, 1
            out[k] = [[scratch[0], 2], (3, scratch[1])]

    reused.launch(client, 1, 1, out := np.zeros((2, 2, 2), "f4"))
    assert out.tolist() == [[[0, 2], [3, 1]], [[1, 2], [3, 1]]]


def test_a_small_array_can_be_assigned_to_one_that_it_overlaps(client):
    @cube(launch=True)
    def shifted(out: Tensor[i32]):
        a = local(i32, (2, 3))
        a[:] = out
        a[:, 1:] = a[:, :-1]
        a[:] = a[1], a[0, ::-1]
        out[:] = a

    shifted.launch(client, 1, 1, out := np.arange(6, dtype="i4").reshape(2, 3))
    assert out.tolist() == [[3, 3, 4], [1, 0, 0]]


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("t[tile.arange(4)]", "tile.gather"),
        ("t + x", "tile.load"),
        ("t[:] = x", "tile.store"),
        ("z + 1", r"\.load\(\)"),
        ("z[:] = x", r"\.store\("),
        ("k(z, t)", "cannot launch another"),
        ("kernels.softmax(x)", "only the host"),
    ],
)
def test_a_tensor_that_is_used_as_a_tile_is_told_what_to_write(line, hint):
    head = "@tile.kernel\ndef k(z: tile.Partition[f32], t: Tensor[f32]):\n    x = z.load()\n"
    kernel = define(f"{head}    {line}", tile=tile, kernels=kernels)["k"]
    with pytest.raises(cubepy.CompileError, match=f"hint: .*{hint}"):
        kernel.compile("ptx", {"z.shape": 4, "t.ndim": 1})


@only_debug
def test_a_matrix_takes_maths_but_no_plane_operation(client):
    @cube(launch=True)
    def mapped(t: Tensor[f32], function: cubepy.Comptime):
        m = cubepy.cmma.load(t, (0, 0), (8, 8))
        cubepy.cmma.store(t, (0, 0), f32(function(round(m), 2)))

    t = np.linspace(1, 9, 64, dtype="f4").reshape(8, 8)
    right = np.log2(np.rint(t))
    mapped.launch(client, 1, 32, t, math.log)
    np.testing.assert_allclose(t, right, rtol=1e-6)
    with pytest.raises(cubepy.CompileError, match="cannot take a matrix"):
        mapped.launch(client, 1, 32, t, plane_shuffle_xor)


class Shade(enum.Enum):
    DARK, LIGHT = 1, 2


class Padded(Span):
    def __len__(self):
        return 4


@struct
class Watched:
    value: f32

    def __setattr__(self, name, value):
        object.__setattr__(self, name, value * 2)


@dataclasses.dataclass
class Plain:
    value: float


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("it = iter((1, 2))\nfor j in range(i): x[j] = next(it)", "walked only once"),
        ("it = iter((1, 2))\nif i: next(it)\nx[0] = next(it)", "walked only once"),
        ("it = itertools.chain((1, 2))\nfor j in it: break\nx[0] = sum(it)", "walked only once"),
        ("x[i] = next(ticket)", "compiling would use up"),
        ("if i: np.add(LIGHT, 1, out=LIGHT)", "changes the array"),
        (
            "a = local(f32, 1)\nfor j in range(i): b = local(f32, 1); b[0] = a[0]; a = b",
            "each trip reuses its memory",
        ),
        ("v = vector(1, 2)\nlift(v, 1)\nx[0] = v.y", "through another name"),
        ("x[0] = len(Padded(i, i))", "its own __new__, __len__"),
        ("x[0] = Watched(x[1]).value", "its own __setattr__"),
        ("x[0] = Plain(x[1]).other", "has no attribute `other`"),
        ("x[0] = copy.deepcopy([i, i])[0]", r"use copy\.copy"),
        ("shade = Shade.DARK if i else 1", r"(?s)Shade\.DARK.*only with others"),
        ("x[0] = [1, 2].index(3)", "no such item"),
        ("x[0] = local(f32, 2) @ vector(1, 2, 3)", "differ in length"),
        ("x[0] = sorted([x[j] for j in range(300)])[0]", "past the limit of 64"),
        ("x[0] = super().real", "only in a method"),
    ],
)
def test_what_cannot_mean_the_same_is_refused(lines, message):
    names = dict(ticket=itertools.count(), lift=lift, LIGHT=LIGHT, Watched=Watched)
    body = "".join(f"    {line}\n" for line in lines.splitlines())
    source = f"@cube(launch=True)\ndef k(x: Array[f32]):\n    i = ABSOLUTE_POS\n{body}"
    with pytest.raises(cubepy.CompileError, match=message) as caught:
        lowered(define(source, Padded=Padded, Plain=Plain, Shade=Shade, **names)["k"])
    assert caught.value.line == source.count("\n")
