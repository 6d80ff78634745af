"""Checks a kernel's configs, and turns one config and one call into a launcher and arguments."""

from __future__ import annotations

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from cubepy.codegen.literals import as_json, canonical
from cubepy.compiler import Options
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.kernel import Kernel
from cubepy.launch.attributes import attributes_of
from cubepy.launch.dispatch import Dispatcher
from cubepy.launch.geometry import Geometry
from cubepy.launch.launchable import Launchable
from cubepy.launch.launcher import Launcher
from cubepy.runtime.tensor import Partition, Tensor
from cubepy.tile_kernel import TileLauncher
from cubepy.tuning.schedules import BEST_FEW, RANK

_CUBE_SETTINGS = ("count", "dim", "cluster_dim", "dynamic_shared", "shared_carveout")
_OPTIONS = ("optimize", "reassociate", "fast_math")


class Size(NamedTuple):
    """The launch settings that a call gives. A size is None, numbers, or a function for them."""

    count: Any = None  # cubes; with `forall`, units; for a tile kernel, the grid
    dim: Any = None
    forall: bool = False
    client: Any = None
    stream: Any = None
    checked: bool = True
    attributes: Mapping[str, Any] | None = None


class _Variant(Launchable):
    """A kernel with other options."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        self.__name__, self._allows_unchecked = kernel.__name__, kernel._allows_unchecked
        self._launchers, self._own = {}, Dispatcher(kernel, options)

    @property
    def _dispatcher(self) -> Dispatcher:
        return self._own


class Config:
    """One of the user's dicts. `given` is the dict, and `label` is its form in a tuning file."""

    def __init__(self, kernel: Kernel, given: Mapping[str, Any], tuned: Sequence[str]) -> None:
        parameters = inspect.signature(kernel._function).parameters
        self.given, self.label = dict(given), as_json(given)
        self._names, self._is_tiled = list(parameters), kernel._is_tiled
        self._named = [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
        self._values = {name: parameters[name].default for name in tuned} | self.given
        self._tiles = [(name[:-6], tile) for name, tile in given.items() if name.endswith(".shape")]
        own = {name: value for name, value in given.items() if name not in parameters}
        self._attributes = {name: own[name] for name in _CUBE_SETTINGS[2:] if name in own}
        self._count, self._dim = own.get("grid", own.get("count")), own.get("dim")
        options = {name: own[name] for name in _OPTIONS if name in own}
        self.options = dataclasses.replace(kernel._options, **options, schedule=own.get(RANK, 0))
        self.kernel = kernel if self.options == kernel._options else _Variant(kernel, self.options)

    def __str__(self) -> str:
        return describe(self.label)

    def launch_of(self, size: Size, arguments: dict[str, Any]) -> tuple[Launcher, list[Any]]:
        """The launcher, and a value for each of the kernel's parameters."""
        meta = arguments | self._values
        count = size.count(meta) if callable(size.count) else size.count
        dim = size.dim(meta) if callable(size.dim) else size.dim
        count, dim = self._count if count is None else count, self._dim if dim is None else dim
        for name, tile in self._tiles:
            if not isinstance(whole := meta[name], Tensor):
                cure = "it whole" if isinstance(whole, Partition) else f"from_dlpack({name})"
                raise ArgumentTypeError(
                    f"the configs of {self.kernel.__name__} partition `{name}`, so it must be a "
                    f"cubepy tensor, not {type(whole).__module__}.{type(whole).__name__}: "
                    f"pass {cure}"
                )
            meta[name] = whole.partition(tile)
        values = [meta[name] for name in self._names]
        if self._is_tiled:
            kernel = cast(Kernel, self.kernel)
            tiles = TileLauncher(kernel, count, size.client, size.stream, size.checked)
            return tiles._launcher(values), values
        if count is None:
            return self.kernel._over_tiles(values), values
        if size.stream or size.attributes:
            return self._launcher(size, count, dim), values
        key = (self, count, dim, size.forall, size.client, size.checked, None)
        return self.kernel._kept(key, lambda: self._launcher(size, count, dim)), values

    def _launcher(self, size: Size, count: Any, dim: Any) -> Launcher:
        geometry = (Geometry.of_units if size.forall else Geometry.of_cubes)(count, dim)
        attributes = attributes_of(
            geometry.count, **{**(size.attributes or {}), **self._attributes}
        )
        return self.kernel._launcher(geometry, size.client, size.checked, size.stream, attributes)

    def call(self, method: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Calls `method` with the values, passing the keyword-only ones by name."""
        if not self._named:
            return method(*values)
        first = len(values) - len(self._named)
        return method(*values[:first], **dict(zip(self._named, values[first:], strict=True)))


def describe(label: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in label.items()) or "the defaults"


def checked_configs(kernel: Kernel, configs: Any) -> tuple[list[Config], list[str]]:
    """The configs, and the parameters that they set."""
    name = kernel.__name__
    if configs is None:
        if kernel._is_tiled:
            raise ArgumentTypeError(
                f"the tile kernel {name} needs its configs: write @autotune(configs=[...])"
            )
        return [Config(kernel, config, ()) for config in BEST_FEW], []
    listed = list(configs) if isinstance(configs, Iterable) else [configs]
    if isinstance(configs, Mapping) or not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentTypeError(
            f"the configs of {name} must be a list of dicts, as in [{{'dim': 64}}, {{'dim': 256}}]"
        )
    if not listed:
        raise ArgumentValueError(f"the configs of {name} are empty")
    parameters = inspect.signature(kernel._function).parameters
    settings = ("grid",) if kernel._is_tiled else _CUBE_SETTINGS
    shapes = [f"{parameter}.shape" for parameter in parameters]
    used = list(dict.fromkeys(key for config in listed for key in config))
    for key in used:
        if key not in (*parameters, *shapes, *settings, *_OPTIONS):
            raise ArgumentValueError(
                f"a config of {name} sets {key!r}, which is neither a parameter "
                f"({', '.join(parameters)}) nor a setting "
                f"({', '.join([*settings, 'PARAMETER.shape', *_OPTIONS])})"
            )
        needed = key in (*shapes, *settings[:2])
        if key in parameters:
            needed = parameters[key].default is inspect.Parameter.empty
        if needed and (short := [config for config in listed if key not in config]):
            raise ArgumentValueError(f"the config {dict(short[0])} of {name} lacks {key!r}")
    tuned = [key for key in used if key in parameters]
    found, seen = [Config(kernel, config, tuned) for config in listed], Counter[str]()
    for config in found:  # numbers equal labels, such as those of two lambdas
        seen[text := canonical(config.label)] += 1
        config.label |= {"#": seen[text]} if seen[text] > 1 else {}
    return found, tuned
