import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, Comptime, cube, f32, i32, unroll
from tests.frontend.tools import agrees
from tests.tools import floats, ints, run


def test_a_divergent_while(client):
    @cube(launch=True)
    def halvings(x: Array[i32], out: Array[i32]):
        v = x[ABSOLUTE_POS]
        n = 0
        while v > 1:
            v //= 2
            n += 1
        out[ABSOLUTE_POS] = n

    assert run(client, halvings, ints(1, 2, 37), ints(9, 9, 9), dim=3)[1].tolist() == [0, 1, 5]


@cube(launch=True)
def digits(out: Array[i32], a: int, b: int, s: int):
    t = 0
    for j in range(a, b, s):
        t = t * 10 + j
    out[0] = t


@pytest.mark.parametrize(
    ("bounds", "right"), [((7, 0, -3), 741), ((2, 6, -1), 0), ((1, 6, 2), 135)]
)
def test_a_range_with_a_run_time_step(client, bounds, right):
    assert run(client, digits, ints(-1), *bounds)[0][0] == right


def test_a_step_of_zero_faults(client):
    with pytest.raises(ValueError, match="must not be zero"):
        run(client, digits, ints(-1), 0, 5, 0)


def test_a_loop_variable_outlives_its_loop(client):
    @cube(launch=True)
    def kernel(out: Array[i32], n: int):
        t = 0
        for j in range(4):
            t += j
        out[0] = j
        j = 9
        while j > 5:
            t += j
            j -= 2
        out[1] = t
        out[2] = j
        for j in range(7, n):  # noqa: B007
            pass
        for k in range(7, n):  # noqa: B007
            pass
        out[3], out[4] = j, k

    assert run(client, kernel, ints(0, 0, 0, 0, 0), 0)[0].tolist() == [3, 22, 5, 5, 7]


def test_break_and_continue(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32]):
        j = -1
        t = 0
        while True:
            j += 1
            if x[j] < 0:
                continue
            if x[j] == 0:
                break
            t += x[j]
        out[0], out[1] = t, j

    assert run(client, kernel, ints(4, -9, 6, 0, 8), ints(0, 0))[1].tolist() == [10, 3]


def test_a_return_from_inside_a_loop(client):
    @cube
    def root(v):
        r = 0
        while r < 5:
            if r * r >= v:
                return r
            r += 1
        return -1

    @cube(launch=True)
    def kernel(x: Array[i32]):
        x[ABSOLUTE_POS] = root(x[ABSOLUTE_POS])

    assert run(client, kernel, ints(0, 10, 99), dim=3)[0].tolist() == [0, 4, -1]


@pytest.mark.parametrize(("n", "right"), [(0, [3, 8, 8]), (1, [8, 3, -5]), (2, [3, 8, 5])])
def test_carried_values_swap_at_once(client, n, right):
    @cube(launch=True)
    def kernel(out: Array[i32], n: int):
        a, b, c = 3, 8, 8
        for _ in range(n):
            a, b, c = b, a, a - b
        out[0], out[1], out[2] = a, b, c

    assert run(client, kernel, ints(0, 0, 0), n)[0].tolist() == right


def test_and_and_or_skip_their_right_side(client):
    @cube
    def bump(c):
        c[0] += 1
        return True

    @cube(launch=True)
    def kernel(x: Array[i32], c: Array[i32]):
        if x[0] > 0 and bump(c):
            c[1] = 1
        if x[0] == 0 or bump(c):
            c[2] = 1

    assert run(client, kernel, ints(0), ints(0, 0, 0))[1].tolist() == [0, 0, 1]
    assert run(client, kernel, ints(1), ints(0, 0, 0))[1].tolist() == [2, 1, 1]


def test_match(client):
    @cube(launch=True)
    def kernel(s: Array[i32]):
        match s[ABSOLUTE_POS]:
            case 0:
                v = 10
            case 1 | 2:
                v = 20
            case _:
                v = 30
        s[ABSOLUTE_POS] = v

    assert run(client, kernel, ints(0, 1, 2, 3), dim=4)[0].tolist() == [10, 20, 20, 30]


def test_a_variable_that_a_path_leaves_unset_faults_where_it_is_read(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32]):
        if x[0] > 0:
            v = 1
        out[0] = v

    first = kernel.__wrapped__.__code__.co_firstlineno
    run(client, kernel, ints(1), ints(0))
    with pytest.raises(UnboundLocalError, match=f"py:{first + 4}"):
        run(client, kernel, ints(0), ints(0))


def searches(x, i):
    found = 0
    for j in range(i):
        for k in range(j, 7):
            if x[k] == j:
                break
            if x[k] < 0:
                continue
            found += x[k] * j
        else:
            found -= 1
            if found > 40:
                return found * 2
            continue
        if 2 < j < 5 and (half := found // 2) != 3:
            found = half
    else:
        found += 1000
    while found % 7:
        found += 1
        if found % 5 == 0:
            break
    else:
        found = -found
    return found


def test_nested_exits_mean_what_python_means(client):
    compiled = cube(searches)

    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32]):
        out[ABSOLUTE_POS] = compiled(x, ABSOLUTE_POS)

    x = ints(3, -1, 2, 4, -5, 1, 3)
    _, out = run(client, kernel, x, np.zeros(20, np.int32), dim=20)
    assert out.tolist() == [searches(x.tolist(), i) for i in range(20)]


def test_an_integer_start_becomes_the_float_that_it_meets(client):
    @cube(launch=True)
    def kernel(x: Array[f32], out: Array[f32]):
        acc = 0
        for v in x:
            acc += v
        out[0] = acc

    assert run(client, kernel, floats(0.5, 0.25), floats(0))[1][0] == 0.75


def test_many_exits_from_an_unrolled_loop(client):
    @cube(launch=True)
    def kernel(x: Array[i32], n: Comptime[int]):
        total = 0
        for j in unroll(range(n)):
            if x[ABSOLUTE_POS] == j:
                break
            if j % 3 == x[ABSOLUTE_POS] % 3:
                continue
            total += j
        x[ABSOLUTE_POS] = total

    right = [sum(j for j in range(min(v, 20)) if j % 3 != v % 3) for v in range(35)]
    assert run(client, kernel, np.arange(35, dtype=np.int32), 20, dim=35)[0].tolist() == right


def test_ranges_whose_bounds_are_far_apart(client):
    def trips(n):
        def first_few(items):
            count = 0
            for _ in items:
                if (count := count + 1) == 3:
                    break
            return count

        return [first_few(r) for r in (range(5, n), range(n, -5, -1), range(0, n, 4))]

    agrees(client, trips, [-(2**63) + 1, -(2**63), 2**63 - 9, 6, 0], np.int64)


def test_fields_and_nonlocals_are_carried_by_loops(client):
    def carried(a, b):
        items, total = [a, b], a

        def add(v):
            nonlocal total
            total += v

        for j in range(b):
            for k in range(j):
                items[0] += items[1]
                if k > a:
                    items[1] = -items[1]
                    continue
                add(items[0])
        return *items, total

    agrees(client, carried, [(0, 0), (1, 5), (3, 4), (-1, 6)])


def test_patterns_guards_and_assignment_expressions(client):
    def matched(a, b):
        found = -1
        match a, b:
            case (0, 0):
                found = 1
            case (1 | 2, _) if (half := b // 2) > 1:
                found = half
            case (first, 4):
                found = first * 100
        match a:
            case -1 | 3 as which:
                kind = which
            case other if other > b:
                kind = 50
            case _:
                kind = 60
        steps: int = 0
        while (a := a + 1) < b or (b := b - 3) > 0:
            steps += 1
        return found, kind, steps, a, b

    agrees(client, matched, [(0, 0), (1, 9), (2, 1), (3, 4), (-1, 7), (8, 2)])
