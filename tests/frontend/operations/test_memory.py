"""Tensors and their views, local and shared arrays, constant tables, and checked faults."""

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    UNIT_POS,
    Array,
    Comptime,
    CubeError,
    Tensor,
    bf16,
    cube,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    local,
    shared,
    sync_cube,
    u8,
    u16,
    u64,
    vector,
)
from tests.frontend.tools import agrees
from tests.tools import floats, ints, run


def digest(items):
    total = len(items)
    for item in items:
        total = (total * 31 + int(item)) % 1000003
    return total


compiled_digest = cube(digest)


def test_slices_clamp_as_pythons_do(client):
    def sliced(x, a, b, digest):
        forwards = x[a:b], x[a:], x[:b], x[a:b:3], x[2:-2], x[-3:][1:], x[a:][:b]
        return [digest(view) for view in (*forwards, x[::-1], x[a:b:-1], x[a::-2], x[:b:-3])]

    compiled = cube(sliced)

    @cube(launch=True)
    def kernel(x: Array[i32], out: Tensor[i32]):
        a, b = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
        for k, found in enumerate(compiled(x, a * 3 - 9, b * 3 - 10, compiled_digest)):
            out[a, b, k] = found

    x = np.arange(10, 17, dtype=np.int32)
    _, out = run(client, kernel, x, np.zeros((8, 8, 11), np.int32), dim=(8, 8))
    right = [[sliced(x, a * 3 - 9, b * 3 - 10, digest) for b in range(8)] for a in range(8)]
    assert out.tolist() == right


@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t.T, lambda t: t[::-1, 1:, ::2]],
    ids=["contiguous", "transposed", "strided"],
)
def test_a_tensor_is_indexed_as_numpys_is(client, view):
    def indexed(t, i, digest):
        items = t[i, 1, 2], t[i][1][2], t[-1, -2, -1], t.T[0, 1, i], t[None, i][0, 0, 1]
        views = t[i, :, 1], t[..., 0][i], t[1:, i, ::-1][0], t[:, 0, -1]
        walked = sum(digest(row) * k for k, row in enumerate(t[i]))
        return *items, *[digest(v) for v in views], walked, *t.shape, t.ndim, t.size, len(t[0])

    compiled = cube(indexed)

    @cube(launch=True)
    def kernel(t: Tensor[i16], out: Tensor[i32]):
        i = ABSOLUTE_POS
        for k, found in enumerate((*compiled(t, i, compiled_digest), *t.strides)):
            out[i, k] = found

    data = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
    strides = [stride // 2 for stride in view(data).strides]
    right = [[*indexed(view(data), i, digest), *strides] for i in range(3)]
    out = client.zeros(np.shape(right), i32)
    kernel[1, 3](view(client.array(data)), out)
    assert out.numpy().tolist() == right


def test_views_write_through_and_control_flow_chooses_between_arrays(client):
    def written(a, b, i):
        source, target = a[i], b[i]
        for step in range(i + 1):
            for j in range(len(source)):
                target[j] = source[j - 1 if j else len(source) - 1] + step
            source, target = target, source
        (source if i % 2 else target)[1:3] = -1
        rest = a[i]
        while len(rest) > 1:
            rest[0] += rest[1:].sum() + (3 in rest)
            rest = rest[2:]

    compiled = cube(written)

    @cube(launch=True)
    def kernel(a: Tensor[i32], b: Tensor[i32]):
        compiled(a, b, ABSOLUTE_POS)

    a, b = np.arange(20, dtype=np.int32).reshape(4, 5), np.zeros((4, 5), np.int32)
    found = run(client, kernel, a, b, dim=4)
    for i in range(4):
        written(a, b, i)
    np.testing.assert_array_equal(found, [a, b])


def test_reshaping_and_assigning_to_slices(client):
    @cube(launch=True)
    def kernel(x: Array[i32], width: int):
        grid, own = x[::2].reshape(-1, width), local(i32, (2, 3))
        own[:] = grid
        own[0, :2] = (own[1, 2], x[i32(-1)])
        grid[:] = own[::-1]
        grid[:, 2] = BYTES[1:]

    x = np.arange(12, dtype=np.int32)
    assert run(client, kernel, x, 3)[0].tolist() == [6, 1, 8, 3, 100, 5, 10, 7, 11, 9, 7, 11]
    with pytest.raises(ValueError, match="does not fit the length of `x`"):
        run(client, kernel, x, 4)
    with pytest.raises(ValueError, match="differ in length"):
        run(client, kernel, x, 2)


def test_a_tensor_of_no_axes(client):
    @cube(launch=True)
    def kernel(t: Tensor[f32]):
        t[()] += t.size + t.ndim

    assert run(client, kernel, np.array(2.5, np.float32))[0] == 3.5


@pytest.mark.parametrize("dtype", [bool, i8, u16, f16, bf16, u64, f64], ids=str)
def test_every_type_in_every_memory(client, dtype):
    data = (np.arange(13) % 5).astype(dtype)

    @cube(launch=True)
    def kernel(x: Array, out: Array):
        u, everyone, own = UNIT_POS, shared(x.dtype, 13), local(x.dtype, (2, 3))
        everyone[u] = x[u]
        sync_cube()
        for j in range(6):
            own[j // 3, j % 3] = everyone[(u + j) % 13]
        out[u] = own[u % 2][u % 3] if u < 9 else x.dtype(data[12 - u])

    u = np.arange(13)
    right = np.where(u < 9, data[(u + u % 2 * 3 + u % 3) % 13], data[::-1])
    assert run(client, kernel, data, np.zeros_like(data), dim=13)[1].tolist() == right.tolist()


def test_each_unit_sorts_its_own_local_array(client):
    @cube(launch=True)
    def kernel(t: Tensor[i32], n: Comptime[int]):
        own = local(i32, n)
        for j, item in enumerate(t[ABSOLUTE_POS]):
            while j > 0 and own[j - 1] > item:
                own[j] = own[j - 1]
                j -= 1
            own[j] = item
        for j in range(n):
            t[ABSOLUTE_POS, j] = own[j]

    data = np.random.default_rng(0).integers(-50, 50, (40, 9), np.int32)
    np.testing.assert_array_equal(run(client, kernel, data, 9, count=2, dim=20)[0], np.sort(data))


GRID, BYTES = np.arange(12).reshape(3, 4) ** 2, np.array([200, 100, 7], np.uint8)
SHORT, LONG, FRACTIONS = (3, 1, 4), tuple(range(100, 300, 3)), np.array([0.5, 0.25, 8.0])


def test_constant_tables(client):
    def looked_up(i):
        rows = GRID[i, i + 1], GRID[i][0], GRID[1, 2], GRID.T[3, i], sum(GRID[i]), GRID[::-1][i, -1]
        walked = sum(w * v for w, v in zip(FRACTIONS, GRID[i], strict=False))
        return *rows, BYTES[i] + BYTES[0], SHORT[i], LONG[i * 20], int(walked * 4), len(GRID)

    agrees(client, looked_up, [0, 1, 2])


@cube
def third(items):
    return items[2]


@cube(launch=True)
def faulty(x: Array[i32], t: Tensor[i32], case: int, k: i32, wide: u64):
    s, own = shared(i32, 4), local(i32, 2)
    match case:
        case 0:
            x[k] = 1
        case 1:
            x[0] = t[1, k]
        case 2:
            x[0] = third(x[k:])
        case 3:
            s[k] = 1
        case 4:
            own[k] = 1
        case 5:
            x[0] = BYTES[k]
        case 6:
            x[0] = vector(k, k)[k]
        case 7:
            x[0] = x[-4]
        case 8:
            x[0] = t[k][0]
        case 9:
            x[wide] = 1
        case 10:
            x[0] = 5 // k
        case 11:
            x[0] = case % k
        case 12:
            assert k > 0, f"at most {len(BYTES)}"
        case 13:
            x[0] = max(x[:k])
    x[1] = 1


FAULTS = [
    (0, 3, IndexError, "index 3 is out of bounds for `x` with length 3", "x[k] = 1"),
    (0, -1, IndexError, "index -1 is out of bounds for `x` with length 3", "x[k] = 1"),
    (1, 3, IndexError, "index 3 is out of bounds for axis 1 of `t` with length 3", "t[1, k]"),
    (2, 1, IndexError, "index 2 is out of bounds for `x` with length 2", "third(x[k:])"),
    (3, 4, IndexError, "index 4 is out of bounds for `s` with length 4", "s[k] = 1"),
    (4, 2, IndexError, "index 2 is out of bounds for `own` with length 2", "own[k] = 1"),
    (5, 3, IndexError, "index 3 is out of bounds for `BYTES` with length 3", "BYTES[k]"),
    (6, 2, IndexError, "index 2 is out of bounds for a vector with length 2", "vector(k, k)[k]"),
    (7, 0, IndexError, "index -4 is out of bounds for `x` with length 3", "x[-4]"),
    (8, 4, IndexError, "index 4 is out of bounds for axis 0 of `t` with length 4", "t[k][0]"),
    (9, 0, IndexError, "index 4294967296 is out of bounds for `x`", "x[wide]"),
    (10, 0, ZeroDivisionError, "by zero", "5 // k"),
    (11, 0, ZeroDivisionError, "by zero", "case % k"),
    (12, 0, AssertionError, "assert k > 0 failed: at most 3", "assert k > 0"),
    (13, 0, ValueError, "max() of an empty sequence", "max(x[:k])"),
]


@pytest.mark.parametrize(
    ("case", "k", "kind", "message", "source"), FAULTS, ids=[row[-1] for row in FAULTS]
)
def test_a_fault_names_its_cause_and_touches_nothing(client, case, k, kind, message, source):
    memory = client.zeros(5, i32)
    with pytest.raises(kind) as caught:
        faulty[1, 1](memory[1:4], client.ones((4, 3), i32), case, k, 2**32)
        client.sync()
    assert isinstance(caught.value, CubeError)
    for part in (message, source, "faulty", "test_memory.py:"):
        assert part in str(caught.value)
    assert not memory.numpy().any()


def test_unchecked_division_by_zero_gives_zero_and_asserts_are_skipped(client):
    @cube(launch_unchecked=True)
    def kernel(x: Array[i32], wide: Array[i64], small: Array[u8]):
        assert x[1] != 0
        x[0], x[2] = divmod(x[0], x[1])
        wide[0] //= wide[1]
        small[0] %= small[1]

    arrays = ints(7, 0, 9), np.array([7, 0]), np.array([7, 0], np.uint8)
    kernel.launch_unchecked(client, 1, 1, *arrays)
    assert not any(array.any() for array in arrays)


def test_a_guarded_access_does_not_fault(client):
    @cube(launch=True)
    def kernel(x: Array[f32], out: Array[f32]):
        i = ABSOLUTE_POS
        out[i] = (x[i] if i < len(x) else -1) + (i < len(x) and x[i] > 1) + (i and 6 // i)

    assert run(client, kernel, floats(1, 2), floats(0, 0, 0), dim=3)[1].tolist() == [1, 9, 2]
