"""What changes for cubepy while it runs inside another library's operator, such as torch's.

There the default client is that of the operator's tensors, memory comes from the library's
allocator, and launches are skipped while the library only traces the operator for its shapes.
`cubepy.torch` implements this protocol; the runtime and the launch path only consult it.
"""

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
    client: Client  # what `cubepy.client()` gives

    def skips_launch(self) -> bool:
        """Whether the library is only tracing. Each launch on its arrays asks."""

    def import_array(self, x: Any) -> Tensor[Any] | NDArray:
        """A view of one of the library's arrays."""

    def view(self, x: Any, queue: Queue) -> Tensor[Any] | None:
        """A cached view that does not keep `x` alive, if that is safe for a launch on the queue."""

    def allocate(self, size: int, queue: Queue) -> Memory | None:
        """Memory from the library's allocator, or None to use cubepy's pool."""

    def concrete(self, size: Any) -> Any:
        """A number to stand for a size that may be symbolic."""


current: ContextVar[OperatorContext | None] = ContextVar("operator context", default=None)


def is_tracing() -> bool:
    return (outer := current.get()) is not None and outer.skips_launch()


def concrete(size: Any) -> Any:
    return size if (outer := current.get()) is None else outer.concrete(size)
