import numpy as np
import pytest

from benchmarks.plain.kernels import flat_stencil, flat_transpose
from cubepy import ABSOLUTE_POS, CUBE_COUNT, Array, Comptime, F, Tensor, cube, i32
from cubepy.launch import variants
from tests.rewrites import cubes, refusal, small_numbers

SPLIT = "split position"


@pytest.fixture(autouse=True)
def _small_launches_split(monkeypatch):
    for name, least in (("UNITS", 64), ("ROWS", 2), ("COLUMNS", 8)):
        monkeypatch.setattr(variants, f"FEWEST_{name}", least)


def run(launcher, *args, splits=True):
    explanation = launcher.explain(*args)
    assert (SPLIT in explanation.fired) == splits, explanation
    launcher(*args)


@pytest.mark.parametrize(("h", "w"), [(19, 397), (20, 400)])
def test_a_stencil_stops_in_the_last_partial_row(gpu, h, w):
    u, out, done = small_numbers(h, w), gpu.full(h * w, 99), (h - 3) * w + 205
    run(flat_stencil.forall(done), gpu.array(u.ravel()), out, h, w)
    expected = np.full((h, w), 99, np.float32)
    sums = u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    expected[1:-1, 1:-1] = np.float32(0.2) * sums
    expected.ravel()[done:] = 99
    assert np.array_equal(out.numpy(), expected.ravel())


def test_one_launcher_follows_the_width_from_call_to_call(gpu):
    launcher, x = flat_transpose.configure(*cubes(6000, 63)), small_numbers(6000)
    for h, w in ((140, 40), (40, 140), (37, 161), (2000, 3), (1, 6000), (140, 40)):
        out = gpu.full(6000, 99)
        run(launcher, gpu.array(x), out, h, w, splits=8 <= w <= 3000)
        expected = [*x[: h * w].reshape(h, w).T.ravel(), *[99] * (6000 - h * w)]
        assert out.numpy().tolist() == expected


@cube(launch=True)
def clamped(x: Tensor[F], out: Tensor[F]):
    w = x.shape[1]
    r = ABSOLUTE_POS // w
    c = ABSOLUTE_POS - w * r
    if r < x.shape[0]:
        out[r, c] = x[r, min(c + 1, w - 1)] + CUBE_COUNT


def test_a_shape_divides_and_the_count_stays_as_written(gpu):
    x, out = small_numbers(11, 301), gpu.zeros((11, 301))
    run(clamped[52, 64], gpu.array(x), out)
    assert np.array_equal(out.numpy(), x[:, np.minimum(np.arange(301) + 1, 300)] + 52)


@cube(launch=True)
def turned(x: Array[F], out: Array[F], h: Comptime[int], w: Comptime[int]):
    i = i32(ABSOLUTE_POS)
    out[i % w * h + i // w] = x[i]


@pytest.mark.parametrize(("h", "w"), [(132, 64), (33, 45)])
def test_a_comptime_divisor(gpu, h, w):
    x, out = small_numbers(h, w), gpu.zeros(h * w)
    run(turned.forall(h * w), gpu.array(x.ravel()), out, h, w)
    assert np.array_equal(out.numpy(), x.T.ravel())


@cube(launch=True)
def marked(out: Array[i32], w: int):
    if ABSOLUTE_POS % w != 0:
        out[ABSOLUTE_POS] = ABSOLUTE_POS // w


@pytest.mark.parametrize("w", [-50, 1, 50, 2**32 + 50])
def test_any_divisor_gives_what_python_gives(gpu, w):
    out = gpu.full(500, 99, np.int32)
    run(marked.forall(500), out, w, splits=w == 50)
    assert out.numpy().tolist() == [i // w if i % w else 99 for i in range(500)]


@pytest.mark.parametrize(
    ("size", "w", "fault"), [(500, 0, ZeroDivisionError), (499, 50, IndexError)]
)
def test_faults_stay(gpu, size, w, fault):
    with pytest.raises(fault):
        run(marked.forall(500), gpu.zeros(size, np.int32), w, splits=w > 0)
        gpu.sync()


@cube(launch=True)
def flat_bias(x: Array[F], bias: Array[F], out: Array[F], w: int):
    out[ABSOLUTE_POS] = x[ABSOLUTE_POS] + bias[ABSOLUTE_POS % w]


def test_a_broadcast_stays_flat(gpu):
    args = gpu.zeros(4096), gpu.zeros(64), gpu.zeros(4096), 64
    reason, line = refusal(flat_bias, (64, 64), *args, rewrite=SPLIT)
    assert "would not help" in reason
    assert "% w" in line


def test_a_graph_replays_the_split_kernel(gpu):
    x, out = gpu.zeros(40 * 48), gpu.zeros(40 * 48)
    with gpu.graph() as graph:
        run(flat_transpose.forall(40 * 48), x, out, 40, 48)
    x.copy_from(numbers := small_numbers(40 * 48))
    graph.replay()
    assert np.array_equal(out.numpy(), numbers.reshape(40, 48).T.ravel())
