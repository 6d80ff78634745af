"""A second oracle for gradients: runs a kernel's Python on NumPy's floats, and takes differences.

Unlike `duals` it can call any function of NumPy's. A kernel becomes a generator that yields at each
barrier and plane operation, so that the units of a cube advance together.
"""

import ast
import types

import numpy as np

import cubepy

_STEP = 1e-4


def _exclusive(scan, start):
    return lambda values: [start, *scan(values)[:-1]]


# Each takes the first operands of all the units, which are one plane, and any others of one unit.
_TOGETHER = {
    "sync_cube": lambda values: values,
    "plane_sum": lambda values: [sum(values)] * len(values),
    "plane_prod": lambda values: [np.prod(values)] * len(values),
    "plane_max": lambda values: [max(values)] * len(values),
    "plane_min": lambda values: [min(values)] * len(values),
    "plane_inclusive_sum": np.cumsum,
    "plane_exclusive_sum": _exclusive(np.cumsum, 0.0),
    "plane_inclusive_prod": np.cumprod,
    "plane_exclusive_prod": _exclusive(np.cumprod, 1.0),
    "plane_shuffle": lambda values, lane: [values[lane]] * len(values),
    "plane_shuffle_xor": lambda values, mask: [values[n ^ mask] for n in range(len(values))],
}


class _AsGenerator(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        if node.decorator_list:
            for parameter in node.args.args:
                parameter.annotation = None
            node.decorator_list = []
            node.body += ast.parse("yield").body
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "id", None) not in _TOGETHER:
            return node
        return ast.Yield(ast.Tuple([ast.Constant(node.func.id), *node.args], ast.Load()))


def _atomic_add(array, index, value):
    array[index] += value


def _gradient(function):
    def found(x):
        x = np.array(x, float)

        def along(h):
            near, far = (function(x + k * h) - function(x - k * h) for k in (1, 2))
            return 8 * near - far

        steps = 3e-3 * np.eye(x.size).reshape(-1, *x.shape)
        return np.reshape([along(h) / (12 * 3e-3) for h in steps], x.shape)[()]

    return found


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _square(tensor, index, shape):
    return tensor[tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, shape, strict=True))]


def _load(tensor, index, shape):
    found, part = np.zeros(shape), _square(tensor, index, shape)
    found[tuple(map(slice, part.shape))] = part
    return found


def _store(tensor, index, value):
    _square(tensor, index, value.shape)[...] = value


_TILE = {
    **{name: getattr(np, name) for name in ("arange", "maximum", "tanh")},
    "atomic_add": np.add.at,
    "gather": lambda tensor, index: tensor[index],
    "load": _load,
    "mma": lambda a, b, total: total + a @ b,
    "store": _store,
}
_NAMES = {
    "F": float,
    "atomic_add": _atomic_add,
    "grad": _gradient,
    "length": np.linalg.norm,
    "normalize": lambda x: x / np.linalg.norm(x),
    "polar": cubepy.polar,
    "kernels": types.SimpleNamespace(
        softmax=_softmax, layer_norm=_layer_norm, matmul=np.matmul, cumsum=np.cumsum, sum=np.sum
    ),
}


class Python:
    """Stands in for a device and a tape. Only decorated functions are kernels."""

    def __init__(self, source):
        tree = _AsGenerator().visit(ast.parse(source))
        self.names = {}
        exec(compile(ast.fix_missing_locations(tree), "<oracle>", "exec"), self.names)
        self.names |= _NAMES

    def checkpoint(self, function, *args):
        return function(*args)

    def launch(self, kernel, cubes, units=1):
        return lambda *args: [self._cube(kernel, n, units, args) for n in range(cubes)]

    def _cube(self, kernel, number, units, args):
        memory = {}

        def start(unit):
            places = iter(range(100))
            names = self.names | {
                "shared": lambda _, size: memory.setdefault(next(places), np.full(size, np.nan)),
                "ABSOLUTE_POS": number * units + unit,
                "UNIT_POS": unit,
                "CUBE_POS": number,
                "tile": types.SimpleNamespace(index=lambda _: number, **_TILE),
            }
            return types.FunctionType(kernel.__code__, names)(*args)

        running, answers = list(map(start, range(units))), [None] * units
        while any(asked := [x.send(answer) for x, answer in zip(running, answers, strict=True)]):
            name, *operands = asked[0]
            answers = _TOGETHER[name]([x[1:2] and x[1] for x in asked], *operands[1:])


def as_floats(array):
    """The real numbers of an array of complex ones, or of structs of floats, in one row."""
    first = array.dtype[0].base if array.dtype.names else array.dtype
    return np.ascontiguousarray(array).reshape(-1).view(np.finfo(first).dtype)


def reference(source, arrays, seed, directions):
    """The target of the source's `program`, and slopes of `(target * seed).sum()`.

    There is one for each array, along its direction. It is None where the function is not smooth.
    """
    python = Python(source)

    def run(moved=None, step=0.0):
        given = [x.copy() for x in arrays]
        if step:
            as_floats(given[moved])[:] += step * directions[moved]
        given = [x.view(np.recarray) if x.dtype.names else x for x in given]
        return as_floats(np.asarray(python.names["program"](python, *given)))

    target, slopes = run(), []
    for n in range(len(arrays)):
        a, b, c, d = (float((run(n, k * _STEP) - target) @ seed) for k in (-2, -1, 1, 2))
        slope = (8 * (c - b) - (d - a)) / (12 * _STEP)
        # The third and fourth differences show a kink or a jump between the points.
        roughness = max(abs(d - a - 2 * (c - b)), abs(a + d - 4 * (b + c))) / _STEP
        slopes.append(slope if roughness < 1e-5 * max(abs(slope), 1) else None)
    return target, slopes
