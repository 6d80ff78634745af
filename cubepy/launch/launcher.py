"""A kernel with its count and dim, ready to be called."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from cubepy.launch.geometry import Geometry
from cubepy.runtime.attributes import PLAIN, Attributes
from cubepy.runtime.client import Client
from cubepy.runtime.operations import Operation, as_yielded, clients_in
from cubepy.runtime.streams import Stream

if TYPE_CHECKING:
    from cubepy.ir.notes import Explanation

_KEPT_KEYS = 4096
_keys: dict[Hashable, int] = {}
_counter = itertools.count()


def checks_all() -> bool:
    """Whether the environment asks for checks even in unchecked launches."""
    return os.environ.get("CUBEPY_CHECKED", "") not in ("", "0")


class Dispatch(Protocol):
    """What a launcher needs from its kernel's dispatcher."""

    name: str
    launcher_class: type[Launcher]

    def explain(
        self, launcher: Launcher, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Explanation: ...


class Launcher:
    """What `kernel[count, dim]`, `kernel.forall(n)` and `kernel.configure(...)` give. Call it."""

    __slots__ = (
        *("_attributes", "_checked", "_client", "_count", "_dispatcher", "_extent", "_geometry"),
        *("_is_unusual", "_key", "_planned", "_queue", "_stream"),
    )

    def __init__(
        self,
        dispatcher: Dispatch,
        geometry: Geometry,
        client: Client | None,
        checked: bool,
        stream: Stream | None = None,
        attributes: Attributes = PLAIN,
    ) -> None:
        self._dispatcher = dispatcher
        self._geometry, self._count, self._extent = geometry, geometry.count, geometry.extent
        self._client, self._attributes = client, attributes
        self._stream, self._queue = stream, stream._queue if stream else None
        self._checked = checked or checks_all()
        self._is_unusual = stream is not None or 0 in geometry.count
        self._planned: tuple[Any, ...] = (None,) * 5
        # Attributes have limits that depend on the count, so each count is looked at once.
        special = attributes is not PLAIN and (attributes, geometry.count)
        if len(_keys) >= _KEPT_KEYS:
            _keys.clear()
        facts = (geometry.facts(), client, self._checked, special)
        self._key = _keys.setdefault(facts, next(_counter))

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        """Launches. Each kernel has a subclass with its own code for this."""
        raise NotImplementedError

    def defer(self, /, *args: Any, **kwargs: Any) -> Operation[tuple[Any, ...]]:
        """A lazy launch, which yields its arguments. Any of them may be an operation."""

        def step(chosen: Callable[[], Client], *values: Any) -> tuple[Any, ...]:
            launcher = self
            if self._client is None and not any(clients_in(values)):
                options = (chosen(), self._checked, None, self._attributes)
                launcher = type(self)(self._dispatcher, self._geometry, *options)
            launcher(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
            if self._queue:
                self._queue.client._current.get().follow(self._queue.mark("order"))
            return as_yielded(values, list(kwargs))

        return Operation(step, [*args, *kwargs.values()], [self._client] if self._client else [])

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Which rewrites this launch would get, and why not the others. Nothing runs."""
        return self._dispatcher.explain(self, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the attributes leaves behind the addresses that they have cached.
        asked = None if self._attributes is PLAIN else dataclasses.replace(self._attributes)
        options = self._geometry, self._client, self._checked, self._stream
        return _unpickled, (self._dispatcher, options, asked)

    def __repr__(self) -> str:
        return (
            f"<launcher of {self._dispatcher.name}: count {self._count}, dim {self._geometry.dim}>"
        )


def _unpickled(dispatcher: Dispatch, options: Any, attributes: Attributes | None) -> Launcher:
    geometry, client, checked, stream = options
    attributes = attributes or PLAIN
    return dispatcher.launcher_class(dispatcher, geometry, client, checked, stream, attributes)


def launcher_class(launch: Callable[..., None]) -> type[Launcher]:
    """A subclass of `Launcher` whose `__call__` is `launch` itself, which saves a Python frame."""
    return type("Launcher", (Launcher,), {"__slots__": (), "__call__": launch})
