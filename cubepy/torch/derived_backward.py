"""`backward="auto"`: an operator's backward runs its function again, with autograd recording."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from cubepy.errors import GradientError
from cubepy.runtime import operator_context
from cubepy.runtime.interop.pytorch import is_transformed
from cubepy.runtime.tensor import Tensor
from cubepy.torch.autograd import to_torch

_AUTOGRAD_KEYS = (
    "AutogradFunctionality",
    "AutogradOther",
    "AutogradNestedTensor",
    "ADInplaceOrView",
)


class DerivedOperator(torch.library.CustomOpDef):  # type: ignore[misc]
    """torch's operators fail under `torch.func.grad`, and drop tangents. So there it is inlined."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _is_in_a_transform():
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            if any(map(is_transformed, tensors)):
                results = self._init_fn.__wrapped__(*args, **kwargs)
                return tree_map_only(Tensor, lambda x: to_torch(x, tensors[0].device), results)
        return self._opoverload(*args, **kwargs)


def _is_in_a_transform() -> bool:
    is_forward = torch.autograd.forward_ad._current_level >= 0
    return bool(is_forward or torch._C._are_functorch_transforms_active())


def save_arguments(
    ctx: Any, inputs: tuple[Any, ...], output: Any, keyword_only_inputs: Any = None
) -> None:
    """An ellipsis, which no operator can take, marks the place of each tensor."""
    ctx.save_for_backward(*(x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)))
    ctx.arguments = tree_map_only(torch.Tensor, lambda _: ..., inputs)
    ctx.keywords = keyword_only_inputs or {}


def derived_backward(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = iter(ctx.saved_tensors)
        arguments = tree_map(lambda x: next(saved) if x is ... else x, tuple(ctx.arguments))
        # torch leaves out the arguments at the end that have their default values.
        needs = [*ctx.needs_input_grad, *[False] * len(arguments)][: len(arguments)]
        if operator_context.is_tracing():
            found = list(map(_shapes, arguments, needs))
        else:
            found = _gradients(name, function, arguments, ctx.keywords, needs, grads)
        return tuple(found)[: len(ctx.needs_input_grad)]

    return backward


def _each(function: Callable[[Any], Any], argument: Any, need: Any, otherwise: Any) -> Any:
    """`function` of each tensor that needs a gradient, and `otherwise` of the rest."""
    if isinstance(need, list | tuple):
        return [_each(function, *pair, otherwise) for pair in zip(argument, need, strict=True)]
    return function(argument) if need else otherwise(argument)


def _shapes(argument: Any, need: Any) -> Any:
    return _each(lambda x: x.new_empty(x.shape), argument, need, lambda _: None)


def _gradients(
    name: str,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    needs: list[Any],
    grads: tuple[Any, ...],
) -> list[Any]:
    sources: list[torch.Tensor] = []

    def as_source(x: torch.Tensor) -> torch.Tensor:
        sources.append(x.detach().requires_grad_())
        return sources[-1]

    def as_constant(x: Any) -> Any:
        return tree_map_only(torch.Tensor, torch.Tensor.detach, x)

    # Inside an operator, as under torch.compile, autograd is switched off at a lower level too.
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in _AUTOGRAD_KEYS:
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        given = _each(as_source, arguments, needs, as_constant)
        device, state = sources[0].device, _random_state(sources[0].device)
        results = tree_leaves(function(*given, **keywords))
        if _random_state(device) != state:
            raise GradientError(
                f"{name} draws random numbers, so its backward cannot run it again",
                hint="pass the random numbers, or a seed, as an argument",
            )
        outputs = [to_torch(x, device) if isinstance(x, Tensor) else x for x in results]
        pairs = zip(outputs, tree_leaves(grads), strict=True)
        used = [(x, g) for x, g in pairs if g is not None and getattr(x, "requires_grad", False)]
        targets, seeds = [x for x, _ in used], [g.detach() for _, g in used]
        found = iter(
            torch.autograd.grad(targets, sources, seeds, materialize_grads=True)
            if used
            else map(torch.zeros_like, sources)
        )
    return list(
        _each(lambda _: next(found).detach().contiguous(), arguments, needs, lambda _: None)
    )


def _random_state(device: torch.device) -> tuple[bytes, int]:
    on_gpu = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    offset = torch.cuda.default_generators[device.index].get_offset() if on_gpu else 0
    return torch.get_rng_state().numpy().tobytes(), offset
