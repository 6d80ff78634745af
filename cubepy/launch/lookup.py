"""Finds the compiled specialisation for a launch's arguments, and runs it.

A *leaf* is one tensor, number or comptime value among the arguments, once structs and tuples are
taken apart. The path of a warm launch is generated as Python for each kernel, so it has no loops:
it builds a key from the leaves, looks that up, tests the guards and calls the client.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cubepy.codegen.abi import LaunchPlan
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.frontend.core.guards import Guards, fingerprint
from cubepy.ir.facts import Triple
from cubepy.lang.structs import overridden
from cubepy.lang.types import Tiled, Vector
from cubepy.launch import foreign
from cubepy.launch.binding import binder
from cubepy.launch.launcher import Launcher, launcher_class
from cubepy.launch.parameters import Parameter
from cubepy.launch.runner import Run
from cubepy.runtime import recording
from cubepy.runtime.attributes import PLAIN
from cubepy.runtime.backend import LaunchCode
from cubepy.runtime.client import Client
from cubepy.runtime.tensor import Partition, Tensor
from cubepy.support.locks import new_lock
from cubepy.support.untraced import untraced

_KEPT_READY = 4096
_PAIRWISE_TENSORS = 6
_NUMBERS = frozenset([bool, int, float, complex, *np.sctypeDict.values()])


class Specialisation(NamedTuple):
    is_current: Callable[[], bool]
    run: Run
    written: frozenset[int]  # leaves
    guards: Guards
    code: LaunchCode
    dim: Triple  # as the launch wrote it
    plan: LaunchPlan


class Lookup:
    """One kernel's cache of specialisations. A subclass compiles or loads them, in `_code_for`."""

    def __init__(
        self, name: str, parameters: Sequence[Parameter], signature: Sequence[inspect.Parameter]
    ) -> None:
        self.name, self.parameters, self._signature = name, parameters, signature
        self.leaves = [leaf for parameter in parameters for leaf in parameter.leaves()]
        self.bind = binder(name, signature)
        self._tensors = [n for n, leaf in enumerate(self.leaves) if leaf.is_tensor]
        self._optional = [n for n, leaf in enumerate(self.leaves) if leaf.declared.optional]
        self._numbers = [n for n, x in enumerate(self.leaves) if not (x.is_tensor or x.is_comptime)]
        self._latest: dict[Hashable, Specialisation] = {}
        self._lock = new_lock()
        scope: dict[str, Any] = {
            "_c_Tensor": Tensor,
            "_c_latest": self._latest,
            "_c_self": self,
            "_c_key": comptime_key,
            "_c_overlaps": overlaps,
            "_c_int": int,
            "_c_numbers": _NUMBERS,
            "_c_foreign": foreign.launch,
            "_c_any": foreign.launch_any,
        }
        exec(compile(self._source(), f"<launch of {name}>", "exec"), scope)
        self.launcher_class = launcher_class(scope["launch"])
        self._find = scope["find"]
        self._arguments = scope["_c_arguments"] = foreign.Arguments(
            self._tensors, lambda n: self._where(self.leaves[n]), scope["launch_leaves"]
        )

    def _touched(self) -> list[int]:
        """The tensors for which it matters whether they overlap."""
        return self._tensors

    def _source(self) -> str:
        """The text of the warm path. Only parameter names come from the user, in quotes."""
        values = [f"_c_{n}" for n in range(len(self.leaves))]
        listed = "".join(f"{value}, " for value in values)
        key = ["_c_launcher._key"]
        for value, leaf in zip(values, self.leaves, strict=True):
            if leaf.is_tensor:
                key.append(f"{value}._key")
            elif leaf.is_comptime:
                key.append(
                    f"{value} if {value}.__class__ is _c_int else _c_key({value}, {leaf.name!r})"
                )
            elif isinstance(leaf.declared.type, TypeVar):
                key.append(f"{value}.__class__")
        touched = self._touched()
        pairs = itertools.combinations(touched, 2)
        tests = [f"_c_low{a} < _c_high{b} and _c_low{b} < _c_high{a}" for a, b in pairs]
        overlap = (" or ".join(tests) or "False") if len(touched) <= _PAIRWISE_TENSORS else "True"
        key.append(f"_c_overlaps(({listed}), {touched}) if {overlap} else 0")
        run = [
            *(f"_c_low{n}, _c_high{n} = _c_{n}._reach" for n in touched),
            f"_c_found = _c_latest.get(_c_facts := ({', '.join(key)}))",
            "if _c_found is None or not _c_found[0]():",
            f"    _c_found = _c_self.specialise(_c_launcher, _c_facts, ({listed}))",
            f"_c_found[1](_c_launcher, {listed})",
        ]
        lent = " or ".join(f"_c_{n}.__class__ is not _c_Tensor" for n in self._tensors) or "False"
        by_position = all(p.kind is not p.KEYWORD_ONLY for p in self._signature)
        has_fields = any(parameter.fields for parameter in self.parameters)
        first = [
            f"if kwargs or len(args) != {len(self._signature) if by_position else -1}:",
            "    args = _c_self.bind(args, kwargs)",
            f"({listed}) = {'_c_self.flatten(args)' if has_fields else 'args'}",
        ]
        unusual = [f"_c_{n} is None" for n in self._optional if n not in self._numbers]
        unusual += [f"_c_{n}.__class__ not in _c_numbers" for n in self._numbers]
        if unusual:
            first += [
                f"if {' or '.join(unusual)}:",
                f"    _c_all = [{listed}]",
                "    return _c_any(_c_self.variant(_c_all)._arguments, _c_launcher, _c_all)",
            ]
        first += [f"if {lent}:", f"    return _c_foreign(_c_arguments, _c_launcher, [{listed}])"]
        functions = {
            f"find(_c_launcher, {listed})": [*run[:-1], "return _c_found"],
            "launch(_c_launcher, /, *args, **kwargs)": first + run,
            f"launch_leaves(_c_launcher, {listed})": [*run, "return _c_found"],
        }
        return "\n".join(
            f"def {head}:\n    " + "\n    ".join(body) for head, body in functions.items()
        )

    def flatten(
        self, values: Sequence[Any], parameters: Sequence[Parameter] | None = None
    ) -> list[Any]:
        """The leaves of the arguments, each checked against the class of its parameter."""
        found = []
        for parameter, value in zip(parameters or self.parameters, values, strict=True):
            if not parameter.fields:
                found.append(value)
                continue
            declared, where = parameter.cls, self._where(parameter)
            if declared is Tiled:
                if not isinstance(value, Partition):
                    raise ArgumentTypeError(
                        f"{where} must be {partition_of(value)}, not {type(value).__name__}"
                    )
                found += [value.tensor, value.shape]
            elif parameter.fields[0].name.endswith("]"):
                count, is_sequence = len(parameter.fields), isinstance(value, (tuple, Sequence))
                if ((len(value),) if is_sequence else getattr(value, "shape", ())[:1]) != (count,):
                    what = "rows" if parameter.fields[0].fields else "numbers"
                    what = what if parameter.cls is Vector else "items"
                    raise ArgumentTypeError(f"{where} must be a sequence of {count} {what}")
                if recording.recorders and isinstance(value, np.ndarray):
                    recording.read_addresses(*byte_bounds(value), "this passes by value")
                found += self.flatten(list(value), parameter.fields)
            elif declared is not None and not isinstance(value, declared):
                raise ArgumentTypeError(
                    f"the class of {where} has been defined again since the kernel was: "
                    "define the kernel again too"
                    if type(value).__name__ == declared.__name__
                    else f"{where} must be a {declared.__name__}, not {type(value).__name__}"
                )
            elif (
                declared and (cls := value.__class__) is not declared and overridden(cls, declared)
            ):
                raise ArgumentTypeError(
                    f"{where} is compiled as a {declared.__name__}, but {cls.__name__} has "
                    f"its own `{overridden(cls, declared)}`: annotate it with that class"
                )
            else:
                names = [field.name.rpartition(".")[2] for field in parameter.fields]
                try:  # an exported kernel has no class to test, so any object may come
                    fields = [getattr(value, name) for name in names]
                except AttributeError:
                    missing = next(name for name in names if not hasattr(value, name))
                    raise ArgumentTypeError(
                        f"{where} must have the attribute `{missing}`"
                    ) from None
                found += self.flatten(fields, parameter.fields)
        return found

    def prepare(self, launcher: Launcher, leaves: Sequence[Any]) -> Specialisation:
        """Compiles for leaves whose arrays are all cubepy's tensors. Nothing runs."""
        found: Specialisation = self.variant(leaves)._find(launcher, *leaves)
        return found

    def variant(self, leaves: Sequence[Any]) -> Lookup:
        """The lookup to use for these leaves, if some are None or are tensors given for numbers."""
        return self

    def _where(self, parameter: Parameter) -> str:
        return f"`{parameter.name}` of {self.name}"

    def _code_for(
        self, client: Client, launcher: Launcher, key: Hashable, values: Sequence[Any]
    ) -> Specialisation:
        """The specialisation for these leaves. `key` holds their facts."""
        raise NotImplementedError

    @untraced
    def specialise(
        self, launcher: Launcher, key: tuple[Hashable, ...], values: Sequence[Any]
    ) -> Specialisation:
        """The slow path, for a key that is new or whose guards have failed."""
        client = foreign.client_for(self._arguments, launcher, values)
        client._require_alive()
        attributes = launcher._attributes
        with self._lock:
            found = self._code_for(client, launcher, key[1:], values)
            if "cooperative" in found.plan.needs and not attributes.cooperative:
                raise ArgumentValueError(
                    f"{self.name} calls sync_grid(), which needs all its cubes resident at once: "
                    "launch it with configure(count, dim, cooperative=True)"
                )
            if found.code.admit and attributes is not PLAIN:
                found.code.admit(launcher._count, attributes)
            if len(self._latest) >= _KEPT_READY:
                self._latest.clear()
            # With no client named and no tensor, the launch follows a default that may change.
            if launcher._client or self._tensors:
                self._latest[key] = found
        return found

    def _written(self, plan: LaunchPlan, values: Sequence[Any]) -> frozenset[int]:
        """The leaves that the plan writes, none of which may be read-only."""
        leaf_at = [n for n, leaf in enumerate(self.leaves) if not leaf.is_comptime]
        written = frozenset(
            leaf_at[b.position] for b in plan.bindings if b.writes and b.position is not None
        )
        for n in sorted(written):
            if why := values[n]._layout.read_only:
                raise ArgumentValueError(
                    f"the kernel writes {self._where(self.leaves[n])}, which is {why}"
                )
        return written


def partition_of(value: Any) -> str:
    """How to make a partition from this value, for an error message."""
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, Tensor)
    return "cubepy.from_dlpack(x).partition(shape)" if is_foreign else "a tensor.partition(shape)"


def comptime_key(value: Any, name: str) -> Hashable:
    try:
        if isinstance(value, Tensor):
            raise TypeError
        if not isinstance(value, np.ndarray):
            hash(value)
    except TypeError:
        raise ArgumentTypeError(
            f"the comptime `{name}` must be a hashable value, not {type(value).__name__}"
        ) from None
    return fingerprint(value)


def overlaps(values: Sequence[Any], tensors: Sequence[int]) -> int:
    """A bit for each tensor that overlaps another."""
    found, reach, furthest = 0, 0, 0
    for (low, high), n in sorted((values[n]._reach, n) for n in tensors):
        if low < reach and low < high:
            found |= 1 << n | 1 << furthest
        if high > reach:
            reach, furthest = high, n
    return found
