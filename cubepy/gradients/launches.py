"""Records a launch, and runs its adjoint.

A simulation launches the same kernels on the same tensors many times, so all that does not change
from one time to the next is worked out once, in a `Site`.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from cubepy.autodiff.adjoint import Parts, Question
from cubepy.autodiff.derived import Part
from cubepy.autodiff.plans import Plan
from cubepy.errors import GradientError, OutOfMemoryError
from cubepy.gradients import saved
from cubepy.gradients.arithmetic import new_flat
from cubepy.gradients.dispatch import Recordable, hollow, number_of
from cubepy.gradients.entries import Backward, Entry
from cubepy.gradients.saved import Saved
from cubepy.gradients.shadows import Shadows
from cubepy.gradients.storages import Key, Storages
from cubepy.ir.expressions import evaluate
from cubepy.ir.types import i32, u32
from cubepy.launch.premises import are_disjoint
from cubepy.runtime import recording
from cubepy.runtime.client import Client
from cubepy.runtime.tensor import Tensor


class LaunchData(NamedTuple):
    saved: dict[int, Saved]  # by position: tensors as they were before the launch
    finals: dict[int, Saved]  # and as it left them
    log: Tensor[Any] | None


class Site:
    """A kernel, a launcher and the tensors of a launch."""

    def __init__(self, kernel: Recordable, step: recording.Launch, storages: Storages) -> None:
        self.kernel, self.launcher, code = kernel, step.launcher, kernel.code
        tensors = {n: x for n, x in enumerate(step.values) if isinstance(x, Tensor)}
        self.outlines = {n: hollow(tensor) for n, tensor in tensors.items()}
        self.nothing = next(iter(self.outlines.values()))
        positions = [sorted({x.position for x in parts}) for parts in (code.reads, code.writes)]
        self.places = {n: storages.place(tensors[n]) for each in positions for n in each}
        self.reads, self.writes = ([self.places[n] for n in each] for each in positions)
        self.distinct = frozenset(n for n in self.places if are_disjoint(tensors[n]))
        self._pass: object = None

    def begin(self, which: object) -> None:
        """Storages may have been merged since the last backward pass."""
        if self._pass is not which:
            self._pass, code = which, self.kernel.code
            parts = sorted(code.reads | code.writes, key=lambda x: (x.position, x.type.name))
            self.keys = {x: self.places[x.position].key(x.type) for x in parts}
            users, sizes = Counter(self.keys.values()), []
            for part, key in self.keys.items():
                place = self.places[part.position]
                if users[key] == 1 and place.fills_storage and place.holds_only(part.type):
                    sizes.append((part, (place.last - place.first) // part.type.itemsize))
            self.sizes = tuple(sizes)

    def among(self, wanted: set[Key]) -> Parts:
        return frozenset([part for part, key in self.keys.items() if key in wanted])


class KernelLaunch(Entry):
    def __init__(self, site: Site, values: Sequence[Any]) -> None:
        self.site, self.reads, self.writes = site, site.reads, site.writes
        self.values = [*map(site.outlines.get, range(len(values)), values)]

    def signature(self) -> Hashable:
        numbers = tuple(repr(x) for x in self.values if not isinstance(x, Tensor))
        return super().signature(), self.site.kernel, self.site.launcher._geometry, numbers

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        site = self.site
        site.begin(sources)
        if not (changed := site.kernel.code.varied(before := site.among(varied))):
            return None
        varied.update(map(site.keys.__getitem__, changed))
        return functools.partial(self._backward, before, site.among(varied))

    def _backward(self, before: Parts, after: Parts, shadows: Shadows, data: LaunchData) -> None:
        site, dropped = self.site, after - before
        code, keys = site.kernel.code, site.keys
        if targets := site.among(shadows.useful) & after & code.writes:
            new = frozenset([part for part, _ in site.sizes if not shadows.has(keys[part])])
            question = Question(after, targets, before & targets, site.sizes, new, site.distinct)
            answer = code.adjoint(
                question, functools.partial(number_of, site.launcher, self.values)
            )
            self._run(answer.plan, shadows, data)
            shadows.useful.update(map(keys.__getitem__, code.useful(targets) & after))
            dropped |= answer.erased
        for part in dropped:
            shadows.drop(keys[part])

    def _run(self, plan: Plan, shadows: Shadows, data: LaunchData) -> None:
        site, launcher, scratch = self.site, self.site.launcher, dict[Part, Tensor[Any]]()
        client = site.nothing.client
        for unset in plan.unset:
            shadows.leave_unset(site.places[unset.position], unset.type)
        for derived, extent in plan.kernels:
            bound, values = derived.bound, self.values.copy()
            for position in bound.intersection(data.saved):
                values[position] = data.saved[position].tensor()
            for n, (role, part) in enumerate(derived.extras, len(values)):
                if role == "numbers":
                    values += [*launcher._extent, *launcher._count]
                elif n not in bound:
                    values.append(site.nothing)
                elif part is None:
                    values.append(data.log)
                elif role == "shadow":
                    place = site.places[part.position]
                    values.append(shadows.for_kernel(place, part.type, n in derived.written))
                elif role == "final":
                    values.append(data.finals[part.position].tensor())
                else:
                    if part not in scratch:
                        scratch[part] = new_flat(client, plan.scratch, part.type)
                    values.append(scratch[part])
            site.kernel.launch(derived, launcher, client, values, extent)


def run_logging(site: Site, step: recording.Launch) -> Tensor[Any]:
    """Launches the version of the kernel that writes a log, and returns that."""
    kernel, launcher, values = site.kernel, step.launcher, step.values
    layout, client = kernel.code.layout, site.nothing.client
    assert layout
    number = functools.partial(number_of, launcher, values)
    run = functools.partial(kernel.launch, kernel.code.logging, launcher, client)
    if layout.words is not None:
        log = _new_log(client, step, kernel.log_size(number))
        run([*values, log, site.nothing])
        return log
    if saved.is_in_graph(client):
        raise GradientError(
            f"what {step.name} must save for its gradient depends on its data, and a graph cannot "
            "wait to find out how much",
            kernel.origin.kernel._location,
            "give its loops counts that the launch's arguments decide",
        )
    earlier = [(tensor, Saved(tensor).copy()) for tensor in step.writes]
    log, units = client.empty(1, u32), evaluate(layout.units, number)
    while True:
        run([*values, log, reached := client.zeros(1, u32)])
        words = reached.item()
        if 1 < log.size and words * units <= log.size:
            return log
        for tensor, items in earlier:
            tensor.copy_from(items.items)
        # If it did not fit in what was measured, the need varies from run to run.
        words = 1 << 56 if words == i32.max else words if log.size == 1 else 2 * words
        log = _new_log(client, step, words * units)


def _new_log(client: Client, step: recording.Launch, words: int) -> Tensor[Any]:
    try:
        return new_flat(client, max(words, 2), u32)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"for its gradient, {step.name} must save what it reads from memory that it changes: "
            f"{error}"
        ) from None
