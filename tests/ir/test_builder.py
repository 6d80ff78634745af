"""The builder, and the printer and verifier on what it builds."""

import pytest

from cubepy.ir.builder import Builder
from cubepy.ir.facts import Slot
from cubepy.ir.nodes import FALSE, TRUE, Buffer, Function, Region, const
from cubepy.ir.printer import print_function
from cubepy.ir.types import BOOL, f32, i32, i64
from cubepy.ir.verifier import InvalidIR, verify


@pytest.fixture
def b():
    return Builder()


def scalars(b, *types):
    return [b.param(Slot("scalar", dtype, n)) for n, dtype in enumerate(types)]


def names(b):
    return [op.name for op in b.region.walk() if op.name != "param"]


def test_equal_expressions_are_one_value(b):
    x, y = scalars(b, i32, i32)
    assert b.op("add", x, y) is b.op("add", y, x)
    assert b.op("sub", x, y) is not b.op("sub", y, x)


def test_the_two_zeros_are_different_constants():
    assert const(f32, 0.0) is const(f32, 0) is not const(f32, -0.0)


def test_a_value_of_one_arm_is_not_reused_after_it(b):
    condition, x = scalars(b, BOOL, f32)
    (inside,) = b.if_(condition, lambda: [b.op("sqrt", x)], lambda: [x])
    b.region.yields = [inside, b.op("sqrt", x)]
    assert names(b) == ["if", "sqrt", "sqrt"]
    verify(Function("f", b.region))


def test_an_arm_knows_its_condition_and_nothing_after_it_does(b):
    x, y = scalars(b, i32, i32)
    less, seen = b.op("lt", x, y), []

    def arm():
        seen.append((b.op("lt", x, y), b.op("le", y, x)))

    b.if_(less, arm, arm)
    assert seen == [(TRUE, FALSE), (FALSE, TRUE)]
    assert b.op("lt", x, y) is less


def test_a_false_float_comparison_does_not_make_its_opposite_true(b):
    x, y = scalars(b, f32, f32)
    b.assume(b.op("lt", x, y), False)
    assert b.op("le", y, x) is not TRUE


def test_cheap_arms_become_selects_but_loads_stay_guarded(b):
    condition, x = scalars(b, BOOL, i32)
    b.if_(condition, lambda: [b.op("add", x, 1)], lambda: [x])
    assert names(b) == ["add", "select"]
    b.if_(condition, lambda: [b.load(Buffer("x", "global", i32), i32, x)], lambda: [x])
    assert names(b)[2:] == ["if", "load"]


@pytest.mark.parametrize("invariant", [False, True])
def test_loads_are_shared_only_where_nothing_writes(b, invariant):
    buffer, index = Buffer("x", "global", i32, invariant=invariant), const(i32, 0)
    assert (b.load(buffer, i32, index) is b.load(buffer, i32, index)) == invariant


@pytest.mark.parametrize(("trips", "expected"), [(-2, 5), (0, 5), (1, 15)])
def test_a_loop_of_at_most_one_trip_is_not_a_loop(b, trips, expected):
    (result,) = b.loop(
        const(i64, trips), [const(i32, 5)], lambda _, x: [TRUE, b.op("mul", x[0], 3)]
    )
    assert result is const(i32, expected)


def summing():
    b, out = Builder(), Buffer("out", "global", i64, written=True, alignment=8)
    (count,) = scalars(b, i64)
    (total,) = b.loop(count, [const(i64, 0)], lambda n, x: [TRUE, b.op("add", x[0], n)])
    b.store(out, const(i32, 0), total)
    return Function("summing", b.region, buffers=[out])


def test_printing():
    assert print_function(summing()).splitlines()[1:] == [
        "  @out: global i64[] written align=8",
        "  %0: i64 = param slot=scalar of #0",
        "  %1: i64 = loop %0, 0:i64 with %2: i64, %3: i64:",
        "    %4: i64 = add %2, %3",
        "    yield true, %4",
        "  store @out, 0:i32, true, %1",
    ]
    assert print_function(summing()) == print_function(summing())


def _escape(loop, store):
    store.args[2] = loop.regions[0].yields[1]


def _mix_types(loop, store):
    loop.regions[0].ops[0].args[1] = const(i32, 1)


def _yield_too_few(loop, store):
    loop.regions[0].yields.pop()


def _index_by_a_float(loop, store):
    store.args[0] = const(f32, 0)


def _lose_the_body(loop, store):
    loop.regions = [Region()]


def _define_twice(loop, store):
    loop.regions[0].ops *= 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_escape, "store: operand 2 is not defined"),
        (_mix_types, "add: expected T T -> T"),
        (_yield_too_few, "loop: expected regions"),
        (_index_by_a_float, "store: expected index"),
        (_lose_the_body, "loop: expected regions"),
        (_define_twice, "defined twice"),
    ],
)
def test_the_verifier_names_what_is_wrong(damage, message):
    verify(function := summing())
    damage(*function.body.ops[1:])
    with pytest.raises(InvalidIR, match=message):
        verify(function)
