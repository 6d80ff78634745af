"""Forces schedules on kernels, whatever the cost model would choose. It needs no pytest."""

import contextlib
from unittest import mock

from cubepy.ir.notes import Declined
from cubepy.ir.schedules import AS_WRITTEN, Choice
from cubepy.schedule.costs import model
from cubepy.schedule.cpu.scheduler import CpuScheduler
from cubepy.schedule.rewrites.cubes import Cube
from cubepy.schedule.scheduler import Scheduler
from cubepy.schedule.search import Candidate, finished

_SLOW = model.Estimate(1.0, "")  # so slow that the scheduler would compile for the sizes


@contextlib.contextmanager
def forcing(pick):
    """`pick(scheduler, sizes)` gives each schedule. The list that this yields collects them."""
    forced = []

    def choose(scheduler, sizes, rank=0):
        try:
            forced.append(pick(scheduler, sizes))
        except Declined as declined:
            return Choice(AS_WRITTEN, (declined.note("schedule"),))
        return Choice(forced[-1])

    with (
        mock.patch.object(Scheduler, "choose", choose),
        mock.patch.object(CpuScheduler, "choose", choose),
    ):
        with mock.patch("cubepy.cache._is_on", lambda: False):
            yield forced


def without_fallback():
    """Cubes that would run their units as written do nothing."""
    return mock.patch.object(Cube, "run_as_written", lambda cube: None)


def the_models_best(scheduler, sizes):
    """What the search finds, even if the launch is too small to gain from it."""
    if isinstance(scheduler, CpuScheduler):
        return scheduler.best(sizes, scheduler.assumed(sizes, _SLOW))[0].schedule
    return scheduler.ranked(sizes, Candidate(_SLOW, AS_WRITTEN))[0].schedule


def on_cpu(rng, wanted, families):
    """Any value for each knob, short of code that is slow to compile."""
    for _ in range(1000 * bool(families)):
        family = rng.choice(families)
        schedule = family.schedule({name: rng.choice(x) for name, x in family.values().items()})
        size = schedule and schedule.units * schedule.unroll * max(schedule.threads // 16, 1)
        if schedule and size <= 8 and wanted(schedule):
            return finished(family.facts.options, schedule)
    return AS_WRITTEN


def at_random(rng, wanted=lambda schedule: True, threads=128, operations=1500):
    """Picks a family that the kernel allows, and takes a random walk through its sizes.

    The limits on a cube's `threads` and on the `operations` of its code keep tests quick.
    """

    def fits(family, schedule):
        if not schedule or schedule.threads > threads:
            return False
        with mock.patch.object(model, "MOST_OPERATIONS", operations):
            return bool(model.estimate(family.options, schedule, family.options.target))

    def walk(family):
        knobs, found = family.start(), None
        for _ in range(12):  # downwards, until it is within the limits
            if fits(family, family.schedule(knobs)):
                break
            moves = [*family.moves(knobs, pairs=False)]
            less = [x for x in moves if all(n < knobs[key] for key, n in x.items())]
            knobs |= rng.choice([x for x in less if family.schedule(knobs | x)] or [{}])
        for _ in range(rng.randrange(2, 24)):
            tried = knobs | rng.choice([*family.moves(knobs, pairs=rng.random() < 0.3), {}])
            if fits(family, schedule := family.schedule(tried)):
                knobs, found = tried, schedule if wanted(schedule) else found
        return found and finished(family.options, found)

    def pick(scheduler, sizes):
        assumed = scheduler.assumed(sizes, _SLOW) if rng.random() < 0.6 else ()
        if isinstance(scheduler, CpuScheduler):
            return on_cpu(rng, wanted, scheduler.cpu_families(sizes, assumed))
        kinds = {}  # few families split or spread, and they should not be picked less often
        for family in scheduler.families(sizes, assumed):
            kind = (
                family.base.split,
                bool(family.chains),
                bool(family.staged),
                family.base.exchanges,
            )
            kinds.setdefault(kind, []).append(family)
        for families in rng.sample([*kinds.values()], len(kinds)):
            if found := next(filter(None, map(walk, rng.sample(families, len(families)))), None):
                return found
        return AS_WRITTEN

    return pick
