"""Builds the `Target` for each kind of device, and finds the back end that compiles for one."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterable
from typing import Any, Protocol

from cubepy.codegen.abi import LaunchPlan, Program
from cubepy.errors import FeatureNotSupported
from cubepy.ir.nodes import Function, Op
from cubepy.ir.target import Figures, Target

# The features that both PTX and CPU code always have. `ir.target.FEATURES` explains them.
_NATIVE = (
    "f64",
    "i64",
    "planes",
    "atomic_cas",
    "atomic_f32",
    "atomic_i64",
    "strict_floats",
    "exact_division",
    "pointers",
    "fence",
)
# The features of Mesa's software Vulkan driver, which is known by its limit on loops, and of GPUs.
# Mesa divides exactly but approximates poorly. Without AVX-512 it rounds an f64 within the limits
# of f32.
_IN_SOFTWARE = ("exact_division", "lockstep")
_IN_HARDWARE = ("approximations", "rounds_doubles")
# NVIDIA's compute capabilities, each with the KiB of shared memory that a cube can ask for.
_GENERATIONS = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
_GENERATIONS |= {100: 227, 103: 227, 110: 227, 120: 99, 121: 99}

_V2 = frozenset(["popcnt", "sse", "sse2", "sse3", "sse4.1", "sse4.2", "ssse3"])
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}

PTX_ARCHS = tuple(f"sm_{number}" for number in _GENERATIONS)
X86_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
LAVAPIPE_LOOP_LIMIT = 65535  # trips in all, for each unit
DEFAULT_ARCH = "sm_75"
# What every WebGPU device has, then most, then some; less room for rounding and a vote.
WGSL_SHARED_BYTES = tuple((kibibytes << 10) - 256 for kibibytes in (16, 32, 48))
VULKAN_FEATURES = ("f64", "i64", "planes", "atomic_cas", "atomic_f32", "atomic_i64", "coherent")
# What code needs to be right once wgpu has translated it for Metal or Direct3D.
TRANSLATED = ("assumes_no_nan", "planes_of_words", "shallow_expressions")


class Backend(Protocol):
    def is_legal(self, target: Target, op: Op) -> bool: ...
    def emit(self, function: Function, plan: LaunchPlan, target: Target) -> Program: ...


def backend_for(target: Target) -> Backend:
    """Loaded on first use, so that importing cubepy loads no LLVM."""
    module: Any = importlib.import_module(f"cubepy.codegen.{target.backend}.emitter")
    return module  # type: ignore[no-any-return]


def ptx_target(arch: str, features: Iterable[str] = (), processors: int = 0) -> Target:
    match = re.fullmatch(r"sm_(\d+)a?", arch)
    number = int(match[1]) if match else 0
    if number not in _GENERATIONS or (arch.endswith("a") and number < 90):
        known = ", ".join(PTX_ARCHS)
        raise FeatureNotSupported(f"unknown architecture {arch!r}: choose from {known}", "arch")
    own = ["fma", "approximations", "plane_masks", "inline_ptx", "dynamic_shared", "dot4"]
    own += ["async_copy"] * (number >= 80) + ["clusters"] * (number >= 90)
    own += ["mma"] * (number >= 75) + ["deep_mma"] * (number >= 80)
    own += ["fp8"] * (number >= 89) + ["f64_mma"] * (number in (90, 100))
    own += ["warpgroups"] * (number == 90 and "export" not in features)
    everything = frozenset([*_NATIVE, *own, *features])
    limits = 32, 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)
    more = _GENERATIONS[number] * 1024 - Target.shared_bytes
    sizes: dict[str, Any] = {"more_shared": more, "processors": processors}
    figures = Figures(shared_bytes=Target.shared_bytes + more)
    return Target("ptx", arch, everything, *limits, **sizes, figures=figures)


def nearest_arch(major: int, minor: int) -> str:
    """The newest architecture that we know and a device can run."""
    usable = [number for number in _GENERATIONS if number <= 10 * major + minor]
    if not usable:
        raise FeatureNotSupported(
            f"a GPU of compute capability {major}.{minor} is too old", "cuda", "sm_70"
        )
    return f"sm_{usable[-1]}"


def spirv_target(
    features: Iterable[str] = VULKAN_FEATURES, naga: bool = True, **limits: Any
) -> Target:
    limits = {"max_dim": (1024, 1024, 64), "max_count": (65535,) * 3} | limits
    own = _IN_SOFTWARE if limits.get("loop_limit") else _IN_HARDWARE
    return Target("spirv", features=frozenset([*features, *own, *["naga"] * naga]), **limits)


def wgsl_target(subgroups: bool = False) -> Target:
    """For any WebGPU device. A kernel that itself asks for more is allowed `WGSL_SHARED_BYTES`."""
    features = ["export", "atomic_cas", "coherent", "approximations", *TRANSLATED]
    limits = None, 1024, (1024, 1024, 64), (65535,) * 3, WGSL_SHARED_BYTES[0]
    # A browser compiles at each visit, and perhaps for SwiftShader, which large code exhausts.
    figures = Figures(compiled_share=0.2)
    return Target(
        "wgsl", "", frozenset(features + ["planes"] * subgroups), *limits, figures=figures
    )


def cpu_target(level: str | None = None) -> Target:
    """For this processor, or for any of one of `X86_LEVELS`."""
    from cubepy.codegen.llvm import toolchain

    host = X86_LEVELS[level] if level else toolchain.host_features()
    features = [*_NATIVE, "simd"] + ["fma"] * ("fma" in host or "neon" in host)
    return Target("cpu", " ".join(sorted(host)), frozenset(features), 16, shared_bytes=256 * 1024)
