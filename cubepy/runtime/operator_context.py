"""What changes for cubepy's work while it runs inside another library's operator."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.conversions import NDArray
    from cubepy.runtime.memory import Memory
    from cubepy.runtime.queues import Queue
    from cubepy.runtime.tensor import Tensor


class OperatorContext(Protocol):
    client: Client  # the default one

    def skips_launch(self) -> bool:
        """Each launch asks. In a rehearsal the library wants only the results' shapes."""

    def import_array(self, x: Any) -> Tensor[Any] | NDArray:
        """A view of one of the library's arrays."""

    def view(self, x: Any, queue: Queue) -> Tensor[Any] | None:
        """A quicker one that owns nothing, if a launch on that queue can use it as it lies."""

    def allocate(self, size: int, queue: Queue) -> Memory | None:
        """The library's own memory, if work on that queue needs it."""

    def concrete(self, size: Any) -> Any:
        """A number to stand for a size that may be symbolic."""


current: ContextVar[OperatorContext | None] = ContextVar("embedding", default=None)


def is_tracing() -> bool:
    return (outer := current.get()) is not None and outer.skips_launch()


def concrete(size: Any) -> Any:
    return size if (outer := current.get()) is None else outer.concrete(size)
