"""Kernels whose SPIR-V, as cubepy 0.1.0 wrote it, Metal or Direct3D would get wrong or refuse.

`0.1.0-shaders.tar.xz` has their export:

    cubepy export shaders.py -o aot --target spirv --checked --cube-dim 64 --cube-dim 512
"""

from cubepy import (
    UNIT_POS,
    Array,
    atomic_add,
    cube,
    f32,
    i32,
    i64,
    plane_inclusive_sum,
    shared,
    sync_cube,
    unroll,
)


@cube(launch=True)
def fours(x: Array[f32], out: Array[f32]):
    staged = shared(f32, 512)
    staged[UNIT_POS] = x[UNIT_POS]
    sync_cube()
    first = UNIT_POS % 16 * 4
    out[UNIT_POS] = staged[first] + staged[first + 1] + staged[first + 2] + staged[first + 3]


@cube(launch=True)
def count_less(x: Array[f32], count: Array[f32]):
    if x[UNIT_POS] < x[0]:
        atomic_add(count, 0, 1)


@cube(launch=True)
def long_sum(x: Array[i32], out: Array[i64]):
    term = total = x[0]
    for _ in unroll(range(150)):
        total = total * 3 ^ term
    out[UNIT_POS] = plane_inclusive_sum(int(total) << 20)
