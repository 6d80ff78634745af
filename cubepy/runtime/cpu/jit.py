"""Loads object files into this process."""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from cubepy import cache
from cubepy.codegen.llvm import toolchain
from cubepy.errors import DeviceError

_PUBLIC = re.compile(r"^\s*define (?!private|internal)[^@]*@(\w+)", re.MULTILINE)
_numbers = itertools.count()


@functools.cache
def _linker() -> Any:
    toolchain.host_machine()  # LLVM must know its own target first
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)


class Library:
    """The code stays mapped for as long as this object lives."""

    def __init__(
        self,
        object_file: bytes,
        exports: Sequence[str] = ("run",),
        imports: Mapping[str, int] | None = None,
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_file).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        try:
            self._code: Any = builder.link(_linker(), f"cubepy{next(_numbers)}")
        except RuntimeError as error:
            raise DeviceError(f"cannot load native code: {error}") from None

    @classmethod
    def from_text(cls, text: str, imports: Mapping[str, int] | None = None) -> Library:
        """From LLVM IR, with all its public functions."""

        def build() -> bytes:
            machine = toolchain.host_machine()
            return bytes(machine.emit_object(toolchain.optimized(text, machine)))

        key = " ".join(["native", *sorted(toolchain.host_features()), text])
        return cls(cache._cached(key, build), _PUBLIC.findall(text), imports)

    def address(self, name: str) -> int:
        return int(self._code[name])
