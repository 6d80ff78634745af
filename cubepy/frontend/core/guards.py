"""Guards: the Python values that a compilation read, so that a launch can tell if one has changed.

Globals, closure cells and attributes are recorded as the frontend reads them. For plain Python
that runs at compile time, its bytecode is searched for the names that it could read. `checker`
then generates one function that compares them all.
"""

from __future__ import annotations

import array
import collections
import contextlib
import dataclasses
import dis
import functools
import inspect
import itertools
import keyword
import math
import operator
import os
import struct
import sys
from collections.abc import Callable, Hashable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from cubepy.ir.types import DType
from cubepy.lang.function import CubeFunction
from cubepy.lang.source import nested_code
from cubepy.lang.types import Strided

MISSING = object()
_PLAIN = (int, str, bytes, bool, type(None))
_IMMUTABLE = (*_PLAIN, float, complex, tuple, range, np.generic, np.dtype, DType)
_SEQUENCES = (list, collections.deque, collections.UserList)
_MAPPINGS = (dict, collections.UserDict, collections.ChainMap, MappingProxyType)
_BYTES = (bytearray, array.array, memoryview)
_PLAIN_SET = frozenset(_PLAIN)
_CACHED: Any = type(functools.cache(len))
_PLAIN_DESCRIPTORS = (FunctionType, staticmethod, classmethod, MemberDescriptorType, _CACHED)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_NAME_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST")
_STANDARD_LIBRARY = os.path.dirname(os.path.dirname(collections.__file__))
# Methods that using an object at compile time does not call.
_UNUSED = frozenset(["__init__", "__new__", "__repr__", "__setattr__", "__delattr__", "__hash__"])
# Comparing this many bytes takes a launch a fraction of a microsecond.
_COMPARED_BYTES = 8 << 10
# Names that tell whether code looks at a tensor's shape, or takes numbers out of it.
DESCRIBING = frozenset(
    ["shape", "dtype", "ndim", "size", "numel", "dim", "stride", "strides", "element_size", "len"]
    + ["is_contiguous", "is_floating_point", "isinstance", "type", "hasattr"]
)
_EXTRACTING = frozenset(["item", "tolist", "numpy", "asarray"])
_CONVERTING = frozenset(["float", "int", "bool", "array"])
# These see all of an object's attributes, and name none.
_REFLECTING = frozenset(["vars", "__dict__", "asdict", "astuple"])
_COPYING = frozenset(["copy", "deepcopy", "replace", "str", "repr", "format"])


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def fingerprint(value: Any, within: tuple[int, ...] = ()) -> Hashable:
    """Equal only for values that compile alike: `1`, `1.0` and `True` differ, as do both zeros."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is tuple and _PLAIN_SET.issuperset(kinds := tuple(map(type, value))):
        return kinds, value  # a shape, which each launch of a tile kernel may bring
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, _BYTES):
        return kind, bytes(value)
    if (parts := _parts(value)) is None:
        by_identity = kind.__hash__ is None or isinstance(value, Strided)  # `==` reads a tensor
        return _Identity(value) if by_identity else (kind, value)
    if id(value) in within:  # it contains itself
        return _Identity(value)
    if set(kinds := tuple(map(type, parts))) <= _PLAIN_SET:
        found: tuple[Hashable, ...] = (kinds, *parts)
    else:
        found = tuple(fingerprint(part, (*within, id(value))) for part in parts)
    return kind, found


def _parts(value: Any) -> tuple[Any, ...] | None:
    """What a value that is compared by its contents holds, in the order that a loop would see."""
    if isinstance(value, (tuple, set, frozenset, *_SEQUENCES)):
        return tuple(value)
    if isinstance(value, _MAPPINGS):
        return (*value.keys(), *value.values())
    if isinstance(value, slice | range):
        return value.start, value.stop, value.step
    kind: Any = type(value)
    if kind.__hash__ and kind.__eq__ is not object.__eq__ and dataclasses.is_dataclass(kind):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(kind))
    return None


def _is_mutable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable or _is_mutable(value.base)
    if isinstance(value, tuple):
        return any(map(_is_mutable, value))
    return isinstance(value, (set, *_SEQUENCES, *_MAPPINGS, *_BYTES))


def _is_fixed(value: Any) -> bool:
    """Whether its fingerprint can never change."""
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return _parts(value) is None and not isinstance(value, (np.ndarray, np.void, *_BYTES))


def _holds(container: Any, parts: tuple[Any, ...]) -> bool:
    """Whether it has these very objects. That is much quicker than a fingerprint of them."""
    now = (*container, *container.values()) if container.__class__ is dict else container
    return len(now) == len(parts) and all(map(operator.is_, now, parts))


def _arrays_in(value: Any) -> Iterator[np.ndarray[Any, Any]]:
    if isinstance(value, np.ndarray):
        yield value
    for item in value if isinstance(value, tuple) else ():
        yield from _arrays_in(item)


def _still_read_only(table: np.ndarray[Any, Any], name: str, scope: dict[str, Any]) -> list[str]:
    """Source text for tests that a read-only array is unchanged. What they name goes in `scope`.

    A small array is compared in full. A large one is trusted until a launch finds it writable.
    """
    scope[name] = table
    if table.nbytes <= _COMPARED_BYTES:
        scope[f"{name}_bytes"] = table.tobytes()
        if not table.flags.c_contiguous or table.dtype.kind not in "biuf":
            return [f"{name}.tobytes() == {name}_bytes"]
        scope[name] = memoryview(table)  # type: ignore[arg-type]
        return [f"{name}_bytes.startswith({name})"]  # which copies nothing
    unlocked = scope[f"{name}_unlocked"] = []
    scope[f"{name}_note"] = lambda: unlocked.append(True)
    tests = [f"not {name}_unlocked", f"(not {name}.flags.writeable or {name}_note())"]
    if isinstance(table.base, np.ndarray):
        scope[f"{name}_base"] = table.base
        tests.append(f"(not {name}_base.flags.writeable or {name}_note())")
    return tests


def is_tensor(value: Any) -> bool:
    """Whether it is a mutable array of cubepy or of another library, other than NumPy."""
    kind = type(value)
    if not hasattr(kind, "__dlpack__") or isinstance(value, np.ndarray):
        return False
    return not str(kind.__module__).startswith("jax")


def _attribute_of(name: str) -> str:
    """A template that reads the attribute. `holder.name` is faster than `getattr`."""
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{{holder}}.{name}" if is_plain else "getattr({holder}, {name})"


class _Read(NamedTuple):
    """One guard: an expression, and the value that it had at compile time."""

    what: str
    expression: str  # in terms of `{holder}` and `{name}`
    holder: Any
    name: str
    value: Any
    fingerprint: Hashable
    is_source: bool = True  # it counts towards the identity of the kernel, under which it is tuned

    def again(self) -> _Read:
        text = self.expression.format(holder="holder", name="name")
        try:
            value = eval(text, {"holder": self.holder, "name": self.name, "MISSING": MISSING})
        except Exception:
            value = object()
        return self._replace(value=value, fingerprint=fingerprint(value))


class Guards:
    """The guards of one compilation. Each `read_` method records what the kernel now depends on."""

    def __init__(self) -> None:
        self._reads: dict[Hashable, _Read] = {}
        self._compared: set[int] = set()  # the ids of the values in them
        self._members: dict[type, MappingProxyType[str, Any]] = {}
        self._packages = {"__main__"}  # the user's own, wherever they are installed
        # What Python that runs at compile time can get at, and the attributes that it names.
        self._reached: dict[int, Any] = {}
        self._holders: list[Any] = []
        self._attributes: set[str] = set()
        self._whole: dict[int, Any] = {}  # the objects whose attributes are all guarded
        self._globals: set[str] = set()
        self._by_python: list[Hashable] = []  # the reads that such Python was the first to make

    def _add(
        self, what: str, expression: str, holder: Any, name: str, value: Any, is_source: bool = True
    ) -> Any:
        key = id(holder), expression, name
        if key not in self._reads or is_source > self._reads[key].is_source:
            found = fingerprint(value)
            self._reads[key] = _Read(what, expression, holder, name, value, found, is_source)
            self._compared.add(id(value))
            self.read_bound(value)
        return value

    def read_contents(self, value: Any, what: str) -> None:
        """For a value that the kernel gets by no name, such as a parameter's default."""
        if id(value) not in self._compared and (_is_mutable(value) or [*_arrays_in(value)]):
            self._add(what, "{holder}", value, "", value, is_source=False)
        self.read_operators(value)

    def read_bound(self, function: Any) -> None:
        """Guards what a partial, or a built-in method such as `table.get`, is bound to."""
        if isinstance(function, functools.partial):
            for value in (*function.args, *function.keywords.values()):
                self.read_contents(value, "an argument of a partial")
            self.read_bound(function.func)
        elif isinstance(function, BuiltinMethodType):
            self.read_contents(function.__self__, f"the object of {function.__name__}")

    def read_code(self, function: FunctionType) -> None:
        """Guards a plain function that is inlined. A notebook's reloader changes one in place."""
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            what, value = f"{function.__name__}.{name}", getattr(function, name)
            self._add(what, _attribute_of(name), function, name, value, is_source=False)

    def read_items(self, tensor: Any) -> None:
        """Guards a tensor's contents, for compile-time code that takes numbers out of it."""
        self._add("a tensor", "{holder}.tolist()", tensor, "", tensor.tolist(), is_source=False)

    def is_redefined(self, names: dict[str, Any], cls: type) -> bool:
        """Whether the class's name now stands for a later one, as in a notebook."""
        if (now := names.get(name := cls.__qualname__)) is None:
            return False
        self._add(name, "{holder}[{name}]", names, name, now, is_source=False)
        is_namesake = isinstance(now, type) and now.__qualname__ == name
        return is_namesake and now is not cls and now.__module__ == cls.__module__

    def read_member(self, cls: type, name: str) -> Any:
        """What a class or its bases define under a name, or None."""
        member, what = inspect.getattr_static(cls, name, None), f"{cls.__name__}.{name}"
        if not self.is_users(cls):
            return member
        if isinstance(member, FunctionType | CubeFunction | property | staticmethod):
            self._add(what, _attribute_of(name), cls, name, getattr(cls, name), is_source=False)
            return member
        for base in filter(self.is_users, cls.__mro__):
            members = self._members.setdefault(base, vars(base))
            if name in members:
                self._add(what, "{holder}[{name}]", members, name, members[name], is_source=False)
                break
            self._add(what, "({name} in {holder})", members, name, False, is_source=False)
        return member

    def read_global(self, names: dict[str, Any], name: str) -> Any:
        """The global's value, or MISSING."""
        self._packages.add(str(names.get("__name__")).partition(".")[0])
        return self.read_operators(self._global(names, name))

    def _global(self, names: dict[str, Any], name: str) -> Any:
        expression = "{holder}[{name}]" if name in names else "{holder}.get({name}, MISSING)"
        return self._add(name, expression, names, name, names.get(name, MISSING))

    def read_cell(self, cell: CellType, name: str) -> Any:
        return self.read_operators(self._cell(cell, name))

    def _cell(self, cell: CellType, name: str) -> Any:
        return self._add(name, "{holder}.cell_contents", cell, name, cell.cell_contents)

    def read_attribute(self, holder: Any, name: str) -> Any:
        return self.read_operators(self._attribute(holder, name))

    def _attribute(self, holder: Any, name: str) -> Any:
        value = getattr(holder, name)
        if isinstance(holder, (*_IMMUTABLE, np.ndarray, list, dict)):
            if not self.is_users(type(holder)):
                return value
        owner = getattr(holder, "__name__", type(holder).__name__)
        return self._add(f"{owner}.{name}", _attribute_of(name), holder, name, value)

    def read_operators(self, value: Any) -> Any:
        """Guards what its class's special methods read, since operators call them implicitly."""
        if str(type(value).__module__).startswith("cubepy."):
            return value
        if not isinstance(value, (*_PLAIN, float, type)) and self._operators(type(value)):
            self._follow([value])
        return value

    def _operators(self, cls: type) -> list[FunctionType]:
        return [
            method
            for base in cls.__mro__
            if self.is_users(base)
            for name, method in vars(base).items()
            if name.startswith("__") and name not in _UNUSED and isinstance(method, FunctionType)
            if method.__qualname__.startswith(base.__qualname__)
            and not (method.__code__.co_filename == "<string>" and dataclasses.is_dataclass(base))
        ]

    def read_by_call(self, function: Any, args: list[Any]) -> None:
        """Guards what a user's plain function, run at compile time, could read by name."""
        name = str(getattr(function, "__name__", ""))
        if (function is getattr or function is hasattr) and args[1:] and type(args[1]) is str:
            found = getattr(args[0], args[1], MISSING)
            expression = "getattr({holder}, {name}, MISSING)"
            if function is hasattr:
                expression, found = "hasattr({holder}, {name})", found is not MISSING
            if not isinstance(args[0], (*_IMMUTABLE, np.ndarray)):
                self._add(args[1], expression, args[0], args[1], found, is_source=False)
        self._follow([function, *args])
        if not self._is_users_function(function):
            if name in _REFLECTING | _COPYING or isinstance(function, operator.attrgetter):
                self.read_whole(*args)
            if name not in DESCRIBING:
                for tensor in filter(is_tensor, self._leaves(args)):
                    self.read_items(tensor)

    def _is_users_function(self, function: Any) -> bool:
        return isinstance(function, FunctionType | MethodType | type) and self.is_users(function)

    def _leaves(self, values: list[Any]) -> list[Any]:
        """The values, and all that the containers among them hold."""
        found = {id(value): value for value in values}
        pending = [*values]
        while pending:
            new = {id(x): x for x in _parts(pending.pop()) or () if id(x) not in found}
            found |= new
            pending += new.values()
        return [*found.values()]

    def read_whole(self, *values: Any) -> None:
        """Guards every attribute of the user's objects, for code that names none."""
        for value in self._leaves([*values]):
            is_own = type(value) is SimpleNamespace or self.is_users(type(value))
            if is_own and not isinstance(value, type) and id(value) not in self._whole:
                self._whole[id(value)] = value
                slots = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
                for name in [*getattr(value, "__dict__", ()), *(name for name, _ in slots)]:
                    if not name.startswith("__") and hasattr(value, name):
                        found, what = getattr(value, name), f"{type(value).__name__}.{name}"
                        self._add(what, _attribute_of(name), value, name, found, is_source=False)
                        self.read_whole(found)

    @classmethod
    def reaching(cls, *values: Any) -> Guards:
        """New guards on all that the user's code could get at from these, to ask what that is."""
        guards = cls()
        guards._walk([*values])
        return guards

    def reached(self) -> list[Any]:
        """All that Python which has run at compile time can get at."""
        return [*self._reached.values()]

    def is_named(self, name: str) -> bool:
        """Whether the Python run at compile time mentions a global or attribute of this name."""
        return name in self._attributes or name in self._globals

    def _follow(self, pending: list[Any]) -> None:
        """Guards all that the user's code could read by name, starting from these objects."""
        known = len(self._reads)
        self._walk(pending)
        names = self._attributes | self._globals
        if not names.isdisjoint(_REFLECTING):
            self.read_whole(*self._holders)
        for tensor in filter(is_tensor, pending if names else ()):
            # Comparing a large one is slow, and `int(...)` is then more likely to be of its shape.
            telling = _EXTRACTING | (_CONVERTING if math.prod(tensor.shape) <= 64 else frozenset())
            if names.isdisjoint(DESCRIBING) or not names.isdisjoint(telling):
                self.read_items(tensor)
        self._by_python += itertools.islice(reversed(self._reads), len(self._reads) - known)

    def _walk(self, pending: list[Any]) -> None:
        for value in pending:
            if type(value) in _PLAIN or type(value) is float or id(value) in self._reached:
                continue
            self._reached[id(value)] = value
            if isinstance(value, FunctionType):
                pending += self._read_by(value) if self.is_users(value) else []
            elif isinstance(value, MethodType):
                pending += [value.__func__, value.__self__]
            elif isinstance(value, BuiltinMethodType):
                pending.append(value.__self__)
            elif isinstance(value, functools.partial):
                pending += [value.func, value.args, value.keywords]
            elif isinstance(value, _CACHED):
                pending.append(value.__wrapped__)
            elif not isinstance(value, CubeFunction):
                pending += _parts(value) or ()
                owner = value if isinstance(value, type | ModuleType) else type(value)
                if owner is SimpleNamespace or self.is_users(owner):
                    self._holders.append(value)
                    pending += self._attributes_of([value], self._attributes)
                    pending += self._operators(type(value))
                if isinstance(value, type):
                    pending += [getattr(value, name, None) for name in _CONSTRUCTORS]

    def _read_by(self, function: FunctionType) -> list[Any]:
        code, scope = function.__code__, function.__globals__
        steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
        found = [self._global(scope, s.argval) for s in steps if s.opname in _GLOBAL_LOADS]
        self._globals |= {s.argval for s in steps if s.opname in _GLOBAL_LOADS}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet assigned
                found.append(self._cell(cell, name))
        for name in ("__defaults__", "__kwdefaults__"):
            found += [self._attribute(function, name)] if getattr(function, name) else []
        # A string may be given to `getattr`.
        names = {s.argval for s in steps if s.opname in _NAME_LOADS and type(s.argval) is str}
        names -= self._attributes
        self._attributes |= names
        self._holders.append(function)
        return found + self._attributes_of(self._holders, names)

    def _attributes_of(self, holders: list[Any], names: set[str]) -> list[Any]:
        """Guards these attributes without running the user's code. A property yields its getter."""
        found = []
        for holder, name in itertools.product(holders, sorted(names)):
            static = inspect.getattr_static(holder, name, MISSING)
            if isinstance(static, property | functools.cached_property):
                found.append(static.fget if isinstance(static, property) else static.func)
            elif static is not MISSING and not name.startswith("__"):
                if isinstance(static, _PLAIN_DESCRIPTORS) or not hasattr(type(static), "__get__"):
                    with contextlib.suppress(AttributeError):  # an empty slot
                        found.append(self._attribute(holder, name))
            elif static is MISSING and self._has_library_fallback(type(holder)):
                if is_tensor(getattr(holder, name, None)):  # a parameter of a torch module
                    found.append(self._attribute(holder, name))
        return found

    def _has_library_fallback(self, cls: type) -> bool:
        fallback = getattr(cls, "__getattr__", None)
        return isinstance(fallback, FunctionType) and not self.is_users(fallback)

    def is_users(self, thing: Any) -> bool:
        """Whether a function, class or module is not of an installed library."""
        name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
        package = str(name).partition(".")[0]
        if package == "cubepy" or package in self._packages:
            return package != "cubepy"
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        if package in sys.stdlib_module_names:
            return bool(file) and not file.startswith(_STANDARD_LIBRARY)
        return "site-packages" not in file and "dist-packages" not in file

    def values(self) -> list[Any]:
        """The values that count towards the kernel's identity in tuning records."""
        return [read.value for read in self._reads.values() if read.is_source]

    def everything(self) -> list[Any]:
        """All the values that the code was compiled for."""
        return [read.value for read in self._reads.values()]

    def changed(self) -> str | None:
        """The name of something that no longer has the value that was compiled."""
        stale = (r.what for r in self._reads.values() if r.again().fingerprint != r.fingerprint)
        return next(stale, None)

    def checker(self) -> Callable[[], bool]:
        """A quick test that nothing has changed."""
        # Plain Python may have filled a memo or counted its calls. That is no cause to recompile.
        self._reads.update((key, self._reads[key].again()) for key in self._by_python)
        self._by_python.clear()
        scope: dict[str, Any] = {"MISSING": MISSING, "fingerprint": fingerprint, "self": self}
        tests = []
        for n, read in enumerate(self._reads.values()):
            now = read.expression.format(holder=f"h{n}", name=f"n{n}")
            scope.update({f"h{n}": read.holder, f"n{n}": read.name})
            scope.update({f"v{n}": read.value, f"f{n}": read.fingerprint})
            same = f"fingerprint({now}) == f{n}"
            if _is_mutable(read.value):
                parts = _parts(read.value) if type(read.value) in (dict, list) else None
                if parts and _is_fixed(parts) and fingerprint(read.value) == read.fingerprint:
                    scope.update({"holds": _holds, f"p{n}": parts})
                    same = f"({now} is v{n} and holds(v{n}, p{n}) or {same})"
                tests.append(same)
                continue
            quick = [f"{now} is v{n}"]
            for k, table in enumerate(_arrays_in(read.value)):
                quick += _still_read_only(table, f"t{n}_{k}", scope)
            tests.append(f"({' and '.join(quick)} or {same})")
        body = " and ".join(tests) or "True"
        exec(f"def check():\n try: return {body}\n except Exception: return False", scope)
        check: Callable[[], bool] = scope["check"]
        return check
