"""Random expressions of a given type, whose every bit the language determines.

So a float product never feeds a sum, with which it might fuse, and neither the sign of the zero
that `min` picks nor the bits of a NaN are ever looked at.
"""

import random

from tests.fuzz.cases import FLOATS, NUMPY, SIGNED, UNSIGNED, bits, integer, limits, numbers

_POSITIONS = ["ABSOLUTE_POS", "UNIT_POS", "CUBE_POS"]
_POSITIONS += [f"{name}_{axis}" for name in _POSITIONS for axis in "XYZ"] + ["CUBE_COUNT"]
_ORDERS = ("<", "<=", ">", ">=", "==", "!=", "<", ">=")


class Expressions:
    """Each expression and statement has a number, by which `cuts` can replace it when shrinking.

    What is cut is still generated, so all the rest stays as it was.
    """

    def __init__(self, seed, cuts):
        self.rng = rng = random.Random(seed)
        self.cuts, self.nodes, self._made, self._children = cuts, [], 0, [[]]
        self.stored = [rng.choice(SIGNED + UNSIGNED), rng.choice(("i32", "u32", "f32", "bool"))]
        self.stored = list(dict.fromkeys([*self.stored, rng.choice(FLOATS + SIGNED + UNSIGNED)]))
        self.types = [*self.stored, "int", "int"]
        self.risky = rng.random() < 0.12  # it may fault
        self.variables = {}  # whatever can be read, by its text, with its type
        self.literals = []  # comptime integers
        self.helpers = []  # (name, parameter types, result type)
        self.tables = {}
        self.in_kernel = True

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def cuttable(self, make, replacements):
        number, place = self._made, len(self.nodes)
        self._made += 1
        self._children.append([])
        made = make()
        options = replacements(self._children.pop())
        if number in self.cuts:
            if self.cuts[number] == 0:
                del self.nodes[place:]
            return options[self.cuts[number]]
        if made != options[0]:
            self.nodes.insert(place, (number, len(options)))
        return made

    def expression(self, kind, depth=2):
        plain = "ABSOLUTE_POS" if kind == "int" else f"{kind}(ABSOLUTE_POS)"
        text = self.cuttable(
            lambda: self._expression(kind, depth),
            lambda children: [plain, *(text for its, text in children if its == kind)],
        )
        self._children[-1].append((kind, text))
        return text

    def fill(self, template, kind, depth):
        """Replaces each `$` and letter. `$a` and `$b` are each made once, and may repeat."""
        makers = {
            "x": lambda: self.expression(kind, depth),
            "y": lambda: self.operand(kind, depth),
            "c": lambda: self.expression("bool", depth),
            "i": lambda: self.expression("int", depth),
            "k": lambda: self.literal(kind),
            "n": lambda: str(self.rng.randint(1, 9)),
            "d": lambda: self.divisor(kind, depth),
            "s": lambda: self.shift(kind, depth),
            "l": lambda: self.left_shift(kind, depth),
            "o": lambda: self.pick(*_ORDERS),
            "T": lambda: kind,
        }
        for letter in "ab":
            if f"${letter}" in template:
                template = template.replace(f"${letter}", self.expression(kind, 0))
        first, *rest = template.split("$")
        return first + "".join(makers[part[0]]() + part[1:] for part in rest)

    def literal(self, kind):
        if kind in FLOATS:
            return f"({self.pick(0.0, 1.0, -1.0, 2.0, 0.5, -0.0, 0.1, -2.75, 3, 1000.0)})"
        if self.literals and self.chance(0.5):
            return self.pick(*self.literals)
        value = integer(self.rng, kind)
        return f"({value})" if value < 0 else str(value)

    def operand(self, kind, depth):
        """What can meet a `kind` and give that."""
        if kind == "bool" or self.chance(0.55):
            return self.expression(kind, depth)
        if self.chance(0.75):
            return self.literal(kind)
        weaker = {
            "int": ("i8", "u16", "i32", "bool"),
            "i32": ("u8", "i16", "u16"),
            "i64": ("u32", "int", "i8"),
            "u32": ("int", "u8"),
            "u64": ("int", "u32"),
            "f32": ("int", "f16", "bf16", "u32"),
            "f64": ("f32", "int", "u64"),
        }
        return self.expression(self.pick(*weaker.get(kind, [kind])), depth)

    def divisor(self, kind, depth):
        if self.risky and self.chance(0.3):
            return self.expression(kind, depth)
        if self.chance(0.5):
            negative = (-1, -3, -4) * (limits(kind)[0] < 0)
            return f"({self.pick(1, 2, 3, 4, 7, 10, 64, limits(kind)[1], *negative)})"
        return self.fill(
            self.pick("($x | 1)", "max($x, $n)", "($a if $a else $T($n))"), kind, depth
        )

    def shift(self, kind, depth):
        if self.chance(0.55):
            return str(self.pick(1, 2, 3, 7, 31, 32, bits(kind) - 1, bits(kind)))
        return self.fill(self.pick("$x", "($x & 7)", "($x & 63)"), kind, depth)

    def left_shift(self, kind, depth):
        """A literal count of the width or more is refused, but not one that has a type."""
        count = self.shift(kind, depth)
        too_far = count.isdigit() and int(count) >= bits(kind)
        return (
            (f"({count} + 0 * UNIT_POS)" if kind == "int" else f"{kind}({count})")
            if too_far
            else count
        )

    def index(self, size, depth):
        forms = ["$i % {0}", "$i % {0}", "clamp($i, 0, {0} - 1)", "min(abs($i) & 255, {0} - 1)"]
        if self.risky:
            forms += ["$i", "$i % ({0} + 1)", "min($i, {0} - 1)", "clamp($i, 0, {0})", "$i & 7"]
        return self.fill(self.pick(*forms).format(size), "int", depth)

    def _expression(self, kind, depth):
        if depth <= 0 or self.chance(0.15):
            return self._leaf(kind)
        roll, depth = self.rng.random(), depth - 1
        helpers = [helper for helper in self.helpers if helper[2] == kind]
        if roll < 0.15 and helpers:
            return self.call(*self.pick(*helpers)[:2])
        if roll < 0.2 and kind != "bool":
            return self._converted(kind, depth)
        if roll < 0.32 and kind in self.stored:
            return self._load(kind, depth)
        if roll < 0.37:
            return self.fill(self.pick("($x if $c else $x)", "($a if $c else $x)"), kind, depth)
        if roll < 0.4:
            return self._in_python_style(kind, depth)
        if kind == "bool":
            return self._condition(depth)
        return self._float(kind, depth) if kind in FLOATS else self._integer(kind, depth)

    def _in_python_style(self, kind, depth):
        forms = ["($x or $x)", "($a and $x)", "($x, $a, $x)[$i % 3]", "[$a, $x][int($c)]"]
        if self.in_kernel and kind in self.stored:
            forms += [f"bump_{kind}(o_{kind}[ABSOLUTE_POS], $a)"] * 3
            forms += [f"x_{kind}[:8].vectorized(4)[$i & 1].z"] * (kind != "bool")
        if self.in_kernel and kind in ("int", "bool"):
            items = f"x_{self.stored[0]}[1 : n + 1]"
            total = f"sum(int(e) * k for k, e in zip(range(1, 4), {items}))"
            forms += [total if kind == "int" else f"any(e > n for e in {items})"] * 2
        return self.fill(self.pick(*forms), kind, depth)

    def call(self, name, parameters):
        return f"{name}({', '.join(self.expression(kind, 0) for kind in parameters)})"

    def _leaf(self, kind):
        names = [name for name, its in self.variables.items() if its == kind]
        if names and self.chance(0.8):
            return self.pick(*names, *names[-2:])
        if kind == "int":
            if self.in_kernel and self.chance(0.35):
                return self.pick("n", "big", f"len(x_{self.stored[0]})")
            return self.pick(*_POSITIONS[:3], *_POSITIONS[:2], self.pick(*_POSITIONS))
        if self.in_kernel and kind in self.stored:
            return self.pick(f"x_{kind}[ABSOLUTE_POS]", f"x_{kind}[UNIT_POS]", f"s_{kind}")
        if kind == "bool":
            return f"({self._leaf('int')} {self.pick(*_ORDERS)} {self.rng.randint(0, 9)})"
        return self._converted(kind, 0) if self.chance(0.7) else f"{kind}({self.literal(kind)})"

    def _converted(self, kind, depth):
        sources = [*self.types, self.pick(*SIGNED, *UNSIGNED, *FLOATS[:3])] if depth else self.types
        source = self.pick(*sources)
        text = self.expression(source, depth)
        if kind == "bf16" and bits(source) > 16:  # ml_dtypes would round twice
            text = f"f32({text})"
        return f"{kind}({text})"

    def _load(self, kind, depth):
        roll = self.rng.random()
        if roll < 0.15 or not self.in_kernel:
            if kind not in self.tables:
                self.tables[kind] = numbers(self.rng, kind, self.pick(3, 8, 11))
            item = f"TABLE_{kind}[{self.index(len(self.tables[kind]), depth)}]"
            # Those are `int` and `float`, which take the type of what they meet.
            return f"({kind}(1) * {item})" if kind in ("i64", "f64") else item
        x, t = f"x_{kind}", f"t_{kind}"
        if roll < 0.4:
            row, column = (self.index(f"{t}.shape[{axis}]", depth) for axis in (0, 1))
            return self.pick(f"{t}[{row}, {column}]", f"{t}[{row}][{column}]", f"{t}[-1, {column}]")
        if roll < 0.65:
            return f"{x}[{self.index(f'len({x})', depth)}]"
        if roll < 0.72:
            return f"{x}[{self.index(4, depth)} :][{self.index(3, 0)}]"
        step = self.pick(0, 1, -1, 3)
        slack = self.pick(0, 1, -1) if self.risky else 0
        inside = self.pick(
            f"0 <= $a + {step} < len({x})",
            f"$a >= {-step} and $a < len({x}) - {step}",
            f"not ($a < {-step} or len({x}) - {step + 1} < $a)",
        )
        form = f"({x}[$a + {step + slack}] if {inside} else {kind}(UNIT_POS))"
        return self.fill(form, "int", depth)

    def _condition(self, depth):
        if self.chance(0.3):
            forms = (
                "($c and $c)",
                "($c or $c)",
                "(not $c)",
                "($c ^ $c)",
                "($c & $c)",
                "($c == $c)",
            )
            return self.fill(self.pick(*forms), "bool", depth)
        kind = self.pick(*(kind for kind in self.types if kind != "bool"))
        forms = ["($x $o $x)", "($x $o $x)", "($x $o $T($k) $o $x)", "bool($x)"]
        if kind in FLOATS:
            forms += ["math.isnan($x)", "math.isinf($x)", "($x $o 0.5)"]
        else:
            other = self.expression(self.pick(*SIGNED, *UNSIGNED), 0)
            forms += ["($x $o $k)", "($x % $n $o 1)", f"($x $o {other})", "($x in (1, $n, $k))"]
        return self.fill(self.pick(*forms), kind, depth)

    def _integer(self, kind, depth):
        common = ("($x + $y)", "($x - $y)", "($y - $x)", "($x * $y)", "($x & $y)", "($x + $n)")
        usual = ("($x | $y)", "($x ^ $y)", "($x // $d)", "($x % $d)", "($x << $l)", "($x >> $s)")
        usual += ("min($x, $y)", "max($y, $x)", "(-$x)", "(~$x)", "abs($x)", "select($c, $x, $y)")
        rare = ("mul_hi($x, $y)", "saturating_add($x, $y)", "saturating_sub($x, $y)", "($x ** 3)")
        rare += ("count_ones($x)", "leading_zeros($x)", "trailing_zeros($x)", "reverse_bits($x)")
        rare += (
            "($x ** ($x % 7))",
            "($x ** $x)",
            "clamp($x, $k, $y)",
            "dot(vector($x, $a), vector($a, $x))",
        )
        if self.chance(0.08):
            return self._from_float(kind, depth)
        return self.fill(self.pick(*self.pick(common, common, usual, usual, rare)), kind, depth)

    def _from_float(self, kind, depth):
        if kind == "int":
            form = self.pick("round($x)", "math.floor($x)", "math.ceil($x)", "int($x)")
            return self.fill(form, self.pick(*(t for t in self.types if t in FLOATS), "f32"), depth)
        same_width = [name for name in FLOATS if bits(name) == bits(kind)]
        if not same_width:
            return self._converted(kind, depth)
        form = f"bitcast({kind}, np.fmin($a, $T(7)) + 0.0)"
        return self.fill(form, self.pick(*same_width), depth)

    def _float(self, kind, depth):
        common = ("($x + $y)", "($x - $y)", "($y - $x)", "abs($x * $y)", "(($x + $a) - $a)")
        usual = ("abs($x / $y)", "($y / $a / 3.0)", "(-$x)", "abs($x)", "np.sqrt($x)")
        usual += ("(min($x * $y, $y) + 0.0)", "(max($x, $y) + 0.0)", "select($c, $x, $y)")
        rare = ("np.floor($x)", "np.ceil($x)", "np.trunc($x)", "np.rint($x)", "np.fmod($x, $x)")
        rare += ("(np.fmin($x, $x) + 0.0)", "(np.fmax($x, $x) + 0.0)", "($x % $y)", "($x // $y)")
        rare += ("np.copysign($x, $a if $a == $a else $T(1))", "$T(f32($i / $n))")
        rare += ("($T($i % 16) * $T($i % 8) + $x)",)  # the product is exact, so it may fuse
        if self.chance(0.04):  # with the exponent's top bit clear, it is no NaN
            width = bits(kind)
            raw = self.expression(f"u{width}", depth)
            return f"bitcast({kind}, {raw} & {limits(f'u{width}')[1] ^ 1 << width - 2})"
        return self.fill(self.pick(*self.pick(common, common, usual, usual, rare)), kind, depth)

    def approximate(self, kind, turn=None):
        """An expression that is right to a few ulp. Nothing may depend on it."""
        names = "cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh"
        forms = [f"math.{name}($x)" for name in f"{names} asinh acosh atanh erf".split()]
        forms += ["rsqrt($x)", "math.atan2($x, $x)", "math.hypot($x, $x)", "($x ** $x)"]
        forms += ["abs($x) * abs($x) + abs($x)", "fma(abs($x), abs($x), abs($x))"]
        if NUMPY[kind] is not NUMPY["f64"]:  # Python's own are not good enough to judge f64
            forms += ["math.erfc($x)", "math.gamma($x)", "math.lgamma($x)"]
        return self.fill(self.pick(*forms) if turn is None else forms[turn % len(forms)], kind, 1)
