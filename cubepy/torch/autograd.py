"""Records a launch or a library call for autograd, as torch's in-place operators are recorded.

The call runs under a tape of its own, inside one node of torch's graph. That node gives a
placeholder for each tensor that was written, and a second node makes the tensor stand for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from cubepy.errors import GradientError
from cubepy.gradients.backward import gradient_of, pull_back
from cubepy.gradients.callers import callers_location
from cubepy.gradients.entries import trace_all
from cubepy.gradients.storages import Place
from cubepy.runtime import operator_context, recording
from cubepy.runtime.conversions import as_torch_dtype
from cubepy.runtime.interop.importing import from_dlpack
from cubepy.runtime.memory import Memory
from cubepy.runtime.tensor import Tensor
from cubepy.torch import links
from cubepy.torch.calls import Running
from cubepy.torch.recorder import AutogradRecorder, WritesACopy, WritesALeaf
from cubepy.torch.roots import Roots

Run = Callable[[list[Any]], Any]


def record(run: Run, values: Sequence[Any], gives_torch: bool = True) -> Any:
    """`run(values)`. With `gives_torch`, the new tensors that it returns become torch's."""
    try:
        try:
            return _Call(run, values, gives_torch, may_copy=not recording.current()).apply()
        except WritesACopy:
            return _Call(run, values, gives_torch, may_copy=False).apply()
    except WritesALeaf:
        pass
    with torch.no_grad():
        return run(list(values))


class _Call:
    """Until it has run it holds the arguments. Then it holds only what the backward pass needs."""

    def __init__(self, run: Run, values: Sequence[Any], gives_torch: bool, may_copy: bool) -> None:
        self.run, self.gives_torch, self.roots = run, gives_torch, Roots(values, may_copy)
        own = {x._memory: x for x in values if isinstance(x, Tensor) and not links.owner_of(x)}
        self.own: list[Tensor[Any]] = list(own.values())
        self.linked = [link for memory in own if (link := links.of(memory))]
        self.location = callers_location()
        self.sources: dict[int, Place] = {}  # by the number of an input
        self.targets: list[Place] = []
        # For each target: the number of its root, a tensor of cubepy's, or None for a new result.
        self.meanings: list[int | Tensor[Any] | None] = []
        self.results: Any = None

    def apply(self) -> Any:
        inputs = [*self.roots.tensors, *(link.placeholder for link in self.linked)]
        self.needs = [x.requires_grad for x in inputs]
        self.devices = [x.device for x in inputs]
        _, *outputs = _Recorded.apply(self, *inputs)
        for meaning, output in zip(self.meanings, outputs, strict=False):
            if isinstance(meaning, int):
                _Assigned.apply(inputs[meaning], output)
                for owner in self.roots.linked:
                    links.watch(owner)
            elif meaning is not None:
                links.link(meaning, output)
        if self.escapes:
            links.spoil(inputs, self.location)
        pairs = zip(self.meanings, outputs, strict=False)
        floats, others = (
            iter([x for m, x in pairs if m is None]),
            iter(outputs[len(self.meanings) :]),
        )
        results = _mapped(self.results, lambda x: next(floats if _is_float(x) else others))
        del self.run, self.roots, self.own, self.linked, self.results, self.meanings
        return results

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`inputs` are plain tensors, even under `torch.func`."""
        plain = [x.detach() for x in inputs[: len(self.roots.tensors)]]
        recorder = self.recorder = AutogradRecorder(self.roots, plain)
        recorder.outer = recording.current()
        made: list[Tensor[Any]] = []

        def recorded() -> Any:
            with recording.listening(recorder), recording.making_current(recorder):
                found = self.run(self.roots.substituted(plain))
            _mapped(found, made.append, Tensor)
            self.results = found
            return found if self.gives_torch else None

        converted = _as_operator(recorded, plain)
        self.results = converted if self.gives_torch else self.results
        new: list[torch.Tensor] = []
        _mapped(self.results, new.append)
        outputs = self._outputs(plain, [] if self.gives_torch else made)
        for result, tensor in zip(new, made, strict=False):
            if _is_float(result):
                self._add_target(tensor, None)
        recorder.finish()
        return [*outputs, *filter(_is_float, new), *(x for x in new if not _is_float(x))]

    def _add_target(self, tensor: Tensor[Any], meaning: int | Tensor[Any] | None) -> None:
        self.targets.append(self.recorder.storages.place(tensor))
        self.meanings.append(meaning)

    def _outputs(self, plain: list[torch.Tensor], made: list[Tensor[Any]]) -> list[torch.Tensor]:
        """A placeholder for each argument that now depends on what needs a gradient."""
        recorder, place = self.recorder, self.recorder.storages.place
        views = [*recorder.views, *(link.items() for link in self.linked)]
        self.sources = {n: place(x) for n, x in enumerate(views) if self.needs[n]}
        wanted = {key for source in self.sources.values() for key in source.keys}
        trace_all(recorder.segments[0].entries, varied := set(wanted), wanted)
        outputs, self.escapes = [], False
        for n in sorted(recorder.written):
            is_varied = _is_float(plain[n]) and not varied.isdisjoint(place(views[n]).keys)
            if is_varied or self.needs[n]:
                self._add_target(views[n], n)
                outputs.append(plain[n].new_empty(()).expand(plain[n].shape))
        changed: set[Memory] = recorder.changed | {x._memory for x in made}
        for tensor in (*self.own, *made):
            is_varied = any(key in varied and key.type.is_float for key in place(tensor).keys)
            if tensor._memory in changed and (is_varied or links.of(tensor._memory)):
                if whole := links.whole(tensor):
                    self._add_target(whole[0], whole[0])
                    outputs.append(whole[1])
                else:
                    self.escapes = True
        # An array of NumPy's or of another library has no place in torch's graph.
        self.escapes |= any(
            not varied.isdisjoint(x.keys) for x in recorder.foreign_writes(self.own)
        )
        return outputs

    def backward(self, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        given = [(x, g.detach()) for x, g in zip(self.targets, grads, strict=True) if g is not None]

        numbers: list[int] = []

        def pulled() -> list[Tensor[Any]]:
            seeds = [(x, from_dlpack(g.resolve_conj().resolve_neg())) for x, g in given]
            seeds = [(x, seed.to(x.client)) for x, seed in seeds]
            shadows = pull_back(self.recorder, seeds, [*self.sources.values()])
            # What was wholly overwritten gets None, so that its history need not be there.
            written = {key for x in self.targets for key in x.keys}
            for n, source in self.sources.items():
                if written.isdisjoint(source.keys) or any(map(shadows.has, source.keys)):
                    numbers.append(n)
            return [gradient_of(self.sources[n], shadows) for n in numbers]

        gradients = recording.unseen(lambda: _as_operator(pulled, [g for _, g in given]))
        found = dict(zip(numbers, gradients, strict=True))
        return [found[n].to(x) if n in found else None for n, x in enumerate(self.devices)]


def _as_operator(function: Callable[[], Any], tensors: list[torch.Tensor]) -> Any:
    """On torch's stream and with its allocator. Returned tensors become torch's."""
    running = Running("a launch that autograd records", tensors, tensors)
    if isinstance(outer := operator_context.current.get(), Running):
        running = Running(outer.name, [*tensors, outer.device], tensors)
        running.read_only = outer.read_only
    return running.call(function, (), {})


def _is_float(x: torch.Tensor) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def _mapped(results: Any, function: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    if isinstance(results, tuple):
        return tuple(_mapped(x, function, kind) for x in results)
    return function(results) if isinstance(results, kind) else results


class FreedError(GradientError, RuntimeError):
    """As torch's own error for this is a `RuntimeError`."""


class UnsupportedError(GradientError, NotImplementedError):
    """The same."""


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    """Its first output ties the gradients to the graph, so that a second derivative is noticed."""

    @staticmethod
    def forward(call: _Call, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.empty(()), *call.forward(inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.call, ctx.count, ctx.location = inputs[0], len(inputs), inputs[0].location
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[0])

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        raise UnsupportedError("autograd has no forward mode for a launch", ctx.location)

    @staticmethod
    def vmap(info: Any, axes: Any, call: _Call, *_: Any) -> NoReturn:
        raise UnsupportedError("a recorded launch cannot run under vmap", call.location)

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: Any) -> tuple[Any, ...]:
        if all(grad is None for grad in grads):
            return (None,) * int(ctx.count)
        if ctx.call is None:
            raise FreedError(
                "Trying to backward through this launch a second time",
                ctx.location,
                "if its output is reused, call detach_() on it between steps; otherwise pass "
                "retain_graph=True",
            )
        (tie,), call = ctx.saved_tensors, ctx.call
        found = _Adjoint.apply(call, tie, *grads[: len(call.targets)])
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call = None
        return None, *found


class _Adjoint(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(call: _Call, tie: torch.Tensor, *grads: Any) -> tuple[Any, ...]:
        return tuple(call.backward(grads))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.location = inputs[0].location

    @staticmethod
    def vmap(info: Any, axes: Any, call: _Call, *tensors: Any) -> tuple[Any, Any]:
        """A backward pass for each seed, as `torch.func.jacrev` asks."""
        pairs = list(zip(tensors, axes[1:], strict=True))
        rows = [
            _Adjoint.apply(call, *(x if axis is None else x.select(axis, n) for x, axis in pairs))
            for n in range(info.batch_size)
        ]
        found = [None if x[0] is None else torch.stack(x) for x in zip(*rows, strict=True)]
        return tuple(found), tuple(None if x is None else 0 for x in found)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise GradientError(
            "autograd cannot take a second derivative through this launch",
            ctx.location,
            "compute the first derivative in the kernel, with cubepy.grad",
        )


class _Assigned(torch.autograd.Function):  # type: ignore[misc]
    """What the tensor held before gets its gradient from `_Recorded`, and none from here."""

    @staticmethod
    def forward(tensor: torch.Tensor, placeholder: torch.Tensor) -> torch.Tensor:
        return tensor

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.is_view = inputs[0]._base is not None
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, Any]:
        # Given None, torch would also drop the gradient of the rest of the view's base.
        needs_zeros = ctx.is_view and grad is not None
        return grad.new_zeros(()).expand(grad.shape) if needs_zeros else None, grad


def to_torch(tensor: Tensor[Any], device: torch.device) -> torch.Tensor:
    """A copy, which keeps its place in torch's graph."""
    copy = torch.empty(tensor.shape, dtype=as_torch_dtype(tensor.dtype), device=device)
    record(lambda x: from_dlpack(x[0]).copy_from(x[1]), [copy, tensor], gives_torch=False)
    return copy


class _Listener(recording.Recorder):
    """Records the steps on cubepy's tensors that stand for something in torch's graph."""

    def claims(self, step: Any) -> bool:
        return bool(links.wants_gradient(_tensors_of(step)))

    def record(self, step: Any) -> Any:
        with recording.making_current(None):
            return record(lambda _: step.run(), _tensors_of(step), gives_torch=False)

    def overhear(self, step: Any) -> None:
        if isinstance(step, recording.Opaque) and torch.is_grad_enabled():
            held = [links.in_graph(memory) for _, memory in step.reads]
            links.spoil([x for x in held if x is not None], callers_location())

    def exposing(self, tensor: Tensor[Any]) -> None:
        if torch.is_grad_enabled() and (held := links.in_graph(tensor._memory)) is not None:
            links.spoil([held], callers_location())

    copying_out = exposing


def _tensors_of(step: Any) -> list[Any]:
    if isinstance(step, recording.Launch):
        return [*step.reads, *step.writes]
    if isinstance(step, recording.Copy):
        return [x for x in (step.destination, step.source) if isinstance(x, Tensor)]
    return []


links.listener = _Listener()
