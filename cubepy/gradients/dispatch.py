"""Compiles and launches the kernels that differentiation derives, as any others are."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cubepy.autodiff.accesses import ByNumbers, Numbers
from cubepy.autodiff.adjoint import Differentiable
from cubepy.autodiff.derived import Derived
from cubepy.autodiff.plans import GRID_NUMBERS
from cubepy.compiler import Request
from cubepy.compiler.driver import differentiable
from cubepy.gradients.host import arrays_in, floats_in
from cubepy.gradients.patterns import Pattern
from cubepy.ir.expressions import evaluate
from cubepy.ir.facts import (
    Argument,
    ComptimeArgument,
    ScalarArgument,
    Slot,
    StructArgument,
    TensorArgument,
    TensorFacts,
    leaves,
)
from cubepy.ir.types import i32, scalar_type, u8
from cubepy.lang.annotations import Declared
from cubepy.launch.dispatch import Dispatcher
from cubepy.launch.geometry import Geometry
from cubepy.launch.launcher import Launcher
from cubepy.launch.lookup import overlaps
from cubepy.launch.parameters import Parameter
from cubepy.launch.premises import Answers
from cubepy.runtime.attributes import PLAIN
from cubepy.runtime.client import Client
from cubepy.runtime.memory import Memory
from cubepy.runtime.tensor import Tensor

_KEPT_LAUNCHERS, _KEPT_PATTERNS = 64, 256


class Recordable:
    """One compiled form of a kernel, with all that has been derived from it."""

    def __init__(self, origin: Request) -> None:
        self.origin = origin
        found, guards = differentiable(origin)
        self.code: Differentiable = found
        self._is_current = guards.checker()
        given = [x.value for x in _with_fields(origin.arguments) if isinstance(x, ComptimeArgument)]
        self._constants = floats_in(given := given + guards.everything(), self)
        self.tables = list(arrays_in(given))
        scalars = (x for x in leaves(origin.arguments) if isinstance(x, ScalarArgument))
        self._float_arguments = [x.position for x in scalars if x.type.kind in "fc"]
        self.parts = sorted(found.reads | found.writes, key=lambda x: (x.position, x.type.name))
        self.read, self.written, self.used = (
            sorted({x.position for x in parts}) for parts in (found.reads, found.writes, self.parts)
        )
        self.pattern = functools.lru_cache(_KEPT_PATTERNS)(
            functools.partial(Pattern, found, self.parts)
        )
        self.log_size = ByNumbers(self._log_size)
        self._dispatchers: dict[Derived, _DerivedDispatcher] = {}

    @classmethod
    def of(cls, origin: Request) -> Recordable:
        """A hand-written rule may read globals that the kernel's own guards do not cover."""
        found: Recordable | None = origin.memo.get("recordable")
        if found is None or not found._is_current():
            found = origin.memo["recordable"] = cls(origin)
        return found

    def floats(self, values: Sequence[Any]) -> list[object]:
        """Those that a launch takes from the host, at compile time too."""
        return [*self._constants, *map(values.__getitem__, self._float_arguments)]

    def _log_size(self, number: Numbers) -> int:
        layout = self.code.layout
        assert layout and layout.words is not None
        return evaluate(layout.words, number) * evaluate(layout.units, number)

    def launch(
        self,
        derived: Derived,
        like: Launcher,
        client: Client,
        values: Sequence[Any],
        extent: tuple[int, ...] | None = None,
    ) -> None:
        """On the current stream, over `extent` or else as `like` does. It takes the extras too."""
        if (dispatcher := self._dispatchers.get(derived)) is None:
            dispatcher = self._dispatchers[derived] = _DerivedDispatcher(self.origin, derived)
        launcher = dispatcher._launcher(like, client, extent)
        dispatcher._arguments.launch(launcher, *values)


def _with_fields(arguments: Sequence[Argument]) -> Iterator[Argument]:
    for x in arguments:
        yield from _with_fields(x.fields) if isinstance(x, StructArgument) else [x]


def number_of(launcher: Launcher, values: Sequence[Any], slot: Slot) -> int:
    """What a launch passes for a slot that `is_size`."""
    if slot.position < 0:
        return (launcher._extent if slot.kind == "extent" else launcher._count)[slot.axis]
    value = values[slot.position]
    if slot.kind in ("shape", "stride"):
        return int((value._shape if slot.kind == "shape" else value._strides)[slot.axis])
    return int(value.size if slot.kind == "length" else value)


def hollow(tensor: Tensor[Any]) -> Tensor[Any]:
    """A tensor's shape and strides alone, for a kernel that does not touch its items."""
    made: Tensor[Any] | None = getattr(tensor, "_hollow", None)
    if made is None:
        memory, form = Memory(None, tensor._memory.address, 0), (tensor._shape, tensor._strides)
        made = Tensor(tensor.client, memory, tensor._address, tensor._dtype, *form)
        made._reach, tensor._hollow = (0, 0), made
    return made


class _DerivedDispatcher(Dispatcher):
    def __init__(self, origin: Request, derived: Derived) -> None:
        self.origin, self.derived = origin, derived
        super().__init__(origin.kernel, dataclasses.replace(origin.options, schedule=0))
        self.name = derived.function.name
        self._launcher = functools.lru_cache(_KEPT_LAUNCHERS)(self._new_launcher)

    def _new_launcher(
        self, like: Launcher, client: Client, extent: tuple[int, ...] | None
    ) -> Launcher:
        geometry = Geometry.of_units(extent) if extent else like._geometry
        attributes = like._attributes if like._attributes.fixes_shape and not extent else PLAIN
        return Launcher(self, geometry, client, like._checked, None, attributes)

    def _declared(
        self, kernel: Any, absent: Any
    ) -> tuple[Sequence[Parameter], list[inspect.Parameter]]:
        parameters = [
            Parameter(
                x.name, Declared("value", x.type) if isinstance(x, ScalarArgument) else _TENSOR
            )
            for x in self.derived.original
        ]
        for role, _ in self.derived.extras:
            numbers = [Parameter(role, Declared("value", i32))] * len(GRID_NUMBERS)
            parameters += numbers if role == "numbers" else [Parameter(role, _TENSOR)]
        kind = inspect.Parameter.POSITIONAL_ONLY
        return parameters, [inspect.Parameter(f"a{n}", kind) for n in range(len(parameters))]

    def _touched(self) -> list[int]:
        return [n for n in self._tensors if n in self.derived.bound]

    def _warn_if_churning(self, changed: str | None) -> None:
        """The original kernel does that."""

    def request(self, launcher: Launcher, values: Sequence[Any]) -> tuple[Client, Request]:
        assert launcher._client
        grid = launcher._geometry.grid(launcher._client._target, launcher._client.name)
        aliased = overlaps(values, self._touched())
        original: Mapping[int, Any] = dict(enumerate(self.derived.original))
        arguments = tuple(
            _described(leaf.name, n, value, original.get(n), bool(aliased >> n & 1))
            if leaf.is_tensor
            else original.get(n) or ScalarArgument(leaf.name, n, i32, False)
            for n, (leaf, value) in enumerate(zip(self.leaves, values, strict=True))
        )
        request = dataclasses.replace(
            self.origin,
            options=self.options,
            arguments=arguments,
            grid=grid if self.derived.has_own_grid else self.origin.grid,
            sizes=(),
            holds=Answers(launcher._geometry, arguments, values),
            derived=self.derived,
        )
        return launcher._client, request


_TENSOR = Declared("tensor")


def _described(
    name: str, position: int, tensor: Tensor[Any], like: TensorArgument | None, aliased: bool
) -> TensorArgument:
    layout = tensor._layout
    if like:
        facts = like.facts._replace(aligned=layout.aligned, offset=layout.offset)
        return dataclasses.replace(like, facts=facts, aliased=aliased)
    item = scalar_type(layout.dtype) or u8  # an extra that is not used may be any tensor
    facts = TensorFacts(item, layout.ndim, layout.contiguous, layout.unit_stride, layout.aligned)
    facts = facts._replace(small=layout.small, offset=layout.offset, forward=layout.forward)
    return TensorArgument(name, position, facts, False, aliased)
