"""Profiles of the platforms that the tests cannot run on.

A profile is the machine's own adapter, opened with another platform's name, features and limits.
So it tests what cubepy does for that platform, and says nothing of that platform's drivers.
"""

import contextlib
import dataclasses
import functools
import sys
from unittest import mock

import numpy as np
import pytest

from cubepy.codegen.targets import VULKAN_FEATURES, spirv_target
from cubepy.errors import DeviceError
from cubepy.runtime.debug import planes
from cubepy.runtime.debug.client import rewriting_client
from cubepy.runtime.wgpu import adapters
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
