import dataclasses
import re

import numpy as np
import pytest

import cubepy as cp
from cubepy import ABSOLUTE_POS, CUBE_POS, UNIT_POS, Array, CompileError, cube, f32, i32, u32
from cubepy.compiler.driver import compile_kernel
from cubepy.launch.export import export_request, export_target
from tests.tools import ints, run, run_tool


@cube(launch=True)
def neighbours(out: Array[i32]):
    s = cp.shared(i32, 64)
    s[UNIT_POS] = ABSOLUTE_POS
    cp.sync_cluster()
    other = cp.cluster_shared(s, (cp.CUBE_POS_CLUSTER + 1) % cp.CLUSTER_DIM)
    out[ABSOLUTE_POS] = other[UNIT_POS] * 100 + cp.CLUSTER_POS


@cube(launch=True)
def rotate(x: Array[i32], rounds: int):
    if ABSOLUTE_POS >= len(x):
        return
    for _ in range(rounds):
        taken = x[(ABSOLUTE_POS + 100) % len(x)]
        cp.sync_grid()
        x[ABSOLUTE_POS] = taken
        cp.sync_grid()


@cube(launch=True)
def reverse(out: Array[i32]):
    s = cp.dynamic_shared(i32)
    for n in range(UNIT_POS, len(s), cp.CUBE_DIM):
        s[n] = n
    cp.sync_cube()
    out[UNIT_POS] = s[len(s) - 1 - UNIT_POS]


@cube(launch=True)
def assembly(x: Array[u32], y: Array[f32]):
    cp.wait_for_previous_kernel()
    low, high = cp.inline_ptx(
        'mul.lo.u32 $0, $2, $2; mul.hi.u32 $1, $2, $2; // $ and \\ " stay text\n',
        x[0],
        returns=(u32, u32),
    )
    x[0], x[1] = low, high
    cp.inline_ptx("st.global.f32 [$0], $1;", y[1:], y[0] * 2)
    cp.release_next_kernel()


def compile_for_hopper(kernel, cluster=(1, 1, 1)):
    target = export_target("ptx", "sm_90")
    request = export_request(kernel, kernel._options, target, {}, 64, True, False)
    grid = dataclasses.replace(request.grid, cluster=cluster)
    return compile_kernel(dataclasses.replace(request, grid=grid)).program


def test_each_feature_becomes_its_instruction():
    clustered = compile_for_hopper(neighbours, (2, 1, 1))
    assert b"mapa" in clustered.binary and b"barrier.cluster.wait" in clustered.binary
    assert compile_for_hopper(rotate).plan.needs == {"cooperative"}
    assert b".extern .shared" in compile_for_hopper(reverse).binary
    assert b"griddepcontrol.wait" in compile_for_hopper(assembly).binary


@pytest.mark.only("cuda")
@pytest.mark.parametrize("size", [2, 4])
def test_a_cube_reads_its_neighbours_shared_memory(client, size):
    out = client.zeros(8 * 64, i32)
    neighbours.configure(8, 64, cluster_dim=size)(out)
    cubes, units = np.divmod(np.arange(8 * 64), 64)
    source = cubes - cubes % size + (cubes + 1) % size
    assert np.array_equal(out.numpy(), (source * 64 + units) * 100 + cubes // size)


def test_without_clusters_a_cube_is_its_own_cluster(client):
    (out,) = run(client, neighbours, np.zeros(128, np.int32), count=2, dim=64)
    assert np.array_equal(out, np.arange(128) * 100 + np.arange(128) // 64)


@pytest.mark.only("cuda")
def test_cubes_that_returned_count_as_arrived_at_the_grid_barrier(client):
    x = client.arange(1000)
    for _ in range(3):
        rotate.configure(40, 64, cooperative=True)(x, 2)
    assert np.array_equal(x.numpy(), np.roll(np.arange(1000), -600))


def test_dynamic_shared_memory_has_the_size_of_the_launch(client):
    for items in (100, 25_000 if client.name.startswith("cuda") else 2000):
        out = client.zeros(32, i32)
        reverse.configure(1, 32, dynamic_shared=4 * items)(out)
        assert np.array_equal(out.numpy(), items - 1 - np.arange(32))


@pytest.mark.only("cuda")
def test_inline_ptx(client):
    x, y = run(client, assembly, np.array([3 << 20, 0], np.uint32), np.array([1.5, 0], np.float32))
    assert (x.tolist(), y.tolist()) == ([0, 9 << 8], [1.5, 3.0])


@pytest.mark.without("cuda")
def test_other_clients_refuse_at_the_line(client):
    with pytest.raises(cp.FeatureNotSupported, match=r"cp.sync_grid\(\)") as caught:
        run(client, rotate, ints(0), 1)
    assert caught.value.api == "sync_grid"


def test_an_operand_that_is_not_there_is_a_compile_error():
    @cube(launch=True)
    def kernel(x: Array[i32]):
        x[CUBE_POS] = cp.inline_ptx("add.s32 $0, $1, $2;", x[0], returns=i32)

    with pytest.raises(CompileError, match=r"names \$2"):
        kernel.compile("ptx")


def test_ptxas_keeps_a_comparison_that_only_nan_fails(tmp_path):
    @cube(launch_unchecked=True)
    def kernel(x: Array[f32], out: Array[i32], n: int):
        if ABSOLUTE_POS < n:
            out[ABSOLUTE_POS] = 7 if abs(x[ABSOLUTE_POS]) > -1.0 else 3

    binary = kernel.compile("ptx", arch="sm_90", rewrite=True).binary
    run_tool("ptxas", "-arch=sm_90", "-o", cubin := tmp_path / "kernel.cubin", data=binary)
    assert b"FSETP" in run_tool("nvdisasm", "-c", data=cubin.read_bytes())


def test_a_bf16_that_is_not_stored_is_rounded_once_by_the_quick_instruction():
    @cube(launch=True)
    def kernel(x: Array[cp.bf16], out: Array[f32]):
        out[0] = -x[0] * x[1]

    assert re.findall(r"cvt\.rn\.(bf16\w*)", kernel.compile("ptx", arch="sm_80").text) == ["bf16x2"]
