"""Functions, methods and classes with no decorator, given run-time values."""

import colorsys
import copy
import dataclasses
import functools
import statistics

import numpy as np
import pytest

import cubepy
from cubepy import UNIT_POS, Array, CompileError, comptime, cube, f32, i32, local, sync_cube
from tests.frontend.tools import agrees, define, lowered


def gcd(a: "not a type", b: float = 12):  # noqa: F722
    steps: bool = 0
    while b:
        a, b, steps = b, a % b, steps + 1
    return a, steps


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
@functools.cache
def triangle(n):
    return sum(range(n + 1))


def naturals():
    n = 0
    while True:
        yield (n := n + 1)


def head(array):
    return array[:2]


def reader(items):
    return lambda: items[1]


def bump(items):
    items[0] += 1
    return items


@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int
    y: int = 5

    def __post_init__(self):
        object.__setattr__(self, "y", self.y % 4)

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)

    @property
    def size(self):
        return abs(self.x) + abs(self.y)

    @classmethod
    def diagonal(cls, k):
        return cls(k, k)


@dataclasses.dataclass
class Tally:
    total: int = 0
    bins: list = dataclasses.field(default_factory=lambda: [0, 0])
    scale: dataclasses.InitVar[int] = 1

    def __post_init__(self, scale):
        self.step = 2 * scale

    def add(self, v):
        self.total += v * self.step
        self.bins[v % 2] += 1
        return self


class Line:
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def __call__(self, x):
        return self.slope * x

    def __getitem__(self, k):
        return self(k) + 1

    def __iter__(self):
        for k in range(self.slope):
            yield self(k)


class Shifted(Line):
    def __init__(self, slope, shift):
        super().__init__(slope)
        self.shift = shift

    def __call__(self, x):
        return super().__call__(x) + self.shift


class Stack:
    def __init__(self):
        self.items, self.size = np.zeros(9, np.int64), 0

    def push(self, v):
        self.items[self.size] = v
        self.size += 1

    def pop(self):
        if self.size == 0:
            raise IndexError("pop from an empty stack")
        self.size -= 1
        return self.items[self.size]


def stacked(a, b):
    stack, total = Stack(), 0
    for k in range(a):
        if k % 3 == 2:
            total += 12 // stack.size + stack.pop()
        else:
            stack.push(k + b)
    return total, stack.size


def new_tally():
    return Tally()


ORIGIN, STEEP, SQUARE = Point(0, 0), Shifted(7, 1), lambda v: v * v
ROWS = [(a, b) for a in (0, 1, 4, 9) for b in (0, 3, 6)]


def functions(a, b):
    items = [1, 2]
    bump(bump(items))[1] = 4
    numbers = np.arange(3)
    head(numbers)[1] = b
    last = reader(items)
    items[1] += 1
    items += [numbers[1], last()]
    root = next(n for n in naturals() if n * n > a)
    return *gcd(a, b), *gcd(a), triangle(a), SQUARE(b), *items, root


def instances(a, b):
    p, tally, other = Point(0), new_tally(), Tally(scale=b)
    tally.add(3).add(a)
    for k in range(a):
        p = p + Point.diagonal(k) + ORIGIN
        tally.add(k)
    kept = copy.copy(other)
    other.add(a)
    q = dataclasses.replace(p, y=b)
    tests = p < q, p == ORIGIN + p, isinstance(p, Point), hasattr(other, "step")
    return (
        *dataclasses.astuple(p),
        q.size,
        *tests,
        tally.total,
        *tally.bins,
        other.total,
        kept.total,
    )


def methods(a, b):
    line = functools.partial(Shifted, shift=b)(a)
    return STEEP(a), STEEP[b], line(3), line[2], sum(line), sum(Line(3)), (ORIGIN + Point(a)).y


@pytest.mark.parametrize("function", [functions, instances, methods, stacked])
def test_it_gives_what_python_gives(interpreter, function):
    agrees(interpreter, function, ROWS, np.int64, oracle=lambda a, b: function(int(a), int(b)))


def test_a_librarys_function_is_inlined_if_it_can_be(interpreter):
    rows = [(0.2, 0.5, 0.7), (0.9, 0.1, 0.3)]
    agrees(interpreter, lambda r, g, b: colorsys.rgb_to_yiq(r, g, b), rows, np.float64, rtol=1e-12)

    @cube(launch=True)
    def kernel(x: Array[f32]):
        x[0] = statistics.stdev((x[0], x[1]))

    with pytest.raises(CompileError, match="`stdev` runs only at compile time") as caught:
        lowered(kernel)
    assert caught.value.file == __file__


def test_a_helper_that_uses_the_kernels_names_is_inlined(interpreter):
    def is_first():
        return UNIT_POS == 0

    def is_second():
        return cubepy.UNIT_POS == 1

    def scratch():
        sync_cube()
        return local(i32, 2)

    @cube(launch=True)
    def kernel(out: Array[i32]):
        own = scratch()
        own[0] = is_first() + 2 * is_second()
        out[UNIT_POS] = own[0]

    kernel.launch(interpreter, 1, 3, out := np.zeros(3, np.int32))
    assert out.tolist() == [1, 2, 0]


def test_python_still_runs_what_is_comptime(interpreter):
    class Options:
        def __init__(self, text):
            try:
                self.size = int(text)
            except ValueError:
                self.size = 3

    def total(items):
        result = 0
        for k in range(len(list(items))):
            result += k
        return result

    @cube(launch=True)
    def kernel(out: Array[i32]):
        sizes = Options("x").size, total([1, 2, 3]), total(k for k in range(4)), Tally(2).total
        out[:] = comptime(sizes)

    kernel.launch(interpreter, 1, 1, out := np.zeros(4, np.int32))
    assert out.tolist() == [3, 3, 6, 2]


def test_a_launch_notices_each_change_to_a_helper(interpreter):
    names = define("""
        SCALE = 2
        def inner(v, shift=0): return v * SCALE + shift
        def other(v, shift=0): return v * 100 + shift
        class Box:
            def __init__(self, v): self.v = v
            def get(self): return inner(self.v)
            def negated(self): return -self.v
        def outer(v): return Box(v).get()
        @cube(launch=True)
        def kernel(x: Array[i32]): x[0] = outer(x[0])
    """)
    changes = {
        "pass": 6,
        "SCALE = 3": 9,
        "inner.__defaults__ = (1,)": 10,
        "inner.__code__ = other.__code__": 301,
        "inner = other": 300,
        "Box.get = Box.negated": -3,
        "outer = abs": 3,
    }
    for change, right in changes.items():
        exec(change, names)
        names["kernel"].launch(interpreter, 1, 1, x := np.array([3], np.int32))
        assert x[0] == right, change


def test_a_mistake_in_a_helper_is_shown_at_its_line():
    names = define("""
        def helper(v):
            try: return v
            finally: pass
        @cube(launch=True)
        def kernel(x: Array[i32]): x[0] = helper(x[0])
    """)
    with pytest.raises(CompileError, match="`try` is not supported") as caught:
        lowered(names["kernel"])
    assert [place.line for place in caught.value.location.chain()] == [2, 5]


def test_a_helper_prints_for_each_unit_and_not_once_for_the_compiler(interpreter, capsys):
    def greet():
        print("hello")

    @cube(launch=True)
    def kernel():
        greet()

    kernel.launch(interpreter, 1, 3)
    interpreter.sync()
    assert capsys.readouterr().out == "hello\n" * 3


def test_a_change_that_only_the_compiler_would_make_is_refused():
    tally = Tally()

    @cube(launch=True)
    def kernel(x: Array[i32]):
        for k in range(len(x)):
            x[k] = tally.add(1).total

    with pytest.raises(CompileError, match="changes a comptime object once"):
        lowered(kernel)
