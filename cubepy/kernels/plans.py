"""Lets a call whose shapes have been seen before go straight to its launches.

The first call with some shapes, strides, types and options runs the function, and notes each
allocation and launch in a `Plan`. Later ones run Python that is generated from those notes:

    def replay(t0):
        memory = new_memory(400)
        t1 = placed(form1, memory, memory.address)
        run0(launcher0, t1, t0, ...)
        return t1

So a function under `@library_function` must do all its work through `launch`, `scratch`, `zeroed`
and `assign`, and must not depend on its tensors' items. One that has to calls `unrepeatable`.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from cubepy.launch.foreign import borrowed_view
from cubepy.launch.launcher import Launcher
from cubepy.runtime import operator_context, recording
from cubepy.runtime.client import Client
from cubepy.runtime.interop import pytorch
from cubepy.runtime.memory import Memory
from cubepy.runtime.tensor import Tensor
from cubepy.support.untraced import untraced

P = ParamSpec("P")
R = TypeVar("R")

_KEPT_PLANS = 512  # for each function
_COARSEST_ALIGNMENT = 256  # that any client's code depends on
_PLAIN = frozenset([bool, int, str, type(None), type])

_recording: ContextVar[Plan | None] = ContextVar("library call", default=None)
# A graph that torch has captured holds only the addresses of its tables, so these are never freed.
_captured_tables: dict[int, Tensor[Any]] = {}


class Packed:
    """An argument that is a tensor, `_data`, and some hashable facts about it."""

    _data: Any
    _facts: Any


class _View(NamedTuple):
    """A tensor, in terms of one of a plan's arguments, allocations or tables."""

    base: int
    form: tuple[Any, ...] | None = None  # for `_placed`; None for the base itself
    distance: int = 0  # in bytes


class _Allocation(NamedTuple):
    base: int
    size: int
    form: tuple[Any, ...]


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]


class Plan:
    """What one call did. It keeps none of the call's tensors alive."""

    def __init__(self, tensors: Sequence[Tensor[Any]]) -> None:
        self.is_repeatable = True
        self.replay: Callable[..., Any] = self._first_replay
        self._client, self._count = tensors[0].client, len(tensors)
        # By the id of each `Memory`: the tensors in it that others are views of, and their numbers.
        self._bases: dict[int, list[tuple[int, _Place]]] = {}
        self._numbers = itertools.count()
        self._tables: dict[int, weakref.ref[Tensor[Any]]] = {}
        self._steps: list[_Allocation | _Step] = []
        self._guards: list[Callable[[], bool]] = []
        self._places = [_place(x) for x in tensors]
        self._displaced: set[int] = set()  # bases of views with another start or type
        self._result: Any = None
        # Launches are compiled for whether their arguments overlap.
        self._distances = {
            (m, n): _distance(a, b)
            for (m, a), (n, b) in itertools.combinations(enumerate(tensors), 2)
        }
        for x, place in zip(tensors, self._places, strict=True):
            self._bases.setdefault(id(x._memory), []).append((next(self._numbers), place))

    def allocated(self, x: Tensor[Any]) -> None:
        self._bases[id(x._memory)] = [(number := next(self._numbers), _place(x))]
        self._steps.append(_Allocation(number, x.nbytes, _form(x)))

    def keep(self, table: Tensor[Any]) -> None:
        self._bases[id(table._memory)] = [(number := next(self._numbers), _place(table))]
        self._tables[number] = weakref.ref(table)

    def called(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._steps.append(_Step(function, [*map(self._described, arguments)]))

    def launched(self, launcher: Launcher, arguments: Sequence[Any]) -> None:
        dispatcher: Any = launcher._dispatcher
        leaves = dispatcher.flatten(dispatcher.bind(arguments, {}))
        found = dispatcher.prepare(launcher, leaves)
        # The library's own globals never change, but those that a user's function reads may.
        if any(map(callable, leaves)) and found.is_current not in self._guards:
            self._guards.append(found.is_current)
        # The types are settled, and Python's own numbers pass the quickest.
        leaves = [x.item() if isinstance(x, np.generic) else x for x in leaves]
        self.called(found.run, [launcher, *leaves])

    def returned(self, result: Any) -> None:
        self._result = (
            [*map(self._described, result)]
            if isinstance(result, tuple)
            else self._described(result)
        )

    def _described(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        place, bases = _place(x), self._bases.get(id(x._memory), [])
        # The last argument is `out`, which a function returns itself.
        if same := [number for number, base in bases if base == place]:
            return _View(same[-1])
        for number, base in bases:
            if base.first <= place.first and place.last <= base.last:
                if (*base[:2], base.form[0]) != (*place[:2], place.form[0]):
                    self._displaced.add(number)
                return _View(number, _form(x), place.address - base.address)
        self.is_repeatable = False
        return None

    def _conditions(self, constant: Callable[[Any], str]) -> list[str]:
        """All that a replay needs besides equal shapes, strides, types and options."""
        found = [f"{constant(guard)}()" for guard in self._guards]
        for n, table in self._tables.items():
            found.append(f"(t{n} := {constant(table)}()) is not None and hold_if_captured(t{n})")
        for (m, n), distance in self._distances.items():
            if distance is None:
                found.append(f"(high{m} <= low{n} or high{n} <= low{m})")
            else:
                found.append(f"{constant(_distance)}(t{m}, t{n}) == {constant(distance)}")
        for n in sorted(self._displaced.intersection(range(self._count))):
            remainder = self._places[n].address % _COARSEST_ALIGNMENT
            found.append(f"t{n}._address % {_COARSEST_ALIGNMENT} == {constant(remainder)}")
        return found

    def _first_replay(self, *tensors: Tensor[Any]) -> Any:
        """Many shapes come only once, so the code is written at the second call."""
        constants: list[Any] = []

        def constant(value: Any) -> str:
            constants.append(value)
            return f"c{len(constants) - 1}"

        def text(x: Any) -> str:
            if not isinstance(x, _View):
                return constant(x)
            if x.form is None:
                return f"t{x.base}"
            address = f"t{x.base}._address + {constant(x.distance)}"
            return f"placed({constant(x.form)}, t{x.base}._memory, {address})"

        lines = [f"low{n}, high{n} = t{n}._reach" for n in range(self._count) if self._distances]
        lines.append(f"if not ({' and '.join(self._conditions(constant)) or True}): return None")
        for step, dead in zip(self._steps, self._last_uses(), strict=True):
            if isinstance(step, _Allocation):
                new = f"t{step.base}"
                lines.append(f"{new} = client._new_memory({constant(step.size)})")
                lines.append(f"{new} = placed({constant(step.form)}, {new}, {new}.address)")
            else:
                lines.append(f"{constant(step.function)}({', '.join(map(text, step.arguments))})")
            lines += [f"del t{number}" for number in dead]
        if isinstance(self._result, list):
            lines.append(f"return {''.join(f'{text(x)}, ' for x in self._result)}")
        else:
            lines.append(f"return {text(self._result)}")
        self.replay = _factory(len(constants), self._count, (*lines,))(self._client, *constants)
        return self.replay(*tensors)

    def _last_uses(self) -> list[list[int]]:
        """For each step, the allocations that nothing needs after it."""
        last: dict[int, int] = {}
        for n, step in enumerate(self._steps):
            if isinstance(step, _Allocation):
                last[step.base] = n
            else:
                used = [x.base for x in step.arguments if isinstance(x, _View)]
                last.update({base: n for base in used if base in last})
        for x in self._result if isinstance(self._result, list) else [self._result]:
            last.pop(x.base, None)
        return [[base for base in last if last[base] == n] for n in range(len(self._steps))]


class _Place(NamedTuple):
    address: int
    first: int
    last: int
    form: tuple[Any, ...]


def _place(x: Tensor[Any]) -> _Place:
    return _Place(x._address, x._first, x._last, (x._dtype, x._shape, x._strides))


def _form(x: Tensor[Any]) -> tuple[Any, ...]:
    facts = x.client, x._dtype, x._shape, x._strides, x.size, x._key, x._layout
    return *facts, x._first - x._address, x._last - x._address


def _placed(form: tuple[Any, ...], memory: Memory, address: int) -> Tensor[Any]:
    """A tensor like the one that `form` came from. That saves working out its layout."""
    x: Tensor[Any] = object.__new__(Tensor)
    x.client, x._dtype, x._shape, x._strides, x.size, x._key, x._layout, low, high = form
    x._memory, x._address, x._first, x._last = memory, address, address + low, address + high
    x._reach = x.client._reach(x)
    return x


def _distance(a: Tensor[Any], b: Tensor[Any]) -> tuple[int, bool] | None:
    """None if a launch would take the two to be apart."""
    if a._reach[1] <= b._reach[0] or b._reach[1] <= a._reach[0]:
        return None
    return a._address - b._address, a._memory is b._memory


@functools.lru_cache(_KEPT_PLANS)
def _factory(constants: int, tensors: int, lines: tuple[str, ...]) -> Callable[..., Any]:
    """Sizes are among the constants, so plans that differ only in those share their code."""
    source = "\n".join(
        [
            f"def make(client, {', '.join(f'c{n}' for n in range(constants))}):",
            f"    def replay({', '.join(f't{n}' for n in range(tensors))}):",
            *(f"        {line}" for line in lines),
            "    return replay",
        ]
    )
    scope: dict[str, Any] = {"placed": _placed, "hold_if_captured": _hold_if_captured}
    exec(compile(source, "<library call>", "exec"), scope)
    return scope["make"]  # type: ignore[no-any-return]


def _fact(option: Any) -> Any:
    """Equal only for options that act alike. It raises `TypeError` for any that may change."""
    if option.__class__ is tuple:
        return tuple(map(_fact, option))
    if isinstance(option, float):
        return option.__class__, option.hex()
    is_fixed = option.__class__ in _PLAIN or isinstance(option, np.dtype | np.integer | np.bool)
    if not (is_fixed or isinstance(option, np.floating) or callable(option)):
        raise TypeError
    hash(option)
    return option.__class__, option


def library_function(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a public function of the library, whose calls are to be noted and replayed."""
    plans: dict[Hashable, Plan] = {}
    plain: Callable[..., Any] = function

    def record(key: Hashable, tensors: list[Tensor[Any]], args: Any, kwargs: Any) -> Any:
        token = _recording.set(plan := Plan(tensors))
        try:
            result = plain(*args, **kwargs)
        finally:
            _recording.reset(token)
        if plan.is_repeatable:
            plan.returned(result)
        if len(plans) >= _KEPT_PLANS:
            plans.clear()
        if plan.is_repeatable:
            plans[key] = plan
        return result

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _recording.get() is not None:  # its launches belong to the plan of its caller
            return plain(*args, **kwargs)
        if recording.recorders and recording.is_listening():
            return for_gradients(args, kwargs)
        key: list[Any] = [*kwargs]
        tensors = []
        for x in (*args, *kwargs.values()) if kwargs else args:
            if (kind := x.__class__) in _PLAIN:
                key += kind, x
                continue
            if kind is not Tensor:
                if isinstance(x, Packed):
                    key.append(x._facts)
                    x = x._data
                elif hasattr(kind, "__dlpack__"):
                    return call_on_views(args, kwargs)
                else:
                    try:
                        key.append(_fact(x))
                    except TypeError:
                        return plain(*args, **kwargs)
                    continue
                if x.__class__ is not Tensor:
                    return plain(*args, **kwargs)
            key += x._key, x._shape, x._strides
            tensors.append(x)
        if (plan := plans.get(facts := (*key,))) and (result := plan.replay(*tensors)) is not None:
            return result
        return record(facts, tensors, args, kwargs) if tensors else plain(*args, **kwargs)

    def for_gradients(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        from cubepy.gradients import calls

        rule_for = importlib.import_module("cubepy.kernels.gradients").rule_for
        return calls.call(plain, rule_for(function.__name__, kwargs), args, kwargs)

    def call_on_views(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """torch's CUDA tensors can be read through cached views, and so be planned for too."""
        if pytorch.wants_gradient([*args, *kwargs.values()]):
            return for_gradients(args, kwargs)
        views = []
        for name, x in [*enumerate(args), *kwargs.items()]:
            if x.__class__ is not Tensor and hasattr(x.__class__, "__dlpack__"):
                is_plain = name != "out" and not getattr(x, "requires_grad", False)
                if not is_plain or (x := borrowed_view(x)) is None:
                    return plain(*args, **kwargs)
            views.append(x)
        return call(*views[: len(args)], **dict(zip(kwargs, views[len(args) :], strict=True)))

    return untraced(call)


def launch(launcher: Any, *arguments: Any) -> None:
    """`launcher(*arguments)`, for an ordinary kernel's launcher or a tile kernel's."""
    launcher(*arguments)
    if plan := _recording.get():
        is_ordinary = isinstance(launcher, Launcher)
        plan.launched(launcher if is_ordinary else launcher._launcher(arguments), arguments)


def scratch(client: Client, shape: Any, dtype: Any) -> Tensor[Any]:
    """`client.empty(shape, dtype)`."""
    made = client.empty(shape, dtype)
    if plan := _recording.get():
        plan.allocated(made)
    return made


def zeroed(client: Client, shape: Any, dtype: Any) -> Tensor[Any]:
    """`client.zeros(shape, dtype)`."""
    made = scratch(client, shape, dtype)
    _do(_clear, made)
    return made


def assign(out: Tensor[Any], x: Any) -> Tensor[Any]:
    """`out.copy_from(x)`, for a tensor or a number."""
    _do(Tensor.copy_from, out, x)
    return out


def kept(table: Tensor[Any]) -> Tensor[Any]:
    """Marks a cached tensor that depends only on the call's shapes and options."""
    if plan := _recording.get():
        plan.keep(table)
    _hold_if_captured(table)
    return table


def _hold_if_captured(table: Tensor[Any]) -> bool:
    """It returns True, to go among a replay's conditions."""
    client = table.client
    if operator_context.current.get() is not None and client._is_capturing(client._current.get()):
        _captured_tables[id(table)] = table
    return True


def unrepeatable() -> None:
    """Says that this call depends on its tensors' items, or does something that no plan notes."""
    if plan := _recording.get():
        plan.is_repeatable = False
        _recording.set(None)  # nothing more need be noted, and its callees can use their own plans


def _do(function: Callable[..., Any], *arguments: Any) -> None:
    function(*arguments)
    if plan := _recording.get():
        plan.called(function, arguments)


def _clear(x: Tensor[Any]) -> None:
    client, memory = x.client, x._memory
    client._current.get().submit(lambda: client._clear(memory), writes=(memory,))
