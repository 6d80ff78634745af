"""Runs a tile kernel's source in CPython on NumPy arrays, with none of cubepy's code."""

import collections
import functools

import numpy as np

from tests.fuzz.cases import NUMPY
from tests.fuzz.oracle import Outcome

_ANNOTATION = collections.defaultdict(type(None))


def _items_of(index, shape):
    return np.ix_(*(np.arange(n) + at * n for at, n in zip(index, shape, strict=True)))


def _select(tensor, index, mask):
    """Which elements name an item of the tensor, and those items."""
    *index, inside = np.broadcast_arrays(*index if isinstance(index, tuple) else [index], mask)
    for along, size in zip(index, tensor.shape, strict=True):
        inside = inside & (along >= 0) & (along < size)
    return inside, tuple(along[inside] for along in index)


class Partition:
    def __init__(self, tile, tensor, shape):
        self.store = lambda value: tile.store(tensor, (tile.instance, 0, 0)[: len(shape)], value)


class Tile:
    """What `cubepy.tile` names, for one instance at a time."""

    Partition = _ANNOTATION
    where, permute, broadcast_to, concatenate = map(
        staticmethod, (np.where, np.transpose, np.broadcast_to, np.concatenate)
    )
    instance = 0

    def kernel(self, **options):
        return lambda function: function

    def index(self, axis):
        return self.instance

    def arange(self, size, dtype=np.int64):
        return np.arange(size, dtype=dtype)

    def gather(self, tensor, index, padding=0, mask=True):
        inside, items = _select(tensor, index, mask)
        found = np.full(inside.shape, padding, tensor.dtype)
        found[inside] = tensor[items]
        return found

    def scatter(self, tensor, index, value, mask=True):
        inside, items = _select(tensor, index, mask)
        tensor[items] = value[inside]

    def atomic_add(self, tensor, index, value):
        inside, items = _select(tensor, index, True)
        np.add.at(tensor, items, value[inside])

    def load(self, tensor, index, shape, padding=0):
        return self.gather(tensor, _items_of(index, shape), padding)

    def store(self, tensor, index, value):
        self.scatter(tensor, _items_of(index, value.shape), value)

    def extract(self, x, index, shape):
        return x[_items_of(index, shape)]

    def scan(self, x, axis, function, identity):
        return np.frompyfunc(function, 2, 1).accumulate(x, axis, object).astype(x.dtype)

    def reduce(self, x, axis, function, identity, keepdims=False):
        return self.scan(x, axis, function, identity).take([-1] if keepdims else -1, axis)

    def mma(self, a, b, acc):
        return a @ b + acc


def run(case, plane=None):
    arrays = {name: array.copy() for name, array in case.arrays.items()}
    tile = Tile()
    names = {name: dtype for name, dtype in NUMPY.items() if name not in ("int", "bool")}
    names |= {"tile": tile, "np": np, "Tensor": _ANNOTATION, "cube": lambda function: function}
    exec(case.source, names)
    arguments = case.bind(arrays, functools.partial(Partition, tile))
    with np.errstate(all="ignore"):
        for tile.instance in range(case.count[0]):
            names["kernel"](*arguments)
    return Outcome(arrays, set())
