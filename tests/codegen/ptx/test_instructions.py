"""The instructions that the PTX back end chooses."""

import numpy as np

from cubepy import UNIT_POS, Array, cube, f32, i32, shared, sync_cube, u32
from tests.tools import run


@cube(launch=True)
def bytes_and_casts(words: Array[u32], x: Array[f32], joined: Array[u32], whole: Array[i32]):
    word = words[UNIT_POS]
    joined[UNIT_POS] = ((word >> 8 & 255) << 16 | 0x43000012) ^ (word >> 24 | 0x4B000000)
    words[UNIT_POS], whole[UNIT_POS] = u32(x[UNIT_POS]), i32(x[UNIT_POS])


def test_moving_a_byte_and_casting_a_float_take_one_instruction_each(client):
    text = bytes_and_casts.compile("ptx", cube_dim=4).text
    assert text.count("prmt") == 2 and "cvt.rzi.s32.f32" in text and "setp.nan" not in text
    words = np.array([0, 0x12345678, 0xFFFFFFFF, 0x80FF0100], np.uint32)
    x = np.array([np.nan, -2.7, 3e9, -np.inf], np.float32)
    found = run(client, bytes_and_casts, words, x, words * 0, np.zeros(4, np.int32), dim=4)
    assert (found[2] == ((words >> 8 & 255) << 16 | 0x43000012) ^ (words >> 24 | 0x4B000000)).all()
    assert found[0].tolist() == [0, 0, 3 * 10**9, 0]
    assert found[3].tolist() == [0, -2, 2**31 - 1, -(2**31)]


@cube(launch_unchecked=True)
def prefetching(now: Array[f32], later: Array[f32], out: Array[f32]):
    staged, early = shared(f32, 64), later[UNIT_POS]
    staged[UNIT_POS] = now[UNIT_POS]
    sync_cube()
    out[UNIT_POS] = staged[63 - UNIT_POS] + early


def test_a_load_ahead_of_a_barrier_is_not_one_that_the_driver_may_delay():
    before = prefetching.compile("ptx", rewrite=True).text.partition("bar.sync")[0]
    assert (before.count("ld.global"), before.count("ld.global.nc")) == (2, 1)
