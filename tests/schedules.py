"""Forces schedules on kernels, whatever the cost model would choose. It needs no pytest."""

import contextlib
from unittest import mock

from cubepy.ir.notes import Declined
from cubepy.ir.schedules import AS_WRITTEN, Choice
from cubepy.schedule.cubes import Cube
from cubepy.schedule.model import Estimate, estimate
from cubepy.schedule.scheduler import Scheduler
from cubepy.schedule.search import Candidate, finished

_SLOW = Estimate(1.0, "")  # so slow that the scheduler would compile for the sizes


@contextlib.contextmanager
def forcing(pick):
    """`pick(scheduler, sizes)` gives each schedule. The list that this yields collects them."""
    forced = []

    def choose(scheduler, sizes, rank=0):
        try:
            scheduler.nest((), False)
        except Declined as declined:
            return Choice(AS_WRITTEN, (declined.note("schedule"),))
        forced.append(pick(scheduler, sizes))
        return Choice(forced[-1])

    with mock.patch.object(Scheduler, "choose", choose):
        with mock.patch("cubepy.cache._is_on", lambda: False):
            yield forced


def without_fallback():
    """Cubes that would run their units as written do nothing."""
    return mock.patch.object(Cube, "run_as_written", lambda cube: None)


def the_models_best(scheduler, sizes):
    """What the search finds, even if the launch is too small to gain from it."""
    return scheduler.ranked(sizes, Candidate(_SLOW, AS_WRITTEN))[0].schedule


def at_random(rng, wanted=lambda schedule: True, most_threads=128):
    """Picks a family that the kernel allows, and takes a random walk through its sizes."""

    def pick(scheduler, sizes):
        assumed = scheduler.assumed(sizes, _SLOW) if rng.random() < 0.6 else ()
        families = scheduler.families(sizes, assumed)
        rng.shuffle(families)
        for family in families:
            knobs, found = family.start(), None
            for _ in range(rng.randrange(4, 30)):
                moves = list(family.moves(knobs, pairs=rng.random() < 0.3))
                tried = knobs | rng.choice(moves) if moves else knobs
                schedule = family.schedule(tried)
                fits = schedule and estimate(family.options, schedule, scheduler.target)
                if schedule and schedule.threads > most_threads:  # only ever fewer
                    before = family.schedule(knobs)
                    knobs = tried if not before or schedule.threads < before.threads else knobs
                elif fits and schedule.units * schedule.unroll <= 64:
                    knobs = tried
                    found = finished(family.options, schedule) if wanted(schedule) else found
            if found:
                return found
        return AS_WRITTEN

    return pick
