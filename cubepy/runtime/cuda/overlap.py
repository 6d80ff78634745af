"""Lets each brief kernel of a graph start while the one before it runs, from sm_90 on.

Starting a kernel takes longer than many a kernel runs. So a graph gets a second version of each,
which first waits for the one before to finish, and then lets the next one start and wait in turn.
That version has no loads of constant memory, which the driver may move ahead of the wait.
"""

from __future__ import annotations

import re

from cubepy.runtime.attributes import PLAIN, Attributes
from cubepy.runtime.cuda.functions import Function, Module

_MOST_UNITS = 1 << 19  # a larger launch gains little, and may need its loads of constant memory
_OVERLAPS = Attributes(programmatic_serialization=True)
_MAY_WAIT = re.compile(rb"griddepcontrol|\bld\.(relaxed|acquire|volatile)|\batom\.\S*cas")
_PROLOGUE = b"griddepcontrol.wait;\ngriddepcontrol.launch_dependents;\n"


def overlapping_ptx(ptx: bytes) -> bytes | None:
    """None if the kernel is for an older device, or must be left as it is.

    One that orders itself with other kernels is left, and so is one whose atomics may be waiting
    for another stream's work, which the next kernel's idle cubes could keep off the device.
    """
    target = re.search(rb"^\.target sm_(\d+)", ptx, re.MULTILINE)
    if not target or int(target[1]) < 90 or _MAY_WAIT.search(ptx):
        return None
    start = re.search(rb"^\.visible \.entry [^{]*\{\n", ptx, re.MULTILINE)
    if not start:
        return None
    return (
        ptx[: start.end()] + _PROLOGUE + ptx[start.end() :].replace(b"ld.global.nc", b"ld.global")
    )


class KernelChain:
    """Follows the launches that a stream captures."""

    def __init__(self) -> None:
        self._is_linked = self._was_linked = False

    def next_node(self) -> None:
        self._was_linked, self._is_linked = self._is_linked, False

    def link(self, function: Function, units: int) -> tuple[Function, Attributes]:
        if units <= _MOST_UNITS and function.overlapping is None:
            if ptx := overlapping_ptx(function.module.ptx):
                module = Module(function.context, ptx, function.name)
                function.overlapping = module.function(function.entry, function.name)
                function.overlapping.most_dynamic_shared()
        if units > _MOST_UNITS or function.overlapping is None:
            return function, PLAIN
        self._is_linked = True
        return function.overlapping, _OVERLAPS if self._was_linked else PLAIN
