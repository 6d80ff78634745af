"""Tensors in a GPU's memory, and kernels as PTX, in the device's primary context."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.codegen.abi import Program
from cubepy.codegen.targets import nearest_arch, ptx_target
from cubepy.ir.facts import Slot, Triple
from cubepy.ir.reports import STATUS_WORDS, StatusWord
from cubepy.runtime.client import Client, Launch
from cubepy.runtime.cuda.driver import checked, driver
from cubepy.runtime.tensor import Memory, NDArray, Tensor


def device_count() -> int:
    return int(checked(driver().cuDeviceGetCount(), "count CUDA devices"))


def open_device(index: int) -> Client:
    return CudaClient(index)


class CudaClient(Client):
    def __init__(self, index: int) -> None:
        cu = self._cu = driver()
        device = checked(cu.cuDeviceGet(index), "open the device")
        self._context = checked(cu.cuDevicePrimaryCtxRetain(device), "open the device")
        self._enter()
        version = [
            checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, name), device), "query")
            for name in (
                f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR")
            )
        ]
        name = checked(cu.cuDeviceGetName(256, device), "query").partition(b"\0")[0].decode()
        memory = checked(cu.cuDeviceTotalMem(device), "query")
        super().__init__(
            f"cuda:{index}", ptx_target(nearest_arch(*version), ["host_memory"]), name, True, memory
        )
        self._claim = self._allocate(4 * STATUS_WORDS)
        self._clear(self._claim)
        report = checked(
            cu.cuMemHostAlloc(4 * STATUS_WORDS, cu.CU_MEMHOSTALLOC_DEVICEMAP), "allocate"
        )
        ctypes.memset(report, 0, 4 * STATUS_WORDS)
        self._report = (ctypes.c_uint32 * STATUS_WORDS).from_address(report)

    def _enter(self) -> Any:
        """The current context belongs to the thread."""
        self._cu.cuCtxSetCurrent(self._context)
        return self._cu

    def _allocate(self, size: int) -> Memory:
        address = int(
            checked(
                self._enter().cuMemAlloc(max(size, 1)), f"allocate {size:,} bytes on {self.name}"
            )
        )
        handle = _Allocation()
        weakref.finalize(handle, lambda: self._enter().cuMemFree(address)).atexit = False
        return Memory(handle, address, size)

    def _upload(self, memory: Memory, start: int, data: NDArray) -> None:
        checked(
            self._enter().cuMemcpyHtoD(memory.address + start, data.ctypes.data, data.size),
            "copy to the device",
        )

    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        spans = [np.empty(t._last - t._first, np.uint8) for t in tensors]
        for tensor, span in zip(tensors, spans, strict=True):
            checked(
                self._enter().cuMemcpyDtoH(span.ctypes.data, tensor._first, span.size),
                "copy from the device",
            )
        return spans

    def _clear(self, memory: Memory) -> None:
        checked(self._enter().cuMemsetD8(memory.address, 0, memory.size), "clear memory")

    def _take_status(self) -> NDArray | None:
        checked(self._enter().cuCtxSynchronize(), "finish the work on the device")
        if not self._report[StatusWord.FAULT]:
            return None
        status = np.array(self._report, np.uint32)
        self._report[StatusWord.FAULT] = 0
        self._clear(self._claim)
        return status

    def _load(self, program: Program) -> Launch:
        cu, plan = self._enter(), program.plan
        module = checked(cu.cuModuleLoadData(program.binary + b"\0"), f"load {plan.kernel}")
        function = checked(
            cu.cuModuleGetFunction(module, plan.entry.encode()), f"find {plan.kernel}"
        )
        tensors = sum(binding.position is not None for binding in plan.bindings)
        fixed = {"status": self._claim.address, "report": ctypes.addressof(self._report)}
        own = [fixed.get(b.name) or self._own(b.name)._address for b in plan.bindings[tensors:]]
        types = tuple(
            np.ctypeslib.as_ctypes_type(p.type.dtype) if isinstance(p, Slot) else ctypes.c_void_p
            for p in plan.parameters
        )

        def launch(count: Triple, *values: Any) -> None:
            if self._report[StatusWord.FAULT]:
                self.sync()
            arguments = (*[t._address for t in values[:tensors]], *values[tensors:], *own)
            result = self._enter().cuLaunchKernel(
                function, *count, *plan.grid.dim, 0, 0, (arguments, types) if types else 0, 0
            )
            checked(result, f"launch {plan.kernel}")

        return launch


class _Allocation:
    """Frees device memory when the last tensor that uses it goes."""
