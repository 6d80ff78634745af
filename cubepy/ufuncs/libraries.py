"""What a ufunc needs of each library whose arrays it takes: cubepy's own, NumPy and torch.

Views and results are made by the library itself, so that torch's autograd can follow them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cubepy.launch.foreign import address_of
from cubepy.runtime import devices
from cubepy.runtime.conversions import as_torch_dtype, storage_dtype, torch_dtype
from cubepy.runtime.interop import pytorch
from cubepy.runtime.tensor import Tensor
from cubepy.ufuncs.layout import Form

DType = np.dtype[Any]
Maker = Callable[[], Any]


class Library(NamedTuple):
    rank: int  # results are of the library that has the highest among the arguments
    form: Callable[[Any], Form]
    dtype: Callable[[Any], DType]
    address: Callable[[Any], int]
    view: Callable[[Any, tuple[int, ...], tuple[int, ...]], Any]
    maker: Callable[[Any, Form, DType], Maker]  # of dense arrays, on the device of the one given


def _tensor_maker(like: Tensor[Any] | None, form: Form, dtype: DType) -> Maker:
    client, size = like.client if like is not None else devices.client(), form.reach()[1]

    def make() -> Tensor[Any]:
        memory = client._new_memory(size * dtype.itemsize)
        return Tensor(client, memory, memory.address, dtype, *form)

    return make


def _array_maker(_: Any, form: Form, dtype: DType) -> Maker:
    strides = [stride * dtype.itemsize for stride in form.strides]
    return lambda: np.ndarray(form.shape, dtype, strides=strides if all(form.shape) else None)


def _torch_maker(like: Any, form: Form, dtype: DType) -> Maker:
    empty = sys.modules["torch"].empty_strided
    return functools.partial(empty, *form, dtype=as_torch_dtype(dtype), device=like.device)


CUBEPY = Library(
    3,
    lambda x: Form(x._shape, x._strides),
    lambda x: x._dtype,
    lambda x: x._address,
    lambda x, shape, strides: x._view(shape, strides),
    _tensor_maker,
)
TORCH = Library(
    2,
    lambda x: Form(tuple(x.shape), x.stride()),
    lambda x: torch_dtype(x.dtype),
    lambda x: x.data_ptr(),
    lambda x, shape, strides: x.as_strided(shape, strides),
    _torch_maker,
)
NUMPY = Library(
    1,
    lambda x: Form(x.shape, tuple(stride // x.itemsize for stride in x.strides)),
    lambda x: storage_dtype(x.dtype)[0],
    address_of,
    lambda x, shape, strides: as_strided(x, shape, [stride * x.itemsize for stride in strides]),
    _array_maker,
)


def library_of(x: Any) -> Library | None:
    if isinstance(x, Tensor):
        return CUBEPY
    return NUMPY if isinstance(x, np.ndarray) else TORCH if pytorch.is_torch(x) else None
