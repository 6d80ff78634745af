"""The calls into llvmlite: target machines and the optimiser.

LLVM aborts the process on an operation that it cannot compile, so each back end's `is_legal` admits
only those that are known to work.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import llvmlite.binding as llvm

from cubepy.ir.target import generation

_FULLY_OPTIMIZED_LINES = 12_000  # LLVM's full pipeline takes time quadratic in the lines
_LONG_LINES = 1500
# The few that are needed, all of which take time linear in the code's size.
_LINEAR_PASSES = ("always_inliner", "sroa", "dead_code_elimination")
_LOCAL_PASSES = ("always_inliner", "sroa", "instruction_combine", "simplify_cfg", "loop_rotate")
_PTX_VERSIONS = {90: 80, 100: 87, 103: 88, 110: 90, 120: 87, 121: 88}  # by architecture


@functools.cache
def gpu_machine(arch: str, effort: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The oldest PTX that has all we use on the architecture, so that older drivers load it.
    version = _PTX_VERSIONS.get(generation(arch), 78)
    version = 84 if arch == "sm_90a" else version  # for products of signed with unsigned bytes
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(cpu=arch, features=f"+ptx{version}", opt=effort)


@functools.cache
def host_features() -> frozenset[str]:
    try:
        found = {name for name, on in llvm.get_host_cpu_features().items() if on}
    except RuntimeError:  # LLVM cannot tell on every system
        found = set()
    is_arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    return frozenset(found | {"neon"} if is_arm else found)


@functools.cache
def cpu_machine(features: frozenset[str], effort: int = 2) -> Any:
    """For this CPU if these are its features, else for the plainest one that has them."""
    flags = [f"+{name}" for name in sorted(features)]
    if features == host_features():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        with contextlib.suppress(RuntimeError):  # a virtual machine may lack what its model has
            flags = [llvm.get_host_cpu_features().flatten()]
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        triple, cpu = f"{'aarch64' if 'neon' in features else 'x86_64'}-unknown-linux-gnu", ""
    model = {"jit": True} if "windows" in triple else {"reloc": "pic", "codemodel": "small"}
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, ",".join(flags), opt=effort, **model)


def host_machine() -> Any:
    return cpu_machine(host_features())


def is_huge(text: str) -> bool:
    return text.count("\n") > _FULLY_OPTIMIZED_LINES


def optimized(
    text: str, machine: Any, quickly: bool = False, vectorize: bool = False, for_loops: bool = True
) -> Any:
    """Without `for_loops`, long code is spared the passes that only shorten a loop's own overhead.

    Those take most of the full pipeline's time.
    """
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # cubepy has vectorised the code already, unless it runs one unit at a time.
    tuning.loop_vectorization, tuning.slp_vectorization = vectorize, False
    builder = llvm.create_pass_builder(machine, tuning)
    if quickly or is_huge(text):
        passes = _pipeline(_LINEAR_PASSES)
    elif not for_loops and text.count("\n") > _LONG_LINES:
        passes = _pipeline(_LOCAL_PASSES)
    else:
        passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite's class inherits an empty `_dispose` ahead of this one, and would leak 100 KB.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()
    return module


def _pipeline(names: tuple[str, ...]) -> Any:
    passes = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    return passes
