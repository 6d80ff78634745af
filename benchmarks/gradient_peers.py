"""Programs that Warp and Taichi differentiate rightly, in each system, on the CPU.

Each is timed from clearing the gradients, through the forward pass, to the end of the backward.
"""

import itertools
import math

import numpy as np
import taichi as ti
import warp as wp

import cubepy
from cubepy import ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Array, Tensor, cube, f32

STEPS = 100


@cube(launch=True)
def activation(x: Tensor[f32], out: Tensor[f32]):
    v = x[ABSOLUTE_POS_Y, ABSOLUTE_POS_X]
    out[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = v * math.tanh(v) + math.sin(v)


@cube(launch=True)
def stencil(x: Tensor[f32], out: Tensor[f32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1:
        out[i, j] = x[i, j] * (x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


@cube(launch=True)
def product(x: Tensor[f32], out: Tensor[f32]):
    i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0.0
    for k in range(x.shape[1]):
        total += x[i, k] * x[k, j]
    out[i, j] = total


@cube(launch=True)
def chain(x: Tensor[f32], out: Tensor[f32], t: int):
    i, n = ABSOLUTE_POS, x.shape[1]
    if t == 0:
        out[0, i] = x[0, i]
    else:
        out[t, i] = out[t - 1, i] + 0.01 * math.sin(out[t - 1, (i + 1) % n] - out[t - 1, i])


@wp.kernel
def warp_activation(x: wp.array2d(dtype=float), out: wp.array2d(dtype=float)):
    i, j = wp.tid()
    v = x[i, j]
    out[i, j] = v * wp.tanh(v) + wp.sin(v)


@wp.kernel
def warp_stencil(x: wp.array2d(dtype=float), out: wp.array2d(dtype=float)):
    i, j = wp.tid()
    if i > 0 and i < x.shape[0] - 1 and j > 0 and j < x.shape[1] - 1:
        out[i, j] = x[i, j] * (x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


@wp.kernel
def warp_product(x: wp.array2d(dtype=float), out: wp.array2d(dtype=float)):
    i, j = wp.tid()
    total = float(0)
    for k in range(x.shape[1]):
        total += x[i, k] * x[k, j]
    out[i, j] = total


@wp.kernel
def warp_chain(x: wp.array2d(dtype=float), out: wp.array2d(dtype=float), t: int):
    i, n = wp.tid(), x.shape[1]
    if t == 0:
        out[0, i] = x[0, i]
    else:
        out[t, i] = out[t - 1, i] + 0.01 * wp.sin(out[t - 1, (i + 1) % n] - out[t - 1, i])


@ti.kernel
def taichi_activation(x: ti.template(), out: ti.template()):
    for i, j in x:
        out[i, j] = x[i, j] * ti.tanh(x[i, j]) + ti.sin(x[i, j])


@ti.kernel
def taichi_stencil(x: ti.template(), out: ti.template()):
    for i, j in ti.ndrange((1, x.shape[0] - 1), (1, x.shape[1] - 1)):
        out[i, j] = x[i, j] * (x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


@ti.kernel
def taichi_product(x: ti.template(), out: ti.template()):
    for i, j in out:
        for k in range(x.shape[1]):
            out[i, j] += x[i, k] * x[k, j]


@ti.kernel
def taichi_chain(x: ti.template(), out: ti.template(), t: int):
    for i in range(x.shape[1]):
        if t == 0:
            out[0, i] = x[0, i]
        else:
            after = out[t - 1, (i + 1) % x.shape[1]]
            out[t, i] = out[t - 1, i] + 0.01 * ti.sin(after - out[t - 1, i])


def in_cubepy(name, items, shape):
    client, kernel = cubepy.client("cpu"), globals()[name]
    x, out, seed = client.array(items), client.zeros(shape), client.ones(shape)

    def run():
        with cubepy.Tape() as tape:
            for t in range(STEPS) if name == "chain" else ():
                kernel.forall(shape[1])(x, out, t)
            if name != "chain":
                kernel.forall(shape[::-1])(x, out)
        return tape.gradient(out, [x], seed)[0]

    return run


def in_warp(name, items, shape):
    kernel, new = globals()[f"warp_{name}"], {"dtype": float, "device": "cpu"}
    x, out = wp.array(items, requires_grad=True, **new), wp.zeros(shape, requires_grad=True, **new)

    def run():
        x.grad.zero_()
        with wp.Tape() as tape:
            for t in range(STEPS) if name == "chain" else ():
                wp.launch(kernel, shape[1], [x, out, t], device="cpu")
            if name != "chain":
                wp.launch(kernel, shape, [x, out], device="cpu")
        out.grad.fill_(1.0)
        tape.backward()
        return x.grad

    return run


def in_taichi(name, items, shape):
    kernel = globals()[f"taichi_{name}"]
    x, out = (ti.field(ti.f32, size, needs_grad=True) for size in (items.shape, shape))
    x.from_numpy(items)
    steps = [(t,) for t in range(STEPS)] if name == "chain" else [()]

    def run():
        x.grad.fill(0)
        if name == "product":
            out.fill(0)
        for step in steps:
            kernel(x, out, *step)
        out.grad.fill(1)
        for step in reversed(steps):
            kernel.grad(x, out, *step)
        ti.sync()
        return x.grad

    return run


@cube(launch=True)
def swing(x: Array[f32], v: Array[f32], dt: f32, next_x: Array[f32], next_v: Array[f32]):
    i = ABSOLUTE_POS
    next_v[i] = speed = v[i] - dt * math.sin(x[i])
    next_x[i] = x[i] + dt * speed


_Floats = wp.array(dtype=float)


@wp.kernel
def warp_swing(x: _Floats, v: _Floats, dt: float, next_x: _Floats, next_v: _Floats):
    i = wp.tid()
    speed = v[i] - dt * wp.sin(x[i])
    next_v[i] = speed
    next_x[i] = x[i] + dt * speed


@ti.kernel
def taichi_swing(x: ti.template(), v: ti.template(), dt: float, t: int):
    for i in range(x.shape[1]):
        speed = v[t, i] - dt * ti.sin(x[t, i])
        v[t + 1, i] = speed
        x[t + 1, i] = x[t, i] + dt * speed


def states_in_cubepy(items):
    """A simulation with a state for each step, as Warp and Taichi need one written."""
    client, n = cubepy.client("cpu"), len(items)
    states = [(client.array(items), client.zeros(n)) for _ in range(STEPS + 1)]
    seed = client.ones(n)

    def run():
        with cubepy.Tape() as tape:
            for now, later in itertools.pairwise(states):
                swing.forall(n)(*now, 0.01, *later)
        return tape.gradient(states[-1][0], states[0], seed)[0]

    return run


def states_in_warp(items):
    new = {"dtype": float, "device": "cpu", "requires_grad": True}
    states = [(wp.array(items, **new), wp.zeros(len(items), **new)) for _ in range(STEPS + 1)]

    def run():
        with wp.Tape() as tape:
            for now, later in itertools.pairwise(states):
                wp.launch(warp_swing, len(items), [*now, 0.01, *later], device="cpu")
        for first in states[0]:  # the backward pass clears the others' gradients
            first.grad.zero_()
        states[-1][0].grad.fill_(1.0)
        tape.backward()
        return states[0][0].grad

    return run


def states_in_taichi(items):
    x, v = (ti.field(ti.f32, (STEPS + 1, len(items)), needs_grad=True) for _ in range(2))
    x.from_numpy(np.tile(items, (STEPS + 1, 1)))
    seed = np.zeros(x.shape, "f4")
    seed[-1] = 1

    def run():
        v.grad.fill(0)
        for t in range(STEPS):
            taichi_swing(x, v, 0.01, t)
        x.grad.from_numpy(seed)
        for t in reversed(range(STEPS)):
            taichi_swing.grad(x, v, 0.01, t)
        ti.sync()
        return x.grad

    return run


def table(seconds, size, only):
    wp.config.quiet = True
    ti.init(ti.cpu, log_level=ti.ERROR)
    side, small, particles = math.isqrt(size), round(size**0.375), size // 256
    shapes = {"activation": (side, side), "stencil": (side, side), "product": (small, small)}
    yield "| program | cubepy, ms | Warp | Taichi |\n| --- | --: | --: | --: |"
    steps = [(name, (STEPS, n)) for name in ("chain", "states") for n in (particles, 64)]
    for name, shape in [*shapes.items(), *steps]:
        if only and name not in only:
            continue
        is_stepped = name not in shapes
        items = np.random.default_rng(0).random((1, shape[1]) if is_stepped else shape, "f4")
        if name == "states":
            runs = [make(items[0]) for make in (states_in_cubepy, states_in_warp, states_in_taichi)]
        else:
            runs = [make(name, items, shape) for make in (in_cubepy, in_warp, in_taichi)]
        expected = runs[0]().numpy().reshape(items.shape)
        for found in (runs[1]().numpy().reshape(items.shape), runs[2]().to_numpy()[: len(items)]):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
        times = (f"{seconds(run, lambda: None) * 1e3:.1f}" for run in runs)
        yield f"| {name} {shape} | {' | '.join(times)} |"
