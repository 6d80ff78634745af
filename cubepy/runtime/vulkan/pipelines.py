"""A program as a Vulkan pipeline, with the descriptor sets that its launches have used."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from ctypes import byref
from functools import partial
from typing import Any

from cubepy.runtime.vulkan import api
from cubepy.runtime.vulkan.device import Device
from cubepy.runtime.vulkan.heaps import Region
from cubepy.runtime.vulkan.loader import array, check, new

COMPUTE = api.VK_SHADER_STAGE_COMPUTE_BIT
_STORAGE = api.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_KEPT_SETS = 1024
_FIRST_POOL = 8  # sets; each later pool holds as many as all the earlier ones


class Pipeline:
    """Its handles live until `destroy`. Hold the device's lock for all but its construction."""

    def __init__(
        self,
        device: Device,
        name: str,
        binary: bytes,
        bindings: int,
        pushed_bytes: int,
        whole_planes: bool,
    ) -> None:
        """With `whole_planes`, a cube's X size is a multiple of the plane's."""
        self.device, self._bindings = device, bindings
        self.sets: dict[Hashable, Any] = {}  # each a pointer to the handle, ready to be bound
        self._pools: list[int] = []
        self._room = 0  # for more sets, in the last pool
        self.handle = self.layout = self._set_layout = 0
        try:
            self._make_layouts(pushed_bytes, f"load {name}")
            self._compile(binary, whole_planes, f"compile {name} for {device.adapter.name}")
        except BaseException:
            self._destroy_now()
            raise

    def _make_layouts(self, pushed_bytes: int, doing: str) -> None:
        vk, kind = self.device.vk, "VkDescriptorSetLayoutBinding"
        each = {"descriptorType": _STORAGE, "descriptorCount": 1, "stageFlags": COMPUTE}
        entries = array(kind, [new(kind, binding=n, **each) for n in range(self._bindings)])
        one_set = new(
            "VkDescriptorSetLayoutCreateInfo", bindingCount=len(entries), pBindings=entries
        )
        self._set_layout = vk.make("vkCreateDescriptorSetLayout", one_set, doing)
        whole = new(
            "VkPipelineLayoutCreateInfo",
            setLayoutCount=1,
            pSetLayouts=ctypes.c_uint64(self._set_layout),
            pushConstantRangeCount=int(pushed_bytes > 0),
            pPushConstantRanges=new("VkPushConstantRange", stageFlags=COMPUTE, size=pushed_bytes),
        )
        self.layout = vk.make("vkCreatePipelineLayout", whole, doing)

    def _compile(self, binary: bytes, whole_planes: bool, doing: str) -> None:
        vk, device, adapter = self.device.vk, self.device.handle, self.device.adapter
        words = (ctypes.c_uint32 * (len(binary) // 4)).from_buffer_copy(binary)
        source = new("VkShaderModuleCreateInfo", codeSize=len(binary), pCode=words)
        size = new(
            "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo",
            requiredSubgroupSize=adapter.plane or 0,
        )
        full = api.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        stage = new(
            "VkPipelineShaderStageCreateInfo",
            pNext=size if adapter.chooses_plane else None,
            flags=full * (whole_planes and "plane_control" in adapter.features),
            stage=COMPUTE,
            module=vk.make("vkCreateShaderModule", source, doing),
            pName=ctypes.create_string_buffer(b"main"),
        )
        request = new("VkComputePipelineCreateInfo", stage=stage, layout=self.layout)
        made = ctypes.c_uint64()
        try:
            result = vk.vkCreateComputePipelines(device, 0, 1, byref(request), None, byref(made))
        finally:
            self.handle = made.value
            vk.vkDestroyShaderModule(device, stage.module, None)
        check(result, doing)

    def bind(self, key: Hashable, ranges: Sequence[tuple[Region, int, int]]) -> Any:
        """Makes the set that has these buffers, starts and sizes, and keeps it under the key."""
        vk, device = self.device.vk, self.device.handle
        if len(self.sets) >= _KEPT_SETS:
            self.release_sets()
        if not self._room:
            self._add_pool(max(len(self.sets), _FIRST_POOL))
        self._room -= 1
        request = new(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=self._pools[-1],
            descriptorSetCount=1,
            pSetLayouts=ctypes.c_uint64(self._set_layout),
        )
        made = ctypes.c_uint64()
        check(vk.vkAllocateDescriptorSets(device, byref(request), byref(made)), "bind the tensors")
        if ranges:
            places = [(each.chunk.buffer, each.start + at, size) for each, at, size in ranges]
            write = new(  # it runs on from each binding into the next
                "VkWriteDescriptorSet",
                dstSet=made.value,
                descriptorCount=len(ranges),
                descriptorType=_STORAGE,
                pBufferInfo=array("VkDescriptorBufferInfo", places),
            )
            vk.vkUpdateDescriptorSets(device, 1, byref(write), 0, None)
        return self.sets.setdefault(key, byref(made))

    def _add_pool(self, sets: int) -> None:
        buffers = sets * max(self._bindings, 1)
        size = new("VkDescriptorPoolSize", type=_STORAGE, descriptorCount=buffers)
        pool = new("VkDescriptorPoolCreateInfo", maxSets=sets, poolSizeCount=1, pPoolSizes=size)
        self._pools.append(self.device.vk.make("vkCreateDescriptorPool", pool, "bind the tensors"))
        self._room = sets

    def release_sets(self) -> None:
        device, self._room = self.device, 0
        self.sets.clear()
        while self._pools:
            pool = self._pools.pop()
            device.retire(partial(device.vk.vkDestroyDescriptorPool, device.handle, pool, None))

    def destroy(self) -> None:
        """Once the commands that use it are done."""
        self.release_sets()
        self.device.retire(self._destroy_now)

    def _destroy_now(self) -> None:
        vk, device = self.device.vk, self.device.handle
        vk.vkDestroyPipeline(device, self.handle, None)
        vk.vkDestroyPipelineLayout(device, self.layout, None)
        vk.vkDestroyDescriptorSetLayout(device, self._set_layout, None)
