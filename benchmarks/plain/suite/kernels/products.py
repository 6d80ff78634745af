"""Matrix products, of f32 and of 16-bit items. The yardstick is the bare product."""

import math

from benchmarks.plain.suite.cases import Library, Problem, case, covering, output, torch, uniform
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    CUBE_DIM_X,
    CUBE_DIM_Y,
    CUBE_POS_X,
    CUBE_POS_Y,
    UNIT_POS_X,
    UNIT_POS_Y,
    Array,
    Comptime,
    F,
    Tensor,
    bf16,
    cube,
    f16,
    f32,
)

EVEN = {"m": (4096, 768, 37), "n": (4096, 768, 45), "k": (1024, 512, 19)}
ODD = {"m": (3001, 701, 41), "n": (4099, 803, 35), "k": (1013, 509, 23)}
BATCHED = {"batch": (64, 16, 3), "m": (512, 256, 13), "n": (512, 256, 21), "k": (512, 256, 11)}
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}


def product(args, steps, multiply=lambda a, b, *_: a @ b, reference=None, **geometry):
    """`multiply` works on NumPy's arrays and on torch's."""
    [result] = [arg for arg in args if getattr(arg, "is_output", False)]
    return Problem(
        args,
        reference or multiply,
        library=Library("cuBLAS", multiply),
        steps=steps,
        tolerance=_TOLERANCES[result.dtype],
        **geometry,
    )


@cube(launch=True)
def matmul(a: Tensor[f32], b: Tensor[f32], c: Tensor[f32]):
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    acc = 0.0
    for k in range(a.shape[1]):
        acc += a[row, k] * b[k, column]
    c[row, column] = acc


@case("products", matmul, name="matmul_odd", **ODD)
@case("products", matmul, **EVEN)
def _(m, n, k):
    return product((uniform(m, k), uniform(k, n), output(m, n)), m * n * k, extent=(n, m))


@case("products", matmul, name="matmul_of_views", **EVEN)
def _(m, n, k):
    a, b = uniform(k, m, view=lambda a: a.T), uniform(n, k, view=lambda b: b.T)
    return product((a, b, output(m, n)), m * n * k, extent=(n, m))


@cube(launch=True)
def matmul_rows_along_x(a: Tensor[F], b: Tensor[F], c: Tensor[F]):
    i, j = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    if i < c.shape[0] and j < c.shape[1]:
        c[i, j] = sum(a[i, k] * b[k, j] for k in range(b.shape[0]))


@case("products", matmul_rows_along_x, m=(4000, 750, 37), n=(3000, 800, 45), k=(1000, 500, 19))
def _(m, n, k):
    args = uniform(m, k), uniform(k, n), output(m, n)
    return product(args, m * n * k, **covering((m, n), (16, 16)))


@cube(launch=True)
def matmul_flat(a: Array[f32], b: Array[f32], c: Array[f32], m: int, n: int, k: int):
    if ABSOLUTE_POS >= m * n:
        return
    i, j = divmod(ABSOLUTE_POS, n)
    total = 0.0
    for p in range(k):
        total += a[i * k + p] * b[p * n + j]
    c[ABSOLUTE_POS] = total


@case("products", matmul_flat, **EVEN)
def _(m, n, k):
    args = uniform(m, k), uniform(k, n), output(m, n), m, n, k
    return product(args, m * n * k, **covering(m * n, 256))


@cube(launch=True)
def matmul_comptime(
    a: Array[f32], b: Array[f32], c: Array[f32], n: Comptime[int], k: Comptime[int]
):
    i, j = ABSOLUTE_POS // n, ABSOLUTE_POS % n
    c[i * n + j] = sum(a[i * k + p] * b[j * k + p] for p in range(k))


@case("products", matmul_comptime, **EVEN)
def _(m, n, k):
    args = uniform(m, k), uniform(n, k), output(m, n), n, k
    return product(args, m * n * k, lambda a, b: a @ b.T, extent=m * n)


@cube(launch=True)
def gemm(
    a: Array[f32], b: Array[f32], c: Array[f32], alpha: f32, beta: f32, m: int, n: int, k: int
):
    j = CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X
    i = CUBE_POS_Y * CUBE_DIM_Y + UNIT_POS_Y
    if i < m and j < n:
        acc = 0.0
        for p in range(k):
            acc += a[i * k + p] * b[p * n + j]
        c[i * n + j] = alpha * acc + beta * c[i * n + j]


@case("products", gemm, **EVEN)
def _(m, n, k):
    return product(
        (uniform(m, k), uniform(k, n), uniform(m, n, is_output=True), 1.5, 0.5, m, n, k),
        m * n * k,
        reference=lambda a, b, c: 1.5 * a @ b + 0.5 * c,
        **covering((n, m), (32, 8)),
    )


@cube(launch=True)
def matmul_into_output(a: Tensor[f32], b: Tensor[f32], c: Tensor[f32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    c[i, j] = 0.0
    for k in range(a.shape[1]):
        c[i, j] += a[i, k] * b[k, j]


@case("products", matmul_into_output, m=(2048, 768, 37), n=(4096, 768, 45), k=(1024, 512, 19))
def _(m, n, k):
    return product((uniform(m, k), uniform(k, n), output(m, n)), m * n * k, extent=(n, m))


@cube(launch=True)
def linear_relu(x: Tensor[f32], weight: Tensor[f32], bias: Array[f32], y: Tensor[f32]):
    sample, feature = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    y[sample, feature] = max(x[sample] @ weight[feature] + bias[feature], 0.0)


@case("products", linear_relu, m=(8192, 512, 29), n=(3072, 768, 43), k=(768, 768, 21))
def _(m, n, k):
    return product(
        (uniform(m, k), uniform(n, k), uniform(n), output(m, n)),
        m * n * k,
        lambda x, weight, _: x @ weight.T,
        lambda x, weight, bias: (x @ weight.T + bias).relu(),
        extent=(n, m),
    )


@cube(launch=True)
def covariance(centred: Tensor[f32], out: Tensor[f32]):
    i, j = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    samples = centred.shape[0]
    total = 0.0
    for s in range(samples):
        total += centred[s, i] * centred[s, j]
    out[i, j] = total / (samples - 1)


@case("products", covariance, n=(2600, 700, 39), k=(3000, 600, 25))
def _(n, k):
    args = uniform(k, n), output(n, n)
    return product(args, n * n * k, lambda x: x.T @ x, lambda x: x.T @ x / (k - 1), extent=(n, n))


@cube(launch=True)
def batched_matmul(a: Tensor[F], b: Tensor[F], c: Tensor[F]):
    batch, i, j = ABSOLUTE_POS_Z, ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    acc = f32(0)
    for k in range(a.shape[2]):
        acc += f32(a[batch, i, k]) * f32(b[batch, k, j])
    c[batch, i, j] = acc


@case("products16", batched_matmul, name="batched_matmul_f16", dtype="float16", **BATCHED)
@case("products", batched_matmul, dtype="float32", **BATCHED)
def _(batch, m, n, k, dtype):
    a, b = uniform(batch, m, k, dtype=dtype), uniform(batch, k, n, dtype=dtype)
    args = a, b, output(batch, m, n, dtype=dtype)
    return product(args, batch * m * n * k, extent=(n, m, batch))


@cube(launch=True)
def batched_scores(q: Array[f32], keys: Array[f32], scores: Array[f32], n: int, depth: int):
    rest, j = divmod(ABSOLUTE_POS, n)
    head, i = divmod(rest, n)
    dot = 0.0
    for d in range(depth):
        dot += q[(head * n + i) * depth + d] * keys[(head * n + j) * depth + d]
    scores[ABSOLUTE_POS] = dot / math.sqrt(depth)


@case("products", batched_scores, heads=(96, 12, 3), n=(768, 384, 23), depth=(128, 128, 9))
def _(heads, n, depth):
    return product(
        (uniform(heads, n, depth), uniform(heads, n, depth), output(heads, n, n), n, depth),
        heads * n * n * depth,
        lambda q, keys: q @ keys.mT,
        lambda q, keys: q @ keys.mT / math.sqrt(depth),
        extent=heads * n * n,
    )


@cube(launch=True)
def matmul_f16(a: Tensor[f16], b: Tensor[f16], c: Tensor[f16]):
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    acc = f32(0)
    for k in range(a.shape[1]):
        acc += f32(a[row, k]) * f32(b[k, column])
    c[row, column] = acc


@case("products16", matmul_f16, name="matmul_f16_odd", **ODD)
@case("products16", matmul_f16, **EVEN | {"k": (2048, 512, 19)})
def _(m, n, k):
    a, b = uniform(m, k, dtype="float16"), uniform(k, n, dtype="float16")
    return product((a, b, output(m, n, dtype="float16")), m * n * k, extent=(n, m))


@cube(launch=True)
def matmul_bf16_flat(a: Array[bf16], b: Array[bf16], c: Array[bf16], n: int, k: int):
    i, j = divmod(ABSOLUTE_POS, n)
    c[ABSOLUTE_POS] = sum(f32(a[i * k + p]) * f32(b[p * n + j]) for p in range(k))


@case("products16", matmul_bf16_flat, **EVEN | {"k": (2048, 512, 19)})
def _(m, n, k):
    a, b = uniform(m, k, dtype="bfloat16"), uniform(k, n, dtype="bfloat16")
    return product((a, b, output(m, n, dtype="bfloat16"), n, k), m * n * k, extent=m * n)


@cube(launch=True)
def linear_silu_bf16(x: Tensor[bf16], weight: Tensor[bf16], bias: Array[f32], y: Tensor[bf16]):
    token, feature = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    if token < y.shape[0] and feature < y.shape[1]:
        acc = bias[feature]
        for k in range(x.shape[1]):
            acc += f32(x[token, k]) * f32(weight[feature, k])
        y[token, feature] = acc / (1 + math.exp(-acc))


@case("products16", linear_silu_bf16, m=(4096, 512, 29), n=(3072, 768, 43), k=(2048, 768, 21))
def _(m, n, k):
    x, weight = uniform(m, k, dtype="bfloat16"), uniform(n, k, dtype="bfloat16")
    return product(
        (x, weight, uniform(n), output(m, n, dtype="bfloat16")),
        m * n * k,
        lambda x, weight, _: x @ weight.T,
        lambda x, weight, bias: torch.nn.functional.silu(x @ weight.T + bias),
        **covering((m, n), (16, 16)),
    )
