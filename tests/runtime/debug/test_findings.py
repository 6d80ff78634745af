import inspect

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    CUBE_COUNT,
    CUBE_POS,
    UNIT_POS,
    Array,
    Comptime,
    CubeError,
    Tensor,
    atomic_add,
    atomic_cas,
    atomic_load,
    atomic_store,
    cube,
    i32,
    local,
    plane_shuffle,
    shared,
    sync_cube,
    sync_plane,
    sync_storage,
    u8,
)
from tests.tools import ints, run

pytestmark = pytest.mark.only("debug")


def zeros(n):
    return np.zeros(n, np.int32)


def finding(client, kernel, *args, count=1, dim=1):
    """The message, which must point at each of the kernel's lines marked `# here`."""
    with pytest.raises(CubeError) as caught:
        kernel.launch(client, count, dim, *args)
        client.sync()
    lines, first = inspect.getsourcelines(kernel)
    for number, line in enumerate(lines, first):
        if line.rstrip().endswith("# here"):
            assert f"{__file__}:{number}," in str(caught.value)
    return str(caught.value)


def test_an_unchecked_launch_is_checked_and_the_unit_is_named(client):
    @cube(launch_unchecked=True)
    def kernel(out: Array[i32]):
        out[ABSOLUTE_POS] = 1

    out = zeros(8)
    with pytest.raises(IndexError, match=r"index 6 .* length 6.* unit 2 of cube 1"):
        kernel.launch_unchecked(client, 2, 4, out[:6])
    assert out.tolist() == [1] * 6 + [0, 0]


def test_a_finding_waits_for_a_read_and_leaves_the_client_usable(client):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        out[UNIT_POS // 2] = UNIT_POS

    out = client.zeros(1, i32)
    kernel[1, 2](out)
    with pytest.raises(CubeError, match="data race"):
        out.numpy()
    kernel[1, 1](out)
    assert out.numpy().tolist() == [0]


@pytest.mark.parametrize("missing", ["after the read", "after the write"])
def test_a_missing_barrier_in_shared_memory(client, missing):
    @cube(launch=True)
    def kernel(out: Array[i32], missing: Comptime[str]):
        s = shared(i32, 64)
        s[UNIT_POS] = 0
        sync_cube()
        v = s[63 - UNIT_POS]
        if missing != "after the read":
            sync_cube()
        s[UNIT_POS] = v + 1  # here
        if missing != "after the write":
            sync_cube()
        out[UNIT_POS] = s[63 - UNIT_POS]

    message = finding(client, kernel, zeros(64), missing, dim=64)
    assert "data race on item" in message and "s[63 - UNIT_POS]" in message
    assert "unit 0 of cube 0" in message and "unit 63 of cube 0" in message
    assert run(client, kernel, zeros(64), "none", dim=64)[0].tolist() == [1] * 64


def test_a_lost_update(client):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        out[2] = out[2] + 1  # here

    assert "data race on `out[2]`" in finding(client, kernel, zeros(3), dim=2)
    assert "cube 1" in finding(client, kernel, zeros(3), count=2)


@pytest.mark.parametrize("count", [2, 600])
def test_barriers_do_not_order_cubes(client, count):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32]):
        if ABSOLUTE_POS == 3:
            x[0] = 1  # here
        sync_cube()
        if CUBE_POS == CUBE_COUNT - 1:
            out[UNIT_POS] = x[0]  # here

    message = finding(client, kernel, zeros(1), zeros(64), count=count, dim=64)
    assert "unit 3 of cube 0 writes" in message and f"of cube {count - 1} reads" in message
    assert run(client, kernel, zeros(1), zeros(64), dim=64)[1].all()


@pytest.mark.parametrize("writer", range(3))
def test_a_read_by_any_other_cube_is_remembered(client, writer):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32], writer: int):
        if CUBE_POS == (writer + 1) % 3:
            out[ABSOLUTE_POS] = x[0]  # here
        for _ in range(3):
            if writer == CUBE_POS:
                out[ABSOLUTE_POS] += x[0]
            sync_cube()
        if writer == CUBE_POS and UNIT_POS == 0:
            x[0] = 7  # here

    assert "data race" in finding(client, kernel, zeros(1), zeros(12), writer, count=3, dim=4)


def test_overlapping_arguments_race_by_address(client):
    @cube(launch=True)
    def shift(x: Array[i32], out: Array[i32]):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS] + 1  # here

    @cube(launch=True)
    def bytewise(x: Array[i32], out: Array[u8], at: int):
        if UNIT_POS == 0:
            x[1] = 5  # here
        else:
            out[at] = 9  # here

    z = zeros(9)
    assert "`x` and `out` overlap" in finding(client, shift, z[:8], z[1:], dim=8)
    assert "data race" in finding(client, bytewise, z, z.view(np.uint8), 7, dim=2)
    z[:] = 0
    shift.launch(client, 1, 9, z, z)
    bytewise.launch(client, 1, 2, z, z.view(np.uint8), 8)
    assert z.tolist() == [1, 5, 9] + [1] * 6


def test_a_race_names_the_item_of_a_strided_tensor(client):
    @cube(launch=True)
    def kernel(t: Tensor[i32]):
        t[1, 2 + UNIT_POS // 2] = UNIT_POS

    t = np.zeros((5, 4), np.int32)[::-1].T
    assert "`t[1, 2]`" in finding(client, kernel, t, dim=2)


def test_stores_that_agree_do_not_race(client):
    @cube(launch=True)
    def kernel(out: Array[i32], last: int):
        out[0] = 1
        if CUBE_POS == 0 and UNIT_POS == 0:
            out[0] = last

    assert run(client, kernel, zeros(1), 1, count=3, dim=40)[0].tolist() == [1]
    assert "data race" in finding(client, kernel, zeros(1), 2, count=3, dim=40)


def test_sync_plane_orders_its_own_plane_alone(client):
    @cube(launch=True)
    def kernel(out: Array[i32], partner: int):
        s = shared(i32, 64)
        s[UNIT_POS] = UNIT_POS
        sync_plane()
        out[UNIT_POS] = s[UNIT_POS ^ partner]

    assert np.array_equal(run(client, kernel, zeros(64), 31, dim=64)[0], np.arange(64) ^ 31)
    assert "data race" in finding(client, kernel, zeros(64), 32, dim=64)


def test_a_plain_read_races_with_atomics(client):
    @cube(launch=True)
    def kernel(total: Array[i32], out: Array[i32]):
        ticket = atomic_add(total, 0, 1)  # here
        out[ticket] = total[0]  # here

    assert "updates it atomically" in finding(client, kernel, zeros(1), zeros(8), dim=8)


def test_the_last_cube_to_finish_may_read_what_the_others_wrote(client):
    @cube(launch=True)
    def kernel(parts: Array[i32], done: Array[i32], out: Array[i32], early: bool):
        ticket = shared(i32, 1)
        if not early:
            parts[ABSOLUTE_POS] = ABSOLUTE_POS
        sync_storage()
        if UNIT_POS == 0:
            ticket[0] = atomic_add(done, 0, 1)
        if early:
            parts[ABSOLUTE_POS] = ABSOLUTE_POS
        sync_storage()
        if ticket[0] == CUBE_COUNT - 1:
            for n in range(CUBE_COUNT):
                out[UNIT_POS] += parts[n * 4 + UNIT_POS]

    args = zeros(20), zeros(1), zeros(4)
    *_, out = run(client, kernel, *args, False, count=5, dim=4)
    assert np.array_equal(out, np.arange(20).reshape(5, 4).sum(axis=0))
    assert "data race" in finding(client, kernel, *args, True, count=5, dim=4)


def test_a_lock_orders_cubes_and_one_that_is_kept_is_a_deadlock(client):
    @cube(launch=True)
    def kernel(lock: Array[i32], total: Array[i32], unlock: bool):
        if UNIT_POS == 0:
            while atomic_cas(lock, 0, 0, 1) != 0:  # here
                pass
            total[0] += CUBE_POS
            if unlock:
                atomic_store(lock, 0, 0)

    assert run(client, kernel, zeros(1), zeros(1), True, count=5, dim=4)[1].tolist() == [10]
    message = finding(client, kernel, zeros(1), zeros(1), False, count=5, dim=4)
    assert "deadlock" in message and "unit 0 of cube 1" in message


def test_a_cube_may_wait_for_the_one_before(client):
    @cube(launch=True)
    def kernel(ready: Array[i32], sums: Array[i32]):
        before = 0
        if CUBE_POS > 0:
            while atomic_load(ready, CUBE_POS - 1) == 0:
                pass
            before = sums[CUBE_POS - 1]
        sums[CUBE_POS] += before
        atomic_store(ready, CUBE_POS, 1)

    assert run(client, kernel, zeros(4), ints(1, 2, 3, 4), count=4)[1].tolist() == [1, 3, 6, 10]


def test_uninitialised_memory(client):
    @cube(launch=True)
    def in_shared(out: Array[i32]):
        s = shared(i32, 4)
        if ABSOLUTE_POS != 6:
            s[UNIT_POS] = 1
        sync_cube()
        out[ABSOLUTE_POS] = s[3 - UNIT_POS]  # here

    @cube(launch=True)
    def in_local(out: Array[i32]):
        a = local(i32, 4)
        a[UNIT_POS] = 1
        out[UNIT_POS] = a[0]  # here

    @cube(launch=True)
    def by_atomic(out: Array[i32]):
        s = shared(i32, 1)
        atomic_add(s, 0, 1)  # here

    message = finding(client, in_shared, zeros(8), count=2, dim=4)
    assert (
        "uninitialised memory: item 2 of the shared array `s`" in message
        and "unit 1 of cube 1" in message
    )
    message = finding(client, in_local, zeros(4), dim=4)
    assert (
        "uninitialised memory: item 0 of the local array `a`" in message
        and "unit 1 of cube 0" in message
    )
    assert "uninitialised" in finding(client, by_atomic, zeros(1))


def test_barriers_that_only_some_units_reach(client):
    @cube(launch=True)
    def in_a_branch(out: Array[i32]):
        if UNIT_POS < 5 or CUBE_POS == 0:
            sync_cube()  # here
        out[ABSOLUTE_POS] = 1

    @cube(launch=True)
    def one_in_each_arm(out: Array[i32]):
        if UNIT_POS < 5:
            sync_cube()  # here
            out[UNIT_POS] = 1
        else:
            sync_cube()  # here

    @cube(launch=True)
    def in_a_loop(out: Array[i32]):
        for _ in range(UNIT_POS):
            sync_cube()  # here

    message = finding(client, in_a_branch, zeros(16), count=2, dim=8)
    assert "reached by units 0-4 of cube 1" in message and "by units 5-7 of cube 1" in message
    assert "only some units" in finding(client, one_in_each_arm, zeros(8), dim=8)
    assert "skipped by unit 0 " in finding(client, in_a_loop, zeros(8), dim=8)


def test_a_return_from_a_helper_is_no_excuse(client):
    @cube
    def helper():
        if UNIT_POS == 3:
            return
        sync_cube()

    @cube(launch=True)
    def kernel():
        helper()  # here

    assert "skipped by unit 3 " in finding(client, kernel, dim=8)


def test_units_that_return_or_never_start_count_as_arrived(client):
    @cube(launch=True)
    def returns_in_else(out: Array[i32]):
        s = shared(i32, 8)
        if UNIT_POS < 4:
            sync_cube()
            out[UNIT_POS] = s[UNIT_POS + 4]
        else:
            s[UNIT_POS] = UNIT_POS
            return

    @cube(launch=True)
    def plain(out: Array[i32]):
        sync_cube()
        out[ABSOLUTE_POS] = 1

    assert run(client, returns_in_else, zeros(4), dim=8)[0].tolist() == [4, 5, 6, 7]
    plain.forall(300, client=client)(out := zeros(300))
    assert out.all()


def test_a_fault_is_not_hidden_by_what_follows_from_it(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32]):
        s = shared(i32, 4)
        s[UNIT_POS] = x[UNIT_POS]
        sync_cube()
        out[UNIT_POS] = s[3 - UNIT_POS]

    with pytest.raises(IndexError):
        kernel.launch(client, 1, 4, zeros(3), zeros(4))


def test_a_shuffle_from_an_idle_lane(client):
    @cube(launch=True)
    def kernel(out: Array[i32], lane: int):
        if UNIT_POS < 8:
            out[UNIT_POS] = plane_shuffle(UNIT_POS * 10, lane)  # here

    assert run(client, kernel, zeros(8), 7, dim=32)[0].tolist() == [70] * 8
    assert "asks for lane 8" in finding(client, kernel, zeros(8), 8, dim=32)


def test_units_are_named_along_their_axes(client):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        assert cubepy.ABSOLUTE_POS_X != 5 or cubepy.ABSOLUTE_POS_Y != 2

    assert "unit (1, 0) of cube (1, 1)" in finding(
        client, kernel, zeros(1), count=(2, 2), dim=(4, 2)
    )


def test_a_loop_that_can_never_end_is_reported(client):
    @cube(launch=True)
    def waits_on_a_plain_load(flag: Array[i32]):
        if CUBE_POS == 0:
            while flag[0] == 0:  # here
                pass
        flag[0] = 1

    @cube(launch=True)
    def counts_from_garbage(out: Array[i32]):
        steps = local(i32, 2)
        while out[0] != 1:
            out[0] += steps[UNIT_POS] + 2  # here

    assert "deadlock" in finding(client, waits_on_a_plain_load, zeros(1), count=2)
    assert "uninitialised" in finding(client, counts_from_garbage, zeros(1))
