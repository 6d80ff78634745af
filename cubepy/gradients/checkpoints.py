"""`tape.checkpoint`: keeps what a function starts from, and runs it again in the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from cubepy.errors import GradientError
from cubepy.gradients.entries import Backward, Entry, Obstacle, trace_all
from cubepy.gradients.launches import KernelLaunch
from cubepy.gradients.recorder import Segment, TapeRecorder
from cubepy.gradients.saved import Saved, save
from cubepy.gradients.shadows import Shadows
from cubepy.gradients.storages import Key
from cubepy.runtime import recording
from cubepy.runtime.tensor import Tensor

T = TypeVar("T")
Contents = list[tuple[Tensor[Any], Saved]]


class _Data(NamedTuple):
    function: Callable[[], Any]
    inputs: Contents
    fingerprint: list[int | None]


def checkpoint(recorder: TapeRecorder, function: Callable[[], T]) -> T:
    recorder.segments.append(segment := Segment(saves=False, is_checkpoint=True))
    try:
        return function()
    finally:
        recorder.segments.pop()
        data = _Data(function, [*segment.inputs.values()], segment.fingerprint)
        recorder.add(_Checkpoint(segment.entries), data if recorder.segments[-1].saves else None)


class _Checkpoint(Entry):
    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries

    def steps(self) -> Iterable[Entry]:
        return (step for entry in self.entries for step in entry.steps())

    def signature(self) -> Hashable:
        return tuple(entry.signature() for _, entry in _steps(self.entries))

    def trace(self, varied: set[Key], sources: set[Key]) -> Backward | None:
        steps = trace_all(self.entries, varied, sources)
        return functools.partial(self._backward, steps) if steps else None

    def _backward(self, steps: list[tuple[int, Backward]], shadows: Shadows, data: _Data) -> None:
        for entry in self.entries:
            if isinstance(entry, KernelLaunch) and (atomic := entry.site.kernel.code.racing_atomic):
                raise GradientError(
                    "what this atomic returns depends on the order of the units, so a checkpoint "
                    "cannot repeat it",
                    atomic.location,
                    "launch the kernel outside the checkpoint",
                )
        again = _run_again(data)
        first, second = _steps(self.entries), _steps(again.entries)
        is_alike = self.signature() == _Checkpoint(again.entries).signature()
        if not (is_alike and _agree(data.fingerprint, again.fingerprint)):
            raise GradientError(
                "this checkpoint's function did not do the same when it ran again",
                self.location,
                "pass it what varies, such as its tensors and the step's number, as arguments",
            )
        saved = {old: again.data[new] for (old, _), (new, _) in zip(first, second, strict=True)}
        del again
        for number, backward in steps:
            backward(shadows, saved.get(number))


def _steps(entries: list[Entry]) -> list[tuple[int, Entry]]:
    """Obstacles are left out, since other threads may add them at any time."""
    return [(n, entry) for n, entry in enumerate(entries) if not isinstance(entry, Obstacle)]


def _agree(first: list[int | None], second: list[int | None]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)


def _run_again(data: _Data) -> Segment:
    """From the function's first inputs. Every tensor is then left as it was found."""
    changed = [(x, old) for x, old in data.inputs if old.is_copy and not x._layout.read_only]
    present = [(tensor, save(tensor)) for tensor, _ in changed]
    recorder = TapeRecorder(segment := Segment(saves=True, is_checkpoint=True))
    try:
        _put_back(changed)
        with recording.listening(recorder), recording.making_current(recorder):
            data.function()
    finally:
        _put_back([*present, *segment.overwritten.values()])
        segment.overwritten.clear()
    return segment


def _put_back(contents: Iterable[tuple[Tensor[Any], Saved]]) -> None:
    """Where two overlap, the one that was saved first wins."""
    for tensor, saved in reversed(list(contents)):
        tensor.copy_from(saved.copy().items)
