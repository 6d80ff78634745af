"""What cubepy reads from torch's tensors, and what it tells autograd about them.

torch is never imported here. Whoever has one of its tensors has imported it already.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from cubepy.errors import ArgumentValueError, LaunchError
from cubepy.runtime import recording
from cubepy.runtime.conversions import torch_dtype
from cubepy.runtime.interop.dlpack import Described
from cubepy.runtime.memory import Memory

# Names of torch's functions.
_SHAPES_ONLY = re.compile(r"__get__|\w+_like|new_(empty|zeros|ones|full)|requires_grad_|detach_")
_IN_PLACE = re.compile(r"\w*[^_]_|__i(add|sub|mul|truediv|div|pow)__")
_TO_PYTHON = frozenset("item tolist numpy __array__ __float__ __complex__ __dlpack__".split())


def is_torch(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_being_captured(x: Any) -> bool:
    """Whether it is one of torch's CUDA tensors, and torch's work now goes into a CUDA graph."""
    return bool(
        is_torch(x) and x.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing()
    )


@functools.cache
def torch_streams() -> Callable[[int], int]:
    """A function from a GPU's index to the `CUstream` that torch is using on it."""
    torch = sys.modules["torch"]
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda index: int(torch.cuda.current_stream(index).cuda_stream))


def has_no_memory(x: Any) -> bool:
    """Whether it is one of the stand-ins with which torch traces a function."""
    return bool(x.is_meta or x._python_dispatch or sys.modules["torch"]._is_functional_tensor(x))


def described_by_torch(x: Any, owner: Any, read_only: bool) -> Described:
    """Where a torch tensor's items lie. It refuses one whose memory does not hold its values."""
    if has_no_memory(x):
        raise ArgumentValueError(
            f"this {type(x).__name__} has no memory of its own. Where torch traces a function, "
            "launch from within a cubepy.torch.custom_op"
        )
    if x.is_neg():
        raise ArgumentValueError("this torch tensor is lazily negated: call .resolve_neg()")
    if x.is_conj():
        raise ArgumentValueError("this torch tensor is lazily conjugated: call .resolve_conj()")
    address, dtype = x.data_ptr(), torch_dtype(x.dtype)
    shape, strides = tuple(x.shape), x.stride()
    last = x.storage_offset() + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if all(shape) and not (address and last * dtype.itemsize < x.untyped_storage().nbytes()):
        raise ArgumentValueError("this torch tensor's storage has been freed, or is too small")
    return Described(address, dtype, shape, strides, read_only, owner)


class Owner:
    """The `on_write` of memory that belongs to one of torch's tensors."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.is_watched = tensor, False

    def __call__(self) -> None:
        mark_written(self.tensor)

    def notice(self, memory: Memory) -> bool:
        """Before each use, since a tensor can come to need a gradient at any time.

        It returns True if autograd has only now begun to watch the memory.
        """
        if self.is_watched or not self.tensor.requires_grad:
            return False
        if not (sys.modules["torch"].is_grad_enabled() and recording.is_listening()):
            return False
        self.is_watched = True
        autograd().links.watch(memory)
        return True


def wants_gradient(values: Sequence[Any]) -> bool:
    """Whether autograd should record a call with these arguments."""
    if (torch := sys.modules.get("torch")) is None or not recording.is_listening():
        return False
    is_on = torch.is_grad_enabled()
    for x in values:
        if isinstance(x, torch.Tensor) and ((is_on and x.requires_grad) or is_transformed(x)):
            return True
    links = sys.modules.get("cubepy.torch.links")
    return bool(links and links.wants_gradient(values))


def is_transformed(x: Any) -> bool:
    """By `torch.func.grad`; or by forward mode, which is refused once the call is recorded."""
    return sys.modules["torch"]._C._functorch.is_gradtrackingtensor(x) or has_tangent(x)


def has_tangent(x: Any) -> bool:
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return bool(forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None)


def autograd() -> Any:
    """The module that records calls. It imports torch, so it is loaded only when it is needed."""
    return importlib.import_module("cubepy.torch.autograd")


def watching_reads() -> AbstractContextManager[object]:
    """Within the block, recorders are told what the user's calls of torch compute from."""
    return _read_watcher()() if "torch" in sys.modules else nullcontext()


@functools.cache
def _read_watcher() -> Any:
    torch = sys.modules["torch"]
    plain = torch.Tensor, torch.nn.Parameter
    operators = torch._ops.OpOverload, torch._ops.OpOverloadPacket

    def storages(values: Any) -> dict[int, Any]:
        """The tensors of floats among them, by the address of their storage."""
        tensors = (x for x in torch.utils._pytree.tree_leaves(values) if type(x) in plain)
        floats = (x for x in tensors if x.is_floating_point() or x.is_complex())
        return {x.untyped_storage().data_ptr(): x for x in floats if torch._C._has_storage(x)}

    def tell(given: dict[int, Any]) -> None:
        for address, x in given.items():
            end = address + x.untyped_storage().nbytes()
            recording.read_addresses(address, end, "torch computes with")

    class ReadWatcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
            name, kw = getattr(function, "__name__", ""), kw or {}
            if torch.compiler.is_compiling() or _SHAPES_ONLY.fullmatch(name):
                return function(*args, **kw)
            if isinstance(function, operators):  # it may launch kernels after its work, unwatched
                tell(storages((args, kw)))
                return function(*args, **kw)
            result = function(*args, **kw)
            if not _is_own_call():
                given = storages((args, kw))
                writes = name == "__setitem__" or "out" in kw or _IN_PLACE.fullmatch(name)
                if writes or name in _TO_PYTHON or storages(result).keys() - given.keys():
                    tell(given)
            return result

    return ReadWatcher


def _is_own_call() -> bool:
    """Whether cubepy has called torch, as it does to import or to copy a tensor."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith("cubepy."))


def mark_written(x: Any) -> None:
    """Tells autograd that cubepy writes the tensor, as torch's in-place operators do.

    A backward pass that needs its old value then raises torch's error for a changed tensor.
    """
    _version_incrementer()((x,))
    if x.requires_grad and sys.modules["torch"].is_grad_enabled():
        whole = x if x._base is None else x._base
        if whole.grad_fn is not None:
            _overwritten().apply(x)


@functools.cache
def _version_incrementer() -> Any:
    """What `torch.autograd.graph.increment_version` calls. Calling it directly is cheaper."""
    return sys.modules["torch"]._C._increment_version


@functools.cache
def _overwritten() -> Any:
    class Overwritten(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        """Without this node, autograd would differentiate the value that the kernel replaced."""

        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            ctx.mark_dirty(x)
            return x

        @staticmethod
        def backward(ctx: Any, *_: Any) -> NoReturn:
            raise LaunchError(
                "this gradient passes through a tensor that cubepy overwrote, and autograd cannot "
                "differentiate that: launch from a cubepy.torch.custom_op that has a backward, or "
                "under torch.no_grad() if the gradient should ignore the change"
            )

    return Overwritten
