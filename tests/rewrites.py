"""What the tests of the optimiser share."""

import contextlib
import os
import random
from collections import Counter
from unittest import mock

import numpy as np

from cubepy.ir.schedules import Schedule
from cubepy.launch.dispatch import Dispatcher
from cubepy.runtime.debug.memory import Memory
from tests.schedules import at_random, forcing, without_fallback


def small_numbers(*shape, dtype=np.float32, seed=0):
    """Whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-8, 9, shape).astype(dtype)


def normal(*shape):
    """Numbers whose sums show the order in which they were added."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def cubes(units, dim=64):
    return -(-units // dim), dim


def forall(*extent):
    return extent, None


# Kinds of schedule, for `launch`.
def any_schedule(schedule):
    return True


def jammed(schedule):
    return schedule.units > 1 and schedule.lanes == 1 and not schedule.staging.panels


def spread(schedule):
    return bool(schedule.spread)


def staged(schedule):
    return bool(schedule.staging.panels)


def launch(kernel, geometry, *args, under=any_schedule, checked=True, falls_back=False, seed=0):
    """Launches under a schedule, or under a random one of a kind, and gives that schedule.

    Unless `falls_back`, the code as written is left out, so a right result shows that the
    transformed code ran in every cube.
    """

    def wanted(schedule):
        return under(schedule) and (falls_back or schedule.masked)

    def pick(scheduler, sizes):
        if isinstance(under, Schedule):
            return under
        rng = random.Random(f"{os.environ['PYTEST_CURRENT_TEST']} {geometry} {seed}")
        pickers = (at_random(rng, wanted, operations=300 + 100 * n) for n in range(20))
        found = (picker(scheduler, sizes) for picker in pickers)
        if not (schedule := next((x for x in found if x.axes), None)):
            raise NoSchedule(f"the kernel allows no schedule that is {under.__name__}")
        return schedule

    launcher = _uncompiled(kernel, geometry, checked)
    with forcing(pick) as forced, contextlib.nullcontext() if falls_back else without_fallback():
        launcher(*args)
    (schedule,) = set(forced)
    plans = [found.plan for found in launcher._dispatcher.specialisations()]
    assert not schedule.axes or plans[0].grid.covers, "the schedule was not carried out"
    return schedule


class NoSchedule(BaseException):
    """Not an `Exception`, which the compiler might catch."""


def _uncompiled(kernel, geometry, checked):
    """A launcher that has not met the programs of earlier launches."""
    count, dim = geometry
    usual = kernel.configure(count, dim) if dim else kernel.forall(count)
    dispatcher = Dispatcher(kernel._dispatcher.kernel, kernel._dispatcher.options)
    return dispatcher.launcher_class(dispatcher, usual._geometry, None, checked)


def refusal(kernel, geometry, *args, rewrite):
    """The reason that a transform does not apply, and the source line that it blames."""
    notes = _uncompiled(kernel, geometry, True).explain(*args).notes
    note = next(note for note in notes if note.rewrite == rewrite and not note.fired)
    return note.reason, note.location and note.location.text.strip()


@contextlib.contextmanager
def traffic():
    """Counts the items that the interpreter moves, under keys such as "load x"."""
    counts, load, store, atomic = Counter(), Memory.load, Memory.store, Memory.atomic

    def counted_load(memory, op, buffer, dtype, units, index):
        counts[f"load {buffer.name}"] += units.count
        return load(memory, op, buffer, dtype, units, index)

    def counted_store(memory, op, dtype, units, *rest):
        counts[f"store {op.buffer.name}"] += units.count
        return store(memory, op, dtype, units, *rest)

    def counted_atomic(memory, op, units, *rest):
        counts[f"atomic {op.buffer.name}"] += units.count
        return atomic(memory, op, units, *rest)

    with mock.patch.multiple(Memory, load=counted_load, store=counted_store, atomic=counted_atomic):
        yield counts
