"""Shares a machine's devices out among worker processes, with no coordinator.

Each holds a lock file for its device. The system frees it when the process ends, however that
happens, so a worker's replacement takes the device that is idle.
"""

from __future__ import annotations

import contextlib
import getpass
import itertools
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from cubepy.runtime import devices
from cubepy.runtime.client import Client
from cubepy.support.locks import after_fork, new_lock

_lock = new_lock()
_taken: dict[tuple[str, ...], tuple[str, Any]] = {}  # for each list of choices: a device, its lock
after_fork(_taken.clear)


def own_client(wanted: tuple[str, ...] = ()) -> Client:
    """This process's device among those named. A bare kind stands for all its hardware."""
    wanted = wanted or (devices.default_name(),)
    choices = tuple(name for each in wanted for name in devices.expanded(each))
    with _lock:
        if choices not in _taken:
            _taken[choices] = _take(choices) if len(choices) > 1 else (choices[0], None)
    return devices.client(_taken[choices][0])


def _take(choices: tuple[str, ...]) -> tuple[str, Any]:
    """Locks `DEVICE.N` for the least N that is free, and so takes the least used device."""
    import locket  # it comes with Dask

    user = str(os.getuid()) if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"cubepy-devices-{user}")
    folder.mkdir(0o700, exist_ok=True)
    for sharers in itertools.count():
        for name in choices:
            lock = locket.lock_file(str(folder / f"{_hardware(name)}.{sharers}"), timeout=0)
            with contextlib.suppress(locket.LockError):
                lock.acquire()
                return name, lock
    raise AssertionError("unreachable")


def _hardware(name: str) -> str:
    """A name for the GPU that all processes agree on, whatever their `CUDA_VISIBLE_DEVICES`."""
    kind, index = devices.parse_name(name)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if kind == "cuda" else []
    own = visible[index or 0].strip() if (index or 0) < len(visible) else ""
    return re.sub(r"\W", "-", f"{kind}-{own or index}")
