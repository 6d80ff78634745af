"""`@tile.kernel`, and its launches.

An instance is one run of the function, as a Triton program is. It is launched as a cube of one
unit, and the compiler (`cubepy.tiles`) then spreads each instance over many units.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, overload

from cubepy.compiler import Options
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.ir.notes import Explanation
from cubepy.kernel import Kernel
from cubepy.launch.binding import advising
from cubepy.launch.export import CompiledKernel
from cubepy.launch.geometry import as_triple
from cubepy.launch.launchable import Launchable, Size, deferred
from cubepy.launch.launcher import Launcher
from cubepy.launch.lookup import partition_of
from cubepy.launch.overlap import PLAIN_ARGUMENTS, shares_items, tensors_in
from cubepy.pickling import by_name
from cubepy.runtime.client import Client
from cubepy.runtime.operations import Operation
from cubepy.runtime.streams import Stream
from cubepy.runtime.tensor import Partition


class _Instances(Kernel):
    """The ordinary kernel that a `TileKernel` wraps. Its units are the tile kernel's instances."""

    _is_tiled = True


class TileLauncher:
    """What `kernel[grid]` and `kernel.configure(...)` give. Call it."""

    _starts_early = False  # stored pickles may lack it

    def __init__(
        self,
        kernel: Kernel,
        grid: Size | None,
        client: Client | str | None,
        stream: Stream | None,
        checked: bool,
        method: Launchable | None = None,
        starts_early: bool = False,
    ) -> None:
        """`method` is the kernel with its `self`."""
        self._kernel, self._method, self._options = kernel, method, (client, stream, checked)
        self._starts_early = starts_early
        self._grid = None if grid is None else as_triple(grid, "the grid", 0)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self._launcher([*args, *kwargs.values()])(*args, **kwargs)

    def defer(self, /, *args: Any, **kwargs: Any) -> Operation[tuple[Any, ...]]:
        """A lazy launch, which yields its arguments. Any of them may be an operation."""
        return deferred(self._launcher, args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """How the compiler maps this launch's tiles to units. Nothing runs."""
        return self._launcher([*args, *kwargs.values()]).explain(*args, **kwargs)

    def _launcher(self, values: Sequence[Any]) -> Launcher:
        kernel, (client, stream, checked) = self._method or self._kernel, self._options
        count = self._count(values)

        def make() -> Launcher:
            return kernel.configure(
                count,
                1,
                client=client,
                stream=stream,
                checked=checked,
                programmatic_serialization=self._starts_early,
            )

        key = count, 1, client, checked, *["starts early"] * self._starts_early
        return kernel._kept(key, make) if stream is None else make()

    def _count(self, values: Sequence[Any]) -> Size:
        """The grid of instances. It checks that the partitions agree, and overlap no argument."""
        if self._grid and PLAIN_ARGUMENTS.issuperset(map(type, values)):
            return self._grid
        name = self._kernel.__name__
        partitions = [value for value in values if isinstance(value, Partition)]
        # Importing another library's array is slow, and only a partition needs it done here.
        tensors = [
            (n, tensor)
            for n, value in enumerate(values)
            if partitions or hasattr(value, "__cubepy_struct__")
            for tensor in tensors_in(value)
        ]
        if not partitions:
            if self._grid is None:
                declared = zip(self._kernel._dispatcher.parameters, values, strict=False)
                given = [x for parameter, x in declared if parameter.declared.role == "partition"]
                raise ArgumentTypeError(
                    f"{name} needs its grid: write {name}[grid](...), or pass "
                    f"{partition_of(given[0] if given else None)} for a tile.Partition parameter"
                )
            return self._grid
        grid = partitions[0].grid
        grids = [partition.grid for partition in partitions[1:]]
        if self._grid and self._grid != (*grid, 1, 1)[: max(len(grid), 3)]:
            grids.append(self._grid)
        if other := next((other for other in grids if other != grid), None):
            raise ArgumentValueError(
                f"the grids of one launch of {name} disagree: {grid} and {other}"
            )
        for n, value in enumerate(values):
            for other_n, other_tensor in tensors if isinstance(value, Partition) else ():
                if other_n != n and shares_items(value.tensor, other_tensor):
                    raise ArgumentValueError(
                        f"argument {n + 1} of {name} is partitioned, "
                        f"and overlaps argument {other_n + 1}: "
                        "read an instance's own tile with .load()"
                    )
        if len(grid) > 1 and not any(
            parameter.declared.role == "partition"
            for parameter in self._kernel._dispatcher.parameters
        ):
            return as_triple(grid, "the grid", 0)  # only a tile.Partition can undo the flattening
        return math.prod(grid)


class TileLaunchable(TileLauncher):
    """The ways to give a tile kernel its grid."""

    def __getitem__(self, grid: Size) -> TileLauncher:
        """Short for `configure(grid)`."""
        return TileLauncher(self._kernel, grid, None, None, True, self._method)

    @advising
    def configure(
        self,
        grid: Size | None = None,
        *,
        client: Client | str | None = None,
        stream: Stream | None = None,
        checked: bool = True,
        programmatic_serialization: bool = False,
    ) -> TileLauncher:
        """A reusable launcher of up to three axes of instances; with no grid, the partitions'."""
        return TileLauncher(
            self._kernel,
            grid,
            client,
            stream,
            checked,
            self._method,
            bool(programmatic_serialization),
        )


class TileKernel(TileLaunchable):
    """What `@tile.kernel` makes. Call it with partitions, or give it a grid first."""

    def __init__(self, instances: Kernel) -> None:
        functools.update_wrapper(self, instances.__wrapped__)  # type: ignore[attr-defined]
        super().__init__(instances, None, None, None, True)

    def compile(
        self,
        target: Literal["spirv", "wgsl", "ptx", "cpu"],
        values: Mapping[str, Any] | None = None,
        *,
        arch: str | None = None,
        checked: bool | None = None,
        rewrite: bool = False,
    ) -> CompiledKernel:
        """As for a `@cube` kernel. A partition's tile is given as `{"z.shape": (128,)}`."""
        return self._kernel.compile(target, values, arch=arch, checked=checked, rewrite=rewrite)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As for any kernel in a class, it is a method if its first parameter is `self`."""
        if (method := self._kernel.__get__(instance)) is self._kernel:
            return self
        return TileLaunchable(self._kernel, None, None, None, True, method)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return by_name(self) or (TileKernel, (self._kernel,))

    def _repr_html_(self) -> str:
        return self._kernel._repr_html_()

    def __repr__(self) -> str:
        return f"<@tile.kernel {self._kernel.__qualname__}>"


@overload
def kernel(function: Callable[..., None], /) -> TileKernel: ...
@overload
def kernel(
    *, launch_unchecked: bool = ..., print_ir: bool = ..., fast_math: bool = ...
) -> Callable[[Callable[..., None]], TileKernel]: ...
@advising
def kernel(
    function: Any = None,
    /,
    *,
    launch_unchecked: bool = False,
    print_ir: bool = False,
    fast_math: bool = False,
) -> Any:
    """Marks a function as a tile kernel. The options are those of `@cube`."""

    def decorate(function: Any) -> TileKernel:
        options = Options(print_ir, fast_math=fast_math)
        return TileKernel(_Instances(function, options, launch_unchecked))

    return decorate if function is None else decorate(function)
