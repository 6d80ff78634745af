"""Tuning with no configs, which times the schedules that the cost model likes best.

A config names a schedule by its rank. What a rank stands for depends on the launch's sizes and on
the version of cubepy, so the sizes go into a tuning's key, and the schedule into its digest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from cubepy.ir.schedules import AS_WRITTEN, Schedule, Sizes
from cubepy.launch.dispatch import Dispatcher
from cubepy.launch.launcher import Launcher

RANK = "(schedule)"  # a config's key, which no parameter can have
BEST_FEW = tuple({RANK: rank} for rank in range(6))


class Scheduled(NamedTuple):
    sizes: Sizes
    schedule: Schedule

    @property
    def key(self) -> str:
        """As in `3073..4096 by 16, 1, 5`."""
        return ", ".join(
            f"{least}" if least == most else f"{least}..{most}" + f" by {by}" * (by > 1)
            for least, most, by in self.sizes.values()
        )


def schedule_of(launcher: Launcher, leaves: Sequence[Any]) -> Scheduled:
    """What the scheduler chooses for a launch. It builds no code."""
    dispatcher = cast(Dispatcher, launcher._dispatcher).variant(leaves)
    client, request = dispatcher.request(launcher, leaves)
    compilation, sizes, choice = dispatcher._chosen(request, launcher, leaves)
    if choice is None and request.options.optimize and client.properties.is_gpu:
        choice = compilation.choose({})
    return Scheduled(sizes, choice.schedule if choice else AS_WRITTEN)
