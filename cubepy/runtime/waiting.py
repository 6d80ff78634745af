"""Waits for a queue, and passes on what its kernels reported: their output, then their fault.

A fault first lies in the device's status buffer, then in `queue.report`, then in `queue.error`.
It leaves each place only once it is in the next, so an interrupt cannot lose it.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cubepy.errors import CubeError
from cubepy.ir.reports import StatusWord, decode_log
from cubepy.runtime.queues import Queue
from cubepy.support.interrupts import atomically, to_completion

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.conversions import NDArray
    from cubepy.runtime.tensor import Tensor

FAULT = int(StatusWord.FAULT)


def fetch(queue: Queue, tensors: Sequence[Tensor[Any]] = ()) -> list[NDArray]:
    """Waits once for the queue's work, and gives the bytes that each tensor spans."""
    queue.refuse_while_recording("a wait for the device")
    queue.follow_writers([tensor._memory for tensor in tensors])
    if queue.backlog or queue.may_block or queue.private:
        queue.wait_unlocked()
    return fetch_started(queue, tensors)


def fetch_started(queue: Queue, tensors: Sequence[Tensor[Any]] = ()) -> list[NDArray]:
    """The same, but it waits only for work that the device has been given, not for the backlog."""
    client = queue.client
    sources = []  # the queues whose status buffers must come along, to fill their reports
    if not client._reports_to_host:
        sources = [source for source in (queue, *_upstream(queue)) if "status" in source.buffers]
    wanted = [*tensors, *[source.buffers["status"] for source in sources]]
    spans = queue.run(lambda: client._download(wanted))
    for source, span in zip(sources, spans[len(tensors) :], strict=True):
        source.report[:] = span.view(np.uint32).tolist()
    return spans[: len(tensors)]


def report(queue: Queue) -> None:
    """Prints the output and raises the fault of a queue that has just been waited for.

    Those of the queues that it followed come first, since their work did.
    """
    sources = [*_upstream(queue), queue]
    if queue.client._pool.dropped_imports:
        queue.client._pool.release_imports()
    for source in sources:
        if "log" in source.buffers and (source is queue or source.is_idle()):
            source.run(functools.partial(_print_log, source))
    for source in sources:
        if source.error or source.report[FAULT]:
            _raise_error(source, queue)
        queue.upstream.discard(source)


def finish(queue: Queue) -> None:
    fetch(queue)
    report(queue)


def read_together(tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
    """Reads tensors of any clients, with one wait for each. An error says which it was reading."""
    places: dict[Client, list[int]] = {}
    for n, tensor in enumerate(tensors):
        places.setdefault(tensor.client, []).append(n)
    arrays: list[Any] = [None] * len(tensors)
    for client, numbers in places.items():
        try:
            found = client.read(*[tensors[n] for n in numbers])
        except CubeError as error:
            listed = ", ".join(map(str, numbers[:8])) + ", ..." * (len(numbers) > 8)
            which = f"tensor{'s' * (len(numbers) > 1)} {listed} of the transaction"
            error.args = (f"{error}\nwhile reading {which}, on {client.name}", *error.args[1:])
            raise
        for n, array in zip(numbers, found, strict=True):
            arrays[n] = array
    return arrays


def may_have_fault(queue: Queue, worth_a_wait: bool) -> bool:
    """Whether an idle queue could still have a fault to raise. On wgpu only a read can tell."""
    if not queue.client._reports_to_host and "status" in queue.buffers:
        if not worth_a_wait:
            return True
        fetch(queue)
    return bool(queue.error or queue.report[FAULT])


def raise_known_fault(queue: Queue) -> None:
    """For a launch that sees a fault in the report. It must not wait for a queue that is held."""
    if not (queue.may_block or queue.backlog):
        finish(queue)


def hold_fault(queue: Queue, error: Exception) -> None:
    """For a client that runs kernels in Python: keeps a fault until a device's would be raised."""
    queue.error = queue.error or error
    queue.report[FAULT] = 1


def known_error(queue: Queue) -> Exception | None:
    """The queue's error, or the fault in its report. It changes nothing, and does not wait."""
    status = np.array(queue.report, np.uint32)
    if queue.error or not status[FAULT]:
        return queue.error
    messages = queue.client._messages[int(status[StatusWord.PROGRAM])]
    first, second = status[StatusWord.FIRST :].view(np.int64).tolist()
    return messages.faults[int(status[FAULT]) - 1].error(messages.kernel, first, second)


def _upstream(queue: Queue) -> list[Queue]:
    if not queue.upstream:
        return []
    queue.upstream -= {source for source in queue.upstream.copy() if source.private}
    return list(queue.upstream)


def _print_log(queue: Queue) -> None:
    client, log = queue.client, queue.buffers["log"]
    with queue.lock:
        asked, written = client._download([log[:2]])[0].view(np.uint32).tolist()
        if not asked:
            return
        words = client._download([log[: 2 + written]])[0].view(np.uint32)
        unprinted = [decode_log(words, lambda number: client._messages[number].prints)]

        def print_and_reset() -> None:
            client._upload(log._memory, 0, np.zeros(8, np.uint8))
            client._download([])
            if unprinted:
                atomically(unprinted.clear, functools.partial(sys.stdout.write, unprinted[0]))

        to_completion(print_and_reset)


def _raise_error(source: Queue, waited: Queue) -> None:
    """Raises the error of `source`, unless another thread is first, and readies it for the next."""
    client = source.client
    with client._lock:
        if source.report[FAULT]:
            source.error = known_error(source)
            ctypes.memset(source.report, 0, ctypes.sizeof(source.report))
    if source.error and (status := source.buffers.get("status")) is not None:
        waited.run(lambda: (client._clear(status._memory), client._download([])))
    if (error := source.error) is not None:
        try:
            raise error
        finally:  # forget it only once it is on its way, and not if an interrupt took its place
            if sys.exception() is error:
                source.error, waited.upstream = None, waited.upstream - {source}
