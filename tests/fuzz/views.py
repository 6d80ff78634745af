"""Random array expressions and assignments on views, overlaps included. NumPy runs the same text.

Each unit has its own slab of every array that is written. Items are small integers, so that the
order of a sum cannot matter.
"""

import ast
import random

import numpy as np

from tests.fuzz.cases import Case, View
from tests.fuzz.oracle import Outcome

_LONGEST = 7
_TWINS = [np.s_[:], np.s_[:, ::-1], np.s_[:, 1:], np.s_[..., ::-1], np.s_[..., 1:], np.s_[..., ::2]]
_BINARY = ["({} + {})", "({} - {})", "({} * {} % 11)", "np.maximum({}, {})", "({} ^ {})"]


class _Writer:
    def __init__(self, rng, shapes):
        self.rng, self.shapes = rng, shapes  # of the arrays that can be named
        self.written = [name for name in shapes if name != "r"]
        self.favourite = self.written[0]

    def number(self, n):
        """As a literal, from an argument, or from memory."""
        forms = [str(n), str(n), f"zero + {n}", f"zeros[u] + {n}"]
        return self.rng.choice(forms)

    def slice(self, size, length):
        rng = self.rng
        steps = [s for s in (1, 1, 1, 1, -1, -1, 2, -2) if (length - 1) * abs(s) < size]
        step = rng.choice(steps)
        span = (length - 1) * abs(step)
        low = rng.randrange(size - span)
        first, stop = (low, low + span + 1) if step > 0 else (low + span, low - 1)

        def bound(n, is_end):
            if is_end and (n < 0 or rng.random() < 0.6):
                return ""
            if n == size:
                return self.number(n + rng.randrange(2))
            return self.number(n - size * (rng.random() < 0.3))

        ends = (0, size) if step > 0 else (size - 1, -1)
        text = f"{bound(first, first == ends[0])}:{bound(stop, stop == ends[1])}"
        return text if step == 1 else f"{text}:{self.number(step)}"

    def view(self, shape, names):
        """Part of a named array, with this shape; or None."""
        rng = self.rng
        name = (
            self.favourite if self.favourite in names and rng.random() < 0.6 else rng.choice(names)
        )
        own = self.shapes[name]
        if len(own) < len(shape):
            return None
        if len(own) > 1 and rng.random() < 0.25:
            name, own = f"{name}.T", own[::-1]
        kept = dict(zip(sorted(rng.sample(range(len(own)), len(shape))), shape, strict=True))
        if any(own[axis] < length for axis, length in kept.items()):
            return None
        keys = [
            self.slice(size, kept[axis]) if axis in kept else self.number(rng.randrange(size))
            for axis, size in enumerate(own)
        ]
        return f"{name}[{', '.join(keys)}]"

    def length(self):
        return self.rng.randint(1, _LONGEST - 2)

    def stretchable(self, shape):
        rng = self.rng
        if rng.random() < 0.7:
            return shape
        return tuple(n if rng.random() < 0.6 else 1 for n in shape[rng.randint(0, len(shape)) :])

    def expression(self, shape, depth):
        rng, deeper = self.rng, depth - 1
        while depth <= 0 or rng.random() < 0.15:
            if found := self.view(shape, list(self.shapes)):
                return found
        kind = rng.choice("bbbbwrrmmgsstfcv")
        if kind == "w":
            parts = [
                self.expression(s, deeper) for s in (shape, *map(self.stretchable, [shape] * 2))
            ]
            return "np.where({} > 0, {}, {})".format(*parts)
        if kind == "r" and len(shape) < 3:
            axis, name = rng.randint(0, len(shape)), rng.choice("sum max min argmax argmin".split())
            keeps = axis < len(shape) and shape[axis] == 1
            inner = (*shape[:axis], self.length(), *shape[axis + keeps :])
            return f"{self.expression(inner, deeper)}.{name}({axis}{', keepdims=True' * keeps})"
        if kind == "m" and len(shape) < 3:
            k, split = self.length(), 1 if len(shape) == 2 else rng.randint(0, len(shape))
            sides = (*shape[:split], k), (k, *shape[split:])
            return "({} @ {} % 13)".format(*(self.expression(side, deeper) for side in sides))
        if kind == "g" and shape:
            size, axis = self.length(), rng.randrange(len(shape))
            base = self.expression((*shape[:axis], size, *shape[axis + 1 :]), deeper)
            return f"{base}[{':, ' * axis}{self.indexes(shape[axis], size)}]"
        if kind == "s" and shape:
            larger = [rng.randint(n, max(n, _LONGEST - 1)) for n in shape]
            keys = ", ".join(map(self.slice, larger, shape))
            return f"{self.expression(tuple(larger), deeper)}[{keys}]"
        if kind == "t" and len(shape) > 1:
            return f"{self.expression(shape[::-1], deeper)}.T"
        if kind == "f" and len(shape) == 2:
            return f"{self.expression(shape[::-1], deeper)}.reshape({shape})"
        if kind == "c" and shape:
            return f"{self.expression(shape, deeper)}.copy()"
        if kind == "v" and shape:
            items = ", ".join(self.number(rng.randint(-3, 3)) for _ in range(shape[-1]))
            return f"({self.expression(shape, deeper)} + np.array([{items}]))"
        sides = [self.expression(s, deeper) for s in (shape, self.stretchable(shape))]
        return rng.choice(_BINARY).format(*rng.sample(sides, 2))

    def indexes(self, length, size):
        if self.rng.random() < 0.5:
            return f"[{', '.join(self.number(self.rng.randrange(size)) for _ in range(length))}]"
        return f"{self.expression((length,), 0)} % {size}"

    def statement(self, number):
        rng = self.rng
        self.favourite = rng.choice(self.written)
        while True:
            own = self.shapes[self.favourite]
            axes = sorted(rng.sample(range(len(own)), rng.randint(1, len(own))))
            shape = tuple(rng.randint(max(own[n] - 3, 1), own[n]) for n in axes)
            if target := self.view(shape, self.written):
                break
        kind, depth = rng.random(), rng.choice((0, 0, 1, 1, 2))
        if kind < 0.15:
            line = f"d{number} = {self.expression(shape, depth)} + 1"
            self.shapes[f"d{number}"] = shape
            return line
        if kind < 0.25:
            count = self.length()
            value = self.expression((count, *shape[1:]), depth)
            return f"{target}[{self.indexes(count, shape[0])}] = {value}"
        if kind < 0.3:
            return f"{target}[{self.expression(shape, depth)} > 0] = {self.number(5)}"
        value = self.expression(self.stretchable(shape), depth)
        if kind < 0.33:  # it may not fit
            value = f"{value} + r[0, 0, : zeros[u] + {self.length()}]"
        line = f"{target} {rng.choice(('=', '=', '=', '+=', '-=', '^='))} {value}"
        return f"for _ in range(zero + 2):\n        {line}" if kind > 0.93 else line


def generate(seed, cuts=()):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    units, dtype = rng.choice((1, 1, 3, 40)), rng.choice((np.int32, np.int64))
    shapes = {name: [rng.randint(4, _LONGEST) for _ in range(rng.randint(1, 3))] for name in "ab"}
    arrays = {name: data.integers(-9, 10, (units, *x), dtype) for name, x in shapes.items()}
    arrays["r"] = data.integers(-9, 10, (_LONGEST,) * 3, dtype)
    arrays["zeros"] = np.zeros(units, np.int64)
    views = [View(name) for name in arrays]
    if rng.random() < 0.35:
        key = rng.choice(_TWINS)
        views[1] = View("a", lambda x: x[key], str(key))
        shapes["b"] = arrays["a"][key].shape[1:]
    shapes["s"] = shapes[rng.choice("ab")][:2]
    writer = _Writer(rng, {name: tuple(x) for name, x in shapes.items()} | {"r": arrays["r"].shape})
    lines = [writer.statement(n) for n in range(rng.randint(1, 4))]
    own = ", ".join(f":{n}" for n in shapes["s"])
    body = [
        "u = ABSOLUTE_POS",
        "a, b = all_a[u], all_b[u]",
        f"s = np.zeros({tuple(shapes['s'])}, r.dtype)",
        f"s[...] = r[{'0, ' * (3 - len(shapes['s']))}{own}]",
        *(line for n, line in enumerate(lines) if n not in cuts),
        "all_s[u] = s",
    ]
    arrays["all_s"] = np.zeros((units, *shapes["s"]), dtype)
    tensors = "".join(f"{name}: Tensor, " for name in ("all_a", "all_b", "r", "zeros", "all_s"))
    head = f"def kernel({tensors}zero: int):"
    source = "\n    ".join([f"@kernel_options()\n{head}", *body]) + "\n"
    nodes = [(n, 1) for n in range(len(lines)) if n not in cuts]
    return Case(source, (units,), None, arrays, [*views, View("all_s"), 0], nodes, oracle=run)


class _CopyFirst(ast.NodeTransformer):
    """NumPy means an assignment to read first, but skips that for some pairs of 1-D strides."""

    def visit_Assign(self, node):
        if isinstance(node.targets[0], ast.Subscript):
            node.value = ast.Call(ast.Name("copied", ast.Load()), [node.value], [])
        return node


def run(case, plane):
    arrays = {name: array.copy() for name, array in case.arrays.items()}
    names = {"np": np, "Tensor": None, "kernel_options": lambda: lambda f: f, "copied": np.array}
    tree = ast.fix_missing_locations(_CopyFirst().visit(ast.parse(case.source)))
    exec(compile(tree, "<oracle>", "exec"), names)
    for names["ABSOLUTE_POS"] in range(case.count[0]):
        try:
            names["kernel"](*case.bind(arrays))
        except ValueError:
            return Outcome(arrays, {ValueError}, False)
    return Outcome(arrays, set(), False)
