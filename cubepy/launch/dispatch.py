"""Finds or compiles the code for a launch's arguments, and runs it.

The path of a warm launch is generated for each kernel, so that it has no loops: read ready fields,
look up one key, test the guards, call the client.
"""

from __future__ import annotations

import inspect
import itertools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from cubepy.codegen.abi import Binding, LaunchPlan
from cubepy.compiler import Options, Request, compile_kernel
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.frontend.guards import Guards, fingerprint
from cubepy.ir.facts import ScalarArgument, Slot, leaves
from cubepy.ir.types import f32, f64
from cubepy.lang.function import CubeFunction
from cubepy.lang.types import VectorOf
from cubepy.launch.parameters import Parameter, as_scalar, describe_arguments, parameters_of
from cubepy.runtime import devices
from cubepy.runtime.client import Client
from cubepy.runtime.host_arrays import HostArrays
from cubepy.runtime.tensor import Tensor

if TYPE_CHECKING:
    from cubepy.launch.launcher import Launcher

_RECOMPILES_BEFORE_WARNING = 32
_KEPT_FOR_EACH_KEY = 16
_PAIRWISE_TENSORS = 6


class Specialisation(NamedTuple):
    is_current: Callable[[], bool]
    run: Callable[..., None]  # takes the launcher and the leaves
    written: frozenset[int]  # leaves
    guards: Guards


class Dispatcher:
    def __init__(self, kernel: CubeFunction, options: Options) -> None:
        self.kernel, self.options = kernel, options
        self.parameters = parameters_of(kernel)
        self.leaves = [leaf for parameter in self.parameters for leaf in parameter.leaves()]
        self._tensors = [n for n, leaf in enumerate(self.leaves) if leaf.is_tensor]
        self._latest: dict[Hashable, Specialisation] = {}
        self._all: dict[Hashable, list[Specialisation]] = {}
        self._compilations = 0
        self._lock = threading.RLock()
        scope = {
            "_c_Tensor": Tensor,
            "_c_latest": self._latest,
            "_c_self": self,
            "_c_key": _comptime_key,
            "_c_overlaps": _overlaps,
            "_c_int": int,
        }
        exec(compile(self._source(), f"<launch of {kernel.__name__}>", "exec"), scope)
        self.launch: Any = scope["launch"]
        self._launch_leaves: Any = scope["launch_leaves"]
        self.launch.__qualname__ = kernel.__name__
        self.launch.__defaults__ = kernel._function.__defaults__
        self.launch.__kwdefaults__ = kernel._function.__kwdefaults__

    def _source(self) -> str:
        """Parameter names are identifiers, and nothing else of the user's gets into the text."""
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
        pairs = itertools.combinations([f"_c_{n}._reach" for n in self._tensors], 2)
        tests = [f"{a}[0] < {b}[1] and {b}[0] < {a}[1]" for a, b in pairs]
        overlap = (
            (" or ".join(tests) or "False") if len(self._tensors) <= _PAIRWISE_TENSORS else "True"
        )
        key.append(f"_c_overlaps(({listed}), {self._tensors}) if {overlap} else 0")
        run = [
            f"_c_found = _c_latest.get(_c_facts := ({', '.join(key)}))",
            "if _c_found is None or not _c_found[0]():",
            f"    _c_found = _c_self.specialise(_c_launcher, _c_facts, ({listed}))",
            f"_c_found[1](_c_launcher, {listed})",
        ]
        foreign = (
            " or ".join(f"_c_{n}.__class__ is not _c_Tensor" for n in self._tensors) or "False"
        )
        unpack = [
            f"({listed}) = _c_self.flatten(({''.join(f'{p.name}, ' for p in self.parameters)}))"
        ]
        if not any(parameter.fields for parameter in self.parameters):
            unpack = [
                f"{value} = {leaf.name}" for value, leaf in zip(values, self.leaves, strict=True)
            ]
        first = [
            *unpack,
            f"if {foreign}:",
            f"    return _c_self.launch_foreign(_c_launcher, [{listed}])",
        ]
        P = inspect.Parameter
        plain = [
            P(p.name, p.kind) for p in inspect.signature(self.kernel._function).parameters.values()
        ]
        signature = inspect.Signature([P("_c_launcher", P.POSITIONAL_ONLY), *plain])
        functions = {
            f"launch{signature}": first + run,
            f"launch_leaves(_c_launcher, {listed})": [*run, "return _c_found"],
        }
        return "\n".join(
            f"def {head}:\n    " + "\n    ".join(body) for head, body in functions.items()
        )

    def flatten(
        self, values: Sequence[Any], parameters: Sequence[Parameter] | None = None
    ) -> list[Any]:
        found = []
        for parameter, value in zip(parameters or self.parameters, values, strict=True):
            declared, where = parameter.declared.type, self._where(parameter)
            if not parameter.fields:
                found.append(value)
            elif isinstance(declared, VectorOf):
                if np.shape(value) != (declared.length,):
                    raise ArgumentTypeError(
                        f"{where} must be a sequence of {declared.length} numbers"
                    )
                found += list(value)
            elif not isinstance(value, declared):
                raise ArgumentTypeError(
                    f"{where} must be a {declared.__name__}, not {type(value).__name__}"
                )
            else:
                fields = [
                    getattr(value, field.name.rpartition(".")[2]) for field in parameter.fields
                ]
                found += self.flatten(fields, parameter.fields)
        return found

    def mismatch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        """Why these arguments do not fit the kernel's signature."""
        names = ", ".join(parameter.name for parameter in self.parameters)
        try:
            inspect.signature(self.kernel._function).bind(*args, **kwargs)
        except TypeError as error:
            return f"{self.kernel.__name__}({names}) is given {len(args) + len(kwargs)} arguments: {error}"
        raise AssertionError("Python refused arguments that fit")

    def _where(self, parameter: Parameter) -> str:
        return f"`{parameter.name}` of {self.kernel.__name__}"

    def _client_for(self, launcher: Launcher, values: Sequence[Any]) -> Client:
        client = launcher._client
        for n in self._tensors:
            if isinstance(tensor := values[n], Tensor) and tensor.client is not (
                client := client or tensor.client
            ):
                raise ArgumentValueError(
                    f"{self._where(self.leaves[n])} is a tensor of {tensor.client.name}, but the launch "
                    f"is on {client.name}: move it with .to(client)"
                )
        return client or devices.client()

    def launch_foreign(self, launcher: Launcher, values: list[Any]) -> None:
        """A launch on arrays that are not cubepy's."""
        arrays = {n: values[n] for n in self._tensors if not isinstance(values[n], Tensor)}
        for n, array in arrays.items():
            if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
                raise ArgumentTypeError(
                    f"{self._where(self.leaves[n])} must be a tensor or a NumPy array, not {type(array).__name__}"
                )
        lent = HostArrays(
            self._client_for(launcher, values), arrays, {n: self.leaves[n].name for n in arrays}
        )
        found = self._launch_leaves(
            launcher, *(lent.tensors.get(n, value) for n, value in enumerate(values))
        )
        lent.finish(found.written)

    def notes(self, launcher: Launcher, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What the optimiser says of a launch, which is compiled but not run."""
        try:
            bound = inspect.signature(self.kernel._function).bind(*args, **kwargs)
        except TypeError:
            raise ArgumentTypeError(self.mismatch(args, kwargs)) from None
        bound.apply_defaults()
        values = self.flatten(list(bound.arguments.values()))
        arrays = {n: values[n] for n in self._tensors if not isinstance(values[n], Tensor)}
        lent = HostArrays(
            self._client_for(launcher, values), arrays, {n: self.leaves[n].name for n in arrays}
        )
        values = [lent.tensors.get(n, value) for n, value in enumerate(values)]
        return compile_kernel(self.request(launcher, values)[1]).notes

    def request(self, launcher: Launcher, values: Sequence[Any]) -> tuple[Client, Request]:
        client = self._client_for(launcher, values)
        grid = launcher._geometry.grid(client._target, client.name)
        aliased = _overlaps(values, self._tensors)
        arguments, bound = describe_arguments(
            self.kernel.__name__, self.parameters, values, aliased
        )
        return client, Request(
            self.kernel, self.options, arguments, bound, grid, client._target, launcher._checked
        )

    def specialise(
        self, launcher: Launcher, key: Hashable, values: Sequence[Any]
    ) -> Specialisation:
        # With no client named and no tensor, the default may change; such launches are not kept ready.
        follows_default = launcher._client is None and not self._tensors
        with self._lock:
            known = self._all.setdefault((key, follows_default and devices.client()), [])
            found = next((candidate for candidate in known if candidate.is_current()), None)
            if found is None:
                found = self._compile(launcher, values)
                self._warn_if_churning(known[0].guards.changed() if known else None)
                known[:] = [found, *known[: _KEPT_FOR_EACH_KEY - 1]]
            if not follows_default:
                self._latest[key] = found
        return found

    def _warn_if_churning(self, changed: str | None) -> None:
        self._compilations += 1
        if self._compilations != _RECOMPILES_BEFORE_WARNING:
            return
        comptime = [leaf.name for leaf in self.leaves if leaf.is_comptime]
        cause = "its dim and the types and layouts of its arguments keep changing"
        if changed:
            cause = f"`{changed}`, which it reads at compile time, keeps changing; pass it as an argument"
        elif comptime:
            cause = f"each new value of {', '.join(f'`{name}`' for name in comptime)} compiles it again; drop Comptime where it is not needed"
        location = self.kernel._location
        message = f"{self.kernel.__name__} has been compiled {self._compilations} times: {cause}"
        warnings.warn_explicit(message, RuntimeWarning, location.file, location.line)

    def _compile(self, launcher: Launcher, values: Sequence[Any]) -> Specialisation:
        client, request = self.request(launcher, values)
        program, guards, *_ = compile_kernel(request)
        plan = program.plan
        leaf_at = [n for n, leaf in enumerate(self.leaves) if not leaf.is_comptime]
        written = frozenset(
            leaf_at[b.position] for b in plan.bindings if b.writes and b.position is not None
        )
        for n in sorted(written):
            if why := values[n]._layout.read_only:
                raise ArgumentValueError(
                    f"the kernel writes {self._where(self.leaves[n])}, which is {why}"
                )
        return Specialisation(
            guards.checker(), self._runner(client, request, program, leaf_at), written, guards
        )

    def _runner(
        self, client: Client, request: Request, program: Any, leaf_at: list[int]
    ) -> Callable[..., None]:
        plan: LaunchPlan = program.plan
        scope: dict[str, Any] = {
            "as_scalar": as_scalar,
            "plan": plan,
            "client": client,
            "launch": client._load(program),
        }
        number = client._register(plan) if plan.faults or plan.prints else 0
        lines = []
        for argument in leaves(request.arguments):
            if isinstance(argument, ScalarArgument):
                v, dtype = f"v{leaf_at[argument.position]}", argument.type
                scope[f"type_{v}"], scope[f"where_{v}"] = (
                    dtype,
                    self._where(self.leaves[leaf_at[argument.position]]),
                )
                ready = {
                    f64: f"{v}.__class__ is float",
                    f32: f"{v}.__class__ is float and -3.4e38 < {v} < 3.4e38",
                }
                fits = (
                    "False"
                    if dtype.is_float
                    else f"{v}.__class__ is int and {dtype.min} <= {v} <= {dtype.max}"
                )
                lines.append(
                    f"if not ({ready.get(dtype, fits)}): {v} = as_scalar({v}, type_{v}, where_{v})"
                )
        lines += [
            "count, _, extent, _ = launcher._geometry",
            "if 0 in count: return",
            "cubes = plan.cubes(count, extent)",
        ]

        def passed(parameter: Binding | Slot) -> str:
            v = "" if parameter.position in (None, -1) else f"v{leaf_at[parameter.position]}"  # type: ignore[index]
            if isinstance(parameter, Binding):
                return v
            special = {
                "scalar": v,
                "length": f"{v}.size",
                "offset": f"client._offset({v})",
                "program": str(number),
            }
            by_axis = {"shape": f"{v}.shape", "stride": f"{v}.strides"}.get(
                parameter.kind, parameter.kind
            )
            return special.get(parameter.kind, f"{by_axis}[{parameter.axis}]")

        count = "plan.dispatch(cubes)" if plan.grid.folded else "cubes"
        lines.append(f"launch({', '.join([count, *filter(None, map(passed, plan.parameters))])})")
        head = ", ".join(["launcher", *(f"v{n}" for n in range(len(self.leaves)))])
        exec(
            compile(
                f"def run({head}):\n    " + "\n    ".join(lines),
                f"<launch of {plan.kernel}>",
                "exec",
            ),
            scope,
        )
        return scope["run"]  # type: ignore[no-any-return]


def _comptime_key(value: Any, name: str) -> Hashable:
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


def _overlaps(values: Sequence[Any], tensors: Sequence[int]) -> int:
    """A bit for each tensor that overlaps another."""
    found, reach, furthest = 0, 0, 0
    for (low, high), n in sorted((values[n]._reach, n) for n in tensors):
        if low < reach and low < high:
            found |= 1 << n | 1 << furthest
        if high > reach:
            reach, furthest = high, n
    return found
