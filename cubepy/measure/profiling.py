"""`cubepy.profile`: what each kernel cost, as a table and as a trace."""

from __future__ import annotations

import dataclasses
import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

from cubepy.errors import LaunchError
from cubepy.measure.timing import duration
from cubepy.runtime import watching
from cubepy.runtime.client import Client
from cubepy.runtime.queues import Queue, Work
from cubepy.runtime.tensor import Tensor
from cubepy.support.locks import new_lock

_MOST_PENDING = 4096  # launches whose times have not been read; each holds two device events
_MOST_TRACED = 500_000
_HOST = "host"


@dataclasses.dataclass
class KernelTotals:
    """One row of a profile."""

    name: str
    device: str
    calls: int = 0
    seconds: float = 0.0
    """On the device, for all calls."""
    compile_seconds: float = 0.0
    """On the host, to compile, load and tune."""
    bytes: int = 0
    """Of the tensors that the calls read, and of those that they wrote."""

    @property
    def gb_per_second(self) -> float:
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0


class _Span(NamedTuple):
    """One slice of the trace."""

    name: str
    category: str
    process: str
    track: str
    start: float
    seconds: float
    details: dict[str, Any]


class _Pending(NamedTuple):
    """A launch, between two marks that the device may not have reached yet."""

    name: str
    queue: Queue
    start: Any
    end: Any
    details: dict[str, Any]


def _bytes(tensors: tuple[Tensor[Any], ...]) -> int:
    """A tensor that is passed twice counts once, and a broadcast one for what it holds."""
    return sum(size for _, size in {(t._first, min(t.nbytes, t._last - t._first)) for t in tensors})


class _Recording(watching.Watcher):
    def __init__(self) -> None:
        self.totals: dict[tuple[str, str], KernelTotals] = {}
        self.spans: list[_Span] = []
        self.untraced = 0
        self._began = time.perf_counter()
        self._pending: deque[_Pending] = deque()
        # For each device, a recent mark and its time on the host's clock, to line the clocks up.
        self._anchors: dict[Client, tuple[Any, float]] = {}
        self._tracks: dict[Queue, str] = {}
        self._lock = new_lock()

    def launching(self, queue: Queue, launched: watching.Launched, work: Work) -> Work:
        client, name = queue.client, launched.name
        if client not in self._anchors:
            (epoch := client._internal.mark("time")).wait()
            self._anchors.setdefault(client, (epoch.mark, time.perf_counter()))
        if len(self._pending) >= _MOST_PENDING:
            self.collect(wait=False)
        details = {
            "count": launched.cubes,
            "reads": [tensor.shape for tensor in launched.read],
            "writes": [tensor.shape for tensor in launched.written],
            "bytes": _bytes(launched.read) + _bytes(launched.written),
        }

        def timed() -> None:
            self._pending.append(_Pending(name, queue, *client._timed(work), details))

        return timed

    def prepared(self, what: str, name: str, client: Client, start: float, end: float) -> None:
        thread, details = threading.current_thread().name, {"device": client.name}
        with self._lock:
            self._row(name, client).compile_seconds += end - start
            self._trace(_Span(f"{what} {name}", what, _HOST, thread, start, end - start, details))

    def _row(self, name: str, client: Client) -> KernelTotals:
        return self.totals.setdefault((name, client.name), KernelTotals(name, client.name))

    def _trace(self, span: _Span) -> None:
        if len(self.spans) < _MOST_TRACED:
            self.spans.append(span._replace(start=span.start - self._began))
        else:
            self.untraced += 1

    def collect(self, wait: bool) -> None:
        """Moves the launches that have ended, or with `wait` all, to the totals and the trace."""
        with self._lock:
            while self._pending:
                name, queue, start, end, details = self._pending[0]
                client = queue.client
                if wait:
                    client._wait_for(end)
                elif not client._passed(end):
                    return
                seconds, (mark, then) = client._elapsed(start, end), self._anchors[client]
                self._anchors[client] = start, (when := then + client._elapsed(mark, start))
                self._pending.popleft()
                row = self._row(name, client)
                row.calls += 1
                row.seconds += seconds
                row.bytes += details["bytes"]
                device = f"{client.name} ({client.properties.name})"
                self._trace(
                    _Span(name, "kernel", device, self._track(queue), when, seconds, details)
                )

    def _track(self, queue: Queue) -> str:
        if queue is queue.client._default:
            return "default stream"
        return self._tracks.setdefault(queue, f"stream {len(self._tracks) + 1}")


class Profile:
    """What `with cubepy.profile() as p:` gives. Print it. Reading it waits for its launches."""

    def __init__(self) -> None:
        self._recording = _Recording()
        self._watching: AbstractContextManager[None] | None = None

    def __enter__(self) -> Self:
        if self._watching:
            raise LaunchError("this profile is already running: make another with cubepy.profile()")
        self._watching = watching.watch(self._recording)
        self._watching.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._watching
        self._watching.__exit__(None, None, None)
        self._watching = None

    @property
    def kernels(self) -> list[KernelTotals]:
        """A row for each kernel and device, the costliest first."""
        self._recording.collect(wait=True)
        rows = [dataclasses.replace(row) for row in list(self._recording.totals.values())]
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self) -> str:
        if not (kernels := self.kernels):
            return "no kernel was launched"
        whole = sum(row.seconds for row in kernels)
        lines = [
            ("kernel", "device", "calls", "device time", "share", "mean", "GB/s", "compile time")
        ]
        lines += [
            (
                row.name,
                row.device,
                str(row.calls),
                duration(row.seconds),
                f"{row.seconds / whole:.0%}" if whole else "-",
                duration(row.seconds / row.calls) if row.calls else "-",
                f"{row.gb_per_second:.{1 if row.gb_per_second >= 1 else 3}f}" if row.bytes else "-",
                duration(row.compile_seconds) if row.compile_seconds else "-",
            )
            for row in kernels
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                text.ljust(width) if n < 2 else text.rjust(width)
                for n, (text, width) in enumerate(zip(line, widths, strict=True))
            )
            for line in lines
        )

    def __repr__(self) -> str:
        return self.table()

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes Chrome's JSON trace format, which Perfetto opens."""
        self._recording.collect(wait=True)
        trace = {
            "traceEvents": list(_events(self._recording.spans)),
            "displayTimeUnit": "ns",
            "otherData": {"events_left_out": self._recording.untraced},
        }
        with open(path, "w", encoding="ascii") as file:
            file.write(json.dumps(trace))


def _events(spans: list[_Span]) -> Iterator[dict[str, Any]]:
    """A process for the host and for each device, and a thread for each of its streams."""
    processes: dict[str, int] = {}
    tracks: dict[tuple[str, str], int] = {}
    ends: dict[int, int] = {}
    for span in sorted(spans, key=lambda span: span.start):
        if (pid := processes.get(span.process)) is None:
            pid = processes[span.process] = len(processes) + len(tracks) + 1
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": span.process}}
        if (tid := tracks.get((span.process, span.track))) is None:
            tid = tracks[span.process, span.track] = len(processes) + len(tracks) + 1
            named = {"name": span.track}
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": named}
        # Perfetto drops a slice that overlaps the one before, as rounding can make it.
        start, length = max(round(span.start * 1e9), ends.get(tid, 0)), round(span.seconds * 1e9)
        ends[tid] = start + length + 1
        yield {
            "ph": "X",
            "name": span.name,
            "cat": span.category,
            "pid": pid,
            "tid": tid,
            "ts": start / 1000,
            "dur": length / 1000,
            "args": span.details,
        }


def profile() -> Profile:
    """Within `with cubepy.profile() as p:`, times each launch and compilation of every thread."""
    return Profile()
