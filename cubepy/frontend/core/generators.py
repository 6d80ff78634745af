"""Generators are inlined: the code that consumes the items is lowered at each `yield`.

    def evens(n):
        for k in range(n):                          for k in range(n):
            if k % 2 == 0:                              if k % 2 == 0:
                yield k                     ->              total += k
    for j in evens(n):
        total += j

So a generator is never suspended, and has no state but ordinary variables. The price is that one
consumer must take all the items that are ever taken.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubepy.errors import CompileError
from cubepy.frontend.core import limits
from cubepy.frontend.core.context import Context, Frame
from cubepy.frontend.core.values import Consumer, Generator
from cubepy.ir.nodes import TRUE, clock

MADE_IN_PLACE = "make it where it is used"


def make(ctx: Context, frame: Frame, produce: Callable[[Consumer], None]) -> Generator:
    """A generator whose code runs in `frame`. `produce` lowers it, for a given consumer."""

    def run(consumer: Consumer) -> None:
        if generator in ctx.walked or generator.loop_depth < ctx.loop_depth:
            raise walked_again(ctx)
        if ctx.b.recalled(("generator", generator)) is None:
            raise ctx.error("this generator was made inside a branch or loop", MADE_IN_PLACE)
        ctx.walked |= {generator}
        outside = ctx.frame, ctx.call_depth, ctx.b.location
        # The consumer's `break` and `return` are renamed, to pass the generator's own loops.
        mark = f"consumer {clock()}: "

        def take(item: Any) -> None:
            inside = ctx.frame, ctx.call_depth, ctx.b.location
            ctx.frame, ctx.call_depth, ctx.b.location = outside
            consumer.take(item)
            ctx.frame, ctx.call_depth, ctx.b.location = inside
            for kind in ctx.paths.keys() - {"next"}:
                _forget_locals(ctx, frame, kind)
            ctx.paths = {k if k == "next" else mark + k: path for k, path in ctx.paths.items()}

        ctx.frame, frame.consumer = frame, consumer._replace(take=take)
        produce(frame.consumer)
        ctx.frame, ctx.call_depth, ctx.b.location = outside
        if "next" in ctx.paths:
            _forget_locals(ctx, frame, "next")
        ctx.paths = {kind.removeprefix(mark): path for kind, path in ctx.paths.items()}

    generator = Generator(run, ctx.loop_depth)
    ctx.b.remember(("generator", generator), TRUE)
    return generator


def _forget_locals(ctx: Context, frame: Frame, kind: str) -> None:
    for name in () if frame.captured else frame.locals:
        ctx.paths[kind].env.pop((frame, name), None)


def walked_again(ctx: Context) -> CompileError:
    return ctx.error("an iterator can be walked only once", MADE_IN_PLACE)


def collect(ctx: Context, generator: Generator, what: str) -> list[Any]:
    """All the items, of which there must be a comptime number. An error calls the whole `what`."""
    items: list[Any] = []
    region, count = ctx.b.region, (object(), "the length")
    ctx.bind(count, 0)  # a variable, so that it goes back with a step that is lowered again

    def take(item: Any) -> None:
        if ctx.b.region is not region:
            raise ctx.error(
                f"the length of {what} must be known at compile time, "
                "but this generator yields in a run-time branch or loop",
                "walk it with a `for` loop",
            )
        items[ctx.env[count].value :] = [item]
        if len(items) > limits.UNROLLED_COPIES:
            raise ctx.error(f"{what} has more items than the limit of {limits.UNROLLED_COPIES}")
        ctx.bind(count, len(items))

    generator.run(Consumer(take, [], unrolled=True, is_counted=True))
    del ctx.env[count]
    return items
