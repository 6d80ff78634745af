"""A kernel that is dropped gives back what its code took."""

import gc
import os
import sys
import weakref
from pathlib import Path

import pytest

from cubepy import ABSOLUTE_POS, Array, cube, i32


def adding(amount):
    @cube(launch=True)
    def add(x: Array[i32]):
        x[ABSOLUTE_POS] += amount

    return add


def loaded_code(kernel):
    """The object that owns the kernel's code on its device."""
    names = kernel._dispatcher.specialisations()[0].code.names
    return (
        names.get("library")
        or names.get("module")
        or getattr(bind := names["bind"], "__self__", bind)
    )


@pytest.mark.without("debug")
def test_its_code_is_freed_and_its_launches_still_run_and_report(client):
    x, codes = client.zeros(4, i32), []
    adding(1).forall(4)(x)
    numbers = len(client._messages)
    for amount, units in [(10, 4), (100, 4), (1000, 5)]:
        (kernel := adding(amount)).forall(units)(x)
        codes.append(weakref.ref(loaded_code(kernel)))
    del kernel
    gc.collect()
    assert [code() for code in codes] == [None] * 3
    assert len(client._messages) == numbers
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        client.sync()
    client.empty_cache()
    assert x.tolist() == [1111] * 4


@pytest.mark.only("cuda")
def test_dropped_modules_are_unloaded(client):
    x = client.zeros(4, i32)
    for amount in range(70):
        adding(amount).forall(4)(x)
    gc.collect()
    adding(-1).forall(4)(x)
    assert len(client._context.dropped_modules) < 64
    assert x.tolist() == [sum(range(70)) - 1] * 4


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif(
    "VK_INSTANCE_LAYERS" in os.environ, reason="the validation layer's memory grows"
)
def test_memory_stays_flat(client):
    x, kilobytes = client.zeros(4, i32), []
    for first in range(0, 1200, 300):
        for amount in range(first, first + 300):
            adding(amount).forall(4)(x)
        kilobytes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4)
    assert x.tolist() == [sum(range(1200))] * 4
    assert (kilobytes[-1] - kilobytes[1]) / 600 < 30
