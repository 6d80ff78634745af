import dataclasses
import json

import numpy as np
import pytest

import cubepy as cp
from cubepy import CompileError, Comptime, LaunchError, Tensor, f32, tile
from tests.tools import python


@tile.kernel
def copy(z: tile.Partition[f32], x: Tensor[f32]):
    z.store(tile.load_like(x, z))


@tile.kernel
def both(a: tile.Partition[f32], b: tile.Partition[f32]):
    b.store(a.load().sum() + tile.index(0))


def test_the_probe(client):
    done = python("probes/async_add.py", CUBEPY_DEVICE=client.name)
    assert done.returncode == 0, done.stderr
    assert "31 + 1 = 32" in done.stdout and "tile_load" in done.stdout


def test_partitions_with_one_grid_may_have_different_tiles(client):
    sums = client.zeros(3)
    both(client.arange(10, f32).partition(4), b=sums.partition(1))
    assert sums.numpy().tolist() == [6, 23, 19]


def test_grids_must_agree(client):
    x, y = client.zeros(8), client.zeros(8)
    with pytest.raises(LaunchError, match=r"disagree: \(4,\) and \(2,\)"):
        both(x.partition(2), y.partition(4))
    with pytest.raises(LaunchError, match="disagree"):
        copy[3](x.partition(2), y)
    with pytest.raises(LaunchError, match="needs its grid"):
        copy(x, y)
    with pytest.raises(LaunchError, match=r"`z` of copy must be a tensor.partition"):
        copy[1](x, y)


def test_a_partition_may_not_overlap_another_argument(client):
    x = client.arange(8, f32)
    with pytest.raises(LaunchError, match="overlaps argument 2"):
        copy(x[:5].partition(2), x[4:])
    copy(x[::2].partition(2), x[1::2])
    assert x.numpy().tolist() == [1, 1, 3, 3, 5, 5, 7, 7]


def test_a_tensor_that_repeats_its_items_cannot_be_partitioned():
    repeated = np.lib.stride_tricks.as_strided(np.zeros(4, np.float32), (3, 4), (0, 4))
    with pytest.raises(LaunchError, match="would overlap"):
        cp.from_dlpack(repeated).partition((1, 4))
    assert cp.from_dlpack(repeated)[:1].partition((1, 2)).grid == (1, 2)


@pytest.mark.without("debug")
def test_more_instances_than_wgpu_has_cubes(client):
    @tile.kernel
    def rows(z: tile.Partition[cp.u8]):
        z.store(tile.index(0) % 251)

    z = client.zeros((70_000, 3), cp.u8)
    rows(z.partition((1, 512)))
    assert np.array_equal(z.numpy()[:, 2], np.arange(70_000) % 251)


MISTAKES = {
    r"shapes \(4, 3\) and \(2,\)": lambda z: tile.zeros((4, 3)) + tile.zeros(2),
    r"shapes \(4, 3\) and \(4, 3\)": lambda z: tile.zeros((4, 3)) @ tile.zeros((4, 3)),
    r"shape \(3,\) cannot be broadcast to shape \(2,\)": lambda z: z.store(tile.zeros(3)),
    r"\(6,\) cannot be reshaped to \(4, 2\)": lambda z: tile.zeros(6).reshape(4, 2),
    "neither true nor false": lambda z: 1 if z.load() > 0 else 2,
    "known at compile time": lambda z: tile.zeros(tile.index(0)),
    "past the limit of 40960": lambda z: tile.zeros((200, 208)),
    "or of 65536 with each axis rounded up": lambda z: tile.zeros((33, 33, 33)),
    "no axis 1": lambda z: tile.sum(z.load(), 1),
    "has no units": lambda z: cp.sync_cube(),
    "only its own tile": lambda z: tile.load(z, 1, 2),
    "only with its arguments": lambda z: [
        tile.reduce(z.load(), 0, lambda a, b, n=n: a + b + n, 0) for n in (tile.index(0),)
    ],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_an_error_at_its_line(message):
    @tile.kernel
    def kernel(z: tile.Partition[f32], body: Comptime[object]):
        body(z)

    mistake = MISTAKES[message]
    with pytest.raises(CompileError, match=message) as caught:
        kernel.compile("spirv", {"z.shape": 2, "body": cp.cube(mistake)})
    assert caught.value.line - mistake.__code__.co_firstlineno in (0, 1)


def test_a_launch_that_starts_early_waits_for_the_one_before(client):
    @tile.kernel
    def following(z: tile.Partition[f32], x: Tensor[f32]):
        cp.wait_for_previous_kernel()
        cp.release_next_kernel()
        z.store(tile.load(x, tile.count(0) - 1 - tile.index(0), z.shape) + 1)

    a, b = client.zeros(4096), client.zeros(4096)
    start = following.configure(programmatic_serialization=True)
    for _ in range(6):
        start(b.partition(256), a)
        a, b = b, a
    assert (a.numpy() == 6).all()


def test_launches_cannot_be_ordered_in_a_loop():
    @tile.kernel
    def kernel(n: int):
        for _ in range(n):
            cp.wait_for_previous_kernel()

    with pytest.raises(CompileError, match="outside the loop"):
        kernel.compile("ptx", arch="sm_90")


def test_a_cube_kernel_has_no_tiles():
    @cp.cube(launch=True)
    def kernel():
        tile.zeros(4)

    with pytest.raises(CompileError, match=r"@tile\.kernel"):
        kernel.compile("ptx")


def test_a_tile_kernel_has_no_units():
    @tile.kernel
    def kernel(z: tile.Partition[f32]):
        z.store(z.load() + cp.UNIT_POS)

    with pytest.raises(CompileError, match="no units, so no UNIT_POS"):
        kernel.compile("spirv", {"z.shape": 2})


def test_a_number_that_control_flow_joins_with_a_tile_fills_one(client):
    @tile.kernel
    def kernel(z: tile.Partition[f32], x: Tensor[f32], n: int):
        total, largest = 0, -np.inf
        for k in range(n):
            part = tile.load(x, (k,), (4,))
            total += part
            largest = np.maximum(largest, part)
        z.store(total + (largest if n > 0 else 7))

    z, x = client.zeros(4), np.arange(12, dtype=np.float32)
    kernel(z.partition(4), client.array(x), 3)
    assert z.numpy().tolist() == (x.reshape(3, 4).sum(0) + x[8:]).tolist()
    kernel(z.partition(4), client.array(x), 0)
    assert z.numpy().tolist() == [7] * 4


@pytest.mark.parametrize("grid", [None, (2, 3)])
def test_a_partition_given_for_a_tensor_keeps_the_axes_of_its_grid(grid):
    @tile.kernel
    def kernel(z: Tensor[f32]):
        place = tile.index(0), tile.index(1)
        tile.store(z, place, tile.full((2, 2), place[0] * tile.count(1) + place[1]))

    z = cp.client("debug").zeros((4, 6))
    kernel.configure(grid)(z.partition((2, 2)))
    assert z.tolist() == np.kron(np.arange(6).reshape(2, 3), np.ones((2, 2))).tolist()


def test_a_tuple_hides_neither_an_overlap_nor_a_partition():
    @tile.kernel
    def first(z: tile.Partition[f32], pair: tuple[Tensor[f32], int]):
        z.store(tile.load_like(pair[0], z))

    @tile.kernel
    def nested(pair: tuple[tile.Partition[f32], int]):
        pair[0].store(1)

    z = cp.client("debug").zeros(4)
    with pytest.raises(LaunchError, match="overlaps argument 2"):
        first(z.partition(2), (z[::-1], 0))
    with pytest.raises(CompileError, match="a parameter of its own"):
        nested[2]((z.partition(2), 0))


def test_a_tile_kernel_may_be_a_method():
    @dataclasses.dataclass(frozen=True)
    class Layer:
        gain: int

        @tile.kernel
        def scale(self, z: tile.Partition[f32]):
            z.store(z.load() * self.gain)

    z = cp.client("debug").ones(3)
    Layer(2).scale(z.partition(2))
    Layer(3).scale[2](z.partition(2))
    (scaled,) = Layer(5).scale.defer(z.partition(2)).sync()
    assert scaled.unpartition().tolist() == [30] * 3


def test_small_tiles_share_a_cube_and_large_ones_move_128_bits():
    assert copy.compile("ptx", {"z.shape": 2, "x.ndim": 1}).manifest["units_per_cube"][0] >= 64
    text = copy.compile("ptx", {"z.shape": (8, 256), "x.ndim": 2}, rewrite=True).text
    assert "ld.global.nc.v4" in text and "st.global.v4" in text


def test_the_dumps_take_tile_kernels(tmp_path):
    assert "tile_store" in python("-m", "cubepy", "dump-ir", "probes/async_add.py").stdout
    done = python("-m", "cubepy", "dump-spirv", "probes/async_add.py", "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "add.json").read_text())["comptime"] == {"z.shape": [2]}
