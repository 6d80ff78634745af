"""A seeded generator of kernels that are wrong.

`mistaken` hides one certain mistake in valid control flow. `wild` puts any value in any place, so
that most of its kernels are wrong in ways that nobody listed.
"""

import inspect
import math
import random

import numpy as np

import cubepy

HEADER = """\
@struct
class Point:
    x: f32
    y: f32
    def norm(self):
        return self.x * self.x + self.y * self.y
    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)
@struct
class Body:
    at: Vector[f32, 3]
    tag: u8
@cube
def twice(v):
    return v + v
@cube
def typed(v: f32, a: Array[F], k: Comptime[int] = 1) -> F:
    return a[k] * v
@cube
def forever(v):
    return forever(v + 1)
def plain(v):
    return v
TABLE, GRID, LIST, NAMES = np.arange(4.0), np.eye(2, dtype=np.int32), [1, 2], {"a": 1}
ORIGIN, HALF = Point(0.0, 0.0), np.float16(0.5)
@cube(launch=True)
def kernel(x: Array[f32], n: Array[i32], t: Tensor[f32], ps: Array[Body], s: u32):
    i, f, w, c = ABSOLUTE_POS, x[0], n[0], x[1] > 0
    v, p, pair, items = vector(f, f, f), Point(f, f), (i, f), [w, w]
    tile, body, k = shared(f32, (2, 2)), ps[0], 3
"""

# A statement, and part of the message that it must get.
MISTAKES = [
    ("n[0] = f", "cannot store f32 in an array of i32"),
    ("n[0] = w / 2", "cannot store float"),
    ("x[0] = v", "cannot store a vector of 3"),
    ("x[0] = None", "cannot store None"),
    ("x[0] = 'a'", "cannot store str"),
    ("x[f] = 1", "an index must be an integer"),
    ("x[c] = 1", "not bool"),
    ("x[0, 1] = 1", "too many"),
    ("t[0, 1, 2] = 1", "too many"),
    ("x[0] = x", "cannot store an array"),
    ("x[x > 0] = x", "only one number"),
    ("tile[0] = v", "differ in length"),
    ("some = tile[0].reshape(3)", "does not fit"),
    ("x[0] = pair.find(3)", "no attribute `find`"),
    ("x[::f][0] = 1", "must be an integer"),
    ("x[::0][0] = 1", "cannot be zero"),
    ("n[0] = w + s", "cannot mix i32 and u32"),
    ("n[0] = w + 2**31", "does not fit in i32"),
    ("n[0] = s + -1", "does not fit in u32"),
    ("x[0] = f * 1e39", "does not fit in f32"),
    ("n[0] = w ** -1", "negative power"),
    ("n[0] = f & 1", "needs integers"),
    ("n[0] = w << 0.5", "needs integers"),
    ("x[0] = ~f", "needs integers"),
    ("x[0] = 1 / 0", "ZeroDivisionError"),
    ("x[0] = math.sqrt(-1)", "ValueError"),
    ("x[0] = 10 ** 10 ** 10", "past the limit"),
    ("x[0] = sum(range(10**12))", "past the limit"),
    ("x[0] = x + 1", "cannot store an array expression"),
    ("x[0] = nowhere", "`nowhere` is not defined"),
    ("x[0] = later; later = 1", "before it is assigned"),
    ("gone = 1; del gone; x[0] = gone", "deleted"),
    ("x[0] = p.z", "no attribute `z`"),
    ("x[0] = v.w", "no attribute `w`"),
    ("x[0] = v[3]", "out of bounds"),
    ("x[0] = pair[2]", "out of range"),
    ("x[0] = math.nothing(f)", "no attribute"),
    ("x[0] = math.ulp(f)", "runs only at compile time"),
    ("x[0] = hash(items)", "runs only at compile time"),
    ("x[0] = twice(f, f)", "too many"),
    ("x[0] = twice()", "missing"),
    ("x[0] = typed(f, n)", "is declared as"),
    ("x[0] = typed(f, x, i)", "known at compile time"),
    ("x[0] = forever(f)", "past the limit"),
    ("x[0] = sqrt(f, f)", "argument"),
    ("x[0] = f(1)", "cannot be called"),
    ("x[0] = I(f)", "not bound"),
    ("x[0] = comptime(f)", "known at compile time"),
    ("x[0] = bitcast(f64, f)", "cannot bitcast"),
    ("x[0] = (v + vector(f, f))[0]", "different lengths"),
    ("x[0] = cross(v[:1], v[:2])[0]", "two vectors of 3"),
    ("x[0] = f if c else v", "no single type"),
    ("x[0] = 1 if v else 0", "neither true nor false"),
    ("x[0] = 1 if x else 0", "neither true nor false"),
    ("x[0] = f is f", "`is`"),
    ("x[0] = p < p", "cannot compare"),
    ("x[0] = NAMES[i]", "the dict has no such key"),
    ("x[0] = eval('f')", "not supported"),
    ("one, two, three = pair", "cannot unpack 2 values into 3"),
    ("one, two = f", "cannot unpack"),
    ("one, *rest = x", "known at compile time"),
    ("pair[0] = 1", "cannot assign"),
    ("TABLE[0] = 1", "cannot change a comptime"),
    ("LIST.append(1)", "cannot change a comptime list"),
    ("alias = LIST; alias += [3]", "cannot change a comptime list"),
    ("ORIGIN.x = f", "cannot assign"),
    ("p.z = f", "cannot assign"),
    ("body.tag = f", "cannot store f32"),
    ("x.shape = 1", "cannot assign"),
    ("other = v * 2; alias = other; alias += 1; x[0] = other.x", "another name"),
    ("late = len(x[j] for j in range(w))", "length of a comprehension"),
    ("both = zip(x, n); x[0] = sum(a for a, _ in both) + sum(a for a, _ in both)", "only once"),
    ("some = [x[j] for j in range(i)]", "known at compile time"),
    ("some = [j for j in range(3) if x[j] > 0]", "known at compile time"),
    ("some = [a for a, _ in zip(x, pair)]", "known at compile time"),
    ("n[0] = pow(f, 2, 3)", "needs integers"),
    ("n[0] = pow(n[1], -1, 7)", "no negative power"),
    ("some = {j for j in range(3)}", "not supported"),
    ("some = {f}", "known at compile time"),
    ("some = shared(f32, i)", "known at compile time"),
    ("some = shared(4, f32)", "needs a type"),
    ("some = local(f32, 0)", "positive"),
    ("some = Point(f)", "missing"),
    ("some = Vector[f32, 3](f, f)", "takes 3 numbers"),
    ("some = vector()", "1 to 64"),
    ("some: i32 = f", "cannot store f32"),
    ("for j in range(f): pass", "must be an integer"),
    ("for j in range(0, i, 0): pass", "must not be zero"),
    ("for j in i: pass", "cannot loop over int"),
    ("for j in unroll(range(i)): pass", "known at compile time"),
    ("for j in unroll(range(10**9)): pass", "past the limit"),
    ("for j in zip(pair, range(3), strict=True): pass", "differ in length"),
    ("for j in range(i): items.append(j)", "cannot depend on a run-time"),
    ("while True: pass", "never ends"),
    ("with x: pass", "`with` is not supported"),
    ("import os", "`import` is not supported"),
    ("global elsewhere", "`global` is not supported"),
    ("class Inner: pass", "class definition"),
    ("raise", "needs an exception"),
    ("raise f", "needs an exception"),
    ("yield f", "a kernel cannot be a generator"),
    ("return f", "cannot return a value"),
    ("del x[0]", "only a name"),
    ("atomic_add(f, 0, 1)", "needs an array"),
    ("atomic_or(x, 0, 1)", "needs integers"),
    ("print(ps)", "cannot print"),
    ("print(f'{f:d}')", "format"),
]

_OPENINGS = [
    "if x[{0}] > 0:",
    "if k == 3:",
    "for j{0} in range(w):",
    "for j{0} in unroll(range(2)):",
    "for j{0}, y{0} in enumerate(x):",
    "while n[{0}] > 0:",
]
_FILLERS = ["x[2] += f", "n[1] = twice(w)", "if x[3] > 9: return", "x[4] = p.norm()", "pass"]


def _placed(chance, statements):
    """The source of a kernel with the statements at some depth, and the first one's line."""
    lines, depth = HEADER.splitlines(), 1
    for level in range(chance.choice([0, 0, 1, 1, 2, 3])):
        lines.append("    " * depth + chance.choice(_FILLERS))
        lines.append("    " * depth + chance.choice(_OPENINGS).format(level))
        depth += 1
    first = len(lines) + 1
    lines += ["    " * depth + line for line in statements]
    return "\n".join([*lines, "    x[5] = x[6]", ""]), first


def mistaken(seed):
    """A source, the line of its mistake, and part of the right message."""
    statement, message = MISTAKES[seed % len(MISTAKES)]
    return *_placed(random.Random(seed), [statement]), message


_VARIABLES = "x n t ps s i f w c v p pair items tile body k".split()
_ATOMS = [
    *_VARIABLES * 4,
    *"0 1 -1 2 3 70 0.5 -0.0 1e300 2**63 -2**70 1j True None ... 'a' b'b' () [] {}".split(),
    *"TABLE GRID LIST NAMES ORIGIN HALF Point Body twice typed plain math math.nan".split(),
    *"f32 f16 bf16 u8 i64 u64 bool int float F Vector Vector[f32,2] Array[f32] np.float32".split(),
    *"np.int8(3) np.True_ u64(i) f16(f) i8(w) range(3) range(i) t[0] x.vectorized(2)".split(),
    *"zip(x,n) f'{i}' CUBE_DIM PLANE_DIM p.norm body.at (lambda:i) (lambda*a,**b:a)".split(),
    *"vector(1,2) vector(w,w,w) (v>0) np.zeros(0) np.array(1) np.array(['a']) t.T".split(),
]
_PYTHON = """abs all any bin bool complex dict divmod enumerate filter float format getattr hasattr
hash int isinstance iter len list map max min next pow print range repr reversed round set slice
sorted str sum tuple type zip copy.copy dataclasses.replace functools.reduce functools.partial
operator.add operator.neg operator.lt np.where np.clip np.dot np.cross np.round np.isclose np.sum
itertools.product np.ndindex operator.getitem operator.itemgetter(0) super
np.max np.nan_to_num np.linalg.norm np.array twice typed plain Point Body Vector[f32,3]""".split()
_KERNEL_NAMES = [
    name
    for name in cubepy.__all__
    if inspect.isfunction(found := getattr(cubepy, name)) and ".lang." in found.__module__
    if name != "struct"
]
_SLOW = ("factorial", "comb", "perm")
_MATHS = [f"math.{name}" for name in dir(math) if name[0] != "_" and name not in _SLOW]
_UFUNCS = [f"np.{name}" for name, found in vars(np).items() if isinstance(found, np.ufunc)]
_FUNCTIONS = [_PYTHON, _PYTHON, _KERNEL_NAMES, _KERNEL_NAMES, _MATHS, _UFUNCS]
_ATTRIBUTES = "x y w at tag shape strides size ndim T dtype real __class__".split()
_METHODS = "norm vectorized astype copy append extend insert pop reverse sum max any".split()
_METHODS += "reshape bit_length sort index count clear dot item".split()
_KEYWORDS = "start key strict sep end ndigits x v k dtype shape rel_tol nan default".split()
_ARITHMETIC = "+ - * / // % ** << >> & | ^ @".split()
_RELATIONS = ["==", "!=", "<", ">=", "in", "not in", "is", "and", "or"]

# Each capital letter, and $, stands for something drawn at random: see `_Wild.fill`.
_EXPRESSIONS = [
    *["C"] * 8,
    *["(E O E)", "(E R E)", "E[K]"] * 3,
    *["(-E)", "(~E)", "(not E)", "(E if E else E)", "(E < E <= E)", "(E).A", "(E).M($)", "E($)"],
    *["(E, E)", "[E, *E]", "{E: E}", "{E}", "(V := E)", "(lambda z=E: z)()", "[E for U in E]"],
    *["[z for z in E if E]", "sum(E for z in E)", "max(z for z in E)", "any(z for z in E if E)"],
    *["next((E for z in E), E)", "min((E for z in E if E), key=E)", "sum([E for z in E])"],
    "{z: E for z in E}",
]
_STATEMENTS = [
    *["V = E", "x[0] = E", "T = E", "T O= E", "E"] * 2,
    *["T, T = E", "T, *V = E", "V: E = E", "assert E, E", "return E", "raise E", "del V"],
    *["if E: V = E", "if E: T = E", "if E:\n    V = E\nelse:\n    V = E", "while E: V = E"],
    *["for U in E: T = E", "for z in range(w): V = E", "for z in range(w): T O= E"],
    *["for z in E:\n    if E: break\n    V = z\nelse:\n    V = E", 'print(f"""{E!r:3} {E}""")'],
    *["match E:\n    case P: V = E\n    case _: pass", "match E:\n    case P if E: T = E"],
    "def inner(y, z=E):\n    if y: return E\n    return z\nV = inner(E)",
]
_PATTERNS = ["1", "-0.5 | 2", "'a'", "None", "True", "(1, z)", "[0, _]", "[*_]", "math.pi"]
_PATTERNS += ["Point(x=1)", "{'a': 1}", "3 as z"]


class _Wild:
    def __init__(self, chance):
        self.pick = chance.choice
        # With mostly numbers, a kernel gets further before its mistake.
        self.atoms = _ATOMS + "i f w c s k 1 0.5".split() * chance.choice([0, 20, 80])
        self.depth = 0

    def fill(self, form):
        parts = {
            "E": self.expression,
            "C": lambda: f"{self.pick(self.pick(_FUNCTIONS))}({self.arguments()})",
            "$": self.arguments,
            "V": lambda: self.pick(_VARIABLES),
            "U": lambda: self.pick(["z", "z", "z, y"]),
            "T": lambda: self.fill(self.pick(["V", "V[K]", "V[K]", "V.A", "V[K].A"])),
            "K": lambda: self.fill(self.pick(["0", "i", "E", "E", "E, E", "E:E", "::E", "E, :"])),
            "O": lambda: self.pick(_ARITHMETIC),
            "R": lambda: self.pick(_RELATIONS),
            "A": lambda: self.pick(_ATTRIBUTES),
            "M": lambda: self.pick(_METHODS),
            "P": lambda: self.pick(_PATTERNS),
        }
        return "".join(parts[c]() if c in parts else c for c in form)

    def expression(self):
        if self.pick(range(10)) < (4, 9, 10)[self.depth]:
            return f"({self.pick(self.atoms)})"
        self.depth += 1
        text = self.fill(self.pick(_EXPRESSIONS))
        self.depth -= 1
        return text

    def arguments(self):
        found = [self.expression() for _ in range(self.pick([0, 1, 1, 1, 1, 2, 2, 2, 2, 3]))]
        extra = self.pick([""] * 12 + ["*", "**", self.pick(_KEYWORDS) + "="])
        return ", ".join(found + [extra + self.expression()] * bool(extra))


def _misused(chance):
    """An expression that gives one function or operator any values at all."""
    atoms = _ATOMS + ["i", "f", "w", "2", "v"] * chance.choice([0, 20])
    a, b, c = (f"({chance.choice(atoms)})" for _ in range(3))
    function, method = chance.choice(chance.choice(_FUNCTIONS)), chance.choice(_METHODS)
    holder = chance.choice([a, chance.choice(_VARIABLES)])
    return chance.choice(
        [
            *[f"{function}({a})", f"{function}({a}, {b})"] * 3,
            f"{function}({a}, {b}, {c})",
            f"{function}({a}, {chance.choice(_KEYWORDS)}={b})",
            f"{a} {chance.choice(_ARITHMETIC + _RELATIONS)} {b}",
            f"{a} {chance.choice(_ARITHMETIC + _RELATIONS)} {b}",
            f"{a} if c else {b}",
            f"{holder}.{method}({chance.choice(['', b, f'{b}, {c}'])})",
            f"{holder}[{chance.choice([b, f'{b}:{c}', f'{b}, {c}', f'::{b}'])}]",
        ]
    )


def wild(seed):
    """The source of a kernel that is valid Python, and most likely nothing more."""
    chance = random.Random(seed)
    while True:
        drawn = _Wild(chance)
        statement = (
            drawn.fill(chance.choice(_STATEMENTS)) if seed % 2 else f"k = {_misused(chance)}"
        )
        # Reading what was assigned is what shows a bad merge.
        use = drawn.fill(chance.choice(["x[1] = f", "print(i, f, w, c, v, p, pair, items, k)"]))
        source, _ = _placed(chance, statement.split("\n"))
        source += f"    {use}\n"
        try:
            compile(source, "", "exec")
        except SyntaxError:
            continue
        return source
