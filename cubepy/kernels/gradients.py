"""The derivatives of the library's functions, for tapes and for autograd.

A rule takes the result's cotangent `g`, the names of the arguments whose gradients are `wanted`,
and the call's arguments by name. Some are written out. Others differentiate a plain version of the
function, from `plain_versions`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from cubepy import ABSOLUTE_POS, Tape, Tensor, cube, kernels, ufunc
from cubepy.gradients.calls import Rule
from cubepy.kernels import plain_versions
from cubepy.kernels.attention_gradients import attention_backward, is_fused
from cubepy.kernels.calls import Call, stretched
from cubepy.kernels.convolution import axes_of
from cubepy.kernels.convolution_gradients import filter_gradient, input_gradient
from cubepy.kernels.plain_versions import widened
from cubepy.kernels.transposition import converted

Gradients = dict[str, Tensor[Any]]
Names = Collection[str]
G = TypeVar("G")
P = TypeVar("P")

# These give integers, or depend on no tensor.
RULES = dict.fromkeys(
    "argmax argmin argsort flatnonzero histogram dequantize".split(),
    Rule(None),
)


def rule_for(function: str, options: dict[str, Any]) -> Rule | None:
    """None if the tape is to record the call's own steps, as it does for a user's activation."""
    return RULES.get(function) if options.get("activation") is None else None


def _rule(*functions: str, inputs: str = "x", saved: str = "") -> Callable[[Any], Any]:
    def register(backward: Any) -> Any:
        for name in functions:
            own = functools.partial(backward, name) if len(functions) > 1 else backward
            RULES[name] = Rule(own, inputs.split(), saved.split())
        return backward

    return register


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    given = range(ndim) if axis is None or not ndim else np.atleast_1d(axis).tolist()
    return tuple(n % ndim for n in given)


def _with_kept_axes(reduced: Tensor[Any], x: Tensor[Any], axis: Any) -> Tensor[Any]:
    axes = _axes(axis, x.ndim)
    return reduced.reshape([1 if n in axes else size for n, size in enumerate(x.shape)])


def _summed_to(x: Tensor[Any], shape: tuple[int, ...]) -> Tensor[Any]:
    """Undoes broadcasting."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(n for n, size in enumerate(padded) if size != x.shape[n])
    return (kernels.sum(x, axes) if axes else x).reshape(shape)


def _flipped(x: Tensor[Any], axis: int) -> Tensor[Any]:
    flipped: Tensor[Any] = x[(slice(None),) * (axis % x.ndim) + (slice(None, None, -1),)]
    return flipped


def _as_three_axes(x: Tensor[Any], axis: int | None) -> Tensor[Any]:
    """Those before `axis`, it, and those after. With None, the middle one has all the items."""
    if axis is None or not x.ndim:
        return x.reshape(1, x.size, 1)
    axis %= x.ndim
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


@_rule("sum")
def _sum(g: Tensor[Any], wanted: Names, x: Tensor[Any], axis: Any, **_: Any) -> Gradients:
    return {"x": stretched(_with_kept_axes(g, x, axis), x.shape)}


@ufunc
def _is_tie(x: Any, best: Any) -> Any:
    return np.int32(x == best or x != x)


@ufunc
def _share(g: Any, is_tie: Any, ties: Any) -> Any:
    return g / g.dtype(ties) if is_tie else g.dtype(0)


@_rule("max", "min", saved="x result")
def _extreme(
    name: str, g: Tensor[Any], wanted: Names, x: Any, axis: Any, result: Any, **_: Any
) -> Gradients:
    is_tie = _is_tie(x, _with_kept_axes(result, x, axis))
    ties = kernels.sum(is_tie, _axes(axis, x.ndim), keepdims=True, dtype=np.int32)
    return {"x": _share(_with_kept_axes(g, x, axis), is_tie, ties)}


@_rule("cumsum")
def _cumsum(g: Tensor[Any], wanted: Names, x: Tensor[Any], axis: Any, **_: Any) -> Gradients:
    axis = axis or 0
    return {"x": _flipped(kernels.cumsum(_flipped(g, axis), axis), axis).reshape(x.shape)}


@_rule("transpose")
def _transpose(g: Tensor[Any], wanted: Names, x: Tensor[Any], axes: Any, **_: Any) -> Gradients:
    return {
        "x": kernels.transpose(
            g, None if axes is None else np.argsort(_axes(axes, x.ndim)).tolist()
        )
    }


def _product(a: Tensor[Any], b: Tensor[Any], factors: np.dtype[Any], like: Any) -> Tensor[Any]:
    """As torch does, it multiplies in the type of the factors. It sums in that of `like`."""
    factors = like.dtype if factors.itemsize < 2 or factors.kind in "iub" else factors
    a, b = (x if x.dtype == factors else x.astype(factors) for x in (a, b))
    return kernels.matmul(a, b, dtype=like.dtype)


@_rule("matmul", inputs="a b", saved="a b")
def _matmul(g: Tensor[Any], wanted: Names, a: Any, b: Any, **_: Any) -> Gradients:
    left, right, found = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, {}
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    g = g.reshape(*batch, left.shape[-2], right.shape[-1])
    factors = a.dtype if a.dtype == b.dtype else g.dtype
    if "a" in wanted:
        found["a"] = _summed_to(_product(g, right.mT, factors, g), left.shape).reshape(a.shape)
    if "b" in wanted:
        if right.ndim == 2:  # one product for the whole batch
            rows = math.prod(g.shape[:-1])
            left, g = left.reshape(rows, left.shape[-1]), g.reshape(rows, g.shape[-1])
        found["b"] = _summed_to(_product(left.mT, g, factors, g), right.shape).reshape(b.shape)
    return found


@_rule("matvec", inputs="a x", saved="a x")
def _matvec(g: Tensor[Any], wanted: Names, a: Any, x: Any, **_: Any) -> Gradients:
    names = [name for name, own in (("a", "a"), ("b", "x")) if own in wanted]
    found: Gradients = _matmul(g, names, a, x[..., None])
    return found | ({"x": found["b"][..., 0]} if "b" in found else {})


@ufunc
def _times(g: Any, y: Any) -> Any:
    return g * y if g != 0 else g


@ufunc
def _softmax_slope(g: Any, y: Any, mean: Any) -> Any:
    return g.dtype(0) if g == mean else (g - mean) * y


@_rule("softmax", saved="result")
def _softmax(g: Tensor[Any], wanted: Names, axis: int, result: Any, **_: Any) -> Gradients:
    return {"x": _softmax_slope(g, result, kernels.sum(_times(g, result), axis, keepdims=True))}


@cube(launch=True)
def _put_back(out: Tensor[G], places: Tensor[P], g: Tensor[G]) -> None:
    line, inner = divmod(ABSOLUTE_POS, g.shape[2])
    outer, along = divmod(line, g.shape[1])
    out[outer, places[outer, along, inner], inner] = g[outer, along, inner]


def _unpicked(g: Tensor[Any], places: Tensor[Any], x: Tensor[Any], axis: int | None) -> Gradients:
    out = g.client.zeros(x.shape, g.dtype)
    _put_back.forall(g.size)(*(_as_three_axes(each, axis) for each in (out, places, g)))
    return {"x": out}


@_rule("sort", saved="x")
def _sort(
    g: Tensor[Any], wanted: Names, x: Any, axis: Any, descending: bool, **_: Any
) -> Gradients:
    return _unpicked(g, kernels.argsort(x, axis, descending=descending), x, axis)


@_rule("topk", saved="result1")
def _topk(g: Tensor[Any], wanted: Names, x: Any, axis: int, result1: Any, **_: Any) -> Gradients:
    return _unpicked(g, result1, x, axis)


@cube(launch=True)
def _add_back(out: Tensor[G], indices: Tensor[P], g: Tensor[G]) -> None:
    line, inner = divmod(ABSOLUTE_POS, g.shape[2])
    outer, along = divmod(line, g.shape[1])
    place = int(indices[along])
    out[outer, place + out.shape[1] if place < 0 else place, inner] += g[outer, along, inner]


@_rule("take", saved="indices")
def _take(g: Tensor[Any], wanted: Names, x: Any, indices: Any, axis: Any, **_: Any) -> Gradients:
    lines = _as_three_axes(out := g.client.zeros(x.shape, g.dtype), axis)
    if not isinstance(indices, Tensor):
        indices = g.client.array(indices)
    g = g.reshape(len(lines), indices.size, lines.shape[2])
    _add_back.forall(g.size)(lines, indices.reshape(-1), g)
    return {"x": out}


_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


@ufunc
def _real_part(z: Any) -> Any:
    return z.real


def _resized(found: Tensor[Any], shape: tuple[int, ...]) -> Tensor[Any]:
    """Cut, or padded with zeros."""
    if found.shape == shape:
        return found
    common = tuple(map(slice, map(min, found.shape, shape)))
    (padded := found.client.zeros(shape, found.dtype))[common] = found[common]
    return padded


def _fitted(found: Tensor[Any], x: Tensor[Any]) -> Gradients:
    """Undoes the cutting or padding of `x`, and its conversion to complex numbers."""
    return {"x": _resized(found if x.dtype.kind == "c" else _real_part(found), x.shape)}


@_rule("fft", "ifft", "fftn", "ifftn")
def _fourier(
    name: str, g: Tensor[Any], wanted: Names, x: Any, norm: Any, **given: Any
) -> Gradients:
    """The adjoint is the inverse transform, with the opposite scaling."""
    axes, lengths = given.get("axis", given.get("axes")), given.get("s")
    if axes is None and lengths is not None:
        axes = range(-len(lengths), 0)
    inverse, axes = kernels.fft if name.startswith("i") else kernels.ifft, _axes(axes, x.ndim)
    for n, axis in enumerate(axes):
        g = inverse(g, None, axis, _OPPOSITE_NORMS[norm])
        if lengths is not None and axis in axes[n + 1 :]:  # a repeated axis had another length
            length = lengths[axes.index(axis, n + 1)]
            length = x.shape[axis] if length in (None, -1) else length
            g = _resized(g, (*g.shape[:axis], length, *g.shape[axis + 1 :]))
    return _fitted(g, x)


@_rule("rfft")
def _rfft(g: Any, wanted: Names, x: Any, n: Any, axis: int, norm: Any, **_: Any) -> Gradients:
    return _fitted(kernels.ifft(g, n or x.shape[axis], axis, _OPPOSITE_NORMS[norm]), x)


@ufunc
def _doubled(z: Any) -> Any:
    return z + z


@_rule("irfft")
def _irfft(g: Any, wanted: Names, x: Any, axis: int, norm: Any, **_: Any) -> Gradients:
    found = kernels.rfft(g, None, axis, _OPPOSITE_NORMS[norm])
    # Each of these frequencies also stands for its negative, so it counts twice.
    mirrored = _as_three_axes(found, axis)[:, 1 : (g.shape[axis] + 1) // 2]
    _doubled(mirrored, out=mirrored)
    return _fitted(found, x)


def _by_differentiating(
    plain: Callable[..., Tensor[Any]], g: Tensor[Any], wanted: Names, **arguments: Any
) -> Gradients:
    # Each source gets memory of its own, in which its gradient is also added up in 32 bits.
    sources = {name: widened(arguments[name], copy=True) for name in wanted}
    with Tape() as tape:
        result = plain(**arguments | sources)
    return dict(zip(sources, tape.gradient(result, [*sources.values()], g), strict=True))


@_rule("attention", inputs="q k v mask", saved="q k v mask lengths pages result")
def _attention(g: Tensor[Any], wanted: Names, **given: Any) -> Gradients:
    q, k, v, result = (given[name] for name in ("q", "k", "v", "result"))
    if "mask" in wanted or not is_fused(q, v, given["pages"]):
        return _by_differentiating(plain_versions.attention, g, wanted, **given)
    options = {name: given[name] for name in ("causal", "scale", "mask", "lengths", "window")}
    found = attention_backward(q, k, v, result, converted(g, q.dtype), **options)
    return {name: converted(x, g.dtype) for name, x in zip("qkv", found, strict=True)}


@ufunc
def _scaled(g: Any, scale: Any) -> Any:
    return g * g.dtype(scale)


@_rule("linear", inputs="x w bias residual scale", saved="x w scale")
def _linear(g: Tensor[Any], wanted: Names, x: Any, w: Any, scale: Any, **given: Any) -> Gradients:
    added = (name for name in ("bias", "residual") if name in wanted)
    found = {name: _summed_to(g, given[name].shape) for name in added}
    # The products take the type of `x`, unless the weights might not fit it.
    is_mixed = isinstance(w, Tensor) and w.dtype.itemsize > 1 and w.dtype != x.dtype
    factors = g.dtype if is_mixed or x.dtype.itemsize == 1 else x.dtype
    w = w if isinstance(w, Tensor) else kernels.dequantize(w, dtype=factors)
    if "scale" in wanted:  # the product was not kept, so it is computed again
        found["scale"] = _summed_to(_scaled(g, kernels.linear(x, w, dtype=g.dtype)), scale.shape)
    if scale is not None:
        g = _scaled(g, scale if isinstance(scale, Tensor) else float(scale))
    rows = converted(g, factors).reshape(math.prod(g.shape[:-1]), len(w))
    if "x" in wanted:
        found["x"] = _product(rows, w, factors, g).reshape(x.shape)
    if "w" in wanted:
        found["w"] = _product(rows.T, x.reshape(len(rows), w.shape[1]), factors, g)
    return found


@_rule("conv2d", inputs="x w bias", saved="x w")
def _conv2d(g: Tensor[Any], wanted: Names, x: Any, w: Any, **given: Any) -> Gradients:
    seeds, images = (g, x) if x.ndim == 4 else (g[None], x[None])
    options = (given[name] for name in ("stride", "padding", "dilation"))
    axes, groups = axes_of(Call("conv2d", None, x=x), images, w, *options), given["groups"]
    found = {"bias": kernels.sum(seeds, (0, 2, 3))} if "bias" in wanted else {}
    seeds = converted(seeds, x.dtype)
    if "x" in wanted:
        of_images = input_gradient(seeds, images, w, axes, groups)
        found["x"] = converted(of_images, g.dtype).reshape(x.shape)
    if "w" in wanted:
        found["w"] = filter_gradient(seeds, images, w, axes, groups)
    return found


for _name, (_inputs, _others) in {
    "layer_norm": ("x weight bias", ""),
    "rms_norm": ("x weight", ""),
    "csr_matvec": ("data x", "indptr indices"),
    "grouped_matmul": ("x w", "offsets"),
}.items():
    _backward = functools.partial(_by_differentiating, getattr(plain_versions, _name))
    _rule(_name, inputs=_inputs, saved=f"{_inputs} {_others}")(_backward)
