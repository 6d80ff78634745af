"""The tape of one call that autograd records. torch's version counters tell it of later changes."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from cubepy.errors import GradientError, Location
from cubepy.gradients import saved
from cubepy.gradients.callers import callers_location
from cubepy.gradients.recorder import TapeRecorder, Tensors
from cubepy.gradients.saved import Saved
from cubepy.gradients.storages import Place
from cubepy.runtime import recording
from cubepy.runtime.interop.importing import from_dlpack
from cubepy.runtime.memory import Memory
from cubepy.runtime.tensor import Tensor
from cubepy.torch.calls import storage_of
from cubepy.torch.roots import Roots


class WritesALeaf(Exception):
    """Raised before the call has changed anything, so that it can run unrecorded."""


class WritesACopy(Exception):
    """The same, so that it can run on the arguments themselves."""


class ModifiedError(GradientError, RuntimeError):
    """As torch's own error for this is a `RuntimeError`."""


class _Versioned(Saved):
    """Copied if a recorded call is about to write it. Any other change makes it an error."""

    def __init__(self, tensor: Tensor[Any], owner: torch.Tensor) -> None:
        super().__init__(tensor)
        self.owner: Any = owner
        self.location, self.readers = (
            callers_location(),
            _pending.setdefault(storage_of(owner), _Readers()),
        )
        self.readers.saved.add(self)
        self.version = -1 if owner.is_inference() else owner._version

    @property
    def is_intact(self) -> bool:
        return self.is_copy or self.version in (-1, self.owner._version)

    def tensor(self) -> Tensor[Any]:
        if not self.is_intact:
            raise _modified(self.location)
        return self.items if not self.is_copy else super().tensor()


def _modified(location: Location | None) -> Exception:
    return ModifiedError(
        "a tensor that the gradient of this launch needs has been modified by an inplace operation",
        location,
        "change a clone() of it instead",
    )


_pending: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Readers:
    """What is saved of one of torch's storages. Each of them keeps this alive."""

    def __init__(self) -> None:
        self.saved: weakref.WeakSet[_Versioned] = weakref.WeakSet()


class AutogradRecorder(TapeRecorder):
    def __init__(self, roots: Roots, plain: list[torch.Tensor]) -> None:
        super().__init__()
        self._plain, self._copies = plain, roots.copies
        self._leaves = {n for n, x in enumerate(roots.tensors) if _is_leaf(x)}
        self.views = list(map(from_dlpack, plain))
        self.written: set[int] = set()  # roots
        self.changed: set[Memory] = set()  # all else
        self._foreign: list[Tensor[Any]] = []
        self._uploads: dict[Memory, int] = {}  # the root that each copy on a device came from

    def _root(self, tensor: Tensor[Any]) -> int | None:
        on_host = tensor.client._has_host_addresses
        for n, view in enumerate(self.views):
            is_near = view.client is tensor.client or (on_host and view.client._has_host_addresses)
            if is_near and view._first <= tensor._first < view._last:
                return n
        return None

    def notice_changes(self, tensors: Tensors | None = None) -> None:
        """No code of the user's runs within one call."""

    def record(self, step: Any) -> Any:
        is_upload = isinstance(step, recording.Copy) and step.destination is not None
        if is_upload and not isinstance(step.source, Tensor) and step.is_done:
            if (root := self._root(from_dlpack(step.source))) is not None:
                self._uploads[step.destination._memory] = root
        return super().record(step)

    def before(self, reads: Tensors, writes: Tensors, is_launch: bool = False) -> None:
        for tensor in writes:
            root = self._root(tensor)
            meant = self._uploads.get(tensor._memory) if root is None and is_launch else root
            if meant in self._copies:
                raise WritesACopy
            if meant in self._leaves:
                raise WritesALeaf
            if root is not None:
                self.written.add(root)
            else:
                self.changed.add(tensor._memory)
                self._foreign += [tensor] * tensor._memory.is_exposed

    def save(self, tensor: Tensor[Any]) -> Saved:
        if (root := self._root(tensor)) is None or root in self.written:
            return saved.save(tensor)
        return _Versioned(tensor, self._plain[root])

    def about_to_write(self, tensor: Tensor[Any]) -> None:
        super().about_to_write(tensor)
        if (root := self._root(tensor)) is not None:
            readers = _pending.pop(storage_of(self._plain[root]), None)
            for each in readers.saved if readers else ():
                if each.is_intact:
                    each.copy().owner = None

    def foreign_writes(self, own: Tensors) -> list[Place]:
        """What the call wrote that is neither torch's nor cubepy's."""
        known = {tensor._memory for tensor in own}
        others = (x for x in self._foreign if not isinstance(x._memory.handle, torch.Tensor))
        return [self.storages.place(x) for x in others if x._memory not in known]

    def finish(self) -> None:
        """Lets go of all that the backward pass does not read."""
        self.outer = None
        del self._plain, self.views, self.changed, self._foreign, self._uploads
        self.storages.release()


def _is_leaf(x: torch.Tensor) -> bool:
    """Whether it is a leaf that needs a gradient, or a view of one."""
    return bool(x.requires_grad and (x.is_leaf or (x._base is not None and x._base.is_leaf)))
