"""Loads object files into this process."""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm

from cubepy.codegen.llvm import toolchain


class Library:
    """The code stays mapped for as long as this object lives."""

    def __init__(self, object_file: bytes) -> None:
        self._engine: Any = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), toolchain.new_host_machine()
        )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        self._engine.finalize_object()

    @classmethod
    def from_text(cls, text: str) -> Library:
        machine = toolchain.new_host_machine()
        return cls(machine.emit_object(toolchain.optimized(text, machine)))

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
