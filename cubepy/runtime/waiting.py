"""Waits for a queue, and passes on what its kernels reported: their output, then their fault."""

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

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.conversions import NDArray
    from cubepy.runtime.tensor import Tensor

FAULT = int(StatusWord.FAULT)


def fetch(queue: Queue, tensors: Sequence[Tensor[Any]] = ()) -> list[NDArray]:
    """Waits once for the queue's work, and gives the bytes that each tensor spans."""
    client = queue.client
    queue.refuse_while_recording("a wait for the device")
    queue.follow_writers([tensor._memory for tensor in tensors])
    if queue.backlog or queue.may_block or queue.private:
        queue.wait_unlocked()
    unseen = []
    if not client._reports_to_host:
        shared = [source for source in queue.upstream.copy() if not source.private]
        unseen = [source for source in (queue, *shared) if "status" in source.buffers]
    wanted = [*tensors, *[source.buffers["status"] for source in unseen]]
    spans = queue.run(lambda: client._download(wanted))
    for source, span in zip(unseen, spans[len(tensors) :], strict=True):
        source.report[:] = span.view(np.uint32).tolist()
    return spans[: len(tensors)]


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


def report(queue: Queue) -> None:
    """For a queue that has been waited for, and those whose work it waited for in turn."""
    sources = [queue]
    while queue.upstream:
        try:
            source = queue.upstream.pop()
        except KeyError:  # another thread took the last
            break
        if not source.private:
            sources.append(source)
    if queue.client._pool.dropped_imports:
        queue.client._pool.release_imports()
    for source in sources[::-1]:
        if "log" in source.buffers and (source is queue or source.is_idle()):
            source.run(functools.partial(_print_log, source))
    for source in sources[::-1]:
        if (source.error or source.report[FAULT]) and (error := _take_error(source, queue)):
            raise error


def finish(queue: Queue) -> None:
    fetch(queue)
    report(queue)


def may_have_fault(queue: Queue, worth_a_wait: bool) -> bool:
    """Whether an idle queue could still have a fault to pass on."""
    if not queue.client._reports_to_host and "status" in queue.buffers:
        if not worth_a_wait:
            return True
        fetch(queue)
    return bool(queue.error or queue.report[FAULT])


def raise_known_fault(queue: Queue) -> None:
    """A launch calls this. It must not wait for a queue that later work has yet to release."""
    if not (queue.may_block or queue.backlog):
        finish(queue)


def hold_fault(queue: Queue, error: Exception) -> None:
    """For a client that runs kernels in Python: keeps a fault until a device's would be raised."""
    queue.error = queue.error or error
    queue.report[FAULT] = 1


def _print_log(queue: Queue) -> None:
    client, log = queue.client, queue.buffers["log"]
    with queue.lock:
        asked, written = client._download([log[:2]])[0].view(np.uint32).tolist()
        if not asked:
            return
        words = client._download([log[: 2 + written]])[0].view(np.uint32)
        client._upload(log._memory, 0, np.zeros(8, np.uint8))
        client._download([])
    sys.stdout.write(decode_log(words, lambda number: client._plans[number].prints))


def _take_error(source: Queue, waited: Queue) -> Exception | None:
    client = source.client
    with client._lock:
        error, source.error = source.error, None
        status = np.array(source.report, np.uint32)
        if status[FAULT]:
            ctypes.memset(source.report, 0, ctypes.sizeof(source.report))
    if error or not status[FAULT]:
        return error
    if (claim := source.buffers.get("status")) is not None:
        waited.run(lambda: (client._clear(claim._memory), client._download([])))
    plan = client._plans[int(status[StatusWord.PROGRAM])]
    first, second = status[StatusWord.FIRST :].view(np.int64).tolist()
    return plan.faults[int(status[FAULT]) - 1].error(plan.kernel, first, second)
