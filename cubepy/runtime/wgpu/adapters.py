"""Finds wgpu's adapters, and says what each can do."""

from __future__ import annotations

import functools
import glob
import os
import platform
import re
import sys
from contextlib import suppress
from typing import Any

from cubepy.codegen.targets import LAVAPIPE_LOOP_LIMIT, TRANSLATED, spirv_target
from cubepy.errors import DeviceError
from cubepy.ir.target import Target
from cubepy.runtime.backend import NoDevice
from cubepy.runtime.drivers import for_lavapipe, for_swiftshader, quiet_without_a_display
from cubepy.support.locks import new_lock

_TYPES = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_BACKENDS = ("Vulkan", "Metal", "D3D12")  # through Vulkan, wgpu offers the most features
_NVIDIA, _SWIFTSHADER = 0x10DE, 0x1AE0
LEAST_PLANE = 4  # WebGPU's
_DEVICE_FILES = "/dev/dri/renderD*"
_starting = new_lock()
_VULKAN = (
    "install your GPU's Vulkan driver, or Mesa's software one "
    "(on Debian and Ubuntu: apt install libvulkan1 mesa-vulkan-drivers)"
)
_DRIVERS = {
    "darwin": "it needs Metal, which a virtual machine may lack",
    "win32": "install your GPU's driver, for Vulkan or Direct3D 12",
}
FEATURES = {
    "shader-f64": "f64",
    "shader-int64": "i64",
    "subgroup": "planes",
    "subgroup-barrier": "planes",
    "shader-float32-atomic": "atomic_f32",
    "shader-int64-atomic-all-ops": "atomic_i64",
    "memory-decoration-coherent": "coherent",
    "immediates": "push_constants",
}


def _skip_reparsing(ffi: Any) -> None:
    """Halves wgpu's start-up. cffi would parse all of its typedefs again for each new type name."""
    from cffi import model

    parse, known = ffi._parser.parse_type, ffi._parser._declarations
    wrappers = {"*": model.PointerType, "[]": functools.partial(model.ArrayType, length=None)}

    def parse_type(text: str) -> Any:
        match = re.fullmatch(r"(\w+) ?(\*|\[\])?", text)
        if not match or (declared := known.get(f"typedef {match[1]}")) is None:
            return parse(text)
        return wrappers[match[2]](declared[0]) if match[2] else declared[0]

    ffi._parser.parse_type = parse_type


def adapters() -> list[Any]:
    """The adapters, hardware first. OpenGL is left out: it has no planes or 64-bit types."""
    with _starting:
        found, process = _enumerated()
    if process != os.getpid():
        raise DeviceError("wgpu does not survive a fork: start processes with the 'spawn' method")
    return found


@functools.cache
def _enumerated() -> tuple[list[Any], int]:
    try:
        import wgpu
        from wgpu.backends.wgpu_native import _ffi, _helpers, extras
    except (ImportError, OSError, RuntimeError) as error:
        absent = isinstance(error, ImportError)
        cure = "pip install wgpu" if absent else "it needs a wheel that is built for this system"
        raise DeviceError(f"cannot load wgpu ({error}): {cure}") from None
    with suppress(AttributeError):  # it relies on cffi's internals, and only saves time
        _skip_reparsing(_ffi.ffi)
    with quiet_without_a_display():
        if _helpers._the_instance is None:
            extras.set_instance_extras(backends=["Primary"])
        found = wgpu.gpu.enumerate_adapters_sync()
    found = [adapter for adapter in found if "GL" not in adapter.info["backend_type"]]
    if not found:
        raise NoDevice(f"wgpu found no adapter: {_DRIVERS.get(sys.platform, _VULKAN)}")
    return in_order_of_choice(found), os.getpid()


def in_order_of_choice(found: list[Any]) -> list[Any]:
    """Hardware first. A GPU with several drivers, as on Windows, is kept only with the best one."""

    def rank(adapter: Any) -> list[int]:
        pairs = (adapter.info["adapter_type"], _TYPES), (adapter.info["backend_type"], _BACKENDS)
        return [names.index(name) if name in names else 3 for name, names in pairs]

    drivers: dict[tuple[int, int], tuple[str, str]] = {}  # by the model of GPU

    def has_first_driver(adapter: Any) -> bool:
        info = adapter.info
        driver = info["backend_type"], info["vendor"]  # on Vulkan, `vendor` names the driver
        return drivers.setdefault((info["vendor_id"], info["device_id"]), driver) == driver

    return [a for a in sorted(found, key=rank) if not is_hardware(a) or has_first_driver(a)]


def is_hardware(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] != "CPU")


def hardware_count() -> int:
    """How many adapters are GPUs. It raises if the system shows a GPU and wgpu cannot see it."""
    try:
        count = sum(map(is_hardware, adapters()))
    except NoDevice:
        count = 0
    if not count and (files := sorted(glob.glob(_DEVICE_FILES))):
        raise DeviceError(
            f"wgpu found no adapter for the GPU at {files[0]}: install its Vulkan driver, and "
            "check that this user may open that file"
        )
    return count


def driver_of(adapter: Any) -> str:
    """Text that changes with the driver. Metal gives no version, and comes with the system."""
    import wgpu

    names = (adapter.info[key] for key in ("backend_type", "vendor", "description"))
    system = f"{platform.system()} {platform.release()}"
    return f"{' '.join(filter(None, names))}, through wgpu {wgpu.__version__} on {system}"


def is_tried(adapter: Any) -> bool:
    """Whether the tests have run on its driver: NVIDIA's, lavapipe or SwiftShader, on Vulkan."""
    info = adapter.info
    # Asked for wider vectors than the CPU has, lavapipe misreports its planes.
    is_lavapipe = bool(re.fullmatch(r"llvmpipe .*\b(128|256|512) bits\)", info["device"]))
    is_known = is_lavapipe or info["vendor_id"] in (_NVIDIA, _SWIFTSHADER)
    return is_known and info["backend_type"] == "Vulkan"


def plane_size(adapter: Any) -> int | None:
    """The size of a plane, for the devices that have only one. wgpu does not report it."""
    if "subgroup" not in adapter.features:
        return None
    if vectors := re.fullmatch(r"llvmpipe .*\b(\d+) bits\)", adapter.info["device"]):
        return int(vectors[1]) // 32
    return {_NVIDIA: 32, _SWIFTSHADER: 4}.get(adapter.info["vendor_id"])


def target_of(adapter: Any) -> Target:
    limits = adapter.limits
    features = {ours for theirs, ours in FEATURES.items() if theirs in adapter.features}
    backend = adapter.info["backend_type"]
    if backend == "Metal" or sys.platform == "darwin":  # where Vulkan too runs on Metal
        features |= {*TRANSLATED, "skips_large_cubes"}
    elif backend != "Vulkan":
        features |= {*TRANSLATED}
    elif is_hardware(adapter):
        features.add("component_stores")
        if adapter.info["vendor_id"] == _NVIDIA:
            features |= {"fma", "rounds_halves"}  # to the nearest, which Vulkan leaves open
            features |= {"tunes_loops"}
    if "i64" not in features:
        features.discard("atomic_i64")
    if plane_size(adapter):
        features.add("least_planes")
    target = spirv_target(
        features,
        max_units=limits["max-compute-invocations-per-workgroup"],
        max_dim=tuple(limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz"),
        max_count=(limits["max-compute-workgroups-per-dimension"],) * 3,
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        least_plane=plane_size(adapter) or (LEAST_PLANE if "planes" in features else 1),
        loop_limit=LAVAPIPE_LOOP_LIMIT if "llvmpipe" in adapter.info["device"] else None,
    )
    if target.loop_limit:
        return for_lavapipe(target, adapter.info["description"])
    return for_swiftshader(target) if adapter.info["vendor_id"] == _SWIFTSHADER else target
