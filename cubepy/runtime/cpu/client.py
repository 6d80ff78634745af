"""Tensors in host memory, and kernels as native code."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.codegen.abi import Program, layout
from cubepy.codegen.targets import cpu_target
from cubepy.errors import OutOfMemoryError
from cubepy.ir.facts import Triple
from cubepy.ir.reports import STATUS_WORDS, StatusWord
from cubepy.ir.target import Target
from cubepy.runtime.client import Client, Launch, host_view
from cubepy.runtime.cpu.jit import Library
from cubepy.runtime.cpu.pool import Pool, core_count
from cubepy.runtime.tensor import Memory, NDArray, Tensor

_LINE = 64
_WORTH_THREADS = 2_000_000  # operations, below which waking the workers costs more than it saves
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def device_count() -> int:
    return 1


def open_device(index: int) -> Client:
    return CpuClient()


def _memory_size() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 1 << 46


def _span(address: int, size: int) -> NDArray:
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def _as_array(tensor: Tensor[Any]) -> NDArray:
    return host_view(tensor, _span(tensor._first, tensor._last - tensor._first))


class CpuClient(Client):
    def __init__(self, name: str = "cpu:0", target: Target | None = None) -> None:
        device = f"{platform.machine()}, {core_count()} cores"
        super().__init__(name, target or cpu_target(), device, False, _memory_size())
        self._status = (ctypes.c_uint32 * STATUS_WORDS)()

    @functools.cached_property
    def _pool(self) -> Pool:
        return Pool()

    def _allocate(self, size: int) -> Memory:
        try:
            block = np.empty(size + _LINE, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"cannot allocate {size:,} bytes on {self.name}") from None
        return Memory(block, block.ctypes.data + -block.ctypes.data % _LINE, size)

    def _borrow(self, array: NDArray) -> Memory:
        return Memory(array, array.ctypes.data, array.nbytes)

    def _upload(self, memory: Memory, start: int, data: NDArray) -> None:
        _span(memory.address + start, data.size)[:] = data

    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        return [_span(t._first, t._last - t._first).copy() for t in tensors]

    def _clear(self, memory: Memory) -> None:
        ctypes.memset(memory.address, 0, memory.size)

    def _copy(self, destination: Tensor[Any], source: Tensor[Any]) -> None:
        _as_array(destination)[...] = _as_array(source)

    def _count_up(self, tensor: Tensor[Any]) -> None:
        _as_array(tensor)[...] = np.arange(tensor.size).astype(tensor.dtype)

    def _take_status(self) -> NDArray | None:
        if not self._status[StatusWord.FAULT]:
            return None
        status = np.array(self._status, np.uint32)
        ctypes.memset(self._status, 0, ctypes.sizeof(self._status))
        return status

    def _load(self, program: Program) -> Launch:
        plan, library, status = program.plan, Library(program.binary), self._status
        address = library.address("run")
        run, pack = _KERNEL(address), struct.Struct("<qqq" + layout(plan.parameters)[0][1:]).pack
        tensors = sum(binding.position is not None for binding in plan.bindings)
        own = [
            ctypes.addressof(status) if b.name == "status" else self._own(b.name)._address
            for b in plan.bindings[tensors:]
        ]

        def launch(count: Triple, *values: Any, _code: Library = library) -> None:
            if status[StatusWord.FAULT]:
                self.sync()
            arguments = pack(
                *count, *[t._address for t in values[:tensors]], *values[tensors:], *own
            )
            cubes = count[0] * count[1] * count[2]
            if cubes * plan.cost < _WORTH_THREADS:
                run(arguments, 0, cubes)
            else:
                self._pool.run(address, arguments, cubes)

        return launch
