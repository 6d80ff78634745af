"""Saves the state of a lowering, so that some code can be lowered again in another way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from cubepy.errors import CompileError
from cubepy.frontend.core.context import Context, Environment, Path
from cubepy.frontend.core.values import Record, Scalar, contained_values
from cubepy.ir.nodes import clock
from cubepy.lang.types import Vector

_NUMBERS = frozenset([Scalar, int, float])


class Checkpoint:
    """The state of the lowering, to go back to."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self.time = ctx, clock()
        self.attributes, self.builder = vars(ctx).copy(), ctx.b.checkpoint()
        self.env, self.flag = ctx.env.copy(), ctx.paths["next"].flag
        self.iterators, self.writes = ctx.iterators.copy(), len(ctx.writes)
        self.lists = {record: record.initial for record in _lists(self.env)}

    @property
    def can_restore(self) -> bool:
        """False once an older Python iterator has advanced, which nothing can undo."""
        return all(self.ctx.iterators[key] is state for key, state in self.iterators.items())

    def attempt(self, step: Callable[[], Any], otherwise: Any = None) -> Any:
        """What `step` gives. If it cannot be lowered, this goes back, and gives `otherwise`."""
        with contextlib.suppress(CompileError):
            result = step()
            if self.ctx.deferred_errors == self.attributes["deferred_errors"]:
                return result
        self.restore()
        return otherwise

    def restore(self) -> None:
        ctx = self.ctx
        if not self.can_restore:
            raise ctx.error(
                "a narrow sum cannot start from a literal in a step that advances an iterator",
                "give the sum a type, as in total = f32(0), or make the iterator a tuple",
            )
        # Work that is rolled back still counts towards the size limit, which bounds the retries.
        vars(ctx).update(self.attributes, steps=ctx.steps, size_limit=ctx.size_limit)
        ctx.b.roll_back(self.builder)
        del ctx.writes[self.writes :]
        ctx.paths = {"next": Path(self.flag, self.env.copy())}
        for record, items in self.lists.items():
            record.initial = items


def _lists(env: Environment) -> Iterator[Record]:
    """The lists that variables can reach. A checkpoint saves them, as `env` lacks their lengths."""
    pending, seen = [b.value for b in env.values() if type(b.value) not in _NUMBERS], set()
    for value in pending:
        if isinstance(value, Record) and value.cls is not Vector and value not in seen:
            seen.add(value)
            pending += () if _NUMBERS.issuperset(map(type, value.initial)) else value.initial
            if value.cls is list:
                yield value
        else:
            pending += contained_values(value)
