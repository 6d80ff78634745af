"""`Tape`. What differentiates is imported only when one is used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, TypeVar

from cubepy.errors import ArgumentTypeError, LaunchError
from cubepy.runtime import recording
from cubepy.runtime.interop import pytorch
from cubepy.runtime.tensor import Tensor
from cubepy.support.untraced import untraced

if TYPE_CHECKING:
    from cubepy.gradients.recorder import TapeRecorder

T = TypeVar("T")


class Tape:
    """Within `with Tape() as tape:`, launches, library calls and copies run and are recorded.

    `tape.gradient` then differentiates them. The tape holds what it has saved until it is dropped.
    """

    def __init__(self) -> None:
        self._recorder: TapeRecorder | None = None
        self._block = ExitStack()

    def __enter__(self) -> Tape:
        from cubepy.gradients import new_arrays
        from cubepy.gradients.host import Host
        from cubepy.gradients.recorder import TapeRecorder

        if self._recorder is not None:
            raise LaunchError("a tape records one block: make another with cubepy.Tape()")
        recorder = self._recorder = TapeRecorder(host=(host := Host()))
        recorder.outer = recording.current()
        self._block.enter_context(recording.listening(recorder))
        self._block.enter_context(recording.making_current(recorder))
        host.marks = {self._block.enter_context(new_arrays.marking())}
        for outer in recorder.chain():
            if isinstance(outer, TapeRecorder) and outer.host:
                outer.host.marks |= host.marks
        self._block.enter_context(pytorch.watching_reads())
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        assert self._recorder
        self._block.close()
        recording.unseen(self._recorder.close)

    @untraced
    def gradient(self, target: Any, sources: Sequence[Any], seed: Any = None) -> list[Tensor[Any]]:
        """The gradient of `target` as the block left it, by what each source held when it began.

        A target of more than one item needs a `seed` of its shape, which weights its items. Each
        result has its source's shape and type. No tensor is changed, so it can be called again.
        """
        from cubepy.gradients.backward import gradient

        if self._recorder is None:
            raise LaunchError("this tape has recorded nothing: use it as `with Tape() as tape:`")
        if not isinstance(sources, list | tuple):
            raise ArgumentTypeError(
                f"sources must be a list of tensors, not {type(sources).__name__}: write [x]"
            )
        # In a copy of the context, so that Ctrl-C cannot leave recording paused.
        return copy_context().run(gradient, self._recorder, target, sources, seed)

    def checkpoint(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls `function(*args)` now, and again in the backward pass, instead of saving for it.

        Only what the function starts from is kept. It must make the same launches both times.
        """
        from cubepy.gradients.checkpoints import checkpoint
        from cubepy.gradients.recorder import TapeRecorder

        current = recording.current()
        chain = [x for x in (current.chain() if current else ()) if isinstance(x, TapeRecorder)]
        # While a checkpoint runs again, a recorder of its own stands in for the tape's.
        own = (x for x in chain if x is self._recorder or x.segments[0].is_checkpoint)
        if (recorder := next(own, None)) is None:
            raise LaunchError("checkpoint() belongs inside the tape's own `with` block")
        return checkpoint(recorder, functools.partial(function, *args, **kwargs))
