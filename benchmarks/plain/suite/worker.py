"""Processes that can crash or hang without ending the run."""

from __future__ import annotations

import multiprocessing
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class WorkerLost(Exception):
    pass


def _serve(connection: Any) -> None:
    while True:
        function, args = connection.recv()
        try:
            connection.send((function(*args), None))
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {error}"))


class Worker:
    """A process that runs `prepare(*args)` as it starts. It is replaced after any failure."""

    def __init__(self, timeout: float, prepare: Callable[..., None], *args: Any) -> None:
        self._timeout, self._preparation = timeout, (prepare, args)
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self._connection.send(self._preparation)
        self._is_prepared = False

    def _answer(self, timeout: float | None) -> Any:
        try:
            if not self._connection.poll(timeout):
                raise WorkerLost(f"no result after {timeout:g} s")
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise WorkerLost(f"the process ended with code {self._process.exitcode}") from None
        if error:
            raise WorkerLost(error)
        return result

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """The function's result, or a dictionary with the "error"."""
        if not self._is_prepared:
            self._answer(None)  # a failure here would befall every call, so it is raised
            self._is_prepared = True
        try:
            self._connection.send((function, args))
            return self._answer(self._timeout)
        except WorkerLost as error:
            self.close()
            self._start()
            return {"error": str(error)}

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def spread(
    workers: Sequence[Worker], function: Callable[..., Any], tasks: Iterable[tuple[Any, ...]]
) -> Iterator[Any]:
    """The result of `function(*task)` for each task, in order. Then the workers are closed."""
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(task: tuple[Any, ...]) -> Any:
        worker = idle.get()
        try:
            return worker.call(function, *task)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        yield from threads.map(run, tasks)
    for worker in workers:
        worker.close()
