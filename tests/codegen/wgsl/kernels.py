"""What the tests of the ES module export."""

from cubepy import (
    ABSOLUTE_POS,
    PLANE_DIM,
    UNIT_POS,
    Array,
    Comptime,
    Matrix,
    Tensor,
    Vector,
    c64,
    cube,
    f16,
    f32,
    i32,
    i64,
    plane_sum,
    struct,
    tile,
    u8,
    u64,
)

HOSTILE = "</script> */ ${alert(1)} ` \" ' \\ \n\u2028"


@struct
class Body:
    mass: f32
    tag: u8


@cube(launch=True)
def scale(x: Array[f32], by: f32 = 2.0, n: Comptime[int] = 100):
    if ABSOLUTE_POS < n:
        x[ABSOLUTE_POS] *= by


@cube(launch=True)
def gather(out: Array[i64], x: Tensor[i64], row: int):
    out[ABSOLUTE_POS] = x[row, ABSOLUTE_POS] + row


@cube(launch=True)
def weigh(out: Array[f32], bodies: Array[Body], extra: Body, shift: Vector[f32, 2]):
    body = bodies[ABSOLUTE_POS]
    out[ABSOLUTE_POS] = body.mass * body.tag + extra.mass * extra.tag + shift[1]


@cube(launch=True)
def turn(m: Array[Matrix[f32, 2, 2]], z: Array[c64], by: Matrix[f32, 2, 2], factor: c64 = 1 - 2j):
    if ABSOLUTE_POS == 0:
        m[0], z[0] = m[0] @ by, z[0] * factor


@cube(launch=True)
def planes(out: Array[i32]):
    out[UNIT_POS] = plane_sum(i32(1)) - PLANE_DIM + 7


@tile.kernel
def double(z: tile.Partition[f32], x: Tensor[f32]):
    z.store(2 * tile.load_like(x, z))


@cube(launch=True)
def constructor(größe: Array[i32], __proto__: i32, fn: i32, toString: i32 = 3):
    print(HOSTILE, __proto__, f"{fn / 4:.2f}")
    assert fn < 10, HOSTILE
    größe[0] = __proto__ + fn + toString


@cube(launch=True)
def longs(out: Array[u64], k: u64 = 2**63 + 1, big: Comptime[int] = 2**60 + 1):
    out[0], out[1] = k, big


@cube(launch=True)
def show(x: Array[f32]):
    if UNIT_POS < len(x):
        print(UNIT_POS, x[UNIT_POS], f16(x[0]))
    if len(x) == 1:
        raise KeyError("too few")
