"""The library's functions that memory bounds, beside torch and Triton."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator

import torch
import triton

from benchmarks import triton_peers
from benchmarks.library.cases import Case
from benchmarks.timing import Contender
from cubepy import from_dlpack, kernels

ITEMS = 1 << 28
ROWS, SQUARE = (65536, 4096), (16384, 16384)
_WARPS = (4, 8, 16)


@functools.cache
def _numbers(dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(ITEMS, device="cuda", dtype=dtype)


def data(*shape: int, dtype: torch.dtype = torch.float32, start: int = 0) -> torch.Tensor:
    return _numbers(dtype)[start:][: torch.Size(shape).numel()].view(shape)


def _size(x: torch.Tensor) -> str:
    dtype = {torch.float32: "f32", torch.bfloat16: "bf16"}[x.dtype]
    if x.ndim == 1 and x.numel().bit_count() == 1:
        return f"{dtype} 2^{x.numel().bit_length() - 1}"
    return f"{dtype} {'x'.join(map(str, x.shape))}"


def _check(what: str, found: torch.Tensor, expected: torch.Tensor, error: float) -> None:
    """The `error` is relative to the greatest item of the result."""
    bound = error * float(expected.max())
    pairs = zip(found.reshape(-1).split(1 << 24), expected.reshape(-1).split(1 << 24), strict=True)
    if not all(float((a.double() - b).abs().max()) <= abs(bound) for a, b in pairs):
        sys.exit(f"{what} is wrong")


def _case(
    name: str,
    args: tuple,
    in_torch: Callable[[], torch.Tensor],
    target: float,
    moved: float,
    error: float = 1e-5,
    in_triton: Callable[[int], torch.Tensor] | None = None,
    expected: torch.Tensor | None = None,
) -> Case:
    """`moved` is how many times the size of the first argument must cross the memory bus."""
    x, work = args[0], f"{name}, {_size(args[0])}"
    given = [from_dlpack(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    ours = Contender(functools.partial(getattr(kernels, name), *given), given[0].client.sync)
    expected = in_torch() if expected is None else expected
    error = error and max(error, 2 * torch.finfo(x.dtype).eps)
    _check(work, torch.from_dlpack(ours.run()), expected, error)
    peers = {"torch": Contender(in_torch, torch.cuda.synchronize)}
    in_torch()
    for warps in _WARPS if in_triton else ():
        _check(f"Triton's {work}", in_triton(warps), expected, 100 * error)
        run = functools.partial(in_triton, warps)
        peers[f"Triton, {warps} warps"] = Contender(run, torch.cuda.synchronize)
    return Case(work, ours, peers, dict.fromkeys(peers, target), moved * x.nbytes)


def total(x: torch.Tensor) -> Case:
    def in_triton(warps: int) -> torch.Tensor:
        z = torch.zeros((), device="cuda")
        grid = (triton.cdiv(x.numel(), 16384),)
        triton_peers.total[grid](z, x, x.numel(), 16384, num_warps=warps)
        return z

    return _case("sum", (x,), x.sum, 0.98, 1, 1e-4, in_triton, x.sum(dtype=torch.float64))


def greatest(x: torch.Tensor) -> Case:
    def in_triton(warps: int) -> torch.Tensor:
        z = torch.full((), -torch.inf, device="cuda")
        grid = (triton.cdiv(x.numel(), 16384),)
        triton_peers.greatest[grid](z, x, x.numel(), 16384, num_warps=warps)
        return z

    return _case("max", (x,), x.max, 0.98, 1, 0, in_triton)


def matvec(a: torch.Tensor) -> Case:
    (m, k), x = a.shape, data(a.shape[1], dtype=a.dtype, start=1024)

    def in_triton(warps: int) -> torch.Tensor:
        z = a.new_empty(m)
        triton_peers.matvec[(m,)](z, a, x, k, min(triton.next_power_of_2(k), 4096), num_warps=warps)
        return z

    return _case("matvec", (a, x), lambda: torch.mv(a, x), 0.98, 1, in_triton=in_triton)


def softmax(x: torch.Tensor) -> Case:
    def in_triton(warps: int) -> torch.Tensor:
        z, (m, n) = torch.empty_like(x), x.shape
        triton_peers.softmax[(m,)](z, x, n, triton.next_power_of_2(n), num_warps=warps)
        return z

    return _case("softmax", (x,), lambda: x.softmax(-1), 0.98, 2, in_triton=in_triton)


def cumsum(x: torch.Tensor) -> Case:
    return _case("cumsum", (x, -1), lambda: x.cumsum(-1), 0.90, 2, 1e-4)


def sort(x: torch.Tensor) -> Case:
    return _case("sort", (x,), lambda: x.sort(stable=True).values, 0.90, 2, 0)


def argsort(x: torch.Tensor) -> Case:
    return _case("argsort", (x,), lambda: x.argsort(stable=True), 0.90, 3, 0)


def histogram(x: torch.Tensor, bins: int = 256) -> Case:
    # `histc` rounds items near an edge otherwise than NumPy does.
    edges = torch.linspace(-4, 4, bins + 1, device=x.device)
    exact = sum(
        torch.bucketize(part[part.abs() <= 4], edges[1:-1], right=True).bincount(minlength=bins)
        for part in x.split(1 << 24)
    )
    in_torch = functools.partial(x.histc, bins, -4, 4)
    return _case("histogram", (x, bins, (-4, 4)), in_torch, 0.90, 1, 0, expected=exact)


def layer_norm(x: torch.Tensor) -> Case:
    weight, bias = data(2, x.shape[-1], dtype=x.dtype)
    in_torch = functools.partial(torch.layer_norm, x, weight.shape, weight, bias)
    return _case("layer_norm", (x, weight, bias), in_torch, 1.2, 2)


def rms_norm(x: torch.Tensor) -> Case:
    weight = data(x.shape[-1], dtype=x.dtype)
    in_torch = functools.partial(torch.rms_norm, x, weight.shape, weight, 1e-6)
    return _case("rms_norm", (x, weight), in_torch, 1.2, 2)


def transpose(x: torch.Tensor) -> Case:
    return _case("transpose", (x,), lambda: x.T.contiguous(), 1.2, 2, 0)


def cases() -> Iterator[Case]:
    yield from (make(data(ITEMS)) for make in (total, greatest))
    yield from (matvec(data(*shape)) for shape in (SQUARE, (262144, 1024)))
    yield softmax(data(*ROWS))
    yield cumsum(data(ITEMS))
    yield from (make(data(1 << 26)) for make in (sort, argsort))
    yield histogram(data(ITEMS))
    yield from (make(data(*ROWS)) for make in (layer_norm, rms_norm))
    yield transpose(data(*SQUARE))
