"""Every error that cubepy raises, and the source locations that they point at."""

from __future__ import annotations

import builtins
import functools
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

_SHOWN_CALLS = 8


class Location(NamedTuple):
    """A span of one source line, with the call through which it was inlined."""

    file: str
    line: int
    function: str
    text: str = ""
    start: int = 0  # UTF-8 byte offsets, as `ast` counts them
    end: int = 0
    caller: Location | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def chain(self) -> Iterator[Location]:
        """This location, then each call that led to it."""
        location: Location | None = self
        while location is not None:
            yield location
            location = location.caller

    def excerpt(self) -> str:
        lines = [f"  {self}, in {self.function}"]
        if code := self.text.strip():
            raw = self.text.encode()
            before = raw[: self.start].decode(errors="ignore").lstrip()
            span = raw[self.start : self.end].decode(errors="ignore").rstrip()
            lines.append("    " + code.replace("\t", " "))
            lines.append("    " + " " * _columns(before) + "^" * max(_columns(span), 1))
        return "\n".join(lines)

    def traceback(self) -> str:
        """The chain of calls, outermost first."""
        frames = [location.excerpt() for location in self.chain()][::-1]
        if len(frames) > _SHOWN_CALLS:
            half = _SHOWN_CALLS // 2
            frames[half:-half] = [f"  ... {len(frames) - _SHOWN_CALLS} more calls ..."]
        return "\n".join(frames)


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


class CubeError(Exception):
    """The base of every error that cubepy raises."""


class CompileError(CubeError):
    """A kernel that cannot be compiled. It points at the line at fault."""

    def __init__(self, message: str, location: Location | None = None, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.hint = hint

    @property
    def file(self) -> str | None:
        """The file at fault, if it is known."""
        return self.location.file if self.location else None

    @property
    def line(self) -> int | None:
        """The line at fault, if it is known."""
        return self.location.line if self.location else None

    def __str__(self) -> str:
        parts = [self.message]
        if self.location:
            parts.append(self.location.traceback())
        if self.hint:
            parts.append(f"hint: {self.hint}")
        return "\n".join(parts)


class GradientError(CompileError):
    """A gradient that would flow through something with no derivative. It points at that line."""


class LaunchError(CubeError):
    """A launch, or a call on a client or tensor, that was given something wrong."""


class ArgumentTypeError(LaunchError, TypeError):
    """An argument of the wrong type or dtype, or a wrong number of them."""


class ArgumentValueError(LaunchError, ValueError):
    """An argument of the right type with a value that cannot be used."""


class ArgumentIndexError(LaunchError, IndexError):
    """An index on the host that lies outside its tensor."""


class FormatError(CubeError, ValueError):
    """An export or a tuning file that is missing, damaged, or of a newer version."""


class DeviceError(CubeError):
    """A device that is missing, or that failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """An allocation that the device cannot hold."""


class FeatureNotSupported(CubeError):
    """Something that this device or driver lacks.

    `api` names the feature, and `since` the first version that has it, if one does.
    """

    def __init__(self, message: str, api: str = "", since: str | None = None) -> None:
        super().__init__(message)
        self.api = api
        self.since = since

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.api, self.since)


class KernelIndexError(CubeError, IndexError):
    """A checked kernel made an access out of bounds."""


class KernelZeroDivisionError(CubeError, ZeroDivisionError):
    """A checked kernel divided an integer by zero."""


class KernelAssertionError(CubeError, AssertionError):
    """An `assert` failed in a checked kernel."""


class KernelValueError(CubeError, ValueError):
    """A checked kernel did what Python answers with `ValueError`, such as `range(0, 9, 0)`."""


class _KernelException(CubeError):
    """The base of the classes that `kernel_error` makes."""

    __str__ = BaseException.__str__  # a KeyError would show its message in quotes

    def __reduce__(self) -> tuple[Any, ...]:
        return _made_again, (type(self).__bases__[1].__name__, *self.args)


@functools.cache
def kernel_error(name: str) -> type[CubeError]:
    """What a checked kernel raises for the built-in exception of this name: a subclass of it."""
    own: type[CubeError] | None = globals().get(f"Kernel{name}")
    base = getattr(builtins, name, None)
    if not (isinstance(base, type) and issubclass(base, Exception)):
        base = RuntimeError
    return own or type(f"Kernel{base.__name__}", (_KernelException, base), {})


def _made_again(name: str, *args: Any) -> CubeError:
    return kernel_error(name)(*args)
