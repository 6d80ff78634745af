"""What a worker does with one block of `cubepy.dask.map_blocks`."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import math
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy import pickling
from cubepy.analysis.coverage import LAST, covered_axes
from cubepy.compiler.driver import lower
from cubepy.dask.device_locks import own_client
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.ir.facts import Argument, TensorArgument
from cubepy.ir.notes import Declined
from cubepy.kernel import Kernel
from cubepy.lang.types import VectorOf
from cubepy.launch.parameters import Parameter
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray, refuse_masked
from cubepy.runtime.interop.importing import from_dlpack
from cubepy.runtime.tensor import Tensor
from cubepy.tile_kernel import TileKernel
from cubepy.tuning.decorator import TunedKernel

Shape = tuple[int, ...]


def plain_kernel(kernel: Any) -> Kernel:
    found = inspect.unwrap(kernel, stop=lambda inner: isinstance(inner, Kernel | TileKernel))
    if not isinstance(found, Kernel | TileKernel):
        raise ArgumentTypeError(
            f"map_blocks needs a @cube(launch=True) or @tile.kernel function, not {kernel!r}"
        )
    return found._kernel if isinstance(found, TileKernel) else found


class Constant:
    """A NumPy array that arrives as a tensor, so that it is not uploaded for each block."""

    def __init__(self, items: NDArray) -> None:
        self.numpy = lambda: items


def _on_own_client(devices: tuple[str, ...], items: NDArray) -> Tensor[Any]:
    return _placed(own_client(devices), items, False)


def _placed(client: Client, items: NDArray, writable: bool) -> Tensor[Any]:
    """A block as a tensor. Tasks share blocks, so it is read-only, or else a copy."""
    refuse_masked(items)
    items = np.require(items, items.dtype.newbyteorder("="), ["C", "A"])
    tensor = (
        from_dlpack(items) if client._uses_host_arrays and not writable else client.array(items)
    )
    if writable:
        return tensor
    form = tensor._memory, tensor._address, tensor.dtype, tensor.shape, tensor.strides
    return Tensor(client, *form, "an input of map_blocks: name it in out= to get it back")


@dataclasses.dataclass(repr=False)
class Job:
    """One call of `map_blocks`: all that a worker needs besides the blocks."""

    kernel: Any
    parameters: dict[str, Parameter]
    arrays: tuple[str, ...]  # the parameters that get blocks
    constants: dict[str, Any]
    results: dict[str, np.dtype[Any]]
    origin: str | None
    starts: list[list[int]]  # for each axis, the index at which each block begins
    tile: Shape | None
    launcher: Callable[[Shape], Callable[..., None]] | None
    covered: list[set[int]] | None = None  # see `_covered`; the first block works it out

    def __repr__(self) -> str:
        return f"this call of {self.kernel.__name__}"

    def run(self, client: Client, blocks: Sequence[Any], info: dict[Any, Any]) -> list[NDArray]:
        values, shape = dict(self.constants), tuple(info[None]["chunk-shape"])
        for name, block in zip(self.arrays, blocks, strict=True):
            values[name] = _placed(client, np.asanyarray(block), name in self.results)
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
            self.covered = self.covered or _covered(self.kernel, first.name, values)
            items = first.declared.type.length if isinstance(first.declared.type, VectorOf) else 1
            last = math.prod(shape if first.declared.role == "array" else shape[-1:])
            lengths = dict(enumerate(shape)) | {LAST: last // items}
            launch = self.kernel.forall(
                tuple(math.prod(map(lengths.__getitem__, axes)) for axes in self.covered)
            )
        launch(**values)


def _covered(kernel: Any, result: str, values: dict[str, Any]) -> list[set[int]]:
    """The axes of the result that X, Y and Z must go over, as the kernel indexes it."""
    plain, client = plain_kernel(kernel), values[result].client
    config = kernel._tuner.configs[0].given if isinstance(kernel, TunedKernel) else {}
    dispatcher = plain._dispatcher
    chosen = {p.name: config[p.name] for p in dispatcher.parameters if p.name in config}
    given = dispatcher.flatten(dispatcher.bind((), chosen | values))
    dispatcher = dispatcher.variant(given)
    leaves = [
        client.array(value) if leaf.is_tensor and not isinstance(value, Tensor) else value
        for leaf, value in zip(dispatcher.leaves, given, strict=True)
    ]
    request = dispatcher.request(plain.forall((2, 2, 2)), leaves)[1]
    arguments = tuple(map(_with_any_strides, request.arguments))
    options = dataclasses.replace(request.options, print_ir=False)
    grid = dataclasses.replace(request.grid, exact=False, rank=3)
    function, _ = lower(
        dataclasses.replace(request, arguments=arguments, options=options, grid=grid),
        plain_updates=True,
    )
    try:
        return covered_axes(function, result)
    except Declined as declined:
        where = f"\n{declined.location.excerpt()}" if declined.location else ""
        raise ArgumentValueError(
            f"cannot tell how many units {plain.__name__} needs, since {declined.reason}: "
            f"give map_blocks a launcher={where}"
        ) from None


def _with_any_strides(argument: Argument) -> Argument:
    """Forgets that a tensor is contiguous, so that the IR keeps its indexes apart by axis."""
    if not isinstance(argument, TensorArgument) or argument.flat:
        return argument
    facts = argument.facts._replace(contiguous=False)
    return dataclasses.replace(argument, facts=facts)


class Task:
    """What Dask calls for each block. It pickles the job at once, to fix the kernel's globals."""

    def __init__(self, job: Job, devices: tuple[str, ...]) -> None:
        def upload(array: Tensor[Any] | Constant) -> tuple[Any, ...]:
            return _on_own_client, (devices, array.numpy())

        self.__name__ = job.kernel.__name__  # Dask names the tasks after it
        self.job, self.devices = pickling.dumps(job, {Tensor: upload, Constant: upload}), devices

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return hashlib.sha256(self.job).hexdigest(), self.devices

    def __call__(self, *blocks: Any, block_info: dict[Any, Any]) -> Any:
        client = own_client(self.devices)
        job = _loaded(self.job)
        with client.stream():  # a fault must go to this task, and to no other thread's
            results = job.run(client, blocks, block_info)
        return results[0] if len(results) == 1 else results


@functools.lru_cache(maxsize=16)
def _loaded(job: bytes) -> Job:
    """Cached, so that a worker compiles the kernel and uploads the constants only once."""
    found: Job = pickle.loads(job)
    return found
