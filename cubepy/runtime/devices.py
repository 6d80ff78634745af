"""Finds devices, and keeps one client for each.

A kind of client is a plug-in: `runtime/KIND/client.py`, imported by name when it is first wanted,
so that a program loads no driver that it does not use.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from cubepy.errors import ArgumentTypeError, DeviceError, FeatureNotSupported
from cubepy.runtime import operator_context
from cubepy.runtime.backend import Backend, NoDevice
from cubepy.support.locks import new_lock

if TYPE_CHECKING:
    from cubepy.runtime.client import Client

T = TypeVar("T")

# Each kind's module has `device_count()` and `open_device(index)`. They raise `NoDevice` if the
# machine has none of that kind, and `DeviceError` if one cannot be used.
KINDS = ("cuda", "vulkan", "wgpu", "cpu", "debug")
_GPUS = ("cuda", "vulkan", "wgpu")

_clients: dict[str, Client] = {}
_lock = new_lock()


def _module(kind: str) -> Any:
    return importlib.import_module(f"cubepy.runtime.{kind}.client")


def client(name: str | Client | None = None) -> Client:
    """The client of a device: `"cuda"`, `"vulkan"`, `"wgpu"`, `"cpu"` or `"debug"`.

    A name may end in `":N"`. With no name: `CUBEPY_DEVICE`, else CUDA, else Vulkan on NVIDIA's
    driver, else a hardware wgpu adapter, else the CPU.
    """
    if name is None:
        if (outer := operator_context.current.get()) is not None:
            return outer.client
        name = chosen_name()
    elif isinstance(name, Backend):
        return name
    elif not isinstance(name, str):
        raise ArgumentTypeError(f"a device's name is a string such as 'cuda:0', not {name!r}")
    if found := _clients.get(name):
        return found
    with _lock:
        if found := _clients.get(name):  # another thread has just opened it
            return found
        return _clients.setdefault(name, _named(name) if name else _first_usable(_named))


def opened() -> list[Client]:
    return list(dict.fromkeys(_clients.copy().values()))


def as_client(given: Any) -> Client:
    if not isinstance(given, Backend | str):
        raise ArgumentTypeError(f"expected a client or a device's name, not {type(given).__name__}")
    return client(cast("Client | str", given))


def parse_name(name: str) -> tuple[str, int | None]:
    """The kind, and the index if there is one."""
    kind, colon, index = str(name).strip().lower().partition(":")
    if kind not in KINDS or (colon and not (index.isascii() and index.isdigit())):
        source = " in CUBEPY_DEVICE" * (name == chosen_name() != "")
        raise DeviceError(
            f"unknown device {name!r}{source}: choose from {', '.join(KINDS)}, with an optional :N"
        )
    return kind, int(index) if colon else None


def _named(name: str) -> Client:
    kind, index = parse_name(name)
    canonical = f"{kind}:{index or 0}"
    if canonical not in _clients:
        (opened := open_unchecked(name))._check_driver()
        _clients[canonical] = opened
    return _clients[canonical]


def open_unchecked(name: str) -> Client:
    """A new client, whose driver has not been checked."""
    kind, index = parse_name(name)
    module = _module(kind)
    if (index or 0) >= (count := module.device_count()):
        raise DeviceError(f"there is no device {name!r}: {kind} has {count}")
    return cast("Client", module.open_device(index or 0))


def _gpu_count(kind: str) -> int:
    module = _module(kind)
    try:
        return int(module.device_count() if kind == "cuda" else module.hardware_count())
    except NoDevice:
        return 0


def _has_default(kind: str) -> bool:
    """Whether it has a GPU to use unasked. wgpu serves the drivers that `vulkan` is untried on."""
    return _gpu_count(kind) > 0 and (kind != "vulkan" or _module(kind).is_tested())


def _first_usable(use: Callable[[str], T]) -> T:
    """`use(kind)` for the best kind of device that works.

    Falling back can make a program a hundred times slower, so if a GPU is there but fails to open,
    this says why on stderr.
    """
    failures = []
    for kind in (*_GPUS, "cpu"):
        try:
            if kind == "cpu" or _has_default(kind):
                result = use(kind)
                break
        except Exception as error:
            if kind == "cpu":
                raise
            failures.append(f"{kind} failed to open: {' '.join(str(error).split())}")
    if failures:
        print(f"cubepy: using {kind}, since {'; and '.join(failures)}", file=sys.stderr)
    return result


def chosen_name() -> str:
    """What `CUBEPY_DEVICE` says, or an empty string."""
    return os.environ.get("CUBEPY_DEVICE", "").strip()


@functools.cache
def _best_kind() -> str:
    return _first_usable(str)


def default_name() -> str:
    """The name of the default client. It opens no device."""
    return chosen_name() or _best_kind()


def expanded(name: str) -> list[str]:
    """The devices that a name may stand for: with no index, all the hardware of that kind."""
    kind, index = parse_name(name)
    count = _gpu_count(kind) if index is None and kind in _GPUS else 0
    return [f"{kind}:{n}" for n in range(count) or [index or 0]]


def nearest(name: str) -> Client:
    """Unpickles a client: the one of that name, or else the default one. Pickles name this."""
    try:
        return client(name)
    except DeviceError as error:
        other = client()
        warnings.warn(f"using {other.name} for what was pickled on {name}: {error}", stacklevel=2)
        return other


class Finding(NamedTuple):
    name: str
    client: Client | None
    problem: str = ""


def survey() -> list[Finding]:
    """Every device, and why each kind that has none is missing."""
    findings = []
    for kind in KINDS:
        try:
            findings += [
                Finding(c.name, c)
                for c in map(client, (f"{kind}:{n}" for n in range(_module(kind).device_count())))
            ]
        except (DeviceError, FeatureNotSupported) as error:
            findings.append(Finding(kind, None, str(error)))
    return findings
