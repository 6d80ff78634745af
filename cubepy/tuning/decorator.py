"""`@autotune`, and the launches of the kernels that it makes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, overload

from cubepy.errors import ArgumentTypeError, LaunchError
from cubepy.ir.notes import Explanation
from cubepy.kernel import Kernel
from cubepy.launch import launchable
from cubepy.launch.launcher import Launcher, checks_all
from cubepy.pickling import by_name
from cubepy.runtime import operator_context
from cubepy.runtime.client import Client
from cubepy.runtime.devices import as_client
from cubepy.runtime.operations import Operation, clients_in
from cubepy.runtime.streams import Stream
from cubepy.tile_kernel import TileKernel
from cubepy.tuning.configs import Size
from cubepy.tuning.tuner import Choice, Key, Tuner, Tuning

Sizing = launchable.Size | Callable[[dict[str, Any]], launchable.Size] | None


class TunedLauncher:
    """What `kernel[count, dim]`, `.forall(n)` and `.configure(...)` give. Call it."""

    def __init__(self, tuner: Tuner, size: Size, first: tuple[Any, ...]) -> None:
        self._tuner, self._size, self._first = tuner, size, first

    def _resolve(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Choice, Launcher, list[Any]]:
        tuner = self._tuner
        values = tuner.bind((*self._first, *args), kwargs)
        arguments = dict(zip(tuner.names, values, strict=True))
        choice = tuner.choose(self._size, values, arguments)
        return choice, *choice.config.launch_of(self._size, arguments)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if not operator_context.is_tracing():
            choice, launcher, values = self._resolve(args, kwargs)
            choice.config.call(launcher, values)

    def tune(self, /, *args: Any, **kwargs: Any) -> Tuning:
        """Tunes for this call if that is still to be done, and does not launch."""
        if (tuning := self._resolve(args, kwargs)[0].tuning) is None:
            raise LaunchError(
                f"{self._tuner.name} cannot be timed: the launch is empty, a graph is being "
                "recorded, or the stream is held"
            )
        return tuning

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Tunes, and says which rewrites the winner gets."""
        choice, launcher, values = self._resolve(args, kwargs)
        explanation: Explanation = choice.config.call(launcher.explain, values)
        return explanation

    def defer(self, /, *args: Any, **kwargs: Any) -> Operation[tuple[Any, ...]]:
        """A lazy launch, which yields its arguments. Any of them may be an operation."""

        def step(chosen: Callable[[], Client], *given: Any) -> Operation[tuple[Any, ...]]:
            size = self._size
            if not (size.client or size.stream or any(clients_in(given))):
                size = size._replace(client=chosen())
            named = dict(zip(kwargs, given[len(args) :], strict=True))
            placed = TunedLauncher(self._tuner, size, self._first)
            choice, launcher, values = placed._resolve(given[: len(args)], named)
            return Operation(lambda *_: given, [choice.config.call(launcher.defer, values)])

        return Operation(step, [*args, *kwargs.values()])

    def __repr__(self) -> str:
        return f"<launcher of the tuned {self._tuner.name}>"


class TunedKernel(TunedLauncher):
    """What `@autotune` makes. Launch it like its kernel, without what the configs set.

    A count, dim, extent or grid may be a function of one dict: the arguments and the config.
    """

    __wrapped__: Kernel | TileKernel

    def __init__(
        self,
        kernel: Kernel | TileKernel,
        configs: Iterable[Mapping[str, Any]] | None,
        key: Key,
        file: str | None,
    ) -> None:
        functools.update_wrapper(self, kernel, updated=())
        plain = kernel._kernel if isinstance(kernel, TileKernel) else kernel
        super().__init__(Tuner(plain, configs, key, file), Size(), ())

    def __get__(self, instance: object, owner: type | None = None) -> TunedKernel:
        """As for any kernel in a class, it is a method if its first parameter is `self`."""
        if instance is None or self._tuner.names[:1] != ["self"]:
            return self
        bound = object.__new__(TunedKernel)
        vars(bound).update(vars(self), _first=(instance,))
        return bound

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return by_name(self) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle would send the annotations' classes by name, which the receiver may lack."""
        return {name: value for name, value in vars(self).items() if "__annotat" not in name}

    @property
    def tunings(self) -> list[Tuning]:
        """Those that this process has made or read."""
        return list(self._tuner.tunings.values())

    def __getitem__(self, sizes: Sizing | tuple[Sizing, Sizing]) -> TunedLauncher:
        """Short for `configure(count, dim)`, or for a tile kernel `configure(grid)`."""
        pair = isinstance(sizes, tuple) and len(sizes) == 2 and not self._tuner.kernel._is_tiled
        return self._sized(Size(*sizes) if pair else Size(sizes))  # type: ignore[misc]

    def configure(
        self,
        count: Sizing = None,
        dim: Sizing = None,
        *,
        client: Client | str | None = None,
        stream: Stream | None = None,
        checked: bool = True,
        **attributes: Any,
    ) -> TunedLauncher:
        """A reusable launcher. What the configs set is left out, or None."""
        if self._tuner.kernel._is_tiled:
            count = attributes.pop("grid", count)
            if dim is not None or attributes:
                raise ArgumentTypeError(f"the tile kernel {self._tuner.name} takes only a grid")
        chosen = None if client is None else as_client(client)
        return self._sized(Size(count, dim, False, chosen, stream, checked, attributes))

    def forall(
        self,
        extent: Sizing,
        *,
        client: Client | str | None = None,
        stream: Stream | None = None,
        checked: bool = True,
    ) -> TunedLauncher:
        """A launcher of exactly `extent` units, in cubes of the config's `dim` if it has one."""
        if self._tuner.kernel._is_tiled:
            raise ArgumentTypeError(f"the tile kernel {self._tuner.name} takes only a grid")
        chosen = None if client is None else as_client(client)
        return self._sized(Size(extent, None, True, chosen, stream, checked))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The count and dim come first, unless it is a tile kernel."""
        if self._tuner.kernel._is_tiled or len(args) < 2:
            return super().explain(*args, **kwargs)
        return self.configure(*args[:2]).explain(*args[2:], **kwargs)

    def launch(
        self, client: Client, count: Sizing, dim: Sizing, /, *args: Any, **kwargs: Any
    ) -> None:
        """Launches, checked."""
        self.configure(count, dim, client=as_client(client))(*args, **kwargs)

    def launch_unchecked(
        self, client: Client, count: Sizing, dim: Sizing, /, *args: Any, **kwargs: Any
    ) -> None:
        """Launches, and times the configs, with no checks."""
        checked = self._tuner.kernel._allows_unchecked and checks_all()
        self.configure(count, dim, client=as_client(client), checked=checked)(*args, **kwargs)

    def _sized(self, size: Size) -> TunedLauncher:
        tuner, is_tiled = self._tuner, self._tuner.kernel._is_tiled
        for setting, given in (("grid" if is_tiled else "count", size.count), ("dim", size.dim)):
            if tuner.sets(setting):
                if not (given is None or callable(given)):
                    how = "leave it out" if is_tiled else "give None in its place"
                    raise ArgumentTypeError(f"the configs of {tuner.name} set its {setting}: {how}")
            elif given is None and not is_tiled and not (size.forall and setting == "dim"):
                raise ArgumentTypeError(
                    f"the configs of {tuner.name} do not set its {setting}: "
                    f"write {tuner.name}[count, dim](...) or {tuner.name}.forall(n)(...)"
                )
        if size.stream is not None or size.attributes:  # refuses wrong ones now
            options = {"client": size.client, "stream": size.stream, **(size.attributes or {})}
            tuner.kernel.configure((0, 0, 0), 1, **options)
        return TunedLauncher(tuner, size, self._first)

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        """The kernel's own `compile`, whose `values` must include those that the configs set."""
        return self.__wrapped__.compile(*args, **kwargs)

    def _repr_html_(self) -> str:
        return str(self.__wrapped__._repr_html_())

    def __repr__(self) -> str:
        return f"<@autotune {self._tuner.kernel.__qualname__}: {len(self._tuner.configs)} configs>"


@overload
def autotune(configs: Kernel, /) -> TunedKernel: ...
@overload
def autotune(
    configs: Iterable[Mapping[str, Any]] | None = None,
    key: Key = None,
    *,
    file: str | os.PathLike[str] | None = None,
) -> Callable[[Kernel | TileKernel], TunedKernel]: ...
def autotune(
    configs: Iterable[Mapping[str, Any]] | Kernel | None = None,
    key: Key = None,
    *,
    file: str | os.PathLike[str] | None = None,
) -> Callable[[Kernel | TileKernel], TunedKernel] | TunedKernel:
    """Above `@cube(launch=True)` or `@tile.kernel`: each launch uses the fastest of `configs`.

    A config is a dict of parameters' values and launch settings such as `dim`. The kernel is tuned
    again for each device, set of types and `key`: the names of parameters, or a function of them.
    By default the key is the sizes, rounded up to powers of two. Winners are kept in `file`.

    With no configs, it times the few schedules that the optimiser expects to be the fastest.
    """
    if isinstance(configs, Kernel) or callable(configs):  # `@autotune`, with no parentheses
        return autotune(None, key, file=file)(configs)

    if not isinstance(file, str | os.PathLike | None):
        raise ArgumentTypeError(f"the file of @autotune must be a path, not {file!r}")

    def decorate(kernel: Kernel | TileKernel) -> TunedKernel:
        if not isinstance(kernel, Kernel | TileKernel):
            raise ArgumentTypeError(
                f"@autotune goes above @cube(launch=True) or @tile.kernel, not above {kernel!r}"
            )
        path = None if file is None else os.path.abspath(os.path.expanduser(file))
        return TunedKernel(kernel, configs, key, path)

    return decorate
