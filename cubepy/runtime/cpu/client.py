"""The `cpu` client. Its tensors are in host memory, and its kernels are native code."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import platform
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.codegen.abi import Program, layout
from cubepy.codegen.targets import cpu_target
from cubepy.errors import OutOfMemoryError
from cubepy.ir.target import Figures, Target
from cubepy.runtime.backend import Backend, Call, LaunchCode
from cubepy.runtime.client import Client, host_view
from cubepy.runtime.conversions import NDArray, bytes_at
from cubepy.runtime.cpu.calling import as_builtin, load_kernel
from cubepy.runtime.cpu.pool import CHUNKS, WORTH_THREADS, Pool, core_count
from cubepy.runtime.memory import Block, Memory
from cubepy.runtime.tensor import Tensor
from cubepy.support.arithmetic import ceil_div

_LINE = 64  # bytes in a cache line, to which blocks are aligned
_COUNTED_AT_ONCE = 1 << 20


def device_count() -> int:
    return 1


def open_device(index: int) -> Client:
    return CpuClient()


def _memory_size() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 1 << 46


def _as_array(tensor: Tensor[Any]) -> NDArray:
    return host_view(tensor, bytes_at(tensor._first, tensor._last - tensor._first))


class CpuClient(Client):
    """Work runs in the thread that starts it, which waits for it, with the other cores' help."""

    _survives_fork = _blocks_free_themselves = True

    def __init__(self, name: str = "cpu:0", target: Target | None = None) -> None:
        device = f"{platform.machine()}, {core_count()} core{'s' * (core_count() > 1)}"
        target = target or cpu_target()
        if target.backend == "cpu":
            target = dataclasses.replace(target, figures=Figures(core_count()))
        super().__init__(name, target, device, False, _memory_size())
        self._workers = Pool()
        self.properties = dataclasses.replace(self.properties, processors=self._workers.threads)
        self._uses_host_arrays = type(self)._borrow is CpuClient._borrow

    def _forked(self) -> None:
        """A thread that the child does not have may hold one of a scatter's locks."""
        super()._forked()
        for queue in self._queues:
            if (locks := queue.buffers.get("locks")) is not None:
                self._clear(locks._memory)

    def _most_cached(self) -> int:
        return min(_memory_size() // 16, 1 << 30)

    def _new_block(self, size: int) -> Block:
        try:
            block = np.empty(size + _LINE, np.uint8)
        except MemoryError:
            raise OutOfMemoryError from None
        return Block(block, (address := block.ctypes.data) + -address % _LINE, size)

    def _borrow(self, array: NDArray) -> Memory:
        return Memory(array, array.ctypes.data, array.nbytes)

    def _upload(self, memory: Memory, start: int, data: NDArray) -> None:
        bytes_at(memory.address + start, data.size)[:] = data

    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        return [bytes_at(t._first, t._last - t._first).copy() for t in tensors]

    def _clear(self, memory: Memory) -> None:
        ctypes.memset(memory.address, 0, memory.size)

    def _fill(self, destination: Tensor[Any], value: NDArray) -> None:
        kept = value.copy()
        self._current.get().submit(
            lambda: np.copyto(_as_array(destination), kept), writes=(destination._memory,)
        )

    def _copy(self, destination: Tensor[Any], source: Tensor[Any]) -> None:
        def copy() -> None:
            if destination._layout.contiguous and source._layout.contiguous:
                ctypes.memmove(destination._address, source._address, source.nbytes)
            else:
                np.copyto(_as_array(destination), _as_array(source))

        self._current.get().submit(copy, (source._memory,), (destination._memory,))

    def _count_up(self, tensor: Tensor[Any]) -> None:
        def count() -> None:
            for start in range(0, tensor.size, _COUNTED_AT_ONCE):
                part = _as_array(tensor)[start : start + _COUNTED_AT_ONCE]
                with np.errstate(over="ignore"):
                    part[...] = np.arange(start, start + part.size).astype(tensor.dtype)

        self._current.get().submit(count, writes=(tensor._memory,))

    def _launch_code(self, program: Program, call: Call) -> LaunchCode:
        if type(self)._load is not Backend._load:  # a subclass runs programs in its own way
            return super()._launch_code(program, call)
        plan, library = program.plan, load_kernel(program.binary)
        address = library.address("run")
        own = [
            "queue.report_address" if b.name == "status" else f"queue.buffers[{b.name!r}]._address"
            for b in plan.bindings[len(call.tensors) :]
        ]
        values = ["x", "y", "z", *(f"{t}._address" for t in call.tensors), *call.numbers, *own]
        fewest_shared = max(ceil_div(WORTH_THREADS, max(plan.cost, 1)), 2)
        # Each chunk of a scatter has private totals to clear and apply.
        chunks = 1 if any(b.name == "locks" for b in plan.bindings[len(call.tensors) :]) else CHUNKS
        lines = [
            f"arguments = pack({', '.join(values)})",
            f"if (cubes := x * y * z) < {fewest_shared}: run_here(arguments)",
            f"else: run_on_all({address}, arguments, cubes, {chunks})",
        ]
        names = {
            "pack": struct.Struct("<qqq" + layout(plan.parameters)[0][1:]).pack,
            "run_here": as_builtin(address),
            "run_on_all": self._workers.run,
            "library": library,  # keeps the code loaded
        }
        return LaunchCode(lines, names)
