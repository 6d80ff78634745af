"""Divides a device's memory into regions.

A driver may allow only 4,096 allocations, and each is slow. So small regions share a chunk, which
is one allocation with one buffer over all of it.
"""

from __future__ import annotations

import bisect
import ctypes
from typing import NamedTuple

from cubepy.errors import DeviceError, OutOfMemoryError
from cubepy.runtime.vulkan import api
from cubepy.runtime.vulkan.adapters import Adapter
from cubepy.runtime.vulkan.loader import Commands, check, new
from cubepy.support.arithmetic import round_up

_ALIGNMENT = 256  # no device asks more of a binding's offset
_SMALLEST_CHUNK, _LARGEST_SHARED_CHUNK = 2 << 20, 64 << 20
_COPIES = api.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | api.VK_BUFFER_USAGE_TRANSFER_DST_BIT
_MAPPED = api.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | api.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT


class Chunk:
    def __init__(self, buffer: int, memory: int, size: int, address: int) -> None:
        self.buffer, self.memory, self.size, self.address = buffer, memory, size, address
        self.gaps = [(0, size)]  # the start and end of each free range, in order


class Region(NamedTuple):
    chunk: Chunk
    start: int
    size: int

    @property
    def address(self) -> int:
        """For the host if its heap is mapped, and else for kernels, if the device has addresses."""
        return self.chunk.address + self.start


class Heap:
    """The device's own memory or, if `mapped`, memory that the host reaches. It takes no lock.

    Each change to a chunk's gaps is one assignment, so an interrupt can at worst leak a region.
    """

    def __init__(self, vk: Commands, device: int, adapter: Adapter, mapped: bool) -> None:
        self._vk, self._device, self._adapter, self._mapped = vk, device, adapter, mapped
        self._addressed = not mapped and "addresses" in adapter.features
        self._chunks: list[Chunk] = []

    def allocate(self, size: int) -> Region:
        size = round_up(size, _ALIGNMENT)
        is_large = size > _LARGEST_SHARED_CHUNK // 4
        for chunk in () if is_large else self._chunks:
            for n, (start, end) in enumerate(chunk.gaps):
                if end - start >= size:
                    chunk.gaps[n : n + 1] = [(start + size, end)] * (start + size < end)
                    return Region(chunk, start, size)
        held = min(sum(chunk.size for chunk in self._chunks), _LARGEST_SHARED_CHUNK)
        try:
            chunk = self._new_chunk(size if is_large else max(size, held, _SMALLEST_CHUNK))
        except OutOfMemoryError:
            chunk = self._new_chunk(size)
        chunk.gaps = [(size, chunk.size)] * (size < chunk.size)
        self._chunks.append(chunk)
        return Region(chunk, 0, size)

    def free(self, region: Region) -> None:
        """The device must have finished with it."""
        gaps, start, end = region.chunk.gaps, region.start, region.start + region.size
        low = high = bisect.bisect(gaps, (start, end))
        if low and gaps[low - 1][1] == start:
            low, start = low - 1, gaps[low - 1][0]
        if high < len(gaps) and gaps[high][0] == end:
            high, end = high + 1, gaps[high][1]
        gaps[low:high] = [(start, end)]

    def trim(self) -> None:
        """Gives the chunks that are wholly free back to the driver."""
        for chunk in [chunk for chunk in self._chunks if chunk.gaps == [(0, chunk.size)]]:
            self._chunks.remove(chunk)
            self._vk.vkDestroyBuffer(self._device, chunk.buffer, None)
            self._vk.vkFreeMemory(self._device, chunk.memory, None)

    def _memory_type(self, allowed: int) -> int:
        """Vulkan lists the types from the plainest, so the first with the flags is the best."""
        cached = _MAPPED | api.VK_MEMORY_PROPERTY_HOST_CACHED_BIT  # or reading it would be slow
        own = api.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        for wanted in (cached, _MAPPED) if self._mapped else (own, 0):
            for n, flags in enumerate(self._adapter.memory_types):
                if allowed >> n & 1 and flags & wanted == wanted:
                    return n
        raise DeviceError(f"{self._adapter.name} has no memory for buffers")

    def _new_chunk(self, size: int) -> Chunk:
        vk, device, doing = self._vk, self._device, f"allocate {size:,} bytes"
        usage = _COPIES | api.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT * (not self._mapped)
        usage |= api.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT * self._addressed
        buffer = vk.make("vkCreateBuffer", new("VkBufferCreateInfo", size=size, usage=usage), doing)
        memory = 0
        try:
            needs = new("VkMemoryRequirements")
            vk.vkGetBufferMemoryRequirements(device, buffer, ctypes.byref(needs))
            flags = new(
                "VkMemoryAllocateFlagsInfo", flags=api.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT
            )
            request = new(
                "VkMemoryAllocateInfo",
                pNext=flags if self._addressed else None,
                allocationSize=needs.size,
                memoryTypeIndex=self._memory_type(needs.memoryTypeBits),
            )
            memory = vk.make("vkAllocateMemory", request, doing)
            check(vk.vkBindBufferMemory(device, buffer, memory, 0), doing)
            address = ctypes.c_void_p()
            if self._mapped:
                check(vk.vkMapMemory(device, memory, 0, size, 0, ctypes.byref(address)), doing)
            elif self._addressed:
                asked = new("VkBufferDeviceAddressInfo", buffer=buffer)
                address.value = vk.vkGetBufferDeviceAddress(device, ctypes.byref(asked))
        except BaseException:
            vk.vkDestroyBuffer(device, buffer, None)
            vk.vkFreeMemory(device, memory, None)
            raise
        return Chunk(buffer, memory, size, address.value or 0)
