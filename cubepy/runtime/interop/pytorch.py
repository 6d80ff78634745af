"""What cubepy reads from torch's tensors, and what it tells autograd about them.

torch is never imported here. Whoever has one of its tensors has imported it already.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from cubepy.errors import ArgumentValueError
from cubepy.runtime.conversions import torch_dtype
from cubepy.runtime.interop.dlpack import Described


def is_torch(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


@functools.cache
def torch_streams() -> Callable[[int], int]:
    """What gives the stream that torch is using on a device."""
    torch = sys.modules["torch"]
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda index: int(torch.cuda.current_stream(index).cuda_stream))


def has_no_memory(x: Any) -> bool:
    return bool(x.is_meta or x._python_dispatch or sys.modules["torch"]._is_functional_tensor(x))


def described_by_torch(x: Any, owner: Any, read_only: bool) -> Described:
    if has_no_memory(x):
        raise ArgumentValueError(
            f"this {type(x).__name__} has no memory of its own. Where torch traces a function, "
            "launch from within a cubepy.torch.custom_op"
        )
    if x.is_neg():
        raise ArgumentValueError("this torch tensor is lazily negated: call .resolve_neg()")
    address, dtype = x.data_ptr(), torch_dtype(x.dtype)
    shape, strides = tuple(x.shape), x.stride()
    last = x.storage_offset() + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if all(shape) and not (address and last * dtype.itemsize < x.untyped_storage().nbytes()):
        raise ArgumentValueError("this torch tensor's storage has been freed, or is too small")
    return Described(address, dtype, shape, strides, read_only, owner)
