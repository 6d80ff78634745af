"""Lets tapes see launches and copies, at no cost to a launch while there is none.

`cubepy.gradients` implements `Recorder`. A recorder is *current* in the context that began it, and
there it runs each step itself. It is only told of the steps of other threads.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from cubepy.runtime import watching
from cubepy.support.interrupts import with_value

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.memory import Memory
    from cubepy.runtime.tensor import Tensor

T = TypeVar("T")


class Launch(NamedTuple):
    name: str
    origin: Any  # the request that its code was compiled for; None if it came compiled
    launcher: Any
    values: Sequence[Any]  # its run-time arguments, flattened
    reads: Sequence[Tensor[Any]]
    writes: Sequence[Tensor[Any]]
    run: Callable[[], Any]


class Copy(NamedTuple):
    destination: Tensor[Any] | None  # None if `run` makes it, and returns it
    source: Any  # a tensor, or data on the host
    run: Callable[[], Any]
    is_done: bool = False  # a launch has already uploaded an array that is its argument
    is_constant: bool = False  # no gradient flows through it


class Opaque(NamedTuple):
    """Work that has no derivative. It may touch any part of its allocations."""

    what: str
    reads: Sequence[tuple[Client, Memory]]
    writes: Sequence[tuple[Client, Memory]]
    run: Callable[[], Any]


Step = Launch | Copy | Opaque


class Recorder(watching.Watcher):
    observes = False
    keeps_arrays = False  # it goes on reading other libraries' arrays after their launches
    outer: Recorder | None = None  # the one that was current when it began

    def record(self, step: Any) -> Any:
        """Runs the step, and returns what that does."""
        raise NotImplementedError

    def overhear(self, step: Any) -> None:
        """A step is about to run where this recorder is not current."""

    def claims(self, step: Any) -> bool:
        """Whether it should record this step, for which no recorder is current."""
        return False

    def exposing(self, tensor: Tensor[Any]) -> None:
        """Another library is about to get the tensor's memory."""

    def copying_out(self, tensor: Tensor[Any]) -> None:
        """The user is about to get the tensor's items as an array."""
        self.reading(tensor)

    def reading(self, tensor: Tensor[Any]) -> None:
        """The same, or as Python's numbers."""

    def reading_addresses(self, first: int, last: int, how: str) -> None:
        """A read of another library's memory. `how` begins a message: "torch computes with"."""

    def chain(self) -> list[Recorder]:
        """It and those around it, which record the same steps."""
        return [self, *(self.outer.chain() if self.outer else ())]


recorders: list[Recorder] = []  # all that are open, in any thread
_holds = Counter[Recorder]()
_blocks: dict[Recorder, ExitStack] = {}
_PAUSED = Recorder()
_current: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def current() -> Recorder | None:
    """A task may outlive the recorder that it began under."""
    recorder = _current.get()
    while recorder and recorder not in recorders:
        recorder = recorder.outer
    return recorder


def is_listening() -> bool:
    """Whether a step here and now must go through `submit`. Test `recorders` first, for speed."""
    return _current.get() is not _PAUSED and not watching.is_preparing()


def submit(step: Any) -> Any:
    """Runs the step, and shows it to every recorder."""
    own, context = current(), copy_context()
    context.run(_current.set, _PAUSED)  # as `unseen` does, in fewer calls
    return context.run(_show, step, own)


def _show(step: Any, own: Recorder | None) -> Any:
    if own and len(recorders) <= 1:
        return own.record(step)
    everyone = recorders.copy()
    own = own or next((recorder for recorder in everyone if recorder.claims(step)), None)
    others = [recorder for recorder in everyone if not (own and recorder in own.chain())]
    for recorder in others:
        recorder.overhear(step)
    result = own.record(step) if own else step.run()
    if isinstance(step, Copy) and step.destination is None:
        for recorder in others:
            recorder.overhear(step._replace(destination=result))
    return result


def unseen(work: Callable[[], T]) -> T:
    """As `with paused()`, but Ctrl-C cannot leave it paused, which would hide later launches."""
    return with_value(_current, _PAUSED, work)


def notice(tensor: Tensor[Any]) -> bool:
    """Call it before a step. It returns True if that has opened a recorder."""
    memory = tensor._memory
    return memory.notice is not None and memory.notice(memory)


def expose(tensor: Tensor[Any]) -> None:
    """From now on, the tensor's memory may change with no word to cubepy."""
    notice(tensor)
    if recorders and is_listening():
        for recorder in recorders.copy():
            unseen(functools.partial(recorder.exposing, tensor))
    tensor._memory.expose()


def _told() -> list[Recorder]:
    return recorders.copy() if recorders and is_listening() else []


def copy_out(tensor: Tensor[Any]) -> None:
    notice(tensor)
    for recorder in _told():
        recorder.copying_out(tensor)


def read(tensor: Tensor[Any]) -> None:
    for recorder in _told():
        recorder.reading(tensor)


def read_addresses(first: int, last: int, how: str) -> None:
    for recorder in _told():
        recorder.reading_addresses(first, last, how)


@contextmanager
def paused() -> Iterator[None]:
    with making_current(_PAUSED):
        yield


@contextmanager
def making_current(recorder: Recorder | None) -> Iterator[None]:
    token = _current.set(recorder)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def listening(recorder: Recorder) -> Iterator[None]:
    """Within the block, launches take the path that tells recorders of them."""
    recorders.append(recorder)
    try:
        with watching.watch(recorder):
            yield
    finally:
        recorders.remove(recorder)


def listen_while(recorder: Recorder, thing: object) -> None:
    """The same, for as long as `thing` lives."""
    block = ExitStack()
    if not _holds[recorder]:
        block.enter_context(listening(recorder))
        _blocks[recorder] = block
    _holds[recorder] += 1
    weakref.finalize(thing, _let_go, recorder).atexit = False


def _let_go(recorder: Recorder) -> None:
    _holds[recorder] -= 1
    if not _holds[recorder]:
        _blocks.pop(recorder).close()
