"""Random programs on matrices and a unit's own arrays, with views and aliases. NumPy runs the same.

Items are small integers, so every result is exact, or is rounded to one. A program that chooses
between arrays at run time may be refused for its aliases, but must never give another result.
"""

import random

import numpy as np

from tests.fuzz.cases import Case, View
from tests.fuzz.views import run

REFUSALS = "another name|may share|may or may not|may be another|has changed since"
_UNITS, _SHAPES = 3, [(3,), (4,), (2, 2), (3, 3), (2, 3), (3, 2), (20,), (5, 5), (2, 2, 2)]
_BINARY = ["({} + {})", "({} - {})", "({} * {} % 7)", "np.minimum({}, {})"]
_DECOMPOSED = [
    "(lambda u, s, vh: u * s @ vh)(*np.linalg.svd({0}))",
    "(lambda w, v: v * w @ v.T)(*np.linalg.eigh({0}))",
    "np.matmul(*np.linalg.qr({0}))",
    "(lambda m: np.linalg.solve(m + 40 * np.eye(len(m)), (m + 40 * np.eye(len(m))) @ m))({0} % 7)",
    "(lambda m: np.full(m.shape, np.linalg.det(m)))({0} % 4)",
]


class _Writer:
    def __init__(self, rng, dtype):
        self.rng, self.dtype = rng, dtype
        self.shapes, self.counters = {}, []

    def index(self, size):
        """A literal, or a number that only run time knows."""
        rng = self.rng
        known = [str(rng.randrange(-size, size))] * 3
        later = [f"({name} + {rng.randrange(size)}) % {size}" for name in ["u", *self.counters]]
        return rng.choice(known + later)

    def slice(self, size, length):
        step = self.rng.choice([s for s in (1, 1, -1, 2) if (length - 1) * abs(s) < size])
        span = (length - 1) * abs(step)
        low = self.rng.randrange(size - span)
        if step < 0:
            return f"{low + span}:{low - 1 if low else ''}:-1"
        return f"{low}:{low + span + 1}:{step}"

    def part(self, shape):
        """A named array or a view of one, with this shape; or None."""
        rng = self.rng
        for name, own in rng.sample(sorted(self.shapes.items()), len(self.shapes)):
            if len(own) > 1 and rng.random() < 0.3:
                name, own = f"{name}.T", own[::-1]
            if own == shape and rng.random() < 0.7:
                return name
            if len(own) < len(shape):
                continue
            kept = dict(zip(sorted(rng.sample(range(len(own)), len(shape))), shape, strict=True))
            if all(own[axis] >= length for axis, length in kept.items()):
                keys = [
                    self.slice(size, kept[axis]) if axis in kept else self.index(size)
                    for axis, size in enumerate(own)
                ]
                joined = "][" if len(keys) == 2 and 0 not in kept and rng.random() < 0.5 else ", "
                return f"{name}[{joined.join(keys)}]"
        return None

    def number(self):
        rng = self.rng
        options = [str(rng.randint(-3, 5)), f"x[u, {rng.randrange(25)}]", self.part(())]
        if self.shapes:
            name = rng.choice(sorted(self.shapes))
            options.append(f"{name}.{rng.choice(['sum', 'max', 'min'])}() % 5")
        return rng.choice([option for option in options if option])

    def fresh(self, shape):
        size, dtype = int(np.prod(shape)), self.dtype
        options = [
            f"np.zeros({shape}, {dtype})",
            f"np.full({shape}, {self.number()}, {dtype})",
            f"np.arange({size}, dtype={dtype}).reshape({shape})",
            f"np.array([x[u, n % 25] for n in range({size})]).reshape({shape})",
        ]
        if len(shape) == 2:
            options.append(f"np.eye({shape[0]}, {shape[1]}, dtype={dtype})")
        return self.rng.choice(options)

    def value(self, shape, depth=2):
        rng, roll = self.rng, self.rng.random()
        if not shape:
            return self.number()
        if not depth or roll < 0.35:
            return self.part(shape) or self.fresh(shape)
        if roll < 0.6:
            other = self.value(shape[rng.randint(0, len(shape)) :], depth - 1)
            return rng.choice(_BINARY).format(self.value(shape, depth - 1), other)
        if roll < 0.75 and len(shape) < 3:
            k = rng.randint(2, 3)
            left, right = self.value((shape[0], k), 0), self.value((k, *shape[1:]), 0)
            return f"({left} @ {right} % 9)"
        if roll < 0.8 and shape in ((2, 2), (3, 3)):
            made = rng.choice(_DECOMPOSED).format(f"({self.value(shape, 0)} % 9)")
            return f"np.rint({made}).astype({self.dtype})"
        one = self.value(shape, depth - 1)
        forms = ["{}.copy()", "np.roll({}, 1)", "np.sort({})", "np.flip({})", "np.array({})"]
        return rng.choice(forms).format(f"({one})")

    def target(self):
        own = self.rng.choice(sorted(self.shapes.values()))
        shape = tuple(self.rng.randint(1, n) for n in own if self.rng.random() < 0.6)
        shape = self.rng.choice([shape, shape, own])
        return self.part(shape) or self.part(shape := ()), shape

    def statement(self, depth=0):
        rng, roll = self.rng, self.rng.random()
        if not depth and (roll < 0.25 or not self.shapes):
            shape = rng.choice(_SHAPES)
            text, name = self.value(shape), f"a{len(self.shapes)}"
            self.shapes[name] = shape
            return [f"{name} = {text}"]
        if roll > 0.8 and depth < 2:
            is_loop = rng.random() < 0.5
            head = f"for k{depth} in range(u + 1):" if is_loop else f"if {self.number()} > 1:"
            self.counters += [f"k{depth}"] * is_loop
            body = [line for _ in range(rng.randint(1, 3)) for line in self.statement(depth + 1)]
            del self.counters[len(self.counters) - is_loop :]
            return [head, *(f"    {line}" for line in body)]
        if roll > 0.7:
            name = rng.choice(sorted(self.shapes))
            return [f"{name} = {self.value(self.shapes[name])}"]
        target, shape = self.target()
        value = self.value(shape[rng.choice([0, 0, len(shape) // 2, len(shape)]) :])
        if operator := rng.choice(["", "", "+", "-"]):
            return [f"{target}{'[...]' * target.endswith('.T')} {operator}= {value}"]
        return [f"{target}{'[...]' * bool(shape)} = {value}"]


def generate(seed, cuts=None):
    rng, cuts = random.Random(seed), cuts or {}
    dtype = rng.choice(["int32", "int64", "float32"])
    writer = _Writer(rng, f"np.{dtype}")
    blocks, nodes = [], []
    for n in range(rng.randint(4, 12)):
        known = len(writer.shapes)
        block = writer.statement()
        if len(writer.shapes) > known or n not in cuts:
            blocks += block
            nodes += [(n, 1)] * (len(writer.shapes) == known)
    for n, (name, shape) in enumerate(writer.shapes.items()):
        blocks.append(f"out[u, {n}, :{np.prod(shape)}] = {name}.ravel() + 0")  # never -0.0
    head = "@kernel_options()\ndef kernel(x: Tensor, out: Tensor):\n    u = ABSOLUTE_POS"
    arrays = {
        "x": np.random.default_rng(seed).integers(-4, 9, (_UNITS, 25)).astype(dtype),
        "out": np.zeros((_UNITS, len(writer.shapes), 25), np.int64 if "int" in dtype else dtype),
    }
    source = "\n    ".join([head, *blocks]) + "\n"
    return Case(source, (_UNITS,), None, arrays, [View("x"), View("out")], nodes, oracle=run)
