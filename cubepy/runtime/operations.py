"""Lazy operations: descriptions of work, which run once, when something asks for the result.

This is the class behind `kernel.defer(...)` and `cubepy.ops`. It has nothing to do with the IR's
operations.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import numpy as np

from cubepy.errors import ArgumentTypeError
from cubepy.runtime import devices, waiting, workers
from cubepy.runtime.backend import Backend
from cubepy.runtime.streams import Stream
from cubepy.runtime.tensor import Partition, Tensor
from cubepy.runtime.unreported import Outcome
from cubepy.support.locks import new_lock

if TYPE_CHECKING:
    from concurrent.futures import Future

    from cubepy.runtime.client import Client

T = TypeVar("T")
Place: TypeAlias = "Client | Stream | str | None"

_claiming = new_lock()


class _Arguments(tuple[Any, ...]):
    """A lazy launch's result: its arguments in order. The last ones were given by `keywords`."""

    keywords: Sequence[str] = ()


def as_yielded(values: tuple[Any, ...], keywords: Sequence[str]) -> tuple[Any, ...]:
    """A lazy launch's result, which remembers its keywords so that `apply` can pass them on."""
    if not keywords:
        return values
    yielded = _Arguments(values)
    yielded.keywords = keywords
    return yielded


def _deferred(kernel: Any, result: Any) -> Any:
    values = result if isinstance(result, tuple) else (result,)
    keywords = values.keywords if isinstance(values, _Arguments) else ()
    first = len(values) - len(keywords)
    return kernel.defer(*values[:first], **dict(zip(keywords, values[first:], strict=True)))


class Operation(Generic[T]):
    """Work that has not run yet. `await` it, or call `.sync()` or `.schedule()`.

    It runs once: asking again, or through another operation, gives the same result or error.
    """

    __slots__ = (
        *("__weakref__", "_clients", "_inputs", "_run", "_step"),
        *("_error", "_outcome", "_value"),
    )

    def __init__(
        self,
        step: Callable[..., T | Operation[T]],
        inputs: Sequence[Any] = (),
        clients: Sequence[Client] = (),
    ) -> None:
        """`step` takes a function that gives the client to work on, then the inputs' results."""
        self._step: Callable[..., Any] | None = step
        self._inputs, self._clients = inputs, clients
        self._run: _Run | None = None
        self._value: Any = None
        self._error: BaseException | None = None
        self._outcome: Outcome | None = None  # made when it is scheduled, or raises its error

    def then(self, function: Callable[[T], Any]) -> Operation[Any]:
        """Calls `function` on the result. If that gives an operation, it runs too."""
        if not callable(function):
            raise ArgumentTypeError(f"then() needs a function, not {type(function).__name__}")
        if inspect.iscoroutinefunction(function):
            raise ArgumentTypeError(
                "then() cannot run an async function: await the operation in it"
            )
        return Operation(lambda _, result: function(result), [self])

    def apply(self, kernel: Any) -> Operation[tuple[Any, ...]]:
        """Launches with the result as the arguments, and yields them. Keywords stay keywords."""
        if not hasattr(kernel, "defer"):
            raise ArgumentTypeError(
                f"apply() needs a kernel or a launcher, such as kernel[count, dim], not {kernel!r}"
            )
        return self.then(functools.partial(_deferred, kernel))

    def partition(self, shape: int | tuple[int, ...]) -> Operation[Partition[Any]]:
        """The result, cut into tiles of `shape`."""
        return self.then(lambda result: _expect(result, Tensor, "partition").partition(shape))

    def unpartition(self) -> Operation[Any]:
        """The result, with a tensor in the place of each partition."""
        return self.then(_unpartitioned)

    def to_host(self) -> Operation[Any]:
        """The result as a NumPy array; for a tuple, with each tensor in it as one."""
        return self.then(_to_host)

    def sync(self, client_or_stream: Place = None) -> T:
        """Runs it here and now, and waits for the device."""
        _Run(_place(client_or_stream), pooled=False).complete(self)
        return self._result()

    def schedule(self, client_or_stream: Place = None) -> Future[T]:
        """Starts it in the background: on that stream, or else on one of a pool."""
        place = _place(client_or_stream)
        for client in devices.opened():  # the job will not see that this context is recording
            client._current.get().refuse_while_recording("an operation")

        outcome = self._shared_outcome()

        def job() -> T:
            try:
                _Run(place, pooled=True).complete(self)
                if self._error is not None:
                    raise self._error
            except BaseException as error:
                outcome.fail(error)
                raise
            result: T = self._value
            return result

        in_order_with = place._queue if isinstance(place, Stream) else None
        in_new_context = functools.partial(contextvars.Context().run, job)
        return workers.submit(in_new_context, outcome.see, in_order_with)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self.schedule()).__await__()

    def _result(self) -> T:
        if self._error is not None:
            self._shared_outcome().see()
            raise self._error
        result: T = self._value
        return result

    def _shared_outcome(self) -> Outcome:
        with _claiming:
            self._outcome = self._outcome or Outcome()
            return self._outcome

    def __repr__(self) -> str:
        state = "not started" if self._run is None else "done" if self._run.is_done else "running"
        return f"<cubepy operation: {state}>"


def value(result: T) -> Operation[T]:
    """An operation that gives `result`."""
    return Operation(lambda _, given: given, [result])


def _place(given: Any) -> Client | Stream | None:
    if given is None or isinstance(given, Stream):
        return given
    if not isinstance(given, Backend | str):
        raise ArgumentTypeError(f"expected a client, a device's name or a stream, not {given!r}")
    return devices.as_client(given)


def _expect(result: Any, kind: type, method: str) -> Any:
    if not isinstance(result, kind):
        raise ArgumentTypeError(
            f"{method}() needs an operation that gives a {kind.__name__}, "
            f"not {type(result).__name__}"
        )
    return result


def _replaced(result: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """The result with each value of that kind replaced, within tuples too, at any depth."""
    if not isinstance(result, tuple):
        return replace(result) if isinstance(result, kind) else result
    items = tuple(_replaced(item, kind, replace) for item in result)
    if isinstance(result, _Arguments):
        return as_yielded(items, result.keywords)
    return result if all(map(operator.is_, items, result)) else items


def _unpartitioned(result: Any) -> Any:
    if not isinstance(result, tuple):
        _expect(result, Partition, "unpartition")
    return _replaced(result, Partition, Partition.unpartition)


def _to_host(result: Any) -> Any:
    result = _replaced(result, Partition, Partition.unpartition)
    if not isinstance(result, tuple):
        return (
            result if isinstance(result, np.ndarray) else _expect(result, Tensor, "to_host").numpy()
        )
    tensors: list[Tensor[Any]] = []
    _replaced(result, Tensor, tensors.append)
    arrays = iter(waiting.read_together(tensors))
    return _replaced(result, Tensor, lambda _: next(arrays))


def clients_in(values: Sequence[Any]) -> Iterator[Client]:
    """The clients of the tensors among the values, and within their tuples and structs."""
    for item in values:
        if isinstance(item, Tensor):
            yield item.client
        elif isinstance(item, tuple):
            yield from clients_in(item)
        elif isinstance(item, Partition) or hasattr(item, "__cubepy_struct__"):
            fields = () if isinstance(item, type) else dataclasses.fields(item)
            yield from clients_in([getattr(item, field.name) for field in fields])


class _Run:
    """One `sync()` or `schedule()`. It runs the steps that no other has claimed, then waits once.

    With `pooled` it is on a worker thread, and uses that thread's own stream of each client.
    """

    def __init__(self, place: Client | Stream | None, pooled: bool) -> None:
        self.place, self.pooled = place, pooled
        self.thread = threading.get_ident()
        self.claimed: list[Operation[Any]] = []
        self.clients: list[Client] = []
        self.is_done = False
        self._running = threading.Lock()
        self._entered = ExitStack()

    def complete(self, root: Operation[Any]) -> None:
        with self._running:
            try:
                with self._entered:
                    if self.place is not None:
                        self.client()
                    self._evaluate(root)
                    self._wait()
            except BaseException as error:
                for operation in self.claimed:
                    operation._error = operation._error or error
                if root._error is None:
                    raise
            finally:
                for operation in self.claimed:
                    operation._step, operation._inputs = None, ()
                self.claimed, self.place, self.is_done = [], None, True

    def client(self) -> Client:
        place = self.place
        return self._use(place.client if isinstance(place, Stream) else place or devices.client())

    def _use(self, client: Client) -> Client:
        if client not in self.clients:
            current = client._current
            current.get().refuse_while_recording("an operation")
            if isinstance(self.place, Stream) and self.place.client is client:
                self._entered.enter_context(self.place)
            elif self.pooled:
                self._entered.callback(current.reset, current.set(client._thread_queue()))
            self.clients.append(client)
        return client

    def _wait(self) -> None:
        errors = []
        for client in self.clients:
            try:
                queue = client._current.get()
                if self.pooled and not queue.private:
                    queue.wait_unlocked()
                waiting.finish(queue)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _claim(self, root: Operation[Any]) -> list[Operation[Any]]:
        """The operations that `root` needs, inputs first. All that are free become this run's."""
        ordered, seen = [], set()
        pending = [(root, False)]
        with _claiming:
            while pending:
                operation, expanded = pending.pop()
                if expanded:
                    ordered.append(operation)
                elif operation not in seen:
                    seen.add(operation)
                    pending.append((operation, True))
                    if operation._run is None:
                        operation._run = self
                        self.claimed.append(operation)
                    if operation._run.thread == self.thread:
                        inputs = [i for i in operation._inputs if isinstance(i, Operation)]
                        pending += [(given, False) for given in reversed(inputs)]
        return ordered

    def _evaluate(self, root: Operation[Any]) -> None:
        """Runs the steps that `root` needs. It does not recurse, since chains can be long."""
        pending = self._claim(root)[::-1]
        while pending:
            operation = pending.pop()
            assert operation._run is not None
            if operation._run.thread != self.thread:
                with operation._run._running:
                    continue
            if (step := operation._step) is None:
                continue
            inputs, operation._step, operation._inputs = operation._inputs, None, ()
            try:
                values = [i._result() if isinstance(i, Operation) else i for i in inputs]
                for client in (*operation._clients, *clients_in(values)):
                    self._use(client)
                result = step(self.client, *values)
            except StopIteration as error:  # asyncio cannot pass it on, and would wait for ever
                operation._error = RuntimeError("a step of an operation raised StopIteration")
                operation._error.__cause__ = error
                continue
            except Exception as error:
                operation._error = error
                continue
            if isinstance(result, Operation):
                operation._step, operation._inputs = lambda _, given: given, [result]
                pending += [operation, *self._claim(result)[::-1]]
            else:
                operation._value = result
                for client in clients_in([result]):
                    self._use(client)
