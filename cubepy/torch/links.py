"""Gives cubepy's tensors a place in torch's graph.

One that `from_dlpack` made stands for torch's own tensor. Any other that a recorded launch writes
gets a *placeholder*: a tensor of torch's, with no memory, whose history is that of its items.
While there is any such link, launches on cubepy's tensors are looked at too.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cubepy.errors import GradientError, Location
from cubepy.runtime import recording
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import as_torch_dtype
from cubepy.runtime.interop.pytorch import Owner
from cubepy.runtime.memory import Memory
from cubepy.runtime.tensor import Tensor


class Link(NamedTuple):
    placeholder: torch.Tensor
    client: Client
    memory: weakref.ref[Memory]
    dtype: np.dtype[Any]

    def items(self) -> Tensor[Any]:
        """All of the allocation, as the placeholder has it."""
        memory = self.memory()
        assert memory
        shape = tuple(self.placeholder.shape)
        return Tensor(self.client, memory, memory.address, self.dtype, shape, (1,))


listener = recording.Recorder()  # `autograd` puts its own here
_links: weakref.WeakKeyDictionary[Memory, Link] = weakref.WeakKeyDictionary()
_watched: weakref.WeakSet[Memory] = weakref.WeakSet()
_spoilt: dict[int, Any] = {}  # by the id of a leaf: the handle of its hook, and the hook
_node_hooks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
of = _links.get


def owner_of(tensor: Tensor[Any]) -> Owner | None:
    return owner if isinstance(owner := tensor._memory.on_write, Owner) else None


def in_graph(memory: Memory) -> torch.Tensor | None:
    """What stands for this memory, if that needs a gradient."""
    if isinstance(owner := memory.on_write, Owner):
        return owner.tensor if owner.tensor.requires_grad else None
    return found.placeholder if (found := _links.get(memory)) else None


def wants_gradient(values: Iterable[Any]) -> bool:
    """Whether one of cubepy's tensors among these is in the graph, and grad mode is on."""
    tensors = (x for x in values if isinstance(x, Tensor))
    return torch.is_grad_enabled() and any(in_graph(x._memory) is not None for x in tensors)


def watch(memory: Memory) -> None:
    """Has the listener see every step for as long as this memory lives."""
    if memory not in _watched:
        _watched.add(memory)
        recording.listen_while(listener, memory)


def whole(tensor: Tensor[Any]) -> tuple[Tensor[Any], torch.Tensor] | None:
    """All of its allocation, and a placeholder for that. None if torch cannot describe it."""
    memory, dtype, client = tensor._memory, tensor.dtype, tensor.client
    is_within = memory.address <= tensor._first and tensor._last <= memory.address + memory.size
    if dtype.names or not is_within:
        return None
    kind, _, index = client.name.partition(":")
    device = torch.device("cuda", int(index)) if kind == "cuda" else "cpu"
    count = memory.size // dtype.itemsize
    placeholder = torch.empty((), dtype=as_torch_dtype(dtype), device=device).expand(count)
    return Tensor(client, memory, memory.address, dtype, (count,), (1,)), placeholder


def link(items: Tensor[Any], placeholder: torch.Tensor) -> None:
    memory = items._memory
    _links[memory] = Link(placeholder, items.client, weakref.ref(memory), items.dtype)
    watch(memory)


@functools.cache
def _check_requested_inputs() -> None:
    """Makes a backward pass run the hooks of `spoil` for the inputs that it is asked about.

    torch runs none for an input that the graph does not reach, and `materialize_grads` then gives
    it zeros. It has no hook for the start of a pass, so this wraps the function that starts one.
    """
    start = torch.autograd._engine_run_backward

    @functools.wraps(start)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for x in args[4] if len(args) > 4 else ():
            if id(x) in _spoilt:
                _spoilt[id(x)][1](None)
            if node := getattr(x, "grad_fn", None):
                for refuse in list(node.metadata.get(__name__, {}).values()):
                    refuse(None)
        return start(*args, **kwargs)

    torch.autograd._engine_run_backward = checked


def spoil(tensors: Sequence[torch.Tensor], location: Location | None) -> None:
    """A value that depends on these has left the graph, and may come back as a constant.

    So the next backward pass that reaches what they were made from raises an error.
    """
    error = GradientError(
        "a value that needs a gradient left autograd's graph at this line, so the gradient may "
        "lack a part",
        location,
        "launch into one of torch's tensors instead; or, if it is meant as a constant, do this "
        "under torch.no_grad()",
    )

    def refuse(_: Any) -> None:
        while _spoilt:
            _spoilt.popitem()[1][0].remove()
        for hooks in list(_node_hooks.values()):
            hooks.clear()
        raise error

    _check_requested_inputs()
    # Only a tensor's hook runs for the inputs of `autograd.grad`, so each node gets this one's.
    carrier = torch.empty(0, requires_grad=True)
    carrier.register_hook(refuse)
    _node_hooks[id(carrier._backward_hooks)] = carrier._backward_hooks
    leaves = [x for x in tensors if x.requires_grad and x.grad_fn is None]
    pending = [x.grad_fn for x in tensors]
    while pending:
        if (node := pending.pop()) is None or node.metadata.get(__name__):
            continue
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        else:
            node.metadata[__name__] = carrier._backward_hooks
            node._register_hook_dict(carrier)
            pending += [earlier for earlier, _ in node.next_functions]
    for leaf in leaves:
        if id(leaf) not in _spoilt:
            _spoilt[id(leaf)] = leaf.register_hook(refuse), refuse
            weakref.finalize(leaf, _spoilt.pop, id(leaf), None)
