"""The calls into llvmlite. Only operations known to be safe get here: LLVM aborts on others."""

from __future__ import annotations

import functools
from typing import Any

import llvmlite.binding as llvm


@functools.cache
def gpu_machine(arch: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The oldest PTX that has all we use on the architecture, so that older drivers load it.
    number = int(arch[3:].rstrip("af"))
    version = next(
        (v for since, v in ((110, 90), (103, 88), (100, 87), (90, 80)) if number >= since), 78
    )
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(cpu=arch, features=f"+ptx{version}", opt=3)


@functools.cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    except RuntimeError:  # LLVM cannot tell on every system
        return frozenset()


def new_host_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten() if host_features() else ""
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=3, jit=True)


host_machine = functools.cache(new_host_machine)


def optimized(text: str, machine: Any) -> Any:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False  # cubepy has done both
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module
