"""Records a launch, and runs its adjoint.

A simulation launches the same kernels on the same tensors many times, so all that does not change
from one time to the next is worked out once, in a `Site`.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from cubepy.autodiff.accesses import Numbers
from cubepy.autodiff.adjoint import Answer, Parts, Question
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
from cubepy.ir.facts import Slot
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

    def __init__(self, kernel: Recordable, step: recording.Launch, storages: Storages) -> None:
        self.kernel, self.launcher, code = kernel, step.launcher, kernel.code
        tensors = {n: x for n, x in enumerate(step.values) if isinstance(x, Tensor)}
        self.outlines = {n: hollow(tensor) for n, tensor in tensors.items()}
        self.nothing = next(iter(self.outlines.values()))
        positions = [sorted({x.position for x in parts}) for parts in (code.reads, code.writes)]
        self.places = {n: storages.place(tensors[n]) for each in positions for n in each}
        self.reads, self.writes = ([self.places[n] for n in each] for each in positions)
        self.distinct = frozenset(n for n in self.places if are_disjoint(tensors[n]))
        self.is_private = not any(x._memory.is_exposed for x in tensors.values())
        self._pass: object = None
        self._fixed: dict[Callable[[Numbers], Any], Any] = {}

    def ask(self, function: Callable[[Numbers], T], values: Sequence[Any]) -> T:
        """Of a launch's numbers. An answer that takes none of its scalars holds for the site."""
        if (found := self._fixed.get(function)) is None:
            kinds = set()

            def number(slot: Slot) -> int:
                kinds.add(slot.kind)
                return number_of(self.launcher, values, slot)

            found = function(number)
            if "scalar" not in kinds:
                self._fixed[function] = found
        return found

    def begin(self, which: object) -> None:
        """Storages may have been merged since the last backward pass."""
        self._pass, code = which, self.kernel.code
        parts = sorted(code.reads | code.writes, key=lambda x: (x.position, x.type.name))
        self.keys = {x: self.places[x.position].key(x.type) for x in parts}
        users, sizes = Counter(self.keys.values()), []
        for part, key in self.keys.items():
            place = self.places[part.position]
            if users[key] == 1 and place.fills_storage and place.holds_only(part.type):
                sizes.append((part, (place.last - place.first) // part.type.itemsize))
        self.sizes = tuple(sizes)
        self._flows: dict[tuple[bool, ...], _Flow | None] = {}

    def among(self, wanted: Container[Key]) -> Parts:
        return frozenset([part for part, key in self.keys.items() if key in wanted])

    def flow(self, varied: set[Key], which: object) -> _Flow | None:
        """None if the launch writes nothing that depends on what is `varied`."""
        if self._pass is not which:
            self.begin(which)
        if (key := (*map(varied.__contains__, self.keys.values()),)) not in self._flows:
            changed = self.kernel.code.varied(before := self.among(varied))
            self._flows[key] = _Flow(self, before, changed) if changed else None
        return self._flows[key]


class _Flow:
    """A site, with what is varied before its launch and after it."""

    def __init__(self, site: Site, before: Parts, changed: Parts) -> None:
        self.changed = {site.keys[part] for part in changed}
        self.before, self.after = before, before | site.among(self.changed)
        self.dropped = [site.keys[part] for part in self.after - before]
        self._tasks: dict[tuple[bool, ...], _Task | None] = {}

    def task(self, site: Site, shadows: Shadows) -> _Task | None:
        """None if the target depends on nothing that the launch writes."""
        if (key := shadows.state_of(site.keys.values())) not in self._tasks:
            self._tasks[key] = self._new_task(site, shadows)
        return self._tasks[key]

    def _new_task(self, site: Site, shadows: Shadows) -> _Task | None:
        code, keys, after = site.kernel.code, site.keys, self.after
        if not (targets := site.among(shadows.useful) & after & code.writes):
            return None
        new = frozenset([part for part, _ in site.sizes if not shadows.has(keys[part])])
        question = Question(after, targets, self.before & targets, site.sizes, new, site.distinct)
        return _Task(code.adjoint(question), [keys[x] for x in code.useful(targets) & after])


class _Task(NamedTuple):
    answers: Callable[[Numbers], Answer]
    useful: list[Key]  # what the target depends on, once the adjoint has run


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
        varied |= flow.changed
        return functools.partial(self._backward, flow)

    def _backward(self, flow: _Flow, shadows: Shadows, data: LaunchData) -> None:
        site = self.site
        if task := flow.task(site, shadows):
            answer = site.ask(task.answers, self.values)
            self._run(answer.plan, shadows, data)
            shadows.useful.update(task.useful)
            for part in answer.erased:
                shadows.drop(site.keys[part])
        for key in flow.dropped:
            shadows.drop(key)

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
