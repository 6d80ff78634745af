"""Finds the text that a function may have come from. The frontend checks it against the code."""

from __future__ import annotations

import linecache
import sys
from types import FunctionType


def source_candidates(function: FunctionType) -> list[str]:
    """Texts of the whole file, cell or command. Call it early: a file can be edited later."""
    filename = function.__code__.co_filename
    if filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return [sys.orig_argv[sys.orig_argv.index("-c") + 1]]
    linecache.checkcache(filename)
    lines = linecache.getlines(filename, function.__globals__)
    return ["".join(lines)] if lines else []
