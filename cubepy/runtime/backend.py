"""`Backend`: the few things that each kind of client does in its own way.

Methods that start work do so at once, on the current queue. `Queue.submit` has already ordered it.
The defaults suit a device that has finished its work when the call returns, as the CPU has.
"""

from __future__ import annotations

import abc
import ctypes
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from cubepy.codegen.abi import Program
from cubepy.errors import DeviceError
from cubepy.ir.facts import Triple
from cubepy.ir.reports import STATUS_WORDS
from cubepy.runtime.attributes import Attributes
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.memory import Block, Memory

if TYPE_CHECKING:
    from cubepy.runtime.queues import Purpose, Queue
    from cubepy.runtime.tensor import Tensor

T = TypeVar("T")

# It takes the count for the device, then the plan's tensors, then its numbers.
Launch = Callable[..., None]


class NoDevice(DeviceError):
    """The machine has no device of some kind, as opposed to one that fails to open."""


class Call(NamedTuple):
    """What a launch passes, as Python expressions for the generated launch function."""

    tensors: list[str]
    numbers: list[str]
    attributes: bool  # `launcher._attributes` may ask for something


class LaunchCode(NamedTuple):
    """Python statements that start a program, to go into the generated launch function.

    They can use `launcher`, `queue`, the count of cubes `x, y, z`, and the globals in `names`.
    """

    lines: list[str]
    names: dict[str, Any]
    # Refuses a count and attributes that this program cannot be launched with.
    admit: Callable[[Triple, Attributes], None] | None = None
    function: Any = None  # the client's own object for the program


class Backend(abc.ABC):
    _in_order: ClassVar[bool] = True  # the device does all work in the order that it is given
    _reports_to_host: ClassVar[bool] = True  # kernels write faults straight to `queue.report`
    _blocks_free_themselves: ClassVar[bool] = False  # a block is freed by dropping it
    _has_host_addresses: ClassVar[bool] = True  # its tensors lie in the host's memory
    _upload_unit: ClassVar[int] = 1  # `_upload` needs a start and size that are multiples of it
    _attributes: ClassVar[frozenset[str]] = frozenset()  # the launch attributes that it honours
    _driver = ""  # its name and version

    @abc.abstractmethod
    def _new_block(self, size: int) -> Block:
        """Raises `OutOfMemoryError` if there is no room."""

    def _free_blocks(self, blocks: Sequence[Block]) -> None:
        """Gives blocks back to the device. Work on them may still be running."""
        return

    @abc.abstractmethod
    def _upload(self, memory: Memory, start: int, data: NDArray) -> None:
        """Writes bytes. `data` may change once it returns."""

    @abc.abstractmethod
    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        """Waits for the queue, and gives the bytes that each tensor spans."""

    @abc.abstractmethod
    def _clear(self, memory: Memory) -> None:
        """Sets every byte to zero."""

    def _load(self, program: Program) -> Launch:
        """A function that runs the program. A client defines this, or the faster `_launch_code`."""
        raise NotImplementedError

    def _launch_code(self, program: Program, call: Call) -> LaunchCode:
        values = ", ".join(["(x, y, z)", *call.tensors, *call.numbers])
        return LaunchCode([f"launch({values})"], {"launch": self._load(program)})

    def _open_queue(self, priority: int) -> Any:
        """A new stream of the device's, for `queue.handle`; None if it has no streams."""
        return None

    def _new_report(self) -> ctypes.Array[ctypes.c_uint32]:
        return (ctypes.c_uint32 * STATUS_WORDS)()

    def _mark(self, purpose: Purpose) -> Any:
        """Records a point after the queue's work so far, as a CUDA event does."""
        return time.perf_counter()

    def _timed(self, work: Callable[[], object]) -> tuple[Any, Any]:
        """Starts a launch between two marks, with as little of the host's time as can be."""
        start = self._mark("time")
        work()
        return start, self._mark("time")

    def _is_capturing(self, queue: Queue) -> bool:
        """Whether another library is recording the queue's work into a graph, so that none runs."""
        return False

    def _passed(self, mark: Any) -> bool:
        """Whether the device has reached the mark. It does not wait."""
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
        """Gives the device every backlog, or returns False if it cannot wait for values itself."""
        return False

    def _share_stream(self, queue: Queue) -> None:
        """Another library is about to get the queue's handle."""
        return

    def _outside_capture(self, work: Callable[[], T]) -> T:
        """Does cubepy's own set-up, which must not spoil a graph that torch may be capturing."""
        return work()

    def _check_driver(self) -> None:
        """Raises `DeviceError` if the driver gives wrong results. No kernel has run yet."""
        return

    def _require(self, feature: str) -> None:
        """Raises `FeatureNotSupported` if the driver is too old for it."""
        return

    def _reach(self, tensor: Tensor[Any]) -> tuple[int, int]:
        """The addresses within which another argument counts as overlapping."""
        return tensor._first, tensor._last

    def _offset(self, tensor: Tensor[Any]) -> int:
        """Bytes from the start of the tensor's binding to its first item."""
        return 0

    def _is_addressed(self, tensor: Tensor[Any]) -> bool:
        """Whether it is too large for a binding, so that a kernel must be given its address."""
        return False

    def _data_ptr(self, tensor: Tensor[Any]) -> int:
        return tensor._address

    def _borrow(self, array: NDArray) -> Memory | None:
        """The NumPy array's own memory, or None if kernels cannot use the host's."""
        return None
