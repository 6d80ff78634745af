"""Links native object code into this process, with LLVM's JIT, so that it can be called."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import llvmlite.binding as llvm

from cubepy import cache
from cubepy.codegen.llvm import toolchain
from cubepy.errors import DeviceError
from cubepy.support.locks import after_fork, new_lock_against_fork

T = TypeVar("T")
_PUBLIC = re.compile(r"^\s*define (?!private|internal)[^@]*@(\w+)", re.MULTILINE)
_LIBRARIES_FOR_A_LINKER = 64
_numbers = itertools.count()
_in_llvm = new_lock_against_fork()


def _free_llvmlites_lock() -> None:
    """In a forked child. A thread of the parent may have held it, if only to drop an object."""
    with contextlib.suppress(AttributeError):
        llvm.ffi.lib._lock._lock = threading.RLock()


after_fork(_free_llvmlites_lock)


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker keeps some kilobytes for every library that it has loaded, even a dropped one.

    So each serves only a few. It is freed once it has been replaced and its libraries are gone.
    """
    toolchain.host_machine()  # LLVM must know its own target first
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)


def python_functions(*names: str) -> dict[str, int]:
    """The addresses of CPython's C functions, for a library to import."""
    return {
        name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
        for name in names
    }


def immortal(thing: T) -> T:
    """Leaks a reference, so that the object is not freed even as the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class Library:
    """The code stays mapped for as long as this object lives."""

    def __init__(
        self,
        object_file: bytes,
        exports: Sequence[str],
        imports: Mapping[str, int] | None = None,
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_file).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        try:
            with _in_llvm:
                number = next(_numbers)
                self._linker = _linker(number // _LIBRARIES_FOR_A_LINKER)
                self._code: Any = builder.link(self._linker, f"cubepy{number}")
        except RuntimeError as error:
            raise DeviceError(f"cannot load native code: {error}") from None

    @classmethod
    def from_text(cls, text: str, imports: Mapping[str, int] | None = None) -> Library:
        """Compiles LLVM IR, through the disk cache, and exports all its public functions."""

        def build() -> bytes:
            machine = toolchain.host_machine()
            return bytes(machine.emit_object(toolchain.optimized(text, machine)))

        with _in_llvm:
            key = " ".join(["native", *sorted(toolchain.host_features()), text])
            return cls(cache._cached(key, build), _PUBLIC.findall(text), imports)

    def address(self, name: str) -> int:
        return int(self._code[name])
