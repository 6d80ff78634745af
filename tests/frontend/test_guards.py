"""A launch sees what a kernel reads at compile time as it is at that launch."""

import array
import collections
import dataclasses
import functools
import types

import numpy as np
import pytest

import cubepy
from cubepy import Array, Comptime, cube, i32
from cubepy.launch import dispatch
from tests.tools import ints, run

GAIN = 3


def value_of(kernel, *args):
    return run(cubepy.client("debug"), kernel, ints(0), *args)[0][0]


def calling(function):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        out[0] = function()

    return kernel


def indexing(items):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        out[0] = items[0]

    return kernel


def test_a_global(client, monkeypatch):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        x[0] *= GAIN

    assert run(client, kernel, ints(7))[0][0] == 21
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert run(client, kernel, ints(7))[0][0] == 35


def test_a_closure_variable_and_a_helper_that_is_replaced():
    step, helper = 1, cube(lambda v: v * 2)

    @cube(launch=True)
    def kernel(out: Array[i32]):
        out[0] = helper(9) + step

    assert value_of(kernel) == 19
    step = 2
    assert value_of(kernel) == 20
    helper = cube(lambda v: v - 2)
    assert value_of(kernel) == 9


def test_a_global_that_comes_to_hide_a_built_in(monkeypatch):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        out[0] = abs(-4)

    assert value_of(kernel) == 4
    monkeypatch.setitem(globals(), "abs", lambda v: 9)
    assert value_of(kernel) == 9


class Wrapped:
    def __init__(self, items):
        self.items = items

    def __getitem__(self, n):
        return self.items[n]

    def __setitem__(self, n, value):
        self.items[n] = value


@pytest.mark.parametrize(
    "make",
    [list, np.array, bytearray, collections.deque, collections.UserList, Wrapped]
    + [lambda items: dict(enumerate(items)), functools.partial(array.array, "i")],
)
def test_a_container_that_changes_in_place(make):
    items = make([1, 2])
    kernels = [indexing(items), calling(lambda: items[0])]
    assert [value_of(kernel) for kernel in kernels] == [1, 1]
    items[0] = 7
    assert [value_of(kernel) for kernel in kernels] == [7, 7]


def test_a_list_that_contains_itself():
    items = [4]
    items.append(items)
    assert value_of(indexing(items)) == 4


@dataclasses.dataclass(slots=True)
class Inner:
    size: int = 1


class Settings:
    scale = 1

    def __init__(self):
        self.inner = Inner()

    @property
    def size(self):
        return self.inner.size * self.scale

    def doubled(self):
        return self.size * 2

    def __call__(self):
        return self.doubled()


@pytest.mark.parametrize(
    "route",
    [
        lambda s: s,
        lambda s: s.doubled,
        lambda s: lambda: s.size * 2,
        lambda s: lambda given=s: given.doubled(),
        lambda s: functools.partial(
            lambda holder: holder.settings(), types.SimpleNamespace(settings=s)
        ),
        lambda s: functools.partial(lambda table: table["key"][0].doubled(), {"key": [s]}),
    ],
)
def test_what_plain_python_reads_at_compile_time(route, monkeypatch):
    kernel = calling(route(settings := Settings()))
    assert value_of(kernel) == 2
    settings.inner.size = 4
    assert value_of(kernel) == 8
    monkeypatch.setattr(Settings, "scale", 10)
    assert value_of(kernel) == 80
    settings.inner = Inner(5)
    assert value_of(kernel) == 100


def test_a_global_that_a_constructor_reads(monkeypatch):
    class Tile:
        def __init__(self):
            self.width = GAIN

    kernel = calling(lambda: Tile().width)
    assert value_of(kernel) == 3
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert value_of(kernel) == 5


def test_an_attribute_of_a_comptime_argument():
    @cube(launch=True)
    def kernel(out: Array[i32], settings: Comptime[Settings]):
        out[0] = settings.size

    settings = Settings()
    assert value_of(kernel, settings) == 1
    settings.inner.size = 6
    assert value_of(kernel, settings) == 6


def test_only_a_change_of_value_compiles_again(monkeypatch):
    compiled, plain = [], dispatch.compile_kernel
    monkeypatch.setattr(dispatch, "compile_kernel", lambda r: compiled.append(r) or plain(r))
    items = [0.0]

    @cube(launch=True)
    def kernel(out: Array[i32]):
        out[0] = len(repr(items[0]))

    for item, expected in [(0.0, 3), (float("0"), 3), (-0.0, 4), (0, 1), (False, 5), (0.0, 3)]:
        items[0] = item
        assert value_of(kernel) == expected
    assert len(compiled) == 4


def test_what_plain_python_changes_itself_does_not_compile_again():
    calls, settings = [], {}

    def tile():
        calls.append(None)
        return settings.setdefault("tile", 8)

    kernel = calling(tile)
    assert [value_of(kernel) for _ in range(3)] == [8] * 3 and len(calls) == 1
    settings["tile"] = 16
    assert value_of(kernel) == 16
