"""The kernels of `programs`, dense with what the language's rules for numbers decide.

Integers pass through floats, `float` arguments meet one another, tables give `int` and `float`,
and sums of narrow types start from literals, in every spelling of a loop.
"""

from tests.fuzz.cases import FLOATS, SIGNED, UNSIGNED, numbers
from tests.fuzz.programs import Program

_FRACTIONS = ("0.1", "0.5", "0.7", "2.5", "1e-3", "1000.0", "1e9", "(-0.3)")
# Each adds `term` to `total`, for each `j` below 3 for which `condition` holds.
_LOOPS = [
    "for {j} in range(3):\n    if {condition}:\n        {update}",
    "for {j} in range(min(UNIT_POS, 0) + 3):\n    {update}",
    "for {j} in unroll(range(3)):\n    {update}",
    "for {j} in unroll(range(3)):\n    if {condition}:\n        {update}",
    "for {j} in (0, 1, 2):\n    if {condition}:\n        continue\n    {update}",
    "{j} = 0 * UNIT_POS\nwhile {j} < 3:\n    {update}\n    {j} += 1",
    "{j} = 1\n{update}\n{update}",
    "{total} = sum(({term} for {j} in range(3) if {condition}), {total})",
    "{total} = sum(({term} for {j} in range(UNIT_POS % 4)), {total})",
    "{total} = sum([{term} for {j} in range(3)], {total})",
    "{j} = 2\n{total} = sum(({term}, {term}), {total})",
]


def generate(seed, cuts=None):
    return _Promotions(seed, cuts or {}).case()


class _Promotions(Program):
    def __init__(self, seed, cuts):
        super().__init__(seed, cuts)
        self.tables = {kind: numbers(self.rng, kind, 8) for kind in ("i64", "f64")}

    def _statement(self, depth):
        return self._narrow_sum() if self.chance(0.3) else super()._statement(depth)

    def _narrow_sum(self):
        kind = self.pick(*self.numeric, "u8", "i8", "i16", "i32", "u32", "f16", "bf16")
        total, j = self.name("total"), self.name("j")
        term = f"{kind}({self.expression(kind, 1)})"
        if kind in ("f16", "bf16") and self.chance(0.5):  # exact in f32, so it may fuse
            term = f"{term} * {kind}({j} + 0.3)"
        elif kind not in FLOATS:
            term = f"({term} ^ {kind}({j}))"
        forms = ["{0} += {1}", "{0} -= {1}", "{0} = {0} + {1}"]
        update = self.pick(*forms, *["{0} = {0} * 3 + {1}"] * (kind not in FLOATS))
        loop = self.pick(*_LOOPS).format(
            j=j,
            total=total,
            term=term,
            update=update.format(total, term),
            condition=self.expression("bool", 1),
        )
        start = self.pick("0", "0", "100", "5381", *("0.0", "1.5") * (kind in FLOATS))
        seen = ("f32", f"f32({total})") if kind in FLOATS else ("int", f"int({total})")
        return [f"{total} = {start}", *loop.split("\n"), *self._read(*seen)]

    def _expression(self, kind, depth):
        if kind == "bool" and self.chance(0.1):
            limit = self.pick("2.5", "-0.5", "3.0", "16777217.0", "2147483647.5", "1e30")
            return self.fill(f"($x $o {limit})", self.pick("int", *SIGNED, *UNSIGNED), 0)
        if kind == "int" and self.chance(0.05):
            return f"TABLE_i64[{self.index(8, 0)}]"
        if kind not in (*FLOATS, "bool") and depth > 0 and self.chance(0.25):
            whole = self.pick("int", "round", "math.floor", "math.ceil") if kind == "int" else kind
            return f"{whole}({self._python_float(2, self._integer_leaf)})"
        return super()._expression(kind, depth)

    def operand(self, kind, depth):
        if kind not in FLOATS or self.chance(0.6):
            return super().operand(kind, depth)
        if not self.in_kernel or self.chance(0.3):
            return f"TABLE_f64[{self.index(8, 0)}]"
        if self.chance(0.3):  # it differs between units, so each step is rounded to f32
            return f"abs(count[ABSOLUTE_POS] {self.pick('*', '/', '-')} {self.pick(*_FRACTIONS)})"
        return self._python_float(2, lambda: self.pick("t0", "t1", "dt", "n", "big"))

    def _integer_leaf(self):
        if self.in_kernel and self.chance(0.25):
            return self.pick("t0", "t1", "dt", "count[ABSOLUTE_POS]")
        return self.expression(self.pick("int", *(t for t in self.types if t not in FLOATS)), 0)

    def _python_float(self, depth, leaf):
        """A `float` that is made of these leaves and literals."""
        if depth == 0:
            form = self.pick("float({0})", "({0} * {1})", "({0} / {1})", "({0} / 7)", "({1} - {0})")
            return form.format(leaf(), self.pick(*_FRACTIONS))
        forms = [
            "({0} + {1})",
            "({0} - {1})",
            "({0} * {1})",
            "({0} / {1})",
            "({0} + 0.5)",
            "(-{0})",
        ]
        forms += ["math.sqrt(abs({0}))", "({0} // 2.5)", "({0} % 1000.0)", "(min({0}, {1}) + 0.0)"]
        operands = (self._python_float(self.rng.randrange(depth), leaf) for _ in range(2))
        return self.pick(*forms).format(*operands)

    def _parameters(self):
        found = super()._parameters()
        units = len(found["end_" + self.stored[0]][1](self.rng))
        return found | {
            "t0": ("float", lambda rng: 1.7e9 + rng.randrange(100) / 8),
            "t1": ("float", lambda rng: 1.7e9 + rng.random()),
            "dt": ("float", lambda rng: rng.choice((0.1, 1 / 3, -2.5, 1e-3, 0.0))),
            "count": ("Array[i64]", lambda rng: numbers(rng, "i64", units)),
        }
