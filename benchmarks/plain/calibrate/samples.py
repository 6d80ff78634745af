"""Draws schedules around the model's choice for each kernel, and checks and times them."""

from __future__ import annotations

import functools
import multiprocessing
import random
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import cubepy
from benchmarks import timing
from benchmarks.plain.calibrate.basic import BASIC
from benchmarks.plain.suite import CASES, KINDS, Case, Trial
from benchmarks.plain.suite.cases import torch
from cubepy.codegen import stored
from cubepy.ir.schedules import Choice, Schedule, Sizes
from cubepy.schedule.costs.model import terms_of
from cubepy.schedule.costs.options import Options
from cubepy.schedule.scheduler import Scheduler
from cubepy.schedule.search import Climber, finished

_REORDERED_KINDS = ("rows", "few", "csr", "csr_skewed")  # `reassociate` changes their schedules
_WORST = 2.0  # times the best prediction: schedules that look slower teach little
_SECONDS = 0.003  # for each timing
_gpu_lock: Any = None  # processes compile side by side, and time one after another


def _launches() -> dict[tuple[str, bool], Case]:
    found = {(name, mode): case for name, (case, modes) in BASIC.items() for mode in modes}
    for name, case in CASES.items():
        modes = (False, True) if case.kind in _REORDERED_KINDS else (False,)
        found |= {(name, mode): case for mode in modes if KINDS[case.kind].weight}
    return found


def draw(scheduler: Scheduler, sizes: Sizes, rng: random.Random, count: int) -> list[Schedule]:
    """The model's choice, the best of other families, and random walks from those."""
    assumed = scheduler.assumed(sizes, scheduler.as_written(sizes)[0])
    climbers = [Climber(family) for family in scheduler.families(sizes, assumed)]
    for climber in climbers:
        climber.climb(8, pairs=True)
    limit = _WORST * min(climber.seconds for climber in climbers)
    climbers = sorted((x for x in climbers if x.seconds < limit), key=lambda x: x.seconds)
    found = [scheduler.choose(sizes).schedule]
    found += [climber.best(1)[0].schedule for climber in climbers[: count // 3]]
    for _ in range(10 * count * bool(climbers)):
        climber = climbers[min(int(rng.expovariate(0.6)), len(climbers) - 1)]
        knobs, family = climber.knobs, climber.family
        for _ in range(rng.randint(1, 5)):
            move = rng.choice([{}, *family.moves(knobs, pairs=rng.random() < 0.4)])
            knobs = knobs | move if climber.score(knobs | move) < limit else knobs
        schedule = family.schedule(knobs)
        found.append(finished(family.options, schedule, climber.scored[schedule]))
    return [x for x in dict.fromkeys(found) if x.axes and not x.product][:count]


def _start(lock: Any) -> None:
    global _gpu_lock
    _gpu_lock = lock
    torch.set_num_threads(1)
    mock.patch("cubepy.cache._is_on", lambda: False).start()


def compiled_samples(
    client: cubepy.Client, case: Case, reassociate: bool, rng: random.Random, count: int
) -> list[tuple[Any, dict[str, Any]]]:
    """A kernel that is compiled with each schedule, and what the model knows of it."""
    problem, found = case.problem("full"), []
    args = problem.empty_args(client)

    def new_launch() -> tuple[Any, Any, Any]:
        launcher = problem.launcher(kernel := case.kernel(reassociate=reassociate))
        return kernel, launcher, launcher._dispatcher.flatten(launcher._dispatcher.bind(args, {}))

    _, launcher, values = new_launch()
    dispatcher = launcher._dispatcher
    compilation, sizes, _ = dispatcher._chosen(
        dispatcher.request(launcher, values)[1], launcher, values
    )
    scheduler = compilation.passes.scheduler
    for schedule in draw(scheduler, sizes, rng, count):
        kernel, launcher, values = new_launch()
        with mock.patch.object(Scheduler, "choose", return_value=Choice(schedule)):
            launcher._dispatcher.prepare(launcher, values)
        nest = scheduler.nest(schedule.assumed, schedule.split)
        terms, _ = terms_of(Options(nest, sizes, scheduler.target), schedule, scheduler.target)
        sample = {"name": case.name, "kind": case.kind, "reassociate": reassociate}
        found.append(
            (kernel, sample | {"schedule": stored._plain(schedule), "terms": terms._asdict()})
        )
    return found


def _timed(kind: str, task: tuple[str, bool, int, str]) -> list[dict[str, Any]]:
    name, reassociate, count, _ = task
    client, case = cubepy.client(kind), _launches()[name, reassociate]
    samples = compiled_samples(client, case, reassociate, random.Random(str(task)), count)
    with _gpu_lock:
        trial = Trial(case.problem("full"), client)
        for kernel, sample in samples[:1] + samples:  # the first timing wakes the device
            run = timing.Contender(trial.check(kernel), client.sync)
            # The others' contexts take the device for a moment whenever they load a program.
            sample["seconds"] = min(timing.briefly_on_gpu(run, _SECONDS) for _ in range(2))
        trial = run = None
        torch.cuda.empty_cache()
        client.empty_cache()
    return [sample for _, sample in samples]


def timed_samples(
    kind: str, words: Sequence[str], count: int, seed: str, jobs: int
) -> Iterator[dict[str, Any]]:
    tasks = [
        (name, mode, count, seed)
        for name, mode in _launches()
        if not words or any(word in name for word in words)
    ]
    random.Random(seed).shuffle(tasks)  # so that long compilations overlap with long timings
    context = multiprocessing.get_context("spawn")
    with context.Pool(jobs, _start, (context.Lock(),)) as pool:
        for samples in pool.imap_unordered(functools.partial(_timed, kind), tasks):
            yield from samples
