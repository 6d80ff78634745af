"""Work that is recorded once and replayed, with loops and branches that kernels decide."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import Token
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, FeatureNotSupported, LaunchError
from cubepy.lang.structs import struct
from cubepy.lang.types import Array, u32
from cubepy.runtime import recording, waiting, watching
from cubepy.runtime.memory import Memory
from cubepy.runtime.queues import NEVER, Queue, Work
from cubepy.runtime.tensor import Tensor

if TYPE_CHECKING:
    from cubepy.runtime.client import Client


@struct
class Conditional:
    """What decides a graph's `while_` or `if_`. A kernel takes one as `h: Conditional`."""

    _cell: Array[u32]

    def set(self, value: Any) -> None:
        """In a kernel: the loop goes on, or the branch is taken, unless `value` is zero."""
        self._cell[0] = u32(value != 0)


class Branch(NamedTuple):
    """A recorded `while_` if it loops, else an `if_`. The cell holds its condition."""

    loops: bool
    cell: Tensor[Any]
    body: list[Node]


Node = Work | Branch


class Replay(Protocol):
    handle: int | None

    def __call__(self) -> None:
        """Starts the graph on the current queue."""


class _Recorder(Queue):
    """Stands in for the current queue, and keeps the work that it is given."""

    recording = True

    def __init__(self, client: Client) -> None:
        super().__init__(client, None)
        self.ready = NEVER
        self.nodes: list[Node] = []
        self.reads: dict[Memory, None] = {}
        self.writes: dict[Memory, None] = {}
        self.open = True

    def submit(
        self, work: Work | None, reads: Sequence[Memory] = (), writes: Sequence[Memory] = ()
    ) -> None:
        if not self.open:
            raise LaunchError("this task began inside `with client.graph()`, which has now ended")
        self.reads.update(dict.fromkeys(reads))
        self.writes.update(dict.fromkeys(writes))
        if work is not None:
            self.nodes.append(work)


class Graph:
    """Within `with client.graph() as g:`, launches and copies are recorded and do not run.

    It keeps its tensors alive, and scalars keep the values that they were recorded with.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        self._recorder: _Recorder | None = None
        self._token: Token[Queue] | None = None
        self._replay: Replay | None = None
        self._defaults: list[tuple[Conditional, int]] = []
        self._hidden = ExitStack()

    def __enter__(self) -> Graph:
        if self._recorder is not None:
            raise LaunchError("a graph is recorded once: make another with client.graph()")
        self.client._require_alive()
        self.client._current.get().refuse_while_recording("the recording of another graph")
        self._recorder = _Recorder(self.client)
        self._token = self.client._current.set(self._recorder)
        self._hidden.enter_context(recording.paused())  # nothing runs, so a tape outside sees none
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        recorder, token = self._recorder, self._token
        assert recorder and token
        try:
            # Each replay begins by setting the conditions to their defaults.
            body, recorder.nodes = recorder.nodes, []
            for handle, default in self._defaults:
                self.client._fill(_cell(handle), np.array(default, np.uint32))
            recorder.nodes += body
        finally:
            self.client._current.reset(token)
            self._token, recorder.open = None, False
            self._hidden.close()
        nodes, self._reads, self._writes = recorder.nodes, [*recorder.reads], [*recorder.writes]
        self._nodes = nodes  # keeps the code and the tensors alive
        recorder.nodes, recorder.reads, recorder.writes = [], {}, {}
        if kind is None:
            self._replay = self.client._instantiate(nodes)

    def _recording(self, what: str) -> _Recorder:
        if self._recorder is None or self.client._current.get() is not self._recorder:
            raise LaunchError(f"{what} belongs inside the graph's own `with` block")
        return self._recorder

    def conditional_handle(self, default: int = 1) -> Conditional:
        """A condition that is `default` at the start of each replay, until a kernel sets it."""
        self._recording("conditional_handle()")
        try:
            value = int(operator.index(default) != 0)
        except TypeError:
            raise ArgumentTypeError(f"default must be an int or a bool, not {default!r}") from None
        self.client._require("conditional graphs")
        cell: Any = self.client.empty(1, np.uint32)
        self._defaults.append((handle := Conditional(cell), value))
        return handle

    def while_(self, handle: Conditional) -> AbstractContextManager[None]:
        """What the block records repeats while the condition holds, or until a kernel faults."""
        return self._branch(handle, "while_()", True)

    def if_(self, handle: Conditional) -> AbstractContextManager[None]:
        """What the block records runs if the condition holds."""
        return self._branch(handle, "if_()", False)

    @contextmanager
    def _branch(self, handle: Conditional, what: str, loops: bool) -> Iterator[None]:
        recorder = self._recording(what)
        if recording.current():
            raise LaunchError(f"a tape cannot record a graph's {what}: put the tape inside it")
        if not isinstance(handle, Conditional):
            raise ArgumentTypeError(f"{what} needs a conditional handle, not {handle!r}")
        if not any(handle is own for own, _ in self._defaults):
            raise ArgumentValueError(f"{what} is given a handle of another graph")
        cell, outer, written = _cell(handle), recorder.nodes, recorder.writes
        recorder.nodes, recorder.writes = [], {}
        try:
            yield
            if loops and cell._memory not in recorder.writes:
                raise LaunchError("no kernel in this while_() sets its handle, so it cannot end")
            outer.append(Branch(loops, cell, recorder.nodes))
        finally:
            recorder.nodes, recorder.writes = outer, written | recorder.writes

    def _finished(self) -> Replay:
        if self._replay is None:
            raise LaunchError("this graph has not been recorded to the end of its `with` block")
        return self._replay

    def replay(self) -> None:
        """Starts the recorded work on the current stream."""
        replay, queue = self._finished(), self.client._current.get()
        queue.refuse_while_recording("the replay of another graph")
        if queue.report[waiting.FAULT]:
            waiting.raise_known_fault(queue)
        if recording.recorders and recording.is_listening():
            reads, writes = (
                [(self.client, x) for x in each] for each in (self._reads, self._writes)
            )
            what = "the replay of a graph, which a tape cannot look into"
            recording.submit(recording.Opaque(what, reads + writes, writes, self.replay))
            return
        work = watching.watched(queue, watching.Launched("(graph)"), replay)
        queue.submit(work, self._reads, self._writes)

    @property
    def handle(self) -> int:
        """The `CUgraph`, for other libraries."""
        if (handle := self._finished().handle) is None:
            raise FeatureNotSupported(f"the graphs of {self.client.name} have no handle", "handle")
        return handle


def _cell(handle: Conditional) -> Tensor[Any]:
    cell: Any = handle._cell
    assert isinstance(cell, Tensor)
    return cell


class HostReplay:
    """For a device that has no graphs: the host starts each node, and reads each condition."""

    handle: int | None = None

    def __init__(self, client: Client, nodes: list[Node]) -> None:
        self.client, self.nodes = client, nodes

    def __call__(self) -> None:
        self._run(self.nodes)

    def _run(self, nodes: list[Node]) -> None:
        for node in nodes:
            if not isinstance(node, Branch):
                node()
                continue
            while self._holds(node.cell):
                self._run(node.body)
                if not node.loops:
                    break

    def _holds(self, cell: Tensor[Any]) -> bool:
        """Waits, and says whether the condition is set and no kernel has faulted."""
        queue = self.client._current.get()
        status = [queue.buffers["status"]] if "status" in queue.buffers else []
        condition, *faults = self.client._download([cell, *status])
        faulted = queue.report[waiting.FAULT] or any(fault.any() for fault in faults)
        return bool(condition.any()) and not faulted
