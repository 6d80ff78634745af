"""What only CUDA has: PTX from elsewhere, occupancy, and the driver's entry points."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from cubepy.errors import ArgumentTypeError, ArgumentValueError, FeatureNotSupported
from cubepy.kernel import Kernel
from cubepy.launch.attributes import MAX_INT, bounded
from cubepy.launch.external import ExternalKernel, signatures
from cubepy.launch.geometry import as_triple, check_dim
from cubepy.launch.launchable import Size
from cubepy.runtime import devices
from cubepy.runtime.client import Client
from cubepy.runtime.cuda import driver
from cubepy.runtime.cuda.functions import Function

if TYPE_CHECKING:
    from cubepy.runtime.cuda.client import CudaClient

__all__ = [
    "EntryPoint",
    "EntryPointStatus",
    "ExternalKernel",
    "Library",
    "available_dynamic_shared",
    "driver_entry_point",
    "driver_version",
    "max_active_cubes",
    "suggest_dim",
]


def _cuda(client: Client | str | None) -> CudaClient:
    found = devices.as_client("cuda" if client is None else client)
    if not found.name.startswith("cuda"):
        raise FeatureNotSupported(f"this needs a CUDA client, not {found.name}", "cuda")
    found._require_alive()
    return cast("CudaClient", found)


class Library:
    """PTX that the driver has loaded."""

    def __init__(self, client: CudaClient, text: str) -> None:
        self._client = client
        self._module = client._load_module(text.encode(), "the PTX")
        self._signatures = signatures(text)

    @classmethod
    def load_ptx(cls, text: str | bytes, client: Client | str | None = None) -> Library:
        """PTX that the driver refuses is a `CompileError` with its log."""
        if not isinstance(text, str | bytes):
            raise ArgumentTypeError(f"load_ptx() needs the PTX itself, not {type(text).__name__}")
        source = (text if isinstance(text, str) else text.decode(errors="replace")).rstrip("\0")
        if "\0" in source or ".version" not in source:
            raise ArgumentValueError("this is not PTX: it must be text with a .version directive")
        return cls(_cuda(client), source)

    @property
    def names(self) -> list[str]:
        """The names of its kernels."""
        return list(self._signatures)

    def kernel(self, name: str) -> ExternalKernel:
        """An entry, to launch like any kernel. A 64-bit integer parameter also takes a tensor."""
        if not isinstance(name, str) or name not in self._signatures:
            raise ArgumentValueError(
                f"the PTX has no kernel {name!r}; it has: {', '.join(self.names) or 'none'}"
            )
        return ExternalKernel(self._client, self._module.function(name), self._signatures[name])


def _function(
    kernel: Kernel | ExternalKernel, dim: Size | None, values: Mapping[str, Any] | None
) -> Function:
    """A `@cube` kernel has code for each dim and each set of types; see `max_active_cubes`."""
    if not isinstance(kernel, Kernel | ExternalKernel):
        raise ArgumentTypeError(f"expected a kernel, not {type(kernel).__name__}")
    client = kernel._dispatcher.client if isinstance(kernel, ExternalKernel) else _cuda(None)
    sizes = None if dim is None else as_triple(dim, "dim", 1)
    check_dim(sizes or (1, 1, 1), client._target, client.name)
    if isinstance(kernel, ExternalKernel):
        return kernel._dispatcher.function
    for found in kernel._dispatcher.specialisations()[::-1] if values is None else ():
        if sizes == found.dim and isinstance(found.code.function, Function):
            return found.code.function
    compiled = kernel.compile("ptx", values, cube_dim=sizes or 1024, arch=client._target.arch)
    library = Library(client, compiled.text)
    return library.kernel(library.names[0])._dispatcher.function


def max_active_cubes(
    kernel: Kernel | ExternalKernel,
    dim: Size,
    dynamic_shared: int = 0,
    flags: int = 0,
    *,
    values: Mapping[str, Any] | None = None,
) -> int:
    """How many cubes fit on one multiprocessor at once. `flags` are `CUoccupancy_flags`.

    For a `@cube` kernel it is about the code last compiled for a launch with this dim. If there
    is none, or with `values`, it is about what `kernel.compile("ptx", values)` gives.
    """
    shared, flags = (
        bounded(dynamic_shared, "dynamic_shared", 0, MAX_INT),
        bounded(flags, "flags", 0, 1),
    )
    units = math.prod(as_triple(dim, "dim", 1))
    return _function(kernel, dim, values).active_cubes(units, shared, flags)


def available_dynamic_shared(
    kernel: Kernel | ExternalKernel,
    cubes: int,
    dim: Size,
    *,
    values: Mapping[str, Any] | None = None,
) -> int:
    """The bytes that each cube may ask for, if `cubes` of them are to share a multiprocessor."""
    cubes, units = bounded(cubes, "cubes", 1, MAX_INT), math.prod(as_triple(dim, "dim", 1))
    function = _function(kernel, dim, values)
    if cubes > (most := function.active_cubes(units, 0)):
        raise ArgumentValueError(f"a multiprocessor has room for {most} such cubes, not {cubes}")
    function.most_dynamic_shared()
    query = function.context.cu.cuOccupancyAvailableDynamicSMemPerBlock
    return int(function.context.call("query occupancy", query, function.handle, cubes, units))


def suggest_dim(
    kernel: Kernel | ExternalKernel,
    dynamic_shared: int = 0,
    *,
    values: Mapping[str, Any] | None = None,
) -> int:
    """The largest dim that keeps the most units at work on a multiprocessor."""
    shared = bounded(dynamic_shared, "dynamic_shared", 0, MAX_INT)
    launched = kernel._dispatcher.specialisations() if isinstance(kernel, Kernel) else []
    function = _function(kernel, launched[-1].dim if launched and not values else None, values)
    dims = range(32, function.get("MAX_THREADS_PER_BLOCK") + 1, 32)
    return max(dims or [1], key=lambda dim: (dim * function.active_cubes(dim, shared), dim))


class EntryPointStatus(enum.IntEnum):
    """Whether the driver has a function."""

    SUCCESS = 0
    SYMBOL_NOT_FOUND = 1
    VERSION_NOT_SUFFICIENT = 2


class EntryPoint(NamedTuple):
    """What `driver_entry_point` gives: `.address` and `.status`."""

    address: int
    """For `ctypes`; 0 unless the status is `SUCCESS`."""
    status: EntryPointStatus


def driver_entry_point(name: str, flags: int = 0, *, version: int | None = None) -> EntryPoint:
    """A function of the driver, as CUDA `version` (by default the driver's own) declares it."""
    if not isinstance(name, str) or not (name.isascii() and name.isidentifier()):
        raise ArgumentValueError(f"{name!r} is not the name of a function")
    flags = bounded(flags, "flags", 0, 2)
    wanted = (
        driver.version() if version is None else bounded(version, "version", 0, driver.version())
    )
    code, address, status = driver.driver().cuGetProcAddress(name.encode(), wanted, flags)
    if code == 500:  # not found, as older drivers say it
        return EntryPoint(0, EntryPointStatus.SYMBOL_NOT_FOUND)
    driver.checked((code,), f"look for {name}")
    return EntryPoint(int(address or 0), EntryPointStatus(int(status)))


def driver_version() -> int:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
    return driver.version()
