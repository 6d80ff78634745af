"""Runs each step and turns it into an entry. It also notices changes that were no step.

Memory that another library can reach, such as a NumPy array's, may change at any time. So a copy
of it is kept, and compared with it before each use.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from cubepy.errors import GradientError
from cubepy.gradients import arithmetic, host, saved
from cubepy.gradients.callers import Caller, caller, callers_location
from cubepy.gradients.dispatch import Recordable
from cubepy.gradients.entries import Assignment, Entry, Obstacle
from cubepy.gradients.host import Host
from cubepy.gradients.launches import KernelLaunch, Site, run_logging
from cubepy.gradients.saved import Saved, form_of
from cubepy.gradients.storages import Key, Place, Storage, Storages
from cubepy.runtime import devices, recording
from cubepy.runtime.interop import importing
from cubepy.runtime.memory import Memory, Pooled, allocation_count
from cubepy.runtime.tensor import Tensor

Tensors = Sequence[Tensor[Any]]
_FRAMES_OF_A_STEP = 4  # at least, between `record` and the code that made the launch


class Segment:
    """The entries of a tape, or of one checkpoint on it."""

    def __init__(self, saves: bool, is_checkpoint: bool) -> None:
        self.saves, self.is_checkpoint = saves, is_checkpoint
        self.entries: list[Entry] = []
        self.data: list[Any] = []
        self.began = allocation_count()
        self.written: set[Storage] = set()
        # In a checkpoint: older tensors, as they were when it first read them or wrote them.
        self.inputs: dict[Hashable, tuple[Tensor[Any], Saved]] = {}
        self.overwritten: dict[Hashable, tuple[Tensor[Any], Saved]] = {}
        # The tensors and the host's data that it used, to compare with those of its second run.
        self.fingerprint: list[int | None] = []
        self.order: dict[int, int] = {}  # of each allocation's first use, by its number

    def is_older(self, memory: Memory) -> bool:
        return not isinstance(memory, Pooled) or memory.number < self.began


class TapeRecorder(recording.Recorder):
    def __init__(self, segment: Segment | None = None, host: Host | None = None) -> None:
        """It needs a `host` only if the user's code runs between its steps, as on a tape."""
        self.storages, self.host, self.keeps_arrays = Storages(), host, host is not None
        self.segments = [segment or Segment(saves=True, is_checkpoint=False)]
        self._sites: dict[Hashable, Site] = {}
        self._places: dict[Tensor[Any], Place] = {}
        self._mirrors: dict[Hashable, tuple[Tensor[Any], Saved]] = {}

    def add(self, entry: Entry | None, data: Any = None, place: Caller | None = None) -> None:
        if entry is None:
            return
        segment = self.segments[-1]
        entry.caller = place or caller()
        segment.entries.append(entry)
        segment.data.append(data)

    def site(self, kernel: Recordable, step: recording.Launch) -> Site:
        """Each allocation has a number of its own, so no later tensor is taken for an earlier."""
        key: list[Any] = [kernel, step.launcher]
        for x in step.values:
            if x.__class__ is Tensor:
                if not isinstance(memory := x._memory, Pooled) or memory.is_exposed:
                    return Site(kernel, step, self.storages, self._places)
                key += memory.number, x._address, x._key, x._shape, x._strides
        if (found := self._sites.get(facts := tuple(key))) is None:
            found = self._sites[facts] = Site(kernel, step, self.storages, self._places)
        return found

    def save(self, tensor: Tensor[Any]) -> Saved:
        mirror = self._mirrors.get(form_of(tensor)) if tensor._memory.is_exposed else None
        return mirror[1] if mirror else saved.save(tensor)

    def about_to_write(self, tensor: Tensor[Any]) -> None:
        """Call it after all that the step needs has been saved."""
        saved.about_to_write(tensor)

    def before(self, reads: Tensors, writes: Tensors, is_launch: bool = False) -> None:
        """Call it before a step."""
        if exposed := [x for x in (*reads, *writes) if x._memory.is_exposed]:
            self._notice_first_uses(exposed, writes)
            self.notice_changes(exposed)
        for segment in self.segments:
            if segment.is_checkpoint:
                kept = segment.overwritten if segment.saves else segment.inputs
                for tensor in writes if segment.saves else reads:
                    if segment.is_older(tensor._memory) and form_of(tensor) not in kept:
                        kept[form_of(tensor)] = tensor, self.save(tensor)
                for n, tensor in enumerate((*reads, *writes)):
                    segment.fingerprint += self._identity(segment, tensor, is_read=n < len(reads))

    def _notice_first_uses(self, tensors: Tensors, writes: Tensors) -> None:
        if not self.host:
            return
        for tensor in tensors:
            place = self.storages.place(tensor)
            place.storage.root.is_written |= any(x is tensor for x in writes)
            spans = (self._mirrors[form][0] for form in self._mirrored([tensor]))
            if not any(x._first <= tensor._first and tensor._last <= x._last for x in spans):
                self.add(self.host.first_use(tensor, place))

    def add_host_input(self, floats: Iterable[object], writes: Sequence[Place]) -> None:
        """Call it after adding a step that took these floats from the host."""
        if self.host:
            self.add(self.host.new_input(floats, writes))

    def reading(self, tensor: Tensor[Any]) -> None:
        if self.host and tensor.size:
            self._add_host_read(
                self.host, host.in_place(self.storages.place(tensor)), "the host gets"
            )

    def reading_addresses(self, first: int, last: int, how: str) -> None:
        if self.host:
            self._add_host_read(self.host, host.in_span(first, last), how)

    def _add_host_read(
        self, state: Host, has_gradient: Callable[[set[Key]], bool], how: str
    ) -> None:
        if not state.read_count:  # until now, launches have not taken the time to show their floats
            steps = (x for each in self.segments for entry in each.entries for x in entry.steps())
            for step in steps:
                if isinstance(step, KernelLaunch):
                    state.see(step.site.kernel.floats(step.values))
        self.add(state.new_read(has_gradient, how))

    def _identity(self, segment: Segment, tensor: Tensor[Any], is_read: bool) -> list[int | None]:
        """Which items a checkpoint uses. What may rightly differ when it runs again is None.

        Another library's array may be made anew each time, so one on the host goes by its contents.
        """
        memory, storage = tensor._memory, self.storages.place(tensor).storage
        is_input = is_read and memory.is_exposed and storage not in segment.written
        checksum = None
        if is_input and tensor.client._has_host_addresses:
            checksum = zlib.crc32(arithmetic.on_host(tensor).tobytes())
        if not isinstance(memory, Pooled):
            return [
                checksum,
                tensor._address if is_input and checksum is None else None,
                None,
                None,
            ]
        order = segment.order.setdefault(memory.number, len(segment.order))
        number = memory.number if segment.is_older(memory) else None
        return [checksum, number, order, tensor._address - memory.address]

    def after(self, writes: Tensors) -> None:
        for segment in self.segments:
            if segment.is_checkpoint:
                segment.written.update(self.storages.place(x).storage for x in writes)
        for form in self._mirrored(writes) if self._mirrors else ():
            self._mirror(self._mirrors[form][0])

    def _mirrored(self, tensors: Tensors) -> list[Hashable]:
        spans = [(x._first, x._last) for x in tensors if x._memory.is_exposed]
        return [
            form
            for form, (known, _) in (self._mirrors.items() if spans else ())
            if any(first < known._last and known._first < last for first, last in spans)
        ]

    def _mirror(self, tensor: Tensor[Any]) -> None:
        self._mirrors[form_of(tensor)] = tensor, Saved(tensor).copy()

    def notice_changes(self, tensors: Tensors | None = None) -> None:
        """In the memory of these tensors, or in all."""
        for form in list(self._mirrors) if tensors is None else self._mirrored(tensors):
            tensor, known = self._mirrors[form]
            if saved.is_in_graph(tensor.client):
                continue
            if not arithmetic.have_same_bits(tensor, known.items):
                reason = (
                    "a tensor that the gradient flows through was changed before this line, by "
                    "something that the tape cannot see"
                )
                hint = "change it with a kernel or copy_from, or outside the tape's block"
                # The obstacle comes last, so that the backward pass gives its plainer message.
                self.add_host_input([object()], places := [self.storages.place(tensor)])
                self.add(Obstacle([], places, reason, hint))
                self._mirror(tensor)
        for tensor in tensors or ():
            if tensor._memory.is_exposed and tensor.size and form_of(tensor) not in self._mirrors:
                self._mirror(tensor)

    def exposing(self, tensor: Tensor[Any]) -> None:
        self.reading(tensor)
        if self.storages.knows(tensor._memory) and tensor.size:
            tensor._memory.expose()
            self.storages.place(tensor)
            self.notice_changes([tensor])

    def close(self) -> None:
        self.notice_changes()
        self._mirrors.clear()
        self._sites.clear()
        self._places.clear()

    def overhear(self, step: Any) -> None:
        what = step.what if isinstance(step, recording.Opaque) else "work"
        reason = f"the gradient would flow through {what} of another thread or task"
        hint = "a tape records only the thread that began it; use .sync() for a lazy operation"
        self._obstacle(*touched_by(step), reason, hint)

    def _obstacle(self, reads: Iterable[Any], writes: Iterable[Any], *words: str) -> None:
        def place(x: Any) -> Place:
            return self.storages.place(x) if isinstance(x, Tensor) else self.storages.whole(*x)

        self.add(obstacle := Obstacle([*map(place, reads)], [*map(place, writes)], *words))
        self.add_host_input([obstacle], obstacle.writes)

    def record(self, step: Any) -> Any:
        chain = [x for x in self.chain() if isinstance(x, TapeRecorder)] if self.outer else [self]
        if isinstance(step, recording.Launch) and step.origin is not None:
            return _record_launch(chain, step)
        if isinstance(step, recording.Copy):
            return _record_copy(chain, step)
        if not isinstance(step, recording.Launch | recording.Opaque):
            return step.record(chain)
        reads, writes = touched_by(step)
        tensors = [[x for x in each if isinstance(x, Tensor)] for each in (reads, writes)]
        for recorder in chain:
            if len(tensors[1]) < len(writes) and recorder.segments[-1].is_checkpoint:
                raise GradientError("a checkpoint cannot replay a graph", callers_location())
            recorder.before(tensors[0], tensors[1], is_launch=True)
        result = step.run()
        what = (
            step.what if isinstance(step, recording.Opaque) else f"{step.name}, which has no source"
        )
        for recorder in chain:
            recorder._obstacle(reads, writes, f"the gradient would flow through {what}")
            recorder.after(tensors[1])
        return result


def touched_by(step: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """What it reads and writes: tensors, or pairs of a client and a whole allocation."""
    if isinstance(step, recording.Copy):
        source = _as_tensor(step.source)
        return [source] * (source is not None), [step.destination] * (step.destination is not None)
    if isinstance(step, recording.Launch) and step.origin is None:
        return [*step.reads, *step.writes], step.writes
    return step.reads, step.writes


def _as_tensor(data: Any) -> Tensor[Any] | None:
    """Data from the host may be a source too."""
    if isinstance(data, np.ndarray) and importing.is_shareable(data):
        if any(field.type.is_float for field in arithmetic.fields_of(data.dtype)):
            return importing.view_of(devices.client("cpu"), data, data)
    return data if isinstance(data, Tensor) else None


def _record_copy(chain: list[TapeRecorder], step: recording.Copy) -> Any:
    reads, writes = touched_by(step)
    refuse_tensors_in(step.source)
    for recorder in chain:
        recorder.before(reads, writes)
    for recorder, tensor in itertools.product(chain, writes):
        recorder.about_to_write(tensor)
    result = step.run()
    destination: Tensor[Any] = result if step.destination is None else step.destination
    for recorder in chain:
        memory = destination._memory
        is_new = not (recorder.segments[0].is_older(memory) or recorder.storages.knows(memory))
        source = recorder.storages.place(reads[0]) if reads and not step.is_constant else None
        entry = Assignment(recorder.storages.place(destination), source, is_new)
        for segment in recorder.segments:
            if segment.is_checkpoint and not reads:
                segment.fingerprint.append(zlib.crc32(np.asarray(step.source).tobytes()))
        recorder.add(entry)
        recorder.add_host_input([] if reads else host.floats_in(step.source, entry), entry.writes)
        recorder.after([destination])
    return result


def refuse_tensors_in(data: Any) -> None:
    """NumPy would read them on the host, where they become constants."""
    for item in data if isinstance(data, list | tuple) else ():
        if isinstance(item, Tensor):
            reason = "a tape cannot follow tensors into a list"
            raise GradientError(reason, callers_location(), "copy each one, as in out[n] = tensor")
        refuse_tensors_in(item)


def _record_launch(chain: list[TapeRecorder], step: recording.Launch) -> None:
    kernel, values, reads, writes = Recordable.of(step.origin), step.values, step.reads, step.writes
    if not (code := kernel.code).writes:
        step.run()
        return
    started, logs = [], False
    for recorder in chain:
        site, kept = recorder.site(kernel, step), None
        # A tape has nothing to look for in cubepy's own memory, outside a checkpoint.
        is_simple = site.is_private and recorder.host and len(recorder.segments) == 1
        if not is_simple:
            recorder.before(reads, writes, is_launch=True)
        if recorder.segments[-1].saves:
            kept, logs = {}, code.layout is not None
            for n in code.saved:
                kept[n] = recorder.save(values[n])
        started.append((recorder, site, kept, is_simple))
    for recorder in chain:
        for tensor in writes:
            recorder.about_to_write(tensor)
    log = run_logging(started[0][1], step) if logs else step.run()
    place = caller(_FRAMES_OF_A_STEP)
    for recorder, site, kept, is_simple in started:
        if not is_simple:
            recorder.after(writes)
        finals = {}
        for n in () if kept is None else code.finals:
            finals[n] = recorder.save(values[n])
        recorder.add(
            KernelLaunch(site, values), None if kept is None else (kept, finals, log), place
        )
        if recorder.host and recorder.host.read_count:
            recorder.add_host_input(kernel.floats(values), site.writes)
        if recorder.host and kernel.tables:
            recorder.add(host.Tables(recorder.host, site.writes, kernel.tables), None, place)
