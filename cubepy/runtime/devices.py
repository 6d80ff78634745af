"""Finds devices, and keeps one client for each."""

from __future__ import annotations

import importlib
import os
from typing import Any, NamedTuple

from cubepy.errors import ArgumentTypeError, DeviceError, FeatureNotSupported
from cubepy.runtime import embedding
from cubepy.runtime.client import Client
from cubepy.runtime.locks import new_lock

# Each has a module with `open_device(index)` and `device_count()`, which raise `DeviceError`.
KINDS = ("cuda", "wgpu", "cpu", "debug")

_clients: dict[str, Client] = {}
_lock = new_lock()


def _module(kind: str) -> Any:
    return importlib.import_module(f"cubepy.runtime.{kind}.client")


def client(name: str | None = None) -> Client:
    """The client of a device: `"cuda"`, `"wgpu"`, `"cpu"` or `"debug"`, with an optional `":N"`.

    With no name: `CUBEPY_DEVICE`, else CUDA, else a hardware wgpu adapter, else the CPU.
    """
    if name is None:
        if (outer := embedding.current.get()) is not None:
            return outer.client
        name = os.environ.get("CUBEPY_DEVICE", "").strip()
    elif not isinstance(name, str):
        raise ArgumentTypeError(f"a device's name is a string such as 'cuda:0', not {name!r}")
    if found := _clients.get(name):
        return found
    with _lock:
        return _clients.setdefault(name, _named(name) if name else _default())


def as_client(given: Any) -> Client:
    if isinstance(given, Client):
        return given
    if not isinstance(given, str):
        raise ArgumentTypeError(f"expected a client or a device's name, not {type(given).__name__}")
    return client(given)


def _named(name: str) -> Client:
    kind, colon, index = name.strip().lower().partition(":")
    if kind not in KINDS or (colon and not (index.isascii() and index.isdigit())):
        raise DeviceError(
            f"unknown device {name!r}: choose from {', '.join(KINDS)}, with an optional :N"
        )
    canonical = f"{kind}:{int(index or 0)}"
    if canonical not in _clients:
        module = _module(kind)
        if int(index or 0) >= (count := module.device_count()):
            raise DeviceError(f"there is no device {name!r}: {kind} has {count}")
        _clients[canonical] = module.open_device(int(index or 0))
    return _clients[canonical]


def _default() -> Client:
    for kind in ("cuda", "wgpu"):
        try:
            if kind == "cuda" or _module(kind).has_hardware():
                return _named(kind)
        except (DeviceError, FeatureNotSupported):
            continue
    return _named("cpu")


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
