"""The usual Triton kernels for work that memory bounds."""

import triton
import triton.language as tl


@triton.jit
def add(z, x, y, n, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(z + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def softmax(z, x, n, N: tl.constexpr):
    column, start = tl.arange(0, N), tl.program_id(0) * n
    v = tl.load(x + start + column, column < n, -float("inf"))
    e = tl.exp(v - tl.max(v))
    tl.store(z + start + column, e * (1 / tl.sum(e)), column < n)


@triton.jit
def layer_norm(z, x, weight, bias, n, N: tl.constexpr):
    column, start = tl.arange(0, N), tl.program_id(0) * n
    inside = column < n
    v = tl.load(x + start + column, inside, 0.0)
    centred = v - tl.sum(v) / N
    scale = tl.rsqrt(tl.sum(centred * centred) / N + 1e-5)
    result = centred * scale * tl.load(weight + column, inside) + tl.load(bias + column, inside)
    tl.store(z + start + column, result, inside)


@triton.jit
def transpose(z, x, n, N: tl.constexpr):
    rows = tl.program_id(1) * N + tl.arange(0, N)
    columns = tl.program_id(0) * N + tl.arange(0, N)
    v = tl.load(
        x + columns[:, None] * n + rows[None, :], (columns[:, None] < n) & (rows[None, :] < n)
    )
    inside = (rows[:, None] < n) & (columns[None, :] < n)
    tl.store(z + rows[:, None] * n + columns[None, :], tl.trans(v), inside)


@triton.jit
def cumsum(z, x, n, N: tl.constexpr):
    column, start = tl.arange(0, N), tl.program_id(0) * n
    v = tl.load(x + start + column, column < n, 0.0)
    tl.store(z + start + column, tl.cumsum(v, 0), column < n)


@triton.jit
def total(z, x, n, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.atomic_add(z, tl.sum(tl.load(x + at, at < n, 0.0)), sem="relaxed")


@triton.jit
def greatest(z, x, n, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.atomic_max(z, tl.max(tl.load(x + at, at < n, -float("inf"))), sem="relaxed")


@triton.jit
def matvec(z, a, x, k, N: tl.constexpr):
    row, sums = tl.program_id(0), tl.zeros((N,), tl.float32)
    for start in range(0, k, N):
        at = start + tl.arange(0, N)
        sums += tl.load(a + row * k + at, at < k, 0.0) * tl.load(x + at, at < k, 0.0)
    tl.store(z + row, tl.sum(sums))
