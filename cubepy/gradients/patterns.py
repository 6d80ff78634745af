"""What the passes over a tape need to know of a launch, whichever tensors it has.

Launches of one kernel share a `Pattern` if their tensors have the same sizes, and share storages in
the same way. So a simulation that has new tensors for each step works this out only once.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.autodiff.accesses import ByNumbers
from cubepy.autodiff.adjoint import Answer, Differentiable, Parts, Question
from cubepy.autodiff.derived import Part

Flags = tuple[bool, ...]  # one for each of the kernel's parts


class Task(NamedTuple):
    answers: ByNumbers[Answer]
    useful: Parts  # what the target depends on, once the adjoint has run


class Pattern:
    def __init__(
        self,
        code: Differentiable,
        parts: Sequence[Part],
        groups: tuple[int, ...],
        sizes: tuple[int | None, ...],
        distinct: tuple[int, ...],
    ) -> None:
        """Parts with the same number in `groups` share a shadow. One that fills it has a size."""
        self.code, self.parts, self.groups = code, parts, dict(zip(parts, groups, strict=True))
        facts = zip(parts, groups, sizes, strict=True)
        self.sizes = tuple((x, n) for x, g, n in facts if n is not None and groups.count(g) == 1)
        self.distinct = frozenset(distinct)
        self._flows: dict[Flags, Flow | None] = {}

    def among(self, flags: Flags) -> Parts:
        return frozenset(itertools.compress(self.parts, flags))

    def flow(self, is_varied: Flags) -> Flow | None:
        """None if the launch writes nothing that depends on what is varied."""
        if is_varied not in self._flows:
            changed = self.code.varied(before := self.among(is_varied))
            self._flows[is_varied] = Flow(self, before, changed) if changed else None
        return self._flows[is_varied]


class Flow:
    """A pattern, with what is varied before its launch and after it."""

    def __init__(self, pattern: Pattern, before: Parts, changed: Parts) -> None:
        groups = {pattern.groups[part] for part in changed}
        self.pattern, self.before, self.changed = pattern, before, changed
        self.after = before | {part for part in pattern.parts if pattern.groups[part] in groups}
        self.dropped = self.after - before
        self._tasks: dict[tuple[Flags, Flags], Task | None] = {}

    def task(self, state: tuple[Flags, Flags]) -> Task | None:
        """For which parts are useful, and which have a shadow. None if no adjoint need run."""
        if state not in self._tasks:
            self._tasks[state] = self._new_task(*map(self.pattern.among, state))
        return self._tasks[state]

    def _new_task(self, useful: Parts, shadowed: Parts) -> Task | None:
        pattern, code, after = self.pattern, self.pattern.code, self.after
        if not (targets := useful & after & code.writes):
            return None
        new = frozenset([part for part, _ in pattern.sizes if part not in shadowed])
        stale = self.before & targets
        question = Question(after, targets, stale, pattern.sizes, new, pattern.distinct)
        return Task(code.adjoint(question), code.useful(targets) & after)
