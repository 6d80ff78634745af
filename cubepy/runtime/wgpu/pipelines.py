"""A program as a wgpu pipeline, with the bind groups that its launches have used."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import wgpu

from cubepy.codegen.abi import Program, layout
from cubepy.errors import ArgumentValueError, DeviceError, FeatureNotSupported
from cubepy.ir.facts import THREADS, WIDE_ACCESS
from cubepy.runtime.backend import Call, LaunchCode
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Tensor
from cubepy.runtime.wgpu.native import ffi, lib

if TYPE_CHECKING:
    from cubepy.runtime.wgpu.client import WgpuClient

_KEPT_GROUPS = 1024


def release_groups(groups: dict[Hashable, Any]) -> None:
    """Hold the device's lock. Commands that use a group keep it alive."""
    while groups:
        lib.wgpuBindGroupRelease(groups.popitem()[1])


class Pipeline:
    """It lives as long as the launch code that it gives, and so as long as its kernel."""

    def __init__(self, client: WgpuClient, program: Program, tensors: int) -> None:
        self.client, self.device, self.plan = client, client._device, program.plan
        plan, device = self.plan, self.device.device
        self.device.batching.is_quick = False  # nothing is known of this kernel
        self.own = [binding.name for binding in plan.bindings[tensors:]]
        formats = layout(plan.slots)[0]
        self.slots = struct.Struct(formats + "x" * (-struct.calcsize(formats) % 8))
        self.in_buffer = bool(plan.slots) and not plan.pushes_slots  # the numbers, that is
        self.groups: dict[Hashable, Any] = {}  # by the tensors' addresses, and the queue
        weakref.finalize(self, client._dropped_groups.append, self.groups).atexit = False
        writable = [binding.writable for binding in plan.bindings]
        writable[tensors:tensors] = [False] * self.in_buffer
        if len(writable) > (most := client._limits["max-storage-buffers-per-shader-stage"]):
            raise FeatureNotSupported(
                f"{plan.kernel} needs {len(writable)} buffers; {client.name} binds at most {most}",
                "buffers",
            )
        kinds = ["storage" if writes else "read-only-storage" for writes in writable]
        entries = [
            {"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}}
            for n, kind in enumerate(kinds)
        ]
        try:
            self.layout = device.create_bind_group_layout(entries=entries)
            whole = device.create_pipeline_layout(
                bind_group_layouts=[self.layout], immediate_size=self.slots.size * plan.pushes_slots
            )
            stage = {"module": self.device.shader(program.binary), "entry_point": "main"}
            self.pipeline = device.create_compute_pipeline(layout=whole, compute=stage)
        except wgpu.GPUError as error:
            raise DeviceError(f"{client.name} refused {plan.kernel}: {error}") from None
        if "trial" in self.own:
            self._try_one_cube(len(writable), tensors + self.in_buffer + self.own.index("trial"))

    def _try_one_cube(self, bindings: int, trial: int) -> None:
        """Raises if the driver would skip this kernel. See `lowering.workarounds.trial_launch`."""
        device, size = self.device, self.slots.size + WIDE_ACCESS
        buffers = [device.buffer(size) for _ in range(bindings)]
        group = device.bind_group(self.layout, [(buffer, 0, size) for buffer in buffers])
        try:
            with device.lock:
                device.write(buffers[trial], 0, np.ones(4, np.uint8))
                device.use(self.pipeline)
                lib.wgpuComputePassEncoderSetBindGroup(device.compute, 0, group, 0, ffi.NULL)
                if self.plan.pushes_slots and self.plan.slots:
                    zeros = bytes(self.slots.size)
                    lib.wgpuComputePassEncoderSetImmediates(device.compute, 0, zeros, len(zeros))
                lib.wgpuComputePassEncoderDispatchWorkgroups(device.compute, 1, 1, 1)
            (answer,) = device.read([(buffers[trial], 4, 4)])
        finally:
            lib.wgpuBindGroupRelease(group)
            device.release(buffers)
        if not answer.any():
            raise ArgumentValueError(
                f"{self.plan.kernel} needs too many registers for cubes of {self.plan.grid.units} "
                f"units on {self.client.name}: use a dim of at most {THREADS} units"
            )

    def bind(
        self, key: Hashable, tensors: tuple[Tensor[Any], ...], own: list[Tensor[Any]], slots_at: int
    ) -> Any:
        if len(self.groups) >= _KEPT_GROUPS:
            release_groups(self.groups)
        ranges = [self.client._binding(tensor) for tensor in (*tensors, *own)]
        if self.in_buffer:
            ranges.insert(len(tensors), (self.client._slots(), slots_at, self.slots.size))
        group = self.groups[key] = self.device.bind_group(self.layout, ranges)
        return group

    def own_buffers(self, queue: Queue) -> list[Tensor[Any]]:
        return [queue.buffers[name] for name in self.own]

    def launch_code(self, call: Call) -> LaunchCode:
        plan, client = self.plan, self.client
        packed = f"pack({', '.join(call.numbers)})"
        key = "".join(f"{tensor}._first, " for tensor in call.tensors)
        tensors = "".join(f"{tensor}, " for tensor in call.tensors)
        slots_at = "slots_at" if self.in_buffer else "0"
        locked = [
            *[f"slots_at = place_slots({packed})"] * self.in_buffer,
            f"group = groups.get(key := ({key}queue, {slots_at}))",
            f"if group is None: group = bind(key, ({tensors}), own_buffers(queue), {slots_at})",
            "if device.pipeline is not pipeline: device.use(pipeline)",
            "set_bind_group(compute := device.compute, 0, group, 0, NULL)",
            *[f"set_immediates(compute, 0, {packed}, {self.slots.size})"]
            * (bool(plan.slots) and plan.pushes_slots),
            "dispatch(compute, x, y, z)",
        ]
        names = {
            "pack": self.slots.pack,
            "place_slots": client._place_slots,
            "groups": self.groups,
            "bind": self.bind,
            "own_buffers": self.own_buffers,
            "device": self.device,
            "pipeline": self.pipeline,
            "set_bind_group": lib.wgpuComputePassEncoderSetBindGroup,
            "set_immediates": lib.wgpuComputePassEncoderSetImmediates,
            "dispatch": lib.wgpuComputePassEncoderDispatchWorkgroups,
            "NULL": ffi.NULL,
        }
        return LaunchCode(client._launch_lines(plan, self.own, locked), names)
