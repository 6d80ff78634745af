"""Exported by the tests, which then launch them with this file out of reach."""

from cubepy import (
    ABSOLUTE_POS,
    Array,
    Comptime,
    F,
    Tensor,
    Vector,
    atomic_add,
    cube,
    f16,
    f32,
    f64,
    i32,
    struct,
    tile,
    u8,
)


@cube
def scaled(x, i, by):
    return x[i] * by


@cube(launch_unchecked=True)
def scale(x: Array[F], out: Array[F], by: F = 2.0, *, n: Comptime[int]):
    if ABSOLUTE_POS < n:
        out[ABSOLUTE_POS] = scaled(x, ABSOLUTE_POS, by)


@cube(launch=True)
def größe(unused: Array[u8], t: Tensor[i32], divisor: int):
    if ABSOLUTE_POS == 0:
        print(f"{t[1, 0] // divisor:3d} of {t.shape[1]}")


@struct
class Body:
    place: Vector[f32, 2]
    mass: f32


@struct
class World:
    bodies: Array[Body]
    pull: Vector[f32, 2]


@cube(launch=True)
def weigh(world: World, forces: Array[Vector[f32, 2]], total: Array[f64]):
    if ABSOLUTE_POS < len(forces):
        forces[ABSOLUTE_POS] = world.pull * world.bodies[ABSOLUTE_POS].mass
        atomic_add(total, 0, world.bodies[ABSOLUTE_POS].mass)


@tile.kernel
def matmul(c: tile.Partition[f32], a: Tensor[f16], b: Tensor[f16]):
    (rows, columns), acc = c.shape, tile.zeros(c.shape, f32)
    for k in range(tile.num_tiles(a, 1, 32)):
        left = tile.load(a, (tile.index(0), k), (rows, 32))
        acc = tile.mma(left, tile.load(b, (k, tile.index(1)), (32, columns)), acc)
    c.store(acc)
