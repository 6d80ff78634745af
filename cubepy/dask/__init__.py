"""Runs a kernel over the blocks of Dask arrays. Dask does all the scheduling.

This file checks the arguments and builds the graph, `block_jobs` is what a worker does with one
block, and `device_locks` chooses each worker's device.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.dask.block_jobs import Constant, Job, Shape, Task, plain_kernel
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.kernel import Kernel
from cubepy.lang.annotations import item_type
from cubepy.lang.types import VectorOf
from cubepy.launch.parameters import Parameter, parameters_of
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import storage_dtype
from cubepy.runtime.devices import parse_name
from cubepy.runtime.tensor import as_shape

try:
    import dask.array as da
except ImportError as error:
    raise ModuleNotFoundError(
        'cubepy.dask needs Dask: pip install "dask[array,distributed]"', name="dask"
    ) from error

__all__ = ["map_blocks"]

_BOUNDARIES = ("none", "periodic", "reflect", "nearest")


def map_blocks(
    kernel: Any,
    /,
    *args: Any,
    out: str | Sequence[str] | None = None,
    dtype: Any = None,
    depth: Any = 0,
    boundary: Any = "none",
    origin: str | None = None,
    tile: int | Shape | None = None,
    launcher: Callable[[Shape], Callable[..., None]] | None = None,
    chunks: Any = None,
    drop_axis: int | Sequence[int] | None = None,
    device: str | Client | Sequence[str | Client] | None = None,
    **kwargs: Any,
) -> Any:
    """A Dask array of what `kernel` writes to its parameter `out`, launched once for each block.

    The arguments are the kernel's, less `out` and `origin`. A Dask array arrives as its block, and
    all else whole. `out` may name several parameters, and starts as zeros, unless its name is
    given a Dask array by keyword. `origin` names a parameter that gets the block's first index.

    Each position goes over the axes of the result's block that the kernel indexes by it. Otherwise
    `tile` partitions that block, or `launcher(shape)` gives the launcher for it.

    `depth` and `boundary` are those of Dask's `map_overlap`; `chunks` and `drop_axis` those of its
    `map_blocks`. Each worker takes the least used of the devices that `device` stands for.
    """
    plain = plain_kernel(kernel)
    parameters = {parameter.name: parameter for parameter in parameters_of(plain)}
    if out is None:
        left = [key for key in parameters if key != origin][len(args) :]
        left = [key for key in left if key not in kwargs and _is_array(parameters[key])]
        left = [key for key, p in parameters.items() if p.declared.role == "partition"] or left
        out = left[0] if len(left) == 1 and "out" not in parameters else "out"
    elif isinstance(out, da.Array):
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
    wanted: Any = device if isinstance(device, list | tuple) else [device] if device else []
    devices = tuple(each.name if isinstance(each, Client) else each for each in wanted)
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
    job = Job(
        kernel,
        parameters={
            name: parameters[name] for name in (*arrays, *results, *filter(None, [origin]))
        },
        arrays=tuple(arrays),
        constants={
            name: Constant(value)
            if isinstance(value, np.ndarray) and _is_array(parameters[name])
            else value
            for name, value in values.items()
            if name not in arrays
        },
        results=dict(zip(results, dtypes, strict=True)),
        origin=origin,
        starts=_starts(whole.chunks, depths, edges),
        tile=None if tile is None else as_shape(tile),
        launcher=launcher,
    )
    dropped = len(as_shape(() if drop_axis is None else drop_axis))
    mapped = da.map_blocks(
        Task(job, devices),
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


def _is_array(parameter: Parameter) -> bool:
    return parameter.is_tensor or parameter.declared.role == "partition"


def _bound(
    kernel: Kernel,
    parameters: dict[str, Parameter],
    results: Sequence[str],
    origin: str | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> dict[str, Any]:
    """The arguments by name. Missing ones are not refused here, since `@autotune` may give them."""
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
        if (is_array or key in results) and not _is_array(parameter):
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
    """Refuses a bad depth or boundary, and blocks that would cut a vector in two."""
    reaches = [np.ravel(reach) for reach in depths.values()]
    if any(reach.dtype.kind not in "iu" or reach.min() < 0 for reach in reaches):
        raise ArgumentValueError(f"a depth is a whole number of 0 or more, unlike {depths}")
    if wrong := [e for e in edges.values() if isinstance(e, str) and e not in _BOUNDARIES]:
        raise ArgumentValueError(
            f"boundary is a number or one of {', '.join(_BOUNDARIES)}, not {wrong[0]!r}"
        )
    for name in names if whole.ndim else ():
        if isinstance(vector := parameters[name].declared.type, VectorOf):
            step = vector.length if whole.shape[-1] % vector.length == 0 else vector.shape[-1]
            cuts = [cut % step for cut in (*whole.chunks[-1][:-1], *reaches[-1])]
            if vector.columns and whole.ndim > 1 and whole.shape[-2:] == vector.shape:
                cuts += [*whole.chunks[-2][:-1], *reaches[-2]]
            if any(cuts):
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
