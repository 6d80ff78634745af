"""Loaded PTX: its limits, and the code that launches it."""

from __future__ import annotations

import ctypes
import math
import struct
import weakref
from typing import Any, Protocol

from cubepy.errors import ArgumentValueError, CompileError, DeviceError, FeatureNotSupported
from cubepy.ir.facts import Triple
from cubepy.runtime.attributes import Attributes
from cubepy.runtime.backend import LaunchCode
from cubepy.runtime.cuda.driver import Context, failure, library

_PORTABLE_CLUSTER = 8
_CONFIG = "<7I4xQQI4xQ"  # CUlaunchConfig, then the size of the parameters, which follow
_PARAMETERS_AT = struct.calcsize(_CONFIG)
_ATTRIBUTES_AT = struct.calcsize("<7I4xQ")
_MOST_PARAMETER_BYTES = 32764
_LOG_BYTES = 8192
_BAD_PTX, _NEWER_PTX = (200, 209, 218, 300), 222
_INVALID_VALUE, _NO_CONTEXT = 1, (201, 400, 709)


class Chain(Protocol):
    def link(self, function: Function, units: int) -> tuple[Function, Attributes]:
        """What to launch in the function's place, and how."""


class CudaStream:
    """A `CUstream`, with a buffer into which each launch packs its configuration and arguments."""

    def __init__(self, address: int, is_shared: bool = False) -> None:
        self.address = address
        self.is_shared = is_shared  # with another library, which may capture it into a graph
        self.chain: Chain | None = None  # while a graph is built on it
        self.buffer = (ctypes.c_uint64 * ((_PARAMETERS_AT + _MOST_PARAMETER_BYTES) // 8 + 1))()
        start = ctypes.addressof(self.buffer)
        # CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE and CU_LAUNCH_PARAM_END
        self.extra = (ctypes.c_void_p * 5)(1, start + _PARAMETERS_AT, 2, start + _PARAMETERS_AT - 8)
        self.config, self.parameters = ctypes.byref(self.buffer), ctypes.byref(self.extra)

    def __int__(self) -> int:
        return self.address


class Module:
    """Loaded PTX. Once it and its functions are dropped, the client unloads it."""

    def __init__(self, context: Context, ptx: bytes, what: str) -> None:
        self.context, self.ptx, cu = context, ptx, context.cu
        log = bytearray(_LOG_BYTES)
        options = [
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
            cu.CUjit_option.CU_JIT_GENERATE_LINE_INFO,  # for Nsight Compute and compute-sanitizer
        ]
        code, self.handle = context.attempt(
            cu.cuModuleLoadDataEx, ptx + b"\0", len(options), options, [log, _LOG_BYTES, 1]
        )
        details = log.partition(b"\0")[0].decode(errors="replace").strip()
        if code == _NEWER_PTX:
            raise FeatureNotSupported(f"{what} needs a newer driver: {details}", "PTX")
        if code in _BAD_PTX:
            raise CompileError(f"the driver refused {what}: {details or code.name}")
        if code:
            raise failure(int(code), f"load {what}")
        weakref.finalize(self, context.dropped_modules.append, self.handle).atexit = False

    def function(self, entry: str, name: str = "") -> Function:
        find = self.context.cu.cuModuleGetFunction
        handle = self.context.call(f"find {entry}", find, self.handle, entry.encode())
        return Function(self, handle, entry, name or entry)


class Function:
    """One kernel of a module."""

    def __init__(self, module: Module, handle: Any, entry: str, name: str) -> None:
        self.module, self.context, self.handle, self.name = module, module.context, handle, name
        self.entry, self._opted_in = entry, False
        self.pointer = ctypes.byref(ctypes.c_char.from_address(int(handle)))
        self.overlapping: Function | None = None  # its version for chains, once that is loaded

    def _attribute(self, name: str) -> Any:
        return getattr(self.context.cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")

    def get(self, name: str) -> int:
        query = self.context.cu.cuFuncGetAttribute
        return int(self.context.call("query a kernel", query, self._attribute(name), self.handle))

    def _set(self, name: str, value: int) -> None:
        change = self.context.cu.cuFuncSetAttribute
        self.context.call("set up a kernel", change, self.handle, self._attribute(name), value)

    def offset_of(self, parameter: int) -> int:
        """Its offset among the parameters. Past an alignment of 16 only the driver can tell."""
        query = self.context.cu.cuFuncGetParamInfo
        return int(self.context.call("query a kernel", query, self.handle, parameter)[0])

    def most_dynamic_shared(self) -> int:
        """The most dynamic shared memory that it can have. It opts in to more than 48 KB."""
        most = self.context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        most -= self.get("SHARED_SIZE_BYTES")
        if not self._opted_in:
            self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", most)
            self._opted_in = True
        return most

    def active_cubes(self, units: int, dynamic_shared: int, flags: int = 0) -> int:
        """How many cubes fit on one multiprocessor at once."""
        if dynamic_shared:
            self.most_dynamic_shared()
        query = self.context.cu.cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
        return int(
            self.context.call("query occupancy", query, self.handle, units, dynamic_shared, flags)
        )

    def _config(self, count: Triple, dim: Triple, attributes: Attributes) -> Any:
        cu = self.context.cu
        config, cluster = cu.CUlaunchConfig(), cu.CUlaunchAttribute()
        config.gridDimX, config.gridDimY, config.gridDimZ = count
        config.blockDimX, config.blockDimY, config.blockDimZ = dim
        config.sharedMemBytes = attributes.dynamic_shared
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sizes = cluster.value.clusterDim
        sizes.x, sizes.y, sizes.z = attributes.cluster or (1, 1, 1)
        config.attrs, config.numAttrs = [cluster], 1
        return config

    def admit(self, count: Triple, dim: Triple, attributes: Attributes) -> None:
        """Refuses a launch that the driver would refuse, with a message that gives the limit."""
        context, name, units = self.context, self.name, math.prod(dim)
        if units > (most := self.get("MAX_THREADS_PER_BLOCK")):
            raise ArgumentValueError(f"dim {dim} is over the limit of {most} units for {name}")
        shared, size = attributes.dynamic_shared, attributes.cluster_size
        if shared and shared > (most := self.most_dynamic_shared()):
            raise ArgumentValueError(
                f"dynamic_shared={shared} is over the limit of {most} bytes for {name}"
            )
        resident = None
        if size > 1:
            assert attributes.cluster
            if size > _PORTABLE_CLUSTER:
                self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
            config = self._config(attributes.cluster, dim, attributes)
            largest = context.cu.cuOccupancyMaxPotentialClusterSize
            if size > (most := context.call("query clusters", largest, self.handle, config)):
                raise ArgumentValueError(
                    f"cluster_dim {attributes.cluster} is over the limit of {most} cubes for {name}"
                )
            clusters = context.cu.cuOccupancyMaxActiveClusters
            resident = size * context.call("query clusters", clusters, self.handle, config)
        if attributes.cooperative:
            most = self.active_cubes(units, shared) * context.attribute("MULTIPROCESSOR_COUNT")
            most = most if resident is None else min(most - most % size, resident)
            if math.prod(count) > most:
                raise ArgumentValueError(
                    f"count {count} is too large for a cooperative launch of {name}: the limit is "
                    f"{most} cubes of {units} units, which must all be resident at once"
                )

    def launch_code(
        self, formats: str, values: list[str], dim: str, attributes: bool, shared: int = 0
    ) -> LaunchCode:
        """`formats` is for `struct`, with padding, and `values` and `dim` are expressions.

        The bindings take longer to convert a launch's arguments than the driver takes to run it,
        so this one call goes through ctypes, with all its arguments ready.
        """
        if (size := struct.calcsize("<" + formats)) > _MOST_PARAMETER_BYTES:
            raise ArgumentValueError(
                f"the arguments of {self.name} are over the limit of {_MOST_PARAMETER_BYTES} bytes"
            )
        if shared:
            self.most_dynamic_shared()
        asked = " + asked.dynamic_shared, stream.address, asked.packed[0], asked.packed[1]"
        rest = asked if attributes else ", stream.address, 0, 0"
        fields = ["x, y, z", dim, f"{shared}{rest}", str(size)]
        arguments = f"stream.config, function, None, {'stream.parameters' if size else None}"
        may_overlap = bool(size) and not attributes
        lines = [
            "stream = queue.handle",
            "if stream.is_shared: keep_loaded(module)",
            *["asked = launcher._attributes"] * attributes,
            f"pack_into(stream.buffer, 0, {', '.join([*fields, *values])})",
            *[f"if stream.chain: launch_in_chain(stream, x * y * z, {dim})"] * may_overlap,
            f"{'el' * may_overlap}if code := launch({arguments}): retry(code, {arguments})",
        ]
        names = {
            "pack_into": struct.Struct(_CONFIG + formats).pack_into,
            "launch": library().cuLaunchKernelEx,
            "function": self.pointer,
            "launch_in_chain": self._launch_in_chain,
            "retry": self._retry,
            "module": self.module,
            "keep_loaded": self.context.kept_modules.add,
        }
        return LaunchCode(lines, names, function=self)

    def _launch_in_chain(self, stream: CudaStream, *sizes: int) -> None:
        assert stream.chain
        function, attributes = stream.chain.link(self, math.prod(sizes))
        struct.pack_into("<QI", stream.buffer, _ATTRIBUTES_AT, *attributes.packed[:2])
        arguments = stream.config, function.pointer, None, stream.parameters
        if code := library().cuLaunchKernelEx(*arguments):
            self._retry(code, *arguments)

    def _retry(self, code: int, *arguments: Any) -> None:
        """Handles a failed launch. To save time, launches do not first make the context current."""
        if code in _NO_CONTEXT:
            code = self.context.attempt(library().cuLaunchKernelEx, *arguments)
        if not code:
            return
        error = failure(code, f"launch {self.name}")
        if isinstance(error, DeviceError) and code in (_INVALID_VALUE, 720, 912):
            raise ArgumentValueError(f"{error}; the driver refuses its count, dim or attributes")
        raise error
