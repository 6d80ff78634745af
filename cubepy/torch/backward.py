"""Lets a backward launch kernels, though torch's compiler traces it.

torch traces a backward on fake tensors, which a kernel cannot take. So a backward that turns out to
use cubepy goes into the graph as one opaque operator. That operator's arguments are the tensors and
symbolic sizes of the context and the gradients, and a pickle of everything else, as a string.
"""

from __future__ import annotations

import base64
import io
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from cubepy.errors import ArgumentTypeError, LaunchError
from cubepy.runtime.interop.pytorch import has_no_memory
from cubepy.torch.calls import Running, Tracing, storage_of
from cubepy.torch.operators import define


class _RunningBackward(Running):
    """Runs a backward, and notes whether it uses cubepy."""

    was_used = False

    def skips_launch(self) -> bool:
        self.was_used = True
        return False

    def import_array(self, x: torch.Tensor) -> Any:
        self.was_used = True
        return super().import_array(x)


class _NotDifferentiable(torch.autograd.Function):  # type: ignore[misc]
    """Refuses a second derivative. Autograd would treat what a kernel wrote as a constant."""

    @staticmethod
    def forward(ctx: Any, what: str, gradient: torch.Tensor, *sources: Any) -> torch.Tensor:
        ctx.what = what
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise LaunchError(
            f"{ctx.what} launches kernels, so it cannot be differentiated: "
            "make those launches an operator with a backward of its own"
        )


class _Anchor(torch.autograd.Function):  # type: ignore[misc]
    """Stands for tensors in autograd's graph, without keeping their items."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        return torch.empty(0)


def _with_anchor(setup_context: Callable[..., None]) -> Callable[..., None]:
    """A gradient depends on the operator's inputs, even if they were saved in some other form."""

    def setup(ctx: Any, inputs: tuple[Any, ...], **others: Any) -> None:
        setup_context(ctx=ctx, inputs=inputs, **others)
        saved = set(map(id, ctx.to_save or ()))
        tensors = (x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor))
        rest = [x for x in tensors if x.requires_grad and id(x) not in saved]
        if rest and not (_get_current_dispatch_mode() or any(map(has_no_memory, rest))):
            with torch.enable_grad():
                ctx._pt_anchors = [_Anchor.apply(*rest)]

    return setup


def register_backward(
    name: str,
    register: Callable[..., None],
    backward: Callable[..., Any],
    /,
    *,
    setup_context: Callable[..., None] | None = None,
) -> None:
    """Gives `register`, which is torch's `register_autograd`, a backward that can be traced."""
    what = f"the backward of {name}"

    def as_operator(tensors: list[torch.Tensor], sizes: list[int], rest: str) -> list[torch.Tensor]:
        state, grads = _Unpacker(tensors, sizes, rest).load()
        found = tree_leaves(backward(SimpleNamespace(**state), *grads))
        return _unshared([x for x in found if x is not None], tensors)

    opaque = define(f"{name}_cubepy_backward", as_operator)

    def run(ctx: Any, *grads: Any) -> Any:
        saved = ctx.saved_tensors  # under checkpointing, it can be read only once
        state = {key: value for key, value in vars(ctx).items() if not key.startswith("_pt_")}
        state |= {"saved_tensors": saved, "needs_input_grad": ctx.needs_input_grad}
        args, values = (SimpleNamespace(**state), *grads), [*grads, *saved]
        tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
        if not (_get_current_dispatch_mode() or any(map(has_no_memory, tensors))):
            running = _RunningBackward(what, values, [])
            results = running.call(backward, args, {})
            if not (running.was_used and torch.is_grad_enabled()):
                return results
            tensors += getattr(ctx, "_pt_anchors", ())
            return tree_map_only(
                torch.Tensor, lambda x: _NotDifferentiable.apply(what, x, *tensors), results
            )
        tracing = Tracing(what, values)
        fakes = tracing.call(backward, args, {})
        if not tracing.was_used:
            return fakes
        found = iter(opaque(*_packed(what, (state, grads))))
        return tree_map_only(torch.Tensor, lambda _: next(found), fakes)

    register(run, setup_context=_with_anchor(setup_context) if setup_context else _save_tensors)


def _save_tensors(ctx: Any, inputs: tuple[Any, ...], **_: Any) -> None:
    ctx.save_for_backward(*(x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)))


def _unshared(results: list[Any], given: list[torch.Tensor]) -> list[Any]:
    """Clones the results that alias an input or each other, since no operator's results may."""
    seen = set(map(storage_of, given))
    for n, x in enumerate(results):
        if isinstance(x, torch.Tensor):
            results[n] = x.clone() if storage_of(x) in seen else x
            seen.add(storage_of(x))
    return results


class _Packer(pickle.Pickler):
    """Leaves tensors and symbolic sizes out of the pickle, and lists them in `held`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.held: tuple[list[torch.Tensor], list[Any]] = [], []

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, torch.SymFloat | torch.SymBool):
            return None, float(thing) if isinstance(thing, torch.SymFloat) else bool(thing)
        if not isinstance(thing, torch.Tensor | torch.SymInt):
            return None
        kind = int(isinstance(thing, torch.SymInt))
        self.held[kind].append(thing)
        return kind, len(self.held[kind]) - 1


def _packed(what: str, value: Any) -> tuple[list[torch.Tensor], list[Any], str]:
    packer = _Packer(file := io.BytesIO())
    try:
        packer.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ArgumentTypeError(f"to compile {what}, its ctx must pickle: {error}") from error
    return *packer.held, base64.b64encode(file.getvalue()).decode()


class _Unpacker(pickle.Unpickler):
    """Puts them back. As a local class it would keep the tensors in a reference cycle, and
    torch's CUDA graphs refuse tensors that outlive their run.
    """

    def __init__(self, tensors: list[torch.Tensor], sizes: list[int], rest: str) -> None:
        super().__init__(io.BytesIO(base64.b64decode(rest)))
        self.held = tensors, sizes

    def persistent_load(self, key: Any) -> Any:
        kind, which = key
        return which if kind is None else self.held[kind][which]
