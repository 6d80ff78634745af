"""Matrices and a unit's own arrays, against NumPy's run of the same function."""

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    Array,
    CompileError,
    F,
    Matrix,
    Tensor,
    Vector,
    atomic_add,
    cube,
    f32,
    f64,
    i32,
    struct,
    u8,
    vector,
)
from cubepy.compiler import Options, driver
from cubepy.launch.export import export_request, export_target
from cubepy.transforms.dead_code import simplify
from tests.frontend.tools import agrees, define, lowered
from tests.tools import python

mat2, mat3, mat23 = Matrix[f32, 2, 2], Matrix[f32, 3, 3], Matrix[f32, 2, 3]
vec3, vec4 = Vector[f32, 3], Vector[f32, 4]
GRAVITY = np.array([0, -8, 0.5], np.float32)
ROWS = [(0, 1, 5), (2, 0, -3), (1, 1, 7), (2, 2, 4)]  # two indexes below 3, and a number


def products(i, j, x):
    m, v = np.array([[x, 1, i], [j, 2, x]]), np.array([i, j, x])
    stack = np.array([m, 2 * m]) @ m.T
    return (
        *(m @ v),
        *(v[:2] @ m),
        *(m.T @ m).ravel(),
        *stack.flat,
        *np.outer(v, m[0]).flat,
        *np.cross(v, m[1]),
        np.trace(m),
        m.trace(1),
        v @ v,
        *np.dot(m, m.T).flat,
        *np.linalg.matrix_power(m[:, :2], 3).flat,
    )


def constructors(i, j, x):
    v = np.array([i, j, x])
    made = [np.zeros(2), np.ones((1, 2), int) * x, np.full((2, 2), x), np.full((2, 3), v)]
    made += [np.eye(2, 3) * x, np.diag(v), np.diag(v, -1), np.diag(np.outer(v, v)), np.copy(v)]
    made += [np.zeros_like(v), np.ones_like(v, f32), np.full_like(v, x), np.asarray([v, v], f32)]
    return [item for array in made for item in array.flat]


def rearrangements(i, j, x):
    m = np.arange(6).reshape(2, 3) * x + i
    made = [m.T, m[::-1, 1:], m[:, None], m[..., 1], m[[1, 0]], m[[0, 1], [2, 0]], m.flatten()]
    made += [np.roll(m, 1), np.flip(m), np.tile(m[0], 2), np.tril(m), np.triu(m, 1), m.mT]
    made += [np.stack([m, m], 1), np.concatenate((m[0], [j])), np.vstack([m, m[0]])]
    made += [np.block([[m, m]]), np.append(m[0], x), np.diff(m), np.cumsum(m, 1), m - m[0]]
    made += [np.sort(m % 5), np.sort(m % 5, 0), np.argsort(m[1] % 7), m * [[1], [j]]]
    return [item for array in made for item in array.flat]


def views_share_elements(i, j, x):
    m = np.zeros((3, 3))
    row, column, flipped = m[1], m[:, 2], m.T
    row += x
    column[0] = i
    flipped[0][2] = j
    for line in m:
        line *= 2
    m.reshape(-1)[4] -= 1
    halves = np.split(still := np.zeros(2), 2)
    still.real[0] = x
    m[2, 0] = halves[0][0]
    m[0], m[1] = m[1], m[0]  # both rows end up the same in NumPy
    return (*m.flat, *row, *column, *flipped[0])


def run_time_indexes(i, j, x):
    m = np.arange(9.0).reshape(3, 3)
    row = m[i]
    m[i, j] = x
    m[j][i] += 100
    m[:, j] *= 2
    row[0] = -1
    m[[i, j]] = m[[j, i]]
    m[m > 50] = 50
    m[m[:, 0] < 1] -= 3
    return (*m.flat, *row, m[j, i], *m[:, i], *m[np.array([i, j]), 1])


def overlaps(i, j, x):
    a = np.arange(5) * x
    a[1:] = a[:-1]
    a += a[::-1]
    m = np.array([[i, j], [x, 1]])
    m += m.T
    m[...] = m.T
    m @= m
    return (*a, *m.flat)


def in_place(i, j, x):
    def add_to(total, term):
        for n in range(3):
            total += term * n

    f = np.zeros(3)
    same = f
    for n in range(i + 1):
        f += np.array([n, j, x])
        if n == j:
            f[0] = 10
    add_to(f, x)
    g = GRAVITY.copy()
    g += f
    return (*same, *g)


def carried(i, j, x):
    m, total = np.eye(2), 0
    for n in range(i + j):
        m = m @ np.array([[1, n], [x, 0]]) if n != 1 else m.T
        total = total + m
    return (*m.flat, *(total + np.zeros((2, 2))).flat)


def in_memory(i, j, x):
    counts, large, grid = np.zeros(40, i32), np.ones(1000), np.empty((5, 6), int)
    alias = counts
    for n in range(30):
        counts[(n * (i + 1) + j) % 40] += n
        grid[n // 6, n % 6] = n * x
    large[i * 300] = x
    head = large[:2]
    head[1] = 9
    wide = np.zeros((20, 20))
    wide[i] += x
    large[1] += wide[1, 5]
    return (*[alias[n] for n in range(8)], large[0], large[1], large[600], grid[i, j])


def more_products(i, j, x):
    m = np.array([[x, 1], [j, i]])
    made = [np.einsum("ij,kj->ik", m, m), np.kron(m, m[0]), np.tensordot(m, m, 1), np.inner(m, m)]
    made += [np.linalg.multi_dot([m, m, m.T]), (m > 0) @ (m > 1), np.pad(m, 1), np.median(m, 0)]
    return (*[item for array in made for item in array.flat], *np.cumprod(m), np.vdot(m, m))


def rebound_in_a_loop(i, j, x):
    a = np.zeros(20)
    for n in range(i + 2):
        a[n + j] += x
        a = a + np.roll(a, 1)
    return tuple(a)


def still_comptime(i, j, x):
    weights = np.exp(-np.arange(12.0))
    weights /= weights.sum()
    order = np.array([3, 1, 2])
    order.sort()
    table = np.linalg.eigvals(np.diag(order)).real
    return weights[i + 8] > weights[11], table[j], len(np.zeros(order[2])), *order.cumsum()


def keeps_its_type(i, j, x):
    a, b, small = np.array([200, 200]), np.zeros(2, u8), np.array([100 + i, 100], u8)
    a += small
    c = np.array([200, 200])
    c[0] += small[0]
    b += small * u8(3)
    wide = np.zeros(1, f64)
    wide += 2.0**30
    wide += f32(x)
    return (*a, *b, c[0], wide[0] - 2.0**30)


def typed_constructors(i, j, x):
    v = vec3(i, j, x)
    made = [vec4(v, 1), vec4(x, v[:2], 2), mat2(1, i, j, x), mat23(v, 2 * v), mat2(x)]
    made += [mat2([[i, j], [x, 0]]), mat3(np.outer(v, v)), mat2((i, j), (x, x))]
    return [item for array in made for item in array.flat]


CASES = [products, constructors, rearrangements, views_share_elements, run_time_indexes, overlaps]
CASES += [in_place, carried, in_memory, rebound_in_a_loop, still_comptime, keeps_its_type]
CASES += [more_products, typed_constructors]


@pytest.mark.parametrize("function", CASES)
def test_arrays_follow_numpy(function):
    agrees(cubepy.client("debug"), function, ROWS, result=np.float64)


def short_histogram(i, j, x):
    counts = np.zeros(20, i32)
    counts[5 * i + j] += x
    counts[i + 1 :] = counts[i:-1]
    return counts[5 * i + j + 1], counts[0]


@pytest.mark.parametrize("function", [run_time_indexes, short_histogram])
def test_run_time_indexes_on_each_client(client, function):
    agrees(client, function, ROWS, result=np.float32)


def test_a_global_array_is_copied_for_the_unit(client):
    @cube(launch=True)
    def forces(d: Array[vec3], out: Array[vec3]):
        f = GRAVITY
        for n in range(ABSOLUTE_POS):
            f += d[n]
        f[0] = 1
        out[ABSOLUTE_POS] = f + GRAVITY

    d, out = np.arange(9, dtype=f32).reshape(3, 3), np.zeros((3, 3), f32)
    forces.forall(3, client=client)(d, out)
    right = np.cumsum(d, 0) - d + 2 * GRAVITY
    right[:, 0] = 1
    np.testing.assert_array_equal(out, right)
    assert GRAVITY.tolist() == [0, -8, 0.5]


@struct
class Particle:
    mass: f32
    strain: mat23


def test_matrices_as_items_fields_and_parameters(client):
    @cube(launch=True)
    def kernel(
        a: Array[mat23], b: Tensor[Matrix[F, 3, 2]], p: Array[Particle], t: Tensor, by: mat2
    ):
        i = ABSOLUTE_POS
        p[i].strain = by @ a[i] + b[i].T + mat23(t[i])
        p[i].strain[1][i] *= p[i].mass
        a[i][0] += 1
        a[i][:, i] = 0

    rng = np.random.default_rng(0)
    a, b, t = (rng.integers(9, size=(3, *s)).astype(f32) for s in [(2, 3), (3, 2), (2, 3)])
    p, by, units = np.zeros(3, Particle), mat2(1, 2, 3, 4), np.arange(3)
    p["mass"] = 2
    strain, changed = by @ a + b.mT + t, a.copy()
    strain[units, 1, units] *= 2
    changed[:, 0] += 1
    changed[units, :, units] = 0
    kernel.forall(3, client=client)(a, b, p, t, by)
    np.testing.assert_array_equal(p["strain"], strain)
    np.testing.assert_array_equal(a, changed)
    assert np.zeros(3, mat23).shape == (3, 2, 3) and p.itemsize == 28


def test_updates_of_a_shared_matrix_are_not_lost(client):
    @cube(launch=True)
    def kernel(sums: Array[mat2], grid: Tensor[f32]):
        i = ABSOLUTE_POS
        sums[0] += np.array([1, i])
        sums[1][i % 2] += 1
        sums[2][1, i % 2] -= 2
        sums[3].T[0] += (1, 2)
        atomic_add(sums, 4, np.eye(2))
        cell = vector(i % 2, 1)
        grid[cell] += 1
        atomic_add(grid, cell - vector(0, 1), 2)

    sums, grid = np.zeros(5, mat2), np.zeros((2, 2), f32)
    kernel.forall(100, client=client)(sums, grid)
    right = [[100, 4950] * 2, [50] * 4, [0, 0, -100, -100], [100, 0, 200, 0], [100, 0, 0, 100]]
    assert sums.reshape(5, 4).tolist() == right
    assert grid.tolist() == [[100, 50], [100, 50]]


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        (Array[mat23], np.zeros((4, 3, 2)), "holds matrices of 2x3, but has shape"),
        (Array[mat3], np.zeros(10), "holds matrices of 3x3, but has shape"),
        (Tensor[mat2], np.zeros((4, 3, 2)), "holds matrices of 2x2, but has shape"),
        (Tensor[mat2], np.zeros((4, 2, 3), f32)[..., :2], "last two axes must be contiguous"),
        (mat2, np.zeros((3, 2)), "a sequence of 2 rows"),
        (mat2, np.zeros(2), "a sequence of 2 numbers"),
    ],
)
def test_an_argument_of_another_shape_is_refused(declared, given, message):
    kernel = define("@cube(launch=True)\ndef kernel(m: T): pass", T=declared)["kernel"]
    with pytest.raises((TypeError, ValueError), match=message):
        kernel.forall(1, client="debug")(given.astype(f32, copy=False))


def kernel_of(body):
    source = "@cube(launch=True)\ndef kernel(x: Array[f32], ms: Array[mat3], n: int):\n"
    source += "".join(f"    {line}\n" for line in body.split("; "))
    return define(source, mat3=mat3, GRAVITY=GRAVITY)["kernel"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("GRAVITY[0] = x[0]", "cannot change a comptime"),
        ("a = np.zeros(n)", "shape of an array must be known at compile time"),
        ("a = np.zeros(3, int); a += x[0]", "cannot store f32 in an array of int"),
        ("a = np.zeros(3); a += ms[0]", "cannot update a vector of 3"),
        ("a = np.zeros(3); a[:2] = ms[0][0]", "differ in shape"),
        ("x[0] = ms[0][3, 0]", "index 3 is out of bounds"),
        ("x[0] = ms[0][0, 0, 0]", "3 indexes are too many for a matrix of 3x3"),
        ("ms[0] = ms[0] @ ms[0][:2]", "cannot be used on a matrix of 3x3 and a matrix of 2x3"),
        ("ms[0] = ms[0] + ms[0][:2]", "cannot be broadcast"),
        ("ms[0] = ms[0].ravel()", "cannot store a vector of 9"),
        ("ms[0].diagonal()[0] = 1", "read-only"),
        ("a = np.array([[n, 1], [2]])", "rows differ in shape"),
        ("m = ms[0]; m *= 2", "never read"),
        ("m = ms[0] * 2; r = m[0]; m += 1; x[0] = r[0]", "had another name"),
        ("a = np.eye(2); r = a[0] if n else a[1]; r[0] = 5; x[0] = a[0, 0]", "may share"),
        ("a = np.eye(2); r = a[0] if n else a[1]; a[0] = 5; x[0] = r[0]", "may share"),
        ("a = np.ones(2); b = a if n else a * 2; b += 1; x[0] = a[0]", "may or may not"),
        ("a = np.zeros(2, f32); b = a.view(i32); a[0] = 1; x[0] = b[0]", "may share"),
        ("a = np.ones(2) * x[0] * 1j; a.imag[0] = 1; x[0] = a[0].imag", "may share"),
        ("x[0] = ms[0][0][n > 0]", "not bool"),
        ("x[0] = np.linalg.det(ms[0][:2])", "needs a square matrix"),
        ("x[0] = np.linalg.det(x.reshape(n, n))", "must be known at compile time"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(CompileError, match=message):
        lowered(kernel_of(body))


def local_buffers(body):
    return len(lowered(kernel_of(body)).buffers_in("local"))


def test_arrays_stay_in_registers_where_their_indexes_allow():
    assert local_buffers("a = np.zeros(100); a[7] = x[0]; x[0] = (a * a)[7]") == 0
    assert local_buffers("a = np.zeros(4); a[n] = x[0]; x[0] = a[n + 1]") == 0
    assert local_buffers("a = np.arange(100.0); x[0] = a[n]") == 0
    assert local_buffers("a = np.zeros(100); a[n] = x[0]; x[0] = a[n + 1]") == 1


def test_an_index_out_of_bounds_faults(client):
    with pytest.raises(IndexError, match="axis 1 of a matrix"):
        kernel = kernel_of("ms[0][0, n] = 1")
        kernel.forall(1, client=client)(np.zeros(1, f32), np.zeros(2, mat3), 3)


def test_a_run_time_index_reads_one_element_of_an_item():
    @cube(launch=True)
    def kernel(table: Array[Vector[f32, 64]], out: Array[f32], n: int):
        row = table[0]
        for k in range(n):
            out[k] = row[k] + table[1][k]

    request = export_request(kernel, Options(), export_target("ptx", None), {}, 4, True, True)
    assert sum(op.name == "load" for op in simplify(driver.lower(request)[0]).walk()) == 2


def test_a_copy_keeps_its_value_when_a_later_trip_overwrites_the_item(client):
    @cube(launch=True)
    def kernel(table: Array[vec3], out: Array[f32]):
        row = table[0]
        for k in range(len(out)):
            out[k] = row[k]
            table[0] = 0

    out = np.zeros(3, f32)
    kernel.forall(1, client=client)(vec3(1, 2, 3), out)
    assert out.tolist() == [1, 2, 3]


@pytest.mark.only("wgpu")
def test_an_export_takes_matrices(client, tmp_path):
    (source := tmp_path / "turns.py").write_text(
        "from cubepy import *\n"
        "mat = Matrix[f32, 2, 3]\n"
        "@struct\n"
        "class Item:\n"
        "    m: mat\n"
        "@cube(launch=True)\n"
        "def turn(a: Array[mat], b: Tensor[mat], c: Array[Item], by: mat = mat(2)):\n"
        "    a[ABSOLUTE_POS] = b[ABSOLUTE_POS] * by + c[ABSOLUTE_POS].m\n"
    )
    options = ["--target", "spirv", "--checked", "--spec", "b.ndim=3", "-o", tmp_path / "out"]
    done = python("-m", "cubepy", "export", source, *options)
    assert done.returncode == 0, done.stderr
    a, b = np.zeros(2, mat23), np.arange(12, dtype=f32).reshape(2, 2, 3)
    c = np.ones(2, [("m", f32, (2, 3))])
    cubepy.load(tmp_path / "out").turn.forall(2, client=client)(a, b, c)
    np.testing.assert_array_equal(a, 2 * b + 1)
