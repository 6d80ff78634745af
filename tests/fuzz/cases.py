"""What a generator hands over: source, a launch and arguments. Nothing here knows cubepy."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

SIGNED = ("i8", "i16", "i32", "i64")
UNSIGNED = ("u8", "u16", "u32", "u64")
FLOATS = ("f16", "bf16", "f32", "f64")
NUMPY = {
    **{name: np.dtype(f"{name[0]}{int(name[1:]) // 8}").type for name in SIGNED + UNSIGNED},
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "bool": np.bool_,
    "int": np.int64,
}


def bits(name):
    return 8 * np.dtype(NUMPY[name]).itemsize


def limits(name):
    info = np.iinfo(NUMPY[name])
    return int(info.min), int(info.max)


def whole(array):
    return array


@dataclass
class View:
    """A tensor argument: some of the items of one of the case's arrays."""

    array: str
    pick: Callable = whole
    text: str = ""  # what `pick` does, for the report
    partition: tuple[int, ...] | None = None


@dataclass
class Case:
    source: str  # defines `kernel`, with `@kernel_options` above it
    count: tuple[int, ...]  # with no `dim`, the extent of a `forall`
    dim: tuple[int, ...] | None
    arrays: dict[str, np.ndarray]
    arguments: list  # views and scalars
    nodes: list[tuple[int, int]] = field(default_factory=list)  # (number, ways to cut it)
    tiled: bool = False  # then `count` is the grid
    oracle: Callable | None = None  # in place of `oracle.run`

    def bind(self, arrays, partition=lambda tensor, shape: tensor.partition(shape)):
        def value(view):
            tensor = view.pick(arrays[view.array])
            return partition(tensor, view.partition) if view.partition else tensor

        return [value(a) if isinstance(a, View) else a for a in self.arguments]

    def describe(self):
        launch = f"[{self.count}, {self.dim}]" if self.dim else f".forall({self.count})"
        launch = f"[{self.count}]" if self.tiled else launch
        shown = [
            f"{a.array}{list(self.arrays[a.array].shape)}{a.text}"
            if isinstance(a, View)
            else str(a)
            for a in self.arguments
        ]
        return f"{self.source}\n# kernel{launch}({', '.join(shown)})"


def integer(rng, name):
    """Small, near a power of two, or anything."""
    low, high = limits(name)
    roll = rng.random()
    if roll < 0.55:
        value = rng.randint(-4, 12)
    elif roll < 0.85:
        power = rng.choice((7, 8, 15, 16, 31, 32, bits(name) - 1, rng.randrange(64)))
        value = rng.choice((1, 1, -1)) * (1 << power) + rng.randint(-2, 1)
    else:
        value = rng.getrandbits(64)
    return (value - low) % (high - low + 1) + low


def real(rng):
    roll = rng.random()
    if roll < 0.4:
        return rng.randint(-12, 12) / 2
    if roll < 0.9:
        return rng.gauss(0, 1) * rng.choice((0.01, 1, 1, 30, 3e4, 4e9))
    return rng.choice((-0.0, 0.0, float("inf"), -float("inf"), float("nan"), 2.0**31, -(2.0**63)))


def numbers(rng: random.Random, name, *shape):
    size = int(np.prod(shape, dtype=int))
    if name == "bool":
        items = [rng.random() < 0.5 for _ in range(size)]
    else:
        items = [real(rng) if name in FLOATS else integer(rng, name) for _ in range(size)]
    with np.errstate(all="ignore"):
        return np.array(items, NUMPY[name]).reshape(shape)
