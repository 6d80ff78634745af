"""Exports, launched from their manifests alone."""

import random
import struct

import numpy as np
import pytest

import cubepy as cp
from cubepy import (
    ABSOLUTE_POS,
    Array,
    CompileError,
    Comptime,
    F,
    LaunchError,
    Tensor,
    cube,
    f32,
    u8,
)
from cubepy.launch.export import export_request, export_target, values_of
from tests.schedules import at_random, forcing

FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d"}


@pytest.fixture(scope="module")
def device():
    cp.client("wgpu")
    import wgpu

    adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    return adapter.request_device_sync(required_features=["shader-int64"])


def dispatch(device, compiled, count, **arguments):
    """Gives each buffer's bytes afterwards, by its name or kind."""
    manifest = compiled.manifest
    extent = count * manifest["written_dim"][0]
    cubes = (
        count if manifest["count"] == "as written" else -(-extent // manifest["units_per_cube"][0])
    )
    cubes = min(cubes, manifest["cube_limit"] or cubes)

    def number(field):
        if field["kind"] in ("count", "extent", "cubes"):
            return {"count": count, "extent": extent, "cubes": cubes}[field["kind"]]
        given = arguments[field["name"]]
        if field["kind"] in ("shape", "stride"):
            sizes = (
                given.shape
                if field["kind"] == "shape"
                else np.array(given.strides) // given.itemsize
            )
            return sizes[field["axis"]]
        return given if field["kind"] == "scalar" else given.size

    buffers, layout = {}, []
    for binding in manifest["bindings"]:
        data = bytearray(arguments[binding["name"]].tobytes() if "name" in binding else 128)
        for field in binding.get("fields", ()):
            struct.pack_into(FORMATS[field["type"]], data, field["offset"], number(field))
        data += bytes(-len(data) % manifest["assumes"]["size_multiple"])
        buffer = device.create_buffer_with_data(data=data, usage="STORAGE|COPY_SRC")
        buffers[binding.get("name", binding["kind"])] = buffer
        kind = "read-only-storage" if binding["access"] == "read" else "storage"
        layout.append(
            {"binding": binding["binding"], "visibility": "COMPUTE", "buffer": {"type": kind}}
        )
    group = device.create_bind_group_layout(entries=layout)
    stage = {"module": device.create_shader_module(code=compiled.binary), "entry_point": "main"}
    whole = device.create_pipeline_layout(bind_group_layouts=[group])
    entries = [{"binding": n, "resource": {"buffer": b}} for n, b in enumerate(buffers.values())]
    encoder = device.create_command_encoder()
    work = encoder.begin_compute_pass()
    work.set_pipeline(device.create_compute_pipeline(layout=whole, compute=stage))
    work.set_bind_group(0, device.create_bind_group(layout=group, entries=entries))
    work.dispatch_workgroups(cubes)
    work.end()
    device.queue.submit([encoder.finish()])
    return {name: bytes(device.queue.read_buffer(buffer)) for name, buffer in buffers.items()}


@cube(launch=True)
def mix(unused: Array[f32], shift: u8, t: Tensor[F], scale: F, out: Array[F], n: int):
    if ABSOLUTE_POS < n:
        out[ABSOLUTE_POS] = t[ABSOLUTE_POS, 1] * scale + shift


@pytest.mark.parametrize("n", [70, 71])
def test_scalars_shapes_and_faults(device, n):
    compiled = mix.compile("spirv", {"t.ndim": 2})
    kinds = [binding["kind"] for binding in compiled.manifest["bindings"]]
    assert kinds == ["array", "tensor", "array", "scalars", "status"]
    t, out = np.arange(210, dtype="f4").reshape(70, 3), np.zeros(80, "f4")
    found = dispatch(device, compiled, 2, unused=out, shift=200, t=t, scale=0.5, out=out, n=n)
    assert np.frombuffer(found["out"], "f4").tolist() == [*(t[:, 1] * 0.5 + 200), *[0] * 10]
    status = compiled.manifest["status"]
    (fault,) = struct.unpack_from("I", found["status"], status["offsets"]["fault"])
    if n == 70:
        assert fault == 0
    else:
        assert status["faults"][fault - 1]["message"] == "axis 0 of `t`"
        assert struct.unpack_from("qq", found["status"], status["offsets"]["first"]) == (70, 70)


@cube(launch_unchecked=True)
def double(x: Array[F], n: Comptime[int]):
    if ABSOLUTE_POS < n:
        x[ABSOLUTE_POS] *= 2


@pytest.mark.parametrize("rewrite", [False, True])
def test_only_a_rewritten_export_changes_the_count(device, rewrite):
    with forcing(at_random(random.Random(0))):
        compiled = double.compile("spirv", {"n": 5001, "F": cp.f16}, rewrite=rewrite)
    assert (compiled.manifest["count"] == "as written") == (not rewrite)
    assert rewrite or compiled.manifest["cube_dim"] == [64, 1, 1]
    x = (np.arange(6000) % 999).astype("f2")
    found = np.frombuffer(dispatch(device, compiled, 80, x=x)["x"], "f2")
    assert np.array_equal(found, np.where(np.arange(6000) < 5001, 2 * x, x))


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100"])
def test_ptx_for_each_architecture(arch):
    assert f".target {arch}" in double.compile("ptx", {"n": 9, "F": cp.bf16}, arch=arch).text


def test_what_cannot_be_exported_says_why():
    with pytest.raises(CompileError, match="needs a value for `n`"):
        double.compile("spirv")
    with pytest.raises(LaunchError, match="unknown target"):
        double.compile("metal", {"n": 1})
    with pytest.raises(cp.FeatureNotSupported, match="unknown architecture"):
        double.compile("ptx", {"n": 1}, arch="sm_9")


@pytest.mark.parametrize("transposed", [False, True])
def test_a_rewritten_export_knows_all_that_a_launch_on_plain_tensors_does(transposed):
    client, launcher = cp.client("cpu"), mix[2, 64]
    t = client.zeros((64, 64))
    values = [client.zeros(64), 1, t.T if transposed else t, 1.0, client.zeros(64), 1]
    launched = launcher._dispatcher.request(launcher, values)[1]
    target = export_target("spirv", None)
    exported = export_request(mix, mix._options, target, values_of(launched), 64, True, True)
    assert (exported.arguments[2], exported.grid) == (launched.arguments[2], launched.grid)
