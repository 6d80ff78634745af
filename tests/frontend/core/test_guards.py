"""A launch sees what a kernel reads at compile time as it is at that launch."""

import array
import collections
import dataclasses
import functools
import random
import types
import typing

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, CompileError, Comptime, cube, i32, struct
from cubepy.launch import dispatch
from tests.frontend.tools import define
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
    compiled, plain = [], dispatch.Compilation
    monkeypatch.setattr(dispatch, "Compilation", lambda r: compiled.append(r) or plain(r))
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


def reading(expression, **names):
    return define(
        "@cube\ndef first(w=W): return w[0]\n"
        "@cube\ndef named(*, w=W): return w[0]\n"
        "class Row(typing.NamedTuple):\n    w: object = W\n"
        "bound, plain = functools.partial(first, w=W), lambda: int(W[0])\n"
        "@cube(launch=True)\n"
        f"def kernel(out: Array[i32]):\n    out[0] = {expression}\n",
        typing=typing,
        **{"W": None} | names,
    )["kernel"]


@pytest.mark.parametrize("make", [list, np.array, Wrapped])
@pytest.mark.parametrize("expression", ["first()", "named()", "bound()", "Row().w[0]", "ALL[0][0]"])
def test_a_container_that_is_reached_by_no_name(expression, make):
    items = make([1, 2])
    kernel = reading(expression, W=items, ALL=[items])
    assert value_of(kernel) == 1
    items[0] = 7
    assert value_of(kernel) == 7


def test_the_object_of_a_bound_built_in_method():
    table = {"n": 1}
    kernel = reading("get('n')", get=table.get)
    assert value_of(kernel) == 1
    table["n"] = 7
    assert value_of(kernel) == 7


@pytest.mark.parametrize(
    "expression",
    [
        "getattr(W, 'size')",
        "dataclasses.astuple(W)[0]",
        "operator.attrgetter('size')(W)",
        "dataclasses.replace(W).size",
        "whole(W)",
        "7 if W == SEVEN else 1",
    ],
)
def test_attributes_that_no_code_names(expression):
    inner = Inner()
    kernel = reading(expression, W=inner, SEVEN=Inner(7), whole=lambda x: dataclasses.astuple(x)[0])
    assert value_of(kernel) == 1
    inner.size = 7
    assert value_of(kernel) == 7


@pytest.mark.parametrize(("size", "step"), [(4, 1), (8, 2), (30_000, 1), (30_000, 2)])
@pytest.mark.parametrize("expression", ["W[out[0]]", "first()", "ALL[0][0]"])
def test_a_read_only_table_that_is_made_writable(expression, size, step):
    whole = np.ones(size, np.int32)
    whole.flags.writeable = False
    table = whole[::step] if step > 1 else whole
    kernel = reading(expression, W=table, ALL=(table,))
    assert value_of(kernel) == 1
    whole.flags.writeable = True
    whole[0] = 7
    whole.flags.writeable = size > 100
    assert value_of(kernel) == 7
    whole.flags.writeable = True
    whole[0] = 9
    whole.flags.writeable = False
    assert value_of(kernel) == 9


@pytest.mark.parametrize(
    ("expression", "name", "wrap"),
    [
        ("Own(out[0]).get()", "get", lambda f: f),
        ("Own(out[0]).inherited()", "inherited", lambda f: f),
        ("Own(out[0]).area", "area", property),
        ("Own(out[0]).unit(0)", "unit", staticmethod),
        ("Own(out[0]).made()", "made", classmethod),
        ("-Own(out[0])", "__neg__", lambda f: f),
        ("Own(out[0])()", "__call__", lambda f: f),
        ("ONE.get()", "get", lambda f: f),
    ],
)
def test_a_structs_method_that_is_reassigned(expression, name, wrap):
    class Base:
        def inherited(self):
            return 1

    @struct
    class Own(Base):
        n: i32

        def get(self):
            return 1

        __neg__ = __call__ = get
        area, unit, made = property(get), staticmethod(get), classmethod(get)

    def other(self):
        return 7 + ABSOLUTE_POS

    kernel = reading(expression, Own=Own, ONE=Own(1))
    assert value_of(kernel) == 1
    setattr(Own, name, wrap(other))
    assert value_of(kernel) == 7


def test_a_struct_that_is_defined_again_is_refused_as_a_tensors_item():
    body = "@struct\nclass Body:\n    n: i32\n    def get(self): return {}\n"
    kernel = "@cube(launch=True)\ndef kernel(out: Array[i32], x: Array[Body]): out[0] = x[0].get()"
    names = define(body.format(1) + kernel)
    assert value_of(names["kernel"], np.zeros(1, names["Body"])) == 1
    names["Body"] = define(body.format(2))["Body"]
    with pytest.raises(CompileError, match="defined again"):
        value_of(names["kernel"], np.zeros(1, names["Body"]))


def test_an_argument_whose_class_overrides_a_method_is_refused():
    @struct
    class Shape:
        n: i32

        def area(self):
            return self.n

    class Named(Shape):
        def __repr__(self):
            return "a shape"

    class Square(Shape):
        def area(self):
            return self.n**2

    @cube(launch=True)
    def kernel(out: Array[i32], shape: Shape):
        out[0] = shape.area()

    assert value_of(kernel, Named(3)) == 3
    with pytest.raises(TypeError, match="Square has its own `area`"):
        value_of(kernel, Square(3))


@pytest.fixture(params=["cubepy", "torch"])
def tensor(request):
    if request.param == "torch":
        return pytest.importorskip("torch").ones(1, dtype=pytest.importorskip("torch").int32)
    return cubepy.client("debug").ones(1, i32)


@pytest.mark.parametrize(
    "expression",
    ["int(W)", "W.item()", "W.tolist()[0]", "W[0]", "1 if W else 0", "W > 0", "np.asarray(W)[0]"]
    + ["[int(v) for v in W][0]", "len(f'{W}')"],
)
def test_the_items_of_a_global_tensor_are_refused(tensor, expression):
    with pytest.raises(CompileError, match="would miss later changes") as caught:
        value_of(reading(expression, W=tensor))
    assert "pass it as an argument" in caught.value.hint


@pytest.mark.parametrize("expression", ["plain()", "comptime(W.item())", "number(W)"])
def test_a_tensor_that_python_reads_at_compile_time(tensor, expression):
    kernel = reading(expression, W=tensor, number=lambda t: t.item())
    assert value_of(kernel) == 1
    cube(launch=True)(add_six)[1, 1](tensor)
    assert value_of(kernel) == 7


def add_six(x: Array[i32]):
    x[0] += 6


def test_a_tensors_shape_is_comptime(tensor):
    kernel = reading("W.shape[0] + len(W) + rank(W)", W=tensor, rank=lambda t: t.ndim)
    assert value_of(kernel) == 3
    assert kernel._dispatcher.specialisations()[0].guards.changed() is None
    cube(launch=True)(add_six)[1, 1](tensor)
    assert kernel._dispatcher.specialisations()[0].guards.changed() is None


def test_a_plain_function_that_draws_random_numbers_is_refused():
    generator = np.random.default_rng(0)
    for draw in [
        lambda: random.randrange(9),
        lambda: np.random.randint(9),
        lambda: generator.integers(9),
    ]:
        with pytest.raises(CompileError, match="draws random numbers once"):
            value_of(calling(draw))

    def seeded():
        return np.random.default_rng(0).integers(9)

    assert value_of(calling(seeded)) == seeded()
