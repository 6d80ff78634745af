"""Tensors as storage buffers, and kernels as SPIR-V."""

from __future__ import annotations

import itertools
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.codegen.abi import Program, layout
from cubepy.errors import DeviceError, FeatureNotSupported, OutOfMemoryError
from cubepy.ir.facts import WIDE_ACCESS, Triple
from cubepy.ir.reports import STATUS_WORDS, StatusWord
from cubepy.runtime.client import Client, Launch
from cubepy.runtime.tensor import Memory, NDArray, Tensor
from cubepy.runtime.wgpu.adapters import FEATURES, adapters, is_hardware, target_of

_STORAGE, _STAGING = "STORAGE|COPY_SRC|COPY_DST", "MAP_READ|COPY_DST"
_SPACING = 1 << 44  # between the made-up addresses of buffers


def device_count() -> int:
    return len(adapters())


def has_hardware() -> bool:
    return is_hardware(adapters()[0])


def open_device(index: int) -> Client:
    return WgpuClient(index)


def _rounded_up(size: int, unit: int) -> int:
    return size + -size % unit


class WgpuClient(Client):
    def __init__(self, index: int) -> None:
        import wgpu

        adapter, self._error = adapters()[index], wgpu.GPUError
        limits = self._limits = adapter.limits
        self._device = adapter.request_device_sync(
            required_features=[f for f in FEATURES if f in adapter.features]
        )
        most = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        super().__init__(
            f"wgpu:{index}",
            target_of(adapter),
            adapter.info["device"],
            is_hardware(adapter),
            most - most % WIDE_ACCESS,
        )
        self._alignment = max(limits["min-storage-buffer-offset-alignment"], WIDE_ACCESS)
        self._addresses = itertools.count(_SPACING, _SPACING)
        self._lock = threading.RLock()
        self._status = self._buffer(4 * STATUS_WORDS, _STORAGE)

    def _buffer(self, size: int, usage: str) -> Any:
        try:
            return self._device.create_buffer(
                size=_rounded_up(max(size, 1), WIDE_ACCESS), usage=usage
            )
        except self._error as error:
            raise OutOfMemoryError(
                f"cannot allocate {size:,} bytes on {self.name}: {error}"
            ) from None

    def _allocate(self, size: int) -> Memory:
        return Memory(self._buffer(size, _STORAGE), next(self._addresses), size)

    def _reach(self, tensor: Tensor[Any]) -> tuple[int, int]:
        """wgpu refuses one buffer bound for reading and for writing, even in ranges apart."""
        return tensor._memory.address, tensor._memory.address + 1

    def _offset(self, tensor: Tensor[Any]) -> int:
        return tensor._address - (tensor._first - tensor._first % self._alignment)

    def _data_ptr(self, tensor: Tensor[Any]) -> int:
        raise FeatureNotSupported("wgpu buffers have no address", "data_ptr")

    def _upload(self, memory: Memory, start: int, data: NDArray) -> None:
        whole = start == 0 and data.size == memory.size
        if start % 4 or (data.size % 4 and not whole):  # wgpu writes whole words
            staged = self.array(data)
            bytes_there = Tensor(self, memory, memory.address + start, data.dtype, data.shape, (1,))
            self._kernels.copy(bytes_there, staged)
            return
        with self._lock:
            self._device.queue.write_buffer(
                memory.handle, start, np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
            )

    def _submit(self, encoder: Any) -> None:
        self._device.queue.submit([encoder.finish()])

    def _read_ranges(self, ranges: Sequence[tuple[Any, int, int]]) -> list[NDArray]:
        sizes = [_rounded_up(start % 4 + size, 4) * (size > 0) for _, start, size in ranges]
        with self._lock:
            encoder = self._device.create_command_encoder()
            staging = [self._buffer(size, _STAGING) for size in sizes]
            for (buffer, start, _), size, copy in zip(ranges, sizes, staging, strict=True):
                encoder.copy_buffer_to_buffer(
                    buffer, start - start % 4, copy, 0, size
                ) if size else None
            self._submit(encoder)
            spans = []
            for (_, start, size), copy in zip(ranges, staging, strict=True):
                copy.map_sync("READ")
                spans.append(np.frombuffer(copy.read_mapped(), np.uint8)[start % 4 :][:size])
                copy.destroy()
        return spans

    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        return self._read_ranges(
            [(t._memory.handle, t._first - t._memory.address, t._last - t._first) for t in tensors]
        )

    def _clear(self, memory: Memory) -> None:
        """wgpu hands out zeroed buffers."""

    def _take_status(self) -> NDArray | None:
        with self._lock:
            status = self._read_ranges([(self._status, 0, 4 * STATUS_WORDS)])[0].view(np.uint32)
            if not status[StatusWord.FAULT]:
                return None
            self._device.queue.write_buffer(self._status, 0, np.zeros_like(status))
        return status

    def _binding(self, tensor: Tensor[Any]) -> dict[str, Any]:
        start = tensor._address - self._offset(tensor) - tensor._memory.address
        size = _rounded_up(max(tensor._last - tensor._memory.address - start, 1), WIDE_ACCESS)
        return {"buffer": tensor._memory.handle, "offset": start, "size": size}

    def _trusted_module(self, binary: bytes) -> Any:
        from wgpu.backends.wgpu_native._api import GPUShaderModule, ffi, lib, libf

        words = ffi.from_buffer("uint32_t[]", binary)
        source = ffi.new("WGPUShaderSourceSPIRV *", {"codeSize": len(words), "code": words})
        source.chain.sType = lib.WGPUSType_ShaderSourceSPIRV
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
        handle = libf.wgpuDeviceCreateShaderModuleTrusted(self._device._internal, descriptor, 0)
        return GPUShaderModule("", handle, self._device)

    def _pipeline(self, program: Program, writable: list[bool], pushed: int) -> tuple[Any, Any]:
        device, plan = self._device, program.plan
        if len(writable) > (most := self._limits["max-storage-buffers-per-shader-stage"]):
            raise FeatureNotSupported(
                f"{plan.kernel} needs {len(writable)} buffers; {self.name} binds at most {most}",
                "buffers",
            )
        entries = [
            {
                "binding": n,
                "visibility": "COMPUTE",
                "buffer": {"type": "storage" if writes else "read-only-storage"},
            }
            for n, writes in enumerate(writable)
        ]
        try:
            group = device.create_bind_group_layout(entries=entries)
            stage = {
                "module": self._trusted_module(program.binary),
                "entry_point": "main",
            }
            whole = device.create_pipeline_layout(bind_group_layouts=[group], immediate_size=pushed)
            return group, device.create_compute_pipeline(layout=whole, compute=stage)
        except self._error as error:
            raise DeviceError(f"{self.name} refused {plan.kernel}: {error}") from None

    def _load(self, program: Program) -> Launch:
        plan, device = program.plan, self._device
        tensors = sum(binding.position is not None for binding in plan.bindings)
        scalars = struct.Struct(layout(plan.slots)[0])
        in_buffer = bool(plan.slots) and not plan.pushes_slots
        writable = [binding.writable for binding in plan.bindings]
        writable[tensors:tensors] = [False] * in_buffer
        size = _rounded_up(scalars.size, 8)
        group_layout, pipeline = self._pipeline(program, writable, size * plan.pushes_slots)

        own = [
            {"buffer": self._status if b.name == "status" else self._own(b.name)._memory.handle}
            for b in plan.bindings[tensors:]
        ]

        def launch(count: Triple, *values: Any) -> None:
            data = scalars.pack(*values[tensors:]).ljust(size, b"\0")
            resources = [self._binding(tensor) for tensor in values[:tensors]]
            with self._lock:
                if in_buffer:
                    resources.append(
                        {"buffer": device.create_buffer_with_data(data=data, usage="STORAGE")}
                    )
                resources += own
                entries = [
                    {"binding": n, "resource": resource} for n, resource in enumerate(resources)
                ]
                encoder = device.create_command_encoder()
                work = encoder.begin_compute_pass()
                work.set_pipeline(pipeline)
                work.set_bind_group(
                    0, device.create_bind_group(layout=group_layout, entries=entries)
                )
                if data and plan.pushes_slots:
                    work.set_immediates(0, data, 0, size)
                work.dispatch_workgroups(*count)
                work.end()
                self._submit(encoder)

        return launch
