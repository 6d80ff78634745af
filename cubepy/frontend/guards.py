"""What a compilation read from outside the kernel, so that a launch can tell if it has changed."""

from __future__ import annotations

import dataclasses
import struct
import sys
import sysconfig
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from cubepy.ir.types import DType

MISSING = object()
_PLAIN = (int, str, bytes, bool, type(None))
_IMMUTABLE = (*_PLAIN, float, complex, tuple, range, np.generic, np.dtype, DType)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def fingerprint(value: Any) -> Hashable:
    """Equal only for values that compile alike: `1`, `1.0` and `True` differ, as do both zeros."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, tuple | list):
        return kind, *map(fingerprint, value)
    if isinstance(value, dict):
        return kind, *map(fingerprint, value.items())
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(fingerprint, value))
    if isinstance(value, bytearray):
        return kind, bytes(value)
    if kind.__hash__ is None:
        return _Identity(value)
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        return kind, *(fingerprint(getattr(value, f.name)) for f in dataclasses.fields(kind))
    return kind, value


def _is_mutable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable or _is_mutable(value.base)
    if isinstance(value, tuple):
        return any(map(_is_mutable, value))
    return isinstance(value, list | dict | set | bytearray)


class _Read(NamedTuple):
    what: str
    expression: str  # in terms of `{holder}` and `{name}`
    holder: Any
    name: str
    value: Any
    fingerprint: Hashable


class Guards:
    def __init__(self) -> None:
        self._reads: dict[Hashable, _Read] = {}
        self._followed: set[CodeType] = set()

    def _add(self, what: str, expression: str, holder: Any, name: str, value: Any) -> Any:
        if (key := (id(holder), expression, name)) not in self._reads:
            self._reads[key] = _Read(what, expression, holder, name, value, fingerprint(value))
        return value

    def read_global(self, names: dict[str, Any], name: str) -> Any:
        """The global's value, or MISSING."""
        return self._add(
            name, "{holder}.get({name}, MISSING)", names, name, names.get(name, MISSING)
        )

    def read_cell(self, cell: CellType, name: str) -> Any:
        return self._add(name, "{holder}.cell_contents", cell, name, cell.cell_contents)

    def read_attribute(self, holder: Any, name: str) -> Any:
        value = getattr(holder, name)
        if isinstance(holder, (*_IMMUTABLE, np.ndarray, list, dict)):
            return value
        owner = getattr(holder, "__name__", type(holder).__name__)
        return self._add(f"{owner}.{name}", "getattr({holder}, {name})", holder, name, value)

    def read_by_call(self, function: Any, args: list[Any]) -> None:
        """Guards what a user's plain function, run at compile time, could read by name."""
        if isinstance(function, MethodType):
            function, args = function.__func__, [function.__self__, *args]
        if not isinstance(function, FunctionType) or _is_library(function):
            return
        code = function.__code__
        names, followed = _names_read(code), code in self._followed
        self._followed.add(code)
        found = [
            self.read_global(function.__globals__, n) for n in names if n in function.__globals__
        ]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            found.append(self.read_cell(cell, name))
        for holder in found + args:
            attributes = getattr(holder, "__dict__", {})
            found += [self.read_attribute(holder, name) for name in names if name in attributes]
        for value in () if followed else found:
            self.read_by_call(value, [])

    def changed(self) -> str | None:
        """The name of something that no longer has the value that was compiled."""
        for read in self._reads.values():
            text = read.expression.format(holder="holder", name="name")
            try:
                now = eval(text, {"holder": read.holder, "name": read.name, "MISSING": MISSING})
            except Exception:
                return read.what
            if fingerprint(now) != read.fingerprint:
                return read.what
        return None

    def checker(self) -> Callable[[], bool]:
        """A quick test that nothing has changed."""
        scope: dict[str, Any] = {"MISSING": MISSING, "fingerprint": fingerprint, "self": self}
        tests = []
        for n, read in enumerate(self._reads.values()):
            now = read.expression.format(holder=f"h{n}", name=f"n{n}")
            scope.update({f"h{n}": read.holder, f"n{n}": read.name})
            scope.update({f"v{n}": read.value, f"f{n}": read.fingerprint})
            same = f"fingerprint({now}) == f{n}"
            tests.append(same if _is_mutable(read.value) else f"({now} is v{n} or {same})")
        body = " and ".join(tests) or "True"
        exec(f"def check():\n try: return {body}\n except Exception: return False", scope)
        check: Callable[[], bool] = scope["check"]
        return check


def _is_library(function: FunctionType) -> bool:
    module: ModuleType | None = sys.modules.get(function.__module__)
    package = getattr(module, "__name__", "").partition(".")[0]
    return package == "cubepy" or function.__code__.co_filename.startswith(_LIBRARIES)


def _names_read(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for constant in inner for name in _names_read(constant))]
