"""Collects the texts that a function may have been compiled from.

Python keeps no function's source, so this looks in its file, `linecache`, the command line, the
prompt's history, and the variables around a call of `exec`. It runs when the function is decorated,
since a file may be edited later, and parses nothing. `frontend/source_matching.py` checks
the candidates against the function's bytecode when a kernel is compiled.
"""

from __future__ import annotations

import contextlib
import dis
import itertools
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
_HISTORY_LINES = 5000
_ALTERING_OPCODES = ("CALL", "BINARY_OP", "FORMAT", "BUILD_STRING")
# Functions that may appear in the expression `exec(...)` without changing what its text means.
_HARMLESS_CALLS = frozenset(
    ["exec", "eval", "compile", "dedent", "strip", "open", "read", "read_text"]
    + ["globals", "locals", "vars", "dict"]
)


class Source(NamedTuple):
    text: str | bytes
    whole: bool = True  # a module with its true line numbers; if not, text to search for the `def`
    # Whether it is known to be what Python compiled. Bytecode omits the annotations of locals, so
    # a text that is not certain is accepted only for a function that has none.
    certain: bool = True


# For the id of a code object: the text of its file, as read while its module was being imported.
_snapshots: dict[int, tuple[weakref.ref[CodeType], Source]] = {}


def is_file(filename: str) -> bool:
    """False for a name such as `<string>`."""
    return not (filename.startswith("<") and ">" in filename) and bool(filename)


def source_candidates(function: FunctionType) -> list[Source]:
    """The texts that may define the function, the likeliest first."""
    code, names = function.__code__, function.__globals__
    filename = code.co_filename
    entry: Any = linecache.cache.get(filename, ())
    # An entry with no modification time was registered by a notebook, or by `cubepy run -`.
    registered = [Source("".join(entry[2]))] if len(entry) > 2 and entry[1] is None else []
    if is_file(filename):
        if id(code) not in _snapshots:
            _remember_running_modules(filename)
        if snapshot := _snapshots.get(id(code)):
            return [snapshot[1], *registered]
        if (data := _read(filename, names)) is not None:
            return [Source(data, certain=not _edited_since_import(filename, names)), *registered]
    elif filename == "<string>" and sys.argv[:1] == ["-c"] and not _caller_of_exec(code):
        registered = [Source(text) for text in sys.orig_argv[1:] if _may_define(text, code)]
        registered += [Source(s.text[2:]) for s in registered if s.text[:2] == "-c"]
    if from_code := getattr(linecache, "_getlines_from_code", None):  # since Python 3.13.3
        registered += [Source("".join(lines)) for lines in [from_code(code)] if lines]
    if registered and filename != "<string>":
        return registered
    if not registered and (lines := linecache.getlines(filename, names)):  # doctest patches it
        registered = [Source("".join(lines))]
    if filename.startswith(("<stdin>", "<console>")):
        registered += [Source(text, whole=False) for text in _read_from_stdin()]
    return [*_passed_to_exec(code), *registered, *_held_by_callers(code)]


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def nested_code(code: CodeType) -> list[CodeType]:
    """The code, and that of all the functions and classes within it, the outermost first."""
    found = [code]
    for outer in found:
        found += [constant for constant in outer.co_consts if isinstance(constant, CodeType)]
    return found


def _remember_running_modules(filename: str | None) -> None:
    """Keeps the text of the modules that are being imported, or of the one with this name.

    A factory in such a module may define a kernel much later, when the file has been edited.
    """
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
    """Whether the file's time or size differs from what the module's `.pyc` recorded."""
    try:
        if (now := os.stat(filename)).st_mtime < _STARTED - 1:
            return False
        with open(names["__spec__"].cached, "rb") as file:
            flags, *then = struct.unpack("<4x3I", file.read(16))
    except (OSError, KeyError, AttributeError, TypeError, struct.error):
        return False
    matches = then == [int(now.st_mtime) & 0xFFFFFFFF, now.st_size]
    return not (flags or matches or sys.dont_write_bytecode)


def _read_from_stdin() -> Iterator[str]:
    """What was typed at the prompt, and a file given as `python < file`. A pipe leaves no trace."""
    if history := sys.modules.get("readline"):
        last = history.get_current_history_length()
        numbers = range(max(last - _HISTORY_LINES, 0) + 1, last + 1)
        yield "\n".join(history.get_history_item(n) or "" for n in numbers)
    with contextlib.suppress(AttributeError, OSError):
        yield os.pread(0, os.fstat(0).st_size, 0).decode(errors="replace")


def _may_define(text: str, code: CodeType) -> bool:
    words = ["lambda"] if code.co_name == "<lambda>" else ["def", code.co_name]
    return all(word in text for word in words)


def _caller_of_exec(code: CodeType) -> FrameType | None:
    """The frame whose call of `exec` is now running the text that defines this code, if any."""
    for frame in _frames():
        module = frame.f_code
        if module.co_name == "<module>" and module.co_filename == code.co_filename:
            if any(inner is code for inner in nested_code(module)):
                return frame.f_back
    return None


def _passed_to_exec(code: CodeType) -> list[Source]:
    """The texts, files and lists of texts that the running call of `exec` names.

    They are certain only if the call's expression does nothing that could alter them.
    """
    if (caller := _caller_of_exec(code)) is None:
        return []
    steps = [s for s in dis.get_instructions(caller.f_code) if s.offset <= caller.f_lasti]
    call = steps[-1].positions
    if not call or call.lineno is None or call.col_offset is None:
        return []
    values, alterations, start = [], 0, (call.lineno, call.col_offset)
    scope = caller.f_globals | dict(caller.f_locals)
    for step in reversed(steps):  # back to where the call's expression starts
        place = step.positions
        if not place or (place.lineno or 0, place.col_offset or 0) < start:
            break
        if step.opname.startswith(_ALTERING_OPCODES) and step.argrepr != "[]":
            alterations += 1
        elif step.opname == "LOAD_CONST":
            values.append(step.argval)
        elif step.opname.startswith("LOAD"):
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            alterations -= len(_HARMLESS_CALLS.intersection(names))
            if not step.opname.endswith(("ATTR", "METHOD")):
                values += map(scope.get, names)
    named = _candidates([*map(_as_text, values)], code, certain=alterations <= 0)
    items = [v for v in values if type(v) in (list, tuple)]
    items += [v.values() for v in values if type(v) is dict]
    return named + _candidates([*itertools.chain(*items)], code, certain=False)


def _as_text(value: Any) -> Any:
    """A path stands for its file's text, and bytes for theirs."""
    if issubclass(type(value), os.PathLike) or (type(value) is str and value.endswith(".py")):
        value = _read(os.fspath(value), {}) or value
    return value.decode(errors="replace") if type(value) is bytes else value


def _held_by_callers(code: CodeType) -> list[Source]:
    """For a function that is decorated after `exec` has returned: the callers' own strings."""
    values: list[Any] = []
    for frame in itertools.islice(_frames(), _SEARCHED_FRAMES):
        if frame.f_globals is not globals():
            values += [*frame.f_locals.values(), *frame.f_code.co_consts, *frame.f_globals.values()]
    return _candidates(values, code, certain=False)


def _candidates(values: list[Any], code: CodeType, certain: bool) -> list[Source]:
    texts = dict.fromkeys(v for v in values if type(v) is str and _may_define(v, code))
    return [Source(text, whole, certain) for whole in (True, False) for text in texts]


_remember_running_modules(None)
