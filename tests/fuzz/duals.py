"""An oracle for gradients: runs a kernel's own Python, in CPython, on dual numbers.

It shares no rule with the compiler. The slope of a function comes from a complex step through
`cmath`, or from differences where `cmath` lacks the function.
"""

import cmath
import itertools
import math
import types

import numpy as np

import cubepy
from cubepy.lang.function import CubeFunction

_STEP = 1e-30


class Margin:
    """How close the run came to a jump or a kink, and the largest number that it met."""

    least, largest = math.inf, 0.0
    rounding = 0.0  # if set, each result gets a relative error of up to this much

    @classmethod
    def reset(cls):
        cls.least, cls.largest = math.inf, 0.0

    @classmethod
    def note(cls, gap):
        cls.least = min(cls.least, abs(gap))


class Dual:
    """A float, and its derivative by every item of the sources."""

    __array_priority__ = -1

    def __init__(self, value, slope=0.0):
        self.value, self.slope = float(value), slope
        if Margin.rounding and self.value % 1:
            self.value *= 1 + Margin.rounding * math.sin(1e9 * self.value)
        Margin.largest = max(Margin.largest, abs(self.value), np.abs(slope).max())

    def _binary(function):
        def method(self, other):
            return NotImplemented if isinstance(other, np.ndarray) else function(self, dual(other))

        def reflected(self, other):
            return function(dual(other), self)

        return method, reflected

    __add__, __radd__ = _binary(lambda a, b: Dual(a.value + b.value, a.slope + b.slope))
    __sub__, __rsub__ = _binary(lambda a, b: Dual(a.value - b.value, a.slope - b.slope))
    __mul__, __rmul__ = _binary(
        lambda a, b: Dual(a.value * b.value, a.slope * b.value + a.value * b.slope)
    )
    __truediv__, __rtruediv__ = _binary(lambda a, b: _analytic(lambda x, y: x / y)(a, b))
    __pow__, __rpow__ = _binary(lambda a, b: _power(a, b))
    __mod__, __rmod__ = _binary(lambda a, b: a - b * _rounded(math.floor)(a / b))

    def _comparison(name):
        def method(self, other):
            gap = self.value - dual(other).value
            if gap or np.any(self.slope != dual(other).slope):
                Margin.note(gap)
            return getattr(self.value, name)(dual(other).value)

        return method

    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(
        _comparison, "__lt__ __le__ __gt__ __ge__ __eq__ __ne__".split()
    )
    __hash__ = None

    def __neg__(self):
        return Dual(-self.value, -self.slope)

    def __abs__(self):
        return self if self > 0 else -self if self < 0 else Dual(0)

    def __int__(self):
        return _rounded(math.trunc)(self)

    def __getattr__(self, name):
        """NumPy's ufuncs call methods of these names on the items of an array of objects."""
        name = name.replace("arc", "a")
        if name not in _MATH:
            raise AttributeError(name)
        return lambda *others: _MATH[name](self, *others)


def dual(x):
    return x if isinstance(x, Dual) else Dual(x)


def _analytic(function):
    def lifted(*args):
        args = list(map(dual, args))
        values, slope = [x.value for x in args], 0.0
        for n, x in enumerate(args):
            if np.any(x.slope):
                moved = [complex(v, _STEP * (m == n)) for m, v in enumerate(values)]
                slope = slope + x.slope * (function(*moved).imag / _STEP)
        return Dual(function(*map(complex, values)).real, slope)

    return lifted


def _by_differences(function):
    def lifted(x):
        x, h = dual(x), 1e-3
        near, far = (function(x.value + k * h) - function(x.value - k * h) for k in (1, 2))
        return Dual(function(x.value), x.slope * ((8 * near - far) / (12 * h)))

    return lifted


def _rounded(function):
    def lifted(x):
        if np.any(dual(x).slope):
            Margin.note(x.value - round(x.value))
        return function(dual(x).value)

    return lifted


def _power(a, b):
    if not np.any(b.slope) and b.value == int(b.value) >= 0:
        return math.prod([a] * int(b.value), start=Dual(1))
    return _analytic(pow)(a, b)


def _extreme(sign):
    def of_two(a, b):
        if not isinstance(a, Dual) and not isinstance(b, Dual):
            return a if sign * a >= sign * b else b
        return (a + b) * 0.5 if a == b else a if sign * a > sign * b else b

    def of_any(first, *others):
        first, *others = [first, *others] if others else first
        for other in others:
            first = of_two(first, other)
        return first

    return of_any


def _atan2(y, x):
    y, x = dual(y), dual(x)
    Margin.note(math.hypot(x.value, y.value) if x.value > 0 else y.value)
    slope = _MATH["atan"](y / x if abs(x.value) > abs(y.value) else -x / y).slope
    return Dual(math.atan2(y.value, x.value), slope)


_MATH = {
    **{
        name: _analytic(getattr(cmath, name))
        for name in "sqrt exp log log10 sin cos tan asin acos atan sinh cosh tanh".split()
        + "asinh acosh atanh".split()
    },
    **{name: _by_differences(getattr(math, name)) for name in "erf erfc gamma lgamma".split()},
    **{name: _rounded(getattr(math, name)) for name in ("floor", "ceil", "trunc")},
    "exp2": _analytic(lambda x: 2**x),
    "expm1": _analytic(lambda x: cmath.exp(x) - 1),
    "log2": _analytic(lambda x: cmath.log(x, 2)),
    "log1p": _analytic(lambda x: cmath.log(1 + x)),
    "cbrt": _analytic(lambda x: x ** (1 / 3) if x.real > 0 else -((-x) ** (1 / 3))),
    "hypot": _analytic(lambda x, y: cmath.sqrt(x * x + y * y)),
    "pow": lambda x, y: dual(x) ** y,
    "atan2": _atan2,
    "fabs": abs,
    "fmod": lambda x, y: x - y * _MATH["trunc"](x / y),
    "copysign": lambda x, y: abs(x) if y > 0 else -abs(x),
}


def _update(combine):
    def atomic(array, index, value):
        old = array[index]
        array[index] = combine(old, value)
        return old

    return atomic


def _cast(x):
    return x if isinstance(x, Dual) else float(x)


_NAMES = {
    "math": types.SimpleNamespace(**vars(math) | _MATH),
    "max": _extreme(1),
    "min": _extreme(-1),
    "float": _cast,
    "f32": _cast,
    "f64": _cast,
    "F": _cast,
    "atomic_add": _update(lambda old, x: old + x),
    "atomic_sub": _update(lambda old, x: old - x),
    "atomic_max": _update(_extreme(1)),
    "atomic_min": _update(_extreme(-1)),
    "atomic_swap": _update(lambda old, x: x),
    "local": lambda dtype, shape: np.full(shape, Dual(math.nan), object),
    "select": lambda condition, a, b: a if condition else b,
    "stop_gradient": lambda x: Dual(dual(x).value),
    "unroll": cubepy.unroll,
}


def _in_python(function, positions):
    """The same code, with globals that take dual numbers. Its helpers get the same treatment."""
    plain = function._function if isinstance(function, CubeFunction) else function
    names = plain.__globals__ | _NAMES | positions
    for name in plain.__code__.co_names:
        if isinstance(helper := names.get(name), CubeFunction):
            names[name] = _in_python(helper, positions)
    return types.FunctionType(plain.__code__, names, None, plain.__defaults__, plain.__closure__)


def run_units(kernel, extent):
    """Stands in for `kernel.forall(extent)`. The units run one after another."""
    x, y, z = (*np.atleast_1d(extent).tolist(), 1, 1)[:3]

    def launch(*args):
        for n, place in enumerate(itertools.product(range(z), range(y), range(x))):
            positions = {f"ABSOLUTE_POS_{axis}": at for axis, at in zip("ZYX", place, strict=True)}
            _in_python(kernel, positions | {"ABSOLUTE_POS": n})(*args)

    return launch


def reference(program, arrays, seed):
    """Runs `program(run_units, *arrays)`, which returns its target, on copies of the arrays.

    Returns the target, and the gradient of `(target * seed).sum()` by each array of floats.
    """
    floats = [x for x in arrays if is_float(x)]
    basis, first, given = np.eye(sum(x.size for x in floats)), 0, []
    Margin.reset()
    for x in arrays:
        if is_float(x):
            items = list(map(Dual, x.ravel(), basis[first : first + x.size]))
            first, x = first + x.size, np.array(items, object).reshape(x.shape)
        given.append(x.copy() if isinstance(x, np.ndarray) else x)
    target = np.asarray(program(run_units, *given), object)
    items = list(map(dual, target.ravel()))
    slopes = sum((x.slope * w for x, w in zip(items, np.ravel(seed), strict=True)), basis[0] * 0)
    parts = np.split(slopes, np.cumsum([x.size for x in floats])[:-1])
    values = np.reshape([x.value for x in items], target.shape)
    return values, [part.reshape(x.shape) for part, x in zip(parts, floats, strict=True)]


def is_float(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def taped(program, arrays, client, seed, in_one_cube=False):
    """The same as `reference`, from cubepy. `seed` makes the seed from the target's shape."""
    tensors = [client.array(x) if isinstance(x, np.ndarray) else x for x in arrays]
    with cubepy.Tape() as tape:
        target = program(lambda k, size: k[1, size] if in_one_cube else k.forall(size), *tensors)
    sources = [tensor for tensor, x in zip(tensors, arrays, strict=True) if is_float(x)]
    found = tape.gradient(target, sources, seed(target.shape))
    return target.numpy(), [x.numpy() for x in found]
