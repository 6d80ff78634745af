"""Finds the line of the user's that made a step, for errors that are raised long afterwards."""

from __future__ import annotations

import linecache
import sys
from types import CodeType
from typing import Any

from cubepy.errors import Location

Caller = tuple[CodeType, int]
_OWN = ("cubepy.", "torch.", "contextlib")


def caller() -> Caller | None:
    frame: Any = sys._getframe(1)
    while frame:
        if not frame.f_globals.get("__name__", "cubepy.").startswith(_OWN):
            return frame.f_code, frame.f_lineno
        frame = frame.f_back
    return None


def location_of(found: Caller | None) -> Location | None:
    if found is None:
        return None
    code, line = found
    text = linecache.getline(code.co_filename, line).rstrip()
    return Location(code.co_filename, line, code.co_name, text, 0, len(text.encode()))


def callers_location() -> Location | None:
    return location_of(caller())
