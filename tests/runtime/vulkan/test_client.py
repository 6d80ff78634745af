"""What the vulkan client does in its own way. The rest of the suite covers what it shares."""

import dataclasses
import gc
import itertools
import os
import random

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, PLANE_DIM, Array, Tensor, cube, f32, i32
from cubepy.runtime import devices
from cubepy.runtime.vulkan import api
from cubepy.runtime.vulkan import client as vulkan
from cubepy.runtime.vulkan.device import Device
from cubepy.runtime.vulkan.heaps import Heap
from tests.runtime.kernels import add_to
from tests.runtime.vulkan.variants import vulkan_without
from tests.tools import ints, python, run

pytestmark = pytest.mark.only("vulkan")


def test_a_heap_gives_regions_apart_and_takes_them_all_back(client):
    device, rng = client._device, random.Random(0)
    heap, live = Heap(device.vk, device.handle, device.adapter, mapped=True), []
    for _ in range(3000):
        if live and rng.random() < 0.45:
            heap.free(live.pop(rng.randrange(len(live))))
        else:
            live.append(heap.allocate(size := rng.randrange(1, 1 << rng.randrange(1, 18))))
            assert live[-1].size >= size and live[-1].start + size <= live[-1].chunk.size
    spans = sorted((region.address, region.address + region.size) for region in live)
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
    assert len(heap._chunks) < 8
    for region in live:
        heap.free(region)
    heap.trim()
    assert not heap._chunks


def test_more_tensors_than_a_driver_has_allocations(client):
    tensors = [client.array(ints(n)) for n in range(4200)]
    for x in tensors[::3]:  # and more than a kernel keeps descriptor sets for
        add_to[1, 1](x, 1)
    found = np.concatenate(client.read(*tensors))
    np.testing.assert_array_equal(found, np.arange(4200) + (np.arange(4200) % 3 == 0))


def test_transfers_in_several_pieces(client):
    data = np.random.default_rng(0).integers(0, 256, (40 << 20) + 3, np.uint8)
    x, y = client.array(data), client.array(data[:70_001])
    first, middle, last = client.read(y[1:], x[5:], y[:7])
    assert (first == data[1:70_001]).all() and (middle == data[5:]).all()
    assert (last == data[:7]).all()


def test_freed_memory_and_dropped_kernels_go_back_to_the_driver(client):
    own = vulkan_without()

    @cube(launch=True)
    def fill(x: Array[i32]):
        x[ABSOLUTE_POS] = 7

    fill[1, 4](x := own.empty(5 << 20, i32))
    assert x[:5].tolist()[:4] == [7] * 4
    held, pipelines = len(own._device._memory._chunks), len(own._pipelines)
    del fill, x
    gc.collect()
    own.empty_cache()
    assert len(own._device._memory._chunks) < held and len(own._pipelines) < pipelines
    assert not own._device._retired and not own._device._staging._chunks


def test_numbers_that_are_too_many_to_push_keep_each_launchs_values(client):
    @cube(launch=True)
    def total(out: Array[np.int64], at: int, terms: tuple[(np.int64,) * 20]):
        out[at] = sum(terms)

    out = client.zeros(3, np.int64)
    for n in range(3):
        total[1, 1](out, n, tuple(range(n << 40, (n << 40) + 20)))
    assert out.tolist() == [sum(range(n << 40, (n << 40) + 20)) for n in range(3)]


def test_launches_that_share_or_change_their_tensors(client):
    @cube(launch=True)
    def count(x: Array[i32]):
        x[0] += 1

    tensors, order = [client.zeros(1, i32) for _ in range(3)], [0, 0, 1, 0, 2, 2, 1, 0]
    for step, n in enumerate(order):
        count[1, 1](tensors[n])
        if step == 4:  # the next launch starts a batch, in which nothing is bound
            client.sync()
    assert [x.item() for x in tensors] == [order.count(n) for n in range(3)]


def test_parts_of_one_tensor_are_read_and_written_at_once(client):
    @cube(launch=True)
    def double(x: Tensor[f32], out: Tensor[f32]):
        out[ABSOLUTE_POS] = 2 * x[ABSOLUTE_POS]

    x = client.arange(30, f32)
    double.forall(13)(x[1:14], x[14:27])
    assert x.tolist() == [*range(14), *range(2, 28, 2), 27, 28, 29]


def test_the_planes_size_is_known_before_a_launch(client):
    @cube(launch=True)
    def width(out: Array[i32]):
        out[0] = cubepy.plane_sum(1)
        out[1] = PLANE_DIM

    (found,) = run(client, width, ints(0, 0), dim=128)
    assert found.tolist() == [client.properties.plane_size] * 2


def test_a_device_without_timestamps_is_timed_by_the_host(client):
    own = vulkan.VulkanClient("vulkan:0", dataclasses.replace(client._adapter, timestamp_bits=0))
    start = own.default_stream.record()
    add_to[1, 4](own.zeros(4, i32), 1)
    assert start.elapsed(own.default_stream.record()) > 0


def test_a_short_counter_of_time_may_wrap(client):
    adapter = dataclasses.replace(client._adapter, timestamp_bits=36)
    clock = vulkan.Clock(Device(adapter))
    times = [2**36 - 5, 2**36 + 9, 2**36 - 1, 2**36 + 2**34]
    assert [clock._unwrapped(ticks % 2**36) for ticks in times] == times


def test_a_failed_submission_is_never_forgotten(client, monkeypatch):
    device = Device(client._adapter)
    buffer = device.buffer(256)
    monkeypatch.setattr(device.vk, "vkQueueSubmit", lambda *_: -4, raising=False)
    for _ in range(2):
        with pytest.raises(cubepy.DeviceError, match=r"has been lost.*VK_ERROR_DEVICE_LOST"):
            device.read([(buffer, 0, 4)])


@pytest.mark.parametrize(
    ("driver", "expected"),
    [(api.VK_DRIVER_ID_NVIDIA_PROPRIETARY, "vulkan"), (api.VK_DRIVER_ID_MESA_LLVMPIPE, "wgpu")],
)
def test_it_is_the_default_only_on_a_tested_driver(client, monkeypatch, driver, expected):
    adapter = dataclasses.replace(client._adapter, driver=driver)
    monkeypatch.setattr(vulkan, "adapters", lambda: [adapter])
    monkeypatch.setattr(devices, "_gpu_count", lambda kind: kind != "cuda")
    assert devices._first_usable(str) == expected


def test_no_driver_is_named_as_the_cause(client):
    code = "import cubepy; cubepy.client('vulkan')"
    absent = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], "/absent.json")
    assert "no device has Vulkan 1.2 or later: install" in python("-c", code, **absent).stderr


FORKING = """
import os, sys, cubepy
x = cubepy.client("vulkan").zeros(4)
if not os.fork():
    try:
        x.numpy()
    except cubepy.DeviceError as error:
        print(error)
    sys.exit()
print(os.wait()[1], x.tolist())
"""


def test_a_forked_child_is_refused_and_the_parent_goes_on(client):
    child, parent = python("-c", FORKING).stdout.splitlines()
    assert "forked child" in child and parent == "0 [0.0, 0.0, 0.0, 0.0]"


MISUSE = """
import cubepy
device = cubepy.client("vulkan")._device
device.copy(buffer := device.buffer(256), 0, buffer, 4, 64)  # the two ranges overlap
"""


@pytest.mark.skipif("validation" not in os.environ.get("VK_INSTANCE_LAYERS", ""), reason="no layer")
def test_the_validation_layer_is_heard(client):
    assert "Validation Error" in python("-c", MISUSE).stdout
