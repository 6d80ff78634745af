"""The few things that each kind of client does its own way.

Methods that start work do so at once, on the current queue. The callers have ordered it.
"""

from __future__ import annotations

import abc
import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from cubepy.codegen.abi import Program
from cubepy.ir.facts import Triple
from cubepy.ir.reports import STATUS_WORDS
from cubepy.runtime.attributes import Attributes
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.memory import Block, Memory

if TYPE_CHECKING:
    from cubepy.runtime.queues import Purpose, Queue
    from cubepy.runtime.tensor import Tensor

# Takes the count for the device, then a tensor or number for each of the plan's parameters, less
# cubepy's own buffers.
Launch = Callable[..., None]


class Call(NamedTuple):
    """Python expressions for what a launch passes."""

    tensors: list[str]
    numbers: list[str]
    attributes: bool  # `launcher._attributes` may ask for something


class LaunchCode(NamedTuple):
    """Python statements that start a program. They see `launcher`, `queue`, and count `x, y, z`."""

    lines: list[str]
    names: dict[str, Any]
    # Refuses a count and attributes that this program cannot be launched with.
    admit: Callable[[Triple, Attributes], None] | None = None
    function: Any = None  # the client's own object for the program


class Backend(abc.ABC):
    _in_order: ClassVar[bool] = True  # the device does all work in the order that it is given
    _reports_to_host: ClassVar[bool] = True  # kernels write their fault into `queue.report`
    _blocks_free_themselves: ClassVar[bool] = False  # once nothing refers to them
    _upload_unit: ClassVar[int] = 1  # to which `_upload` needs its start and size aligned
    _attributes: ClassVar[frozenset[str]] = frozenset()  # of cluster_dim, cooperative, raw

    @abc.abstractmethod
    def _new_block(self, size: int) -> Block:
        """Raises `OutOfMemoryError` if there is no room."""

    def _free_blocks(self, blocks: Sequence[Block]) -> None:
        """Work on them may still be running."""
        return

    @abc.abstractmethod
    def _upload(self, memory: Memory, start: int, data: NDArray) -> None:
        """Writes bytes. `data` may change once it returns."""

    @abc.abstractmethod
    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        """Waits for the queue, and gives the bytes that each tensor spans."""

    @abc.abstractmethod
    def _clear(self, memory: Memory) -> None: ...

    def _load(self, program: Program) -> Launch:
        """The plain way to run programs. A client gives this or `_launch_code`."""
        raise NotImplementedError

    def _launch_code(self, program: Program, call: Call) -> LaunchCode:
        values = ", ".join(["(x, y, z)", *call.tensors, *call.numbers])
        return LaunchCode([f"launch({values})"], {"launch": self._load(program)})

    def _open_queue(self, priority: int) -> Any:
        """The device's own stream, if it has such."""
        return None

    def _new_report(self) -> ctypes.Array[ctypes.c_uint32]:
        return (ctypes.c_uint32 * STATUS_WORDS)()

    def _mark(self, purpose: Purpose) -> Any:
        """Something that stands for the queue's work so far."""
        return time.perf_counter()

    def _timed(self, work: Callable[[], object]) -> tuple[Any, Any]:
        """Marks before and after a launch, with the least of the host's time between them."""
        start = self._mark("time")
        work()
        return start, self._mark("time")

    def _is_capturing(self, queue: Queue) -> bool:
        """Whether another library is recording the queue's work into a graph, so that none runs."""
        return False

    def _passed(self, mark: Any) -> bool:
        return True

    def _wait_for(self, mark: Any) -> None:
        return

    def _elapsed(self, first: Any, second: Any) -> float:
        return float(second - first)

    def _follow(self, queue: Queue, mark: Any) -> None:
        """Makes the queue wait for a mark. Only a device that is not `_in_order` is asked to."""
        raise NotImplementedError

    def _is_idle(self, queue: Queue) -> bool:
        """Whether the host may now read what the queue's work has written."""
        return True

    def _release_backlogs(self) -> bool:
        """Gives the device all work that the host holds back, if it can do the waiting itself."""
        return False

    def _setting_up(self) -> AbstractContextManager[None]:
        """Around allocations and waits of cubepy's own that a first launch needs."""
        return nullcontext()

    def _require(self, feature: str) -> None:
        """Raises `FeatureNotSupported` if the driver is too old for it."""
        return

    def _reach(self, tensor: Tensor[Any]) -> tuple[int, int]:
        """The addresses within which another argument counts as overlapping."""
        return tensor._first, tensor._last

    def _offset(self, tensor: Tensor[Any]) -> int:
        """Bytes from the start of the tensor's binding to its first item."""
        return 0

    def _data_ptr(self, tensor: Tensor[Any]) -> int:
        return tensor._address

    def _borrow(self, array: NDArray) -> Memory | None:
        """A NumPy array's own memory, if kernels can use it."""
        return None
