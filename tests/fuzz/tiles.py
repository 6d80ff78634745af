"""Random tile kernels: chains of operations on tiles of odd shapes, in loops and branches.

Floats hold small whole numbers, so that no order of summing can change a bit.
"""

import math
import re

import numpy as np

from tests.fuzz.cases import FLOATS, NUMPY, Case, View
from tests.fuzz.expressions import Expressions

_LARGEST = 1024  # elements in a tile
_SIZES = (1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 33, 64)
_INPUTS = {1: (150,), 2: (37, 70), 3: (9, 11, 19)}
_LAYOUTS = {
    "": lambda t: t,
    ".T": lambda t: t.T,
    "[::-1]": lambda t: t[::-1],
    "[1:]": lambda t: t[1:],
}
_KEEP_LAST = ["@cube", "def keep_last(a, b):", "    return b if b != 0 else a"]  # not commutative


def generate(seed, cuts=None):
    return _Chain(seed, cuts or {}).case()


def _indented(lines):
    return [f"    {line}" for line in lines]


def _broadcast(*shapes):
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


class _Chain(Expressions):
    def __init__(self, seed, cuts):
        super().__init__(seed, cuts)
        self.kind = self.pick("i32", "i32", "f32", "f32", "i64", "u8", "i16", "f64")
        self.instances = self.pick(1, 2, 3, 5, 9)
        self.tiles = {}  # shapes by name
        self.outputs = {}
        self.names = 0

    def shape(self, rank=None):
        while True:
            shape = tuple(self.pick(*_SIZES) for _ in range(rank or self.pick(1, 2, 2, 2, 3)))
            if math.prod(shape) <= _LARGEST // 2:
                return shape

    def small(self, text):
        return f"np.clip({text}, -9, 9)" if self.kind in FLOATS else f"({text}).astype({self.kind})"

    def load(self, shape):
        steps = ["0", "tile.index(0)", "tile.index(0)", "1", "n", "tile.index(0) - 1"]
        index = "".join(f"{self.pick(*steps, *self.literals, '0', '0')}, " for _ in shape)
        return f"tile.load(x{len(shape)}, ({index}), {shape}, padding={self.pick(0, 3)})"

    def beside(self, shape):
        """A tile that broadcasts to the shape."""
        names = [name for name, its in self.tiles.items() if _broadcast(its, shape) == shape]
        if names and self.chance(0.6):
            return self.pick(*names)
        smaller = tuple(self.pick(size, size, 1) for size in shape)
        return self.load(smaller[self.rng.randrange(len(shape)) :])

    def exactly(self, shape):
        names = [name for name, its in self.tiles.items() if its == shape]
        return self.pick(*names, self.load(shape))

    # Each of these takes a tile and its shape, and gives an expression and its shape.

    def arithmetic(self, a, shape):
        b = self.beside(shape)
        forms = [f"{a} + {b}", f"{b} - {a}", f"{a} * {b}", f"np.maximum({a}, {b})", f"{a} + 1"]
        forms += [f"tile.where({a} > {b}, {a}, {self.beside(shape)})"]
        forms += [f"{a} + {self.kind}(tile.index(0))"]
        return self.small(self.pick(*forms)), shape

    def outer(self, a, shape):
        size = self.pick(*_SIZES)
        other = self.pick(self.load((size,)), f"tile.arange({size}, {self.kind})")
        if self.chance(0.3):
            return f"tile.broadcast_to({a}, {(size, *shape)})", (size, *shape)
        return self.small(f"{a}[..., None] + {other}"), (*shape, size)

    def permute(self, a, shape):
        axes = tuple(self.rng.sample(range(len(shape)), len(shape)))
        if self.chance(0.5):
            return f"{a}.T", shape[::-1]
        return f"tile.permute({a}, {axes})", tuple(shape[axis] for axis in axes)

    def reshape(self, a, shape):
        left, sizes = math.prod(shape), []
        for _ in range(self.rng.randrange(3)):
            sizes.append(self.pick(*(n for n in range(1, left + 1) if left % n == 0)))
            left //= sizes[-1]
        return f"{a}.reshape({(*sizes, self.pick(left, -1))})", (*sizes, left)

    def part(self, a, shape):
        if self.chance(0.3):
            piece = tuple(self.pick(*(n for n in range(1, 9) if size % n == 0)) for size in shape)
            index = "".join(
                f"{self.pick('tile.index(0)', '1')} % {size // n}, "
                for size, n in zip(shape, piece, strict=True)
            )
            return f"tile.extract({a}, ({index}), {piece})", piece
        keys = [
            self.pick(":", "::2", "::-1", f"{self.rng.randrange(size)}:", f":{size // 2 + 1}")
            for size in shape
        ]
        if len(shape) > 1 and self.chance(0.3):
            keys[self.rng.randrange(len(shape))] = self.pick("0", "-1")
        text = f"[{', '.join(keys)}]"
        return a + text, eval(f"empty{text}", {"empty": np.empty(shape)}).shape

    def join(self, a, shape):
        axis, size = self.rng.randrange(len(shape)), self.pick(1, 3, 4, 8)
        before, after = shape[:axis], shape[axis + 1 :]
        b = self.exactly((*before, size, *after))
        return f"tile.concatenate([{a}, {b}], {axis})", (*before, shape[axis] + size, *after)

    def reduce(self, a, shape):
        axis = self.rng.randrange(len(shape))
        keep = len(shape) == 1 or self.chance(0.5)
        name = self.pick("sum", "sum", "max", "min", "argmax", "argmin", "own", "prod")
        text = f"{a}.{name}(axis={axis}, keepdims={keep})"
        if name == "own":
            text = f"tile.reduce({a}, {axis}, keep_last, 0, keepdims={keep})"
        elif name == "prod" and self.kind in FLOATS:
            text = text.replace(a, f"np.sign({a} + 0.5)")
        text = self.small(f"{text}.astype({self.kind})")
        if keep and self.chance(0.5):
            return self.small(f"{a} - {text}"), shape
        return text, (*shape[:axis], *[1] * keep, *shape[axis + 1 :])

    def scan(self, a, shape):
        axis = self.rng.randrange(len(shape))
        text = self.pick(f"{a}.cumsum({axis})", f"tile.scan({a}, {axis}, keep_last, 0)")
        return self.small(text), shape

    def product(self, a, shape):
        if len(shape) == 1:
            a, shape = f"{a}[None, :]", (1, *shape)
        if shape[-1] > 64:
            return a, shape
        columns = self.pick(*_SIZES[:-2])
        b = self.exactly((*shape[: -2 if self.chance(0.5) else 0], shape[-1], columns))
        result = (*shape[:-1], columns)
        text = self.pick(f"{a} @ {b}", f"tile.mma({a}, {b}, {self.exactly(result)})")
        return self.small(text), result

    def gather(self, a, shape):
        mask = self.pick("", f", mask={self.beside(shape)} > 1")
        return f"tile.gather(x1, {a}.astype(i32) * 7, padding=2{mask})", shape

    def step(self):
        operations = [self.arithmetic, self.reduce] * 2 + [self.outer, self.permute, self.reshape]
        operations += [self.part, self.join, self.scan, self.product, self.gather]
        while True:
            a = self.pick(*self.tiles, *list(self.tiles)[-1:] * 3)
            text, shape = self.pick(*operations)(a, self.tiles[a])
            if len(shape) <= 3 and math.prod(shape) <= _LARGEST:
                return self.define(text, shape)

    def define(self, text, shape):
        self.names += 1
        name = f"t{self.names}"
        self.tiles[name] = shape
        plain = f"tile.load(x{len(shape)}, {(0,) * len(shape)}, {shape})"
        return self.cuttable(lambda: [f"{name} = {text}"], lambda _: [[], [f"{name} = {plain}"]])

    def control(self):
        """A branch or loop that updates one tile. Instances of one cube differ in it."""
        target, shape = self.pick(*self.tiles.items())
        outer = dict(self.tiles)
        head = self.pick(
            "if tile.index(0) % 2 == 0:",
            "if n > 1:",
            f"if {target}.max() > 4:",
            "for k in range(n):",
            "for k in range(tile.index(0) % 3):",
        )
        self.literals = ["k"] * 4 * head.startswith("for")
        body = [line for _ in range(self.pick(1, 2)) for line in self.step()]
        last, its = list(self.tiles.items())[-1]
        term = last if _broadcast(its, shape) == shape else f"{self.kind}({last}.sum())"
        body += [f"{target} = {self.small(f'{target} + {term}')}"]
        if self.chance(0.25):
            leave = self.pick("return", *["break"] * 2 * bool(self.literals))
            body += [f"if tile.index(0) == {self.pick(1, 2)}:", f"    {leave}"]
        self.tiles, self.literals = outer, []
        return [head, *_indented(body)]

    def output(self, a, style):
        shape, name = self.tiles[a], f"out{len(self.outputs)}"
        value = f"{a} + 0.0" if self.kind in FLOATS else a  # a sum of zeros may have either sign
        # It ends a little before the last tile does.
        extent = (self.instances * shape[0], *shape[1:])
        extent = tuple(
            n - (size > 1) * self.pick(0, 1) for n, size in zip(extent, shape, strict=True)
        )
        line = f"tile.store({name}, (tile.index(0), {'0, ' * (len(shape) - 1)}), {value})"
        if style == "partition":
            line = f"{name}.store({value})"
        elif style == "atomic":
            extent, line = (6,), f"tile.atomic_add({name}, {a}.astype(i32) % 8, {value})"
        elif style == "scatter":
            size = math.prod(shape)
            index = f"tile.arange({size}).reshape({shape}) * {self.instances} + tile.index(0)"
            extent = (size * self.instances - 1,)
            line = f"tile.scatter({name}, {index}, {value}, mask={a} != 2)"
        self.outputs[name] = (extent, shape if style == "partition" else None)
        return self.cuttable(lambda: [line], lambda _: [[]])

    def case(self):
        shape = self.shape()
        body = self.define(self.load(shape), shape)
        for _ in range(self.rng.randint(2, 5)):
            body += self.cuttable(self.control, lambda _: [[]]) if self.chance(0.2) else self.step()
        body += self.output(list(self.tiles)[-1], self.pick("store", "partition"))
        body += self.output(self.pick(*self.tiles), self.pick("store", "atomic", "scatter"))
        words, kind = set(re.findall(r"\w+", "\n".join(body))), self.kind
        generator = np.random.default_rng(self.rng.getrandbits(32))
        arrays, parameters = {}, {"n: int": self.rng.randint(0, 3)}
        for rank, extent in _INPUTS.items():
            name, layout = f"x{rank}", self.pick(*_LAYOUTS)
            arrays[name] = generator.integers(-4, 10, extent).astype(NUMPY[kind])
            parameters[f"{name}: Tensor[{kind}]"] = View(name, _LAYOUTS[layout], layout)
        for name, (extent, piece) in self.outputs.items():
            arrays[name] = np.ones(extent, NUMPY[kind])
            annotation = "tile.Partition" if piece else "Tensor"
            parameters[f"{name}: {annotation}[{kind}]"] = View(name, partition=piece)
        used = {key: value for key, value in parameters.items() if key.partition(":")[0] in words}
        lines = _KEEP_LAST * ("keep_last" in words)
        lines += ["@tile.kernel(launch_unchecked=True)", f"def kernel({', '.join(used)}):"]
        source = "\n".join([*lines, *_indented(body or ["pass"]), ""])
        return Case(source, (self.instances,), None, arrays, [*used.values()], self.nodes, True)
