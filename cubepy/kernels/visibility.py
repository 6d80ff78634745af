"""Which keys each query of `attention` sees. The helpers take numbers or tiles."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cubepy import Comptime, Tensor, cube


class Visibility(NamedTuple):
    """The options of a call. `mask` has been broadcast to (batch, heads, queries, keys)."""

    causal: Comptime[str]  # "", "start" or "end"
    queries: int
    window: int | None
    mask: Tensor[Any] | None
    lengths: Tensor[Any] | None
    pages: Tensor[Any] | None

    @property
    def hides_more_than_causal(self) -> bool:
        """Whether anything but `causal` is given."""
        return any(x is not None for x in (self.window, self.mask, self.lengths, self.pages))


@cube
def length_of(visible: Any, item: int, capacity: int) -> int:
    if visible.lengths is None:
        return capacity
    length = int(visible.lengths[item])
    assert 0 <= length <= capacity, (
        f"attention: a length is {length}, but there are {capacity} keys"
    )
    return length


@cube
def keys_seen(visible: Any, query: Any, length: int) -> tuple[Any, Any]:
    """The start and the end of the keys that a query, or a tile of them, sees."""
    end: Any = length
    if visible.causal:
        end = query + 1 + (length - visible.queries if visible.causal == "end" else 0)
    return 0 if visible.window is None else end - visible.window, np.minimum(end, length)


@cube
def with_mask(scores: Any, mask: Any) -> Any:
    if mask.dtype.kind == "b":
        return np.where(mask, scores, -math.inf)
    return scores + mask.astype(scores.dtype)
