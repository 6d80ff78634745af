"""Generators, generator expressions and `itertools`, against CPython's run of the same text."""

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, CompileError, Tensor, cube, i32
from tests.frontend.tools import agrees, define, lowered
from tests.tools import run

HELPERS = """
@cube
def evens(n):
    for k in range(n):
        if k % 2 == 0:
            yield k
@cube
def collatz(n):
    while n > 1:
        yield n
        n = n // 2 if n % 2 == 0 else 3 * n + 1
    yield 1
@cube
def squares():
    k = 0
    while True:
        yield k * k
        k += 1
@cube
def corners(a, b):
    yield a
    for k in range(2):
        yield b + k
    yield from (a * b, 7)
@cube
def leaves(first, depth, skip):
    if first == skip:
        return
    if depth == 0:
        yield first
    else:
        yield from leaves(2 * first, depth - 1, skip)
        yield from leaves(2 * first + 1, depth - 1, skip)
@struct
class Span:
    low: int
    high: int
    def __iter__(self):
        yield from range(self.low, self.high)
    def draws(self):
        while True:
            self.low = (self.low * 5 + 3) % 64
            yield self.low
    def odd(self):
        return (k for k in self if k % 2)
@cube
def first_over(items, bound):
    for k in items:
        if k > bound:
            return k
    return -1
"""

BODIES = {
    "break, continue and else": """
        t = 0
        for k in evens(a):
            if k == 2:
                continue
            if k > b:
                break
            t += k
        else:
            t += 1000
        for k in collatz(a):
            for j in evens(b):
                if j > k:
                    break
                t += j
            if t > 1100:
                return t, k
        return t, 0
    """,
    "endless and recursive": """
        t = 0
        for k in leaves(1, 3, a):
            t = t * 3 + k
            if k == b + 8:
                break
        return t, first_over(squares(), a * b), first_over((k * k for k in range(a)), b)
    """,
    "reductions": """
        return (
            sum(collatz(a)), max(collatz(a)), min(evens(b), default=-1), 4 in evens(a),
            max(evens(a), key=lambda k: k % 3, default=-5), any(evens(a)), all(collatz(a)),
            next(evens(a), -1), math.prod(k + 1 for k in evens(b)), sum(Span(a, b)),
            functools.reduce(lambda s, k: s * 2 % 97 + k, collatz(a)), sum(Span(b, a).odd()),
        )
    """,
    "of a comptime length": """
        p, q, *rest = corners(a, b)
        return p, q, *rest, *sorted(corners(b, a)), *[2 * k for k in corners(a, 1)]
    """,
    "zip takes no more than Python does": """
        s, u, t = Span(a, 0), Span(a, 0), 0
        for n, k in zip(range(b), s.draws()):
            t += n * k
        for k, n in zip(u.draws(), (3, a, 5)):
            t += n * k
        for n, k in enumerate(map(abs, collatz(a)), b):
            t += n * k
        for k, n in zip(Span(0, b), range(b), strict=True):
            t += n * k
        return t, s.low, u.low
    """,
    "a variable of the same name and another type": """
        k = 0.5
        for j in evens(a):
            k = k * 2 + j
        def scaled():
            nonlocal b
            for k in range(a):
                b += 1
                yield k * b
        return int(k), sum(scaled()), b
    """,
    "count, filter and pairwise": """
        for n in itertools.count():
            if n * n > a:
                break
        for m in itertools.count(b, 3):
            if m % 7 == 0:
                break
        return (
            n, m, sum(filter(lambda k: k % 3, range(a))), sum(filter(None, (a, 0, b))),
            sum(abs(x - y) for x, y in itertools.pairwise(collatz(a))),
            sum(i * k for i, k in zip(itertools.count(1), range(b))),
            next(k for k in itertools.count(2) if (a + 2) % k == 0),
            next(x * y for x, y in itertools.pairwise(itertools.count()) if x > b),
            int(4 * next(v for v in itertools.count(0.5, 0.25) if v > a)),
        )
    """,
    "more of itertools": """
        return (
            sum(itertools.islice(squares(), b)), sum(itertools.islice(collatz(a), 1, b, 2)),
            sum(itertools.takewhile(lambda k: k < a, itertools.count())),
            sum(itertools.dropwhile(lambda k: k > b, collatz(a))),
            sum(itertools.chain(evens(a), (b, 1))), sum(itertools.repeat(a, b)),
            sum(itertools.accumulate(collatz(a))),
            sum(itertools.accumulate(evens(a), max, initial=b)),
            sum(itertools.starmap(operator.mul, enumerate(evens(a)))),
            sum(i * j for i, j in itertools.combinations(range(a), 2)),
            sum(map(sum, itertools.combinations_with_replacement((a, b, 1), 2))),
            sum(itertools.chain.from_iterable(evens(k) for k in range(a))),
            sum(k * sign for k, sign in zip(range(a), itertools.cycle((1, -1)))),
            sum(itertools.compress(collatz(a), (1, 0, b))),
            sum(itertools.filterfalse(lambda k: k % 4, evens(a))),
        )
    """,
    "products with large bodies": """
        t, w, seen = 0, (a, b, 3), []
        for i, j, k in np.ndindex(3, 3, 3):
            t = (t * 3 + w[i] * w[j] - w[k] + sum(a * n + i for n in range(12))) % 1009
            if t == 17 + b:
                break
        for n, (i, j) in enumerate(itertools.product((-1, 0, 1), range(9))):
            t = (t * 3 + n + w[i] * j + sum(a * n + i for n in range(12))) % 1009
        for i, j in np.ndindex(3, 9):
            t = (t * 3 + w[-i] * j + sum(a * n + i for n in range(12))) % 1009
        for i, j in np.ndindex(4, 4):
            seen.append(i + j + sum(a * n + i for n in range(20)))
        return t, *seen
    """,
}


def function_of(body, helpers):
    text = "\n".join(line[4:] for line in body.splitlines())
    return define(f"{helpers}\ndef function(a, b):{text}")["function"]


def check(client, body):
    oracle = function_of(body, HELPERS.replace("@cube\n", ""))
    rows = [(a, b) for a in (0, 1, 2, 3, 6, 7, 12) for b in (0, 1, 3, 9)]
    function = function_of(body, HELPERS)
    agrees(client, function, rows, np.int64, oracle=lambda a, b: oracle(int(a), int(b)))


@pytest.mark.parametrize("name", [*BODIES][1:])
def test_it_gives_what_python_gives(interpreter, name):
    check(interpreter, BODIES[name])


def test_exits_leave_the_right_loop_on_every_client(client):
    check(client, BODIES["break, continue and else"])


def kernel_of(*lines):
    header = "@cube(launch=True)\ndef kernel(x: Array[f32], n: int):\n    "
    return define(HELPERS + header + "\n    ".join(lines))["kernel"]


def count(kernel, name):
    return sum(op.name == name for op in lowered(kernel).walk())


def test_a_product_with_a_large_body_stays_a_loop():
    large = "    x[i + 3 * j + 9 * k] = sum(x[m] * m for m in range(20))"
    for items in ("np.ndindex(3, 3, 3)", "itertools.product((0, 1, 2), repeat=3)"):
        assert count(kernel_of(f"for i, j, k in {items}:", large), "store") == 1
        assert count(kernel_of(f"for i, j, k in unroll({items}):", large), "store") == 27
        assert count(kernel_of(f"for i, j, k in {items}:", "    x[i + j] = k"), "store") == 27


@pytest.mark.parametrize(
    ("term", "loads"),
    [
        ("x[n + k] * x[2 * k]", 2),
        ("x[n + k] * x[k] if n + k < len(x) else 0", 2),
        ("x[n + k] * x[n - k] * 0.9**k", 128),  # Python's power, of a comptime `k`
        ("x[n + k] * x[n - k] * k", 128),
        ("x[n + k] * x[n - k] if k else 0", 126),
        ("x[n + k] * x[2 * k] * weights[k]", 128),
        ("x[n + k] * x[k * step + 5]", 128),  # it comes to count from the end
    ],
)
def test_a_long_reduction_stays_a_loop_if_its_variable_only_indexes_tensors(term, loads):
    setup = "step, weights = -1, np.zeros(64, f32) + n"
    kernel = kernel_of(setup, f"x[0] = sum({term} for k in range(64))")
    assert count(kernel, "load") == loads
    assert not lowered(kernel).buffers_in("local")


def test_a_reduction_that_stays_a_loop_gives_what_python_gives(client):
    @cube(launch=True)
    def kernel(x: Tensor[i32], out: Array[i32]):
        i = ABSOLUTE_POS
        window = (x[i + r, s] * x[r, s] for r in range(8) for s in range(8) if i + r < len(x))
        out[2 * i] = sum(window)
        out[2 * i + 1] = max(x[i, k] * x[0, k] - x[1, k] for k in range(40))

    x = np.random.default_rng(0).integers(-9, 9, (10, 40), np.int32)
    sums = [(x[i : i + 8, :8] * x[: min(8, 10 - i), :8]).sum() for i in range(10)]
    right = np.stack([sums, (x * x[0] - x[1]).max(axis=1)], axis=1).ravel()
    assert run(client, kernel, x, np.zeros(20, np.int32), dim=10)[1].tolist() == right.tolist()
    assert sum(op.name == "loop" for op in lowered(kernel, **{"x.ndim": 2}).walk()) == 2


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["g = evens(n)", "x[0] = sum(g) + sum(g)"], "walked only once"),
        (["g = evens(n)", "for k in range(n): x[k] = sum(g)"], "walked only once"),
        (["x[0] = sum(a * b for a, b in zip(evens(n), collatz(n)))"], "one generator"),
        (["x[0] = len(tuple(evens(n)))"], "must be known at compile time"),
        (["for k in squares(): x[0] = k"], "never ends"),
        (["evens(n)"], "never walks it"),
        (["yield n"], "kernel cannot be a generator"),
        (["def g(): x[0] = yield 1", "for k in g(): pass"], "inside an expression"),
        (["g = evens(n) if n else collatz(n)", "x[0] = sum(g)"], "`yield from` in each branch"),
        (["if n: g = evens(n)", "else: return", "x[0] = sum(g)"], "inside a branch"),
    ],
)
def test_what_cannot_be_inlined_is_refused(lines, message):
    with pytest.raises(CompileError, match=message):
        lowered(kernel_of(*lines))
