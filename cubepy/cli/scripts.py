"""Imports or runs a user's file, or a script on standard input, and reports its failures."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import linecache
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from cubepy.errors import CompileError, CubeError

STDIN = Path("-")
_STDIN_NAME = "<stdin>"
_NOT_THE_USERS = (
    "<",
    *(f"{home}{os.sep}" for home in (Path(__file__).parents[1], Path(os.__file__).parent)),
)


class ScriptError(CubeError):
    """A user's file raised something."""


@contextmanager
def _failures_of(file: Path | str) -> Iterator[None]:
    try:
        yield
    except CompileError:
        raise
    except SyntaxError as error:
        lines = "".join(traceback.format_exception_only(error)).rstrip()
        raise ScriptError(f"{file} is not valid Python\n{lines}") from None
    except Exception as error:
        cause = f"\ncaused by {_described(error.__cause__)}" if error.__cause__ else ""
        raise ScriptError(f"{file} raised {_described(error)}{cause}") from None


def _described(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    users = [
        f for f in frames if f.filename == _STDIN_NAME or not f.filename.startswith(_NOT_THE_USERS)
    ]
    where = [f"  {f.filename}:{f.lineno}, in {f.name}\n    {f.line}" for f in users[-3:]]
    return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ()), *where])


class _Siblings:
    """An import finder for the modules beside the user's file, tried after all others.

    Putting a package's own folder on `sys.path` would let its modules hide installed ones.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return None if path else importlib.machinery.PathFinder.find_spec(name, [self._folder])


def _module_name(file: Path) -> str:
    """The file's name as a module. It puts the folder that the name starts from on the path."""
    if not file.is_file():
        raise ScriptError(f"no such file: {file}")
    root, parts = file.resolve().parent, [file.stem] * (file.stem != "__init__")
    sys.meta_path.append(_Siblings(root))
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    return ".".join(parts)


@functools.cache
def _piped_bytes() -> bytes:
    return sys.stdin.buffer.read()


def _run_stdin(name: str) -> ModuleType:
    """As `python -` would, but it keeps the text in `linecache`, where the compiler looks."""
    sys.path.insert(0, "")
    module = sys.modules[name] = ModuleType(name)
    with _failures_of(_STDIN_NAME):
        code = compile(_piped_bytes(), _STDIN_NAME, "exec", dont_inherit=True)
        text = importlib.util.decode_source(_piped_bytes())
        lines = [f"{line}\n" for line in text.split("\n")]
        linecache.cache[_STDIN_NAME] = len(text), None, lines, _STDIN_NAME
        exec(code, vars(module))
    return module


def import_file(file: Path) -> ModuleType:
    if file == STDIN:
        return _run_stdin("stdin")
    name = _module_name(file)
    package = name.rpartition(".")[0]
    if not package and (name in sys.modules or name == "__main__"):
        name += "_kernels"
    with _failures_of(file):
        if package and "." not in file.stem:
            return importlib.import_module(name)
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(loader.source_to_code(file.read_bytes(), str(file)), vars(module))
        return module


def run_script(file: Path, arguments: Sequence[str] = ()) -> None:
    sys.argv = [str(file), *arguments]
    if file == STDIN:
        _run_stdin("__main__")
        return
    name = _module_name(file)
    with _failures_of(file):
        if "." in name and "." not in file.stem:
            sys.modules.pop(name, None)
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(file), run_name="__main__")


@contextmanager
def output_on_stderr() -> Iterator[None]:
    """Sends all of stdout to stderr, that of child processes and C code too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
