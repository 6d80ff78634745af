"""A client that compiles each launch to WGSL, and runs it in Deno or Chromium.

It lets any test run through the WGSL back end. Its tensors lie in the host's memory, and each
launch sends them there and back. WebGPU forbids overlapping arguments, so each gets its own copy.
"""

import base64
import dataclasses
import functools
import struct

import numpy as np

from cubepy.codegen.abi import layout
from cubepy.codegen.targets import wgsl_target
from cubepy.errors import FeatureNotSupported
from cubepy.ir.reports import STATUS_WORDS
from cubepy.runtime.conversions import bytes_at
from cubepy.runtime.cpu.client import CpuClient
from tests.web.hosts import host

HOSTS = {"deno": "Deno on lavapipe", "chromium": "Chromium on SwiftShader"}
_MOST_BUFFERS = 10  # Chromium's limit


class WebClient(CpuClient):
    def __init__(self, name, subgroups=False):
        self.host_name = name
        # Deno runs on lavapipe, which ends long loops.
        limits = {"max_units": 256, "loop_limit": 65535 if name == "deno" else None}
        target = dataclasses.replace(wgsl_target(subgroups), **limits)
        # An export refuses tensors of f64. Emulating them lets all the fuzzer's kernels run.
        # Both hosts' drivers approximate more coarsely than the tests of `fast_math` allow.
        features = target.features - {"approximations"} | {"f64"}
        target = dataclasses.replace(target, features=features)
        super().__init__("wgpu:0", target)
        self.properties = dataclasses.replace(self.properties, name=HOSTS[name], processors=None)

    def _offset(self, tensor):
        return tensor._address - (tensor._first & -16)

    def _load(self, program):
        plan, code = program.plan, program.binary.decode()
        count = sum(binding.position is not None for binding in plan.bindings)

        if len(plan.bindings) + bool(plan.slots) > _MOST_BUFFERS:
            raise FeatureNotSupported(f"{plan.kernel} needs too many buffers", "buffers")

        def launch(cubes, *values):
            queue = self._current.get()
            spans = [(t._first, t._last) for t in values[:count]]
            for binding in plan.bindings[count:]:
                is_status = binding.name == "status"
                first = queue.report_address if is_status else queue.buffers[binding.name]._first
                spans.append((first, first + 4 * (STATUS_WORDS if is_status else binding.words)))
            leads = [first % 16 * (n < count) for n, (first, _) in enumerate(spans)]
            memories = [bytes_at(first, last - first) for first, last in spans]
            sent = [
                bytes(lead) + memory.tobytes() for lead, memory in zip(leads, memories, strict=True)
            ]
            buffers = [
                _buffer(*pair)
                for pair in zip(sent, (b.writable for b in plan.bindings), strict=True)
            ]
            if plan.slots:
                buffers.insert(count, _buffer(struct.pack(layout(plan.slots)[0], *values[count:])))
            job = {"code": code, "buffers": buffers, "count": cubes}
            results = host(self.host_name).call("dispatch.mjs", job)
            written = [n for n, binding in enumerate(plan.bindings) if binding.writable]
            for n, text in zip(written, results, strict=True):
                before, after = (
                    np.frombuffer(data, np.uint8, len(memories[n]), leads[n])
                    for data in (sent[n], base64.b64decode(text))
                )
                np.copyto(memories[n], after, where=before != after)

        return launch


def _buffer(data, writable=False):
    padded = data + bytes(-len(data) % 16 or 16 * (not data))
    return {"bytes": base64.b64encode(padded).decode(), "writable": writable}


web_client = functools.cache(WebClient)
