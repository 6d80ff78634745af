import io
import pickle
import sys

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    CUBE_COUNT,
    CUBE_DIM,
    Array,
    CompileError,
    Comptime,
    F,
    LaunchError,
    Tensor,
    atomic_add,
    autotune,
    cube,
    f32,
    i32,
    ops,
    shared,
    struct,
    tile,
    u32,
)
from cubepy.tuning import search

pytestmark = pytest.mark.usefixtures("file")
DIMS = [{"dim": 32}, {"dim": 64}]


@cube(launch_unchecked=True)
def step(x: Array[F]):
    if ABSOLUTE_POS < len(x):
        x[ABSOLUTE_POS] = x[ABSOLUTE_POS] * 2 + 1


@cube(launch=True)
def dawdle(x: Array[u32], trips: Comptime[int], amount: u32 = 1):
    state = x[ABSOLUTE_POS] | 1
    for _ in range(trips):
        state ^= state << 13
        state ^= state >> 17
    x[ABSOLUTE_POS] += amount if state else 0


def test_an_argument_in_place_ends_as_after_one_launch(client, searches):
    tuned = autotune(DIMS)(step)
    whole, host = client.array(np.arange(5, dtype="f4")), np.arange(3, dtype="f4")
    tuned.forall(3)(whole[1:4])
    assert whole.numpy().tolist() == [0, 3, 5, 7, 4]
    autotune(DIMS, key=[])(step).launch_unchecked(client, 1, None, host)
    assert host.tolist() == [1, 3, 5] and len(searches) == 2


def test_each_trial_starts_from_the_calls_own_values(client):
    @autotune(DIMS)
    @cube(launch=True)
    def append(out: Tensor[i32], used: Array[i32]):
        out[atomic_add(used, 0, 1)] = 7  # a second launch would run past the end

    whole, used = client.zeros(8, np.int32), client.zeros(1, np.int32)
    append.forall(4)(whole[::2], used)
    assert (whole.numpy().tolist(), used.item()) == ([7, 0] * 4, 4)
    assert not append.tunings[0].skipped


def test_the_fastest_wins_and_is_what_then_runs(client, searches, monkeypatch):
    monkeypatch.setattr(search, "_SECONDS_EACH", 0.05)
    slow = 1000 if client.name.startswith("debug") else 60_000
    tuned = autotune([{"trips": slow}, {"trips": 1}, {"trips": slow + 1}])(dawdle)
    x = client.zeros(64, np.uint32)
    assert tuned[1, 64].tune(x).config == {"trips": 1}
    assert not x.numpy().any()
    tuned[1, 64](x, amount=5)
    tuned.launch(client, 1, 64, x, 2)
    assert x.numpy().tolist() == [7] * 64 and len(searches) == 1
    (tuning,) = tuned.tunings
    assert len(tuning.times) == 3 and "trips=1\n" in str(tuning)


def test_configs_that_cannot_compile_or_launch_are_skipped(client):
    configs = [(1 << 20, 8), (8, 4096), (6, 8), (4, 8), (8, 8)]

    @autotune([{"room": room, "dim": dim} for room, dim in configs])
    @cube(launch=True)
    def through(x: Array[f32], room: Comptime[int]):
        assert len(x) % room == 0
        staged = shared(f32, room)
        staged[cubepy.UNIT_POS] = x[ABSOLUTE_POS]
        x[ABSOLUTE_POS] = staged[cubepy.UNIT_POS] + 1

    x = client.zeros(8)
    with pytest.warns(RuntimeWarning, match="not tuned with room=4, dim=8: index"):
        through[1, None](x)
    assert x.numpy().tolist() == [1] * 8
    assert through.tunings[0].config == {"room": 8, "dim": 8}
    assert len(through.tunings[0].skipped) == 4


def test_if_none_can_run_the_first_error_is_raised_and_nothing_is_lost(client, file):
    x = client.array(np.arange(4, dtype="u4"))
    with pytest.raises(IndexError) as caught:
        autotune([{"trips": 1}, {"trips": 2}])(dawdle)[1, 5](x)
    assert "No config of dawdle can run" in caught.value.__notes__[0]
    assert x.numpy().tolist() == [0, 1, 2, 3] and not file.exists()
    with pytest.raises(TypeError, match="`x` of step needs items of a float"):
        autotune(DIMS)(step).forall(4)(x)


def test_configs_set_the_count_the_dim_and_options(client):
    @cube(launch=True)
    def strided(x: Array[f32], *, by: f32):
        for i in range(ABSOLUTE_POS, len(x), CUBE_COUNT * CUBE_DIM):
            x[i] += by

    x = client.zeros(100)
    autotune([{"count": 1, "dim": 8}, {"count": 3, "dim": 8, "optimize": False}])(strided)(x, by=1)
    autotune(DIMS)(step)[lambda c: -(-len(c["x"]) // c["dim"])](x)
    assert x.numpy().tolist() == [3] * 100


def test_tile_shapes_set_the_grid(client):
    @autotune([{"z.shape": (4, 8)}, {"z.shape": (16, 16)}])
    @tile.kernel
    def accumulate(z: tile.Partition[f32], x: Tensor[f32]):
        z.store(z.load() + tile.load_like(x, z))

    @autotune([{"block": 8}, {"block": 32}], key="x")
    @tile.kernel
    def negate(block: Comptime[int], x: Tensor[f32]):
        tile.store(x, tile.index(0), -tile.load(x, tile.index(0), block))

    data = np.arange(190, dtype="f4").reshape(10, 19)
    z = client.array(data)
    accumulate(z, client.array(data))
    negate[lambda c: -(-c["x"].size // c["block"])](z.reshape(-1))
    assert np.array_equal(z.numpy(), -2 * data)


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    ("key", "expected"),
    [(None, 3), ([], 2), ("x", 4), (lambda x: len(x) > 60, 3), (lambda t: t.shape, 4)],
)
def test_the_key_says_when_to_tune_again(client, searches, key, expected):
    tuned = autotune(DIMS, key)(step)
    for size, dtype in [(33, "f4"), (33, "f4"), (60, "f4"), (65, "f4"), (33, "f8")]:
        tuned.forall(size)(client.zeros(size, dtype))
    assert len(searches) == expected


def test_output_and_earlier_faults_belong_to_the_users_launches(client, capsys):
    @autotune(DIMS)
    @cube(launch=True)
    def greet(x: Array[f32]):
        print("hello", x[0])

    x = client.zeros(1)
    dawdle[1, 2](client.zeros(1, np.uint32), 1)
    with pytest.raises(IndexError, match="dawdle"):
        greet.forall(1)(x)
    with cubepy.profile() as profile:
        greet.forall(1)(x)
    client.sync()
    assert capsys.readouterr() == ("hello 0.0\n", "")
    assert [(row.name, row.calls) for row in profile.kernels] == [("greet", 1)]


def test_streams_lazy_launches_and_graphs(client, searches):
    tuned, x, stream = autotune(DIMS)(step), client.zeros(3), client.stream()
    with pytest.warns(RuntimeWarning, match="cannot be tuned"), client.graph() as graph:
        tuned.forall(3)(x)
    tuned.forall(0)(x)
    assert not searches
    graph.replay()
    tuned.forall(3, stream=stream)(x)
    assert x.numpy().tolist() == [3] * 3 and len(searches) == 1
    (y,) = ops.ones(9).apply(tuned.forall(9)).apply(tuned.forall(9)).sync(client)
    assert y.numpy().tolist() == [7] * 9


@struct
class Pair:
    source: Array[f32]
    out: Array[f32]


class Scaler:
    factor = 3

    @autotune(DIMS)
    @cube(launch=True)
    def scale(self, pair: Pair):
        pair.out[ABSOLUTE_POS] += pair.source[ABSOLUTE_POS] * self.factor


def test_a_method_with_a_struct_of_host_arrays(client):
    pair = Pair(np.ones(5, "f4"), np.ones(5, "f4"))
    Scaler().scale.forall(5, client=client)(pair)
    assert pair.out.tolist() == [4] * 5


@autotune(DIMS, key="x")
@cube(launch=True)
def clear(x: Array[f32]):
    x[ABSOLUTE_POS] = 0


@pytest.mark.only("debug")
def test_a_tensor_may_be_left_out(client, searches):
    @autotune(DIMS)
    @cube(launch=True)
    def shift(x: Array[f32], by: Array[f32] | None = None):
        x[ABSOLUTE_POS] += 1 if by is None else by[ABSOLUTE_POS]

    x = client.zeros(3)
    for by in (None, client.arange(3, f32), None):
        shift.forall(3)(x, by)
    assert x.tolist() == [2, 3, 4] and len(searches) == 2


@pytest.mark.only("debug")
def test_an_array_within_a_key_counts_for_its_shape_and_not_its_items(client):
    @cubepy.struct
    class Series:
        both: tuple[Array[f32], int]

    @autotune(DIMS, key="series")
    @cube(launch=True)
    def grow(series: Series):
        series.both[0][ABSOLUTE_POS] += series.both[1]

    x = np.zeros(3, np.float32)
    for array in (x, x, x[:2]):
        grow.forall(2, client=client)(Series((array, 5)))
    assert [tuning.key["(key)"] for tuning in grow.tunings] == [[[[[n], 5]]] for n in (3, 2)]
    assert x.tolist() == [15, 15, 0]


@pytest.mark.only("debug")
def test_the_tensors_of_the_configs_that_lose_are_left_as_they_were(client):
    configs = [{"x": client.zeros(3)} for _ in range(2)]
    autotune(configs)(step).forall(3, client=client)()
    assert sorted(config["x"].tolist() for config in configs) == [[0] * 3, [1] * 3]


@pytest.mark.only("cpu")
def test_it_pickles_explains_and_compiles(client):
    x = client.ones(3)
    pickle.loads(pickle.dumps(clear.forall(3)))(x)
    assert not x.numpy().any()

    @autotune(DIMS)
    @cube(launch=True)
    def local(x: Array[f32]):
        x[ABSOLUTE_POS] += 1

    pickle.loads(pickle.dumps(local)).forall(3)(x)
    assert x.numpy().tolist() == [1] * 3
    assert all(
        str(e).startswith("clear") for e in (clear.forall(3).explain(x), clear.explain(0, None, x))
    )
    assert "OpEntryPoint" in clear.compile("spirv").text


@pytest.mark.only("cpu")
def test_progress_shows_on_a_terminal(client, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    autotune([*DIMS, {"dim": 5000}])(step).forall(3)(client.zeros(3))
    shown = terminal.getvalue()
    assert "\rtuning step on cpu:0: compiling 2/3 (dim=64)" in shown and "timing 1/2" in shown
    assert shown.count("\n") == 1 and "the least of 2; 1 skipped" in shown


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: autotune(print), "goes above @cube"),
        (lambda: autotune(DIMS)(lambda x: x), "goes above @cube"),
        (lambda: autotune([])(step), "are empty"),
        (lambda: autotune({"dim": [32, 64]})(step), "list of dicts"),
        (lambda: autotune([{"dims": 32}])(step), "'dims', which is neither a parameter"),
        (lambda: autotune([{"trips": 1}, {"amount": 2}])(dawdle), "lacks 'trips'"),
        (lambda: autotune(DIMS, key="n")(step), "names 'n', but a call passes only x"),
        (lambda: autotune(DIMS, key=lambda a, b: a)(step), "must take some of x"),
        (lambda: autotune(DIMS, key=int)(step), "must take some of x"),
        (lambda: autotune(DIMS, file=3), "must be a path"),
        (lambda: autotune([{"x": np.zeros(3, "f4")}])(step).forall(3)(), "a config sets `x`"),
        (lambda: autotune(DIMS)(step)[4, 64], "set its dim: give None"),
        (lambda: autotune([{"trips": 1}])(dawdle)[4], "do not set its dim"),
        (lambda: autotune(DIMS)(step)(np.zeros(3)), "needs its size"),
        (lambda: autotune(DIMS)(step).forall(3, stream=1), "client.stream"),
        (lambda: autotune([{"trips": 1}])(dawdle)[1, 1](0, trips=2), "its configs set trips"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(LaunchError, match=message):
        mistake()


@pytest.mark.only("cpu")
def test_a_kernel_that_never_compiles_gives_its_own_error(client):
    @autotune(DIMS)
    @cube(launch=True)
    def wrong(x: Array[i32]):
        x[0] = 0.5

    with pytest.raises(CompileError, match=r"x\[0\] = 0.5"):
        wrong.forall(1)(client.zeros(1, np.int32))


@pytest.mark.parametrize(
    "key", [lambda call: call["by"], lambda x, by, times: by, lambda *, by, **others: by]
)
def test_a_key_may_take_a_dict_or_the_kernels_own_parameters(client, key):
    @autotune([{"times": 1}], key)
    @cube(launch=True)
    def add(x: Array[f32], by: int, times: Comptime[int]):
        x[0] += by * times

    x = client.zeros(1)
    for by in (2, 3, 2):
        add[1, 1](x, by)
    with pytest.raises(TypeError, match=r"add\.__wrapped__ takes your own"):
        add[1, 1](x, 10, times=4)
    add.__wrapped__[1, 1](x, 10, times=4)
    assert x.item() == 47 and [tuning.key["(key)"] for tuning in add.tunings] == [2, 3]
