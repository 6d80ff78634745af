"""Records a launch, and runs its adjoint.

A simulation launches the same kernels on the same tensors many times, so all that does not change
from one time to the next is worked out once, in a `Site`.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from cubepy.autodiff.accesses import ByNumbers
from cubepy.autodiff.plans import Plan
from cubepy.errors import GradientError, OutOfMemoryError
from cubepy.gradients import saved
from cubepy.gradients.arithmetic import new_flat
from cubepy.gradients.dispatch import Recordable, hollow, number_of
from cubepy.gradients.entries import Backward, Entry
from cubepy.gradients.patterns import Flow
from cubepy.gradients.saved import Saved
from cubepy.gradients.shadows import Shadows
from cubepy.gradients.storages import Key, Place, Storages
from cubepy.ir.expressions import evaluate
from cubepy.ir.types import i32, u32
from cubepy.launch.premises import are_disjoint
from cubepy.runtime import recording
from cubepy.runtime.client import Client
from cubepy.runtime.tensor import Tensor

T = TypeVar("T")
# By position, tensors as they were before the launch, and as it left them; and its log.
LaunchData = tuple[dict[int, Saved], dict[int, Saved], Tensor[Any] | None]


class Site:
    """A kernel, a launcher and the tensors of a launch."""

    def __init__(
        self,
        kernel: Recordable,
        step: recording.Launch,
        storages: Storages,
        known: dict[Tensor[Any], Place],
    ) -> None:
        """`known` has the places of cubepy's own tensors so far, by their outlines."""
        self.kernel, self.launcher, values = kernel, step.launcher, step.values
        self.outlines, self.places, self.is_private = {}, {}, True
        for n, x in enumerate(values):
            if isinstance(x, Tensor):
                self.nothing = self.outlines[n] = hollow(x)
                self.is_private &= not x._memory.is_exposed
        distinct = []
        for n in kernel.used:
            x, outline = values[n], self.outlines[n]
            if not self.is_private:
                self.places[n] = storages.place(x)
            else:
                self.places[n] = known.get(outline) or known.setdefault(outline, storages.place(x))
            if x._layout.contiguous or are_disjoint(x):
                distinct.append(n)
        self._distinct = tuple(distinct)
        self.reads = [*map(self.places.__getitem__, kernel.read)]
        self.writes = [*map(self.places.__getitem__, kernel.written)]
        self._pass: object = None
        self._fixed: dict[ByNumbers[Any], Any] = {}

    def ask(self, function: ByNumbers[T], values: Sequence[Any]) -> T:
        """Of a launch's numbers. An answer that takes none of its scalars holds for the site."""
        if (found := self._fixed.get(function)) is None:
            found = function(functools.partial(number_of, self.launcher, values))
            if not function.reads_scalars:
                self._fixed[function] = found
        return found

    def flow(self, varied: set[Key], which: object) -> Flow | None:
        """In the pass `which`. Storages may have been merged since the last one."""
        if self._pass is not which:
            keys, sizes, parts = [], [], self.kernel.parts
            for position, dtype in parts:
                keys.append((place := self.places[position]).key(dtype))
                sizes.append(place.size_of_whole(dtype))
            self._pattern = self.kernel.pattern(
                (*map(keys.index, keys),), (*sizes,), self._distinct
            )
            self._pass, self.keys = which, dict(zip(parts, keys, strict=True))
        return self._pattern.flow((*map(varied.__contains__, self.keys.values()),))


class KernelLaunch(Entry):
    def __init__(self, site: Site, values: Sequence[Any]) -> None:
        self.site, self.reads, self.writes = site, site.reads, site.writes
        self.values = [*map(site.outlines.get, range(len(values)), values)]

    def signature(self) -> Hashable:
        numbers = tuple(repr(x) for x in self.values if not isinstance(x, Tensor))
        return super().signature(), self.site.kernel, self.site.launcher._geometry, numbers

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        if (flow := self.site.flow(varied, sources)) is None:
            return None
        varied.update(map(self.site.keys.__getitem__, flow.changed))
        return functools.partial(self._backward, flow)

    def _backward(self, flow: Flow, shadows: Shadows, data: LaunchData) -> None:
        keys, dropped = self.site.keys, flow.dropped
        if task := flow.task(shadows.state_of(keys.values())):
            answer = self.site.ask(task.answers, self.values)
            self._run(answer.plan, shadows, data)
            shadows.useful.update(map(keys.__getitem__, task.useful))
            dropped |= answer.erased
        for part in dropped:
            shadows.drop(keys[part])

    def _run(self, plan: Plan, shadows: Shadows, data: LaunchData) -> None:
        site, launcher, (earlier, finals, log) = self.site, self.site.launcher, data
        client, scratch = site.nothing.client, {}
        for unset in plan.unset:
            shadows.leave_unset(client, site.keys[unset])
        for derived, extent in plan.kernels:
            bound, values = derived.bound, self.values.copy()
            for position in earlier:
                if position in bound:
                    values[position] = earlier[position].tensor()
            for n, (role, part) in enumerate(derived.extras, len(values)):
                if role == "numbers":
                    values += [*launcher._extent, *launcher._count]
                elif n not in bound:
                    values.append(site.nothing)
                elif part is None:
                    values.append(log)
                elif role == "shadow":
                    place = site.places[part.position]
                    values.append(shadows.for_kernel(place, site.keys[part], n in derived.written))
                elif role == "final":
                    values.append(finals[part.position].tensor())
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
    if layout.words is not None:
        log = _new_log(client, step, site.ask(kernel.log_size, values))
        kernel.launch(kernel.code.logging, launcher, client, [*values, log, site.nothing])
        return log
    if saved.is_in_graph(client):
        raise GradientError(
            f"what {step.name} must save for its gradient depends on its data, and a graph cannot "
            "wait to find out how much",
            kernel.origin.kernel._location,
            "give its loops counts that the launch's arguments decide",
        )
    earlier = [(tensor, Saved(tensor).copy()) for tensor in step.writes]
    log = client.empty(1, u32)
    units = evaluate(layout.units, functools.partial(number_of, launcher, values))
    while True:
        reached = client.zeros(1, u32)
        kernel.launch(kernel.code.logging, launcher, client, [*values, log, reached])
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
