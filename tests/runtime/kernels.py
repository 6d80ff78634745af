"""Kernels that the runtime's tests share, so that each compiles once."""

from cubepy import ABSOLUTE_POS, Array, Tensor, cube, f32, i32, u32


@cube(launch_unchecked=True)
def add_to(x: Array[i32], amount: i32):
    x[ABSOLUTE_POS] += amount


@cube(launch=True)
def add(z: Tensor[f32], x: Tensor[f32], y: Tensor[f32]):
    z[ABSOLUTE_POS] = x[ABSOLUTE_POS] + y[ABSOLUTE_POS]


@cube(launch=True)
def copy(source: Array[i32], out: Array[i32]):
    out[ABSOLUTE_POS] = source[ABSOLUTE_POS]


@cube(launch=True)
def slowly_set(x: Array[i32], value: i32, trips: int):
    state = u32(x[ABSOLUTE_POS]) | 1
    for _ in range(trips):
        state ^= state << 13
        state ^= state >> 17
        state ^= state << 5
    x[ABSOLUTE_POS] = value if state else -1


def slow_trips(client):
    """Some 20 ms on a GPU, whose work is the kind that the host can overtake."""
    return 1_000_000 if client.properties.is_gpu else 10
