"""A kernel that is a method, launched through an instance. `self` is a comptime argument."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cubepy.launch.launchable import Launchable
from cubepy.launch.launcher import Dispatch, Launcher

if TYPE_CHECKING:
    from cubepy.ir.notes import Explanation


class BoundKernel(Launchable, functools.partial[None]):
    """A kernel with its `self`. It is a `partial`, so that other kernels can call it."""

    def __init__(self, kernel: Launchable, instance: object, /) -> None:
        self.__name__, self._allows_unchecked = kernel.__name__, kernel._allows_unchecked
        self._launchers = {}
        self._bound = _WithInstance(kernel._dispatcher, instance)

    @property
    def _dispatcher(self) -> Dispatch:
        return self._bound

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundKernel, (self.func, *self.args)

    def __hash__(self) -> int:
        return hash((self.func, id(self.args[0])))

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, BoundKernel) and other.func is self.func
        return same and other.args[0] is self.args[0]  # type: ignore[attr-defined]


class _BoundLauncher(Launcher):
    __slots__ = ()
    _dispatcher: _WithInstance

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        bound = self._dispatcher
        bound.plain.launcher_class.__call__(self, bound.instance, *args, **kwargs)


class _WithInstance:
    def __init__(self, plain: Dispatch, instance: object) -> None:
        self.name, self.plain, self.instance = plain.name, plain, instance
        self.launcher_class: type[Launcher] = _BoundLauncher

    def explain(
        self, launcher: Launcher, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Explanation:
        return self.plain.explain(launcher, [self.instance, *args], kwargs)
