"""`attention`: its arguments, and the choice between two kernels."""

from __future__ import annotations

from typing import Any, Literal

from cubepy import Tensor
from cubepy.errors import ArgumentTypeError
from cubepy.kernels.calls import BOOLS, FLOATS, Call, broadcast, name_of
from cubepy.kernels.cpu_decoding import check_lengths_and_pages
from cubepy.kernels.dense_attention import attend_densely
from cubepy.kernels.masked_attention import attend, has_few_queries
from cubepy.kernels.plans import assign, library_function
from cubepy.kernels.visibility import Visibility

_MOST_SCALE = 1e37  # between this and its inverse, the kernels' scales are normal f32 numbers


def checked_scale(call: Call, given: Any) -> float:
    if given is None:
        return float(max(call.inputs[0].shape[3], 1) ** -0.5)
    if (scale := call.number("scale", given)) and not 1 / _MOST_SCALE <= abs(scale) <= _MOST_SCALE:
        raise call.refuse(
            f"scale must be 0, or have a size from {1 / _MOST_SCALE:g} to {_MOST_SCALE:g}, "
            f"unlike {scale:g}"
        )
    return scale


def _check_tensors(call: Call) -> None:
    q, k, v, _, _, pages = call.inputs[:6]
    call.require("q", q.dtype, FLOATS)
    if not q.dtype == k.dtype == v.dtype:
        types = ", ".join(name_of(x.dtype) for x in (q, k, v))
        raise call.refuse(f"q, k and v must have one type, not {types}", ArgumentTypeError)
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and q.shape[3] == k.shape[3]
        and (pages is not None or len(q) == len(k))
    ):
        first = "batch, key heads, n" if pages is None else "page, key heads, page length"
        raise call.refuse(
            f"q, k and v must have the shapes (batch, heads, m, d), ({first}, d) and "
            f"({first}, e), not {q.shape}, {k.shape} and {v.shape}"
        )
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise call.refuse(f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]}")


def _for_each_item(call: Call, name: str, given: Tensor[Any] | None, ndim: int) -> Any:
    """Checks `lengths` or `pages`."""
    if given is None:
        return None
    given, batch = call.integers(name, given), len(call.inputs[0])
    if given.ndim != ndim or len(given) != batch:
        wanted = f"({batch},{' pages' * (ndim - 1)})"
        raise call.refuse(f"{name} must have the shape {wanted}, not {given.shape}")
    return given


def checked_visibility(call: Call, causal: Any, window: Any) -> Visibility:
    """The call's inputs start with `q`, `k`, `v`, `mask`, `lengths` and `pages`."""
    _check_tensors(call)
    q, k, _, mask, lengths, pages = call.inputs[:6]
    lengths = _for_each_item(call, "lengths", lengths, 1)
    pages = _for_each_item(call, "pages", pages, 2)
    if isinstance(causal, str) and causal != "end":
        raise call.refuse(f'causal must be True, False or "end", not {causal!r:.60}')
    kind = causal if isinstance(causal, str) else "start" * call.flag("causal", causal)
    if window is not None:
        window = min(call.integer("window", window, 1), 1 << 48)
        if not kind and q.shape[2] > 1:
            raise call.refuse(
                'window counts back from each query, so it needs causal=True or "end"'
            )
    if mask is not None:
        call.require("mask", mask.dtype, BOOLS | FLOATS)
        keys = k.shape[2] * (1 if pages is None else pages.shape[1])
        mask = broadcast(call, "mask", mask, (*q.shape[:3], keys))
    is_needless = kind == "end" and q.shape[2] == 1
    return Visibility("" if is_needless else kind, q.shape[2], window, mask, lengths, pages)


def is_dense(q: Tensor[Any], k: Tensor[Any], visible: Visibility) -> bool:
    """Whether there are many queries, and each sees a run of one key or more from the first."""
    is_plain = not (visible.hides_more_than_causal or has_few_queries(q))
    return is_plain and (visible.causal != "end" or q.shape[2] <= k.shape[2])


def offset_of(k: Tensor[Any], visible: Visibility) -> int | None:
    return {"": None, "start": 0, "end": k.shape[2] - visible.queries}[visible.causal]


@library_function
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | Literal["end"] = False,
    scale: float | None = None,
    mask: Any = None,
    lengths: Any = None,
    pages: Any = None,
    window: int | None = None,
    out: Any = None,
) -> Tensor[Any]:
    """`softmax(q @ k.mT * scale) @ v`, for tensors of (batch, heads, length, width).

    `scale` is `1 / sqrt(width)` unless given. `k` and `v` may have fewer heads than `q`. With
    `causal`, query `i` sees the keys up to `i`; `"end"` lines the last query up with the last key.
    `window` is how many of the latest keys a query sees. `mask` is true where a key takes part, or
    holds floats to add to the scores. Item `b` has `lengths[b]` keys. With `pages`, of (batch,
    pages), `k` and `v` are pools of (page, heads, page length, width).
    """
    call = Call("attention", out, q=q, k=k, v=v, mask=mask, lengths=lengths, pages=pages)
    visible, (q, k, v) = checked_visibility(call, causal, window), call.inputs[:3]
    scale, result = checked_scale(call, scale), call.result((*q.shape[:3], v.shape[3]), q.dtype)
    if not (result.size and v.size):
        check_lengths_and_pages(k, visible, len(q))
        assign(result, False)
    elif is_dense(q, k, visible):
        attend_densely(result, q, k, v, scale, offset_of(k, visible))
    else:
        attend(result, q, k, v, scale, visible)
    return call.finish()
