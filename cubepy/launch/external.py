"""Launches kernels from PTX that cubepy did not compile, and checks their arguments."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, FeatureNotSupported, LaunchError
from cubepy.ir.types import TYPES, DType
from cubepy.launch import foreign
from cubepy.launch.attributes import check_support
from cubepy.launch.geometry import check_dim
from cubepy.launch.launchable import Launchable
from cubepy.launch.launcher import Launcher, launcher_class
from cubepy.launch.parameters import as_scalar
from cubepy.launch.runner import Run, Uses, ordered
from cubepy.runtime.interop.importing import offers_memory
from cubepy.runtime.tensor import Partition, Tensor

if TYPE_CHECKING:
    from cubepy.runtime.cuda.client import CudaClient
    from cubepy.runtime.cuda.functions import Function

_NOT_CODE = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.S)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?")
_TYPE = re.compile(r"\.([busf])(8|16|32|64|128)\b")
_NAME = re.compile(r"([\w$%]+)\s*(?:\[\s*(\w+)\s*\])?\s*$")
_KEPT_LAUNCHERS = 1024


class PtxParameter(NamedTuple):
    name: str
    kind: str  # PTX's b, u, s or f; or "bytes" for an array, which is how a struct is passed
    size: int
    alignment: int

    @property
    def takes_tensor(self) -> bool:
        return self.kind in "bus" and self.size == 8

    def __str__(self) -> str:
        spelled = f"{self.size} bytes" if self.kind == "bytes" else f".{self.kind}{8 * self.size}"
        return f"{self.name}: {spelled}"


def signatures(ptx: str) -> dict[str, tuple[PtxParameter, ...]]:
    """The parameters of each entry."""
    return {
        name: tuple(_parameter(text) for text in listed.split(",") if text.strip())
        for name, listed in _ENTRY.findall(_NOT_CODE.sub(" ", ptx))
    }


def _parameter(text: str) -> PtxParameter:
    kind, named = _TYPE.search(text), _NAME.search(text)
    if not (kind and named):
        raise FeatureNotSupported(f"cubepy cannot pass the parameter `{text.strip()}`", "PTX")
    size = int(kind[2]) // 8
    aligned = re.search(r"\.align\s+(\w+)", text.partition(".ptr")[0])
    alignment = int(aligned[1], 0) if aligned else size
    if named[2] is None and size <= 8:
        return PtxParameter(named[1], kind[1], size, alignment)
    return PtxParameter(named[1], "bytes", size * int(named[2] or "1", 0), alignment)


def as_bytes(parameter: PtxParameter, value: Any, where: str) -> bytes:
    """A number, or a struct's bytes, as the parameter holds it."""
    if parameter.kind == "bytes":
        try:
            data = memoryview(value).tobytes()
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"{where} must be {parameter.size} bytes, not {type(value).__name__}"
            ) from None
        if len(data) != parameter.size:
            raise ArgumentValueError(f"{where} must be {parameter.size} bytes, not {len(data)}")
        return data
    if _is_array(value):
        raise ArgumentTypeError(f"{where} is not a pointer, but is given an array")
    bits, kind = 8 * parameter.size, parameter.kind
    if kind == "b" and isinstance(value, np.floating) and value.itemsize == parameter.size:
        return value.tobytes()
    # Compilers declare every integer as unsigned or as bits, and floats as bits too.
    if kind == "f" or (kind == "b" and isinstance(value, float) and bits == 32):
        dtype: DType = TYPES[f"f{bits}"]
    else:
        negative = isinstance(value, int | np.integer) and value < 0
        dtype = TYPES[f"{'i' if kind == 's' or negative else 'u'}{bits}"]
    return np.array(as_scalar(value, dtype, where), dtype.dtype).tobytes()


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | Partition) or offers_memory(value)


class _Launched(NamedTuple):
    written: Sequence[int]


class _ExternalDispatcher:
    """Nothing says what such a kernel writes, so every tensor is ordered as if it were written."""

    def __init__(
        self, client: CudaClient, function: Function, parameters: Sequence[PtxParameter]
    ) -> None:
        self.client, self.function, self.parameters = client, function, parameters
        self.name = function.name
        self.launcher_class = launcher_class(lambda *args, **kwargs: self._launch(*args, **kwargs))
        self._runs: dict[tuple[int, ...], Run] = {}
        self._admitted: set[Hashable] = set()

    def _mismatch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        listed = ", ".join(map(str, self.parameters))
        named = f", with {', '.join(kwargs)} by name" * bool(kwargs)
        return f"{self.name}({listed}) is given {len(args) + len(kwargs)} arguments{named}"

    def explain(self, launcher: Launcher, args: Sequence[Any], kwargs: dict[str, Any]) -> NoReturn:
        raise LaunchError(f"{self.name} comes from PTX, so cubepy rewrites nothing in it")

    def _where(self, n: int) -> str:
        return f"argument {n} of {self.name} ({self.parameters[n]})"

    def _launch(self, launcher: Launcher, /, *args: Any, **kwargs: Any) -> None:
        rest = [parameter.name for parameter in self.parameters[len(args) :]]
        if len(args) > len(self.parameters) or set(rest) != set(kwargs):
            raise ArgumentTypeError(self._mismatch(args, kwargs))
        values, tensors = [*args, *(kwargs[name] for name in rest)], []
        for n, parameter in enumerate(self.parameters):
            if parameter.takes_tensor and _is_array(values[n]):
                tensors.append(n)
            else:
                values[n] = as_bytes(parameter, values[n], self._where(n))
        start = functools.partial(self._start, tuple(tensors))
        foreign.launch_any(foreign.Arguments(tensors, self._where, start), launcher, values)

    def _start(self, tensors: tuple[int, ...], launcher: Launcher, *values: Any) -> _Launched:
        foreign.client_for(foreign.Arguments(tensors, self._where, self._start), launcher, values)
        for n in tensors:
            if not values[n]._layout.contiguous:
                raise ArgumentValueError(f"{self._where(n)} is a pointer, so it must be contiguous")
        if (launcher._key, launcher._count) not in self._admitted:
            self._admit(launcher)
        run = self._runs.get(tensors) or self._runs.setdefault(tensors, self._runner(tensors))
        run(launcher, *values)
        return _Launched([n for n in tensors if not values[n]._layout.read_only])

    def _admit(self, launcher: Launcher) -> None:
        count, dim, target = launcher._count, launcher._geometry.dim, self.client._target
        check_dim(dim, target, self.client.name)
        check_support(self.client, launcher._attributes)
        if any(n > most for n, most in zip(count, target.max_count, strict=True)):
            raise ArgumentValueError(f"count {count} is over the limit of {target.max_count}")
        self.function.admit(count, dim, launcher._attributes)
        if len(self._admitted) >= _KEPT_LAUNCHERS:
            self._admitted.clear()
        self._admitted.add((launcher._key, launcher._count))

    def _runner(self, tensors: tuple[int, ...]) -> Run:
        formats, at, values = "", 0, []
        for n, parameter in enumerate(self.parameters):
            padding = -at % parameter.alignment
            formats += "x" * padding + ("Q" if n in tensors else f"{parameter.size}s")
            at += padding + parameter.size
            values.append(f"v{n}._address" if n in tensors else f"v{n}")
        code = self.function.launch_code(formats, values, "*launcher._geometry.dim", True)
        code.lines.insert(0, "x, y, z = launcher._count")
        names = [f"v{n}" for n in tensors]
        return ordered(self.client, self.name, len(values), [], Uses(names, [], names), code)


class ExternalKernel(Launchable):
    """An entry of a `Library`. Nothing checks its accesses, and `forall` cannot guard it."""

    def __init__(
        self, client: CudaClient, function: Function, parameters: Sequence[PtxParameter]
    ) -> None:
        self.__name__ = function.name
        self._allows_unchecked, self._launchers = True, {}
        self._external = _ExternalDispatcher(client, function, parameters)

    @property
    def _dispatcher(self) -> _ExternalDispatcher:
        return self._external

    def _launcher(self, geometry: Any, client: Any, checked: bool, *rest: Any) -> Launcher:
        own = self._external.client
        launcher = cast(Callable[..., Launcher], super()._launcher)(
            geometry, client or own, checked, *rest
        )
        if launcher._client is not own:
            raise ArgumentValueError(f"{self.__name__} was loaded on {own.name}, not on {client}")
        return launcher

    def __repr__(self) -> str:
        return f"<PTX kernel {self.__name__}({', '.join(map(str, self._external.parameters))})>"
