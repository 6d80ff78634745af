"""Complex numbers, against NumPy and `cmath`."""

import cmath
import copy
import itertools
import math

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    UNIT_POS,
    Array,
    Matrix,
    N,
    Tensor,
    Vector,
    atomic_add,
    c64,
    c128,
    cube,
    f16,
    f32,
    i32,
    length,
    plane_shuffle_xor,
    plane_sum,
    shared,
    struct,
    sync_cube,
    unroll,
)
from tests.frontend.tools import define, lowered
from tests.tools import python, run

BOTH = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
# For what is slow to compile.
NARROW = pytest.mark.parametrize(
    "dtype", [np.complex64, pytest.param(np.complex128, marks=pytest.mark.large)]
)
UFUNCS = (np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sqrt, np.sign)
UFUNCS += (np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh)
UFUNCS += (np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh)


def random(n, dtype=np.complex64, seed=0):
    return np.random.default_rng(seed).normal(size=(n, 2)).view(complex)[:, 0].astype(dtype)


def grid(sizes, dtype):
    signed = [sign * size for size in sizes for sign in (1, -1)]
    return np.array([complex(x, y) for x, y in itertools.product(signed, signed)], dtype)


def on_items(client, function, *columns):
    """What a function of numbers gives in a kernel, and what NumPy gives in 128 bits."""
    compiled, dtype = cube(function), columns[0].dtype

    @cube(launch=True)
    def each(x: Tensor, out: Tensor):
        results = compiled(*[x[k, ABSOLUTE_POS] for k in range(len(columns))])
        for k in unroll(range(len(results))):
            out[k, ABSOLUTE_POS] = results[k]

    with np.errstate(all="ignore"):
        wide = (column.astype(complex) for column in columns)
        right = np.array([function(*row) for row in zip(*wide, strict=True)], complex).T
        right = right.astype(dtype, order="C")
    found = np.zeros_like(right)
    each.forall(len(columns[0]), client=client)(np.array(columns), found)
    return found, right


def assert_close(found, right, ulps, inputs):
    """Within so many ulps of the result's larger part. Other values must be the same."""
    limits = np.finfo(right.dtype)
    size = np.fmax(*(np.nan_to_num(abs(x), posinf=0) for x in (right.real, right.imag)))
    with np.errstate(all="ignore"):
        close = np.ones(right.shape, bool)
        for a, b in ((found.real, right.real), (found.imag, right.imag)):
            near = abs(a - b) <= ulps * limits.eps * size + limits.tiny
            close &= near | (a == b) | (np.isnan(a) & np.isnan(b))
    wrong = [(k, inputs[n], found[k, n], right[k, n]) for k, n in np.argwhere(~close)]
    assert not wrong, "\n".join(map(str, wrong[:200]))


def operators(z, w):
    return (
        *(z + w, z - w, z * w, z / w, -z, +z, 2 - z, 1j * z, z / 3, 2.5 / z, z * w.real),
        *(z**2, z**3, z**-2, z**0, z**0.5, z**w, 2**z, z ** int(w.real * 3), pow(z, 5)),
        *(
            z.conjugate(),
            np.conj(z),
            z.real,
            np.imag(z),
            abs(z),
            np.angle(z),
            np.angle(z, deg=True),
        ),
        *(complex(z.imag, w.real), complex(z, w), np.square(z), np.reciprocal(z), np.rint(z * 9)),
        *(np.round(z * 9, 1), z or 1, (z - z) or 5j, np.iscomplexobj(z), np.iscomplexobj(z.imag)),
        *(z == w, z != z, z == z.real, bool(z), np.isclose(z, z * (1 + 1e-6)), np.iscomplex(z)),
        *(z if z.real > 0 else 1.5, np.where(w.real > 0, z, 2j), sum([z, w, 1]), np.multiply(z, w)),
        *(cmath.exp(z), cmath.sqrt(z.real), cmath.log(z, 2 + w), cmath.rect(*cmath.polar(z))),
        *(
            cmath.phase(z),
            cmath.isfinite(z),
            cmath.isclose(z, w),
            cmath.exp(-2j * math.pi * z.real),
        ),
    )


def check_operators(client, dtype):
    z, w = random(64, dtype), random(64, dtype, 1)
    assert_close(*on_items(client, operators, z, w), 24, list(zip(z, w, strict=True)))


def ufuncs(z):
    return [function(z) for function in UFUNCS]


def check_functions(client, dtype):
    limits = np.finfo(dtype)
    sizes = [0, 1e-20, 1e-4, 0.3, 0.7, 1, 1 + limits.eps, 2, 30, 1e5]
    z = np.concatenate([grid(sizes, dtype), random(200, dtype)])
    found, right = on_items(client, ufuncs, z)
    with np.errstate(all="ignore"):
        # NumPy's `log1p` loses the real part of a tiny number, and its `exp2` that of a large one.
        right[6] = np.where(abs(z) < 1e-3, z - z**2 / 2 + z**3 / 3 - z**4 / 4, right[6])
    found[1:3, abs(z) > 5] = right[1:3, abs(z) > 5]
    assert_close(found, right, 8, z)


@pytest.mark.only("debug", "cuda")
@BOTH
def test_operators_functions_and_branch_cuts(client, dtype):
    check_operators(client, dtype)
    check_functions(client, dtype)


@pytest.mark.large
@pytest.mark.without("debug", "cuda")
@BOTH
def test_operators_and_functions_on_other_clients(client, dtype):
    check_operators(client, dtype)
    check_functions(client, dtype)


@pytest.mark.only("debug", "cuda")
@BOTH
def test_the_ends_of_the_range(client, dtype):
    def functions(z):
        inverses = np.arcsinh(z), np.arccos(z), np.arctanh(z), np.arccosh(z)
        return abs(z), np.sqrt(z), np.log(z), *inverses

    limits = np.finfo(dtype)
    z = grid(
        [0, limits.smallest_subnormal, limits.tiny, 1, limits.max / 3, limits.max, np.inf], dtype
    )
    assert_close(*on_items(client, functions, z), 8, z)
    edge = math.log(limits.max) + 0.25
    z = np.array(
        [complex(x, y) for x in (edge, -edge, np.inf, -np.inf) for y in (0, 0.8, -2)], dtype
    )
    found, right = on_items(client, lambda z: (np.exp(z), np.sinh(z), np.cosh(z), np.tanh(z)), z)
    assert_close(found, right, 8, z)


@pytest.mark.only("debug", "cuda")
def test_infinite_and_nan_parts(client):
    functions = [f for f in UFUNCS if f not in (np.exp2, np.expm1)]  # C has no rule for those two
    z = grid([0, 1, np.inf, np.nan], np.complex64)
    found, right = on_items(client, lambda z: [f(z) for f in functions], z)
    for parts in (found.view(np.float32), right.view(np.float32)):
        parts[np.isinf(parts)] = np.inf  # C leaves the signs of some open
    assert_close(found, right, 8, z)


@NARROW
def test_division_neither_overflows_nor_underflows(client, dtype):
    limits = np.finfo(dtype)
    units = np.array([1 + 1j, 1 - 0.5j, -0.25 + 1j, 1, -1j])
    z, w = (np.array(column) for column in zip(*itertools.product(units, units), strict=True))
    scales = [float(limits.max), float(limits.max) ** 0.6, float(limits.tiny) * 4]
    pairs = [(z * s, w * s) for s in scales] + [(z * scales[0] / 8, w), (z, w * scales[2] * 4)]
    tops, bottoms = (np.concatenate(column).astype(dtype) for column in zip(*pairs, strict=True))
    found, _ = on_items(client, lambda a, b: [a / b], tops, bottoms)
    right = np.concatenate([z / w] * 3 + [z / w * (scales[0] / 8), z / w / (scales[2] * 4)])
    assert_close(found, right[None].astype(dtype), 4, tops)
    z, zeros = np.array([1 - 2j, 3, 0], dtype), np.zeros(3, dtype)
    assert_close(*on_items(client, lambda a, b: [a / b, a / b.real], z, zeros), 0, z)


@pytest.mark.only("debug", "cuda")
def test_a_real_operand_has_a_positive_zero(client):
    z = np.array([4, complex(4, -0.0)], np.complex64)
    found, right = on_items(client, lambda z: [np.sqrt(1 - z), np.sqrt(-1 * z), np.sqrt(-z)], z)
    assert_close(found, right, 2, z)


@struct
class Wave:
    count: i32
    amplitude: c64
    pair: Vector[c64, 2]


TWIDDLES = np.exp(-2j * np.pi * np.arange(4) / 4)


def test_arguments_fields_vectors_and_tables(client):
    @cube(launch=True)
    def kernel(waves: Array[Wave], x: Tensor[N], gain: N, shift: complex, wide: c64, first: Wave):
        i = ABSOLUTE_POS
        wave = waves[i]
        wave.amplitude *= gain
        waves[i].pair = wave.pair.conj() * first.amplitude + first.pair
        total, last = 0, 1j
        for j in range(wave.count):
            total += x[i, j] * TWIDDLES[j]
            last = x[i, j].real
        x[i, 0] = total + shift + wide + last + length(copy.copy(first.pair))

    waves, x = np.zeros(4, Wave), random(32).reshape(4, 8)[:, ::2]
    waves["count"], waves["amplitude"], waves["pair"] = range(4), random(4), random(8).reshape(4, 2)
    found, after = waves.copy(), x.copy()
    kernel.forall(4, client=client)(found, after, 2j, 3, np.complex64(1 - 1j), Wave(0, 1j, (3, 4j)))
    np.testing.assert_allclose(found["amplitude"], waves["amplitude"] * 2j, 1e-6)
    np.testing.assert_allclose(found["pair"], waves["pair"].conj() * 1j + [3, 4j], 1e-6)
    totals = [x[i, :i] @ TWIDDLES[:i] + (x[i, i - 1].real if i else 1j) for i in range(4)]
    np.testing.assert_allclose(after[:, 0], np.add(totals, 9 - 1j), 1e-6)


@pytest.mark.only("debug", "cuda")
def test_matrices_array_expressions_and_ufuncs(client):
    def results(a, m):
        own = np.zeros(2, complex)
        own[1] = a[0].real @ a[1].imag
        own += np.array([[0, -1j], [1j, 0]]) @ m.conj().T @ a[1]
        return own[0], own[1], np.vdot(a[0], a[1]), np.linalg.norm(a - 1j), a.var(), np.trace(m @ m)

    @cube(launch=True)
    def kernel(a: Tensor[c64], out: Array[c64]):
        out[:] = results(a, Matrix[c64, 2, 2](a))

    a = random(4).reshape(2, 2)
    np.testing.assert_allclose(run(client, kernel, a, random(6))[1], results(a, a), 1e-5)
    turned = cubepy.ufunc(lambda z, angle: z * cmath.exp(1j * angle))(client.array(a), 0.5)
    np.testing.assert_allclose(turned.numpy(), a * cmath.exp(0.5j), 1e-5)


@NARROW
def test_no_update_is_lost(client, dtype):
    @cube(launch=True)
    def kernel(x: Array[N], bins: Array[N], pairs: Array[Vector[N, 2]]):
        z = x[ABSOLUTE_POS]
        bins[ABSOLUTE_POS % 2] += z
        bins[2] -= z.imag
        bins[3] -= 2j
        atomic_add(bins, 4, z * 1j)
        pairs[0] -= (z, 1)

    x = np.rint(random(256, dtype) * 9)
    _, bins, pairs = run(client, kernel, x, np.zeros(5, dtype), np.zeros(2, dtype), count=4, dim=64)
    assert list(bins) == [x[::2].sum(), x[1::2].sum(), -x.imag.sum(), -512j, x.sum() * 1j]
    assert list(pairs) == [-x.sum(), -256]


def test_shared_memory_and_planes(client):
    @cube(launch=True)
    def kernel(x: Array[c64], out: Array[c64]):
        staged = shared(c64, 4)
        staged[UNIT_POS] = x[UNIT_POS]
        sync_cube()
        out[UNIT_POS] = plane_shuffle_xor(staged[3 - UNIT_POS], 1) + 100 * plane_sum(x[UNIT_POS])

    x = np.rint(random(4) * 9)
    assert list(run(client, kernel, x, x, dim=4)[1]) == list(x[[2, 3, 0, 1]] + 100 * x.sum())


def test_types_of_results():
    @cube(launch=True)
    def kernel(z: c64, wide: Array[c128], half: f16, n: i32):
        assert (z * n).dtype == (half * 1j).dtype == (z + 1.5).dtype == c64
        assert (z * wide[0]).dtype == (z * wide[0].real).dtype == z.astype(c128).dtype == c128
        assert abs(z).dtype == z.imag.dtype == f32
        assert type(n * 1j) is complex and isinstance(z, np.complexfloating)

    lowered(kernel)


def test_print(client, capfd):
    @cube(launch=True)
    def kernel(z: c64, n: int):
        print(z, n * 1j, f"{z:.2f}")

    kernel.launch(client, 1, 1, 1 - 0.1j, 2)
    client.sync()
    assert capfd.readouterr().out == f"{np.complex64(1 - 0.1j)!s} {2j} {1 - 0.1j:.2f}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("out[0] = z", "cannot store c64 in an array of f32"),
        ("out[0] = 1j", "cannot store complex"),
        ("out[0] = float(z)", "cannot convert c64"),
        ("out[0] = z > 0", "needs real numbers"),
        ("out[0] = max(z, 1).real", "needs real numbers"),
        ("out[0] = (z // 2).real", "`//` needs real numbers"),
        ("out[0] = math.exp(z).real", r"cmath\.exp"),
        ("out[0] = np.floor(z).real", "needs real numbers"),
        ("out[z] = 1", "must be an integer"),
        ("zs[0] = round(z, 2)", "np.round"),
        ("atomic_max(zs, 0, z)", "needs real numbers"),
        ("zs[0] = plane_prod(z)", "not multiply"),
        ("z.real = 1.0", "cannot assign"),
    ],
)
def test_what_needs_a_real_number(line, message):
    source = f"@cube(launch=True)\ndef kernel(z: c64, zs: Array[c64], out: Array[f32]):\n    {line}"
    with pytest.raises(cubepy.CompileError, match=message) as caught:
        lowered(define(source)["kernel"])
    assert caught.value.line == 3


def test_arguments_that_do_not_fit(client):
    @cube(launch=True)
    def kernel(out: Array[c64], z: c64, x: f32):
        out[0] = z * x

    out = client.zeros(1, c64)
    with pytest.raises(TypeError, match="`x` of kernel must be a real number"):
        kernel[1, 1](out, 1j, 1j)
    with pytest.raises(ValueError, match="does not fit"):
        kernel[1, 1](out, 1e60j, 1)
    with pytest.raises(TypeError, match="cannot copy c128"):
        client.zeros(1, f32).copy_from(np.ones(1, complex))


@pytest.mark.large
@pytest.mark.only("cpu")
def test_an_export(client, tmp_path):
    (source := tmp_path / "turns.py").write_text(
        "from cubepy import *\n"
        "@cube(launch=True)\n"
        "def turn(x: Array[N], by: N, shift: complex = 1 + 2j):\n"
        "    x[0] = x[0] * by + shift\n"
    )
    options = "-D", "N=c128", "--target", "cpu", "--cube-dim", "1", "--checked"
    done = python("-m", "cubepy", "export", source, "-o", tmp_path / "out", *options)
    assert done.returncode == 0, done.stderr
    x = np.array([3 + 0.1j])
    cubepy.load(tmp_path / "out").turn.launch(client, 1, 1, x, 1j)
    assert x == (3 + 0.1j) * 1j + (1 + 2j)


@BOTH
def test_tensors(client, dtype):
    x = random(12, dtype).reshape(3, 4)
    np.testing.assert_array_equal(client.array(x).T.contiguous().numpy(), x.T)
    assert complex(client.array(x)[1, 2]) == x[1, 2]
    tensor = client.array(x)[::-1, 1:]
    tensor.imag.copy_from(tensor.real)
    np.testing.assert_array_equal(tensor.numpy(), x[::-1, 1:].real * (1 + 1j))
    assert list(client.arange(3, dtype).numpy()) == [0, 1, 2]
    assert list(client.full(2, 1 - 2j, dtype).numpy()) == [1 - 2j] * 2


@pytest.mark.only("cpu", "cuda")
@BOTH
def test_torch_and_dlpack(client, dtype):
    torch = pytest.importorskip("torch")

    @cube(launch=True)
    def turn(x: Array[N]):
        x[ABSOLUTE_POS] *= 1j

    x = random(4, dtype)
    theirs = torch.tensor(x, device=client.name.partition(":")[0])
    turn.forall(4)(theirs)
    back = torch.from_dlpack(cubepy.from_dlpack(theirs))
    np.testing.assert_array_equal(back.cpu().numpy(), x * 1j)
    with pytest.raises(ValueError, match="resolve_conj"):
        turn.forall(4)(theirs.conj())
