"""Runs a kernel's source in CPython on NumPy scalars, with none of cubepy's code.

Operators go through `binary`, which applies the language's listed departures from NumPy and then
NumPy's own operator. The kernel becomes a generator that yields at each barrier or plane operation.
"""

import ast
import dataclasses
import functools
import itertools
import math
import operator
import types
from typing import NamedTuple

import numpy as np

from tests.fuzz.cases import FLOATS, NUMPY, SIGNED, UNSIGNED

FAULTS = (IndexError, ZeroDivisionError, AssertionError, ValueError)
_FLOATS = tuple(NUMPY[name] for name in FLOATS)
_HALVES = NUMPY["f16"], NUMPY["bf16"]
_launch = types.SimpleNamespace(float_type=np.float32, scalars=[])  # of the kernel that is running


class Int(np.int64):
    """The language's `int`."""


class Float(NamedTuple):
    """The language's `float`."""

    value: np.floating  # an f32, unless the kernel has an f64 argument
    wide: np.float64  # what rounding to an integer sees
    of_arguments: bool = False  # it is made of scalar arguments and literals


def _as_float(x):
    if isinstance(x, Float):
        return x
    known = type(x) in (int, float) or any(x is scalar for scalar in _launch.scalars)
    return Float(cast(_launch.float_type, x), cast(np.float64, x), known)


def _on_floats(function, *values):
    """Operations on integers, literals and `float`s."""
    cancels = function in (operator.add, operator.sub) and _may_cancel(values)
    values = list(map(_as_float, values))
    wide = np.float64(function(*(x.wide for x in values)))
    if all(x.of_arguments for x in values):
        return Float(cast(_launch.float_type, wide), wide, True)
    narrow = wide if cancels else function(*(x.value for x in values))
    return Float(_launch.float_type(narrow), wide)


def _may_cancel(values):
    sized = any(type(x) in (np.int32, np.uint32, np.int64, np.uint64) for x in values)
    return sized and not any(type(x) is float and abs(x) < 2**24 for x in values)


class Outcome(NamedTuple):
    arrays: dict  # after the launch
    faults: set  # the kinds that its units met
    subnormal: bool = False  # it made an f32 that some devices take for zero


_subnormals = []


def _noted(x):
    if isinstance(x, _FLOATS) and type(x) is not np.float64 and 0 < abs(float(x)) < 2.0**-126:
        _subnormals.append(x)
    return x


def cast(to, x):
    if isinstance(x, Float):
        x = x.value if to in _FLOATS and to is not np.float64 else x.wide
    if to is np.bool_:
        return np.bool_(x != 0)
    if to in _FLOATS:
        is_whole = isinstance(x, np.bool_ | np.integer)  # ml_dtypes 0.5 takes these only in arrays
        return _noted(np.asarray(x).astype(to)[()] if is_whole else to(x))
    info = np.iinfo(np.int64 if to is Int else to)
    if isinstance(x, _FLOATS):  # truncates and saturates
        return to(0 if x != x else int(min(max(float(x), info.min), info.max)))
    return to((int(x) - info.min) % (1 << info.bits) + info.min)


def common_type(*values):
    kinds = {Int if t in (bool, np.bool_) else t for t in map(type, values)} - {int, float, Float}
    if floats := kinds.intersection(_FLOATS):  # nothing widens to f64 by itself
        return floats.pop() if len(floats) == 1 else np.result_type(np.float32, *floats).type
    if Int in kinds:
        return next((t for t in (np.uint64, np.uint32, np.int64) if t in kinds), Int)
    return np.result_type(*kinds).type


def promoted(function, *values):
    if any(isinstance(value, Vector) for value in values):
        size = max(len(value) for value in values if isinstance(value, Vector))
        columns = [value if isinstance(value, Vector) else [value] * size for value in values]
        return Vector(promoted(function, *row) for row in zip(*columns, strict=True))
    if not any(isinstance(x, _FLOATS) for x in values):
        if any(isinstance(x, Float | float) for x in values):
            return _on_floats(function, *values)
    to = common_type(*values)
    return _noted(to(function(*(x if type(x) is to else cast(to, x) for x in values))))


def _extreme(function, a, b):
    """An `int` that wins, and does not fit in the unsigned type beside it, is a fault."""
    if {type(a), type(b)} in ({Int, np.uint32}, {Int, np.uint64}):
        to, winner = common_type(a, b), {np.minimum: min, np.maximum: max}[function](int(a), int(b))
        if int(cast(to, winner)) != winner:
            raise ValueError
        return to(winner)
    return promoted(function, a, b)


def _clamp(x, low, high):
    to = common_type(x, low, high)
    return _extreme(np.minimum, _extreme(np.maximum, cast(to, x), low), high)


def _whole(function):
    return lambda x: cast(Int, function(x.wide if isinstance(x, Float) else x))


def _checked(divide):
    def function(a, b):
        if not isinstance(b, _FLOATS) and b == 0:
            raise ZeroDivisionError
        return divide(a, b)

    return function


def _power(a, b):
    if isinstance(a, _FLOATS):
        return _precisely(np.power, a, b)
    if type(a) is Int and b < 0 and a not in (1, -1):
        raise ValueError
    return a**b if b >= 0 else (a ** (b & 1) if a in (1, -1) else 0)


def _precisely(function, *args):
    """The true value, rounded once: what the bound on functions is measured from."""
    wide = np.longdouble if type(args[0]) is np.float64 else np.float64
    return _noted(type(args[0])(function(*map(wide, args))))


def _from_math(function, at_pole):
    def total(x):
        try:
            return function(x)
        except OverflowError:
            return math.inf
        except ValueError:
            return at_pole(x)

    return total


_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: _checked(operator.floordiv),
    ast.Mod: _checked(operator.mod),
    ast.Pow: _power,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}


def binary(name, a, b):
    function = _OPERATORS[getattr(ast, name)]
    if type(a) in (int, float) and type(b) in (int, float):
        return function(a, b)
    if name.startswith("Bit") and all(isinstance(x, bool | np.bool_) for x in (a, b)):
        return function(a, b)
    if name == "Div" and not any(isinstance(x, (*_FLOATS, Vector)) for x in (a, b)):
        return _on_floats(function, a, b)
    return promoted(function, a, b)


class Product(NamedTuple):
    """A product on its way into a sum."""

    a: object
    b: object


def accumulate(name, total, term):
    """`total op term`, for a variable that then takes the result."""
    unrounded = isinstance(term, Product) and type(binary("Mult", *term)) in _HALVES
    rounded = binary("Mult", *term) if isinstance(term, Product) else term
    if type(total) in (int, float, Int, Float) and type(rounded) in _HALVES:
        total = cast(np.float32, total)
    elif type(total) is int and isinstance(rounded, np.integer):
        total = Int(total)
    if unrounded and name in ("Add", "Sub") and type(total) is np.float32:
        return binary(name, total, binary("Mult", *(cast(np.float32, x) for x in term)))
    return binary(name, total, rounded)


def unary(name, x):
    function = {"USub": operator.neg, "Invert": operator.invert}[name]
    return function(x) if type(x) in (int, float) else promoted(function, x)


class Vector(list):
    def __getattr__(self, name):
        return self["xyzw".index(name)]

    def __setattr__(self, name, value):
        self["xyzw".index(name)] = value


class Memory:
    """An array on which only a literal index counts from the end."""

    def __init__(self, array, as_item=lambda item: item):
        self.array, self.as_item = array, as_item
        self.shape = tuple(map(Int, array.shape))

    def __len__(self):
        return len(self.array)

    def __iter__(self):
        return iter(self.array)

    def vectorized(self, size):
        return [Vector(row) for row in self.array.reshape(-1, size)]

    def _checked(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        for part, size in zip(parts, self.shape, strict=False):
            if isinstance(part, np.integer) and not 0 <= part < size:
                raise IndexError(part)
        return tuple(part if isinstance(part, slice) else int(part) for part in parts)

    def __getitem__(self, index):
        found = self.array[self._checked(index)]
        return Memory(found) if isinstance(found, np.ndarray) else self.as_item(found)

    def __setitem__(self, index, value):
        self.array[self._checked(index)] = cast(self.array.dtype.type, value)


def _table(items, item):
    """NumPy's default types are `int` and `float`, which has no more bits than the kernel's."""

    def as_float(x):
        return Float(value := cast(_launch.float_type, x), np.float64(value))

    array = np.array(items, dtype := item.args[0])
    return Memory(array, {np.int64: Int, np.float64: as_float}.get(dtype, dtype))


def _atomic(function):
    def update(memory, index, *operands):
        old = memory[index]
        memory[index] = function(old, *(cast(type(old), x) for x in operands))
        return old

    return update


def _on_bits(function):
    def apply(x):
        width = 8 * x.itemsize
        return cast(type(x), function(format(int(x) % (1 << width), f"0{width}b")))

    return apply


def _saturating(function):
    def apply(a, b):
        info = np.iinfo(a.dtype)
        return min(max(function(int(a), int(b)), info.min), info.max)

    return functools.partial(promoted, apply)


def _dot(a, b):
    return functools.reduce(functools.partial(promoted, operator.add), promoted(operator.mul, a, b))


class _Subscriptable:
    def __getitem__(self, item):
        return self


_ATOMICS = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda old, new: new,
    "store": lambda old, new: new,
    "load": lambda old: old,
    "cas": lambda old, expected, new: new if old.tobytes() == expected.tobytes() else old,
}
_FUNCTIONS = {
    **{name: getattr(np, name) for name in "cbrt exp exp2 expm1 log log2 log10 log1p".split()},
    **{name: getattr(np, name) for name in "sin cos tan sinh cosh tanh hypot".split()},
    **{f"a{n}": getattr(np, f"arc{n}") for n in "sin cos tan sinh cosh tanh tan2".split()},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: a * b + c,
    "erf": math.erf,
    "erfc": math.erfc,
    "gamma": _from_math(math.gamma, lambda x: math.nan if x else math.copysign(math.inf, x)),
    "lgamma": _from_math(math.lgamma, lambda x: math.inf),
}
_PRECISE = {name: functools.partial(_precisely, f) for name, f in _FUNCTIONS.items()}
_NAMES = {
    **{name: functools.partial(cast, NUMPY[name]) for name in SIGNED + UNSIGNED + FLOATS},
    **{f"atomic_{name}": _atomic(function) for name, function in _ATOMICS.items()},
    **{name: _Subscriptable() for name in ("Array", "Tensor", "Comptime")},
    **_PRECISE,
    "int": functools.partial(cast, Int),
    "bool": functools.partial(cast, np.bool_),
    "round": _whole(np.rint),
    "float": _as_float,
    "range": lambda *bounds: [Int(n) for n in range(*bounds)],
    "enumerate": lambda items: ((Int(n), item) for n, item in enumerate(items)),
    "sum": lambda items, start=0: functools.reduce(
        functools.partial(accumulate, "Add"), items, start
    ),
    "len": lambda x: Int(len(x)),
    "unroll": lambda items: map(int, items),
    "abs": functools.partial(promoted, abs),
    "min": functools.partial(_extreme, np.minimum),
    "max": functools.partial(_extreme, np.maximum),
    "clamp": _clamp,
    "select": lambda condition, a, b: promoted(lambda x, y: x if condition else y, a, b),
    "bitcast": lambda to, x: _noted(x.view(to.args[0])),
    "count_ones": _on_bits(lambda digits: digits.count("1")),
    "leading_zeros": _on_bits(lambda digits: len(digits) - len(digits.lstrip("0"))),
    "trailing_zeros": _on_bits(lambda digits: len(digits) - len(digits.rstrip("0"))),
    "reverse_bits": _on_bits(lambda digits: int(digits[::-1], 2)),
    "mul_hi": functools.partial(promoted, lambda a, b: int(a) * int(b) >> 8 * a.itemsize),
    "saturating_add": _saturating(operator.add),
    "saturating_sub": _saturating(operator.sub),
    "vector": lambda *items: Vector(items),
    "dot": _dot,
    "local": lambda item, shape: Memory(np.zeros(shape, item.args[0])),
    "table": _table,
    "math": types.SimpleNamespace(
        **_PRECISE,
        sqrt=functools.partial(promoted, np.sqrt),
        floor=_whole(np.floor),
        ceil=_whole(np.ceil),
        isnan=np.isnan,
        isinf=np.isinf,
    ),
    "np": np,
    "cube": lambda function: function,
    "kernel_options": lambda function: function,
    "struct": dataclasses.dataclass,
    "_unary": unary,
    "_binary": binary,
    "_accumulate": accumulate,
    "_Product": Product,
}


class _Instrumenter(ast.NodeTransformer):
    def __init__(self):
        self.loops = []

    def _call(self, function, op, *args):
        return ast.Call(
            ast.Name(function, ast.Load()), [ast.Constant(type(op).__name__), *args], []
        )

    def visit_BinOp(self, node):
        return self._call("_binary", node.op, self.visit(node.left), self.visit(node.right))

    def _term(self, node):
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
            return self.visit(node)
        factors = [self.visit(node.left), self.visit(node.right)]
        return ast.Call(ast.Name("_Product", ast.Load()), factors, [])

    def visit_Assign(self, node):
        """In `total = total + term` and `total = total * 3 + term`, the last step accumulates."""
        first = value = node.value
        while isinstance(first, ast.BinOp):
            first = first.left
        if first is value or getattr(first, "id", 0) != getattr(node.targets[0], "id", 1):
            return self.generic_visit(node)
        node.value = self._call(
            "_accumulate", value.op, self.visit(value.left), self._term(value.right)
        )
        return node

    def visit_UnaryOp(self, node):
        self.generic_visit(node)
        return node if isinstance(node.op, ast.Not) else self._call("_unary", node.op, node.operand)

    def visit_AugAssign(self, node):
        """The generator's indexes have no side effects, so evaluating one twice is harmless."""
        current = ast.parse(ast.unparse(node.target), mode="eval").body
        return self.visit(ast.Assign([node.target], ast.BinOp(current, node.op, node.value)))

    def visit_Call(self, node):
        """Yields where the unit is, as a key that sorts in the order of execution."""
        name = getattr(node.func, "id", "")
        if name == "sum" and isinstance(items := node.args[0], ast.Tuple):
            items.elts = list(map(self._term, items.elts))
        elif name == "sum":
            items.elt = self._term(items.elt)
        self.generic_visit(node)
        if not name.startswith(("sync_", "plane_")):
            return node
        place = "".join(f"{line}, _trips{line}, " for line in self.loops)
        message = ast.parse(f"(({place}{node.lineno},), {name!r})", mode="eval").body
        message.elts += node.args
        return ast.Yield(message)

    def _loop(self, node):
        otherwise, node.orelse = node.orelse, []
        self.loops.append(node.lineno)
        self.generic_visit(node)
        self.loops.pop()
        node.orelse = self.generic_visit(ast.Module(otherwise, [])).body
        before, each = ast.parse(f"_trips{node.lineno} = 0; _trips{node.lineno} += 1").body
        node.body.insert(0, each)
        return [before, node]

    visit_For = visit_While = _loop


_REDUCTIONS = {
    "sum": (operator.add, 0),
    "prod": (operator.mul, 1),
    "min": (np.minimum, None),
    "max": (np.maximum, None),
}


def _across_plane(name, calls, lane, lanes):
    """The result for `lane`; `calls` has the arguments of each lane that takes part."""
    name = name.removeprefix("plane_")
    if name == "elect":
        return lane == min(calls)
    values = {n: args[0] for n, args in calls.items()}
    if name == "ballot":
        return np.uint64(sum(1 << n for n, value in values.items() if value))
    if name in ("all", "any"):
        return {"all": all, "any": any}[name](values.values())
    if name.startswith(("shuffle", "broadcast")):
        by = int(calls[lane][1])
        relative = {"shuffle_xor": lane ^ by, "shuffle_up": lane - by, "shuffle_down": lane + by}
        source = relative.get(name, by)
        return values[source if 0 <= source < lanes else lane]
    scan, _, kind = name.rpartition("_")
    end = {"": lanes, "inclusive": lane + 1, "exclusive": lane}[scan]
    function, identity = _REDUCTIONS[kind]
    items = [value for n, value in values.items() if n < end] or [identity]
    return type(values[lane])(functools.reduce(function, items))


def _positions(count, dim, cube, unit, plane):
    extent = [c * d for c, d in zip(count, dim, strict=True)]
    absolute = [c * d + u for c, d, u in zip(cube, dim, unit, strict=True)]
    found = {"CUBE_DIM": math.prod(dim), "CUBE_COUNT": Int(math.prod(count))}
    for name, at, size in (
        ("ABSOLUTE_POS", absolute, extent),
        ("UNIT_POS", unit, dim),
        ("CUBE_POS", cube, count),
    ):
        found[name] = Int(at[0] + size[0] * (at[1] + size[1] * at[2]))
        found.update({f"{name}_{axis}": Int(n) for axis, n in zip("XYZ", at, strict=True)})
    found["PLANE_POS"], found["UNIT_POS_PLANE"] = map(Int, divmod(found["UNIT_POS"], plane))
    return found


def _points(size):
    return [point[::-1] for point in itertools.product(*map(range, size[::-1]))]


def run(case, plane):
    _subnormals.clear()
    arrays = {name: array.copy() for name, array in case.arrays.items()}
    given = case.bind(arrays)
    wide = any(getattr(argument, "dtype", None) == np.float64 for argument in given)
    _launch.float_type = np.float64 if wide else np.float32
    makers = {np.ndarray: Memory, int: Int, float: _as_float}
    arguments = [makers[type(a)](a) if type(a) in makers else a for a in given]
    _launch.scalars = [a for a in arguments if isinstance(a, np.integer)]
    names = dict(_NAMES)
    tree = ast.fix_missing_locations(_Instrumenter().visit(ast.parse(case.source)))
    faults = set()
    count, dim = ((*size, 1, 1)[:3] for size in (case.count, case.dim or (1,)))
    with np.errstate(all="ignore"):
        exec(compile(tree, "<oracle>", "exec"), names)
        for cube in _points(count):
            units = [_positions(count, dim, cube, unit, plane) for unit in _points(dim)]
            _run_cube(names, arguments, units, plane, faults)
    return Outcome(arrays, faults, bool(_subnormals))


def _run_cube(names, arguments, units, plane, faults):
    """Runs each unit until it waits, then lets those go on that wait earliest in the program."""
    allocated = {}

    def body():
        order = itertools.count()
        names["shared"] = lambda *args: allocated.setdefault(next(order), names["local"](*args))
        yield from names["kernel"](*arguments) or ()

    running = [body() for _ in units]
    replies, waiting = dict.fromkeys(range(len(units))), {}
    while replies:
        for n, reply in replies.items():
            names.update(units[n])
            waiting.pop(n, None)
            try:
                waiting[n] = running[n].send(reply)
            except StopIteration:
                pass
            except FAULTS as fault:
                faults.add(type(fault))
        if faults and waiting:  # what the others then read is not determined, nor so their faults
            faults.update(FAULTS)
            return
        first = min((message[:2] for message in waiting.values()), default=None)
        calls = {n: waiting[n][2:] for n in sorted(waiting) if waiting[n][:2] == first}
        replies = dict.fromkeys(calls)
        for n in calls if calls and first[1].startswith("plane_") else ():
            start = n - n % plane
            together = {m - start: args for m, args in calls.items() if 0 <= m - start < plane}
            replies[n] = _across_plane(
                first[1], together, n - start, min(plane, len(units) - start)
            )
