"""The proof that an item is one unit's own: what it covers, and that it is never wrong."""

import contextlib
import dataclasses
import itertools
import math
import random
import sys
import textwrap
from collections import defaultdict

import numpy as np
import pytest

import cubepy
from cubepy.compiler import driver
from cubepy.ir.updates import Decisions
from tests.fuzz.cases import Case
from tests.fuzz.harness import load

HEAD = """def kernel(o: Array[i32], p: Array[i32], t: Tensor[i32], x: Array[i32], n: int, m: int):
    i, u, c = ABSOLUTE_POS, UNIT_POS, CUBE_POS
    X, Y, Z = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
"""
LENGTH, SIDE = 100_000, 300
DATA = [random.Random(k).randrange(-2, 9) for k in range(4096)]
# A count and a dim, or the extent of a `forall`.
CUBES, CUBES_2D, CUBES_3D = (4, 64), ((4, 7), (32, 8)), ((4, 7, 3), (32, 4, 2))
LINE, PLANE, BLOCK = (100,), ((100, 50),), ((100, 50, 7),)


def source_of(body):
    return HEAD + textwrap.indent(body, "    ") + "\n"


def kernel_of(body):
    return load(Case("@kernel_options\n" + source_of(body), (4,), (64,), {}, []))


@pytest.fixture(scope="module")
def tensors():
    client = cubepy.client("debug")
    return [client.zeros(shape, np.int32) for shape in (LENGTH, LENGTH, (SIDE, SIDE), len(DATA))]


def request_of(kernel, size, tensors, n, m):
    launcher = kernel.configure(*size) if len(size) == 2 else kernel.forall(*size)
    return launcher._dispatcher.request(launcher, [*tensors, n, m])[1]


def decisions_of(request):
    driver._from_frontend(request, decisions := Decisions([], {}))
    return decisions


GRID_STRIDE = "CUBE_COUNT * CUBE_DIM"
WITH_NO_PREMISE = [
    ("o[i] += 1", CUBES),
    ("o[i] += 1", PLANE),
    ("o[i] += 1", CUBES_3D),
    ("t[Y, X] += 1", PLANE),
    ("t.T[Y, X] += 1", CUBES_2D),
    ("t[i, x[i]] += 1", CUBES),
    ("t[i] += 1", CUBES),
    ("t[divmod(i, t.shape[1] + 1)] += 1", CUBES),
    ("if X < t.shape[1]: o[Y * t.shape[1] + X] += 1", CUBES_2D),
    ("for j in range(len(x)): o[i * len(x) + j] += 1", CUBES),
    (f"for j in range(i, len(o), {GRID_STRIDE}): o[j] += 1", CUBES),
    (f"j = c * CUBE_DIM + u\nwhile j < len(o):\n o[j] += 1\n j += {GRID_STRIDE}", CUBES),
    ("for j in range(u, n, CUBE_DIM): t[c, j] += 1", CUBES),
    ("for j in range(4): o[c * 256 + j * 64 + u] += 1", CUBES),
    ("k = (len(o) + 255) // 256\nfor j in range(k): o[i * k + j] += 1", CUBES),
    ("j = CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X\nif j < 16: o[Y * 16 + j] += 1", CUBES_2D),
    ("o[i // 8 * 10 + i % 8] += 1", CUBES),
    ("o[i * 16 + (x[i] & 15)] += 1", CUBES),
    ("o[i << 2 | 1] += 1; p[i ^ 1] += 1; x[u32(i)] += 1", CUBES),
    ("o[::-2][i] += 1; p[len(p) - 1 - i] += 1", CUBES),
    ("o[2 * i] += 1; o[2 * i + 1] += 1", CUBES),
    ("o[i] += 1; o[c * 64 + u] += 1", CUBES),
    ("if i < n: o[i] += 1\nelse: o[i + 3] += 1", CUBES),
    ("if Y < X: t[Y, X] += 1; t[X, Y] += 1", PLANE),
    ("(o if n > 3 else p)[i] += 1", CUBES),
    ("for k in unroll(range(100)):\n if x[k] > 0: t[i, k] += 1", LINE),
    ("if u == 0: o[c] += 1", CUBES_2D),
    ("if i > 0: return\no[0] += 1", CUBES),
    ("if i % 4 == 0: o[i // 4] += 1", CUBES),
    ("if UNIT_POS_PLANE == 0: o[i // PLANE_DIM] += 1", CUBES),
    ("o[c] += 1", (9, 1)),
    ("if u == 0: o[c] += 1\nsync_cube()\nif u == 1: o[c] += 2", CUBES),
    ("for k in range(n):\n if u == k: o[c] += 1\n sync_cube()", CUBES),
    ("for k in range(n):\n o[c * 64 + (u + k) % 64] += 1\n sync_cube()", CUBES),
    (
        "s = 1\nwhile s < 64:\n j = (u + 1) * 2 * s - 1\n if j < 128: o[c * 128 + j] += 1\n"
        " sync_cube()\n s *= 2",
        CUBES,
    ),
]
WITH_PREMISES = [
    ("o[0] += 1", (1, 1)),
    ("o[x[i]] += 1", (1,)),
    ("o[u] += 1", (1, 64)),
    ("o[Y * n + X] += 1", PLANE),
    ("o[(Y + 1) * (n + 2) + X + 1] += 1", PLANE),
    ("o.reshape(-1, n)[Y, X] += 1", PLANE),
    ("if X < n and Y < m: o[X * m + Y] += 1", CUBES_2D),
    ("o[(Z * m + Y) * n + X] += 1", BLOCK),
    ("if X < n and Y < m: o[Z * m * n + Y * n + X] += 1", CUBES_3D),
    ("for j in range(m): o[i * n + j] += 1", CUBES),
    ("for j in range(m): o[j * n + i] += 1", LINE),
    ("for j in range(n - 1, -1, -1): o[i * n + j] += 1", CUBES),
    ("for j in range(i * n, min(i * n + n, len(x))): o[j] += 1", CUBES),
    ("a = i * n\nfor j in range(n):\n o[a] += 1\n a += 1", CUBES),
    ("x[i * n : (i + 1) * n] += 1", CUBES),
    ("row = x[i * n : (i + 1) * n]\nfor j in range(n): row[j] += 1", CUBES),
    (f"for j in range(i, n, {GRID_STRIDE}): o[j] += 1", LINE),
    (f"while i < n:\n o[i] += 1\n i += {GRID_STRIDE}", CUBES_2D),
    ("for j in range(u, m, CUBE_DIM): o[c * m + j] += 1", CUBES),
    ("a, b = divmod(i, n)\no[b * m + a] += 1", (1000,)),
    ("a, b = divmod(i, 7)\nq, a = divmod(a, n)\nt[q, b * n + a] += 1", CUBES),
    ("if i < n: o[(i + m) % n] += 1", CUBES),
    ("o[i32(i) * i32(n) + i32(3)] += 1", CUBES),
    ("for k in unroll(range(200)): o[k * n + i] += 1", LINE),
]
CONTENDED = [
    ("o[0] += 1", LINE),
    ("o[x[i]] += 1", CUBES),
    ("o[X] += 1", PLANE),
    ("o[Y * m + X] += 1", PLANE),
    ("o[i // 2] += 1", CUBES),
    ("o[u8(i)] += 1", (9, 64)),
    ("o[i] += 1; o[i + 1] += 1", CUBES),
    ("o[i] += 1; atomic_add(o, 0, 1)", CUBES),
    ("if i * 6364136223846793005 < 0: o[0] += 1", CUBES),
    ("if u == 0: o[0] += 1\nsync_cube()", CUBES),
    ("for k in range(n):\n if u == k: o[c] += 1\n if k > 3: sync_cube()", CUBES),
    ("for k in range(n):\n if u == 0: o[c] += 1\n sync_cube()\n if u == 1: o[c] += 1", CUBES),
    ("for k in range(n):\n if u == k: o[c] += 1\n sync_plane()", CUBES),
    ("row = t[i]\nfor k in range(n):\n row[0] += 1\n row = t[k]", CUBES),
]


@pytest.mark.parametrize(("body", "size"), WITH_NO_PREMISE + WITH_PREMISES + CONTENDED)
def test_what_the_proof_covers(tensors, body, size):
    request = request_of(kernel_of(body), size, tensors, 100, 50)
    for checked in (True, False):
        notes, premises = decisions_of(dataclasses.replace(request, checked=checked))
        assert {note.fired for note in notes} == {(body, size) in CONTENDED}
        assert not premises or (body, size) not in WITH_NO_PREMISE


class Writer:
    """Writes kernels that are private or nearly so, since those are where a proof could err."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.names = self.random.choice, itertools.count()

    def size(self):
        return self.pick(
            ["n", "n", "n", "m", "m", "2", "3", "4", "n + 1", "n * m", "CUBE_DIM", GRID_STRIDE]
        )

    def digit(self, known):
        v, size = self.pick(known), self.size()
        return self.pick(
            [v] * 14
            + [f"{v} % ({size})", f"{v} // ({size})", f"({v} + m) % ({size})", f"{v} + 1"]
            + [f"min({v}, {size})", f"max({v} - 1, 0)", f"{size} - 1 - {v}", f"{v} ^ 1"]
            + [f"{v} & 3", f"{v} & -2", f"{v} >> 1", f"{v} * 2 | 1", f"{v} << 1 | {known[-1]} & 1"]
            + [f"int(u8(i32({v}) * 64)) // 64", f"int(i32({v}) * i32(1 << 30)) >> 30 & 7", "x[c]"]
            + [f"x[{v} % 4096] & 1", f"{v} if {v} < ({size}) else {self.pick(known)}", "0", "1"]
            + [f"{v} << m % 3", f"{v} ^ {self.pick(known)}"]
        )

    def index(self, known):
        if self.random.random() < 0.15:
            v, size = self.pick(known), self.size()
            parts = self.random.sample([f"{v} // ({size})", f"{v} % ({size})"], 2)
            return f"({parts[0]}) * ({self.pick([size, self.size()])}) + ({parts[1]})"
        text = self.digit(known)
        for _ in range(self.pick([0, 0, 1, 1, 1, 2])):
            text = f"({text}) * ({self.size()}) {self.pick('++++-')} ({self.digit(known[::-1])})"
        return text

    def update(self, known):
        a, b = self.index(known), self.digit(known)
        return self.pick(
            [f"o[{a}] += 1"] * 5
            + [f"t[{a}, {b}] += 1", f"t.T[{self.digit(known)}, {b}] += 1"]
            + [f"o[({b}) * n : ({b} + 1) * n][{self.digit(known)}] += 1"]
        )

    def block(self, known, depth, is_uniform):
        lines, last = [], None
        for _ in range(self.pick([1, 1, 1, 1, 2] if depth else [1, 1, 2])):
            if is_uniform and self.random.random() < 0.3:
                lines.append("sync_cube()")
            if depth and self.random.random() < 0.75:
                lines += self.structure(known, depth - 1, is_uniform)
            elif last and self.random.random() < 0.5:
                shift = self.pick(["1", "n", "m", "-1"])
                lines.append(last.replace("] += 1", f" + {shift}] += 1"))
            else:
                lines.append(last := self.update(known))
        return lines

    def structure(self, known, depth, is_uniform):
        v, size, j = self.pick(known), self.size(), f"j{next(self.names)}"
        tail, inner, uniform = [], [*known, j, j], False
        match self.random.randrange(7):
            case 0 | 1 | 2:
                w = self.pick(known)
                tests = [f"{v} < {size}"] * 5 + [f"{v} <= {size}", f"{v} >= {size}", f"{v} == 0"]
                tests += [f"{v} == {w}", f"{v} != 0", f"{v} % 2 == 1", f"{v} < {w}", "u == 0"]
                joined = f" {self.pick(['and', 'and', 'or'])} ".join(
                    self.random.sample(tests, self.pick([1, 1, 2]))
                )
                head, inner = [f"if {joined}:"], known
                if self.random.random() < 0.2:
                    tail = ["else:", *(f" {line}" for line in self.block(known, 0, False))]
            case 3 | 4:
                bounds = self.pick([size, size, f"1, {size}", f"{size}, -1, -1"])
                head, uniform = [f"for {j} in range({bounds}):"], is_uniform
                if self.random.random() < 0.15:
                    head = [f"for {j} in unroll(range(5)):"]
            case 5:
                bounds = [f"{v}, 20, {size}", f"{v} * n, min({v} * n + {size}, 30)"]
                head, inner = [f"for {j} in range({self.pick(bounds)}):"], [j, j, *known[:1]]
            case _:
                first = self.pick([v, v, "1"])
                step = self.pick([f"+= {size}"] * 3 + [f"+= 1 + {v} % 2", f"+= {j} + 1"])
                head, tail = [f"{j} = {first}", f"while {j} < 12:"], [f" {j} {step}"]
                uniform = is_uniform and first == "1" and "%" not in step
        return [*head, *(f" {line}" for line in self.block(inner, depth, uniform)), *tail]

    def kernel(self):
        known, rank = self.pick(
            [(["i"], 1), (["i"], 2), (["c", "u"], 1), (["c", "u"], 2), (["Y", "X"], 2)]
            + [(["Z", "Y", "X"], 3), (["i", "c", "u"], 1)]
        )
        dim = self.pick([None, None, (4,) * rank, (2, 3, 1)[:rank], (1,) * rank])
        return "\n".join(self.block(known, self.pick([1, 1, 2]), True)), rank, dim

    def launch(self, rank, dim):
        sizes = tuple(self.pick([1, 2, 2, 3] if dim else [1, 2, 3, 4, 5]) for _ in range(rank))
        n, m = (self.pick([-1, 0, 1, 2, 2, 3, 3, 4, 4, 5, 8]) for _ in "nm")
        return (sizes, dim) if dim else (sizes,), n, m


class Fault(Exception):
    """The unit has no further effect."""


class Recorder:
    """Stands for an array in Python, and notes who updates each of its items."""

    def __init__(self, items, note):
        self.items, self.note = items, note

    @property
    def T(self):
        return Recorder(self.items.T, self.note)

    def __getitem__(self, key):
        if isinstance(key, slice):
            return Recorder(self.items[key], self.note)
        keys = key if isinstance(key, tuple) else (key,)
        if not all(0 <= k < size for k, size in zip(keys, self.items.shape, strict=True)):
            raise Fault
        return 0

    def __setitem__(self, key, value):
        self.note(int(self.items[key]))


ITEMS = np.arange(LENGTH + SIDE * SIDE)


def contended_lines(body, geometry, n, m):
    """By running every unit in Python."""
    updates, count, dim, extent = defaultdict(set), geometry.count, geometry.dim, geometry.extent
    scope = {"Array": list, "Tensor": list, "unroll": iter, "u8": lambda v: v % 256}
    scope |= {"i32": np.int32, "CUBE_DIM": math.prod(dim), "CUBE_COUNT": math.prod(count)}
    scope["sync_cube"] = lambda: scope.update(phase=scope["phase"] + 1)
    exec(source_of(body), scope)

    def note(item):
        line = sys._getframe(2).f_lineno
        updates[item].add((scope["ABSOLUTE_POS"], scope["CUBE_POS"], scope["phase"], line))

    def linear(place, sizes):
        return (place[2] * sizes[1] + place[1]) * sizes[0] + place[0]

    o, t = Recorder(ITEMS[:LENGTH], note), Recorder(ITEMS[LENGTH:].reshape(SIDE, SIDE), note)
    for place in itertools.product(*map(range, extent)):
        cube, unit = zip(*map(divmod, place, dim), strict=True)
        scope.update(ABSOLUTE_POS=linear(place, extent), phase=0)
        scope.update(CUBE_POS=linear(cube, count), UNIT_POS=linear(unit, dim))
        scope.update({f"ABSOLUTE_POS_{axis}": at for axis, at in zip("XYZ", place, strict=True)})
        with contextlib.suppress(Fault, ZeroDivisionError, ValueError), np.errstate(all="ignore"):
            scope["kernel"](o, None, t, DATA, n, m)
    lines = set()
    for visits in updates.values():
        cubes, units = {visit[1] for visit in visits}, defaultdict(set)
        for unit, _, phase, _ in visits:
            units[phase].add(unit)
        lines |= {line for _, _, phase, line in visits if len(cubes) > 1 or len(units[phase]) > 1}
    return lines


def proofs_checked(seed, tensors):
    """How many times a line that was proved private is seen to be so."""
    writer = Writer(seed)
    body, rank, dim = writer.kernel()
    kernel, checked = kernel_of(body), 0
    launches = [writer.launch(rank, dim) for _ in range(8)]
    if "while" in body:  # or it would never end
        launches = [(size, max(n, 1), max(m, 1)) for size, n, m in launches]
    requests = [request_of(kernel, size, tensors, n, m) for size, n, m in launches]
    notes, premises = decisions_of(dataclasses.replace(requests[0], checked=seed % 2 == 0))
    first_line = kernel._function.__code__.co_firstlineno
    private = {x.location.line - first_line for x in notes} - {
        x.location.line - first_line for x in notes if x.fired
    }
    # The proof must hold for every launch that the host would let use it.
    for (size, n, m), request in zip(launches, requests, strict=True) if private else ():
        needed = [premise for premise, answer in premises.items() if answer]
        if request.grid == requests[0].grid and all(map(request.holds, needed)):
            wrong = private & contended_lines(body, request.holds._geometry, n, m)
            assert not wrong, f"seed {seed}, {size}, n={n}, m={m}, lines {wrong}\n{source_of(body)}"
            checked += len(private)
    return checked


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.large)]
)
def test_no_contended_update_is_proved_private(tensors, seeds):
    assert sum(proofs_checked(seed, tensors) for seed in seeds) > len(seeds)
