"""`fft`, `ifft`, `rfft`, `irfft`, `fftn` and `ifftn`, with NumPy's conventions.

All are forward complex transforms, whose first and last stages conjugate, scale, pad and cut. A
length with a large prime factor becomes a convolution with a chirp, by Bluestein's method, which
takes two transforms of a power of two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sized
from typing import Any

import numpy as np

from cubepy import Client, Tensor
from cubepy.errors import ArgumentTypeError
from cubepy.kernels.calls import COMPLEX, EVERY_TYPE, FLOATS, Call, DType, constant_table, view
from cubepy.kernels.fft_stages import Ends, prime_factors, transform, turns
from cubepy.kernels.plans import assign, kept, library_function, scratch
from cubepy.kernels.transposition import around
from cubepy.support.arithmetic import next_power_of_two

_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}  # of 1 / n, going forward


@functools.lru_cache(8)
def _chirps(client: Client, dtype: DType, n: int) -> list[Tensor[Any]]:
    """The factors before the convolution, within it, and after it."""
    size, chirp = next_power_of_two(2 * n - 1), turns(np.arange(n, dtype=np.uint64) ** 2, 2 * n)
    response = np.zeros(size, complex)
    response[:n], response[:-n:-1] = chirp.conj(), chirp[1:].conj()
    tables = chirp, np.fft.fft(response) / size, chirp.conj()
    return [constant_table(client, table.astype(dtype)) for table in tables]


def _along(out: Tensor[Any], x: Tensor[Any], axis: int, n: int, ends: Ends) -> None:
    if not x.size:
        assign(out, 0)
        return
    dtype = np.promote_types(out.dtype, np.complex64)
    x, out = around(x, axis), around(out, axis)
    x = view(x, (len(x), min(x.shape[1], n), *x.shape[2:]), x.strides)
    if math.prod(prime_factors(n)) == n:
        return transform(out, x, n, dtype, ends)
    before, within, after = map(kept, _chirps(x.client, dtype, n))
    spectrum = scratch(x.client, (len(x), len(within), *x.shape[2:]), dtype)
    # The conjugate of a forward transform of a conjugate is the inverse transform.
    transform(
        spectrum, x, len(within), dtype, Ends(ends.sign, 1.0, -1.0, before, within, ends.mirror)
    )
    transform(out, spectrum, len(within), dtype, Ends(1.0, ends.real, -ends.imag, after=after))


def _complex_type(call: Call, allows_complex: bool = True) -> DType:
    dtype = call.inputs[0].dtype
    call.require("x", dtype, EVERY_TYPE | COMPLEX if allows_complex else EVERY_TYPE)
    is_single = dtype == np.complex64 or (dtype in FLOATS and dtype.itemsize < 8)
    return np.dtype(np.complex64 if is_single else np.complex128)


def _length(call: Call, given: Any, usual: int) -> int:
    if given is None and usual < 1:
        raise call.refuse(
            f"there is no transform of {usual} items: x has the shape {call.inputs[0].shape}"
        )
    return usual if given is None else call.integer("n", given, 1)


def _ends(call: Call, n: int, norm: Any, is_inverse: bool) -> Ends:
    if not (norm is None or isinstance(norm, str)) or norm not in _POWERS:
        raise call.refuse(f'norm must be "backward", "ortho" or "forward", not {norm!r:.60}')
    scale, sign = n ** -(1 - _POWERS[norm] if is_inverse else _POWERS[norm]), 1.0 - 2 * is_inverse
    return Ends(sign, scale, sign * scale)


def _resized(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _over_axes(call: Call, lengths: Any, axes: Any, norm: Any, is_inverse: bool) -> Tensor[Any]:
    (x,), dtype = call.inputs, _complex_type(call)
    axes = [call.axis(axis, x.ndim) for axis in axes]
    lengths = [_length(call, n, x.shape[axis]) for n, axis in zip(lengths, axes, strict=True)]
    if not axes:
        assign(call.result(x.shape, x.dtype), x)
    for number, (axis, n) in reversed([*enumerate(zip(axes, lengths, strict=True))]):
        shape, ends = _resized(x.shape, axis, n), _ends(call, n, norm, is_inverse)
        found = scratch(call.client, shape, dtype) if number else call.result(shape, dtype)
        _along(found, x, axis, n, ends)
        x = found
    return call.finish()


def _several(call: Call, lengths: Any, axes: Any, norm: Any, is_inverse: bool) -> Tensor[Any]:
    for name, given in (("s", lengths), ("axes", axes)):
        if given is not None and not (np.iterable(given) and isinstance(given, Sized)):
            raise call.refuse(f"{name} is a sequence of ints, not {given!r:.60}", ArgumentTypeError)
    if axes is None:
        axes = range(-(call.inputs[0].ndim if lengths is None else len(lengths)), 0)
    if lengths is None:
        lengths = [None] * len(axes)
    if len(lengths) != len(axes):
        raise call.refuse(f"s and axes must be equally long, unlike {lengths} and {axes}")
    # As in NumPy, -1 and None stand for the axis's own length.
    lengths = [None if n in (-1, None) else call.integer("each of s", n, 1) for n in lengths]
    return _over_axes(call, lengths, axes, norm, is_inverse)


@library_function
def fft(
    x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None
) -> Tensor[Any]:
    """The discrete Fourier transform along an axis, which is first cut or padded to `n` items."""
    return _over_axes(Call("fft", out, x=x), [n], [axis], norm, is_inverse=False)


@library_function
def ifft(
    x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None
) -> Tensor[Any]:
    """The inverse of `fft`."""
    return _over_axes(Call("ifft", out, x=x), [n], [axis], norm, is_inverse=True)


@library_function
def fftn(
    x: Any, s: Any = None, axes: Any = None, norm: str | None = None, *, out: Any = None
) -> Tensor[Any]:
    """`fft` along several axes, or all. `s` has the length for each."""
    return _several(Call("fftn", out, x=x), s, axes, norm, is_inverse=False)


@library_function
def ifftn(
    x: Any, s: Any = None, axes: Any = None, norm: str | None = None, *, out: Any = None
) -> Tensor[Any]:
    """The inverse of `fftn`."""
    return _several(Call("ifftn", out, x=x), s, axes, norm, is_inverse=True)


@library_function
def rfft(
    x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None
) -> Tensor[Any]:
    """The first `n // 2 + 1` items of the `fft` of real numbers. The rest are their conjugates."""
    call = Call("rfft", out, x=x)
    (x,), dtype = call.inputs, _complex_type(call, allows_complex=False)
    n = _length(call, n, x.shape[axis := call.axis(axis, x.ndim)])
    ends = _ends(call, n, norm, is_inverse=False)
    _along(call.result(_resized(x.shape, axis, n // 2 + 1), dtype), x, axis, n, ends)
    return call.finish()


@library_function
def irfft(
    x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None
) -> Tensor[Any]:
    """The inverse of `rfft`: `n` real numbers, by default `2 * (length - 1)`."""
    call = Call("irfft", out, x=x)
    (x,), dtype = call.inputs, np.finfo(_complex_type(call)).dtype
    n = _length(call, n, 2 * x.shape[axis := call.axis(axis, x.ndim)] - 2)
    ends = _ends(call, n, norm, is_inverse=True)._replace(mirror=n)
    _along(call.result(_resized(x.shape, axis, n), dtype), x, axis, n, ends)
    return call.finish()
