"""Gives each launch the program whose schedule suits its sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from cubepy.compiler import Compiled
from cubepy.compiler.driver import Compilation
from cubepy.ir.facts import Slot
from cubepy.ir.schedules import Schedule, Size, Sizes
from cubepy.launch.runner import Diversion, Run
from cubepy.runtime import watching
from cubepy.runtime.client import Client

_KEPT_LAUNCHES = 256
# A kernel that has met so many kinds of size has sizes that keep changing. From then on only their
# rough magnitude counts, so that it soon stops compiling.
_MOST_EXACT_SIZES = 12


def sizes_of(slots: Sequence[Slot], numbers: Sequence[int], exactly: bool = True) -> Sizes:
    return {slot: Size.of(int(n), exactly) for slot, n in zip(slots, numbers, strict=True)}


def diversion(
    client: Client,
    compilation: Compilation,
    first_sizes: Sizes,
    first: Schedule,
    run_of: Callable[[Compiled, Sizes], Run],
) -> Diversion:
    """It gives None where `first` will do. Others compile when a launch first needs them."""
    runs: dict[Schedule, Run | None] = {first: None}
    by_sizes: dict[tuple[Size, ...], Run | None] = {tuple(first_sizes.values()): None}

    @functools.lru_cache(_KEPT_LAUNCHES)
    def choose(*numbers: int) -> Run | None:
        sizes = sizes_of(compilation.numbers, numbers, len(by_sizes) < _MOST_EXACT_SIZES)
        if (key := tuple(sizes.values())) not in by_sizes:
            with watching.preparing("compile", compilation.request.kernel.__name__, client):
                choice = compilation.choose(sizes)
                if choice.schedule not in runs:
                    runs[choice.schedule] = run_of(compilation.compile(choice), sizes)
            by_sizes[key] = runs[choice.schedule]
        return by_sizes[key]

    return Diversion(compilation.numbers, choose)
