"""What a tape keeps of each step, and how it runs that step backwards.

A gradient takes two passes. `trace` goes forwards, and finds what depends on the sources at each
moment. The backward pass then visits only the entries that this found.

An entry says what happened, and its *data* are the values that were saved for it. They are apart
because a checkpoint keeps the first, and makes the second again.
"""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.autodiff.adjoint import Parts, Question
from cubepy.autodiff.derived import Part
from cubepy.autodiff.plans import Plan
from cubepy.errors import GradientError, Location
from cubepy.gradients import arithmetic
from cubepy.gradients.arithmetic import Field, fields_of
from cubepy.gradients.dispatch import Recordable, number_of
from cubepy.gradients.saved import Saved
from cubepy.gradients.shadows import Shadows
from cubepy.gradients.storages import Key, Place
from cubepy.launch.launcher import Launcher
from cubepy.launch.premises import are_disjoint
from cubepy.runtime.tensor import Tensor

Backward = Callable[[Shadows, Any], None]  # takes the entry's data too


class Entry(abc.ABC):
    reads: Sequence[Place] = ()
    writes: Sequence[Place] = ()
    location: Location | None = None  # of the host's code
    checksums: Sequence[int | None] = ()  # of what it read from the host, within a checkpoint

    @abc.abstractmethod
    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        """Updates what depends on the sources. It returns None if the entry has no part in that."""

    def signature(self) -> Hashable:
        """What must be the same when a checkpoint's function runs again."""
        return type(self), tuple(place[3:6] for place in (*self.reads, *self.writes))


def keys_of(places: Iterable[Place]) -> set[Key]:
    return {key for place in places for key in place.keys}


def trace_all(
    entries: Sequence[Entry], varied: set[Key], sources: set[Key]
) -> list[tuple[int, Backward]]:
    """The backward steps, from the last, each with the number of its entry."""
    found = []
    for number, entry in enumerate(entries):
        for each in (*_reinterpretations(entry, varied), entry):
            if backward := each.trace(varied, sources):
                found.append((number, backward))
    return found[::-1]


class Obstacle(Entry):
    """Something with no derivative. It is an error only if a gradient would flow through it."""

    def __init__(
        self, reads: Sequence[Place], writes: Sequence[Place], reason: str, hint: str = ""
    ) -> None:
        self.reads, self.writes, self.reason, self.hint = reads, writes, reason, hint

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        if varied.isdisjoint(keys_of([*self.reads, *self.writes])):
            return None
        is_read = not varied.isdisjoint(keys_of(self.reads))
        affected = [(x, key) for x in self.writes for key in x.keys if is_read or key in varied]
        varied.update(key for _, key in affected)
        return _refusing(affected, GradientError(self.reason, self.location, self.hint))


def _refusing(affected: Sequence[tuple[Place, Key]], error: GradientError) -> Backward:
    def backward(shadows: Shadows, _: Any) -> None:
        if any(shadows.depends_on(place, key) for place, key in affected):
            raise error

    return backward


class _Reinterpretation(Entry):
    """A step uses memory as one type, which holds varied numbers of another."""

    def __init__(self, place: Place, other: Key, is_written: bool, by: Entry) -> None:
        self.affected = [(place, other)] if is_written else [(place, key) for key in place.keys]
        reason = (
            f"this uses {other.type} that needs a gradient as {place.dtype}, and bits have none"
        )
        self.error = GradientError(reason, by.location, "convert the items instead of viewing them")

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward:
        varied.update(key for _, key in self.affected)
        return _refusing(self.affected, self.error)


def _reinterpretations(entry: Entry, varied: set[Key]) -> list[Entry]:
    found: list[Entry] = []
    for places, is_written in ((entry.writes, True), (entry.reads, False)):
        for place in places:
            storage = place.storage.root
            if len(storage.types) == 1:
                continue
            own = {key.type for key in place.keys}
            for dtype in storage.types - own:
                if place.key(dtype) in varied and not storage.field_types >= {dtype, *own}:
                    found.append(_Reinterpretation(place, place.key(dtype), is_written, entry))
    return found


class Assignment(Entry):
    """A copy or a fill. With no source, the items are constants."""

    def __init__(self, destination: Place, source: Place | None, is_new: bool) -> None:
        """If the destination `is_new`, this gives it its first contents."""
        self.destination, self.source, self.is_new = destination, source, is_new
        self.reads, self.writes = [source] if source else [], [destination]

    def _pairs(self) -> list[tuple[Field, Field | None]]:
        """Each field of the destination, with the one that its gradient goes to."""
        assert self.destination.dtype is not None
        own = fields_of(self.destination.dtype)
        given = fields_of(self.source.dtype) if self.source and self.source.dtype else ()
        if len(given) != len(own):
            return [(field, None) for field in own]
        pairs = zip(own, given, strict=True)
        return [(x, y if x.type.is_float or not y.type.is_float else None) for x, y in pairs]

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        destination, source = self.destination, self.source
        before = destination.keys & varied
        moved = [(x, y) for x, y in self._pairs() if source and y and source.key(y.type) in varied]
        if not (before or moved):
            return None
        # A source that is made within the block is differentiated by its first contents.
        kept = before & sources if self.is_new else set()
        is_whole = destination.fills_storage
        varied -= before - kept if is_whole else set()
        varied.update(destination.key(field.type) for field, _ in moved)

        def backward(shadows: Shadows, _: Any) -> None:
            terms, useful = [], set()
            for field, to in moved:
                assert source and to
                if (key := destination.key(field.type)) in shadows.useful:
                    if field.type.is_float and not to.type.is_float:
                        reason = "a float that passes through its bits has no derivative"
                        raise GradientError(reason, self.location)
                    useful.add(source.key(to.type))
                if shadows.has(key):
                    term = shadows.field(destination, field, writes=False)
                    is_apart = (is_whole or key not in before) and key != source.key(to.type)
                    terms.append((field, to, term if is_apart else term.client.array(term)))
            for field, _ in self._pairs():
                if (key := destination.key(field.type)) in kept:
                    continue
                if is_whole or key not in before:
                    shadows.drop(key)
                elif shadows.has(key):
                    shadows.field(destination, field).copy_from(0)
            shadows.useful |= useful
            for field, to, term in terms:
                assert source
                if (source.shape, to.shape) == (destination.shape, field.shape):
                    shadows.add(source, to, term.to(source.client))
                    continue
                total = shadows.field(source, to)
                if len(field.shape) != len(to.shape):  # between real and complex numbers
                    total, term = (total, term[..., 0]) if field.shape else (total[..., 0], term)
                arithmetic.add(_broadcast(total, term.shape), term.to(total.client))

        return backward


def _broadcast(tensor: Tensor[Any], shape: tuple[int, ...]) -> Tensor[Any]:
    while tensor.ndim > len(shape):
        tensor = tensor[0, ...]
    return tensor._view(shape, np.broadcast_to(tensor._dummy(), shape).strides)


class LaunchData(NamedTuple):
    saved: dict[int, Saved]  # by position: tensors as they were before the launch
    finals: dict[int, Saved]  # and as it left them
    log: Tensor[Any] | None


class KernelLaunch(Entry):
    def __init__(
        self, kernel: Recordable, launcher: Launcher, values: list[Any], places: dict[int, Place]
    ) -> None:
        """`values` are by position, with hollow tensors."""
        self.kernel, self.launcher, self.values, self.places = kernel, launcher, values, places
        self.reads = [places[n] for n in sorted({part.position for part in kernel.code.reads})]
        self.writes = [places[n] for n in sorted({part.position for part in kernel.code.writes})]

    def signature(self) -> Hashable:
        numbers = tuple(repr(x) for x in self.values if not isinstance(x, Tensor))
        return super().signature(), self.kernel, self.launcher._geometry, numbers

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        code = self.kernel.code
        keys = {x: self.places[x.position].key(x.type) for x in code.reads | code.writes}

        def among(wanted: set[Key]) -> frozenset[Part]:
            return frozenset(part for part, key in keys.items() if key in wanted)

        before = among(varied)
        if not (changed := code.varied(before)):
            return None
        varied.update(keys[part] for part in changed)
        after = among(varied)

        def backward(shadows: Shadows, data: LaunchData) -> None:
            dropped = after - before
            if targets := among(shadows.useful) & after & code.writes:
                answer = code.adjoint(self._question(after, targets, before, keys, shadows))
                self._run(answer.plan, shadows, data)
                shadows.useful.update(keys[part] for part in code.useful(targets) & after)
                dropped |= answer.erased
            for part in dropped:
                shadows.drop(keys[part])

        return backward

    def _question(
        self, sources: Parts, targets: Parts, stale: Parts, keys: dict[Part, Key], shadows: Shadows
    ) -> Question:
        sizes, users = [], Counter(keys.values())
        for part in sorted(sources, key=lambda part: (part.position, part.type.name)):
            place = self.places[part.position]
            if users[keys[part]] == 1 and place.fills_storage and place.holds_only(part.type):
                sizes.append((part, (place.last - place.first) // part.type.itemsize))
        new = frozenset(part for part, _ in sizes if not shadows.has(keys[part]))
        distinct = frozenset(n for n in self.places if are_disjoint(self.values[n]))
        numbers = (number_of(x, self.launcher, self.values) for x in self.kernel.code.slots)
        return Question(sources, targets, stale & targets, (*sizes,), new, distinct, (*numbers,))

    def _run(self, plan: Plan, shadows: Shadows, data: LaunchData) -> None:
        nothing, launcher = next(x for x in self.values if isinstance(x, Tensor)), self.launcher
        for part in plan.unset:
            shadows.leave_unset(self.places[part.position], part.type)
        scratch = None
        for derived, extent in plan.kernels:
            bound, numbers = derived.bound, iter([*launcher._extent, *launcher._count])
            values = [
                data.saved[n].tensor() if n in bound else x for n, x in enumerate(self.values)
            ]
            for n, (role, part) in enumerate(derived.extras, len(values)):
                if role == "number":
                    values.append(next(numbers))
                elif n not in bound:
                    values.append(nothing)
                elif part is None:
                    values.append(data.log)
                elif role == "final":
                    values.append(data.finals[part.position].tensor())
                elif role == "scratch":
                    scratch = (
                        nothing.client.empty(plan.scratch, part.type)
                        if scratch is None
                        else scratch
                    )
                    values.append(scratch)
                else:
                    place = self.places[part.position]
                    values.append(shadows.for_kernel(place, part.type, n in derived.written))
            self.kernel.launch(derived, launcher, nothing.client, values, extent)
