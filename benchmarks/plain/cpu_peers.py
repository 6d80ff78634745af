"""The kernels of `kernels.py` as a user of NumPy, Numba, Warp or Taichi would write them.

Each function gives `{case: bind}`, where `bind(*arrays)` gives the call to time.
"""

import functools
import math

import numpy as np

F = np.float32
HALF_ROOT = math.sqrt(0.5)
SCALE, EPS, STEPS, RATE, VOLATILITY = 2.5, 1e-6, 256, 0.02, 0.3


def _binders(kernels):
    return {name: functools.partial(functools.partial, kernel) for name, kernel in kernels.items()}


def numpy_peers():
    """Its matvec is BLAS, on all cores. Its sum takes one."""
    return _binders({"matvec": np.matmul, "sum": lambda x, out: np.add(out, x.sum(), out)})


def numba_peers():
    """In parallel; it has no f16. Those whose cubepy kernel may reorder its sums get `fastmath`."""
    from numba import njit, prange

    def matvec(w, x, out):
        for row in prange(out.size):
            acc = F(0)
            for i in range(x.size):
                acc += w[row, i] * x[i]
            out[row] = acc

    def saxpy(x, y, out):
        for i in prange(out.size):
            out[i] = F(SCALE) * x[i] + y[i]

    def gelu(x, out):
        for i in prange(out.size):
            out[i] = F(0.5) * x[i] * (F(1) + math.erf(x[i] * F(HALF_ROOT)))

    def bias_add(x, bias, out):
        for row in prange(x.shape[0]):
            for column in range(x.shape[1]):
                out[row, column] = x[row, column] + bias[column]

    def softmax(x, out):
        for row in prange(x.shape[0]):
            top, total = x[row, 0], F(0)
            for j in range(x.shape[1]):
                top = max(top, x[row, j])
            for j in range(x.shape[1]):
                total += math.exp(x[row, j] - top)
            for j in range(x.shape[1]):
                out[row, j] = math.exp(x[row, j] - top) / total

    def rms_norm(x, weight, out):
        for row in prange(x.shape[0]):
            squares = F(0)
            for j in range(x.shape[1]):
                squares += x[row, j] * x[row, j]
            scale = F(1) / math.sqrt(squares / F(x.shape[1]) + F(EPS))
            for j in range(x.shape[1]):
                out[row, j] = x[row, j] * scale * weight[j]

    def stencil(u, out):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                total = u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                out[i, j] = F(0.2) * total

    def transpose(x, out):
        for j in prange(x.shape[1]):
            for i in range(x.shape[0]):
                out[j, i] = x[i, j]

    def total(x, out):
        acc = F(0)
        for i in prange(x.size):
            acc += x[i]
        out[0] += acc

    def mandelbrot(out):
        for row in prange(out.shape[0]):
            for column in range(out.shape[1]):
                re = F(-2) + F(3) * F(column) / F(out.shape[1])
                im = F(-1.5) + F(3) * F(row) / F(out.shape[0])
                x, y, steps = F(0), F(0), 0
                while steps < STEPS and x * x + y * y <= F(4):
                    x, y = x * x - y * y + re, F(2) * x * y + im
                    steps += 1
                out[row, column] = steps

    def black_scholes(spot, strike, years, call, put):
        for i in prange(spot.size):
            s, k, t = spot[i], strike[i], years[i]
            spread = F(VOLATILITY) * math.sqrt(t)
            d1 = (math.log(s / k) + F(RATE + 0.5 * VOLATILITY**2) * t) / spread
            discounted = k * math.exp(F(-RATE) * t)
            above = F(0.5) * (F(1) + math.erf(d1 * F(HALF_ROOT)))
            below = F(0.5) * (F(1) + math.erf((d1 - spread) * F(HALF_ROOT)))
            call[i] = price = s * above - discounted * below
            put[i] = price - s + discounted

    strict = [matvec, saxpy, gelu, bias_add, stencil, transpose, mandelbrot, black_scholes]
    free = {"softmax": softmax, "rms_norm": rms_norm, "sum": total}
    jit = functools.partial(njit, parallel=True, error_model="numpy")
    return _binders(
        {kernel.__name__: jit(kernel) for kernel in strict}
        | {name: jit(kernel, fastmath=True) for name, kernel in free.items()}
    )


def warp_peers():
    """Warp runs a CPU launch on one thread."""
    import warp as wp

    wp.config.enable_backward = False
    wp.init()
    Flat, Grid, Counts = wp.array(dtype=float), wp.array2d(dtype=float), wp.array2d(dtype=int)
    Halves = wp.array(dtype=wp.float16)

    def saxpy(x: Flat, y: Flat, out: Flat):
        out[wp.tid()] = SCALE * x[wp.tid()] + y[wp.tid()]

    def gelu(x: Flat, out: Flat):
        v = x[wp.tid()]
        out[wp.tid()] = 0.5 * v * (1.0 + wp.erf(v * HALF_ROOT))

    def gelu_f16(x: Halves, out: Halves):
        v = wp.float32(x[wp.tid()])
        out[wp.tid()] = wp.float16(0.5 * v * (1.0 + wp.erf(v * HALF_ROOT)))

    def softmax(x: Grid, out: Grid):
        row = wp.tid()
        top = x[row, 0]
        total = wp.float32(0)
        for j in range(x.shape[1]):
            top = wp.max(top, x[row, j])
        for j in range(x.shape[1]):
            total += wp.exp(x[row, j] - top)
        for j in range(x.shape[1]):
            out[row, j] = wp.exp(x[row, j] - top) / total

    def rms_norm(x: Grid, weight: Flat, out: Grid):
        row = wp.tid()
        squares = wp.float32(0)
        for j in range(x.shape[1]):
            squares += x[row, j] * x[row, j]
        scale = 1.0 / wp.sqrt(squares / float(x.shape[1]) + EPS)
        for j in range(x.shape[1]):
            out[row, j] = x[row, j] * scale * weight[j]

    def bias_add(x: Grid, bias: Flat, out: Grid):
        i, j = wp.tid()
        out[i, j] = x[i, j] + bias[j]

    def stencil(u: Grid, out: Grid):
        i, j = wp.tid()
        if i > 0 and j > 0 and i < u.shape[0] - 1 and j < u.shape[1] - 1:
            out[i, j] = 0.2 * (u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])

    def transpose(x: Grid, out: Grid):
        i, j = wp.tid()
        out[i, j] = x[j, i]

    def mandelbrot(out: Counts):
        row, column = wp.tid()
        re = -2.0 + 3.0 * float(column) / float(out.shape[1])
        im = -1.5 + 3.0 * float(row) / float(out.shape[0])
        x = wp.float32(0)
        y = wp.float32(0)
        steps = wp.int32(0)
        while steps < STEPS and x * x + y * y <= 4.0:
            following = x * x - y * y + re
            y = 2.0 * x * y + im
            x = following
            steps += 1
        out[row, column] = steps

    def black_scholes(spot: Flat, strike: Flat, years: Flat, call: Flat, put: Flat):
        i = wp.tid()
        spread = VOLATILITY * wp.sqrt(years[i])
        drift = (RATE + 0.5 * VOLATILITY * VOLATILITY) * years[i]
        d1 = (wp.log(spot[i] / strike[i]) + drift) / spread
        discounted = strike[i] * wp.exp(-RATE * years[i])
        above = 0.5 * (1.0 + wp.erf(d1 * HALF_ROOT))
        below = 0.5 * (1.0 + wp.erf((d1 - spread) * HALF_ROOT))
        call[i] = spot[i] * above - discounted * below
        put[i] = call[i] - spot[i] + discounted

    def bind(kernel, *arrays):
        views = [wp.from_dlpack(array) for array in arrays]
        by_rows = kernel.func in (softmax, rms_norm)
        extent = arrays[-1].shape[: 1 if by_rows else None]
        return lambda: wp.launch(kernel, extent, views, device="cpu")

    kernels = [saxpy, gelu, gelu_f16, bias_add, softmax, rms_norm, stencil, transpose]
    kernels += [mandelbrot, black_scholes]
    return {kernel.__name__: functools.partial(bind, wp.kernel(kernel)) for kernel in kernels}


def taichi_peers():
    """Taichi reorders floats by default, and has no erf."""
    import taichi as ti

    ti.init(arch=ti.cpu, offline_cache=False)
    Flat, Grid = ti.types.ndarray(ti.f32, 1), ti.types.ndarray(ti.f32, 2)
    Counts = ti.types.ndarray(ti.i32, 2)

    def saxpy(x: Flat, y: Flat, out: Flat):
        for i in out:
            out[i] = SCALE * x[i] + y[i]

    def bias_add(x: Grid, bias: Flat, out: Grid):
        for i, j in out:
            out[i, j] = x[i, j] + bias[j]

    def softmax(x: Grid, out: Grid):
        for row in range(x.shape[0]):
            top, total = x[row, 0], 0.0
            for j in range(x.shape[1]):
                top = ti.max(top, x[row, j])
            for j in range(x.shape[1]):
                total += ti.exp(x[row, j] - top)
            for j in range(x.shape[1]):
                out[row, j] = ti.exp(x[row, j] - top) / total

    def rms_norm(x: Grid, weight: Flat, out: Grid):
        for row in range(x.shape[0]):
            squares = 0.0
            for j in range(x.shape[1]):
                squares += x[row, j] * x[row, j]
            scale = 1 / ti.sqrt(squares / x.shape[1] + EPS)
            for j in range(x.shape[1]):
                out[row, j] = x[row, j] * scale * weight[j]

    def stencil(u: Grid, out: Grid):
        for i, j in ti.ndrange((1, u.shape[0] - 1), (1, u.shape[1] - 1)):
            out[i, j] = 0.2 * (u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])

    def transpose(x: Grid, out: Grid):
        for i, j in out:
            out[i, j] = x[j, i]

    def mandelbrot(out: Counts):
        for row, column in out:
            re, im = -2 + 3 * column / out.shape[1], -1.5 + 3 * row / out.shape[0]
            x, y, steps = 0.0, 0.0, 0
            while steps < STEPS and x * x + y * y <= 4:
                x, y = x * x - y * y + re, 2 * x * y + im
                steps += 1
            out[row, column] = steps

    kernels = [saxpy, bias_add, softmax, rms_norm, stencil, transpose, mandelbrot]
    return _binders({k.__name__: ti.kernel(k) for k in kernels})


PEERS = {"numpy": numpy_peers, "numba": numba_peers, "warp": warp_peers, "taichi": taichi_peers}
