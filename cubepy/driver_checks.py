"""Checks the few behaviours of a GPU's driver on which right results rest.

`runtime/gpu.py` calls `check_once` when it opens a driver that cubepy has not been tested on. If a
behaviour is wrong, the client does without the features that it concerns, and tries again. If that
is no cure, the device is refused. The outcomes are kept in the disk cache.
"""

from __future__ import annotations

import contextvars
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cubepy import cache
from cubepy.codegen.targets import LAVAPIPE_LOOP_LIMIT
from cubepy.errors import DeviceError, OutOfMemoryError
from cubepy.ir.target import Target
from cubepy.kernel import cube
from cubepy.lang.intrinsics import (
    atomic_add,
    atomic_max,
    count_ones,
    plane_ballot,
    plane_inclusive_sum,
    plane_shuffle,
    plane_sum,
    shared,
    sync_cube,
)
from cubepy.lang.positions import ABSOLUTE_POS, PLANE_DIM, PLANE_POS, UNIT_POS, UNIT_POS_PLANE
from cubepy.lang.types import Array, f32, i32, i64, u8, u32, u64
from cubepy.runtime import watching
from cubepy.runtime.client import Client
from cubepy.runtime.tensor import Tensor

PASSED, WORKED_AROUND, FAILED = "passed", "worked around", "FAILED"
_UNITS = 128
_NUMBERS = np.arange(_UNITS, dtype=np.int32)


def _run(client: Client, kernel: Any, *arrays: Any, cubes: int = 1, dim: int = _UNITS) -> Any:
    """The last array after a launch. The kernel is made anew, since the target may have changed."""
    tensors = [client.array(array) for array in arrays]
    cube(launch_unchecked=True)(kernel).configure(cubes, dim, client=client, checked=False)(
        *tensors
    )
    return tensors[-1].numpy()


def _planes(client: Client) -> bool:
    def kernel(out: Tensor[i32]) -> None:
        u = i32(UNIT_POS)
        out[0, u], out[1, u], out[2, u] = PLANE_DIM, UNIT_POS_PLANE, PLANE_POS
        out[3, u] = plane_shuffle(u, PLANE_DIM - 1 - UNIT_POS_PLANE)
        out[4, u] = plane_inclusive_sum(u)
        out[5, u] = count_ones(plane_ballot(u % 2 == 0))
        if u % 2:
            out[6, u] = plane_sum(u)

    out = _run(client, kernel, np.zeros((7, _UNITS), np.int32))
    size, known = int(out[0, 0]), client.properties.plane_size
    if (
        size not in (4, 8, 16, 32, 64)
        or size < client._target.least_plane
        or known not in (None, size)
    ):
        return False
    units = _NUMBERS.reshape(-1, size)
    odd = units % 2
    rows = units * 0 + size, units % size, units // size, units[:, ::-1], units.cumsum(1)
    expected = [*rows, units * 0 + size // 2, odd * (units * odd).sum(1, keepdims=True)]
    return np.array_equal(out, np.reshape(expected, out.shape))


def _long_integers(client: Client) -> bool:
    def kernel(x: Array[i32], out: Tensor[i64]) -> None:
        u = UNIT_POS
        short, long = i64(x[u]), i64(x[u]) * 0x12345_6789AB + u
        out[0, u], out[1, u], out[2, u] = short << 31, long // (2 * u - 71), long % 1_000_000_007
        out[3, u], out[4, u] = short < long >> 20, abs(long) ^ i64(u64(long) >> 33)

    x = (_NUMBERS - 64) * 33_554_431
    short, units = x.astype(np.int64), _NUMBERS.astype(np.int64)
    long = short * 0x12345_6789AB + units
    expected = [short << 31, long // (2 * units - 71), long % 1_000_000_007, short < long >> 20]
    expected.append(abs(long) ^ (long.view(np.uint64) >> np.uint64(33)).view(np.int64))
    return np.array_equal(_run(client, kernel, x, np.zeros((5, _UNITS), np.int64)), expected)


def _special_floats(client: Client) -> bool:
    def kernel(x: Array[f32], out: Tensor[f32]) -> None:
        u, a, b = UNIT_POS, x[UNIT_POS % 8], x[UNIT_POS // 8]
        out[0, u], out[1, u], out[2, u], out[3, u] = a < b, not a <= b, a == b, a != a
        out[4, u], out[5, u], out[6, u] = np.maximum(a, b), a * 0.0, a - a

    x = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 3e38, 0.5], np.float32)
    a, b = np.tile(x, 8), np.repeat(x, 8)
    with np.errstate(invalid="ignore"):
        expected = [a < b, ~(a <= b), a == b, a != a, np.maximum(a, b), a * 0, a - a]
    out = _run(client, kernel, x, np.zeros((7, 64), np.float32), dim=64)
    return np.array_equal(out, expected, equal_nan=True)


def _float_order(client: Client) -> bool:
    def kernel(x: Tensor[f32], out: Tensor[f32]) -> None:
        u = UNIT_POS
        a, b = x[0, u], x[1, u]
        total = a + b
        out[0, u], out[1, u], out[2, u] = b - (total - a), (a + 1e8) - 1e8, a * 3.0 * 0.1

    a, b = x = np.random.default_rng(0).uniform(1, 1000, (2, _UNITS)).astype(np.float32)
    expected = [b - ((a + b) - a), (a + 1e8) - 1e8, a * 3.0 * 0.1]
    return np.array_equal(_run(client, kernel, x, np.zeros((3, _UNITS), np.float32)), expected)


def _neighbouring_stores(client: Client) -> bool:
    def kernel(out: Array[u8]) -> None:
        words, u = shared(i32, _UNITS), UNIT_POS
        words[u] = u
        sync_cube()
        first = u % 32 * 4
        out[ABSOLUTE_POS] = words[first] + words[first + 1] + words[first + 2] + words[first + 3]

    out = _run(client, kernel, np.full(64 * _UNITS, 255, np.uint8), cubes=64)
    return np.array_equal(out, np.tile(_NUMBERS.reshape(-1, 4).sum(1).astype(np.uint8), 256))


def _atomics(client: Client) -> bool:
    def kernel(counts: Array[u32], sums: Array[f32], longs: Array[u64]) -> None:
        tickets, u = shared(u32, 1), UNIT_POS
        if u == 0:
            tickets[0] = 0
        sync_cube()
        atomic_add(counts, 0, atomic_add(tickets, 0, 1))
        atomic_max(counts, 1, u32(ABSOLUTE_POS))
        atomic_add(sums, u % 2, 1.0)
        atomic_add(longs, 0, 0xFFFFFFFF)

    tensors = [client.array(np.zeros(2, dtype)) for dtype in (np.uint32, np.float32, np.uint64)]
    cube(launch=True)(kernel).launch(client, 8, _UNITS, *tensors)
    units = 8 * _UNITS
    expected = [[8 * _NUMBERS.sum(), units - 1], [units // 2] * 2, [units * 0xFFFFFFFF, 0]]
    return [tensor.numpy().tolist() for tensor in tensors] == expected


def _loops(client: Client) -> bool:
    def kernel(out: Tensor[i32]) -> None:
        u, total = UNIT_POS, i32(0)
        for j in range(1, out.shape[1]):
            out[u, j] += out[u, j - 1]
        for j in range(out.shape[1]):
            total += out[u, j]
            if j == u % 11:
                break
        trips = i32(0)
        while True:
            total, trips = total + out[u, trips + 1], trips + 1
            if trips > u % 7:
                break
        out[u, 0] = total

    x = np.arange(_UNITS * 16, dtype=np.int32).reshape(_UNITS, 16)
    expected = x.cumsum(1)
    sums = expected.cumsum(1)
    later = sums[_NUMBERS, _NUMBERS % 7 + 1] - sums[:, 0]
    expected[:, 0] = sums[_NUMBERS, _NUMBERS % 11] + later
    return np.array_equal(_run(client, kernel, x), expected)


def _long_loops(client: Client) -> bool:
    def kernel(out: Array[u32]) -> None:
        state = u32(0)
        for _ in range(out[0]):
            state = state * 3 + 1
        out[0] = state

    if client._target.loop_limit:  # kernels then detect it themselves
        return True
    trips = 2 * LAVAPIPE_LOOP_LIMIT
    (state,) = _run(client, kernel, np.array([trips], np.uint32), dim=1)
    return bool(state == (pow(3, trips, 1 << 33) - 1) // 2)


class Behaviour(NamedTuple):
    holds: Callable[[Client], bool]
    # The workaround: the features to do without, those to add, and other changes to the target.
    without: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    changes: tuple[tuple[str, Any], ...] = ()

    def avoided_in(self, target: Target) -> Target:
        features = target.features - {*self.without} | {*self.added}
        return dataclasses.replace(target, features=features, **dict(self.changes))


# In this order, since a check may rely on those before it.
BEHAVIOURS = {
    "loops": Behaviour(_loops, added=("exits_at_top",)),
    "long loops": Behaviour(_long_loops, changes=(("loop_limit", LAVAPIPE_LOOP_LIMIT),)),
    "64-bit integers": Behaviour(_long_integers, ("i64", "atomic_i64")),
    "neighbouring stores": Behaviour(_neighbouring_stores, ("component_stores", "narrow_storage")),
    "atomics": Behaviour(_atomics, ("atomic_f32", "atomic_i64")),
    "planes": Behaviour(
        _planes, ("planes",), changes=(("plane", None), ("least_plane", 1), ("matrices", ()))
    ),
    "NaN and infinity": Behaviour(_special_floats, ("float_controls",), ("assumes_no_nan",)),
    "float arithmetic as written": Behaviour(_float_order, ("float_controls", "fma")),
}


def _holds(behaviour: Behaviour, client: Client) -> bool:
    """In a context of its own, so that no stream, tape or profile of the user's sees it."""

    def attempt() -> bool:
        with watching.preparing("check", "the driver", client):
            return behaviour.holds(client)

    try:
        return contextvars.Context().run(attempt)
    except OutOfMemoryError:
        raise
    except (DeviceError, IndexError, ZeroDivisionError):  # a fault that the kernel does not have
        return False


def _work_around(behaviour: Behaviour, client: Client) -> bool:
    """Changes the client's target. It returns False if there is nothing to change."""
    before, after = client._target, behaviour.avoided_in(client._target)
    if before.backend != "spirv" or after == before:
        return False
    client._target, known = after, client.properties
    client.properties = dataclasses.replace(
        known,
        features=known.features - {*behaviour.without},
        plane_size=known.plane_size if after.has("planes") else None,
    )
    return True


def _key(client: Client) -> str:
    kind, features = client.name.partition(":")[0], sorted(client._target.features)
    return f"driver {kind} {client.properties.name} {client._driver} {features}"


def examine(client: Client) -> dict[str, str]:
    """Checks each behaviour, applies the workarounds that it takes, and remembers the outcomes."""
    key, outcomes = _key(client), {}
    for name, behaviour in BEHAVIOURS.items():
        if _holds(behaviour, client):
            outcomes[name] = PASSED
        else:
            is_cured = _work_around(behaviour, client) and _holds(behaviour, client)
            outcomes[name] = WORKED_AROUND if is_cured else FAILED
    cache._put(key, json.dumps(outcomes).encode())
    return outcomes


def check_once(client: Client) -> None:
    """For a client that has launched nothing yet. It raises if the driver cannot be trusted."""
    remembered = cache._get(_key(client))
    outcomes = json.loads(remembered) if remembered else examine(client)
    failed, avoided = ([n for n in outcomes if outcomes[n] == x] for x in (FAILED, WORKED_AROUND))
    driver = f"the driver of {client.properties.name}"
    advice = f"`cubepy check {client.name}` checks it again, and prints a report for a bug"
    if failed:
        raise DeviceError(f"{driver} fails cubepy's check of {' and '.join(failed)}: {advice}")
    for name in avoided if remembered else ():
        _work_around(BEHAVIOURS[name], client)
    if avoided and not remembered:
        message = f"{driver} fails the check of {' and '.join(avoided)}, which is worked around"
        print(f"cubepy: {message}: {advice}", file=sys.stderr)
