"""Profiles of the platforms that the tests cannot run on.

A profile is the machine's own adapter, opened with another platform's name, features and limits.
So it tests what cubepy does for that platform, and says nothing of that platform's drivers.
"""

import contextlib
import dataclasses
import functools
import re
import sys
from unittest import mock

import numpy as np
import pytest

from cubepy.codegen.spirv import writer
from cubepy.codegen.targets import VULKAN_FEATURES, spirv_target
from cubepy.errors import DeviceError
from cubepy.runtime.debug import planes
from cubepy.runtime.debug.client import rewriting_client
from cubepy.runtime.wgpu import adapters, native, pipelines
from cubepy.runtime.wgpu import client as wgpu_client

_F64, _ATOMIC_I64 = "shader-f64", "shader-int64-atomic-all-ops"
_OPTIONAL = (_F64, _ATOMIC_I64, "shader-int64", "shader-float32-atomic")
_PLANES = ("subgroup", "subgroup-barrier")
_SMALL = {"max-compute-workgroup-storage-size": 16384, "max-compute-invocations-per-workgroup": 256}
# What its adapter says of itself, the features that it lacks, and its limits.
PROFILES = {
    "metal": ({"backend_type": "Metal"}, (_F64, _ATOMIC_I64, "memory-decoration-coherent"), {}),
    "direct3d": ({"backend_type": "D3D12"}, (*_OPTIONAL, *_PLANES), {}),
    "mobile": ({}, _OPTIONAL, _SMALL),
    "unknown planes": ({}, (), {}),
}


class Adapter:
    def __init__(self, real, info=(), lacking=(), limits=()):
        self.info = dict(real.info) | dict(info)
        self.features = set(real.features) - set(lacking)
        self.limits = dict(real.limits) | dict(limits)
        self.request_device_sync = real.request_device_sync


def open_as(profile, **info):
    """A new client. Like the real ones, it is not told the size of its planes."""
    own_info, lacking, limits = PROFILES[profile]
    try:
        real = adapters.adapters()[0]
    except DeviceError as error:
        pytest.skip(f"needs a wgpu adapter: {error}")
    adapter = Adapter(real, own_info | info, lacking, limits)
    with (
        mock.patch.object(wgpu_client, "adapters", lambda: [adapter]),
        mock.patch.object(wgpu_client, "plane_size", lambda _: None),
        mock.patch.object(adapters, "plane_size", lambda _: None),
    ):
        return wgpu_client.WgpuClient(0)


client_as = functools.cache(open_as)


def watch_modules(monkeypatch):
    """A list that gets the text of each SPIR-V module that wgpu is given."""
    texts, load = [], pipelines.Pipeline.__init__

    def recording(self, client, program, tensors):
        texts.append(program.describe())
        load(self, client, program, tensors)

    monkeypatch.setattr(pipelines.Pipeline, "__init__", recording)
    return texts


def stores_a_component(text):
    """Whether it stores through a pointer that goes past an array of vectors into one of them."""
    made = {line[0]: line[2:] for line in map(str.split, text.splitlines()) if "=" in line}
    for pointer in re.findall(r"OpStore (%\d+)", text):
        if made[pointer][0] == "OpAccessChain":
            _, _, variable, *path = made[pointer]
            kind = made[made[variable][1]][2]
            for _ in path[:-1]:
                kind = made[kind][1]
            if made[kind][0] == "OpTypeVector":
                return True
    return False


def deepest_expression(text):
    depths = {}
    for result, name, rest in re.findall(r"(%\d+) = Op(\w+) %\d+(.*)", text):
        depths[result] = (name != "Load") * (
            1 + max([0, *(depths.get(x, 0) for x in rest.split())])
        )
    return max(depths.values())


def has_planes_of_longs(text):
    kinds = re.findall(r"OpGroupNonUniform\w+ (%\d+)", text)
    return not set(kinds).isdisjoint(re.findall(r"(%\d+) = OpTypeInt 64", text))


def compare_carelessly(monkeypatch):
    """Has the driver take NaN for less than any number, as fast maths would let it."""
    plain = writer.Writer.arithmetic

    def careless(self, name, source, result, args):
        if name == "lt" and source.is_float:
            return self.let("LogicalNot", result, plain(self, "le", source, result, args[::-1]))
        return plain(self, name, source, result, args)

    monkeypatch.setattr(writer.Writer, "arithmetic", careless)


def skip_launches(monkeypatch):
    """Has the driver silently skip each launch, as Metal does one that has too many registers."""

    class Skipping:
        def __getattr__(self, name):
            return (lambda *_: None) if "Dispatch" in name else getattr(native.lib, name)

    monkeypatch.setattr(pipelines, "lib", Skipping())


def _ballot(batch, units, op, value):
    """The interpreter's own is for 32 lanes."""
    votes = planes._by_lane(batch, units, value, False)
    bits = (votes << np.arange(votes.shape[1], dtype=np.uint64)).sum(1)
    return bits[batch.plane].astype(op.result.type.dtype)


@contextlib.contextmanager
def interpreter_with_planes(size, known):
    """The strict interpreter, on the code for a Vulkan device whose planes have that size."""
    modules = [m for name, m in sys.modules.items() if name.startswith("cubepy.runtime.debug.")]
    with contextlib.ExitStack() as stack:
        for module in (module for module in modules if hasattr(module, "PLANE")):
            stack.enter_context(mock.patch.object(module, "PLANE", size))
        stack.enter_context(mock.patch.object(planes, "ballot", _ballot))
        target = spirv_target(
            [*VULKAN_FEATURES, *["least_planes"] * known],
            least_plane=size if known else 4,
            shared_bytes=32768,
        )
        client = rewriting_client.__wrapped__(target)
        client.name = "wgpu:interpreted"  # so that the library takes its paths for a GPU
        client.properties = dataclasses.replace(
            client.properties, plane_size=size if known else None
        )
        yield client
        client.sync()
