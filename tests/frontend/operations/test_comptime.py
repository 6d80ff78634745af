"""Comptime values, generics, what a kernel reads from outside, and calls."""

import enum
import functools
import operator
import types
from typing import TypeVar

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    CUBE_DIM,
    Array,
    CompileError,
    Comptime,
    F,
    I,
    N,
    comptime,
    cube,
    f16,
    f32,
    f64,
    i32,
    local,
    u8,
    unroll,
)
from tests.frontend.tools import agrees, lowered
from tests.tools import floats, ints, run

GAIN = 3


class Mode(enum.Enum):
    ADD = 1
    SCALE = 2


def test_a_branch_on_a_comptime_value_compiles_one_side(client):
    @cube(launch=True)
    def kernel(x: Array[i32], mode: Comptime[Mode], extra: Comptime[int | None] = None):
        if extra is not None and extra > 0:
            x[0] += extra
        match mode:
            case Mode.ADD:
                x[0] += {"a": 1, "b": 2}["ab"[CUBE_DIM]]
            case Mode.SCALE:
                x[0] *= comptime(sum(range(5)))
            case _:
                x[0] = "not compiled"

    assert run(client, kernel, ints(5), Mode.ADD)[0][0] == 7
    assert run(client, kernel, ints(5), Mode.SCALE, 1)[0][0] == 60


def test_comptime_values_that_compare_equal_still_differ(client):
    @cube(launch=True)
    def kernel(out: Array[i32], value: Comptime[object]):
        out[0] = len(repr(value))

    values = [1, 1.0, True, 0.0, -0.0]
    assert [run(client, kernel, ints(0), v)[0][0] for v in values] == [1, 3, 4, 3, 4]


def test_functions_and_types_as_comptime_values(client):
    @cube
    def larger(a, b):
        return a if a > b else b

    @cube(launch=True)
    def kernel(x: Array[i32], combine: Comptime[object], through: Comptime[object]):
        x[0] = through(combine(x[0], x[1]))

    assert run(client, kernel, ints(200, 300), larger, u8)[0][0] == 44
    assert run(client, kernel, ints(200, 300), operator.sub, np.int8)[0][0] == -100


def test_recursion_on_comptime_values(client):
    @cube
    def tree_sum(x, first: int, count: Comptime[int]):
        if count == 1:
            return x[first]
        half = count // 2
        return tree_sum(x, first, half) + tree_sum(x, first + half, count - half)

    @cube(launch=True)
    def kernel(x: Array[i32]):
        x[0] = tree_sum(x, ABSOLUTE_POS + 1, 11)

    assert run(client, kernel, np.arange(13, dtype=np.int32))[0][0] == 66


def test_a_comptime_value_in_a_run_time_loop(client):
    @cube(launch=True)
    def kernel(out: Array[i32], n: int):
        width, grown, flag = 2, 1, False
        for j in range(n):
            size = width * 2
            row = local(i32, size)
            for k in unroll(range(size)):
                row[k] = j * comptime(k + width)
            out[0] += row[-1] * grown + flag
            grown *= 2
            flag = not flag
        out[1] = grown + len(local(i32, width))

    assert run(client, kernel, ints(0, 0), 3)[0].tolist() == [5 * 2 + 10 * 4 + 1, 10]

    @cube(launch=True)
    def carried(out: Array[i32], n: int):
        size = 1
        for _ in range(n):
            out[0] = len(local(i32, size))
            size += 1

    with pytest.raises(CompileError, match="must be known at compile time"):
        lowered(carried)


def test_a_raise_or_assert_under_a_comptime_branch_gives_its_own_message():
    @cube
    def halve(v, n):
        if n % 2:
            raise ValueError(f"n must be even, not {n}")
        return v * (n // 2)

    @cube(launch=True)
    def kernel(x: Array[i32], n: Comptime[int]):
        assert n < 100, "too long"
        if ABSOLUTE_POS < len(x):
            x[0] = halve(x[0], n)

    lowered(kernel, n=4)
    with pytest.raises(CompileError, match="ValueError: n must be even, not 3"):
        lowered(kernel, n=3)
    with pytest.raises(CompileError, match="assert n < 100 failed: too long"):
        lowered(kernel, n=100)


@pytest.mark.parametrize(("real", "whole"), [(f16, u8), (f64, i32)], ids=str)
def test_generics(client, real, whole):
    T = TypeVar("T")

    @cube
    def doubled(v: N) -> N:
        return v + N(1) * v

    @cube
    def third(v: F):
        return v / 3

    @cube(launch=True)
    def kernel(x: Array[F], n: Array[I], anything: Array[T], scale: F):
        x[0] = doubled(x[0]) * scale + F(0.5)
        x[1] = third(1.0)
        n[0] = doubled(n[0]) // I(3)
        anything[0] = T(x.dtype == f16)

    x, n, flag = run(client, kernel, np.ones(2, real), np.array([200], whole), np.zeros(1, bool), 3)
    assert x.tolist() == pytest.approx([6.5, real(1) / real(3)], rel=1e-15)
    assert (n[0], flag[0]) == ((48, True) if whole is u8 else (133, False))


def test_a_launch_sees_globals_closures_and_attributes_as_they_are_now(client, monkeypatch):
    offset, options, weights, table = (
        1,
        types.SimpleNamespace(bias=10, extra=0),
        [100],
        np.array([1000, 0]),
    )

    def derived(source):
        return GAIN * 10000 + source.extra

    @cube(launch=True)
    def kernel(x: Array[i32]):
        x[0] = (
            x[0] * GAIN
            + offset
            + options.bias
            + weights[0]
            + table[ABSOLUTE_POS]
            + derived(source=options)
        )

    assert run(client, kernel, ints(7))[0][0] == 31132
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert run(client, kernel, ints(7))[0][0] == 51146
    offset, options.bias = 2, 20
    assert run(client, kernel, ints(7))[0][0] == 51157
    weights[0] = 200
    assert run(client, kernel, ints(7))[0][0] == 51257
    table[0] = 2000
    assert run(client, kernel, ints(7))[0][0] == 52257
    options.extra = 2
    assert run(client, kernel, ints(7))[0][0] == 52259


def test_arguments_closures_and_lambdas(client):
    def called(a, b):
        def weighted(first, /, *rest, by=b, **named):
            return first + sum(rest) * by + len(named) * 100

        def adder(k):
            return lambda v: v + k

        def forwarded(*args, **kwargs):
            return weighted(*args, **kwargs) + kwargs["by"]

        count = 0

        def bump():
            nonlocal count
            count += a

        late = lambda: count  # noqa: E731
        for _ in range(b):
            bump()
        partly = weighted(a, 1, 2), weighted(1, a, by=3), forwarded(b, 5, by=a, extra=b)
        return *partly, adder(a)(b), adder(1)(a), late()

    agrees(client, called, [(1, 2), (5, 0), (-3, 4)])


def test_operands_are_evaluated_once_and_in_order(client):
    def ordered(a, b):
        trace = 0

        def noted(digit, value):
            nonlocal trace
            trace = trace * 7 % 1000003 + digit
            return value

        items = [a, b, a]
        items[noted(1, a & 1)] = noted(2, 5)
        items[noted(3, b & 1)] += noted(4, a)
        items[noted(5, 0)], items[noted(6, 2)] = noted(7, items[2]), noted(8, items[0])
        chained = noted(1, a) < noted(2, b) <= noted(3, 4) != noted(4, a)
        picked = noted(5, a) if noted(6, a > b) else noted(7, b)
        either = (noted(1, a) and noted(2, b)) or noted(3, 9)
        mixed = a + (a := noted(4, b)) * noted(5, a) - noted(value=noted(6, 1), digit=noted(7, 8))
        for _ in range(noted(1, 0), noted(2, b)):
            b -= noted(3, 1)
        found = any(noted(j, j == a) for j in range(5))
        return trace, *items, chained, picked, either, mixed, b, found

    agrees(client, ordered, [(0, 0), (1, 2), (3, 4), (2, 9), (5, 1), (4, 0)])


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def scaled(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) * factor

        return wrapper

    return decorate


def twice_over(function):
    @functools.wraps(function)
    def wrapper(*args):
        function(*args)
        function(*args)

    return wrapper


def test_other_decorators_keep_their_meaning(client):
    @scaled(10)
    @logged
    @cube
    @scaled(3)
    @functools.cache
    def successor(v: f32, by=1):
        return v + by

    @cube(launch=True)
    @twice_over
    @logged
    def kernel(x: Array[f32]):
        if ABSOLUTE_POS >= len(x):
            return
        x[ABSOLUTE_POS] = successor(x[ABSOLUTE_POS], by=2)

    assert run(client, kernel, floats(0, 1), dim=3)[0].tolist() == [1860, 2760]


def test_a_wrapper_that_a_kernel_cannot_run_is_refused():
    calls = []

    def counted(function):
        @functools.wraps(function)
        def wrapper(*args):
            calls.append(1)
            function(*args)

        return wrapper

    @cube(launch=True)
    @counted
    def kernel(x: Array[f32]):
        x[0] = 1

    with pytest.raises(CompileError, match="cannot change a comptime list"):
        lowered(kernel)
