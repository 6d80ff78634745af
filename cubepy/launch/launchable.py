"""`Launchable`, the base of all kernels: `kernel[count, dim]`, `forall`, `configure`, `launch`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from cubepy.errors import ArgumentTypeError, ArgumentValueError, LaunchError
from cubepy.ir.notes import Explanation
from cubepy.launch.attributes import attributes_of, check_support
from cubepy.launch.geometry import Geometry
from cubepy.launch.launcher import Dispatch, Launcher, checks_all
from cubepy.runtime.attributes import PLAIN, Attributes
from cubepy.runtime.client import Client
from cubepy.runtime.devices import as_client
from cubepy.runtime.operations import Operation
from cubepy.runtime.streams import Stream
from cubepy.runtime.tensor import Partition

Size = int | tuple[int, ...]

_KEPT_LAUNCHERS = 256


def deferred(
    launcher_for: Callable[[Sequence[Any]], Launcher], args: Sequence[Any], kwargs: dict[str, Any]
) -> Operation[tuple[Any, ...]]:
    """A lazy launch whose size depends on its arguments, which are not yet known."""

    def step(_: object, *values: Any) -> Operation[tuple[Any, ...]]:
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        return launcher_for(values).defer(*values[: len(args)], **named)

    return Operation(step, [*args, *kwargs.values()])


class Launchable:
    __name__: str
    _allows_unchecked: bool
    _launchers: dict[Hashable, Launcher]

    @property
    def _dispatcher(self) -> Dispatch:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """With a partition among the arguments: a cube for each tile, a unit for each item."""
        self._over_tiles([*args, *kwargs.values()])(*args, **kwargs)

    def defer(self, /, *args: Any, **kwargs: Any) -> Operation[tuple[Any, ...]]:
        """The same launch as a call, but lazy. It yields its arguments."""
        return deferred(self._over_tiles, args, kwargs)

    def _over_tiles(self, values: Iterable[Any]) -> Launcher:
        """A launcher with a cube for each tile of the partitions among the values."""
        name = self.__name__
        cuts = {(v.tensor.shape, v.shape) for v in values if isinstance(v, Partition)}
        if not cuts:
            raise ArgumentTypeError(
                f"a kernel needs its size: write {name}[count, dim](...) or {name}.forall(n)(...)"
            )
        if len(cuts) > 1:
            raise ArgumentValueError(
                f"the partitions of one launch must agree in shape and tile, unlike {sorted(cuts)}"
            )
        ((shape, tile),) = cuts
        if len(tile) > 3:
            raise ArgumentValueError(f"a cube has at most three axes, unlike tiles of {tile}")
        return self._kept(
            (None, shape, tile, None, None, None),
            lambda: self._launcher(Geometry.of_units(shape[::-1], tile[::-1]), None, True),
        )

    def __getitem__(self, geometry: tuple[Size, Size]) -> Launcher:
        """Short for `configure(count, dim)`."""
        try:
            return self._launchers[geometry]
        except (KeyError, TypeError):
            if not (isinstance(geometry, tuple) and len(geometry) == 2):
                raise ArgumentTypeError(
                    f"write {self.__name__}[count, dim], not [{geometry!r}]"
                ) from None
        return self._kept(geometry, lambda: self.configure(*geometry))

    def _kept(self, key: Any, make: Callable[[], Launcher]) -> Launcher:
        """The cached launcher for `key`, or a new one. An unhashable key is not cached."""
        try:
            return self._launchers[key]
        except TypeError:
            key = None
        except KeyError:
            if len(self._launchers) >= _KEPT_LAUNCHERS:
                self._launchers.clear()
        return make() if key is None else self._launchers.setdefault(key, make())

    def _launcher(
        self,
        geometry: Geometry,
        client: Client | str | None,
        checked: bool,
        stream: Stream | None = None,
        attributes: Attributes = PLAIN,
    ) -> Launcher:
        if not checked and not self._allows_unchecked:
            raise LaunchError(
                f"{self.__name__} is always checked: only @cube(launch_unchecked=True) "
                "allows otherwise"
            )
        chosen = None if client is None else as_client(client)
        if stream is not None:
            if not isinstance(stream, Stream):
                raise ArgumentTypeError(f"stream must come from client.stream(), not {stream!r}")
            if chosen not in (None, stream.client):
                raise ArgumentValueError(f"the stream is on {stream.client.name}, not on {client}")
            chosen = stream.client
        if chosen:
            check_support(chosen, attributes)
        dispatcher = self._dispatcher
        return dispatcher.launcher_class(
            dispatcher, geometry, chosen, bool(checked), stream, attributes
        )

    def configure(
        self,
        count: Size,
        dim: Size,
        *,
        client: Client | str | None = None,
        stream: Stream | None = None,
        checked: bool = True,
        cluster_dim: Size | None = None,
        cooperative: bool = False,
        priority: int | None = None,
        dynamic_shared: int = 0,
        shared_carveout: int | None = None,
        programmatic_serialization: bool = False,
        raw_attributes: Mapping[int, Any] | Iterable[Any] | None = None,
    ) -> Launcher:
        """A reusable launcher of `count` cubes of `dim` units, on `client` or else its tensors'.

        `dynamic_shared` is in bytes. The other attributes are CUDA's: other clients ignore
        `priority`, `shared_carveout` and `programmatic_serialization`, and refuse the rest.
        """
        geometry = Geometry.of_cubes(count, dim)
        attributes = attributes_of(
            geometry.count,
            cluster_dim,
            cooperative,
            priority,
            dynamic_shared,
            shared_carveout,
            programmatic_serialization,
            raw_attributes,
        )
        return self._launcher(geometry, client, checked, stream, attributes)

    def forall(
        self,
        extent: Size,
        *,
        client: Client | str | None = None,
        stream: Stream | None = None,
        checked: bool = True,
    ) -> Launcher:
        """A launcher of exactly `extent` units, on up to three axes. The kernel needs no guard."""
        if stream is not None:
            return self._launcher(self._covering(extent), client, checked, stream)
        return self._kept(
            (None, extent, None, client, checked, checked or checks_all()),
            lambda: self._launcher(self._covering(extent), client, checked),
        )

    def _covering(self, extent: Size) -> Geometry:
        """The geometry for `forall(extent)`."""
        return Geometry.of_units(extent)

    def explain(self, count: Size, dim: Size, /, *args: Any, **kwargs: Any) -> Explanation:
        """Which rewrites `kernel[count, dim](*args)` gets, and why not the others. Nothing runs."""
        return self[count, dim].explain(*args, **kwargs)

    def launch(self, client: Client, count: Size, dim: Size, /, *args: Any, **kwargs: Any) -> None:
        """Launches, checked."""
        self._on(client, count, dim, True)(*args, **kwargs)

    def launch_unchecked(
        self, client: Client, count: Size, dim: Size, /, *args: Any, **kwargs: Any
    ) -> None:
        """Launches with no checks: an access out of bounds may then corrupt memory or crash."""
        self._on(client, count, dim, self._allows_unchecked and checks_all())(*args, **kwargs)

    def _on(self, client: Client, count: Size, dim: Size, checked: bool) -> Launcher:
        try:
            return self._launchers[count, dim, client, checked]
        except (KeyError, TypeError):
            pass
        return self._kept(
            (count, dim, client, checked),
            lambda: self.configure(count, dim, client=as_client(client), checked=checked),
        )
