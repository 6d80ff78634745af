"""Reads device memory. Small ranges go through pinned memory, many at a time."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cubepy.runtime.conversions import NDArray, bytes_at
from cubepy.runtime.cuda.driver import Context
from cubepy.runtime.tensor import Tensor

if TYPE_CHECKING:
    from cubepy.runtime.cuda.client import CudaClient

_SMALL = 128 << 10
_ROWS, _ROW_BYTES = 2048, 24
_DATA_BYTES = 2 << 20
_FEWEST_GATHERED = 4
_MOST_STAGES = 8


def pinned(context: Context, size: int) -> int:
    """The address of host memory that the device reads and writes directly."""
    flags = context.cu.CU_MEMHOSTALLOC_DEVICEMAP | context.cu.CU_MEMHOSTALLOC_PORTABLE
    return int(context.call("allocate pinned memory", context.cu.cuMemHostAlloc, size, flags))


class _Stage:
    """A staging buffer in pinned memory: room for data, then a table of the ranges to copy in."""

    def __init__(self, context: Context) -> None:
        size = _DATA_BYTES + _ROWS * _ROW_BYTES
        self.address = pinned(context, size)
        self.bytes = bytes_at(self.address, size)


# A stage; its table, with a source, destination and size for each row; and for each row the number
# of its tensor, and its start and end in the stage.
_Batch = tuple[_Stage, list[int], list[tuple[int, int, int]]]


class Reader:
    def __init__(self, client: CudaClient) -> None:
        self.client, self.context = client, client._context
        self._stages: deque[_Stage] = deque()

    def read(self, stream: int, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        """Waits for the stream, and gives the bytes that each tensor spans."""
        batches: list[_Batch] = []
        try:
            return self._read(stream, tensors, batches)
        except BaseException:
            if batches:  # copies into the stages may still be on their way
                self.context.attempt(self.context.cu.cuStreamSynchronize, stream)
            self._recycle(batches)
            raise

    def _recycle(self, batches: list[_Batch]) -> None:
        while batches:
            self._stages.append(batches.pop()[0])

    def _read(
        self, stream: int, tensors: Sequence[Tensor[Any]], batches: list[_Batch]
    ) -> list[NDArray]:
        call, cu = self.context.call, self.context.cu
        spans: list[Any] = [None] * len(tensors)
        at, direct = _DATA_BYTES, []
        for n, tensor in enumerate(tensors):
            size = tensor._last - tensor._first
            if 0 < size <= _SMALL and (at + size > _DATA_BYTES or len(batches[-1][2]) == _ROWS):
                if len(batches) == _MOST_STAGES:
                    direct.append(n)
                    continue
                batches.append((self._stage(), [], []))
                at = 0
            if 0 < size <= _SMALL:
                stage, table, places = batches[-1]
                table += (tensor._first, stage.address + at, size)
                places.append((n, at, at + size))
                at += size + 15 & -16
            else:
                direct.append(n)
        for stage, table, _ in batches:
            self._start(stream, stage, table)
        for n in direct:
            span = spans[n] = np.empty(tensors[n]._last - tensors[n]._first, np.uint8)
            if span.size:
                copy = (span.ctypes.data, tensors[n]._first, span.size, stream)
                call("copy from the device", cu.cuMemcpyDtoHAsync, *copy)
        call("finish the work on the device", cu.cuStreamSynchronize, stream)
        for stage, _, places in batches:
            data = stage.bytes[: places[-1][2]].copy()
            for n, start, end in places:
                spans[n] = data[start:end]
        self._recycle(batches)
        return spans

    def _stage(self) -> _Stage:
        try:
            return self._stages.pop()
        except IndexError:
            return _Stage(self.context)

    def _start(self, stream: int, stage: _Stage, table: list[int]) -> None:
        rows, context = len(table) // 3, self.context
        if rows >= _FEWEST_GATHERED:
            struct.pack_into(f"{len(table)}Q", stage.bytes.data, _DATA_BYTES, *table)
            self.client._run_helper("gather", stream, rows, 128, stage.address + _DATA_BYTES)
            return
        for source, destination, size in zip(*[iter(table)] * 3, strict=True):
            copy = (destination, source, size, stream)
            context.call("copy from the device", context.cu.cuMemcpyDtoHAsync, *copy)
