"""Random loop nests of the kinds that the scheduler is for. `optimize=False` is their oracle.

A kernel has one to three axes, `i`, `j` and `h`, and up to three loops, `k`, `m` and `q`. The size
of each is the same letter in upper case. Each unit writes only its own items, or uses atomics.
"""

import math
import re

import numpy as np

from tests.fuzz.cases import FLOATS, NUMPY, View
from tests.fuzz.shapes import Shape, indented

_MOST_UNITS, _MOST_TRIPS = 3000, 200


def generate(seed, cuts=None):
    return _Nest(seed, cuts or {}).case()


def _under(head, lines):
    return [head, *indented(lines)] if head else lines


class _Nest(Shape):
    def __init__(self, seed, cuts):
        super().__init__(seed, cuts)
        self.kind = self.pick(*["f32"] * 5, "i32", "i32", "f16", "bf16", "u8", "i16", "i64", "f64")
        self.reassociate = self.whole = self.kind in ("f32", "f64") and self.chance(0.4)
        self.sizes = {}
        self.falls_short = self.chance(0.12)

    # Arguments.

    def named(self, name, value):
        self.sizes[name] = self.size(name, value)
        return name

    def dimensions(self, names, options, most):
        """Gives each name a size. Their product is at most `most`."""
        for name in self.rng.sample(names, len(names)):
            value = self.pick(*[x for x in options if x <= most])
            self.named(name.upper(), 0 if self.chance(0.015) else value)
            most //= value
        return list(names)

    def axes(self, *counts):
        names = "ijh"[: self.pick(*counts)]
        options = [1, 2, 3, 5, 8, 12, 16, 21, 32, 37, 64, 70, 132] + [300, 1024] * (len(names) == 1)
        return self.dimensions(names, options, _MOST_UNITS)

    def loops(self, *counts):
        names = "kmq"[: self.pick(*counts)]
        return self.dimensions(names, [1, 3, 4, 9, 16, 17, 20, 24, 35, 64, 67, 160], _MOST_TRIPS)

    def array(self, name, kind, lengths, items=None):
        """Declares a tensor in a random layout, and gives a function that spells an access.

        The `lengths` are expressions of the sizes.
        """
        shape = [max(eval(length, {}, self.sizes), 0) for length in lengths]
        flat = self.chance(0.4)
        if items is None:
            items = self._items(kind, shape)
        items = np.array(items, NUMPY[kind]).reshape(shape)
        items = items.ravel() if flat else items
        if self.falls_short and items.size and self.chance(0.3):
            items = np.delete(items, -1, self.rng.randrange(items.ndim))
        self._declare(name, kind, items, "Array" if flat else "Tensor")

        def spell(*indexes):
            if not flat:
                return f"{name}[{', '.join(indexes)}]"
            at = indexes[0]
            for index, length in zip(indexes[1:], lengths[1:], strict=True):
                at = f"({at}) * ({length}) + ({index})"
            return f"{name}[{at}]"

        return spell

    def _items(self, kind, shape):
        generator = np.random.default_rng(self.rng.getrandbits(32))
        if kind in FLOATS and not self.whole:
            return generator.standard_normal(shape)
        return generator.integers(-3 * (kind[0] != "u"), 5, shape)

    def _declare(self, name, kind, items, role):
        """The items are a view into a larger array."""
        ndim, plain = items.ndim, role == "Array" or self.chance(0.5)
        order = [*range(ndim)] if plain else self.rng.sample(range(ndim), ndim)
        steps = [1 if plain else self.pick(1, 1, 1, -1, 2) for _ in order]
        inner = [items.shape[n] * abs(step) for n, step in zip(order, steps, strict=True)]
        stored = [n + (0 if plain else self.pick(0, 0, 4)) for n in inner]
        start, size = self.pick(0, 64) if self.aligned else self.rng.randrange(6), math.prod(stored)

        def pick(array):
            view = array[start : start + size].reshape(stored)[tuple(map(slice, inner))]
            view = view[tuple(slice(None, None, step) for step in steps)]
            return view.transpose(*map(order.index, range(ndim)))

        self.arrays[name] = np.full(start + size + 20, 77, items.dtype)
        pick(self.arrays[name])[...] = items
        text = f"[{start}:] as {items.shape}, order {order}, steps {steps}, within {stored}"
        self.parameters[name] = (f"{role}[{kind}]", View(name, pick, text))

    def over(self, name, variables, kind=None, items=None):
        """An access to a new tensor that has these variables as its indexes, in any order."""
        variables = self.rng.sample(variables, len(variables)) if items is None else variables
        lengths = [x.upper() for x in variables]
        return self.array(name, kind or self.kind, lengths, items)(*variables)

    def some(self, names, least=0):
        return self.rng.sample(names, self.rng.randint(least, len(names)))

    def chosen(self, name, variables, length):
        """An index below `length` that data choose."""
        size, most = math.prod(self.sizes[x.upper()] for x in variables), self.sizes[length]
        items = [self.rng.randrange(max(most, 1)) for _ in range(size)]
        if items and self.falls_short and self.chance(0.4):
            items[self.rng.randrange(size)] = self.pick(most, -1)
        return self.over(name, variables, self.pick("i32", "i32", "i64"), items)

    # The launch.

    def launched(self, axes, lines):
        """One unit for each combination of the axes, with the guards that the launch needs."""
        axes = self.rng.sample(axes, len(axes))  # from the fastest
        sizes, lines = [x.upper() for x in axes], self._narrowed(axes, lines)
        extent = [self.sizes[size] for size in sizes]
        inside = [f"{x} < {size}" for x, size in zip(axes, sizes, strict=True)]
        cast = self.pick("{}", "{}", "{}", "i32({})").format
        if len(axes) > 1 and self.chance(0.35):
            extent, parts = [math.prod(extent)], self._taken_apart(axes)
            if self.chance(0.5):
                lines = self._guarded([f"p < {' * '.join(sizes)}"], parts + lines, extent)
                return [f"p = {cast('ABSOLUTE_POS')}", *lines]
            return [
                f"p = {cast('ABSOLUTE_POS')}",
                *parts,
                *self._guarded(inside[-1:], lines, extent),
            ]
        head = [f"{x} = {cast(f'ABSOLUTE_POS_{n}')}" for x, n in zip(axes, "XYZ", strict=False)]
        return head + self._guarded(inside, lines, extent)

    def _taken_apart(self, axes):
        lines, rest, below, style = [], "p", [], self.pick("divmod", "products", "subtract")
        for x in axes[:-1]:
            if style == "divmod":
                lines += [f"above_{x}, {x} = divmod({rest}, {x.upper()})"]
            elif style == "subtract":
                lines += [f"above_{x} = {rest} // {x.upper()}"]
                lines += [f"{x} = {rest} - above_{x} * {x.upper()}"]
            else:
                lines += [f"{x} = p // ({' * '.join(below) or 1}) % {x.upper()}"]
            below.append(x.upper())
            rest = f"p // ({' * '.join(below)})" if style == "products" else f"above_{x}"
        return [*lines, f"{axes[-1]} = {rest}"]

    def _guarded(self, inside, lines, extent):
        if self.chance(0.35):
            self.count, self.dim = tuple(extent), None
            return lines
        dims = [[(64,), (256,), (7,)], [(16, 16), (32, 4), (5, 3)], [(8, 4, 2), (3, 1, 5)]]
        self.dim, spare = self.pick(*dims[len(extent) - 1]), self.pick(0, 0, 0, 1, -1)
        self.count = tuple(
            max(-(-n // d) + spare, 1) for n, d in zip(extent, self.dim, strict=True)
        )
        if self.chance(0.4):
            return _under(f"if {' and '.join(inside)}:", lines)
        for test in inside:
            if self.chance(0.5):
                lines = _under(f"if {test}:", lines)
            else:
                lines = [f"if {test.replace('<', '>=')}:", "    return", *lines]
        return lines

    def _narrowed(self, axes, lines):
        """Some kernels keep further units from their work."""
        x, y = self.pick(*axes), self.pick(*axes)
        forms = [f"{x} > 0", f"2 <= {x} < {x.upper()} - 1", f"{x} != 0 and {x} != {x.upper()} - 1"]
        forms += [f"{x} % 3 != 1", f"{x} == 2", f"{x} + 4 >= {y.upper()}", f"{x} <= {y}"]
        forms += [f"{x} != {y}", f"{x} + {y} < 9", f"{x.upper()} > 4", f"{x} < 3 or {y} > 5"]
        forms += [f"{self.over('wanted', self.some(axes, 1), 'i32')} > 0"] * 2
        head = self.optional(0.3, lambda: [f"if {self.pick(*forms)}:"])
        return _under(head and head[0], lines)

    # Loops.

    def loop(self, k, axes, body):
        """`k` goes through its size, or through part of it."""
        n, x = k.upper(), self.pick(*axes)
        if self.chance(0.08) and not any("continue" in line for line in body):
            return [f"{k} = 0", f"while {k} < {n}:", *indented([*body, f"{k} += 1"])]
        if self.chance(0.06):
            head = f"for at_{k} in range({x} * {n}, ({x} + 1) * {n}):"
            return _under(head, [f"{k} = at_{k} - {x} * {n}", *body])
        bounds = [f"{n} - 1, -1, -1", f"1, {n}", f"0, {n}, 2", f"min({x} + 1, {n})", f"{x}, {n}"]
        bounds += [f"max({x} - 3, 0), min({x} + 20, {n})"]
        return _under(f"for {k} in range({self.pick(*bounds, *[n] * 16)}):", body)

    def nested(self, loops, axes, body):
        for k in reversed(loops):
            body = self.loop(k, axes, body)
        return body

    def step(self, acc, a="a", b="b"):
        kind = self.kind
        forms = [f"{acc} += {a} * {b}"] * 5 + [f"{acc} = min({acc}, {a} + {b})"]
        forms += [f"{acc} += abs({a} - {b})", f"{acc} -= max({a}, {kind}(1)) * {b}"]
        forms += [f"{acc} += {a} if {a} > {b} else {kind}(1)"]
        if kind not in FLOATS:
            forms += [f"{acc} ^= {a} * {b}", f"{acc} = {acc} * 3 + {a} - {b}"]
            forms += [f"{acc} += {a} // ({b}{' | 1' * (not self.falls_short)})"]
        elif not self.whole:
            forms += [f"{acc} = {acc} * 0.5 + {a} * {b}", f"{acc} += math.exp(-abs({a})) * {b}"]
        return [self.pick(*forms)]

    def result(self, axes, value, name="out"):
        out = self.over(name, axes)
        value = f"({value} + 0.0)" if self.whole else value  # a sum may give the other zero
        forms = [f"{out} = {value}"] * 3 + [f"{out} += {value}", f"{out} = {value} + 2 * {out}"]
        return [self.pick(*forms)]

    # The kinds of kernel.

    def contraction(self):
        """Products, all pairs, and rows that are reduced."""
        axes, loops, kind = self.axes(1, 2, 2, 2, 3), self.loops(1, 1, 1, 2, 3), self.kind
        x, k = self.pick(*axes), loops[-1]
        a = self.over("x", [*self.some(axes, 1), *loops])
        b = self.over("y", [*self.some(axes), *self.some(loops, 1)])
        if self.chance(0.12):
            at = self.chosen("which", self.pick([x], [k], [x, k]), self.named("N", 11))
            b = self.array("y", kind, ["N", k.upper()])(at, k)
        if self.chance(0.1):
            every = " ".join(f"for {v} in range({v.upper()})" for v in loops)
            return self.launched(axes, self.result(axes, f"{kind}(sum({a} * {b} {every}))"))
        in_memory = self.chance(0.12)
        acc = self.over("out", axes) if in_memory else "acc"
        body = [f"a, b = {a}, {b}", *self.step(acc)]
        body = self.optional(0.1, lambda: [f"if {k} == {x}:", "    continue"]) + body
        body += self.optional(0.15, lambda: ["if a > best:", f"    best, where = a, {k}"])
        leave = self.pick("break", "break", "return")
        leaves = self.pick("a > 2", "b > 2", f"{acc} > 9", f"{k} > {x}")
        body += self.optional(0.12, lambda: [f"if {leaves}:", f"    {leave}"])
        body += self.optional(0.15, lambda: [f"{self.over('trace', axes + loops)} = {acc} + a"])
        if self.chance(0.1):
            body = _under(f"if {self.pick(f'{k} <= {x}', f'{k} % 2', f'{a} > 0')}:", body)
        lines = [f"acc, best, where = {kind}({self.pick(0, 3)}), {kind}(0), -1"]
        lines += self._outer_work(axes, loops, body)
        lines += self.optional(0.25, lambda: self._second_pass(axes, loops, a))
        lines += [] if in_memory else self.result(axes, "acc")
        lines += self.optional(0.3, lambda: [f"{self.over('found', axes, 'i32')} = where"])
        return self.launched(axes, lines)

    def _outer_work(self, axes, loops, body):
        """The outer loops may only continue the inner one's sum, or do work of their own."""
        if len(loops) == 1 or self.chance(0.5):
            return self.nested(loops, axes, body)
        weight = self.over("weight", [*self.some(axes), loops[0]])
        inner = [f"before, acc = acc, {self.kind}(0)", *self.nested(loops[1:], axes, body)]
        join = self.pick(f"acc = before + acc * {weight}", f"acc = max(before, acc - {weight})")
        return self.loop(loops[0], axes, [*inner, join])

    def _second_pass(self, axes, loops, a):
        scaled = self.over("scaled", axes + loops)
        zero = " + 0.0" * self.whole
        body = [f"{scaled} {self.pick('=', '=', '+=')} {a} - acc{zero}"]
        return self.nested(loops, axes, body)

    def window(self):
        """Filters and convolutions, with each way to treat the border."""
        axes, kind = self.axes(1, 2, 2, 3), self.kind
        sliding = dict(zip("km", self.some(axes, 1), strict=False))
        channels = self.dimensions("q", [2, 3, 17], 17) if self.chance(0.3) else []
        style = self.pick("pad", "pad", "skip", "clamp", "wrap", "valid", "clipped", "select")
        indexes, lengths, heads, inside, starts = [], [], [], [], []
        for k, x in sliding.items():
            n, width = x.upper(), self.named(k.upper(), self.pick(1, 2, 3, 3, 5, 7))
            step, r = self.pick(1, 1, 1, 2), f"{width} // 2"
            n = f"{step} * {n} + {width}" if style == "valid" else f"{step} * {n}"
            at = f"{step} * {x} + {k}" + f" - {r}" * (style != "valid")
            forms = {
                "clamp": self.pick(f"clamp({at}, 0, {n} - 1)", f"min(max({at}, 0), {n} - 1)"),
                "wrap": self.pick(f"({at}) % ({n})", f"({at} + {n}) % ({n})"),
            }
            heads.append(f"for {k} in range({width}):")
            starts.append(f"at_{k} = {forms.get(style, at)}")
            if style == "clipped":
                first = f"{step} * {x} - {r}"
                heads[-1] = f"for at_{k} in range(max({first}, 0), min({first} + {width}, {n})):"
                starts[-1] = f"{k} = at_{k} - ({first})"
            inside.append(f"0 <= at_{k} < {n}")
            indexes, lengths = [*indexes, f"at_{k}"], [*lengths, n]
        others = [x for x in axes if x not in sliding.values()]
        kept = self.some(others) + channels
        a = self.array("x", kind, [x.upper() for x in kept] + lengths)(*kept, *indexes)
        b = self.over("w", [*self.some(others), *channels, *sliding])
        everywhere = " and ".join(inside)
        a = f"({a} if {everywhere} else {kind}(0))" if style == "select" else a
        body = [f"a, b = {a}, {b}", *self.step("acc")]
        body = _under(f"if {everywhere}:", body) if style == "pad" else body
        for head, start, test in reversed([*zip(heads, starts, inside, strict=True)]):
            skip = [f"if not {test}:", "    continue"] * (style == "skip")
            body = _under(head, [start, *skip, *body])
        lines = [f"acc = {kind}(0)", *self.nested(channels, axes, body), *self.result(axes, "acc")]
        return self.launched(axes, lines)

    def local_array(self):
        """As in attention: each unit keeps a short row of results."""
        axes, (k,), kind = self.axes(1, 1, 2), self.loops(1), self.kind
        length = self.pick(1, 4, 5, 8, 18)
        self.sizes["M"], self.parameters["M"] = length, ("Comptime[int]", length)
        query, key = self.over("x", [*axes, "m"]), self.over("y", [*axes[1:], k, "m"])
        slot = self.pick("m", "m", "m", "M - 1 - m", f"(m + {k}) % M", f"(m + {axes[0]}) % M")
        each = "for m in range(M):"
        score = [f"s = {kind}(0)", each, *indented(self.step("s", query, key))]
        update = _under(each, self.step(f"row[{slot}]", "s", self.over("v", [k, "m"])))
        update = _under("if s > 0:", update) if self.chance(0.25) else update
        body = score + update + self.optional(0.15, lambda: ["if s > 5:", "    break"])
        lines = [f"row = local({kind}, M)", each, f"    row[m] = {kind}(m)"]
        lines += [*self.loop(k, axes, body), *_under(each, self.result([*axes, "m"], "row[m]"))]
        return self.launched(axes, lines)

    def permutation(self):
        axes, kind = self.axes(2, 3, 3), self.kind
        value = self.over("x", axes)
        value += self.pick("", f" + {self.over('y', self.some(axes, 1))}", f" * {kind}({axes[0]})")
        lines = self.result(axes, value)
        if self.chance(0.2) and "out" in lines[0]:  # the same items, under another name
            self.parameters["alias"] = self.parameters["out"]
            alias = "alias" + re.match(r"out(.*?) \+?= ", lines[0])[1]
            lines = [f"before = {alias}", *lines, f"{alias} += before"]
        return self.launched(axes, lines)

    def ragged(self):
        """Rows that lie end to end, as in a CSR matrix, or that each have their own ends."""
        axes, kind = self.axes(1, 1, 2), self.kind
        usual = self.pick([0, 1, 2, 3], [5], [0, 0, 0, 0, 1, 1, 2, 40], [*range(20)])
        lengths = [self.pick(*usual) for _ in range(self.sizes["I"])]
        starts = np.cumsum([self.pick(0, 0, 3), *lengths])
        self.named("K", int(starts[-1]))
        if self.chance(0.15):  # a row ends before it starts, and the next overlaps earlier ones
            starts[self.rng.randrange(len(starts))] //= 2
        start = self.array("starts", self.pick("i32", "i32", "i64", "u32"), ["I + 1"], starts)
        first, end = start("i"), start("i + 1")
        at = self.chosen("columns", ["k"], self.named("N", self.pick(1, 50)))
        b = self.array("y", kind, ["N", *(x.upper() for x in axes[1:])])(at, *axes[1:])
        body = [f"a, b = {self.over('x', ['k'])}, {b}", *self.step("acc")]
        body += self.optional(0.12, lambda: ["if a > 2:", "    break"])
        style = self.pick("range", "range", "range", "length", "while", "slice", "backwards")
        if style == "slice":
            beyond = self.pick("", "", " + 30")
            lines = _under(f"for a in x[{first} : {end}{beyond}]:", self.step("acc", "a", "a"))
        elif style == "while":
            lines = [f"k = int({first})", *_under(f"while k < {end}:", [*body, "k += 1"])]
        elif style == "length":
            head = f"for m in range(int({end}) - int({first})):"
            lines = _under(head, [f"k = int({first}) + m", *body])
        else:
            backwards = f"int({end}) - 1, int({first}) - 1, -1"
            bounds = f"{first}, {end}" if style == "range" else backwards
            lines = _under(f"for k in range({bounds}):", body)
        return self.launched(axes, [f"acc = {kind}(1)", *lines, *self.result(axes, "acc")])

    def scatter(self):
        """Compactions, and updates of items that data choose. Their sums are exact."""
        self.kind, self.whole = self.pick("f32", "i32", "i32", "i64", "u32", "f64"), True
        axes, loops, kind = self.axes(1, 1, 2), self.loops(0, 0, 1), self.kind
        body = [f"a = {self.over('x', axes + loops)}"]
        style = self.pick("compact", "compact", "chosen", "chosen", "axis")
        if style == "compact" and not loops:
            room = " * ".join(x.upper() for x in axes)
            counter = self.pick("i32", "u32", "i64")
            self.array("taken", counter, ["1"], [0])
            size = self.pick(1, 1, 2)
            out = self.array("unordered_out", kind, [f"{size} * {room}"], None)
            self.arrays["unordered_out"][:] = 77
            update = [f"at = atomic_add(taken, 0, {size})", f"{out('at')} = a + {kind}(i)"]
        else:
            bins = self.named("N", self.pick(1, 6, 300))
            at = self.chosen("which", self.some(axes + loops, 1), bins)
            if style == "axis":
                at = self.pick(*axes, *loops)
                bins = at.upper()
            item = self.array("out", kind, [bins])(at)
            forms = [f"{item} += a", f"{item} += 1", f"atomic_add(out, {at}, a * a)"]
            update = [self.pick(*forms, f"atomic_max(out, {at}, a + 5)")]
        body += _under(self.pick(None, "if a > 1:", "if a > 1:"), update)
        body += self.optional(0.2, lambda: [f"{self.over('seen', axes + loops)} = a"])
        return self.launched(axes, self.nested(loops, axes, body))

    def case(self):
        kinds = [self.contraction, self.window, self.ragged, self.contraction, self.scatter]
        kinds += [self.local_array, self.contraction, self.window, self.permutation]
        return self.finished(kinds[self.seed % len(kinds)]())
