"""Finds the texts that a function may have come from. The frontend checks them against its code.

This runs when a function is decorated, since a file can be edited later, so it parses nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import linecache
import os
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_STARTED = time.time()
_SEARCHED_FRAMES = 30
_SEARCHED_ITEMS = 200
_HISTORY_LINES = 5000
# Functions that may stand in a call of `exec` without changing what its text means.
_HARMLESS = frozenset(
    ["exec", "eval", "compile", "dedent", "strip", "open", "read", "read_text"]
    + ["globals", "locals", "vars", "dict"]
)


class Source(NamedTuple):
    text: str | bytes
    whole: bool = True  # a module with its true line numbers, and not merely text to search
    certain: bool = True  # there is no reason to think that Python compiled something else


# By the identity of a code object: its file as it was while its module ran.
_snapshots: dict[int, tuple[weakref.ref[CodeType], Source]] = {}


def is_file(filename: str) -> bool:
    return not (filename.startswith("<") and ">" in filename) and bool(filename)


def source_candidates(function: FunctionType) -> list[Source]:
    """The likeliest comes first."""
    code, names = function.__code__, function.__globals__
    filename = code.co_filename
    entry: Any = linecache.cache.get(filename, ())
    # Notebooks and generators put text there with no time, and keep it up to date themselves.
    registered = [Source("".join(entry[2]))] if len(entry) > 2 and entry[1] is None else []
    if is_file(filename):
        if id(code) not in _snapshots:
            _remember_running_modules(filename)
        if snapshot := _snapshots.get(id(code)):
            return [snapshot[1], *registered]
        if (data := _read(filename, names)) is not None:
            return [Source(data, certain=not _edited_since_import(filename, names)), *registered]
    elif filename == "<string>" and sys.argv[:1] == ["-c"] and not _under_exec(code):
        registered = [Source(text) for text in sys.orig_argv[1:] if _may_define(text, code)]
        registered += [Source(s.text[2:]) for s in registered if s.text[:2] == "-c"]
    if from_code := getattr(linecache, "_getlines_from_code", None):  # since Python 3.13.3
        registered += [Source("".join(lines)) for lines in [from_code(code)] if lines]
    if registered and filename != "<string>":
        return registered
    if not registered and (lines := linecache.getlines(filename, names)):  # doctest patches it
        registered = [Source("".join(lines))]
    if filename.startswith(("<stdin>", "<console>")):
        registered += [Source(text, whole=False) for text in _typed_or_piped()]
    return [*_passed_to_exec(code), *registered, *_in_variables(code)]


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def nested_code(code: CodeType) -> list[CodeType]:
    found = [code]
    for outer in found:
        found += [constant for constant in outer.co_consts if isinstance(constant, CodeType)]
    return found


def _remember_running_modules(filename: str | None) -> None:
    """Keeps their text for the kernels that their functions will define later."""
    for frame in _frames():
        module = frame.f_code
        wanted = module.co_name == "<module>" and filename in (None, module.co_filename)
        if wanted and id(module) not in _snapshots and is_file(module.co_filename):
            if (data := _read(module.co_filename, frame.f_globals)) is not None:
                for code in nested_code(module):
                    _remember(code, Source(data))


def _remember(code: CodeType, source: Source) -> None:
    key, forget = id(code), _snapshots.pop
    _snapshots[key] = weakref.ref(code, lambda _: forget(key, None)), source


def _read(filename: str, names: dict[str, Any]) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(filename):
            with open(filename, "rb") as file:
                return file.read()
    # A zip file, or a module that has moved since it was compiled.
    own = str(names.get("__file__", ""))
    if os.path.basename(own).removesuffix("c") == os.path.basename(filename):
        with contextlib.suppress(AttributeError, KeyError, OSError, ImportError):
            return bytes(names["__loader__"].get_data(own.removesuffix("c")))
    return None


def _edited_since_import(filename: str, names: dict[str, Any]) -> bool:
    """As far as the module's cached bytecode tells, which notes its source's time and size."""
    try:
        if (now := os.stat(filename)).st_mtime < _STARTED - 1:
            return False
        with open(names["__spec__"].cached, "rb") as file:
            flags, *then = struct.unpack("<4x3I", file.read(16))
    except (OSError, KeyError, AttributeError, TypeError, struct.error):
        return False
    matches = then == [int(now.st_mtime) & 0xFFFFFFFF, now.st_size]
    return not (flags or matches or sys.dont_write_bytecode)


def _typed_or_piped() -> Iterator[str]:
    if history := sys.modules.get("readline"):
        last = history.get_current_history_length()
        numbers = range(max(last - _HISTORY_LINES, 0) + 1, last + 1)
        yield "\n".join(history.get_history_item(n) or "" for n in numbers)
    with contextlib.suppress(AttributeError, OSError):  # only a file can be read again
        yield os.pread(0, os.fstat(0).st_size, 0).decode(errors="replace")
    with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):
        # What a pipe last gave is still in C's buffer, whose bounds glibc's FILE makes public.
        if (libc := ctypes.CDLL(None)).gnu_get_libc_version:
            file = ctypes.POINTER(ctypes.c_size_t).in_dll(libc, "stdin")
            held = ctypes.string_at(file[7], file[8] - file[7]) if file[7] else b""
            yield held.replace(b"\0", b"\n").decode(errors="replace")


def _may_define(text: str, code: CodeType) -> bool:
    return ("lambda" if code.co_name == "<lambda>" else code.co_name) in text and (
        "def" in text or "lambda" in text
    )


def _texts_in(values: list[Any], code: CodeType) -> list[str]:
    texts = []
    for value in values:
        if issubclass(type(value), os.PathLike) or type(value) is str:
            value = os.fspath(value)
            if isinstance(value, str) and value.endswith(".py"):
                value = _read(value, {}) or value
        if type(value) is bytes and b"def" in value[: 1 << 20]:
            value = value.decode(errors="replace")
        if type(value) is str and _may_define(value, code):
            texts.append(value)
    return texts


def _under_exec(code: CodeType) -> FrameType | None:
    """The frame that is running, by `exec`, the text that holds this code."""
    for frame in _frames():
        module = frame.f_code
        if module.co_name == "<module>" and module.co_filename == code.co_filename:
            if any(inner is code for inner in nested_code(module)):
                return frame.f_back
    return None


def _passed_to_exec(code: CodeType) -> list[Source]:
    """The text that a running call of `exec` names, if it gets there unchanged."""
    if (caller := _under_exec(code)) is None:
        return []
    steps = [s for s in dis.get_instructions(caller.f_code) if s.offset <= caller.f_lasti]
    call = steps[-1].positions
    if not call or call.lineno is None or call.col_offset is None:
        return []
    values, calls, start = [], 0, (call.lineno, call.col_offset)
    scope = caller.f_globals | dict(caller.f_locals)
    for step in reversed(steps):
        place = step.positions
        if not place or (place.lineno or 0, place.col_offset or 0) < start:
            break
        if step.opname.startswith(("BINARY_OP", "FORMAT", "BUILD_STRING")) and step.argrepr != "[]":
            return []
        if step.opname.startswith("CALL"):
            calls += 1
        elif step.opname == "LOAD_CONST":
            values.append(step.argval)
        elif step.opname.startswith("LOAD"):
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            calls -= len(_HARMLESS.intersection(names))
            if not step.opname.endswith(("ATTR", "METHOD")):
                values += map(scope.get, names)
    return [] if calls > 0 else _guesses(_texts_in(values, code), certain=True)


def _in_variables(code: CodeType) -> list[Source]:
    """Any text that the callers hold, and that mentions the function."""
    values: list[Any] = []
    for frame, _ in zip(_frames(), range(_SEARCHED_FRAMES), strict=False):
        if frame.f_globals is not globals():
            values += [*frame.f_locals.values(), *frame.f_code.co_consts, *frame.f_globals.values()]
    for holder in [
        v for v in values if type(v) in (list, tuple, dict) and len(v) <= _SEARCHED_ITEMS
    ]:
        values += holder.values() if type(holder) is dict else holder
    texts = [value for value in values if type(value) is str and _may_define(value, code)]
    return _guesses(list(dict.fromkeys(texts)), certain=False)


def _guesses(texts: list[str], certain: bool) -> list[Source]:
    return [Source(text, whole, certain) for whole in (True, False) for text in texts]


_remember_running_modules(None)
