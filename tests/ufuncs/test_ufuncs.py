"""`@cubepy.ufunc`, against NumPy's own broadcasting."""

import math
import pickle

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, CompileError, Comptime, Tensor, cube, f32, vector
from cubepy.ufuncs import layout, ufunc

RANDOM = np.random.default_rng(0)
SCALE = np.float32(2)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


@ufunc
def swish(x, beta):
    return x / (1 + math.exp(-beta * x))


@ufunc
def add(a, b):
    return a + b


@ufunc
def steps(n):
    count = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        count += 1
    return count, count % 2 == 0


def test_it_broadcasts_tensors_of_any_strides(client):
    x, beta = normal(3, 4, 2, 10), normal(4, 1, 1)
    found = swish(client.array(x)[..., ::-2], client.array(beta))
    assert isinstance(found, Tensor) and found.client is client and found.dtype == np.float32
    x = x[..., ::-2]
    np.testing.assert_allclose(found.numpy(), x / (1 + np.exp(-beta * x)), rtol=1e-5)


def test_the_loops_reach_each_item_of_each_operand():
    for _ in range(300):
        shape = tuple(RANDOM.integers(1, 4, RANDOM.integers(0, 6)).tolist())
        arrays = []
        for _ in range(RANDOM.integers(1, 4)):
            own = [n if RANDOM.random() < 0.7 else 1 for n in shape][
                RANDOM.integers(len(shape) + 1) // 2 :
            ]
            order, step = RANDOM.permutation(len(own)), RANDOM.choice([1, 1, 1, 2, -1])
            order = order if RANDOM.random() < 0.4 else np.arange(len(own))
            whole = np.arange(math.prod(own) * 2)[::step][: math.prod(own)]
            arrays.append(whole.reshape([own[n] for n in order]).transpose(np.argsort(order)))
        forms = [layout.Form(x.shape, tuple(s // 8 for s in x.strides)) for x in arrays]
        order = layout.memory_order(shape, forms)
        lengths, accesses = layout.loops_for(shape, order, forms)
        for x, (form, loops, is_flat) in zip(arrays, accesses, strict=True):
            assert x.flags.c_contiguous or not is_flat
            seen = x.reshape(-1) if is_flat else x
            if form:
                seen = np.lib.stride_tricks.as_strided(x, form.shape, [8 * s for s in form.strides])
            found = [seen[tuple(at[n] for n in loops)].item() for at in np.ndindex(lengths)]
            assert found == np.broadcast_to(x, shape).transpose(order).ravel().tolist()


def test_axes_that_do_not_merge_and_one_that_is_split():
    a, b = normal(2, 1, 3, 1, 2), normal(4, 1, 5, 1)
    np.testing.assert_array_equal(add(a, b), a + b)
    long = normal(384)
    np.testing.assert_array_equal(add(long[::-2], long[:192]), long[::-2] + long[:192])


def test_the_result_is_of_the_arguments_library():
    torch = pytest.importorskip("torch")
    x = normal(5, 3)
    for given in (x, x.T, x[:0], x.astype(">f4"), x.tolist()):
        found = add(given, 2.0)
        assert type(found) is np.ndarray
        np.testing.assert_array_equal(found, np.asarray(given) + 2)
    assert add(x.T, 2.0).flags.f_contiguous
    found = add(torch.from_numpy(x).T, x[:, 0])
    assert torch.equal(found, torch.from_numpy(x.T + x[:, 0]))
    found = add(1.5, 2)
    assert isinstance(found, Tensor) and found.shape == () and found.item() == 3.5
    assert isinstance(add(x, cubepy.client().array(x)), Tensor)


def test_numbers_take_the_arrays_type():
    small = np.array([1, 200], np.uint8)
    for a, b in [(small, 100), (small.astype(np.float16), 0.5), (small, np.int32(-3))]:
        found = add(a, b)
        assert found.dtype == (a + b).dtype
        np.testing.assert_array_equal(found, a + b)
    assert add(small, 1000).tolist() == [1001, 1200]


def test_tuples_and_control_flow(client):
    counts, even = steps(client.array([[1, 2, 3], [6, 7, 27]], np.int32))
    assert counts.tolist() == [[0, 1, 7], [8, 16, 111]]
    assert even.tolist() == [[True, False, False], [True, True, False]]
    given = client.zeros((2, 3), np.int32)
    counts, even = steps(client.array([6, 7, 27], np.int32), out=(given, None))
    assert counts is given and given.tolist() == [[8, 16, 111]] * 2 and even.shape == (2, 3)


@pytest.mark.only("cpu", "wgpu", "cuda")
def test_out_may_overlap_the_inputs(client):
    for target, a, b in [
        (np.s_[:], np.s_[:], np.s_[:]),
        (np.s_[1:], np.s_[:-1], np.s_[1:]),
        (np.s_[:], np.s_[::-1], np.s_[0]),
    ]:
        x = normal(40, 8)
        t = client.array(x)
        out = t[target]
        assert add(t[a], t[b], out=out) is out
        np.add(x[a], x[b], out=x[target])
        np.testing.assert_array_equal(t.numpy(), x)


def test_keywords_defaults_and_comptime_arguments():
    @ufunc
    def power(x, n: Comptime[int] = 2, *, then=None, plus=0.0):
        found = math.prod([x] * n) + plus
        return found if then is None else then(found)

    x = np.arange(-2, 2, dtype=np.float32)
    np.testing.assert_array_equal(power(x), x**2)
    np.testing.assert_array_equal(power(n=3, x=x, then=abs, plus=x), abs(x**3 + x))


def test_a_changed_global_can_change_the_type(monkeypatch):
    @ufunc
    def scaled(x):
        return x * SCALE

    x = np.ones(2, np.float16)
    assert scaled(x).dtype == np.float32
    monkeypatch.setitem(globals(), "SCALE", np.float16(3))
    assert (found := scaled(x)).dtype == np.float16 and found.tolist() == [3, 3]


def test_kernels_call_it_on_numbers_and_on_arrays():
    @cube(launch=True)
    def kernel(x: Tensor, out: Tensor):
        i = ABSOLUTE_POS
        out[i, 0] = steps(x[i, 0])[0]
        out[i, 1:3] = steps(vector(x[i, 1], x[i, 2]))[0]
        out[i, 3:] = steps(x[i, 3:])[0]

    out = np.zeros((1, 6), np.int32)
    kernel.forall(1, client="debug")(np.array([[1, 2, 3, 6, 7, 27]], np.int32), out)
    assert out.tolist() == [[0, 1, 7, 8, 16, 111]]


def test_tile_kernels_call_it_on_tiles():
    @cubepy.tile.kernel
    def kernel(out: cubepy.tile.Partition[f32], x: Tensor[f32]):
        out.store(swish(cubepy.tile.load(x, 0, 8), 2.0))

    client, x = cubepy.client("debug"), normal(8)
    kernel((out := client.zeros(8)).partition(8), client.array(x))
    np.testing.assert_allclose(out.numpy(), x / (1 + np.exp(-2 * x)), rtol=1e-5)


def test_it_pickles():
    @ufunc
    def twice(x):
        return 2 * x

    twice(normal(2))
    assert pickle.loads(pickle.dumps(twice))(np.ones(2, f32)).tolist() == [2, 2]


def test_mistakes_are_named():
    x, frozen = normal(2, 3), np.broadcast_to(normal(3), (2, 3))
    for error, message, call in [
        (ValueError, r"\(2, 3\) and \(2,\) cannot be broadcast", lambda: add(x, x[:, 0])),
        (ValueError, r"out must have the shape \(2, 3\)", lambda: add(x, x, out=x[0])),
        (TypeError, "cannot store f32 in an out of i32", lambda: add(x, x, out=x.astype("i4"))),
        (ValueError, "read-only", lambda: add(x, x, out=frozen)),
        (TypeError, "out must be an array", lambda: add(x, x, out=3)),
        (ValueError, "out must have 2 arrays", lambda: steps(7, out=np.zeros((), int))),
        (TypeError, "missing a required argument", lambda: add(x)),
        (TypeError, "cannot hold", lambda: add(np.array(["a"]), 1)),
        (CompileError, "must return a number", lambda: ufunc(lambda a: vector(a, a))(x)),
        (CompileError, "parameter named `out`", lambda: ufunc(lambda a, out: a)),
        (ZeroDivisionError, "by zero", lambda: ufunc(lambda a: 1 // a)(np.arange(3))),
    ]:
        with pytest.raises(error, match=message):
            call()
