"""Times a kernel's configs on a call's own tensors, and leaves those as it found them."""

from __future__ import annotations

import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cubepy.errors import CubeError, KernelIndexError, KernelZeroDivisionError, OutOfMemoryError
from cubepy.launch.launcher import Launcher
from cubepy.launch.lookup import Specialisation
from cubepy.measure.timing import Stopwatch, Timing, duration
from cubepy.runtime import waiting
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Tensor
from cubepy.tuning.configs import Config

_SECONDS_EACH = 0.015
_CLOSE = 1.2  # configs within this factor of the best are timed again, interleaved
_MOST_FINALISTS, _FINAL_ROUNDS = 4, 3


class Candidate(NamedTuple):
    """A config, compiled for one call."""

    launcher: Launcher
    leaves: Sequence[Any]  # the run-time arguments, with structs taken apart
    code: Specialisation

    def run(self) -> None:
        self.code.run(self.launcher, *self.leaves)


class Outcome(NamedTuple):
    seconds: dict[Config, float]  # the fastest first
    errors: dict[Config, CubeError]


class _Progress:
    """One line that is written over, and only on a terminal."""

    def __init__(self, title: str) -> None:
        self._title, self._shown = title, 0
        self._stream = sys.stderr if sys.stderr and sys.stderr.isatty() else None

    def show(self, text: str, last: bool = False) -> None:
        if self._stream:
            import shutil

            line = "".join(c if c.isprintable() else "?" for c in f"{self._title}: {text}")
            line = line if last else line[: shutil.get_terminal_size().columns - 1]
            self._stream.write(f"\r{line:{self._shown}}" + "\n" * last)
            self._stream.flush()
            self._shown = len(line)


def search(
    name: str, queue: Queue, configs: Sequence[Config], compiled: Callable[[Config], Candidate]
) -> Outcome:
    """Compiles and times each config. If none can run, it raises the first one's error."""
    waiting.finish(queue)  # so that an earlier launch's fault is not blamed on a config
    progress = _Progress(f"tuning {name} on {queue.client.name}")
    candidates: dict[Config, Candidate] = {}
    errors: dict[Config, CubeError] = {}
    last = "stopped"
    try:
        for n, config in enumerate(configs, 1):
            progress.show(f"compiling {n}/{len(configs)} ({config})")
            try:
                candidates[config] = compiled(config)
            except CubeError as error:
                errors[config] = error
        with _restoring(list(candidates.values())) as restore:
            seconds = (
                _time_candidates(queue, candidates, restore, errors, progress) if candidates else {}
            )
        if not seconds:
            raise failure(name, {config: errors[config] for config in configs})
        best, skipped = next(iter(seconds)), f"; {len(errors)} skipped" * bool(errors)
        last = f"{best} takes {duration(seconds[best])}, the least of {len(seconds)}{skipped}"
    finally:
        progress.show(last, last=True)
    for config, fault in errors.items():
        if isinstance(fault, KernelIndexError | KernelZeroDivisionError):
            warnings.warn(
                f"{name} is not tuned with {config}: {fault}", RuntimeWarning, stacklevel=1
            )
    return Outcome(seconds, errors)


def failure(name: str, errors: dict[Config, CubeError]) -> CubeError:
    """The first config's error, with notes on the others."""
    (config, first), *others = errors.items()
    first.add_note(f"No config of {name} can run. That was the error of {config}.")
    for config, error in others:
        if reason(error) != reason(first):
            first.add_note(f"  {config}: {reason(error)}")
    return first


def reason(error: CubeError) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _time_candidates(
    queue: Queue,
    candidates: dict[Config, Candidate],
    restore: Callable[[], None],
    errors: dict[Config, CubeError],
    progress: _Progress,
) -> dict[Config, float]:
    """The seconds of each candidate, the fastest first. One that faults goes into `errors`."""
    is_gpu, is_debug = queue.client.properties.is_gpu, queue.client._target.backend == "debug"
    stopwatch, samples = Stopwatch([queue], cold=True), dict[Config, list[float]]()

    def score(config: Config) -> float:
        """On a CPU the least time, since other work there only ever adds to it."""
        return Timing(samples[config]).median if is_gpu else min(samples[config])

    def sample(config: Config) -> list[float]:
        fewest = 1 if is_debug else 3
        return stopwatch.samples(candidates[config].run, restore, _SECONDS_EACH, fewest)

    with _muted(is_debug or any(c.code.plan.prints for c in candidates.values())):
        for n, (config, candidate) in enumerate(candidates.items(), 1):
            progress.show(f"timing {n}/{len(candidates)} ({config})")
            restore()
            try:
                candidate.run()
                waiting.finish(queue)
                samples[config] = sample(config)
            except CubeError as error:
                waiting.finish(queue)  # it raises if the device is lost, which ends the search
                errors[config] = error
        ranked = sorted(samples, key=score)
        finalists = [c for c in ranked[:_MOST_FINALISTS] if score(c) <= _CLOSE * score(ranked[0])]
        for n in range(_FINAL_ROUNDS * (len(finalists) > 1 and not is_debug)):
            progress.show(f"timing the best {len(finalists)} again")
            for config in finalists:  # drops the first samples, when the GPU's clocks may be low
                samples[config] = samples[config] * bool(n) + sample(config)
    return {config: score(config) for config in sorted(samples, key=score)}


@contextlib.contextmanager
def _restoring(candidates: Sequence[Candidate]) -> Iterator[Callable[[], None]]:
    """Gives a function that undoes all that the candidates write, and calls it at the end."""
    written = {id(c.leaves[n]): c.leaves[n] for c in candidates for n in c.code.written}
    saved = [(tensor, _copy(tensor)) for tensor in written.values()]

    def restore() -> None:
        for tensor, before in saved:
            tensor.copy_from(before)

    try:
        yield restore
    finally:
        restore()


def _copy(tensor: Tensor[Any]) -> Any:
    try:
        return tensor.client.array(tensor)
    except OutOfMemoryError:
        return tensor.client.read(tensor)[0]


@contextlib.contextmanager
def _muted(wanted: bool) -> Iterator[None]:
    """Silences a kernel's `print` and `breakpoint()` during trials."""
    before = sys.stdout, sys.breakpointhook
    if wanted:
        sys.stdout, sys.breakpointhook = io.StringIO(), lambda *args, **kwargs: None
    try:
        yield
    finally:
        if wanted:
            sys.stdout, sys.breakpointhook = before
