"""A kernel with its count and dim, ready to be called."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable
from typing import Any

from cubepy.errors import ArgumentTypeError
from cubepy.launch.dispatch import Dispatcher
from cubepy.launch.geometry import Geometry
from cubepy.runtime.client import Client

_keys: dict[Hashable, int] = {}
_counter = itertools.count()


class Launcher:
    """What `kernel[count, dim]`, `kernel.forall(n)` and `kernel.configure(...)` give. Call it."""

    __slots__ = ("_checked", "_client", "_dispatcher", "_geometry", "_key", "_launch")

    def __init__(
        self, dispatcher: Dispatcher, geometry: Geometry, client: Client | None, checked: bool
    ) -> None:
        self._dispatcher, self._launch = dispatcher, dispatcher.launch
        self._geometry, self._client = geometry, client
        self._checked = checked or os.environ.get("CUBEPY_CHECKED", "") not in ("", "0")
        self._key = _keys.setdefault((geometry.facts(), client, self._checked), next(_counter))

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        try:
            self._launch(self, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # it got past Python's binding
                raise
            raise ArgumentTypeError(self._dispatcher.mismatch(args, kwargs)) from None

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        """Which rewrites this launch would get, and why not the others. Nothing runs."""
        from cubepy.passes.notes import Explanation

        return Explanation(
            self._dispatcher.kernel.__name__, self._dispatcher.notes(self, args, kwargs)
        )

    def __repr__(self) -> str:
        return f"<launcher of {self._dispatcher.kernel.__name__}: count {self._geometry.count}, dim {self._geometry.dim}>"
