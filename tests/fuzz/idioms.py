"""Random programs of generators, plain helpers and classes, None, enums, `raise` and look-ups.

They compute on small `int`s and have no decorators, so CPython itself runs them as the oracle.
"""

import random
import re

import numpy as np

from tests.fuzz.cases import Case, View

UNITS, SLOTS = 12, 4
FAULTS = (ValueError, TypeError, KeyError, AttributeError, UnboundLocalError)

_HEADER = """\
import bisect, dataclasses, enum, itertools
class Mode(enum.Enum):
    A, B, C = 0, 1, 2
    def turned(self):
        return Mode((self.value + 1) % 3)
@dataclasses.dataclass
class Tally:
    total: int
    count: int = 0
    def add(self, v):
        self.total = (self.total * 3 + v) % 101
        self.count += 1
        return self.total
    def draws(self, n):
        for k in range(n):
            yield self.add(k)
@dataclasses.dataclass(frozen=True)
class Dot:
    at: int
    def size(self):
        return self.at % 5
@dataclasses.dataclass(frozen=True)
class Span:
    at: int
    end: int
    def size(self):
        return (self.end - self.at) % 7
COSTS, EDGES = {Mode.A: 3, Mode.B: 5, Mode.C: 11}, [-9, 0, 0, 2, 3, 7, 20, 21, 50, 90]
FEW, MANY = {0: 4, 1: -2, 2: 9, 7: 1}, {k * k - 3: k for k in range(11)}
"""
_KERNEL = """\
@kernel_options
def kernel(x: Tensor[i32], out: Tensor[i32]):
    out[ABSOLUTE_POS] = program(int(x[ABSOLUTE_POS, 0]), int(x[ABSOLUTE_POS, 1]))
"""


def generate(seed, cuts=None):
    program = Program(seed, cuts or {})
    source = program.text()
    x = np.array([program.rng.randint(0, 9) for _ in range(2 * UNITS)], np.int32).reshape(-1, 2)
    arrays = {"x": x, "out": np.zeros((UNITS, SLOTS), np.int32)}
    arguments = [View("x"), View("out")]
    return Case(source + _KERNEL, (UNITS,), None, arrays, arguments, program.nodes, oracle=run)


def is_sure_to_fail(error):
    """Whether it is the refusal of a line that would raise wherever it was reached."""
    causes = r"\bNone(Type)?\b|before it is assigned|KeyError at compile time"
    return type(error).__name__ == "CompileError" and re.search(causes, error.message)


def run(case, plane_width):
    """As `oracle.run`: the arrays, the classes of the units' faults, and no subnormal number."""
    exec(case.source.removesuffix(_KERNEL), names := {"__name__": __name__, "np": np})
    out, faults = case.arrays["out"].copy(), set()
    for row, (a, b) in zip(out, case.arrays["x"].tolist(), strict=True):
        try:
            row[:] = names["program"](a, b)
        except FAULTS as error:
            faults.add(type(error))
    return case.arrays | {"out": out}, faults, False


class Program:
    """Every function has the same variables: ints `a` to `d`, `o` which may be None, `u` which may
    be unset, a `Mode` `m`, a `Dot` or `Span` `s`, and the `Tally` `t` that all of them share."""

    def __init__(self, seed, cuts):
        self.rng, self.cuts, self.nodes = random.Random(seed), cuts, []
        self.risky = self.rng.random() < 0.2  # it may fault
        self.generators, self.functions = [], []
        self.role, self.loops, self.budget = "", 0, 0

    def pick(self, *options):
        return self.rng.choice(options)

    def fill(self, template, depth):
        """Expands `E`, `C`, `G`, `V` and `N`: an int, a condition, an iterable, a name, a count."""
        makers = {"E": self.integer, "C": self.condition, "G": self.iterable}
        makers |= {"V": lambda _: self.pick(*"abcd"), "N": lambda d: f"{self.integer(d)} % 5"}
        first, *rest = template.split("$")
        return first + "".join(makers[part[0]](depth - 1) + part[1:] for part in rest)

    def integer(self, depth):
        if depth <= 0:
            return self.pick(*"abcdabcd", "2", "7", "t.total", "m.value", "s.at")
        options = ["($E + $E)", "($E * $E % 53)", "($E - $E)", "($E if $C else $E)", "t.add($E)"]
        options += ["(o or $E)", "(o if o is not None else $E)", "COSTS[m]", "s.size()"]
        options += ["FEW.get($E, $E)", "MANY.get($E, 0)", "bisect.bisect(EDGES, $E)"]
        options += ["(a, $E)[$C]", "($E + (u if has_u else 0))"]
        options += [f"({name}($E, $E, t) or 0)" for name in self.functions]
        if self.spend():
            options += ["(sum($G) % 97)", "max($G, default=$E)", "next(iter($G), $E)"]
            options += ["min($G, key=lambda v: v % 3, default=1)"]
        if self.risky:
            options += ["(o + 1)", "u", "FEW[$E % 4]"]
        return self.fill(self.pick(*options), depth)

    def condition(self, depth):
        options = ["$E < $E", "$V % 2 == 0", "$V > 3", "o is None", "o == $E", "m is Mode.B"]
        options += ["m != Mode.A", "isinstance(s, Dot)", "$E in MANY", "m in (Mode.A, Mode.C)"]
        if depth > 0:
            options += ["($C and $C)", "($C or $C)", "(not $C)", "(o is not None and o > $E)"]
            options += ["any(v > $E for v in $G)", "$E in $G"] * self.spend()
        return f"({self.fill(self.pick(*options), depth)})"

    def iterable(self, depth):
        options = ["range($N)", "range($N)", "t.draws($N)", "($E, $E)"]
        options += [f"{name}($E, $E, t)" for name in self.generators] * 2
        if depth > 0:
            options += ["filter(lambda v: v % 3, $G)", "(v + 1 for v in $G if v != 2)"]
            options += ["(p - q for p, q in itertools.pairwise($G))", "map(abs, $G)"]
            options += ["itertools.islice($G, $N)", "itertools.accumulate($G)"]
            options += ["itertools.takewhile(lambda v: v < 9, itertools.count($N, 2))"]
            options += ["(p * q % 31 for p, q in zip(range($N), $G))"]
            options += ["(p + q for p, q in enumerate($G))"]
        return self.fill(self.pick(*options), depth)

    def spend(self):
        """Whether another loop may be added. Inlining multiplies the sizes of nested ones."""
        self.budget -= 1
        return self.budget > 0

    def block(self, depth):
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            self.nodes.append((number := len(self.nodes), 1))
            made = self.statement(depth)
            lines += [] if number in self.cuts else made
        return [f"    {line}" for line in lines or ["pass"]]

    def statement(self, depth):
        if depth > 0 and self.rng.random() < 0.5:
            loops = [self.loop] * 2 * self.spend()
            return self.pick(self.branch, self.match, *loops)(depth - 1)
        options = ["$V = $E % 89"] * 3 + ["o = $E % 89", "o = None", "u, has_u = $E % 89, True"]
        options += ["m = m.turned()", "m = Mode($E % 3)", "s = Dot($V)", "s = Span($V, $E % 89)"]
        options += ["t.add($E)", *[f"o = {name}($V, $V, t)" for name in self.functions]]
        options += ["if $C: break", "if $C: continue"] * bool(self.loops)
        options += ["if $C and a == 7: raise ValueError(b)"] * self.risky
        if self.role == "generator":
            options += ["yield $E % 89", "if $C: return", *["yield from $G"] * self.spend()]
        else:
            options += [f"if $C: return {self.result()}"]
        return [self.fill(self.pick(*options), 2)]

    def result(self):
        if self.role == "function":
            return self.pick("$E % 89", "o", "$V")
        return "(a + 3 * b + 7 * c + d) % 997, o or -1, m.value + s.size(), t.total + t.count"

    def branch(self, depth):
        lines = [self.fill("if $C:", 2), *self.block(depth)]
        return lines + (["else:", *self.block(depth)] if self.rng.random() < 0.4 else [])

    def loop(self, depth):
        heads = ["for $V in $G:"] * 6 + ["for $V, $V in np.ndindex(2, 3):"]
        head = self.fill(self.pick(*heads), 3)
        self.loops += 1
        lines = [head, *self.block(depth)]
        self.loops -= 1
        return lines + (["else:", *self.block(0)] if self.rng.random() < 0.2 else [])

    def match(self, depth):
        subject, *patterns = self.pick(
            ("s", "Dot(2) | Span(2, _)", "Span(c, d) if c < d", "Dot(at=d) | Span(end=d)"),
            ("m, o", "Mode.A, None", "Mode.B | Mode.C, int(c)", "_, 3"),
        )
        cases = [[f"case {x}:", *self.block(depth)] for x in self.rng.sample(patterns, 2)]
        return [f"match {subject}:", *(f"    {line}" for case in cases for line in case)]

    def function(self, name, role, budget):
        self.role, self.budget = role, budget
        lines = [f"def {name}(a, b{', t' * (role != 'program')}):"]
        lines += ["    t = Tally(1)"] * (role == "program")
        lines += ["    c, d, has_u = 1, a + b, False", "    if a > 5: u, has_u = b, True"]
        lines += [self.pick("    o = None", "    o = a if b % 2 else None")]
        lines += [self.pick("    m, s = Mode.A, Dot(a)", "    m, s = Mode(b % 3), Span(1, 4)")]
        lines += self.block(2) + (self.block(2) if role == "program" else [])
        if role == "generator":
            return [*lines, "    for k in range(b % 3):", self.fill("        yield $E % 89", 1)]
        ends = role == "program" or self.rng.random() < 0.6
        return lines + [self.fill(f"    return {self.result()}", 1)] * ends

    def text(self):
        lines = []
        for n in range(self.rng.randint(1, 2)):
            role = self.pick("generator", "generator", "function")
            lines += self.function(f"{role}{n}", role, 2)
            getattr(self, f"{role}s").append(f"{role}{n}")
        return _HEADER + "\n".join([*lines, *self.function("program", "program", 6), ""])
