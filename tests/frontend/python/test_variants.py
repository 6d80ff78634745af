"""None, unset names, enums and classes that run time chooses; `raise`; and patterns."""

import dataclasses
import enum
import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest

from cubepy import Array, CompileError, CubeError, cube, i32, i64, struct, vector
from tests.frontend.tools import agrees, define, lowered


class State(enum.Enum):
    IDLE, BUSY, DONE = "idle", "busy", "done"

    def after(self, k):
        if self is State.IDLE:
            return State.BUSY if k % 2 else self
        return State.DONE if k % 3 == 0 and self == State.BUSY else self


class Level(enum.IntEnum):
    LOW, MIDDLE, HIGH = 0, 1, 2


class Side(enum.Enum):
    LEFT, RIGHT = 0, 1


@struct
class Circle:
    radius: i64

    def area(self):
        return 3 * self.radius**2


@dataclasses.dataclass
class Box:
    width: int
    height: int

    def area(self):
        return self.width * self.height


class Hit(NamedTuple):
    at: int
    weight: int


COSTS, BOXES = {State.IDLE: 1, State.BUSY: 5, State.DONE: 9}, (Box(1, 2), Box(3, 4), Box(5, 6))
ROWS = [(a, b) for a in (0, 1, 2, 4, 9) for b in (0, 1, 3, 6)]


def find(a, b):
    for k in range(a):
        if k * k > b:
            return Hit(k, k + b)


def optional(a, b):
    best = previous = None
    steps = 0
    for k in range(a):
        if best is None or k * b % 5 > best:
            best = k * b % 5
        if k > 0:
            steps += k - previous
        previous = k
    hit, v = find(a, b), vector(a, b) if a > b else None
    weight = hit.weight if hit else -1
    if hit is not None:
        at, _ = hit
        weight += at
    first = next((k for k in range(a) if k > b), None)
    tests = best is None, best == 3, best != 0, first in (None, 1), isinstance(hit, Hit)
    return best or -1, steps, weight, *tests, max(first, 2) if a > b + 1 else 0, v is None or v[1]


def unset(a, b):
    for k in range(a):
        if k:
            last = 2 * older  # noqa: F821
        older = k + b  # noqa: F841
    if b > 2:
        large = b
    for k in range(a + 1):
        square = k * k
    while b >= 0:
        step, b = b, b - 2
    box = Box(None, 0)
    for k in range(a):
        box.height += k - box.width if k else 0
        box.width = k * k
    return last if a > 1 else 0, large if step > 2 else 0, square, step, box.height


def enums(a, b):
    state, cost = State.IDLE, 0
    for k in range(a):
        state = state.after(k + b)
        cost += COSTS[state] + len(state.value)
    match state:
        case State.IDLE | State.DONE:
            cost += 100
    level, side, word = Level(a % 3), Side(b % 2), "few" if a < 3 else "many"
    tests = state in (State.BUSY, State.DONE), state.name == "DONE", level is Level.HIGH
    return cost + level.value, *tests, side is Side.LEFT, side.value, word == "few", word.count("a")


def shape_of(a, b):
    return None if a == 1 else Circle(a) if a > b else Box(a, b) if b > 1 else Hit(a, b)


def classes(a, b):
    shape = shape_of(a, b)
    match shape:
        case Circle(4) | Box(height=6, width=2):
            kind = 1
        case Circle(size) | Box(_, size) if size > 2:
            kind = 10 * size
        case Box() as box:
            kind = -box.width
        case Hit(0, weight):
            kind = weight + 7
        case None:
            kind = 5
        case _:
            kind = 6
    match (int(a), b, 3), {"k": a}:
        case (int(first), *rest), {"k": 0 | 9}:
            kind += first + sum(rest)
    area = shape.area() if isinstance(shape, Circle | Box) else 0
    if isinstance(shape, Box):
        shape.width += 1
        area += shape.area()
    chosen = BOXES[0] if a > b else BOXES[2]
    return kind, area, BOXES[a % 3].area(), chosen.height


def root(n):
    if n < 0:
        raise ValueError(f"{n} is negative")
    return math.isqrt(n)


def fail(message):
    raise ValueError(message)


def guarded(a, b):
    if a > 100:
        raise NotImplementedError
    if a < 0:
        b = abs(root(a)) + 1
    function = root if a > b else abs
    return function(a + b), a if b < 50 else fail("too large")


@pytest.mark.parametrize("function", [optional, unset, enums, classes, guarded])
def test_it_gives_what_python_gives(client, function):
    agrees(client, function, ROWS, np.int64, oracle=lambda a, b: function(int(a), int(b)))


class OwnError(LookupError):
    pass


def failing(case):
    if case > 100:
        late = 1
    nothing = find(case, 50)
    match case:
        case 0:
            return root(case - 3)
        case 1:
            return late
        case 2:
            return (case if case > 50 else None) + 1
        case 3:
            return nothing.at
        case 4:
            return {1: 2, 3: 4}[case]
        case 5:
            return Side(case).value
        case 6:
            raise OwnError("gone")
        case 7:
            raise IndexError(case)
    return 1


def test_a_fault_has_pythons_class_and_stops_the_unit(client):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        x[1] = failing(x[0])

    texts = ["-3 is negative", "`late` is read before", "is None", "is None", "no such key: 4"]
    for case, text in enumerate([*texts, "no member with this value: 5", "OwnError: gone", "^7"]):
        with pytest.raises(Exception) as python:
            failing(case)
        x = client.array(np.array([case, -1], np.int32))
        with pytest.raises(LookupError if case == 6 else python.type, match=text) as caught:
            kernel.launch(client, 1, 1, x)
            client.sync()
        assert isinstance(caught.value, CubeError) and __file__ in str(caught.value)
        assert type(pickle.loads(pickle.dumps(caught.value))) is caught.type
        assert x.numpy()[1] == -1


def test_print_shows_the_option(interpreter, capsys):
    def show(k):
        print(find(k, 1), f"{State.DONE if k else State.IDLE}!", Box(k, 2))

    @cube(launch=True)
    def kernel(n: int):
        for k in range(0, n, 3):
            show(k)

    kernel.launch(interpreter, 1, 1, 4)
    interpreter.sync()
    found = capsys.readouterr().out
    show(0), show(3)
    assert found == capsys.readouterr().out


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["raise ValueError('no')"], "ValueError: no"),
        (["for k in range(n):", "    if k: x[k] = v", "    del k", "return", "v = 1"], "before it"),
        (["v = None", "for k in range(n):", "    if k: x[k] = v + 1", "    v = None"], "None"),
        (["v = None", "for k in range(n):", "    if k: x[k] = typo", "    v = k"], "not defined"),
        (["v = 'a' if n else 1", "x[0] = v"], "no single type"),
        (["v = i32(n) if n else None", "if n > 1: v = u32(n)", "x[0] = v"], "no single type"),
    ],
)
def test_mistakes_are_still_refused(lines, message):
    header = "@cube(launch=True)\ndef kernel(x: Array[f32], n: int):\n    "
    with pytest.raises(CompileError, match=message):
        lowered(define(header + "\n    ".join(lines))["kernel"])


def test_a_bound_of_a_slice_may_be_none(interpreter):
    def sums(x):
        n = x[0] if x[0] > 1 else None
        return x[n:].sum(), x[:n].sum(), x[n::-1].sum(), x[:n:-2].sum()

    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32]):
        out[:] = sums(x)

    for first in 0, 2:
        x, out = np.array([first, 10, 100, 1000, 10000], np.int32), np.zeros(4, np.int32)
        kernel.launch(interpreter, 1, 1, x, out)
        assert tuple(out) == sums(x)


def test_many_names_that_may_be_unset(interpreter):
    lines = [f"if a > 0: v{n} = a + {n}" for n in range(40)]
    total = " + ".join(f"v{n}" for n in range(40))
    source = "\n    ".join(["def function(a):", *lines, f"return ({total} if a > 0 else -1,)"])
    agrees(interpreter, define(source)["function"], [0, 3])
