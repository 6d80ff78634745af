import ctypes
import os

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, UNIT_POS, Array, cube, cuda, dynamic_shared, i32, sync_cube
from cubepy.launch.external import signatures
from cubepy.runtime.cuda import driver
from tests.runtime.kernels import add_to
from tests.tools import ROOT, assemble_ptx, python, run_tool

SCALE = """
.version 7.0
.target sm_75
.address_size 64
// .entry commented(.param .u32 n)
.visible .entry scale(
    .param .u8 small, /* a, b */
    .param .u64 .ptr .global .align 16 x,
    .param .f32 factor,
    .param .align 8 .b8 pair[16]
) {
    .reg .b64 at; .reg .b32 n, extra; .reg .f32 v, f;
    ld.param.u64 at, [x];
    mov.u32 n, %tid.x;
    mad.wide.u32 at, n, 4, at;
    ld.param.f32 f, [factor];
    ld.global.f32 v, [at];
    mul.f32 v, v, f;
    ld.param.u8 n, [small];
    ld.param.u32 extra, [pair + 8];
    add.u32 n, n, extra;
    cvt.rn.f32.u32 f, n;
    add.f32 v, v, f;
    st.global.f32 [at], v;
    ret;
}
.visible .entry nothing { ret; }
"""
PAIR = np.array([0, 100], np.int64)


def test_signatures_are_read_from_ptx():
    assemble_ptx(SCALE.encode())
    found = {name: [p[1:] for p in listed] for name, listed in signatures(SCALE).items()}
    assert found == {
        "scale": [("u", 1, 1), ("u", 8, 8), ("f", 4, 4), ("bytes", 16, 8)],
        "nothing": [],
    }


def test_the_runtimes_own_ptx_assembles():
    for name in ("gather", "condition"):
        text = (ROOT / f"cubepy/runtime/cuda/{name}.ptx").read_bytes()
        run_tool("ptxas", "-arch=sm_90", "-c", "-o", os.devnull, data=text)


def test_an_old_driver_names_the_api_and_its_version():
    with pytest.raises(cubepy.FeatureNotSupported, match=r"has CUDA 12\.2") as caught:
        driver.require("conditional graphs", 12020)
    assert (caught.value.api, caught.value.since) == ("cuGraphConditionalHandleCreate", "12.4")


@pytest.mark.only("cuda")
def test_external_ptx(client):
    library = cuda.Library.load_ptx(SCALE)
    scale, x, host = library.kernel("scale"), client.arange(4, np.float32), np.ones(4, np.float32)
    scale[1, 4](7, x, 2.0, PAIR)
    scale.launch(client, 1, 4, 1, host, pair=PAIR.tobytes(), factor=3)
    scale.configure(1, 2, priority=-1).defer(0, x[2:], -1.0, PAIR).sync()
    library.kernel("nothing")[1, 1]()
    assert x.numpy().tolist() == [107, 109, -11, -13]
    assert host.tolist() == [104] * 4
    for error, words, arguments in [
        (TypeError, "given 3 arguments", (7, x, 2.0)),
        (ValueError, "does not fit", (256, x, 2.0, PAIR)),
        (TypeError, "not a pointer", (7, x, x, PAIR)),
        (ValueError, "16 bytes", (7, x, 2.0, b"short")),
        (ValueError, "contiguous", (7, x[::2], 2.0, PAIR)),
        (ValueError, "move it", (7, cubepy.client("cpu").zeros(4), 2.0, PAIR)),
    ]:
        with pytest.raises(error, match=words):
            scale[1, 2](*arguments)
    with pytest.raises(ValueError, match="it has: scale, nothing"):
        library.kernel("commented")
    with pytest.raises(cubepy.CompileError, match="line"):
        cuda.Library.load_ptx(SCALE.replace("mul.f32", "mull.f32"))


@pytest.mark.only("cuda")
def test_occupancy(client):
    for kernel in (cuda.Library.load_ptx(SCALE).kernel("scale"), add_to):
        plain = cuda.max_active_cubes(kernel, 128)
        assert plain == cuda.max_active_cubes(kernel, 128, flags=1) > 0
        room = cuda.available_dynamic_shared(kernel, 2, 128)
        assert 1 <= cuda.max_active_cubes(kernel, 128, room) <= 2 < plain
        assert cuda.suggest_dim(kernel) % 32 == 0
        with pytest.raises(ValueError, match="room for"):
            cuda.available_dynamic_shared(kernel, 1000, 128)


@pytest.mark.only("cuda")
def test_entry_points(client):
    found, version = cuda.driver_entry_point("cuDriverGetVersion"), ctypes.c_int()
    assert found.status == cuda.EntryPointStatus.SUCCESS
    assert (
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(found.address)(ctypes.byref(version)) == 0
    )
    assert version.value == cuda.driver_version()
    assert cuda.driver_entry_point("cuNoSuchThing") == (0, cuda.EntryPointStatus.SYMBOL_NOT_FOUND)


@cube(launch=True)
def through_shared(out: Array[i32]):
    cells = dynamic_shared(i32)
    cells[len(cells) - 1 - UNIT_POS] = UNIT_POS + len(cells)
    sync_cube()
    out[ABSOLUTE_POS] = cells[len(cells) - 2 + UNIT_POS]


def test_dynamic_shared_memory(client):
    for size in (64, 100_000 if client.name.startswith("cuda") else 4096, 64):
        out = client.zeros(2, i32)
        through_shared.configure(1, 2, dynamic_shared=size)(out)
        assert out.numpy().tolist() == [size // 4 + 1, size // 4]
    with pytest.raises(cubepy.LaunchError, match=r"limit of \d+ bytes"):
        through_shared.configure(1, 2, dynamic_shared=1 << 24)(out)


def test_hints_change_no_result(client):
    x = client.zeros(8, i32)
    hinted = add_to.configure(
        2, 4, priority=-1, shared_carveout=50, programmatic_serialization=True
    )
    hinted(x, 2)
    assert x.numpy().tolist() == [2] * 8


@pytest.mark.only("cuda")
def test_attributes_keep_the_cubes_as_written(client):
    x = client.zeros(32 * 256, i32)
    add_to.configure(32, 256, cooperative=True)(x, 1)
    add_to.configure(32, 256, raw_attributes={10: 1})(x, 1)
    with pytest.raises(cubepy.LaunchError, match=r"limit is \d+ cubes"):
        add_to.configure(100_000, 256, cooperative=True)(x, 1)
    with pytest.raises(cubepy.LaunchError, match="refuses"):
        add_to.configure(32, 256, raw_attributes={9999: 1})(x, 1)
    if "clusters" in client.properties.features:
        for size in (2, 16):
            add_to.configure(32, 256, cluster_dim=size)(x, 0)
        with pytest.raises(cubepy.LaunchError, match=r"limit of \d+ cubes"):
            add_to.configure(32, 256, cluster_dim=32)(x, 1)
    assert (x.numpy() == 2).all()


@pytest.mark.without("cuda")
@pytest.mark.parametrize(
    "asked", [{"cluster_dim": 2}, {"cooperative": True}, {"raw_attributes": {10: 1}}], ids=str
)
def test_other_clients_refuse_what_they_cannot_honour(client, asked):
    with pytest.raises(cubepy.FeatureNotSupported) as caught:
        add_to.configure(2, 1, **asked)(client.zeros(2, i32), 1)
    assert caught.value.api in asked


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"cluster_dim": 2}, "multiple of cluster_dim"),
        ({"cluster_dim": 0}, "1 or more"),
        ({"shared_carveout": 101}, "to 100"),
        ({"dynamic_shared": -1}, "from 0"),
        ({"cooperative": "yes"}, "True or False"),
        ({"priority": 1, "raw_attributes": [(8, 1)]}, "twice"),
        ({"raw_attributes": [3]}, "pair"),
        ({"raw_attributes": {1: bytes(65)}}, "64 bytes"),
        ({"stream": 0}, "client.stream"),
    ],
)
def test_bad_attributes(asked, words):
    with pytest.raises(cubepy.LaunchError, match=words):
        add_to.configure(3, 1, **asked)


STICKY = """
import cubepy
from tests.runtime.cuda.test_cuda import PAIR, SCALE
client = cubepy.client("cuda")
cubepy.cuda.Library.load_ptx(SCALE).kernel("scale")[1, 1](0, 16, 1.0, PAIR)
for attempt in (client.sync, lambda: client.zeros(1).numpy()):
    try:
        attempt()
    except cubepy.DeviceError as error:
        print(error)
"""


@pytest.mark.only("cuda")
def test_a_sticky_fault_says_that_the_context_is_lost(client):
    done = python("-c", STICKY)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("context is lost") == 2
