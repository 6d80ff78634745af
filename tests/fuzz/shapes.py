"""Random kernels of the shapes that the optimiser rewrites. `optimize=False` is their oracle.

Each tensor is a view into a larger array, whose other items must stay as they were. Arguments
overlap only where no unit touches an item that another writes.
"""

import math
import re

import numpy as np

from tests.fuzz.cases import FLOATS, NUMPY, SIGNED, UNSIGNED, Case, View, numbers
from tests.fuzz.expressions import Expressions

_COMMON = ("f32", "f32", "f32", "i32", "f16", "u8")


def generate(seed, cuts=None):
    return Shape(seed, cuts or {}).case()


def indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


class Shape(Expressions):
    def __init__(self, seed, cuts):
        super().__init__(seed, cuts)
        self.seed, self.other_form = seed, seed // 8 % 3 == 1
        self.kind = self.pick(*_COMMON, self.pick(*SIGNED, *UNSIGNED), self.pick(*FLOATS))
        self.other = self.pick(self.kind, self.kind, self.pick(*SIGNED, *UNSIGNED, *FLOATS))
        self.stored, self.types, self.in_kernel = [], [self.kind, self.other, "int"], False
        self.falls_short, self.risky = self.risky, False  # a tensor may be an item too small
        self.aligned = self.chance(0.6)
        self.whole = False  # floats are small whole numbers, so that their order cannot matter
        self.tame = self.chance(0.8)  # else one NaN or huge item would hide the rest of a sum
        self.reassociate = False
        self.arrays, self.parameters = {}, {}

    def size(self, name, *options):
        value = self.pick(*options)
        self.parameters[name] = (self.pick("int", "int", "Comptime[int]", "i32"), value)
        return value

    def tensor(self, name, kind, *shape, flat=False):
        flat = flat or len(shape) == 1
        layout = "" if flat else self.pick("", "", "", "padded", "transposed", "reversed")
        *leading, last = shape[::-1] if layout == "transposed" else shape
        stored = (*leading, last + self.pick(1, 4, 8) * (layout == "padded"))
        start, size = self.pick(0, 64) if self.aligned else self.rng.randrange(6), math.prod(stored)
        short = flat and self.falls_short and size > 0 and self.chance(0.4)
        pool = numbers(self.rng, kind, 61)
        if kind in FLOATS and self.tame:
            pool = np.array([self.rng.gauss(0, 1) for _ in pool]).astype(pool.dtype)
        if self.whole and kind in FLOATS:
            pool = np.arange(-3, 5).astype(NUMPY[kind])
        generator = np.random.default_rng(self.rng.getrandbits(32))
        self.arrays[name] = pool[generator.integers(len(pool), size=start + size + 20)]

        def pick(array):
            if flat:
                return array[start : start + size - short]
            view = array[start : start + size].reshape(stored)[..., :last]
            return (
                view.T if layout == "transposed" else view[::-1] if layout == "reversed" else view
            )

        text = f"[{start}:] as {(size - short,) if flat else shape} {layout}"
        annotation = f"{'Array' if flat else 'Tensor'}[{kind}]"
        self.parameters[name] = (annotation, View(name, pick, text))

    def matrix(self, name, kind, rows, columns, width):
        """Gives a function that spells an access, flat or by two indexes."""
        flat = self.chance(0.55)
        self.tensor(name, kind, rows, columns, flat=flat)
        form = f"{name}[({{}}) * {width} + {{}}]" if flat else f"{name}[{{}}, {{}}]"
        return form.format

    def guarded(self, inside, lines, *extent):
        """Picks the launch, and the way that units beyond the extent are kept out."""
        if self.chance(0.3):
            self.count, self.dim = extent, None
            return lines
        dims = [(64,), (256,), (32,), (128,), (7,), (100,)]
        self.dim = self.pick(*(dims if len(extent) == 1 else [(16, 16), (32, 8), (8, 4), (5, 3)]))
        spare = self.pick(0, 0, 0, 1, -1)  # too few cubes must leave the rest undone
        self.count = [max(-(-n // d) + spare, 1) for n, d in zip(extent, self.dim, strict=True)]
        self.count = tuple(self.count)
        if self.chance(0.5):
            return [f"if {inside}:", *indented(lines)]
        return [f"if not ({inside}):", "    return", *lines]

    def optional(self, probability, make):
        return self.cuttable(make, lambda children: [[]]) if self.chance(probability) else []

    def early_return(self):
        return self.optional(0.2, lambda: [f"if {self.expression('bool', 1)}:", "    return"])

    def value(self, kind):
        if kind in FLOATS and self.chance(0.4):
            form = self.pick("$x * $x + $x", "$x * 0.5 - $x", "math.tanh($x) * $x", "math.exp($x)")
            return self.fill(form, kind, 0)
        return self.expression(kind, self.pick(1, 1, 2))

    def _leaf(self, kind):
        if kind == "int":
            return self.pick(*(name for name, its in self.variables.items() if its == "int"))
        names = [name for name, its in self.variables.items() if its == kind]
        return self.pick(*names) if names else super()._leaf(kind)

    def position(self):
        return self.pick("ABSOLUTE_POS", "ABSOLUTE_POS", "CUBE_POS * CUBE_DIM + UNIT_POS")

    def items(self):
        return self.size("n", 1, 5, 64, 255, 1024, 1027, 4099, 8192, 20001)

    def elementwise(self):
        kind, other, n = self.kind, self.other, self.items()
        width = self.size("width", 1, 3, 4, 16, 48, 100)
        index = self.pick("i", "i", "i % width", "i // width", "0", "n - 1 - i", "2 * i", "i + 1")
        self.tensor("x", kind, n)
        self.tensor("y", other, max(2 * n, width))
        self.tensor("out", kind, n)
        self.tensor("second", other, n)
        if self.chance(0.25):
            self.parameters["out"] = self.parameters["x"]
        self.variables = {"i": "int", "a": kind, "b": other}
        lines = ["a = x[i]", f"b = y[{index}]", *self.early_return()]
        lines += self.optional(
            0.15, lambda: ["for _ in range(i % 4):", f"    a = {self.value(kind)}"]
        )
        store = [f"out[i] {self.pick('=', '=', '+=')} {self.value(kind)}"]
        if self.chance(0.2):
            store = [f"if {self.expression('bool', 1)}:", *indented(store)]
        lines += store
        lines += self.optional(0.3, lambda: [f"second[i] = {self.value(other)} + {other}(x[i])"])
        return [f"i = {self.position()}", *self.guarded("i < n", lines, n)]

    def _on_grid(self, lines, rows, columns):
        """One unit for each `r` and `c`, from a launch of one or two dimensions."""
        if self.chance(0.3):
            head = ["r, c = ABSOLUTE_POS // columns, ABSOLUTE_POS % columns"]
            return head + self.guarded("ABSOLUTE_POS < rows * columns", lines, rows * columns)
        names, extent = self.pick(*[("c, r", (columns, rows))] * 3, ("r, c", (rows, columns)))
        head = [f"{names} = ABSOLUTE_POS_X, ABSOLUTE_POS_Y"]
        return head + self.guarded("r < rows and c < columns", lines, *extent)

    def _grid(self):
        self.variables = {"r": "int", "c": "int"}
        return self.size("rows", 1, 3, 16, 33, 64, 70), self.size("columns", 1, 7, 32, 64, 67, 260)

    def stencil(self):
        kind, (rows, columns) = self.kind, self._grid()
        x, out = (self.matrix(name, kind, rows, columns, "columns") for name in ("x", "out"))
        style, lines = self.pick("interior", "clamp", "wrap", "pad"), []
        for tap in range(self.rng.randint(2, 5)):
            r, c = f"r + {self.pick(0, 0, 1, -1)}", f"c + {self.pick(0, 1, -1, 2, -2)}"
            load = {
                "interior": x(r, c),
                "clamp": x(f"clamp({r}, 0, rows - 1)", f"min(max({c}, 0), columns - 1)"),
                "wrap": x(f"({r}) % rows", f"({c}) % columns"),
                "pad": f"{x(r, c)} if 0 <= {r} < rows and 0 <= {c} < columns else {kind}(0)",
            }[style]
            lines += [f"t{tap} = {load}"]
            self.variables[f"t{tap}"] = kind
        taps = " + ".join(name for name in self.variables if name.startswith("t"))
        lines += [*self.early_return(), f"{out('r', 'c')} = {taps} - {self.value(kind)}"]
        if style == "interior":
            lines = ["if 0 < r < rows - 1 and 2 <= c < columns - 2:", *indented(lines)]
        return self._on_grid(lines, rows, columns)

    def transpose(self):
        kind, (rows, columns) = self.kind, self._grid()
        x = self.matrix("x", kind, rows, columns, "columns")
        out = self.matrix("out", kind, columns, rows, "rows")
        self.tensor("bias", self.other, max(rows, columns))
        self.variables |= {"a": kind, "b": self.other}
        lines = [f"a = {x('r', 'c')}", f"b = bias[{self.pick('r', 'c')}]", *self.early_return()]
        lines += [f"{out('c', 'r')} = {self.pick('a', self.value(kind))}"]
        return self._on_grid(lines, rows, columns)

    def _update(self, name, kind):
        term = self.pick("a", f"a * {kind}(b)", "a * a")
        if not self.whole and self.chance(0.5):
            term = self.value(kind)
        forms = [f"{name} += {term}"] * 4 + [f"{name} -= {term}"]
        forms += [f"{name} = max({name}, a + 5)", f"{name} = min(a + 5, {name})"]
        forms += [f"{name} += a if a > 1 else {kind}(0)"]
        if kind not in FLOATS:
            forms += [f"{name} ^= {term}", f"{name} *= a | 1", f"{name} = {name} * 3 + a"]
        if not self.whole:
            forms += [f"{name} = {term} - {name}"]
        return [self.pick(*forms)]

    def _lines(self, name, kind, units, trips):
        """A row for each unit or, in the other form, a column."""
        if not self.other_form:
            return self.matrix(name, kind, units, trips, "k")
        access = self.matrix(name, kind, trips, units, "rows")
        return lambda unit, trip: access(trip, unit)

    def ordered_rows(self):
        """Floats in the order written, which only staging can speed up."""
        self.kind = self.pick("f32", "f32", "f32", "f64", "f16")
        self.types.append(self.kind)
        return self.row_loops(ordered=True)

    def row_loops(self, ordered=False):
        kind = self.kind
        self.whole = self.reassociate = kind in ("f32", "f64") and not ordered and self.chance(0.8)
        other = kind if self.whole else self.other
        rows = self.size("rows", 1, 5, 32, 67, 300)
        k = self.size("k", 0, self.pick(1, 4, 12), 7, 16, 33, 64, 128, 131, 520, 1024)
        w, y = (self._lines(name, kind, rows, k) for name in ("w", "y"))
        self.tensor("x", other, k + 1)
        self.tensor("out", kind, rows)
        self.tensor("second", kind, rows)
        if self.chance(0.2):
            self.parameters["y"], y = self.parameters["w"], lambda *at, w=w: "y" + w(*at)[1:]
        self.variables = {"r": "int"}
        lines = self.early_return()
        lines += [f"acc = {self.pick(f'{kind}(0)', f'{kind}(3)', 'out[r]')}", f"best = {kind}(1)"]
        bounds = self.pick(*["k"] * 8, "1, k", "k - 1, -1, -1", "0, k, 2", "min(k, r)")
        if self.chance(0.2):  # all units choose the same count, in a branch that has an effect
            bounds = "trips"
            lines += ["trips = k", "if k > 8:", "    trips = k // 2", "    second[r] += 1"]
        self.variables |= {"j": "int", "a": kind, "b": other}
        loads = [f"a = {w('r', 'j')}", f"b = x[{self.pick('j', 'j', 'j + 1')}]"]
        body = loads + self._update("acc", kind)
        body += self.optional(0.4, lambda: self._update("best", kind))
        body += self.optional(0.1, lambda: ["if a > best:", "    best = a", "    second[r] = j"])
        body += self.optional(0.06, lambda: ["if a == 4:", f"    {self.pick('break', 'return')}"])
        body += self.optional(0.1, lambda: ["out[r] += a"])
        body += self.optional(0.1, lambda: [f"{y('r', 'j')} = {self.pick('acc', 'a + 1')}"])
        loop = [f"for j in range({bounds}):", *indented(body)]
        around = self.pick(*[None] * 6, "if k > 4:", "for _ in range(rows % 3):", "if r % 5:")
        lines += [around, *indented(loop)] if around else loop
        self.variables |= {"acc": kind, "best": kind}

        def second_loop():
            value = "a - best" if self.whole else self.value(kind)
            body = [*loads, f"{y('r', 'j')} = {value}", *["acc += a"] * self.chance(0.5)]
            return ["for j in range(k):", *indented(body)]

        lines += self.optional(0.4, second_loop)
        zero = " + 0.0" * self.whole  # a reordered sum may give the other zero
        lines += [f"out[r] {self.pick('=', '+=')} acc{zero}", "second[r] += best"]
        if self.seed // 8 % 6 == 2:
            return self._in_batches(lines, rows)
        return [f"r = {self.position()}", *self.guarded("r < rows", lines, rows)]

    def _in_batches(self, lines, rows):
        """The same rows, from a launch on two axes."""
        size = self.size("size", 1, 3, 20, 40)
        names, extent = "XY", (size, -(-rows // size))
        if self.chance(0.3):
            names, extent = names[::-1], extent[::-1]
        head = [
            f"own, batch = ABSOLUTE_POS_{names[0]}, ABSOLUTE_POS_{names[1]}",
            "r = batch * size + own",
        ]
        return head + self.guarded("own < size and r < rows", lines, *extent)

    def atomic_sums(self):
        self.whole = True
        if self.other_form:
            return self.histograms()
        kind, n = {"f16": "f32", "bf16": "f32"}.get(self.kind, self.kind), self.items()
        self.tensor("x", kind, n)
        self.tensor("y", kind, n)
        self.parameters["slot"] = ("int", self.rng.randrange(4))
        self.variables = {"i": "int", "a": kind}
        lines = ["a = x[i]", *self.early_return()]
        for name in ("out", "second")[: self.pick(1, 1, 2)]:
            self.tensor(name, kind, 4)
            operation = self.pick("add", "add", "add", "sub", "min", "max")
            if kind not in FLOATS and self.chance(0.3):
                operation = self.pick("and", "or", "xor")
            index = self.pick("0", "0", "slot", "CUBE_POS % 4", "i % 4")
            value = self.pick("a + 5", "a * a", "1") if kind in FLOATS else self.value(kind)
            update = [f"atomic_{operation}({name}, {index}, {value})"]
            around = self.pick(None, None, "if a > 1:", "for _ in range(i % 3):")
            lines += [around, *indented(update)] if around else update
        lines += self.optional(0.2, lambda: ["y[i] = a + 1"])
        return [f"i = {self.position()}", *self.guarded("i < n", lines, n)]

    def histograms(self):
        rows, columns = self.size("rows", 1, 33, 70), self.size("columns", 7, 67, 260)
        bins, x = (
            self.size("bins", 1, 5, 256, 300),
            self.matrix("x", "u16", rows, columns, "columns"),
        )
        self.variables = {"r": "int", "c": "int", "a": "u16"}
        lines = [f"a = {x('r', 'c')}", *self.early_return()]
        for name in ("out", "second")[: self.pick(1, 1, 2)]:
            kind = self.pick("i32", "i32", "u32", "i64", "f32", "f64")
            operation, value = self.pick("add", "add", "sub"), self.pick("1", "1", "3")
            if kind[1:] == "32" and kind not in FLOATS and self.chance(0.6):
                operation = self.pick("add", "min", "max", "and", "or", "xor")
                value = f"{kind}(a) * {kind}(c)"
            elif self.chance(0.4):
                operation, value = self.pick("add", "add", "min", "max"), f"{kind}(a % 7 + 1)"
            index = self.pick("a % bins", "(a + r) % bins", "min(a, bins - 1)", "c % bins")
            if self.chance(0.3):  # no range analysis sees that this is in bounds
                index = "int(f32(a % bins))"
            shape = self.pick((bins,), (bins,), (3, bins))
            self.tensor(name, kind, *shape)
            index = f"(r % 3, {index})" if len(shape) > 1 else index
            update = [f"atomic_{operation}({name}, {index}, {value})"]
            around = self.pick(None, None, "if a > 1:", "for _ in range(2):")
            lines += [around, *indented(update)] if around else update
        return self._on_grid(lines, rows, columns)

    def case(self):
        shapes = [self.elementwise, self.stencil, self.transpose, self.atomic_sums]
        shapes += [self.row_loops, self.elementwise, self.row_loops, self.ordered_rows]
        return self.finished(shapes[self.seed % len(shapes)]())

    def finished(self, lines):
        body = "\n".join(indented(lines))
        if not self.dim:
            body = body.replace("CUBE_POS * CUBE_DIM + UNIT_POS", "ABSOLUTE_POS")
        words = set(re.findall(r"\w+", body))
        used = {name: found for name, found in self.parameters.items() if name in words}
        declared = ", ".join(f"{name}: {annotation}" for name, (annotation, _) in used.items())
        options = "(reassociate=True)" * self.reassociate
        source = f"@kernel_options{options}\ndef kernel({declared}):\n{body}\n"
        arguments = [value for _, value in used.values()]
        return Case(source, self.count, self.dim, self.arrays, arguments, self.nodes)
