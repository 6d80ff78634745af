"""Finds Vulkan's physical devices, and says what each can do."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import os
import sys
from typing import Any

from cubepy.codegen.targets import LAVAPIPE_LOOP_LIMIT, TRANSLATED, spirv_target
from cubepy.errors import DeviceError
from cubepy.ir.target import Figures, Target
from cubepy.runtime.backend import NoDevice
from cubepy.runtime.drivers import (
    for_lavapipe,
    for_swiftshader,
    quiet_without_a_display,
    skip_exit_handlers,
)
from cubepy.runtime.vulkan import api
from cubepy.runtime.vulkan.loader import INSTALL, Commands, chained, check, load, new
from cubepy.support.locks import after_fork, new_lock

_VERSION_1_2, _VERSION_1_3 = (1 << 22 | minor << 12 for minor in (2, 3))
_TYPES = (
    api.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
    api.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
    api.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU,
    api.VK_PHYSICAL_DEVICE_TYPE_OTHER,
    api.VK_PHYSICAL_DEVICE_TYPE_CPU,
)
_SUBGROUP_OPERATIONS = (
    api.VK_SUBGROUP_FEATURE_BASIC_BIT
    | api.VK_SUBGROUP_FEATURE_VOTE_BIT
    | api.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
    | api.VK_SUBGROUP_FEATURE_BALLOT_BIT
    | api.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
)
_PREFERRED_PLANE = 32
_LARGEST_BINDING = 1 << 31  # so that an offset within it is safe in a driver's signed arithmetic
_MOST_CUBES = 2**31 - 1, 65535, 65535  # opaque values rely on the counts' high bits being zero
# Of an NVIDIA multiprocessor that holds over 32 planes, on a queue that only computes.
_NVIDIA_SHARED = 100 << 10
_starting = new_lock()

# Each structure of features, with the extension that brings it. Vulkan 1.2 has those with none.
_STRUCTURES = {
    "VkPhysicalDeviceFeatures2": "",
    "VkPhysicalDeviceVulkan11Features": "",
    "VkPhysicalDeviceVulkan12Features": "",
    "VkPhysicalDeviceSubgroupSizeControlFeatures": "VK_EXT_subgroup_size_control",
    "VkPhysicalDeviceShaderAtomicFloatFeaturesEXT": "VK_EXT_shader_atomic_float",
    "VkPhysicalDeviceShaderIntegerDotProductFeatures": "VK_KHR_shader_integer_dot_product",
    "VkPhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR": (
        "VK_KHR_workgroup_memory_explicit_layout"
    ),
    "VkPhysicalDeviceCooperativeMatrixFeaturesKHR": "VK_KHR_cooperative_matrix",
    "VkPhysicalDeviceShaderBfloat16FeaturesKHR": "VK_KHR_shader_bfloat16",
}
_MEMORY_MODEL = ["vulkanMemoryModel", "vulkanMemoryModelDeviceScope"]
# What cubepy can use, each with the members of those structures that must all be true for it.
_NEEDS = {
    "timeline": ["timelineSemaphore"],
    "f64": ["shaderFloat64"],
    "i64": ["shaderInt64"],
    "atomic_f32": ["shaderBufferFloat32Atomics", "shaderBufferFloat32AtomicAdd"],
    "atomic_i64": ["shaderInt64", "shaderBufferInt64Atomics"],
    "narrow_storage": ["storageBuffer8BitAccess", "storageBuffer16BitAccess"],
    "addresses": ["bufferDeviceAddress", "shaderInt64"],
    "dot4": ["shaderIntegerDotProduct"],
    "shared_views": ["workgroupMemoryExplicitLayout"],
    "wide_planes": ["shaderSubgroupExtendedTypes"],
    "plane_control": ["subgroupSizeControl", "computeFullSubgroups"],
    "matrices": ["cooperativeMatrix", "shaderFloat16", "shaderInt8", *_MEMORY_MODEL],
    "bf16_matrices": ["shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"],
}
_OF_TARGETS = {"f64", "i64", "atomic_f32", "atomic_i64", "narrow_storage", "addresses", "planes"}
_OF_TARGETS |= {"dot4", "shared_views"}


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A physical device. A copy with fewer `features` gives a client that does without them."""

    vk: Commands  # its instance's
    handle: int
    name: str
    kind: int
    driver: int
    driver_version: str
    processors: int  # 0 if unknown
    resident_planes: int  # on one of those; 0 if unknown
    limits: Any
    features: frozenset[str]  # the keys of `_NEEDS`, `planes` and `special_floats`
    planes: tuple[int, int]  # the least and the greatest size of a subgroup
    most_planes: int  # in a cube whose subgroups' size is chosen
    family: int  # of the queue to use
    timestamp_bits: int
    memory_types: tuple[int, ...]  # the flags of each
    memory_bytes: int
    largest_allocation: int
    largest_binding: int

    @property
    def is_hardware(self) -> bool:
        return self.kind != api.VK_PHYSICAL_DEVICE_TYPE_CPU

    @property
    def is_nvidia(self) -> bool:
        return self.driver == api.VK_DRIVER_ID_NVIDIA_PROPRIETARY

    @property
    def is_lavapipe(self) -> bool:
        return self.driver == api.VK_DRIVER_ID_MESA_LLVMPIPE

    @property
    def plane(self) -> int | None:
        """The size that every subgroup has, or that each pipeline will ask for."""
        least, most = self.planes
        if "planes" not in self.features or (least < most and "plane_control" not in self.features):
            return None
        return max(least, min(most, _PREFERRED_PLANE))

    @property
    def chooses_plane(self) -> bool:
        return self.plane is not None and self.planes[0] < self.planes[1]

    def target(self) -> Target:
        limits, plane = self.limits, self.plane
        features = {
            "atomic_cas",
            "coherent",
            "fence",
            "push_constants",
            *self.features & _OF_TARGETS,
        }
        if "special_floats" in self.features:
            features.add("float_controls")
        # On a Mac, Vulkan runs on Metal.
        features |= {*TRANSLATED} if sys.platform == "darwin" else {"component_stores"}
        if self.is_nvidia:
            features |= {"fma", "rounds_halves"}  # to the nearest, which Vulkan leaves open
            features |= {"tunes_loops"}
            features |= {"obeys_controls"} if "float_controls" in features else set()
            features |= {"prefers_addresses"} if "addresses" in features else set()
        units = limits.maxComputeWorkGroupInvocations
        target = spirv_target(
            features,
            naga=False,
            plane=plane,
            processors=self.processors,
            figures=self._figures(),
            max_units=min(units, self.most_planes * plane)
            if plane and self.chooses_plane
            else units,
            max_dim=tuple(limits.maxComputeWorkGroupSize),
            max_count=tuple(map(min, limits.maxComputeWorkGroupCount, _MOST_CUBES)),
            shared_bytes=limits.maxComputeSharedMemorySize,
            pushed_bytes=limits.maxPushConstantsSize,
            least_plane=plane or (self.planes[0] if "planes" in self.features else 1),
            loop_limit=LAVAPIPE_LOOP_LIMIT if self.is_lavapipe else None,
        )
        if self.is_lavapipe:
            return for_lavapipe(target, self.driver_version)
        is_swiftshader = self.driver == api.VK_DRIVER_ID_GOOGLE_SWIFTSHADER
        return for_swiftshader(target) if is_swiftshader else target

    def _figures(self) -> Figures:
        figures = Figures(self.processors or Figures().processors)
        return (
            figures._replace(shared_bytes=_NVIDIA_SHARED) if self.resident_planes > 32 else figures
        )

    def enabling(self) -> tuple[Any, list[str]]:
        """The chain of structures that turns its features on, and the extensions that they need."""
        wanted = {member for feature in self.features for member in _NEEDS.get(feature, ())}
        chain, extensions = [], list[str]()
        for name, extension in _STRUCTURES.items():
            flags = _flags_of(structure := new(name))
            members = [member for member, _ in flags._fields_ if member in wanted]
            for member in members:
                setattr(flags, member, 1)
            if members or not extension:
                chain.append(structure)
                extensions += filter(None, [extension])
        return chained(chain), extensions


def _flags_of(structure: Any) -> Any:
    return getattr(structure, "features", structure)


def adapters() -> list[Adapter]:
    """Those of Vulkan 1.2 or later, hardware first."""
    with _starting:
        found, process = _enumerated()
    if process != os.getpid():
        raise DeviceError("Vulkan does not survive a fork: start processes with the 'spawn' method")
    if not found:
        raise NoDevice(f"no device has Vulkan 1.2 or later: {INSTALL}")
    return found


@functools.cache
def _enumerated() -> tuple[list[Adapter], int]:
    find, instance = load(), ctypes.c_void_p()
    name = ctypes.create_string_buffer(b"cubepy")
    application = new("VkApplicationInfo", pEngineName=name, apiVersion=_VERSION_1_3)
    request = new("VkInstanceCreateInfo", pApplicationInfo=application)
    with quiet_without_a_display():
        create = Commands(find, None).vkCreateInstance
        result = create(ctypes.byref(request), None, ctypes.byref(instance))
        if result == api.VK_ERROR_INCOMPATIBLE_DRIVER:
            return [], os.getpid()
        check(result, "start")
        after_fork(skip_exit_handlers)
        vk = Commands(find, instance.value)
        try:
            handles = vk.listed("vkEnumeratePhysicalDevices", "pointer", instance)
        except DeviceError:  # as the loader answers when no driver finds a device of its own
            handles = []
    found = filter(None, (_described(vk, handle) for handle in handles))
    return sorted(found, key=lambda adapter: _TYPES.index(adapter.kind)), os.getpid()


def _features(vk: Commands, handle: int, extensions: set[str]) -> set[str]:
    chain = [new(name) for name, needed in _STRUCTURES.items() if needed in {"", *extensions}]
    vk.vkGetPhysicalDeviceFeatures2(handle, ctypes.byref(chained(chain)))
    present = {
        member
        for flags in map(_flags_of, chain)
        for member, _ in flags._fields_
        if getattr(flags, member)
    }
    return {feature for feature, members in _NEEDS.items() if present.issuperset(members)}


def _described(vk: Commands, handle: int) -> Adapter | None:
    """None if cubepy cannot use the device."""
    general = new("VkPhysicalDeviceProperties")
    vk.vkGetPhysicalDeviceProperties(handle, ctypes.byref(general))
    families = vk.listed(
        "vkGetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", handle
    )
    computing = [n for n, each in enumerate(families) if each.queueFlags & api.VK_QUEUE_COMPUTE_BIT]
    # On a queue that can also draw, NVIDIA's driver gives kernels less shared memory.
    computing.sort(key=lambda n: families[n].queueFlags & api.VK_QUEUE_GRAPHICS_BIT)
    if general.apiVersion < _VERSION_1_2 or not computing:
        return None
    listed = vk.listed(
        "vkEnumerateDeviceExtensionProperties", "VkExtensionProperties", handle, None
    )
    extensions = {each.extensionName.decode() for each in listed}
    features = _features(vk, handle, extensions)

    v11, v12 = new("VkPhysicalDeviceVulkan11Properties"), new("VkPhysicalDeviceVulkan12Properties")
    sizes = new("VkPhysicalDeviceSubgroupSizeControlProperties")
    buffers = new("VkPhysicalDeviceMaintenance4Properties")
    cores = new("VkPhysicalDeviceShaderSMBuiltinsPropertiesNV")
    chain = [new("VkPhysicalDeviceProperties2"), v11, v12]
    chain += [sizes] * ("VK_EXT_subgroup_size_control" in extensions)
    chain += [cores] * ("VK_NV_shader_sm_builtins" in extensions)
    chain += [buffers] * (general.apiVersion >= _VERSION_1_3)
    vk.vkGetPhysicalDeviceProperties2(handle, ctypes.byref(chained(chain)))
    compute = api.VK_SHADER_STAGE_COMPUTE_BIT
    has_operations = v11.subgroupSupportedOperations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
    if has_operations and v11.subgroupSupportedStages & compute and "wide_planes" in features:
        features.add("planes")
    if not sizes.requiredSubgroupSizeStages & compute:
        features.discard("plane_control")
    doubles = v12.shaderSignedZeroInfNanPreserveFloat64 or "f64" not in features
    if v12.shaderSignedZeroInfNanPreserveFloat32 and doubles:
        features.add("special_floats")

    memory = new("VkPhysicalDeviceMemoryProperties")
    vk.vkGetPhysicalDeviceMemoryProperties(handle, ctypes.byref(memory))
    types = memory.memoryTypes[: memory.memoryTypeCount]
    own = next(t for t in types if t.propertyFlags & api.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
    heap = memory.memoryHeaps[own.heapIndex].size
    largest = min(heap, buffers.maxBufferSize or v11.maxMemoryAllocationSize)
    # A larger allocation than that limit may fail, but need not. NVIDIA's limit is 4 GiB.
    if v12.driverID != api.VK_DRIVER_ID_NVIDIA_PROPRIETARY:
        largest = min(largest, v11.maxMemoryAllocationSize)
    return Adapter(
        vk,
        handle,
        general.deviceName.decode(errors="replace"),
        general.deviceType,
        v12.driverID,
        b" ".join([v12.driverName, v12.driverInfo]).decode(errors="replace"),
        cores.shaderSMCount,
        cores.shaderWarpsPerSM,
        general.limits,
        frozenset(features),
        (sizes.minSubgroupSize or 1, sizes.maxSubgroupSize or v11.subgroupSize),
        sizes.maxComputeWorkgroupSubgroups,
        computing[0],
        families[computing[0]].timestampValidBits,
        tuple(each.propertyFlags for each in types),
        heap,
        largest,
        min(general.limits.maxStorageBufferRange, _LARGEST_BINDING),
    )
