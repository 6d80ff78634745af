"""Random programs for `gradients` whose oracle is `duals`.

A `Program` has branches, loops with every way out, local arrays, gathers, atomics and tensors that
are read back. A `Nest` has loops over linear indexes, whose adjoints are transposed and fused. Each
is launched several times, between copies and fills.
"""

import random

import numpy as np

UNARY = [
    *"math.sin({}) math.cos({}) math.tanh({}) math.atan({}) math.erf({}) abs({}) -({})".split(),
    *"math.asinh({}) math.exp(math.sin({})) math.log1p(abs({})) stop_gradient({})".split(),
    *"math.sqrt(1+({})**2) math.log(2+math.cos({})) ({})**2 ({})%0.7".split(),
]
BINARY = [
    *"({}+{}) ({}-{}) ({}*{}) ({}*{}) ({}/(1.5+math.sin({}))) max({},{}) min({},{})".split(),
    *"math.atan2({},1+abs({})) math.hypot({},1+abs({})) (1+abs({}))**math.sin({})".split(),
]


class Writer:
    def __init__(self, seed):
        self.random, self.lines, self.depth, self.names = random.Random(seed), [], 1, 0
        self.choice, self.between = self.random.choice, self.random.randint

    def chance(self, share):
        return self.random.random() < share

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def formula(self, leaf, depth):
        if depth <= 0 or self.chance(0.2):
            return leaf()
        form = self.choice(UNARY if self.chance(0.35) else BINARY)
        return form.format(*(self.formula(leaf, depth - 1) for _ in range(form.count("{}"))))


class Program(Writer):
    """Unit `i` may read any item of `x`, and use row `i` of `own` and of `out`."""

    def write(self):
        self.counters, self.budget, self.loops = ["i"], self.between(4, 11), 0
        self.has_array = self.chance(0.4)
        self.line("i = ABSOLUTE_POS")
        self.line("a, b, c = x[i], own[i, 0], F(0.5)")
        if self.has_array:
            self.line("spare = local(F, 3)")
            self.line("for j in range(3):")
            self.line("    spare[j] = x[j] * 0.5")
        while self.budget > 0:
            self.statement()
        self.line("out[i, 0] = a + b * c")
        parameters = "x: Array[F], places: Array[i32], n: int, own: Tensor[F], out: Tensor[F]"
        return "\n".join(
            [
                "@cube",
                "def helper(p, q):",
                "    for _ in range(3):",
                "        if p > q:",
                "            return p * q",
                "        p = p + math.cos(q) ** 2",
                "    return p - q",
                f"@cube(launch=True, reassociate={self.chance(0.3)})",
                f"def kernel({parameters}, totals: Array[F]):",
                *self.lines,
                "def program(forall, x, places, own, out, totals):",
                *(f"    {line}" for line in self.launches()),
            ]
        )

    def launches(self):
        trips = self.choice([0, 1, 2, 3, 3, 4, 5, 70 if self.loops == 1 else 2])
        yield f"forall(kernel, 3)(x, places, {trips}, own, out, totals)"
        if self.chance(0.5):
            yield self.choice(["x[1:4] = out[:, 0]", "x[:3] = totals", "own[1] = 0.25", "x[0] = 1"])
            yield f"forall(kernel, 3)(x, places, {trips}, out, own, totals)"
        yield "out[:, 1] = totals" if self.chance(0.5) else "out[0] = own[2]"
        yield f"return {self.choice(['out', 'out', 'out', 'own'])}"

    def arrays(self, floats):
        places = np.array([self.between(0, 4) for _ in range(5)], "i4")
        return [floats(5), places, floats(3, 3), floats(3, 3), floats(3)]

    def index(self, size):
        k, other = self.choice(self.counters), self.choice(self.counters)
        forms = [f"{k} % {size}", f"({k} + 2 * {other} + 1) % {size}", f"places[{k} % 5] % {size}"]
        return self.choice([*forms, str(self.between(0, size - 1))])

    def leaf(self):
        forms = ["a", "b", "c", "a", "b", f"x[{self.index(5)}]", f"x[{self.index(5)}]", "F(0.3)"]
        forms += [f"own[i, {self.index(3)}]"] + [f"spare[{self.index(3)}]"] * 2 * self.has_array
        if self.chance(0.06):
            return self.choice([f"helper({self.leaf()}, {self.leaf()})", f"F({self.counters[-1]})"])
        return self.choice(forms)

    def value(self):
        found = self.formula(self.leaf, self.between(1, 2))
        if self.chance(0.12):
            found = f"({found} if {self.condition()} else {self.leaf()})"
        # Within loops values stay small, so that rounding errors do.
        return f"math.sin({found})" if len(self.counters) > 1 and self.chance(0.7) else found

    def condition(self):
        forms = [f"{self.leaf()} > {self.leaf()} + 0.1", f"{self.index(3)} == 1", "a < 0.9"]
        joined = f"{self.choice(forms)} {self.choice(['and', 'or'])} {self.choice(forms)}"
        return self.choice([*forms, joined])

    def block(self, head, counter=None):
        self.line(head)
        self.depth += 1
        self.counters += [counter] * bool(counter)
        if head.startswith("while"):
            self.line(f"{counter} += 1")
        for _ in range(self.between(1, 3)):
            self.statement()
        self.counters = self.counters[: len(self.counters) - bool(counter)]
        self.depth -= 1

    def statement(self):
        self.budget -= 1
        kind, v, k = self.random.random(), self.choice("abc"), self.name("k")
        may_nest = self.depth < 4 and self.budget > 0
        if kind < 0.14 and may_nest:
            self.block(f"if {self.condition()}:")
            if self.chance(0.5):
                self.block("else:")
        elif kind < 0.34 and may_nest:
            self.loops += 1
            if self.chance(0.3):
                self.line(f"{k} = 0")
                self.block(f"while {k} < n and ({k} < 1 or {self.condition()}):", k)
            else:
                counts = ["n", "n", "3", "i + 1", "places[i]", "n, 0, -1", "i, n + 2, 2"]
                self.block(f"for {k} in range({self.choice(counts)}):", k)
        elif kind < 0.42 and self.depth > 1:
            self.line(f"if {self.condition()}:")
            ways = ["return", *["break", "continue"] * 2 * (len(self.counters) > 1)]
            self.line(f"    {self.choice(ways)}")
        elif kind < 0.62:
            places = [f"own[i, {self.index(3)}]", f"out[i, {self.index(3)}]"]
            places += [f"spare[{self.index(3)}]"] * 2 * self.has_array
            self.line(f"{self.choice(places)} {self.choice(['=', '=', '+=', '*='])} {self.value()}")
        elif kind < 0.69:
            forms = ["totals[{}] += {}", "totals[{}] -= {}", "atomic_add(totals, {}, {})"]
            self.line(self.choice(forms).format(self.index(3), self.value()))
        else:
            forms = ["{0} = {1}", "{0} += {1}", "{0} += {1}", "{0} *= {1}", "{0} = max({0}, {1})"]
            self.line(self.choice(forms).format(v, self.value()))


class Nest(Writer):
    """Unit `(i, j)` reads `p`, `q` and `flat` at linear indexes, and writes its part of `out`."""

    SIDE = 12

    def write(self):
        self.shape = h, w, trips = self.between(1, 4), self.between(1, 4), self.between(1, 3)
        self.variables, self.values, self.is_flat = {"i": h, "j": w}, [], self.chance(0.4)
        self.is_snug = self.chance(0.4)  # the tensors have just the items that are used
        self.line(
            "i, j = ABSOLUTE_POS // w, ABSOLUTE_POS % w"
            if self.is_flat
            else "i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X"
        )
        if self.chance(0.3):
            self.line(f"if {self.guard()}:")
            self.depth += 1
        for _ in range(self.between(0, 3)):
            self.reduction()
        target, sign = (
            self.choice(["out[i, j, {}]", "out[h - 1 - i, j, {}]"]),
            "+=" if self.chance(0.2) else "=",
        )
        if self.chance(0.5):
            self.line("for k in range(n):")
            self.variables["k"] = trips
            self.line(f"    {target.format('k')} {sign} {self.formula(self.leaf, 2)}")
        else:
            for k in range(self.between(1, trips)):
                self.line(f"{target.format(k)} {sign} {self.formula(self.leaf, 2)}")
        parameters = "p: Tensor[F], q: Tensor[F], flat: Array[F], out: Tensor[F]"
        launch = (
            f"forall(kernel, {h * w if self.is_flat else (w, h)})({{}}, out, {h}, {w}, {trips})"
        )
        steps = [launch.format(self.choice(["p, q, flat", "p, q, flat", "p, p, flat"]))]
        if self.chance(0.3):
            steps += ["p[:1, :1] = out[:1, :1, 0]", launch.format("p, q, flat")]
        return "\n".join(
            [
                f"@cube(launch=True, reassociate={self.chance(0.6)})",
                f"def kernel({parameters}, h: int, w: int, n: int):",
                *self.lines,
                "def program(forall, p, q, flat, out):",
                *(f"    {step}" for step in steps),
                "    return out",
            ]
        )

    def arrays(self, floats):
        h, w, trips = self.shape
        if self.is_snug:
            return [floats(h, w), floats(h, w), floats(h * w * trips), floats(h, w, trips)]
        side = self.SIDE
        return [floats(side, side), floats(side, side), floats(60), floats(h, w, trips)]

    def guard(self):
        name = self.choice(list(self.variables))
        return self.choice([f"{name} < 2", f"0 < {name}", f"{name} != j + 1", "i < h - 1"])

    def coordinate(self):
        a, b = (self.choice(list(self.variables)) for _ in range(2))
        forms = [a, a, a, f"{a} + 1", f"{a} + {b}", f"2 * {a} + {b}", f"8 - {a}", f"4 + {a} - {b}"]
        return self.choice([*forms, f"{a} // 2", f"{a} % 2", "3", f"{a} * 3 + 2"])

    def leaf(self):
        if self.values and self.chance(0.35):
            return self.choice(self.values)
        k = "k" if "k" in self.variables else "0"
        if self.is_snug:
            forms = ["p[i, j]", "q[i, j]", "q[h - 1 - i, j]", "p[i, 0]", "q[0, j]", "flat[j]"]
            return self.choice(
                [*forms, *[f"flat[(i * w + j) * n + {k}]"] * 3, f"flat[{k} * h + i]"]
            )
        if self.chance(0.3):
            forms = [
                f"i * n + {k}",
                f"{k} * w + j",
                "i * w + j + 1",
                f"3 * j + {self.between(0, 2)}",
            ]
            return f"flat[{self.choice([*forms, self.coordinate(), f'(i * w + j) * n + {k}'])}]"
        return f"{self.choice('pq')}[{self.coordinate()}, {self.coordinate()}]"

    def reduction(self):
        name, is_sum = self.name("s"), self.chance(0.75)
        self.line(f"{name} = F({0 if is_sum else -9})")
        depth, variables = self.depth, dict(self.variables)
        for variable in "km"[: 1 + self.chance(0.25)]:
            self.line(f"for {variable} in range(n):")
            self.variables[variable], self.depth = self.shape[2], self.depth + 1
        if self.chance(0.2):
            self.line(f"if {self.choice([self.guard(), f'{self.leaf()} > 0.9'])}:")
            self.depth += 1
        term = self.choice([f"{self.leaf()} * {self.leaf()}", self.formula(self.leaf, 2)])
        self.line(f"{name} += {term}" if is_sum else f"{name} = max({name}, {term})")
        self.depth, self.variables = depth, variables
        self.values.append(name)
