"""Chooses the tensors that are a recorded call's inputs in torch's graph: its *roots*.

A tape finds gradients by address, so no two roots may overlap. Arguments that do are copied. If the
call writes one of them, their common base is the root instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from cubepy.errors import GradientError
from cubepy.gradients.callers import callers_location
from cubepy.launch.premises import are_disjoint
from cubepy.runtime.tensor import Tensor
from cubepy.torch import links


def unwrapped(x: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def _span(x: torch.Tensor) -> tuple[str, int, int]:
    x = unwrapped(x)
    items = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) + 1
    first = x.data_ptr() if x.numel() and not x.is_meta else 0
    return str(x.device), first, first + items * x.element_size() * bool(first)


class _Form:
    def __init__(self, x: torch.Tensor) -> None:
        self._shape, self._strides = tuple(x.shape), x.stride()


def _repeats_items(x: torch.Tensor) -> bool:
    return not (x.is_contiguous() or are_disjoint(_Form(x)))


def _is_tangled(group: list[torch.Tensor]) -> bool:
    return len(group) > 1 or (group[0].requires_grad and _repeats_items(group[0]))


class Roots:
    def __init__(self, values: Sequence[Any], may_copy: bool) -> None:
        self._values = values
        self.tensors: list[torch.Tensor] = []
        self.copies: set[int] = set()  # the numbers of the roots that are copies of arguments
        self._numbers: dict[int, int] = {}  # of each argument's root, by the argument's id
        self._views: set[int] = set()  # the ids of the arguments that are views of their roots
        owners = [links.owner_of(x) for x in values if isinstance(x, Tensor)]
        # The memory of the arguments that `from_dlpack` made.
        self.linked = [x._memory for x in values if isinstance(x, Tensor) and links.owner_of(x)]
        fixed = {id(x.tensor): x.tensor for x in owners if x}
        given = fixed | {id(x): x for x in values if isinstance(x, torch.Tensor)}

        def needs_base(group: list[torch.Tensor]) -> bool:
            return _is_tangled(group) and not (may_copy and fixed.keys().isdisjoint(map(id, group)))

        # A base may reach further arguments, which then belong to its group.
        bases = map(_common_base, filter(needs_base, _overlapping(list(given.values()))))
        for group in _overlapping([*given.values(), *bases]):
            if not _is_tangled(group):
                self._add(group[0], group)
            elif not needs_base(group):
                for x in group:
                    self.copies.add(len(self.tensors))
                    self._add(x.clone(memory_format=torch.contiguous_format), [x])
            else:
                self._add(_common_base(group), group)
                self._views.update(map(id, group))

    def _add(self, root: torch.Tensor, arguments: list[torch.Tensor]) -> None:
        self._numbers.update({id(x): len(self.tensors) for x in arguments})
        self.tensors.append(root)

    def substituted(self, roots: Sequence[torch.Tensor]) -> list[Any]:
        """The call's values, in terms of these stand-ins for the roots."""

        def substitute(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            root = roots[self._numbers[id(x)]]
            is_view = id(x) in self._views
            return root.as_strided(x.shape, x.stride(), x.storage_offset()) if is_view else root

        return list(map(substitute, self._values))


def _overlapping(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups: list[list[torch.Tensor]] = []
    reach = "", 0
    for (device, first, last), n in sorted((_span(x), n) for n, x in enumerate(tensors)):
        if (device, first) >= reach:
            groups.append([])
        groups[-1].append(tensors[n])
        reach = max(reach, (device, last))
    return groups


def _common_base(group: list[torch.Tensor]) -> torch.Tensor:
    base = group[0] if group[0]._base is None else group[0]._base

    def follows_base(x: torch.Tensor) -> bool:
        is_tracked = x.grad_fn is not None if base.requires_grad else not x.requires_grad
        return x is base or (x._base is base and x.dtype == base.dtype and is_tracked)

    if not all(map(follows_base, group)) or (base.requires_grad and _repeats_items(base)):
        raise GradientError(
            "these arguments share memory, but autograd does not know them as views of one tensor",
            callers_location(),
            "pass a clone() of the one that is only read",
        )
    return base
