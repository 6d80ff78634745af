"""Stream memory operations, given to the driver as late as is safe.

While a stream waits on the device, loading a kernel blocks, and other streams can be stuck
behind it in a hardware queue. Either would hang a program that has yet to write the value. So a
wait, with the work after it, stays on the host until something that can end it is on its way.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from cubepy.errors import FeatureNotSupported
from cubepy.runtime.queues import Queue, advance
from cubepy.runtime.streams import COMPARISONS, FLUSH, MemoryOperation

if TYPE_CHECKING:
    from cubepy.runtime.cuda.client import CudaClient


def submit_batch(client: CudaClient, queue: Queue, batch: list[MemoryOperation]) -> None:
    flushes = any(operation.flags & FLUSH for operation in batch)
    if flushes and not client._context.attribute("CAN_FLUSH_REMOTE_WRITES"):
        raise FeatureNotSupported(
            f"{client.name} cannot flush remote writes", "CU_STREAM_WAIT_VALUE_FLUSH"
        )
    # The batch is cut before each wait, so that the host can hold it there.
    starts = [n for n, operation in enumerate(batch) if operation.comparison or not n]
    for start, end in zip(starts, [*starts[1:], len(batch)], strict=True):
        if batch[start].comparison:
            queue.hold_until(functools.partial(_may_end, client, queue, batch[start]))
        queue.submit(functools.partial(_issue, client, queue, batch[start:end]))
    advance(client)


def _may_end(client: CudaClient, queue: Queue, wait: MemoryOperation) -> bool:
    """Whether the wait should go to the driver now. docs/cuda.md lists the cases."""
    memory = wait.cell._memory
    if client._releasers or memory.foreign:
        return True
    if memory.signal is not None and not client._passed(memory.signal):
        return True
    posted = (memory.posted or {}).get(wait.cell._address)
    if posted is not None and wait.is_met(posted):
        return True
    # The value means nothing until the work from before the first batch is done.
    settled = all(epoch.issued and client._passed(epoch.mark) for epoch in memory.uses())
    return (settled or client._is_idle(queue)) and wait.is_met(client._internal.run(wait.read))


def _issue(client: CudaClient, queue: Queue, operations: list[MemoryOperation]) -> None:
    cu, entries = client._cu, []
    for operation in operations:
        entry, waits = cu.CUstreamBatchMemOpParams(), operation.comparison is not None
        fields = entry.waitValue if waits else entry.writeValue
        kind = f"{'WAIT' if waits else 'WRITE'}_VALUE_{8 * operation.cell.dtype.itemsize}"
        fields.operation = getattr(cu.CUstreamBatchMemOpType, f"CU_STREAM_MEM_OP_{kind}")
        fields.address, fields.value64 = operation.cell._address, operation.bits
        # Drivers now refuse the flag that lets a write skip its barrier, which is only a hint.
        fields.flags = operation.flags & FLUSH | COMPARISONS.index(operation.comparison or ">=")
        entries.append(entry)
    arguments = (queue.handle.address, len(entries), entries, 0)
    if any(operation.comparison for operation in operations):
        queue.note_device_wait()
    client._call("start memory operations", cu.cuStreamBatchMemOp, *arguments)
    for operation in operations:
        memory = operation.cell._memory
        if not operation.comparison:
            memory.posted = (memory.posted or {}) | {operation.cell._address: operation.bits}
