"""The `@cube` decorator, and the kernels that it makes."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, TypeVar, overload

from cubepy.compiler import Options
from cubepy.errors import LaunchError
from cubepy.lang.function import CubeFunction
from cubepy.launch.dispatch import Dispatcher
from cubepy.launch.export import CompiledKernel, export, export_request, export_target
from cubepy.launch.launchable import Launchable, Size
from cubepy.launch.launcher import Launcher
from cubepy.launch.methods import BoundKernel
from cubepy.pickling import reduce_function

Signature = TypeVar("Signature", bound=Callable[..., Any])


class _Decorated(CubeFunction):
    def __reduce__(self) -> str | tuple[Any, ...]:
        return reduce_function(self)


class Helper(_Decorated):
    """A `@cube` function that only kernels call."""

    def __getitem__(self, geometry: Any) -> Any:
        raise self._not_a_kernel()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Kernel, name):
            raise self._not_a_kernel()
        raise AttributeError(name)

    def _repr_html_(self) -> str:
        from cubepy.launch.display import helper_html

        return helper_html(self)

    def _not_a_kernel(self) -> LaunchError:
        return NotAKernel(
            f"{self.__name__} cannot be launched: decorate it with @cube(launch=True)"
        )


class NotAKernel(LaunchError, AttributeError):
    """A helper was used as a kernel. `hasattr` takes it for a missing attribute."""


class Kernel(Launchable, _Decorated):
    """A `@cube` function that the host can launch. Other kernels can still call it."""

    def __init__(self, function: Any, options: Options, unchecked: bool) -> None:
        super().__init__(function)
        self._options, self._allows_unchecked = options, unchecked
        self._launchers: dict[Hashable, Launcher] = {}

    @functools.cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self, self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A kernel in a class is a method if its first parameter is `self`."""
        is_method = self._function.__code__.co_varnames[:1] == ("self",)
        return BoundKernel(self, instance) if is_method and instance is not None else self

    def _repr_html_(self) -> str:
        from cubepy.launch.display import kernel_html

        return kernel_html(self)

    def compile(
        self,
        target: Literal["spirv", "wgsl", "ptx", "cpu"],
        values: Mapping[str, Any] | None = None,
        *,
        cube_dim: Size = 64,
        arch: str | None = None,
        checked: bool | None = None,
        rewrite: bool = False,
    ) -> CompiledKernel:
        """Compiles for another host, with no device.

        `values` gives comptime parameters, type variables and ranks by name, as in
        `{"n": 256, "F": f16, "t.ndim": 2}`.
        """
        checked = not self._allows_unchecked if checked is None else checked
        return export(
            export_request(
                self,
                self._options,
                export_target(target, arch),
                values or {},
                cube_dim,
                checked,
                rewrite,
            )
        )


copyreg.pickle(Dispatcher, lambda dispatcher: (getattr, (dispatcher.kernel, "_dispatcher")))


@overload
def cube(function: Signature, /) -> Signature: ...
@overload
def cube(
    *,
    launch: Literal[True],
    launch_unchecked: bool = ...,
    print_ir: bool = ...,
    optimize: bool = ...,
    reassociate: bool = ...,
    fast_math: bool = ...,
) -> Callable[[Callable[..., None]], Kernel]: ...
@overload
def cube(
    *,
    launch_unchecked: Literal[True],
    print_ir: bool = ...,
    optimize: bool = ...,
    reassociate: bool = ...,
    fast_math: bool = ...,
) -> Callable[[Callable[..., None]], Kernel]: ...
@overload
def cube(
    function: None = None,
    /,
    *,
    launch: bool = ...,
    launch_unchecked: bool = ...,
    print_ir: bool = ...,
    optimize: bool = ...,
    reassociate: bool = ...,
    fast_math: bool = ...,
) -> Any: ...
def cube(
    function: Any = None,
    /,
    *,
    launch: bool = False,
    launch_unchecked: bool = False,
    print_ir: bool = False,
    optimize: bool = True,
    reassociate: bool = False,
    fast_math: bool = False,
) -> Any:
    """Marks a function for cubepy to compile. With `launch` or `launch_unchecked` it is a kernel.

    The other options apply to a kernel and all that it calls. `print_ir` prints each compilation's
    IR; `optimize=False` runs it in the shape written; `reassociate` lets float reductions change
    order; `fast_math` allows that and approximate functions.
    """
    options = Options(print_ir, optimize, reassociate, fast_math)

    def decorate(function: Any) -> CubeFunction:
        return (
            Kernel(function, options, launch_unchecked)
            if launch or launch_unchecked
            else Helper(function)
        )

    return decorate if function is None else decorate(function)
