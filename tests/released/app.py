"""A program that saves one of everything that cubepy can save.

`0.1.0.tar.xz` has what cubepy 0.1.0 wrote, on Python 3.11 and Linux on x86-64, beside a copy
of this file:

    cubepy export app.py -o aot --launched --arch sm_90 --arch x86-64-v2
    python app.py

A change to a tuned kernel, or to what it reads, would rightly make its saved tuning stale.
"""

import enum
import math
import pickle
from pathlib import Path

import cloudpickle
import numpy as np

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    Array,
    Comptime,
    F,
    Tensor,
    Vector,
    autotune,
    bf16,
    cube,
    f16,
    f32,
    i32,
    struct,
    tile,
)

GAIN = 2
WEIGHTS = [1, 10]
TABLE = np.array([100, 200, 300], np.int32)
TABLE.flags.writeable = False


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


@struct
class Line:
    slope: f32
    offset: f32

    def at(self, t):
        return self.slope * t + self.offset


@cube
def weighted(v, weights=WEIGHTS):
    return v * weights[1] * GAIN


def pairs(n):
    return math.comb(n, 2)


@cube(launch_unchecked=True)
def affine(x: Array[F], by: float, shift: Vector[f32, 2] = (0.0, 0.0), *, n: Comptime[int] = 3):
    if ABSOLUTE_POS < n:
        x[ABSOLUTE_POS] = x[ABSOLUTE_POS] * by + shift.y


@cube(launch=True)
def report(t: Tensor[i32], divisor: int, extra: Array[i32] | None = None):
    print(f"{t[1, 0] // divisor:3d} of {t.shape[1]}")
    if extra is not None:
        extra[0] = divisor


@tile.kernel
def product(c: tile.Partition[f32], a: Tensor[f16], b: Tensor[f16]):
    (rows, columns), acc = c.shape, tile.zeros(c.shape, f32)
    for k in range(tile.num_tiles(a, 1, 32)):
        left = tile.load(a, (tile.index(0), k), (rows, 32))
        acc = tile.mma(left, tile.load(b, (k, tile.index(1)), (32, columns)), acc)
    c.store(acc)


@autotune([{"dim": 32}, {"dim": 64, "fast_math": True}], key="x", file="tuned.jsonl")
@cube(launch=True)
def mixed(x: Array[f32], sign: Comptime[Sign]):
    i = ABSOLUTE_POS
    x[i] = sign.value * (weighted(x[i]) + Line(2.0, 1.0).at(x[i]) + TABLE[i] + pairs(4))


@autotune([{"z.shape": (2,)}, {"z.shape": (4,)}], file="tuned.jsonl")
@tile.kernel
def doubled(z: tile.Partition[f32]):
    z.store(z.load() * GAIN)


class Model:
    by = 5

    @cube(launch=True)
    def add(self, x: Array[f32], line: Line):
        x[ABSOLUTE_POS] += line.at(self.by)


def launch_exported(cpu):
    x, t, a = cpu.ones(3), cpu.ones((2, 2), i32), cpu.ones((64, 64), f16)
    affine.forall(3)(x, 2.0)
    report[1, 1](t, 1)
    report[1, 1](t, 1, cpu.ones(1, i32))
    product(cpu.empty((64, 64)).partition((64, 64)), a, a)


def save(cpu):
    mixed.forall(3)(cpu.ones(3), Sign.MINUS)
    doubled(cpu.ones(4))
    aot = cubepy.load("aot")
    portable = {
        "tensors": [cpu.arange(6, i32).reshape(2, 3).T, cpu.full(2, 1.5, bf16)],
        "partition": cpu.ones(4).partition(2),
        "types": [f32, bf16, Vector[f32, 2]],
        "errors": [cubepy.FeatureNotSupported("no", "api", "1.0"), cubepy.FormatError("x")],
        "tuning": mixed.tunings[0],
        "library": cubepy.kernels.softmax,
        "loaded": [aot.affine, aot.report, aot.product, aot.affine.forall(2, client=cpu)],
    }
    with_bytecode = {
        "kernel": affine,
        "tile kernel": product,
        "tuned": [mixed, mixed.forall(3), doubled],
        "launchers": [affine.forall(2), affine.configure(1, 1, client=cpu, priority=0)],
        "tile launcher": product.configure(),
    }
    Path("portable.pickle").write_bytes(pickle.dumps(portable))
    Path("plain.pickle").write_bytes(pickle.dumps(with_bytecode))
    with_bytecode |= {"method": Model().add, "line": Line(2.0, 1.0), "sign": Sign.MINUS}
    Path("cloud.pickle").write_bytes(cloudpickle.dumps(with_bytecode))


if __name__ == "__main__":
    import cubepy.kernels

    (save if Path("aot").exists() else launch_exported)(cubepy.client("cpu"))
