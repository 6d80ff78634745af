"""Finds the line of the user's that made a step, for errors that are raised long afterwards."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from cubepy.errors import Location

Caller = tuple[CodeType, int]  # with the offset of an instruction, whose line is slow to find
_OWN = ("cubepy.", "torch.", "contextlib")


def users_frames() -> Iterator[FrameType]:
    """From the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_globals.get("__name__", "cubepy.").startswith(_OWN):
            yield frame
        frame = frame.f_back


def caller(skipped: int = 0) -> Caller | None:
    """That many frames, besides the one that asks, are known to be cubepy's."""
    frame: Any = sys._getframe(2 + skipped)
    while frame:
        if not frame.f_globals.get("__name__", "cubepy.").startswith(_OWN):
            return frame.f_code, frame.f_lasti
        frame = frame.f_back
    return None


def location_of(found: Caller | None) -> Location | None:
    if found is None:
        return None
    code, offset = found
    line = next((n for _, end, n in code.co_lines() if offset < end), None) or code.co_firstlineno
    text = linecache.getline(code.co_filename, line).rstrip()
    return Location(code.co_filename, line, code.co_name, text, 0, len(text.encode()))


def callers_location() -> Location | None:
    return location_of(caller())
