"""The backward pass over a tape: from seeds for its targets to the gradients of its sources."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, GradientError, LaunchError
from cubepy.gradients import arithmetic
from cubepy.gradients.arithmetic import Field, field_of, fields_of
from cubepy.gradients.callers import callers_location
from cubepy.gradients.entries import Assignment, Entry, Obstacle, keys_of, trace_all
from cubepy.gradients.recorder import Segment, TapeRecorder
from cubepy.gradients.shadows import Shadows
from cubepy.gradients.storages import Place
from cubepy.ir.types import f32
from cubepy.runtime import recording
from cubepy.runtime.interop.importing import from_dlpack, offers_memory
from cubepy.runtime.memory import Pooled
from cubepy.runtime.tensor import Partition, Tensor


def gradient(
    recorder: TapeRecorder, target: Any, sources: Sequence[Any], seed: Any
) -> list[Tensor[Any]]:
    """`Tape.gradient`."""
    if len(recorder.segments) > 1:
        raise LaunchError("gradient() cannot be called inside a checkpoint of the same tape")
    current = recording.current()
    with recording.paused():
        target = _tensor(target, "the target")
        tensors = [_tensor(source, f"source {n}") for n, source in enumerate(sources)]
        weights = _seed(target, seed)
        recorder.notice_changes()
        place, *places = map(recorder.storages.place, (target, *tensors))
        _check_ends(recorder.segments[0], place, [*zip(tensors, places, strict=True)])
        shadows = pull_back(recorder, [(place, weights)], places)
        found = [gradient_of(source, shadows) for source in places]
        for other in current.chain() if current else ():
            if isinstance(other, TapeRecorder):
                _refuse_second_derivative(other, [target, *tensors, weights], found)
        return found


def _check_ends(segment: Segment, target: Place, sources: list[tuple[Tensor[Any], Place]]) -> None:
    """Refuses the mistakes that would otherwise give a gradient of zeros."""

    def use_of(place: Place, entries: Iterable[Entry] = segment.entries) -> Entry | None:
        storage = place.storage.root
        for step in (step for entry in entries for step in entry.steps()):
            if any(x.storage.root is storage for x in (*step.reads, *step.writes)):
                return step
        return None

    is_a_source = any(x.storage.root is target.storage.root for _, x in sources)
    if all(target.shape) and not is_a_source and not use_of(target, reversed(segment.entries)):
        raise GradientError(
            "nothing that the tape recorded has used the target",
            callers_location(),
            "compute it within the tape's block, by kernels or the library",
        )
    for n, (source, place) in enumerate(sources):
        is_target = place.storage.root is target.storage.root
        is_foreign = source.size and not isinstance(source._memory, Pooled)
        if is_foreign and not is_target and not use_of(place):
            raise GradientError(
                f"source {n} is another library's array, which no launch has taken as a tensor",
                callers_location(),
                "a NumPy array is a constant as a global, or when passed for a number, vector or "
                "matrix: pass client.array(...) of it instead",
            )
        if segment.is_older(source._memory) or not (step := use_of(place)):
            continue
        is_read = any(x.storage.root is place.storage.root for x in step.reads)
        if not (is_read or isinstance(step, Assignment)):
            raise GradientError(
                f"source {n} is computed here, and did not exist when the tape's block began",
                step.location,
                "compute it before the block",
            )


def _refuse_second_derivative(
    recorder: TapeRecorder, given: list[Tensor[Any]], found: list[Tensor[Any]]
) -> None:
    """A gradient may depend on all that its own target does, which this recorder has seen too."""
    reads, writes = ([*map(recorder.storages.place, each)] for each in (given, found))
    reason = "a tape cannot differentiate a gradient that a tape has computed"
    recorder.add(Obstacle(reads, writes, reason, "use grad() in a kernel for the inner derivative"))


def _floats(dtype: np.dtype[Any] | None) -> list[Field]:
    assert dtype is not None
    return [field for field in fields_of(dtype) if field.type.is_float]


def _tensor(value: Any, what: str) -> Tensor[Any]:
    value = value.tensor if isinstance(value, Partition) else value
    if not offers_memory(value):
        is_number = isinstance(value, int | float | complex | np.generic)
        hint = ": keep the number in a tensor, and pass that to the kernel" * is_number
        raise ArgumentTypeError(
            f"{what} must be a tensor or an array, not {type(value).__name__}{hint}"
        )
    tensor = from_dlpack(value)
    if not _floats(tensor.dtype):
        raise ArgumentTypeError(f"{what} holds {tensor.dtype}, but only floats have gradients")
    return tensor


def _seed(target: Tensor[Any], seed: Any) -> Tensor[Any]:
    if seed is None:
        if target.size != 1 or len(fields := fields_of(target.dtype)) > 1 or fields[0].shape:
            raise ArgumentValueError(
                f"a target of shape {target.shape} and type {target.dtype} is not one real number, "
                "so it needs a seed of its shape"
            )
        seed = np.ones(target.shape)
    elif offers_memory(seed) and not isinstance(seed, np.ndarray):
        seed = from_dlpack(seed)
    if np.shape(seed) != target.shape and not (target.size == 1 and np.ndim(seed) == 0):
        raise ArgumentValueError(
            f"the seed must have the target's shape {target.shape}, not {np.shape(seed)}"
        )
    if isinstance(seed, Tensor) and seed.client is target.client and seed.shape == target.shape:
        if seed.dtype == target.dtype or (_is_real(seed.dtype) and _is_real(target.dtype)):
            return seed
    dtype = f32.dtype if _is_real(target.dtype) and target.dtype.itemsize < 4 else target.dtype
    return target.client.empty(target.shape, dtype).copy_from(seed)


def _is_real(dtype: np.dtype[Any]) -> bool:
    return not dtype.names and dtype.kind != "c" and bool(_floats(dtype))


def pull_back(
    recorder: TapeRecorder, seeds: Sequence[tuple[Place, Tensor[Any]]], sources: Sequence[Place]
) -> Shadows:
    """Each seed is on its target's client, and has its shape."""
    wanted = {key for key in keys_of(sources) if key.type.is_float}
    segment, varied = recorder.segments[0], set(wanted)
    steps, shadows = trace_all(segment.entries, varied, wanted), Shadows()
    for place, seed in seeds:
        for field, given in zip(_floats(place.dtype), _floats(seed.dtype), strict=True):
            if place.key(field.type) in varied and seed.size:
                shadows.add(place, field, field_of(seed, given))
    for number, backward in steps:
        backward(shadows, segment.data[number])
    return shadows


def gradient_of(place: Place, shadows: Shadows) -> Tensor[Any]:
    """One of 8-bit floats is an `f32`, since it would seldom fit."""
    assert place.dtype is not None
    if (taken := shadows.take(place)) is not None:
        return taken
    dtype = f32.dtype if place.dtype.itemsize == 1 else place.dtype
    fields = [x for x in _floats(place.dtype) if shadows.has(place.key(x.type))]
    is_complete = len(fields) == len(fields_of(place.dtype))
    result = (place.client.empty if is_complete else place.client.zeros)(place.shape, dtype)
    for field in fields if result.size else ():
        own = result if dtype != place.dtype else field_of(result, field)
        arithmetic.convert(own, shadows.field(place, field, writes=False))
    return result
