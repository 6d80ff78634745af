"""What a device can do. Passes ask these questions, and never what the device is called."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cubepy.ir.cooperative import CooperativeProduct
from cubepy.ir.facts import Triple


class Figures(NamedTuple):
    """What the scheduler's cost model knows of a GPU. The defaults are those of a large one."""

    processors: int = 128
    clock: float = 1.75e9  # cycles in a second
    memory_bytes: float = 1750  # that its memory moves in a cycle
    cache_bytes: int = 48 << 20  # of its L2 cache
    threads: int = 2048  # that fit on one multiprocessor
    shared_bytes: int = 64 << 10  # of one multiprocessor; NVIDIA's give no more through wgpu
    compiled_share: float = 1  # what its driver can compile, of the largest code that is allowed


@dataclass(frozen=True)
class Target:
    backend: str  # which emitter: spirv, wgsl, ptx, cpu or debug
    arch: str = ""
    features: frozenset[str] = frozenset()  # `FEATURES` below
    plane: int | None = None  # units in a plane; None where only the running kernel knows
    max_units: int = 1024
    max_dim: Triple = (1024, 1024, 1024)
    max_count: Triple = (2**31 - 1,) * 3
    shared_bytes: int = 48 * 1024
    pushed_bytes: int = 128  # of scalars, with `push_constants`; more go in a buffer
    loop_limit: int | None = None  # trips after which the driver silently ends every loop
    least_plane: int = 1  # where `plane` is None: a plane has at least so many units
    more_shared: int = 0  # bytes that a pass may use beyond `shared_bytes`
    processors: int = 0  # multiprocessors, where that is known
    figures: Figures = Figures()  # noqa: RUF009
    matrices: tuple[CooperativeProduct, ...] = ()  # Vulkan's tensor cores, at most one for a type

    @property
    def has_tensor_cores(self) -> bool:
        return self.has("mma") or bool(self.matrices)

    @property
    def most_shared(self) -> int:
        return self.shared_bytes + self.more_shared

    @property
    def computes_f64(self) -> bool:
        """Whether f64 arithmetic is the device's own. Reading the bits of one needs an i64."""
        return self.has("f64") and self.has("i64")

    def has(self, feature: str) -> bool:
        assert feature in FEATURES, feature
        return feature in self.features


FEATURES = {
    "f64": "64-bit floats",
    "i64": "64-bit integers",
    "planes": "plane operations",
    "atomic_cas": "the result of a compare-and-swap",
    "atomic_f32": "float addition as one atomic instruction",
    "atomic_i64": "64-bit atomics",
    "fence": "a memory fence that is not also a barrier",
    "dot4": "an instruction for the dot product of four bytes with four others",
    "fma": "a multiply-add that is sure to round once",
    "rounds_halves": "an instruction that rounds f32 to the nearest f16",
    "strict_floats": "float arithmetic that the driver leaves as written",
    "float_controls": "SPIR-V that can ask the driver to keep NaN, infinities and the sign of zero",
    "obeys_controls": "a driver that has been seen to obey `float_controls` and `NoContraction`",
    "naga": "SPIR-V that may pass through wgpu's translator, and so must avoid its faults",
    "narrow_storage": "loads and stores of 8 and 16 bits in a tensor, in SPIR-V",
    "addresses": "tensors that SPIR-V reaches by their addresses, if a binding is too small",
    "prefers_addresses": "a driver that checks each access through a binding, which is slower",
    "shared_views": "shared memory that SPIR-V can declare as several types at once",
    "pointers": "memory that can be read at any address, as any type",
    "exact_division": "float division and square roots that round correctly",
    "approximations": "the `approx_` operations",
    "async_copy": "copies into shared memory that run in the background",
    "mma": "a plane's matrix instruction for f16, and `load_matrices`",
    "deep_mma": "matrix instructions for bf16, tf32 and 8-bit integers too, 32 bytes deep",
    "fp8": "conversions and matrix instructions for 8-bit floats",
    "f64_mma": "a matrix instruction for f64",
    "dynamic_shared": "shared memory whose size only the launch knows",
    "plane_masks": "planes whose lanes can diverge, so that each operation must name its lanes",
    "inline_ptx": "inline PTX, and cooperative launches",
    "clusters": "clusters of cubes, and kernels that overlap the one before",
    "warpgroups": "Hopper's matrix instructions, and the TMA that feeds them",
    "simd": "planes that run as the lanes of one thread",
    "lockstep": "planes that a software driver runs in step, with idle lanes to pad each row",
    "rounds_doubles": "`trunc` and `rint` of any f64, in SPIR-V",
    "coherent": "buffers that can be marked as changing while the kernel reads them",
    "component_stores": "stores by several units to the components of one vector, which all land",
    "assumes_no_nan": "a driver that may give any answer when it compares NaN",
    "exits_at_top": "a driver that is right only about loops whose one way out is at the top",
    "avoids_branches": "a driver that is very slow to compile a kernel with many branches",
    "misrounds_unsigned": "a driver that rounds a u32 from 2^31 twice on its way to an f32",
    "tunes_loops": "a driver that wants short loops unrolled, and outer ones tested at their ends",
    "least_planes": "planes that are known to have just `least_plane` units",
    "planes_of_words": "plane operations that take no 64-bit values",
    "shallow_expressions": "a compiler of source code, which limits how deeply expressions nest",
    "skips_large_cubes": "a driver that silently skips cubes that need too many registers",
    "avoids_i64": "devices that may lack 64-bit integers, which are emulated if nothing needs them",
    "push_constants": "scalars that need no buffer",
    "host_memory": "stores that the host sees while the device runs",
    "debugger": "an interpreter that stops in, and reports on, the kernel as it is written",
    "export": "a host other than cubepy, which launches as the manifest says",
}


def generation(arch: str) -> int:
    """90 for `sm_90` and `sm_90a`."""
    return int(arch[3:].rstrip("af"))
