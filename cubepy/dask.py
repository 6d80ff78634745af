"""Runs a kernel over the blocks of Dask arrays. Dask does all the scheduling."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import itertools
import math
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy import pickling
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.kernel import Kernel
from cubepy.lang.annotations import item_type
from cubepy.lang.types import VectorOf
from cubepy.launch.parameters import Parameter, parameters_of
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray, storage_dtype
from cubepy.runtime.devices import parse_name
from cubepy.runtime.exchange import from_dlpack
from cubepy.runtime.shares import own_client
from cubepy.runtime.tensor import Tensor, as_shape
from cubepy.tile_kernel import TileKernel

try:
    import dask.array as da
except ImportError as error:
    raise ModuleNotFoundError(
        'cubepy.dask needs Dask: pip install "dask[array,distributed]"', name="dask"
    ) from error

__all__ = ["map_blocks"]

Shape = tuple[int, ...]

_BOUNDARIES = ("none", "periodic", "reflect", "nearest")


def map_blocks(
    kernel: Any,
    /,
    *args: Any,
    out: str | Sequence[str] = "out",
    dtype: Any = None,
    depth: Any = 0,
    boundary: Any = "none",
    origin: str | None = None,
    tile: int | Shape | None = None,
    launcher: Callable[[Shape], Callable[..., None]] | None = None,
    chunks: Any = None,
    drop_axis: int | Sequence[int] | None = None,
    device: str | Sequence[str] | None = None,
    **kwargs: Any,
) -> Any:
    """A Dask array of what `kernel` writes to its parameter `out`, launched once for each block.

    The arguments are the kernel's, less `out` and `origin`. A Dask array arrives as its block, and
    all else whole. `out` may name several parameters, and starts as zeros, unless its name is
    given a Dask array by keyword. `origin` names a parameter that gets the block's first index.

    There is a unit for each item of the result's block, with X on the last axis. Otherwise `tile`
    partitions that block, or `launcher(shape)` gives the launcher for it.

    `depth` and `boundary` are those of Dask's `map_overlap`; `chunks` and `drop_axis` those of its
    `map_blocks`. Each worker takes the least used of the devices that `device` stands for.
    """
    plain = _plain_kernel(kernel)
    parameters = {parameter.name: parameter for parameter in parameters_of(plain)}
    if isinstance(out, da.Array):
        out, kwargs = "out", kwargs | {"out": out}
    results = tuple(out) if isinstance(out, list | tuple) else (out,)
    if not results or not all(isinstance(name, str) for name in results):
        raise ArgumentTypeError("out= takes a parameter's name, several names, or a Dask array")
    values = _bound(plain, parameters, results, origin, args, kwargs)
    arrays = {name: value for name, value in values.items() if isinstance(value, da.Array)}
    if not arrays:
        raise ArgumentTypeError(f"map_blocks needs a Dask array among {plain.__name__}'s arguments")
    if plain._is_tiled and tile is None and launcher is None:
        raise ArgumentTypeError(f"{plain.__name__} is a tile kernel: give tile= or launcher=")
    devices = (device,) if isinstance(device, str) else tuple(device or ())
    for name in devices:
        parse_name(name)
    dtypes = tuple(_result_dtype(parameters, name, values, dtype) for name in results)
    blocks = _aligned(arrays)
    ndim = max(array.ndim for array in blocks)
    whole = next(array for array in blocks if array.ndim == ndim)
    depths = da.overlap.coerce_depth(ndim, depth)
    edges = da.overlap.coerce_boundary(ndim, boundary)
    _check_cuts(parameters, [*arrays, *results], whole, depths, edges)
    if overlaps := any(np.any(reach) for reach in depths.values()):
        if chunks is not None or drop_axis is not None:
            raise ArgumentValueError("with a depth, the result has the chunks of the arguments")
        if any(array.shape != whole.shape for array in blocks):
            raise ArgumentValueError("with a depth, the Dask arrays must all have one shape")
        blocks = [da.overlap.overlap(array, depths, edges) for array in blocks]
        whole = da.overlap.trim_internal(blocks[0], depths, edges)
    job = _Job(
        kernel,
        parameters={
            name: parameters[name] for name in (*arrays, *results, *filter(None, [origin]))
        },
        arrays=tuple(arrays),
        constants={name: value for name, value in values.items() if name not in arrays},
        results=dict(zip(results, dtypes, strict=True)),
        origin=origin,
        starts=_starts(whole.chunks, depths, edges),
        tile=None if tile is None else as_shape(tile),
        launcher=launcher,
    )
    frozen = pickling.dumps(job, {Tensor: lambda t: (_on_own_client, (devices, t.numpy()))})
    dropped = len(as_shape(() if drop_axis is None else drop_axis))
    mapped = da.map_blocks(
        _Task(plain.__name__, frozen, devices),
        *blocks,
        chunks=chunks,
        drop_axis=drop_axis,
        meta=np.empty((0,) * (ndim - dropped), dtypes[0]),
    )
    found = (
        [
            mapped.map_blocks(operator.getitem, n, meta=mapped._meta.astype(item))
            for n, item in enumerate(dtypes)
        ]
        if len(results) > 1
        else [mapped]
    )
    if overlaps:
        found = [da.overlap.trim_internal(array, depths, edges) for array in found]
    return found[0] if isinstance(out, str) else tuple(found)


def _plain_kernel(kernel: Any) -> Kernel:
    found = inspect.unwrap(kernel, stop=lambda inner: isinstance(inner, Kernel | TileKernel))
    if not isinstance(found, Kernel | TileKernel):
        raise ArgumentTypeError(
            f"map_blocks needs a @cube(launch=True) or @tile.kernel function, not {kernel!r}"
        )
    return found._kernel if isinstance(found, TileKernel) else found


def _bound(
    kernel: Kernel,
    parameters: dict[str, Parameter],
    results: Sequence[str],
    origin: str | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> dict[str, Any]:
    """The arguments by name. A decorator may supply others, so none is missed until the launch."""
    name, supplied = kernel.__name__, [*results, *filter(None, [origin])]
    for key in (*supplied, *kwargs):
        if key not in parameters:
            hint = "; name the result's parameter with out=" * (key in results)
            raise ArgumentTypeError(
                f"{name} has no parameter `{key}`, only {', '.join(parameters)}{hint}"
            )
    free = [key for key in parameters if key not in supplied]
    if len(args) > len(free) or not kwargs.keys().isdisjoint(free[: len(args)]):
        raise ArgumentTypeError(
            f"{name} is given too many arguments: map_blocks passes it {', '.join(supplied)}, "
            f"and you pass {', '.join(free) or 'nothing else'}"
        )
    values = dict(zip(free, args, strict=False)) | kwargs
    for key, parameter in parameters.items():
        is_array = isinstance(values.get(key), da.Array)
        if (is_array or key in results) and not next(parameter.leaves()).is_tensor:
            raise ArgumentTypeError(f"`{key}` of {name} is not an Array, Tensor or Partition")
        if key in supplied and key in values and not is_array:
            raise ArgumentTypeError(f"map_blocks passes `{key}` of {name}: leave it out")
    return values


def _result_dtype(
    parameters: dict[str, Parameter], name: str, values: dict[str, Any], chosen: Any
) -> np.dtype[Any]:
    """The one chosen or given, else the one declared, else that of the likeliest argument."""
    if chosen is not None or name in values:
        return storage_dtype(values[name].dtype if chosen is None else chosen)[0]
    declared = parameters[name].declared.type
    declared = declared.element if isinstance(declared, VectorOf) else declared
    typed = [(key, value) for key, value in values.items() if hasattr(value, "dtype")]
    alike = [value for key, value in typed if parameters[key].declared.type is declared]
    if (item := item_type(declared)) is None or (declared in (int, float) and alike):
        first = next(value for _, value in typed if isinstance(value, da.Array))
        return storage_dtype((alike or [first])[0].dtype)[0]
    return item.dtype


def _aligned(arrays: dict[str, Any]) -> list[Any]:
    """With the same chunks on the same axes, counted from the last as in broadcasting."""
    shapes = {name: array.shape for name, array in arrays.items()}
    try:
        np.broadcast_shapes(*shapes.values())
    except (TypeError, ValueError):
        raise ArgumentValueError(
            f"the Dask arrays need shapes that broadcast together, unlike {shapes}; "
            "compute_chunk_sizes() finds those that are unknown"
        ) from None
    pairs = [(array, tuple(range(array.ndim))[::-1]) for array in arrays.values()]
    return list(da.core.unify_chunks(*itertools.chain(*pairs))[1])


def _check_cuts(
    parameters: dict[str, Parameter], names: list[str], whole: Any, depths: Any, edges: Any
) -> None:
    reaches = [np.ravel(reach) for reach in depths.values()]
    if any(reach.dtype.kind not in "iu" or reach.min() < 0 for reach in reaches):
        raise ArgumentValueError(f"a depth is a whole number of 0 or more, unlike {depths}")
    if wrong := [e for e in edges.values() if isinstance(e, str) and e not in _BOUNDARIES]:
        raise ArgumentValueError(
            f"boundary is a number or one of {', '.join(_BOUNDARIES)}, not {wrong[0]!r}"
        )
    for name in names if whole.ndim else ():
        if isinstance(vector := parameters[name].declared.type, VectorOf):
            if any(cut % vector.length for cut in (*whole.chunks[-1][:-1], *reaches[-1])):
                raise ArgumentValueError(
                    f"the last axis's chunks or depth cut through the vectors of `{name}`"
                )


def _starts(chunks: Sequence[Shape], depths: Any, edges: Any) -> list[list[int]]:
    """For each axis, the index in the whole array at which each block begins."""
    found = []
    for axis, sizes in enumerate(chunks):
        before = int(np.ravel(depths[axis])[0])
        first = 0 if edges[axis] == "none" else -before
        found.append([first, *(end - before for end in itertools.accumulate(sizes[:-1]))])
    return found


def _on_own_client(devices: tuple[str, ...], items: NDArray) -> Tensor[Any]:
    return own_client(devices).array(items)


def _placed(client: Client, items: NDArray, writable: bool) -> Tensor[Any]:
    """Dask's blocks are shared between tasks, so no kernel may write one."""
    items = np.require(items, items.dtype.newbyteorder("="), ["C", "A"])
    tensor = from_dlpack(items) if client._in_place and not writable else client.array(items)
    if writable:
        return tensor
    form = tensor._memory, tensor._address, tensor.dtype, tensor.shape, tensor.strides
    return Tensor(client, *form, "an input of map_blocks: name it in out= to get it back")


@dataclasses.dataclass(repr=False)
class _Job:
    kernel: Any
    parameters: dict[str, Parameter]
    arrays: tuple[str, ...]
    constants: dict[str, Any]
    results: dict[str, np.dtype[Any]]
    origin: str | None
    starts: list[list[int]]
    tile: Shape | None
    launcher: Callable[[Shape], Callable[..., None]] | None

    def __repr__(self) -> str:
        return f"this call of {self.kernel.__name__}"

    def run(self, client: Client, blocks: Sequence[Any], info: dict[Any, Any]) -> list[NDArray]:
        values, shape = dict(self.constants), tuple(info[None]["chunk-shape"])
        for name, block in zip(self.arrays, blocks, strict=True):
            if isinstance(block, np.ma.MaskedArray):
                raise ArgumentTypeError(f"a kernel would not see the mask of `{name}`")
            values[name] = _placed(client, np.asarray(block), name in self.results)
        for name, dtype in self.results.items():
            if name not in values:
                values[name] = client.zeros(shape, dtype)
        results = [values[name] for name in self.results]
        if self.origin:
            fullest = max((info[n] for n in range(len(blocks))), key=lambda i: len(i["shape"]))
            index = tuple(map(operator.getitem, self.starts, fullest["chunk-location"]))
            values[self.origin] = index if self.parameters[self.origin].fields else index[0]
        if math.prod(shape):
            self._launch(shape, values)
        return client.read(*results)

    def _launch(self, shape: Shape, values: dict[str, Any]) -> None:
        first = self.parameters[next(iter(self.results))]
        for name, parameter in self.parameters.items() if self.tile else ():
            if parameter is first or parameter.declared.role == "partition":
                values[name] = values[name].partition(self.tile)
        if self.launcher or self.tile:
            launch = self.launcher(shape) if self.launcher else self.kernel
        else:
            items = first.declared.type.length if isinstance(first.declared.type, VectorOf) else 0
            axes = shape[:-1] if items else shape
            is_flat = first.declared.role == "array" or not 1 <= len(axes) <= 3
            launch = self.kernel.forall(math.prod(shape) // (items or 1) if is_flat else axes[::-1])
        launch(**values)


class _Task:
    """Holds the job as bytes, so that it means what it did when it was made, on any worker."""

    def __init__(self, name: str, job: bytes, devices: tuple[str, ...]) -> None:
        self.__name__ = name  # Dask names the tasks after it
        self.job, self.devices = job, devices

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return hashlib.sha256(self.job).hexdigest(), self.devices

    def __call__(self, *blocks: Any, block_info: dict[Any, Any]) -> Any:
        client = own_client(self.devices)
        job = _loaded(self.job)
        with client.stream():  # a fault must go to this task, and to no other thread's
            results = job.run(client, blocks, block_info)
        return results[0] if len(results) == 1 else results


@functools.lru_cache(maxsize=16)
def _loaded(job: bytes) -> _Job:
    """Once in each worker, which then compiles and uploads the constants once."""
    found: _Job = pickle.loads(job)
    return found
