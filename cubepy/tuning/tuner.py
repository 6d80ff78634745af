"""Chooses the config for a call: from memory, else from a record, else by a search."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from cubepy.codegen.literals import as_json, canonical
from cubepy.errors import ArgumentTypeError, ArgumentValueError, CubeError
from cubepy.ir import schedules
from cubepy.kernel import Kernel
from cubepy.launch import foreign
from cubepy.launch.binding import binder
from cubepy.launch.dispatch import Dispatcher
from cubepy.launch.geometry import as_triple
from cubepy.launch.launcher import Launcher
from cubepy.launch.lookup import comptime_key
from cubepy.measure.timing import duration
from cubepy.runtime import devices, watching
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Partition, Tensor
from cubepy.support.locks import new_lock
from cubepy.tuning import identity
from cubepy.tuning.configs import Config, Size, checked_configs, describe
from cubepy.tuning.records import Record, Store, Subject, Trial
from cubepy.tuning.schedules import Scheduled, schedule_of
from cubepy.tuning.search import Candidate, failure, reason, search

Key = str | Sequence[str] | Callable[..., Any] | None

_KEPT_CHOICES = 4096


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """How a kernel's configs did, on one device and for one key. Print it."""

    kernel: str
    device: str
    key: dict[str, Any]
    times: list[tuple[dict[str, Any], float]]
    """Each config that ran, with its seconds; the fastest first."""
    skipped: list[tuple[dict[str, Any], str]]
    """Each of the others, with the reason."""

    @property
    def config(self) -> dict[str, Any]:
        """The winner."""
        return self.times[0][0]

    def __repr__(self) -> str:
        lines = [f"{self.kernel} on {self.device}" + f", for {describe(self.key)}" * bool(self.key)]
        lines += [f"{duration(time):>10}  {describe(as_json(c))}" for c, time in self.times]
        lines += [f"{'skipped':>10}  {describe(as_json(c))}: {why}" for c, why in self.skipped]
        return "\n".join(lines)


class Choice(NamedTuple):
    config: Config
    tuning: Tuning | None  # None where nothing could be timed


class _NothingWritten(NamedTuple):
    """Tells `foreign.launch_any` that it has no array to copy back."""

    written: tuple[int, ...] = ()


class Tuner:
    """One for each tuned kernel. It holds the configs, and the choices made so far."""

    def __init__(self, kernel: Kernel, configs: Any, key: Key, file: str | None) -> None:
        self.kernel, self.name, self._file = kernel, kernel.__name__, file
        self.configs, tuned = checked_configs(kernel, configs)
        self._times_schedules = configs is None
        self._every = inspect.signature(kernel._function).parameters
        free = [p for p in self._every.values() if p.name not in tuned]
        untuned = f"{self.name}.__wrapped__ takes your own values"
        hint = f"; its configs set {', '.join(tuned)}, but {untuned}" * bool(tuned)
        self.names, self.bind = [p.name for p in free], binder(self.name, free, hint)
        self._key, self._given_key = _checked_key(self.name, key, self.names, tuned), key
        self.tunings: dict[str, Tuning] = {}
        self._ranked: dict[str, list[Config]] = {}
        self._choices: dict[Hashable, Choice] = {}
        self._lock = new_lock()
        self._leaves: list[tuple[str, bool, bool]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        configs = None if self._times_schedules else [config.given for config in self.configs]
        return Tuner, (self.kernel, configs, self._given_key, self._file)

    def sets(self, setting: str) -> bool:
        return setting in self.configs[0].given and setting not in self._every

    def _prepare(self) -> list[tuple[str, bool, bool]]:
        """Reads the parameters at the first launch: annotations may name what is defined later."""
        given = [p for p in self.kernel._dispatcher.parameters if p.name in self.names]
        self._given = [
            p.fields[0] if p.fields and self.sets(f"{p.name}.shape") else p for p in given
        ]
        self._is_flat = not any(p.fields for p in self._given)
        leaves = [leaf for p in self._given for leaf in p.leaves()]
        self._optional = [n for n, leaf in enumerate(leaves) if leaf.declared.optional]
        self._leaves = [(leaf.name, leaf.is_tensor, leaf.is_comptime) for leaf in leaves]
        return self._leaves

    def choose(self, size: Size, values: Sequence[Any], arguments: dict[str, Any]) -> Choice:
        """The config for a call. `values` are its arguments in order, and `arguments` by name."""
        kinds = self._leaves if self._leaves is not None else self._prepare()
        leaves = values if self._is_flat else self.kernel._dispatcher.flatten(values, self._given)
        own = self._key(arguments) if self._key else None
        count = None if callable(size.count) else size.count
        dim = None if callable(size.dim) else size.dim
        facts = [size.client, size.stream and size.stream.client, size.forall, count, dim, own]
        placed = False
        for (name, is_tensor, is_comptime), value in zip(kinds, leaves, strict=True):
            if value.__class__ is Tensor:
                facts += (value._key, value.shape)
                placed = True
            elif is_tensor and value is not None:
                facts.append(_foreign_form(value))
            elif is_comptime:
                facts.append(value if value.__class__ is int else comptime_key(value, name))
            elif value is None:
                facts.append(name)
            elif self._times_schedules and isinstance(value, int | np.integer):
                facts.append(schedules.Size.of(int(value)))
        if not (placed or size.client or size.stream):
            facts.append(devices.client())
        try:
            return self._choices[tuple(facts)]
        except KeyError:
            known: Hashable = tuple(facts)
        except TypeError:
            known = None
        with self._lock:
            choice = self._on_tensors(size, arguments, leaves, own)
            if known and choice.tuning:
                if len(self._choices) >= _KEPT_CHOICES:
                    self._choices.clear()
                self._choices[known] = choice
        return choice

    def _on_tensors(
        self, size: Size, arguments: dict[str, Any], leaves: Sequence[Any], own: Any
    ) -> Choice:
        """Decides with other libraries' arrays put on the device once. Nothing is copied back."""
        kinds, chosen = self._leaves or [], list[Choice]()

        def decide(launcher: Launcher, *values: Any) -> _NothingWritten:
            client = foreign.client_for(lent, launcher, values)
            current = client._current.get()
            queue = current if current.recording else launcher._queue or current
            tensors = {kinds[n][0]: values[n] for n in lent.tensors}
            key = self._stored_key(size, values, own)
            subject = Subject(self.kernel.__qualname__, identity.device_name(client), key)
            call = _Call(size._replace(client=client), arguments, tensors)
            chosen.append(queue.run(lambda: self._decide(subject, queue, call)))
            return _NothingWritten()

        absent = [n for n in self._optional if leaves[n] is None]
        places = [n for n, (_, is_tensor, _) in enumerate(kinds) if is_tensor and n not in absent]
        lent = foreign.Arguments(places, lambda n: f"`{kinds[n][0]}` of {self.name}", decide)
        anywhere = self.kernel.configure(
            1, 1, client=size.client, stream=size.stream, checked=size.checked
        )
        foreign.launch_any(lent, anywhere, list(leaves))
        return chosen[0] if chosen else Choice(self.configs[0], None)  # torch is only tracing

    def _stored_key(self, size: Size, values: Sequence[Any], own: Any) -> dict[str, Any]:
        key: dict[str, Any] = {}
        for (name, is_tensor, is_comptime), value in zip(self._leaves or (), values, strict=True):
            if value is None:
                key[name] = None
            elif is_tensor:
                sizes = None if self._key else [*map(identity.rounded_up, value.shape)]
                key[name] = identity.form_of(value, sizes)
            elif is_comptime and not (type(value) is int or isinstance(value, np.integer)):
                key[name] = as_json(value)
            elif is_comptime and not self._key:
                key[name] = identity.rounded_up(int(value))
        if not (size.dim is None or callable(size.dim)):
            key["(dim)"] = list(as_triple(size.dim, "dim", 1))
        if self._key:
            key["(key)"] = as_json(own)
        elif not (size.count is None or callable(size.count)):
            key["(count)"] = identity.rounded_up(math.prod(as_triple(size.count, "count", 0)))
        return key

    def _decide(self, subject: Subject, queue: Queue, call: _Call) -> Choice:
        if self._times_schedules and (sizes := call.scheduled(self.configs[0]).key):
            subject = subject._replace(key=subject.key | {"(sizes)": sizes})
        if (text := canonical(subject)) not in self._ranked:
            store = Store(self._file, subject, identity.text_of(self.kernel))
            record = next((r for r in store.find() if self._is_current(r, call)), None)
            if record is None:
                first = self._first_to_compile(self.configs, call)
                if 0 in call.compiled(first).launcher._count:
                    return Choice(first, None)
                if watching.is_recording(queue) or queue.may_block or queue.backlog:
                    self._warn_untuned(first)
                    return Choice(first, None)
                store.add(record := self._search(subject, queue, call))
            self._adopt(text, record)
        return Choice(self._first_to_compile(self._ranked[text], call), self.tunings[text])

    def _first_to_compile(self, configs: Sequence[Config], call: _Call) -> Config:
        errors = {}
        for config in configs:
            try:
                call.compiled(config)
            except CubeError as error:
                errors[config] = error
            else:
                return config
        raise failure(self.name, errors)

    def _warn_untuned(self, config: Config) -> None:
        location = self.kernel._location
        message = (
            f"{self.name} cannot be tuned while a graph is recorded or its stream is held, so it "
            f"runs with {config}: launch it once beforehand, or call .tune()"
        )
        warnings.warn_explicit(message, RuntimeWarning, location.file, location.line)

    def _by_label(self) -> dict[str, Config]:
        return {canonical(config.label): config for config in self.configs}

    def _digest(self, config: Config, call: _Call) -> str:
        code = call.compiled(config).code
        functions = [v for v in [*call.arguments.values(), *config.given.values()] if callable(v)]
        named = [repr(call.scheduled(config).schedule)] if self._times_schedules else []
        return identity.source_digest(self.kernel, config.options, code.guards, functions, *named)

    def _is_current(self, record: Record, call: _Call) -> bool:
        """Whether the record covers today's configs and code, and its winner is still a config."""
        configs, labels = self._by_label(), [canonical(trial.config) for trial in record.trials]
        covers = self._times_schedules or configs.keys() <= set(labels)
        if not (covers and labels[0] in configs):
            return False
        try:
            return self._digest(configs[labels[0]], call) == record.source
        except CubeError:
            return False

    def _search(self, subject: Subject, queue: Queue, call: _Call) -> Record:
        with watching.preparing("tune", self.name, queue.client):
            configs = self.configs
            if self._times_schedules:  # there may be fewer schedules than ranks
                distinct: dict[schedules.Schedule, Config] = {}
                for config in configs:
                    distinct.setdefault(call.scheduled(config).schedule, config)
                configs = [*distinct.values()]
            seconds, errors = search(self.name, queue, configs, call.compiled)
        trials = [Trial(config.label, float(f"{time:.4g}")) for config, time in seconds.items()]
        trials += [Trial(config.label, None, reason(error)) for config, error in errors.items()]
        return Record(subject, self._digest(next(iter(seconds)), call), tuple(trials))

    def _adopt(self, text: str, record: Record) -> None:
        configs = self._by_label()
        known = [(c, t) for t in record.trials if (c := configs.get(canonical(t.config)))]
        times = [(c.given.copy(), t.seconds) for c, t in known if t.seconds is not None]
        skipped = [(c.given.copy(), t.skipped) for c, t in known if t.skipped]
        self.tunings[text] = Tuning(*record.subject, times, skipped)
        self._ranked[text] = [config for config, _ in known]


class _Call:
    """One call's arguments, with cubepy's tensors in the place of other arrays."""

    def __init__(self, size: Size, arguments: dict[str, Any], tensors: dict[str, Any]) -> None:
        self.size, self.arguments, self._tensors = size, arguments, tensors
        self._compiled: dict[Config, Candidate | CubeError] = {}
        self._scheduled: dict[Config, Scheduled] = {}

    def scheduled(self, config: Config) -> Scheduled:
        if config not in self._scheduled:
            self._scheduled[config] = schedule_of(*self._launch(config))
        return self._scheduled[config]

    def compiled(self, config: Config) -> Candidate:
        if config not in self._compiled:
            try:
                self._compiled[config] = self._compile(config)
            except CubeError as error:
                self._compiled[config] = error
        if isinstance(found := self._compiled[config], CubeError):
            raise found
        return found

    def _compile(self, config: Config) -> Candidate:
        launcher, leaves = self._launch(config)
        dispatcher = cast(Dispatcher, launcher._dispatcher)
        return Candidate(launcher, leaves, dispatcher.prepare(launcher, leaves))

    def _launch(self, config: Config) -> tuple[Launcher, list[Any]]:
        launcher, values = config.launch_of(self.size, self.arguments)
        dispatcher = cast(Dispatcher, launcher._dispatcher)
        pairs = zip(dispatcher.leaves, dispatcher.flatten(values), strict=True)
        leaves = [self._tensors.get(leaf.name, value) for leaf, value in pairs]
        for leaf, value in zip(dispatcher.leaves, leaves, strict=True):
            if leaf.is_tensor and not isinstance(value, Tensor | None):
                raise ArgumentTypeError(
                    f"a config sets `{leaf.name}`, so it must be a cubepy tensor, "
                    f"not {type(value).__name__}"
                )
        return launcher, leaves


def _foreign_form(x: Any) -> Any:
    """The type, shape, strides and device. If unknown, a list, which no cache can hash."""
    if isinstance(x, Partition):
        return x.tensor._key, x.tensor.shape, x.shape
    try:
        strides = x.stride() if hasattr(x, "stride") else getattr(x, "strides", None)
        return x.dtype, x.shape, strides, str(getattr(x, "device", None))
    except AttributeError:
        return []


def _checked_key(
    kernel: str, key: Key, names: list[str], tuned: list[str]
) -> Callable[[dict[str, Any]], Any] | None:
    """The user's `key`, in any of its forms, as a function of a dict of the arguments."""
    if key is None:
        return None
    if callable(key):
        return _called_key(kernel, key, names, tuned)
    wanted = [key] if isinstance(key, str) or not np.iterable(key) else list(key)
    if unknown := [name for name in wanted if name not in names]:
        raise ArgumentValueError(
            f"the key of {kernel} names {unknown[0]!r}, but a call passes only {', '.join(names)}"
        )
    return lambda arguments: tuple([_keyed(arguments[name]) for name in wanted])


def _called_key(
    kernel: str, key: Callable[..., Any], names: list[str], tuned: list[str]
) -> Callable[[dict[str, Any]], Any]:
    with contextlib.suppress(ValueError):  # some built-ins have no signature
        signature = inspect.signature(key)
        taken = [name for name, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD]
        if {*taken} <= {*names, *tuned}:
            if len(taken) < len(signature.parameters):
                taken = [*taken, *names]
            if _binds(signature, **dict.fromkeys(taken)):
                return lambda arguments: key(**{name: arguments.get(name) for name in taken})
            if _binds(signature, *taken):
                return lambda arguments: key(*map(arguments.get, taken))
        if _binds(signature, *names):
            return lambda arguments: key(*arguments.values())
        if _binds(signature, {}):
            return key
    raise ArgumentTypeError(
        f"the key of {kernel} must take some of {', '.join(names)} by those names, "
        "all of them in order, or one dict of them"
    )


def _binds(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _keyed(value: Any) -> Any:
    """A number counts for its value, and an array for its shape, within a struct or tuple too."""
    if hasattr(type(value), "__cubepy_struct__"):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list):
        return tuple(map(_keyed, value))
    value = value.tensor if isinstance(value, Partition) else value
    return value if isinstance(value, np.generic | type) else getattr(value, "shape", value)
