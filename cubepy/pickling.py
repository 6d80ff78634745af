"""Pickles kernels: by name if another process can import them, and else with all that they use.

cloudpickle carries the functions, with their globals, closures and classes. This module adds their
syntax trees, since the receiver has no source to read, and the globals that only annotations use.

Saved pickles call `_restore`, `_Definition`, `_unless_at_home` and `_load_either` by name, so those
names and their parameters must stay.
"""

from __future__ import annotations

import ast
import contextlib
import copyreg
import functools
import inspect
import io
import os
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from cubepy.errors import CompileError, CubeError
from cubepy.frontend import syntax
from cubepy.frontend.core.guards import Guards
from cubepy.lang.function import CubeFunction, bare_copy
from cubepy.lang.source import nested_code

Reduced = str | tuple[Any, ...]

_SCRIPTS = ("__main__", "__mp_main__")
# A module's variable may hold the kernel itself, or a tile kernel or a tuned kernel around it.
_PATHS = ("", "._kernel", ".__wrapped__", ".__wrapped__._kernel")
_KEPT = (
    *("__module__", "__name__", "__qualname__", "__doc__", "__wrapped__"),
    *("_function", "_options", "_allows_unchecked", "_rule"),
)
_INTERPRETER = os.urandom(8)  # a process id alone may also be another machine's


class PickleError(CubeError, pickle.PickleError):
    """A kernel that cannot go to another process, or that comes from one unlike this."""


def by_name(thing: Any) -> Reduced | None:
    """A reduction to its importable name, or None if another process would not find it so."""
    module, name = thing.__module__, thing.__qualname__
    cloudpickle = sys.modules.get("cloudpickle")
    by_value = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    if module in _SCRIPTS or any(f"{module}.".startswith(f"{other}.") for other in by_value):
        return None
    for path in _PATHS:
        with contextlib.suppress(AttributeError, KeyError):
            if functools.reduce(getattr, (name + path).split("."), sys.modules[module]) is thing:
                return (pkgutil.resolve_name, (f"{module}:{name}{path}",)) if path else name
    return None


def reduce_function(function: CubeFunction) -> Reduced:
    if named := by_name(function):
        return named
    if _is_in_cloudpickle():
        return object.__new__, (type(function),), _state(function), None, None, _restore
    # Plain pickle sends a script's classes by name. The kernel must get the same ones as the
    # arguments that come with it, where the receiver has them.
    with_names, whole = dumps(function, classes_by_name=True), dumps(function)
    return _load_either, (_version(), whole if with_names == whole else with_names, whole)


def _is_in_cloudpickle() -> bool:
    """Whether cloudpickle is the caller.

    If so, the kernel goes into its stream and not a nested one, so that it shares classes with the
    other objects there.
    """
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("cubepy."):
        frame = frame.f_back
    return "cloudpickle" in str(frame.f_globals.get("__name__"))


class _Definition(NamedTuple):
    function: FunctionType
    file: str  # which cloudpickle drops, and messages need
    tree: syntax.Syntax


def _state(function: CubeFunction) -> tuple[dict[str, Any], list[_Definition]]:
    plain, state = function._function, {k: v for k, v in vars(function).items() if k in _KEPT}
    found, names = [], plain.__globals__
    others = dict.fromkeys([*_wrappers(function), *_plain_helpers(plain)])
    for python, each in [(plain, function), *((other, bare_copy(other)) for other in others)]:
        try:
            node, lines = syntax.syntax_of(each)
        except CompileError:
            if each is function and type(function) is not CubeFunction:
                raise
            continue  # a method, wrapper or helper that perhaps no kernel calls
        own = [""] * (node.lineno - 1) + lines[node.lineno - 1 : node.end_lineno]
        found.append(_Definition(python, each._location.file, syntax.Syntax(node, own)))
    wanted = [name for each in found for name in _names_in_annotations(each.tree.node)]
    scope = {name: names[name] for name in wanted if name in names}
    return state | {"_annotation_scope": scope | function._annotation_scope}, found


def _plain_helpers(function: FunctionType) -> list[FunctionType]:
    """The undecorated functions and methods that it may inline, and that go by value with it."""
    return [
        helper
        for helper in Guards.reaching(function).reached()
        if isinstance(helper, FunctionType) and helper is not function and not by_name(helper)
        if helper.__module__ in _SCRIPTS or helper.__globals__ is function.__globals__
    ]


def _restore(function: CubeFunction, state: tuple[dict[str, Any], list[_Definition]]) -> None:
    """It must not look into the functions: in a cycle, pickle has not filled them in yet."""
    vars(function).update(state[0], _sources=[], _launchers={})
    for python, file, tree in state[1]:
        python.__code__ = python.__code__.replace(co_filename=file)
        syntax.supply(python.__code__, tree)


def _names_in_annotations(root: ast.AST) -> list[str]:
    annotations = [getattr(n, f, None) for n in ast.walk(root) for f in ("annotation", "returns")]
    return re.findall(r"(?<![.\w])\w+", " ".join(map(ast.unparse, filter(None, annotations))))


def _wrappers(function: CubeFunction) -> Iterator[FunctionType]:
    """Decorators' wrappers around the function and its helpers. The compiler needs their syntax."""
    plain = function._function
    used = [plain.__globals__.get(n) for code in nested_code(plain.__code__) for n in code.co_names]
    for cell in plain.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            used.append(cell.cell_contents)
    for value in [function, *used]:
        chain: list[Any] = []
        if isinstance(value, FunctionType) or value is function:
            inspect.unwrap(value, stop=lambda link, chain=chain: chain.append(link))  # type: ignore[misc]
        if any(isinstance(link, CubeFunction) for link in chain):
            yield from (link for link in chain if isinstance(link, FunctionType))


def _process() -> tuple[bytes, int]:
    return _INTERPRETER, os.getpid()


def _unless_at_home(process: tuple[bytes, int], fill: Callable[..., Any], *args: Any) -> None:
    """Fills in an unpickled class, except in the process that pickled it.

    There cloudpickle finds the original class, and would replace its methods with copies that no
    longer see changes to their globals.
    """
    if process != _process():
        fill(*args)


def dumps(
    value: Any,
    reducers: Mapping[type, Callable[[Any], Reduced]] | None = None,
    classes_by_name: bool = False,
) -> bytes:
    """Pickles `value` with cloudpickle, together with the present values of all that it uses."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, thing: Any) -> Any:
            if reducers and type(thing) in reducers:
                return reducers[type(thing)](thing)
            if not isinstance(thing, type):
                return super().reducer_override(thing)
            if classes_by_name and thing.__module__ in _SCRIPTS:
                if getattr(sys.modules["__main__"], name := thing.__qualname__, None) is thing:
                    return pkgutil.resolve_name, (f"__main__:{name}",)
            found = super().reducer_override(thing)
            if isinstance(found, tuple) and len(found) == 6:
                return *found[:5], functools.partial(_unless_at_home, _process(), found[5])
            return found

    try:
        Pickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise PickleError(f"{value!r} uses something that cannot be pickled: {error}") from error
    return file.getvalue()


def _version() -> str:
    cubepy, python = sys.modules["cubepy"].__version__, sys.version_info
    return f"cubepy {cubepy} on Python {python.major}.{python.minor}"


def _can_read(version: str) -> bool:
    """An earlier cubepy's pickles will do, but the bytecode of another Python would crash this."""
    (theirs, their_python), (ours, python) = (v.split(" on ") for v in (version, _version()))
    releases = [[int(n) for n in re.findall(r"\d+", text)[:3]] for text in (theirs, ours)]
    return their_python == python and releases[0] <= releases[1]


@functools.lru_cache(maxsize=256)
def _load_either(version: str, with_names: bytes, whole: bytes) -> Any:
    """Unpickles a kernel with the script's classes by name if they exist here, or else by value.

    It is cached, so that a worker that gets the kernel with every task compiles it once.
    """
    if not _can_read(version):
        raise PickleError(f"this kernel was pickled by {version}, and this is {_version()}")
    try:
        return pickle.loads(with_names)
    except AttributeError:
        return pickle.loads(whole)


copyreg.pickle(CubeFunction, reduce_function)
