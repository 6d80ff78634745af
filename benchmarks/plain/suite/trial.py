"""Gives a problem random arguments on a client, and checks a kernel against its reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import cubepy
from benchmarks.plain.suite.cases import Buffer, Problem, torch
from cubepy import ABSOLUTE_POS, Array, cube, i32

_LARGE = 1 << 22  # items; an array of more is slow to move through the host
_WINDOWS, _WINDOW = 16, 1 << 16
_INTEGER_POISON = 0x55

# Large random inputs of clients that cannot share torch's memory, kept so that each is sent once.
_sent: dict[tuple[Any, ...], tuple[Any, cubepy.Tensor]] = {}


class WrongResult(AssertionError):
    pass


@cube(launch=True)
def _clear(count: Array[i32]):
    count[ABSOLUTE_POS] = 0


def to_numpy(tensor: Any) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view("bfloat16")
    return tensor.cpu().numpy()


def _from_numpy(array: np.ndarray) -> Any:
    return torch.tensor(array.astype("float32") if array.dtype == "bfloat16" else array)


def start_value(buffer: Buffer) -> float:
    if buffer.fill is not None:
        return buffer.fill
    return math.nan if "float" in buffer.dtype else _INTEGER_POISON


class Trial:
    """`args` are the kernel's arguments, `inputs` torch's copies, and `expected` the right outputs.

    torch works on `device`, which by default is the GPU if the client's is one.
    """

    def __init__(self, problem: Problem, client: cubepy.Client, device: str | None = None) -> None:
        self.problem, self.client = problem, client
        self.device = device or torch_device(client)
        self._shares_memory = client.name.partition(":")[0] == self.device
        self.inputs: list[Any] = []
        self.args: list[Any] = []
        self._outputs: list[tuple[Buffer, Any, cubepy.Tensor]] = []
        for place, arg in enumerate(problem.args):
            self.args.append(self._allocate(arg, place) if isinstance(arg, Buffer) else arg)
        right = problem.reference(
            *(x.double() if x.is_floating_point() else x for x in self.inputs)
        )
        self.expected = right if isinstance(right, tuple) else (right,)

    def _allocate(self, buffer: Buffer, place: int) -> cubepy.Tensor:
        theirs = None
        if not buffer.has_data:
            ours = self.client.empty(buffer.shape, np.dtype(buffer.dtype))
        elif buffer.between and not (buffer.is_output or self._shares_memory):
            theirs, ours = self._sent_once(buffer, place)
        else:
            theirs = self._items(buffer, place)
            ours = self._on_client(theirs.clone() if buffer.is_output else theirs)
        if theirs is not None:
            self.inputs.append(buffer.view(theirs))
        if buffer.is_output:
            self._outputs.append((buffer, theirs, ours))
        return buffer.view(ours)

    def _items(self, buffer: Buffer, place: int) -> Any:
        torch.manual_seed(place)
        dtype = getattr(torch, buffer.dtype)
        if buffer.make:
            return buffer.make(self.device).to(dtype).reshape(buffer.shape).contiguous()
        items = torch.empty(buffer.shape, dtype=dtype, device=self.device)
        return (items.uniform_ if dtype.is_floating_point else items.random_)(*buffer.between)

    def _on_client(self, theirs: Any) -> cubepy.Tensor:
        if self._shares_memory:
            return cubepy.from_dlpack(theirs)
        return self.client.array(to_numpy(theirs))

    def _sent_once(self, buffer: Buffer, place: int) -> tuple[Any, cubepy.Tensor]:
        key = self.client, place, buffer.dtype, buffer.between
        is_large = buffer.size > _LARGE
        if is_large and key in _sent and _sent[key][1].size >= buffer.size:
            flat = _sent[key]
        else:
            theirs = self._items(buffer, place).reshape(-1)
            flat = theirs, self._on_client(theirs)
            if is_large:
                _sent[key] = flat
        theirs, ours = (array[: buffer.size].reshape(buffer.shape) for array in flat)
        return theirs, ours

    @property
    def nbytes(self) -> int:
        """The bytes that must be read or written."""
        if self.problem.nbytes:
            return int(self.problem.nbytes(*self.expected))
        return sum(b.nbytes * (1 + (b.is_output and b.has_data)) for b in self.problem.buffers)

    def wait(self) -> None:
        self.client.sync()
        if self.device == "cuda":
            torch.cuda.synchronize()

    def reset(self) -> None:
        """Poisons the outputs, or gives them the values that they start with."""
        for buffer, theirs, ours in self._outputs:
            if theirs is None:
                value = np.array(start_value(buffer), buffer.dtype)
                ours.copy_from(self.client.array(value))
            else:
                ours.copy_from(self._on_client(theirs))
        self.wait()

    def call(self, kernel: Any, **options: Any) -> Callable[[], None]:
        """A launch that can be repeated. The options are those of `configure`."""
        launch = functools.partial(self.problem.launcher(kernel, **options), *self.args)
        counters = [ours for buffer, _, ours in self._outputs if buffer.is_counter]
        clear = _clear.forall(1)

        def run() -> None:
            for count in counters:
                clear(count)
            launch()

        return run if counters else launch

    def results(self) -> list[np.ndarray]:
        return [ours.numpy() for _, _, ours in self._outputs]

    def check(self, kernel: Any, **options: Any) -> Callable[[], None]:
        """Launches on poisoned outputs, and raises `WrongResult` or gives the launch."""
        run = self.call(kernel, **options)
        self.reset()
        run()
        self.wait()
        outputs = [ours for _, _, ours in self._outputs]
        if self._shares_memory:
            self.compare([torch.from_dlpack(ours) for ours in outputs])
        elif self.problem.canonical or all(ours.size <= _LARGE for ours in outputs):
            self.compare(self.results())
        else:
            for place, (ours, right) in enumerate(zip(outputs, self.expected, strict=True)):
                self._compare_windows(place, ours.reshape(-1), right.reshape(-1))
        return run

    def compare(self, outputs: list[Any]) -> None:
        """Takes NumPy's arrays or torch's."""
        found = [_from_numpy(x) if isinstance(x, np.ndarray) else x for x in outputs]
        found, expected = [x.to(self.device) for x in found], self.expected
        if self.problem.canonical:
            found, expected = self.problem.canonical(*found), self.problem.canonical(*expected)
        for place, (ours, right) in enumerate(zip(found, expected, strict=True)):
            self._compare_items(place, ours.reshape(-1), right.reshape(-1))

    def _compare_windows(self, place: int, ours: cubepy.Tensor, right: Any) -> None:
        """They spread from the first item to the last."""
        length = min(_WINDOW, ours.size)
        starts = np.linspace(0, ours.size - length, _WINDOWS).astype(int).tolist()
        found = np.concatenate(self.client.read(*(ours[at : at + length] for at in starts)))
        right = torch.cat([right[at : at + length] for at in starts])
        self._compare_items(place, _from_numpy(found).to(self.device), right)

    def _compare_items(self, place: int, found: Any, right: Any) -> None:
        if len(found) != len(right):
            raise WrongResult(f"output {place} has {len(found)} items, not {len(right)}")
        if found.is_floating_point():
            right = right.double()
            scale = right.abs() + right.square().mean().sqrt()
            wrong = ~((found - right).abs() <= self.problem.tolerance * scale)
        else:
            wrong = found != right
        count = int(wrong.sum())
        if count > self.problem.outliers * len(right) or (count and found.isnan().any()):
            at = int(wrong.byte().argmax())
            raise WrongResult(
                f"{count} of {len(right)} items of output {place} are wrong: "
                f"item {at} is {found[at].item():.7g}, not {right[at].item():.7g}"
            )


def torch_device(client: cubepy.Client) -> str:
    return "cuda" if client.properties.is_gpu and torch.cuda.is_available() else "cpu"
