"""What Vulkan's drivers need, whether cubepy loads them itself or through wgpu."""

from __future__ import annotations

import ctypes
import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager

from cubepy.ir.target import Figures, Target


@contextmanager
def quiet_without_a_display() -> Iterator[None]:
    """Mesa looks for Wayland, whose library complains on stderr if it has nowhere to look."""
    unset = not os.path.isabs(os.environ.get("XDG_RUNTIME_DIR", ""))
    name = "WAYLAND_DISPLAY" if unset and "WAYLAND_DISPLAY" not in os.environ else ""
    if name:
        os.environ[name] = os.path.join(os.devnull, "none")
    try:
        yield
    finally:
        if name:
            os.environ.pop(name, None)


def skip_exit_handlers() -> None:
    """Skips the C library's exit handlers, since NVIDIA's hang or abort in a forked child."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's; the last to be registered runs first
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def for_swiftshader(target: Target) -> Target:
    """See "SwiftShader" in docs/drivers.md."""
    faults = {"exits_at_top", "avoids_branches", "misrounds_unsigned"}
    own = target.features - {"approximations"} | faults
    return dataclasses.replace(target, features=own, figures=Figures(compiled_share=0.2))


def for_lavapipe(target: Target, driver: str) -> Target:
    """Its division is exact in release 22. A later one may take subnormal operands for zero."""
    if "Mesa 22." in driver:
        return target
    return dataclasses.replace(target, features=target.features - {"exact_division"})
