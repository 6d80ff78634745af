"""Random kernels that use the whole language, and have one right result.

Each unit writes only its own row of the outputs. Units meet through shared memory between
barriers, through plane operations, and through atomics whose order cannot matter.
"""

import math
import random
import re
from contextlib import contextmanager

import numpy as np

from tests.fuzz.cases import FLOATS, NUMPY, Case, View, integer, numbers
from tests.fuzz.expressions import Expressions

_SLOTS = 6  # in a unit's row
_BINS = 5
_LAUNCHES = [
    ((3,), (8,)),
    ((2,), (13,)),
    ((1,), (37,)),
    ((1,), (64,)),
    ((5,), (1,)),
    ((2,), (20,)),
    ((2, 2), (3, 2)),
    ((1, 2, 2), (2, 1, 3)),
    ((19,), None),
    ((35,), None),
]
_LAYOUTS = {
    "": lambda t: t,
    ".T": lambda t: t.T,
    "[::-1, 1::2]": lambda t: t[::-1, 1::2],
    "[1:, 1:]": lambda t: t[1:, 1:],
}


def generate(seed, cuts=None):
    return Program(seed, cuts or {}).case()


def _indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


class Program(Expressions):
    def __init__(self, seed, cuts):
        super().__init__(seed, cuts)
        self.seed = seed
        self.count, self.dim = self.pick(*_LAUNCHES)
        self.numeric = [kind for kind in self.stored if kind != "bool"]
        self.barriers = bool(self.dim) and self.chance(0.25)
        self.planes = bool(self.dim) and self.chance(0.2)
        self.atomic_type = self.pick(*self.numeric)
        integers = ("and", "or", "xor") * (self.atomic_type not in FLOATS)
        self.atomic = self.pick("add", "sub", "min", "max", *integers)
        self.definitions = []
        self.assignable = {}
        self.locals = {}  # arrays and their item types
        self.names = 0
        self.result = None  # the type that the helper at hand returns
        self.together = True  # all the cube's units that have not returned are here
        self.returned = False
        self.in_loop = False  # where a later `return` would leave a lane idle for a shuffle
        self.exits = False  # `break` and `continue` are allowed
        self.budget = 0

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    @contextmanager
    def scope(self, **changes):
        for name in ("variables", "assignable", "literals", "locals"):
            changes.setdefault(name, getattr(self, name).copy())
        earlier = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        yield
        vars(self).update(earlier)

    def declare(self, name, kind):
        self.variables[name] = self.assignable[name] = kind
        return name

    def statement(self, make):
        return self.cuttable(make, lambda children: [[]])

    def block(self, depth, most=2, leaves=False, **changes):
        with self.scope(**changes):
            lines = []
            for _ in range(self.rng.randint(1, most)):
                lines += self.statement(lambda: self._statement(depth))
            if leaves:
                lines += self.statement(self._leave)
        return _indented(lines)

    def _statement(self, depth):
        self.budget -= 1
        options = [self._assign] * 5 + [self._define, self._swap, self._aggregate]
        options += [self.pick(self._accumulate, self._walrus, self._closure)]
        if self.in_kernel:
            options += [self._store] * 2 + [self._atomic, self._approximate]
            options += [self._exchange] * 5 * (self.barriers and self.together)
            options += [self._plane] * 5 * self.planes
        options += [self._assert] * self.risky
        if depth > 0 and self.budget > 0 and self.chance(0.6):
            return self.pick(*[self._if, self._for] * 3, self._while, self._match)(depth - 1)
        if self.budget > 0 and self.chance(0.4 if self.exits else 0.06):
            condition = self.expression("bool", 1)
            return [f"if {condition}:", *_indented(self._leave())]
        return self.pick(*options)()

    def _leave(self):
        if self.exits and self.chance(0.8):
            return [self.pick("break", "continue")]
        self.returned |= self.in_kernel
        return [f"return {self.expression(self.result, 1)}" if self.result else "return"]

    def _define(self, kind=None):
        kind = kind or self.pick(*self.types, "bool")
        value = self.expression(kind, 1)
        return [f"{self.declare(self.name('v'), kind)} = {value}"]

    def _target(self):
        if self.locals and self.chance(0.3):
            name, kind = self.pick(*self.locals.items())
            return f"{name}[{self.index(4, 0)}]", kind
        return self.pick(*self.assignable.items())

    def _assign(self):
        target, kind = self._target()
        if kind == "bool" or self.chance(0.4):
            return [f"{target} = {self.expression(kind)}"]
        symbol = self.pick("+", "+", "-", *("*", "^") * (kind not in FLOATS))
        return [f"{target} {symbol}= {self.operand(kind, 1)}"]

    def _swap(self):
        first, kind = self.pick(*self.assignable.items())
        second = self.pick(*(name for name, its in self.assignable.items() if its == kind))
        return [f"{first}, {second} = {second}, {self.expression(kind, 1)}"]

    def _accumulate(self):
        """A literal start, which takes the type of what the loop adds."""
        kind = self.pick("int", *(kind for kind in self.stored if kind in FLOATS))
        total, j = self.name("total"), self.name("j")
        count = self.fill(self.pick("$i % 4", "3", "$i & 3"), "int", 0)
        with self.scope():
            self.variables[j] = "int"
            condition, term = self.expression("bool", 1), self.expression(kind, 1)
        loop = [f"for {j} in range({count}):", f"    if {condition}:", f"        {total} += {term}"]
        return [f"{total} = 0", *loop, *self._read(kind, f"{kind}({total})")]

    def _walrus(self):
        kind, name = self.pick(*self.numeric), self.name("v")
        test = f"({name} := {self.expression(kind, 1)}) > {self.expression(kind, 0)}"
        self.declare(name, kind)
        return [f"if {test} and {self.expression('bool', 1)}:", *_indented(self._assign())]

    def _closure(self):
        name, kind = self.pick(*self.assignable.items())
        if not name.isidentifier():
            return self._assign()
        inner = self.name("inner")
        body = self._function_body({name: kind, f"{inner}_p": kind}, kind, 2)
        lines = [f"def {inner}({inner}_p):", f"    nonlocal {name}", *body]
        return lines + self._read(kind, self.call(inner, [kind]))

    def _assert(self):
        return [f"assert {self.expression('bool', 1)} or {self.expression('bool', 1)}"]

    def _store(self):
        kind = self.pick(*self.stored)
        place = f"o_{kind}[ABSOLUTE_POS, {self.index(_SLOTS, 0)}]"
        if self.chance(0.25):
            return self._read(kind, place)
        symbol = "+=" if kind != "bool" and self.chance(0.3) else "="
        return [f"{place} {symbol} {self.expression(kind)}"]

    def _read(self, kind, value):
        """Puts a value where it will be seen."""
        if names := [name for name, its in self.assignable.items() if its == kind]:
            return [f"{self.pick(*names)} {'^' if kind == 'bool' else '+'}= {value}"]
        if not self.in_kernel:
            return [f"{self.declare(self.name('v'), kind)} = {value}"]
        return [f"digest[ABSOLUTE_POS, 0] += int({value})"]

    def _approximate(self):
        kind = self.pick(*(kind for kind in self.stored if kind in FLOATS), "f32")
        return [f"near_{kind}[ABSOLUTE_POS] = {self.approximate(kind)}"]

    def _aggregate(self):
        """A local array, a vector or a struct, whose parts later statements can use."""
        kind, name = self.pick(*self.numeric), self.name("a")
        roll = self.rng.random()
        if roll < 0.35:
            lines = [f"{name} = local({kind}, 4)", f"for {name}_ in range(4):"]
            lines += [f"    {name}[{name}_] = {self.expression(kind, 0)} + {kind}({name}_)"]
            self.locals[name] = kind
            parts = {f"{name}[1]": kind, f"{name}[UNIT_POS % 4]": kind}
        elif roll < 0.7:
            form = self.pick("vector($x, $x, $x) + $x", "abs($x - vector($x, $x, $x) / 2)")
            form = (
                form
                if kind in FLOATS
                else self.pick("vector($x, $x, $x) * $x", "-vector($x, $a, $a)")
            )
            lines = [f"{name} = {self.fill(form, kind, 0)}"]
            parts = {f"{name}.x": kind, f"{name}[2]": kind, f"{name}[UNIT_POS % 3]": kind}
        else:
            other, cls = self.pick(*self.numeric), self.name("Pair")
            self.definitions.append(self._struct(cls, kind, other))
            lines = [f"{name} = {cls}({self.expression(kind, 1)}, {self.expression(other, 0)})"]
            parts = {f"{name}.first": kind, f"{name}.second": other}
            lines += self._read(other, f"{name}.step({self.expression(kind, 0)})")
        for part, its in parts.items():
            self.declare(part, its)
        return lines + self._assign() + self._read(*self.pick(*parts.items())[::-1])

    def _struct(self, name, first, second):
        fields = {"self.first": first, "self.second": second, "by": first}
        body = self._function_body(fields, second, 1)
        lines = [f"first: {first}", f"second: {second}", "def step(self, by):", *body]
        return ["@struct", f"class {name}:", *_indented(lines)]

    def _function_body(self, parameters, result, size):
        with self.scope(
            variables=dict(parameters),
            assignable=dict(parameters),
            literals=[],
            locals={},
            in_kernel=False,
            exits=False,
            result=result,
            budget=size,
        ):
            lines = self.block(size - 1, 2) if size > 1 else _indented(self.statement(self._assign))
            return [*lines, f"    return {self.expression(result, 1)}"]

    def _helper(self):
        name, result = self.name("helper"), self.pick(*self.types)
        parameters = {"p": result, "q": self.pick(*self.types)}
        body = self._function_body(parameters, result, 3)
        self.definitions.append(["@cube", f"def {name}(p, q):", *body])
        self.helpers.append((name, list(parameters.values()), result))

    def _commuting(self, array):
        kind = self.atomic_type
        value = self.fill("$T($i % 3) + 1.0" if kind in FLOATS else "$x", kind, 1)
        if kind in ("f16", "bf16") and self.atomic in ("add", "sub"):
            value = f"{kind}(1)"  # once the sum is too large for it, it stays, in any order
        return f"atomic_{self.atomic}({array}, {self.index(_BINS, 0)}, {value})"

    def _atomic(self):
        if self.chance(0.5):
            return [
                self._commuting("shared_bins" if self.barriers and self.chance(0.6) else "bins")
            ]
        kind = self.pick(*self.numeric)
        integers = ("min", "max", "and", "or", "xor") * (kind not in FLOATS)
        name = self.pick(
            "add", "sub", "swap", "load", "store", *integers, *["cas"] * 2 * bool(integers)
        )
        operands = self.fill({"load": "", "cas": ", $T($i % 2), $x"}.get(name, ", $x"), kind, 0)
        call = f"atomic_{name}(own_{kind}, ABSOLUTE_POS{operands})"
        return [call] if name == "store" else self._read(kind, call)

    def _exchange(self):
        kind, barrier = self.stored[0], self.pick("sync_cube()", "sync_cube()", "sync_storage()")
        lines = [f"tile[UNIT_POS] = {self.expression(kind, 1)}", barrier]
        lines += self._read(kind, f"tile[{self.index('CUBE_DIM', 1)}]")
        if self.chance(0.4):
            lines += self._read(self.atomic_type, f"shared_bins[UNIT_POS % {_BINS}]")
        return [*lines, "sync_cube()"]

    def _plane(self):
        kind = self.pick(*self.numeric, "int")
        roll = self.rng.random()
        if roll < 0.1:
            return ["sync_plane()", *self._read("int", "PLANE_POS * 100 + UNIT_POS_PLANE")]
        if roll < 0.3:
            name = self.pick("all", "any", "any", "ballot", "elect")
            call = f"plane_{name}({self.expression('bool', 1) * (name != 'elect')})"
            return self._read("u64" if name == "ballot" else "bool", call)
        if roll < 0.6 and self.together and not self.returned and not self.in_loop:
            name = self.pick("shuffle", "shuffle_xor", "shuffle_up", "shuffle_down", "broadcast")
            by = self.pick("1", "3", "n", *["UNIT_POS * 5 % 11"] * (name == "shuffle"))
            return self._read(kind, f"plane_{name}({self.expression(kind, 1)}, {by})")
        names = ["sum", "min", "max", "inclusive_sum", "exclusive_sum"]
        if kind in FLOATS:  # whole numbers, so that the order cannot matter
            value = self.fill("$T($i % 4)", kind, 0)
        else:
            names += ["prod", "inclusive_prod", "exclusive_prod"]
            value = self.expression(kind, 1)
        return self._read(kind, f"plane_{self.pick(*names)}({value})")

    def _if(self, depth):
        uniform = self.in_kernel and self.together and self.chance(0.1 + 0.4 * self.barriers)
        together = self.together and uniform
        lines = []
        for keyword in ["if"] + ["elif"] * self.chance(0.15):
            condition = self.expression("bool")
            if uniform:
                condition = self.pick("n > 2", "CUBE_POS % 2 == 0", "big < n")
            leaves = self.chance(0.4 if self.exits else 0.08)
            lines += [f"{keyword} {condition}:", *self.block(depth, 2, leaves, together=together)]
        if self.chance(0.45):
            lines += ["else:", *self.block(depth, together=together)]
        return lines

    def _match(self, depth):
        lines = []
        for pattern in ("0", "1 | 3", *["_"] * self.chance(0.6)):
            leaves = self.exits and self.chance(0.2)
            lines += [f"case {pattern}:", *self.block(0, 1, leaves, together=False)]
        return [f"match {self.expression('int', 1)} % 5:", *_indented(lines)]

    def _body(self, depth, variables, uniform=False, **changes):
        together = self.together and uniform
        return self.block(
            depth,
            3,
            variables=self.variables | variables,
            exits=not together,
            together=together,
            in_loop=True,
            **changes,
        )

    def _otherwise(self):
        if not self.chance(0.15):
            return []
        return ["else:", *self.block(0, 1, self.chance(0.3), together=False)]

    def _for(self, depth):
        j, roll = self.name("j"), self.rng.random()
        if self.in_kernel and self.together and self.chance(0.05 + 0.5 * self.barriers):
            count = self.pick("3", "n", "CUBE_POS + 1")
            return [f"for {j} in range({count}):", *self._body(depth, {j: "int"}, True)]
        if roll < 0.08:
            body = self._body(0, {}, literals=[j], planes=False)
            return [f"for {j} in unroll(range(2)):", *body]
        if roll < 0.25 and self.in_kernel:
            kind, item = self.pick(*self.stored), self.name("e")
            items = self.fill(f"x_{kind}[$i & 3 : $i & 7]", kind, 0)
            if self.chance(0.5):
                head = f"for {j}, {item} in enumerate({items}):"
                return [head, *self._body(depth, {item: kind, j: "int"}), *self._otherwise()]
            head = f"for {item} in {self.pick(items, f'reversed({items})')}:"
            return [head, *self._body(depth, {item: kind})]
        bounds = self.pick(
            "range($n % 3 + 2)",
            "range($i % 5)",
            "range(min($i, 4) & 7)",
            "range($i % 4, 5)",
            "range($i % 7, -2, -3)",
            "range($i % 9 - 4, $i % 6, $i % 5 - 2 | 1)",
            "range($a >> 1, ($a >> 1) + 3)",
            "range(2147483646, 2147483647 + $i % 4)",
            "reversed(range($i % 3, 6, 2))",
        )
        if self.chance(0.15):  # a variable that is read after the loop
            names = [name for name, its in self.assignable.items() if its == "int"]
            j = self.pick(j, *filter(str.isidentifier, names))
        head = f"for {j} in {self.fill(bounds, 'int', 0)}:"
        return [head, *self._body(depth, {j: "int"}), *self._otherwise()]

    def _while(self, depth):
        w = self.name("w")
        if self.in_kernel and self.together and self.barriers:
            lines = [f"{w} = {self.pick('n', 'CUBE_POS + 2')}", f"while {w} > 0:", f"    {w} //= 2"]
            return lines + self._body(depth, {w: "int"}, True)
        start, test, step = self.pick(
            ("0", f"{w} < 4 and $c", f"{w} += 1"),
            ("0", f"{w} < $i % 5", f"{w} += 2"),
            ("$i % 20", f"{w} > 0", f"{w} //= 2"),
            ("$i % 5", f"{w} != -1", f"{w} -= 1"),
            ("1", f"{w} < 1 << 40", f"{w} *= 5000"),
            ("0", "True", f"{w} += 1"),
        )
        # Python would hold a literal start as its own integer, which takes any type that it meets.
        lines = [f"{w} = {self.fill(start, 'int', 0)} + 0 * UNIT_POS"]
        lines += [f"while {self.fill(test, 'int', 0)}:", f"    {step}"]
        if test == "True":
            lines += [f"    if {w} > {self.fill('$i % 4', 'int', 0)}:", "        break"]
        lines += self._body(depth, {w: "int"})
        lines += self._otherwise() if test != "True" else []
        self.variables[w] = "int"
        return lines

    def _kernel_body(self):
        lines, prologue = [], []
        if self.barriers:
            prologue = [
                f"tile = shared({self.stored[0]}, CUBE_DIM)",
                f"shared_bins = shared({self.atomic_type}, {_BINS})",
                "tile[UNIT_POS] = UNIT_POS",
                f"for b in range(UNIT_POS, {_BINS}, CUBE_DIM):",
                "    shared_bins[b] = b",
                "sync_cube()",
            ]
        for kind in ("int", *self.stored):
            lines += self.statement(lambda kind=kind: self._define(kind))
        shown = dict(self.variables)
        self.budget = self.rng.randint(3, 8)
        while self.budget > 0:
            lines += self.statement(lambda: self._statement(3))
        for name, kind in shown.items():
            place = "digest[ABSOLUTE_POS, 1]" if kind == "int" else f"end_{kind}[ABSOLUTE_POS]"
            lines += self.statement(lambda line=f"{place} = {name}": [line])
        if self.seed % 7 == 0:  # so that a short run of seeds meets every function
            last = f"near_f32[ABSOLUTE_POS] = {self.approximate('f32', self.seed // 7)}"
            lines += self.statement(lambda: [last])
        uses_shared = any("tile[" in line or "shared_bins" in line for line in lines)
        return _indented(prologue * uses_shared + lines)

    def _parameters(self):
        """The annotation and a maker of the value, for each parameter that the body may name."""
        units = math.prod(self.count) * math.prod(self.dim or (1,))
        found = {
            "n": ("int", lambda rng: rng.randint(0, 5)),
            "big": ("int", lambda rng: integer(rng, "int")),
        }

        def tensor(name, kind, *shape, zeros=False):
            def make(rng):
                return np.zeros(shape, NUMPY[kind]) if zeros else numbers(rng, kind, *shape)

            found[name] = (f"{'Array' if len(shape) == 1 else 'Tensor'}[{kind}]", make)

        tensor("digest", "i64", units, 2, zeros=True)
        tensor("bins", self.atomic_type, _BINS, zeros=True)
        for kind in FLOATS:
            tensor(f"near_{kind}", kind, units, zeros=True)
        for kind in self.stored:
            found[f"s_{kind}"] = (kind, lambda rng, kind=kind: numbers(rng, kind, 1)[0])
            tensor(f"x_{kind}", kind, max(units, 8) + self.seed % 3)
            tensor(f"t_{kind}", kind, 4, 7)
            tensor(f"o_{kind}", kind, units, _SLOTS, zeros=True)
            tensor(f"own_{kind}", kind, units)
            tensor(f"end_{kind}", kind, units, zeros=True)
        return found

    def case(self):
        for _ in range(self.pick(0, 0, 1, 1, 2)):
            self._helper()
        body = self._kernel_body()
        for kind in self.stored:  # helpers with an effect, which shows the order of evaluation
            lines = ["old = row[0]", "row[0], row[1] = value, old", "return old"]
            self.definitions.append(["@cube", f"def bump_{kind}(row, value):", *_indented(lines)])
        words = set(re.findall(r"\w+", "\n".join(body)))
        lines = []
        for definition in reversed(self.definitions):
            if re.findall(r"\w+", definition[1])[1] in words:
                lines = [*definition, *lines]
                words.update(re.findall(r"\w+", "\n".join(definition)))
        for kind, items in self.tables.items():
            if f"TABLE_{kind}" in words:
                listed = re.sub("nan|inf", r"np.\g<0>", str([x.item() for x in items]))
                lines.insert(0, f"TABLE_{kind} = table({listed}, {kind})")
        declared, arrays, arguments = [], {}, []
        for name, (annotation, make) in self._parameters().items():
            if name not in words:
                continue
            rng = random.Random(f"{self.seed} {name}")
            declared.append(f"{name}: {annotation}")
            if isinstance(value := make(rng), np.ndarray):
                layout = rng.choice(list(_LAYOUTS)) if name.startswith("t_") else ""
                arrays[name], value = value, View(name, _LAYOUTS[layout], layout)
            arguments.append(value)
        lines += ["@kernel_options", f"def kernel({', '.join(declared)}):", *body, ""]
        source = "\n".join(lines)
        if not self.dim:  # `forall` picks its own cubes
            source = re.sub(r"\b(UNIT_POS|CUBE_POS|CUBE_COUNT)", "ABSOLUTE_POS", source)
        return Case(source, self.count, self.dim, arrays, arguments, self.nodes)
