"""Finds the changes that Python would show to the host, but that a kernel makes only to a copy.

    def step(s: State, x: Array[vec3]):
        s.total += 1.0      # `s` was passed by value
        q = x[1]
        q *= 2.0            # a new vector, where NumPy would change `x`

Both are fine if the kernel goes on to use the result. So this follows reaching definitions: a graph
says which bindings flow into which, and a change is lost if no read can be reached from it.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from cubepy.errors import CompileError, Location
from cubepy.frontend.core.values import Record
from cubepy.ir.nodes import clock

if TYPE_CHECKING:
    from cubepy.frontend.core.context import Binding, Key

# A binding, by the time that it was made; or a variable's place among the results of a region.
Definition = Hashable

_BY_VALUE = (
    "this changes an argument that was passed by value, and the kernel never reads the change",
    "the host sees only what is stored in an array: keep it in one, as in total[0] += v",
)
_NEW_VECTOR = (
    "this makes a new vector that is never read, and leaves the one that it came from as it was",
    "update the item in its array, as in x[i] *= 2, or store the result there",
)


class Change(NamedTuple):
    """An assignment that is lost unless the kernel reads it."""

    key: Key
    made: int
    is_update: bool = False  # of a vector, as in `v += w`; else of an argument's field


@dataclass
class Statement:
    """One lowering of a statement in the kernel's own body. Unrolling makes several."""

    node: ast.stmt
    location: Location | None
    reads: list[tuple[Key, Binding | None]] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)


class Changes:
    """The def-use graph of one kernel's bindings, and the changes to look up in it."""

    def __init__(self) -> None:
        self.kernel: FunctionType | None = None
        self.arguments: set[Record] = set()
        self.statement: Statement | None = None
        self.last_read: dict[Key, int] = {}
        self._sources: dict[Definition, list[Definition]] = defaultdict(list)
        self._read: set[Definition] = set()
        self._read_keys: set[Key] = set()
        self._from_outside: set[Definition] = set()
        self._copies: dict[ast.stmt, list[Statement]] = defaultdict(list)

    def enter(self, kernel: FunctionType, arguments: Iterable[Any]) -> None:
        self.kernel, pending = kernel, list(arguments)
        for value in pending:
            if isinstance(value, Record):
                self.arguments.add(value)
                pending += value.initial
            elif isinstance(value, tuple):
                pending += value

    def is_from_outside(self, value: Any) -> bool:
        if not isinstance(value, Record):
            return False
        return bool(value.source or value.frozen) or value in self.arguments

    def note_derived(self, binding: Binding, origin: Record) -> None:
        """Records that the binding holds `origin`, or the result of updating that in place."""
        if self.is_from_outside(origin):
            self._from_outside.add(binding.made)

    def note_flow(self, source: Definition, target: Definition) -> None:
        self._sources[target].append(source)

    def note_read(self, key: Key, binding: Binding | None) -> None:
        self.last_read[key] = clock()
        if self.statement:
            self.statement.reads.append((key, binding))
        else:
            self._count_read(key, binding)

    def _count_read(self, key: Key, binding: Binding | None) -> None:
        self._read_keys.add(key)
        if binding:
            self._read.add(binding.made)

    def add(self, statement: Statement, does_more: bool) -> None:
        """Records a lowered statement. `does_more` says that it has other effects too.

        If it has none, as in `s.n += 1`, the old `s.n` counts as read only if the new one is.
        """
        changed = {change.key for change in statement.changes}
        for key, binding in statement.reads:
            if does_more or key not in changed:
                self._count_read(key, binding)
            if binding and key in changed:
                for change in statement.changes:
                    self.note_flow(binding.made, change.made)
        if statement.changes:
            self._copies[statement.node].append(statement)

    def refuse_unread(self) -> None:
        if not self._copies:
            return
        targets: dict[Definition, list[Definition]] = defaultdict(list)
        for target, sources in self._sources.items():
            for source in sources:
                targets[source].append(target)
        read, outside = (
            _reachable(self._read, self._sources),
            _reachable(self._from_outside, targets),
        )
        for node, copies in self._copies.items():
            changes = [change for copy in copies for change in copy.changes]
            if any(change.made in read for change in changes):
                continue
            for key, made, is_update in changes:
                if is_update and made in outside:
                    raise CompileError(_NEW_VECTOR[0], copies[0].location, _NEW_VECTOR[1])
                # The last `rng.advance()` is right if the generator's state is used at all.
                if not is_update and not (isinstance(node, ast.Expr) and key in self._read_keys):
                    raise CompileError(_BY_VALUE[0], copies[0].location, _BY_VALUE[1])


def _reachable(
    starts: Iterable[Definition], edges: Mapping[Definition, list[Definition]]
) -> set[Definition]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
