"""Records a call of a library function as one step, whose backward pass is a hand-written rule."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.errors import CubeError
from cubepy.gradients.arithmetic import field_of, fields_of
from cubepy.gradients.dispatch import hollow
from cubepy.gradients.entries import Backward, Entry
from cubepy.gradients.host import floats_in
from cubepy.gradients.recorder import TapeRecorder, refuse_tensors_in
from cubepy.gradients.saved import Saved
from cubepy.gradients.shadows import Shadows
from cubepy.gradients.storages import Key, Place
from cubepy.lang.gradients import stop_gradient
from cubepy.runtime import devices, recording
from cubepy.runtime.interop import importing, pytorch
from cubepy.runtime.tensor import Tensor


class Rule(NamedTuple):
    """`backward(cotangent, wanted, **arguments)` gives a gradient for each name in `wanted`.

    The cotangent is that of the first result, in 32 bits or more. The arguments are the call's,
    and `result`. Of those that are not `saved` it gets only the shape and type.
    """

    backward: Callable[..., Mapping[str, Tensor[Any]]] | None
    inputs: Sequence[str] = ()  # the arguments that may have a gradient
    saved: Sequence[str] = ()


def call(
    function: Callable[..., Any], rule: Rule | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Calls it under whichever of autograd and a tape wants to record it."""
    out = kwargs.get("out")
    outs = list(out) if isinstance(out, tuple) else [out]
    names, values = [name for name in kwargs if name != "out"], [*args]
    values += [*(kwargs[name] for name in names), *outs]

    def run(given: list[Any]) -> Any:
        named = dict(zip(names, given[len(args) :], strict=False))
        last = given[len(args) + len(names) :]
        found = _taped(function, rule, given[: len(args)], named, last, isinstance(out, tuple))
        return found if out is None or not is_for_torch else None

    if not (is_for_torch := pytorch.wants_gradient(values)):
        return run(values)
    found = pytorch.autograd().record(run, values)
    return found if out is None else out


def _taped(
    function: Callable[..., Any],
    rule: Rule | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    outs: list[Any],
    is_pair: bool,
) -> Any:
    """With a rule, the results go to new tensors, and are then copied to `outs`."""

    def with_out(given: list[Any]) -> dict[str, Any]:
        if given[0] is None and not is_pair:
            return kwargs
        return kwargs | {"out": (*given,) if is_pair else given[0]}

    try:
        views = [x if x is None else importing.from_dlpack(x) for x in outs]
    except CubeError:
        views = []
    is_writable = views and not any(x is not None and x._layout.read_only for x in views)
    if not (rule and recording.current() and recording.is_listening() and is_writable):
        return function(*args, **with_out(outs))
    found = _by_rule(function, rule, args, with_out([*map(_like, outs, views)]))
    results = found if isinstance(found, tuple) else (found,)
    pairs = zip([*views, *[None] * len(results)], results, strict=False)
    results = tuple(result if view is None else view.copy_from(result) for view, result in pairs)
    return results if isinstance(found, tuple) else results[0]


def _like(out: Any, view: Tensor[Any] | None) -> Any:
    """The function checks this as it would `out`, and it draws the call to the same client."""
    if view is None:
        return None
    if isinstance(out, Tensor) or not view.client._has_host_addresses:
        return view.client.empty(view.shape, view.dtype)
    return np.empty(view.shape, view.dtype)


_signature = functools.cache(inspect.signature)


def _by_rule(
    function: Callable[..., Any], rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    try:
        bound = _signature(function).bind(*args, **kwargs)
        options = [x for x in bound.arguments.values() if not importing.offers_memory(x)]
        bound.apply_defaults()
        given = bound.arguments
        # A checkpoint must put back all that the call reads, whether or not its rule does.
        read = (name for name, x in given.items() if name != "out" and importing.offers_memory(x))
        names = [*dict.fromkeys([*rule.inputs, *rule.saved, *read])]
        names = [name for name in names if given.get(name) is not None]
        arrays = {name: _imported(given[name]) for name in names}
    except (TypeError, ValueError):
        return function(*args, **kwargs)  # which says what is wrong
    placed = (x.client for x in (*arrays.values(), *given.values()) if isinstance(x, Tensor))
    client = next(placed, None) or devices.client()
    for name, x in arrays.items():
        if isinstance(x, np.ndarray):
            is_shared = client is devices.client("cpu") and importing.is_shareable(x)
            if not (is_shared or isinstance(given[name], list | tuple)):
                what = f"{function.__name__}: {name}, an array on the host,"
                client._current.get().refuse_while_recording(what)
            x = importing.from_dlpack(x) if is_shared else client.array(x)
        given[name] = x
    tensors = [given[name] for name in names if isinstance(given[name], Tensor)]
    tensors += [x.data for x in given.values() if _is_packed(x)]
    floats = floats_in([x for x in options if not _is_packed(x)], bound)
    run = functools.partial(function, *bound.args, **bound.kwargs)
    return recording.submit(_Step(function.__name__, rule, given, floats, tensors, (), run))


def _imported(x: Any) -> Any:
    if isinstance(x, list | tuple):
        refuse_tensors_in(x)
        return stop_gradient(np.asarray(x))
    is_foreign = importing.offers_memory(x) and not isinstance(x, np.ndarray)
    return importing.imported(x)[0] if is_foreign else x


def _is_packed(x: Any) -> bool:
    """Whether it is an argument that keeps its items in a tensor, as quantised weights do."""
    return isinstance(getattr(x, "data", None), Tensor)


class _Step(NamedTuple):
    name: str
    rule: Rule
    arguments: dict[str, Any]
    floats: list[object]  # from the host
    reads: Sequence[Tensor[Any]]
    writes: Sequence[Tensor[Any]]
    run: Callable[[], Any]

    def record(self, chain: list[TapeRecorder]) -> Any:
        for recorder in chain:
            recorder.before(self.reads, ())
        result = self.run()
        results = list(result) if isinstance(result, tuple) else [result]
        given = {name: x for name, x in self.arguments.items() if name != "out"}
        given |= {"result": results[0], **{f"result{n}": x for n, x in enumerate(results) if n}}
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        outlines = given | {name: hollow(x) for name, x in tensors.items()}
        tensors |= {f"{name}.data": x.data for name, x in given.items() if _is_packed(x)}
        for recorder in chain:
            recorder.after(results)
            recorder.notice_changes([x for x in results if x._memory.is_exposed])
            place = recorder.storages.place
            inputs = {name: place(tensors[name]) for name in self.rule.inputs if name in tensors}
            entry = _Call(self.name, self.rule, outlines, inputs, [*map(place, results)])
            names = self.rule.saved if recorder.segments[-1].saves else ()
            saved = {key: x for key, x in tensors.items() if key.partition(".")[0] in names}
            recorder.add(entry, {key: recorder.save(x) for key, x in saved.items()})
            recorder.add_host_input(self.floats, entry.writes)
        return result


class _Call(Entry):
    def __init__(
        self,
        name: str,
        rule: Rule,
        arguments: dict[str, Any],
        inputs: dict[str, Place],
        results: list[Place],
    ) -> None:
        self.name, self.rule, self.arguments, self.inputs = name, rule, arguments, inputs
        self.reads, self.writes = list(inputs.values()), results

    def signature(self) -> Hashable:
        options = (x for x in self.arguments.values() if isinstance(x, int | float | str | tuple))
        return super().signature(), self.name, tuple(map(repr, options))

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        wanted = {name: x for name, x in self.inputs.items() if _floats(x) & varied}
        result = self.writes[0]
        if not (wanted and _floats(result)):
            return None
        varied |= _floats(result)

        def backward(shadows: Shadows, data: dict[str, Saved]) -> None:
            (own,) = result.keys
            cotangent = shadows.whole(result) if shadows.has(own) else None
            shadows.drop(own)
            if cotangent is None or not cotangent.size:
                return
            assert self.rule.backward
            arguments = dict(self.arguments)
            for key, saved in data.items():
                name, _, field = key.partition(".")
                arguments[name] = copy.copy(arguments[name]) if field else saved.tensor()
                if field:
                    arguments[name].data = saved.tensor()
            found = self.rule.backward(cotangent, wanted.keys(), **arguments)
            others = (x for x in (cotangent, *arguments.values()) if isinstance(x, Tensor))
            memories = [x._memory for x in (*others, *map(found.__getitem__, wanted))]
            for name, place in wanted.items():
                assert place.dtype is not None
                term = found[name]
                is_spare = memories.count(term._memory) == 1
                term = field_of(term, fields_of(term.dtype)[0])
                shadows.add(place, fields_of(place.dtype)[0], term, is_spare)

        return backward


def _floats(place: Place) -> set[Key]:
    return {key for key in place.keys if key.type.is_float}
