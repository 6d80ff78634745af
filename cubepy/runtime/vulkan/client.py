"""Tensors as storage buffers, and kernels as SPIR-V. All streams share one Vulkan queue."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import struct
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from cubepy.codegen.abi import Program, layout
from cubepy.errors import FeatureNotSupported
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.runtime.backend import Call, LaunchCode
from cubepy.runtime.buffers import BufferClient
from cubepy.runtime.client import Client
from cubepy.runtime.memory import Block
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Tensor
from cubepy.runtime.vulkan import api
from cubepy.runtime.vulkan.adapters import Adapter, adapters
from cubepy.runtime.vulkan.clock import Clock
from cubepy.runtime.vulkan.device import Device
from cubepy.runtime.vulkan.heaps import Region
from cubepy.runtime.vulkan.pipelines import COMPUTE, Pipeline

_SLOT_BYTES = 65536
_WHOLE_BLOCKS = 512  # a limit on sizes is rounded down to a multiple of this


def device_count() -> int:
    return len(adapters())


def hardware_count() -> int:
    return sum(adapter.is_hardware for adapter in adapters())


def is_tested() -> bool:
    """Whether the first device has a hardware driver on which this client has been tested."""
    return adapters()[0].is_nvidia


def open_device(index: int) -> Client:
    return VulkanClient(f"vulkan:{index}", adapters()[index])


class VulkanClient(BufferClient):
    _device: Device

    def __init__(self, name: str, adapter: Adapter) -> None:
        self._adapter, device = adapter, Device(adapter)
        self._driver = adapter.driver_version
        self._is_tried = adapter.is_nvidia or adapter.is_lavapipe
        self._pipelines: set[Pipeline] = set()
        self._dropped: deque[Pipeline] = deque()  # whose launch code is gone
        self._largest_binding = adapter.largest_binding & -_WHOLE_BLOCKS
        most = adapter.largest_allocation & -_WHOLE_BLOCKS
        target = adapter.target()
        if "matrices" in adapter.features:
            from cubepy.runtime.vulkan.matrices import find_products  # it loads the back end

            target = dataclasses.replace(target, matrices=find_products(device, target))
        super().__init__(
            name,
            target,
            adapter.name,
            adapter.is_hardware,
            most if "addresses" in adapter.features else min(most, self._largest_binding),
            device,
            Clock(device),
            max(adapter.limits.minStorageBufferOffsetAlignment, WIDE_ACCESS),
        )

    def _most_cached(self) -> int:
        return self._adapter.memory_bytes // 2

    def _is_addressed(self, tensor: Tensor[Any]) -> bool:
        start = tensor._first - tensor._first % self._alignment
        return tensor._last - start > self._largest_binding

    def _new_block(self, size: int) -> Block:
        if "addresses" not in self._adapter.features:
            return super()._new_block(size)
        region = self._device.buffer(size)
        return Block((region, size), region.address, size)

    def _binding(self, tensor: Tensor[Any]) -> tuple[Any, int, int]:
        buffer, start, size = super()._binding(tensor)
        if size <= 0 or start < 0:  # an empty view past an end, and Vulkan has no empty binding
            return buffer, 0, WIDE_ACCESS
        return buffer, start, min(size, self._largest_binding)

    def _free_blocks(self, blocks: Sequence[Block]) -> None:
        with self._device.lock:
            self._destroy_dropped()
            for pipeline in self._pipelines:
                pipeline.release_sets()
            self._device.release([block.handle[0] for block in blocks])

    def _destroy_dropped(self) -> None:
        """Hold the device's lock."""
        while self._dropped:
            self._pipelines.discard(pipeline := self._dropped.pop())
            pipeline.destroy()

    @functools.cached_property
    def _slots(self) -> Region:
        """For the numbers that are too many to push. Each launch writes its own just before."""
        return self._device.buffer(_SLOT_BYTES)

    def _launch_code(self, program: Program, call: Call) -> LaunchCode:
        plan, device, vk = program.plan, self._device, self._device.vk
        slots = struct.Struct(layout(plan.slots)[0])
        pushes = bool(plan.slots) and plan.pushes_slots
        in_buffer = bool(plan.slots) and not pushes
        addressed = {slot.position for slot in plan.slots if slot.kind == "address"}
        pairs = zip(call.tensors, plan.bindings, strict=False)
        bound = [tensor for tensor, binding in pairs if binding.position not in addressed]
        own = [binding.name for binding in plan.bindings[len(call.tensors) :]]
        self._check_limits(plan.kernel, bindings := len(bound) + len(own) + in_buffer, slots.size)
        whole_planes = plan.grid.dim[0] % (self._target.plane or plan.grid.units + 1) == 0
        pipeline = Pipeline(
            device, plan.kernel, program.binary, bindings, slots.size * pushes, whole_planes
        )

        def bind(key: Hashable, tensors: tuple[Tensor[Any], ...], queue: Queue) -> Any:
            ranges = [*map(self._binding, (*tensors, *(queue.buffers[name] for name in own)))]
            if in_buffer:
                ranges.insert(len(tensors), (self._slots, 0, _SLOT_BYTES))
            return pipeline.bind(key, ranges)

        weakref.finalize(bind, self._dropped.append, pipeline).atexit = False
        with device.lock:
            device.batching.is_quick = False  # nothing is known of this kernel
            self._destroy_dropped()
            self._pipelines.add(pipeline)
        packed = f"pack({', '.join(call.numbers)})"
        key = "".join(f"{tensor}._first, " for tensor in bound)
        tensors = "".join(f"{tensor}, " for tensor in bound)
        point = api.VK_PIPELINE_BIND_POINT_COMPUTE
        key = f"({key}queue,)" if bound else "queue"
        finding = f"bound = sets.get(key := {key}) or bind(key, ({tensors}), queue)"
        rebinding = [
            "if device.bound is not bound:",
            "    device.bound = None",  # neither the old set nor the new, if this is interrupted
            f"    bind_sets(commands, {point}, layout, 0, 1, bound, 0, None)",
            "    device.bound = bound",
        ]
        locked = [
            *[finding] * (bindings > 0),
            *[f"device.update(slot_buffer, 0, {packed})"] * in_buffer,
            f"if device.pipeline is not pipeline: device.use(pipeline, {pipeline.handle})",
            "commands = device.recorded",
            "device.barrier()",
            *rebinding * (bindings > 0),
            *[f"push(commands, layout, {COMPUTE}, 0, {slots.size}, {packed})"] * pushes,
            "dispatch(commands, x, y, z)",
        ]
        with device.lock:
            slot_buffer = self._slots if in_buffer else None
        names = {
            "pack": slots.pack,
            "slot_buffer": slot_buffer,
            "sets": pipeline.sets,
            "bind": bind,
            "device": device,
            "pipeline": pipeline,
            "layout": ctypes.c_uint64.from_param(pipeline.layout),
            "bind_sets": vk.unconverted("vkCmdBindDescriptorSets"),
            "push": vk.unconverted("vkCmdPushConstants"),
            "dispatch": vk.unconverted("vkCmdDispatch"),
        }
        return LaunchCode(self._launch_lines(plan, own, locked), names)

    def _check_limits(self, kernel: str, bindings: int, slot_bytes: int) -> None:
        limits = self._adapter.limits
        most = min(
            limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers
        )
        if bindings > most:
            raise FeatureNotSupported(
                f"{kernel} needs {bindings} buffers; {self.name} binds at most {most}", "buffers"
            )
        if slot_bytes > _SLOT_BYTES:
            raise FeatureNotSupported(
                f"{kernel} takes {slot_bytes} bytes of numbers; {self.name} passes at most "
                f"{_SLOT_BYTES}",
                "scalars",
            )
