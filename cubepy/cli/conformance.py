"""The kernels that `cubepy check` runs. Each case compares a device's results with NumPy's.

A case raises `AssertionError` if they differ, and `FeatureNotSupported` if the device lacks a type.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    PLANE_DIM,
    UNIT_POS,
    Array,
    Client,
    Comptime,
    N,
    Tensor,
    cube,
    f32,
    i32,
    kernels,
    unroll,
)
from cubepy.ir.types import TYPES

Case = Callable[[Client], None]
_rng = np.random.default_rng


def _same(what: str, found: Any, expected: Any, tolerance: float = 0) -> None:
    found = found.numpy() if isinstance(found, Tensor) else np.asarray(found)
    expected = np.broadcast_to(expected, found.shape)
    if found.dtype.kind in "biu":
        right = found == expected
    else:
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        right = np.isclose(found, expected, tolerance, tolerance, equal_nan=True)
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        raise AssertionError(
            f"{what}: {(~right).sum()} of {right.size} items differ; "
            f"at {list(at)} it is {found[at]}, and should be {expected[at]}"
        )


def _random(*shape: int, seed: int = 0) -> Any:
    return _rng(seed).standard_normal(shape).astype(np.float32)


@cube(launch=True)
def _apply(x: Array[N], y: Array[N], out: Tensor[N], functions: Comptime[Any]) -> None:
    i = ABSOLUTE_POS
    for n in unroll(range(len(functions))):
        out[n, i] = functions[n](x[i], y[i]) if functions[n].nin == 2 else functions[n](x[i])


def _ufuncs(client: Client, names: str, x: Any, y: Any, tolerance: float = 0) -> None:
    functions = tuple(getattr(np, name) for name in names.split())
    out = client.zeros((len(functions), len(x)), x.dtype)
    _apply.forall(len(x))(client.array(x), client.array(y), out, functions)
    for function, found in zip(functions, out.numpy(), strict=True):
        operands = [v.astype(np.float64) if tolerance else v for v in (x, y)[: function.nin]]
        with np.errstate(all="ignore"):
            _same(function.__name__, found, function(*operands).astype(x.dtype), tolerance)


def _integers(name: str, client: Client) -> None:
    dtype = TYPES[name]
    edges = np.array([dtype.min, dtype.min + 1, 0, 1, 2, 7, dtype.max // 3, dtype.max], dtype)
    bits = _rng(0).integers(dtype.min, dtype.max, (2, 448), dtype.dtype)
    bits[1] >>= _rng(1).integers(0, dtype.bits, 448).astype(dtype)
    x, y = np.append(np.tile(edges, 8), bits[0]), np.append(np.repeat(edges, 8), bits[1])
    names = "add subtract multiply floor_divide remainder bitwise_xor minimum maximum less"
    _ufuncs(client, names + " negative absolute invert", x, np.where(y == 0, 3, y))
    _ufuncs(client, "left_shift right_shift", x, (np.arange(512) % dtype.bits).astype(dtype))


def _floats(name: str, client: Client) -> None:
    edges = np.array([np.nan, np.inf, -np.inf, 0, 0.5, -1.5, 2.5, 1000])
    x = np.append(np.tile(edges, 8), 100 * _random(448)).astype(TYPES[name])
    y = np.append(np.repeat(edges, 8), 100 * _random(448, seed=1)).astype(TYPES[name])
    _ufuncs(client, "add subtract multiply minimum fmax less equal floor rint trunc isnan", x, y)


def _maths(name: str, client: Client) -> None:
    x, y = _rng(0).uniform(0.01, 10, (2, 512)).astype(TYPES[name])
    x[:3] = np.nan, np.inf, -1
    names = "divide sqrt exp log sin cos tanh arctan2 power hypot"
    _ufuncs(client, names, x, y, 8 * float(np.finfo(x.dtype).eps))


@cube(launch=True)
def _collatz(steps: Array[i32]) -> None:
    n, count = ABSOLUTE_POS + 1, 0
    while n != 1:
        count += 1
        if n % 2 == 0:
            n //= 2
            continue
        if count > 100:
            return
        n = 3 * n + 1
    steps[ABSOLUTE_POS] = count


def _control_flow(client: Client) -> None:
    n, expected = np.arange(1, 1001), np.zeros(1000, np.int32)
    for count in range(1, 200):
        expected[(n > 1) & (n % 2 == 1) & (count > 100)] = -1
        n[expected < 0] = 1
        expected += n > 1
        n = np.where(n == 1, 1, np.where(n % 2, 3 * n + 1, n // 2))
    _collatz.forall(1000)(steps := client.full(1000, -1, i32))
    _same("steps", steps, expected)


@cube(launch=True)
def _reverse_in_cubes(x: Array[i32], live: int) -> None:
    staged = cubepy.shared(i32, cubepy.CUBE_DIM)
    if UNIT_POS >= live:
        return
    for _ in range(3):
        staged[UNIT_POS] = x[ABSOLUTE_POS]
        cubepy.sync_cube()
        x[ABSOLUTE_POS] = staged[live - 1 - UNIT_POS]
        cubepy.sync_cube()


def _barriers(client: Client) -> None:
    units = client.properties.max_units
    x = np.arange(4 * units, dtype=np.int32).reshape(4, units)
    _reverse_in_cubes[4, units](found := client.array(x.ravel()), units - 5)
    _same("items", found, np.hstack([x[:, -6::-1], x[:, -5:]]).ravel())


@cube(launch=True)
def _across_planes(x: Array[N], out: Tensor[N]) -> None:
    u = UNIT_POS
    out[0, u], out[1, u], out[2, u] = PLANE_DIM, cubepy.plane_sum(x[u]), cubepy.plane_min(x[u])
    out[3, u], out[4, u] = cubepy.plane_exclusive_sum(x[u]), cubepy.plane_broadcast(x[u], 1)


def _planes(name: str, client: Client) -> None:
    x = (_rng(0).integers(-1000, 1000, 128) << 30 * (name == "i64")).astype(TYPES[name])
    _across_planes[1, 128](client.array(x), out := client.zeros((5, 128), x.dtype))
    rows = x.reshape(-1, int(out.numpy()[0, 0]))
    sums, least, before, second = out.numpy()[1:].reshape(4, *rows.shape)
    _same("plane_sum", sums, rows.sum(1, keepdims=True))
    _same("plane_min", least, rows.min(1, keepdims=True))
    _same("plane_exclusive_sum", before, rows.cumsum(1) - rows)
    _same("plane_broadcast", second, rows[:, 1:2])


@cube(launch=True)
def _scatter(x: Array[N], sums: Array[N], greatest: Array[N]) -> None:
    sums[ABSOLUTE_POS % 37] += x[ABSOLUTE_POS]
    cubepy.atomic_max(greatest, ABSOLUTE_POS % 37, x[ABSOLUTE_POS])


def _atomics(name: str, client: Client) -> None:
    x = _rng(0).integers(0, 30, (16, 37)).astype(TYPES[name])
    sums, greatest = client.zeros(37, x.dtype), client.zeros(37, x.dtype)
    _scatter.forall(x.size)(client.array(x.ravel()), sums, greatest)
    _same("sums", sums, x.sum(0).astype(x.dtype))
    _same("maxima", greatest, x.max(0))


@cube(launch=True)
def _report(x: Array[f32], at: int) -> None:
    print("item", at, x[1])
    x[at] = 1


def _reports(client: Client) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            _report[1, 1](client.full(4, 2.5, f32), 1 << 40)
            client.sync()
        except IndexError as error:
            fault = str(error)
        else:
            fault = "no fault"
    if f"index {1 << 40} is out of bounds" not in fault:
        raise AssertionError(f"an index out of bounds gave {fault!r}")
    if printed.getvalue() != f"item {1 << 40} 2.5\n":
        raise AssertionError(f"print gave {printed.getvalue()!r}")


@cube(launch=True)
def _product(a: Tensor[f32], b: Tensor[f32], out: Tensor[f32]) -> None:
    total = 0.0
    for k in range(a.shape[1]):
        total += a[ABSOLUTE_POS_Y, k] * b[k, ABSOLUTE_POS_X]
    out[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = total


@cube(launch=True)
def _row_sums(x: Tensor[f32], out: Array[f32]) -> None:
    out[ABSOLUTE_POS] = sum(x[ABSOLUTE_POS])


def _loop_nests(client: Client) -> None:
    a, b = _random(300, 128), _random(128, 260, seed=1)
    out, sums = client.zeros((300, 260), f32), client.zeros(300, f32)
    _product.forall((260, 300))(client.array(a), client.array(b), out)
    _same("a product", out, a.astype(np.float64) @ b, 1e-4)
    _row_sums.forall(300)(client.array(a), sums)
    _same("sums of rows", sums, a.sum(1), 1e-4)


def _views(client: Client) -> None:
    for dtype in (np.uint8, np.int16, np.float32, np.int64):
        x = np.arange(33 * 65).astype(dtype).reshape(33, 65)
        found = client.array(x)
        found[1::2, 1:].copy_from(client.array(x)[-2::-2, :-1])
        x[1::2, 1:] = x[-2::-2, :-1].copy()
        _same(f"a copy of {x.dtype}", found, x)


@cube(launch=True, optimize=False)
def _number(out: Array[i32]) -> None:
    out[ABSOLUTE_POS] = ABSOLUTE_POS


def _many_cubes(client: Client) -> None:
    _number[70_001, 2](out := client.zeros(140_002, i32))
    _same("positions", out, np.arange(140_002))


def _matmul(name: str, client: Client) -> None:
    a, b = _random(200, 136).astype(TYPES[name]), _random(136, 264, seed=1).astype(TYPES[name])
    tolerance = {"f32": 1e-4, "f16": 4e-3, "bf16": 3e-2}[name]
    expected = a.astype(np.float64) @ b.astype(np.float64)
    _same("matmul", kernels.matmul(client.array(a), client.array(b)), expected, tolerance)


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _attention(client: Client) -> None:
    q, k, v = _random(3, 1, 2, 70, 32)
    expected = _softmax(q @ k.swapaxes(-1, -2) / math.sqrt(32)) @ v
    _same("attention", kernels.attention(*map(client.array, (q, k, v))), expected, 1e-4)


def _reductions(client: Client) -> None:
    x, whole = _random(37, 1500), _rng(0).integers(-(2**31), 2**31, 100_003, np.int32)
    _same("sum", kernels.sum(client.array(whole)), whole.sum(dtype=np.int64))
    _same("cumsum", kernels.cumsum(client.array(whole)), whole.cumsum(dtype=np.int64))
    _same("argmax", kernels.argmax(client.array(x), axis=1), x.argmax(1))
    _same("softmax", kernels.softmax(client.array(x)), _softmax(x), 1e-5)


def _sorts(client: Client) -> None:
    x = _random(20_011)
    _same("argsort", kernels.argsort(client.array(x)), x.argsort(kind="stable"))
    rows = x[:9000].reshape(9, -1)
    _same("sort", kernels.sort(client.array(rows)), np.sort(rows))
    _same("a short sort", kernels.sort(client.array(x[:50])), np.sort(x[:50]))


def _timing(client: Client) -> None:
    out = client.zeros(1 << 16, i32)
    seconds = cubepy.bench(lambda: _number[512, 128](out), seconds=0.01, cold=False).median
    if not 0 < seconds < 60:
        raise AssertionError(f"a small launch took {seconds} s")


def _for_types(title: str, case: Callable[[str, Client], None], names: str) -> dict[str, Case]:
    return {f"{title}, {name}": functools.partial(case, name) for name in names.split()}


CASES: dict[str, Case] = {
    **_for_types("integer arithmetic", _integers, "i8 u16 i32 u32 i64 u64"),
    **_for_types("float arithmetic", _floats, "f16 bf16 f32 f64"),
    **_for_types("maths functions", _maths, "f32 f64"),
    "branches and loops": _control_flow,
    "barriers in the largest cubes": _barriers,
    **_for_types("plane operations", _planes, "i32 f32 i64"),
    **_for_types("atomics", _atomics, "u8 i32 i64 f16 f32"),
    "faults and print": _reports,
    "strided views": _views,
    "launches of many cubes": _many_cubes,
    "scheduled loop nests": _loop_nests,
    **_for_types("matmul", _matmul, "f32 f16 bf16"),
    "attention": _attention,
    "reductions and scans": _reductions,
    "sorts": _sorts,
    "timing": _timing,
}
