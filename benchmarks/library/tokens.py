"""A token of `examples/generate.py`, with random weights of GPT-2's sizes, beside torch's."""

from __future__ import annotations

import functools
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import cubepy
from benchmarks.library.cases import Case
from benchmarks.timing import Contender
from cubepy import kernels

GPT2 = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))["GPT2"]
LAYERS, HEADS, WIDTH, WORDS, POSITIONS, LENGTH = 12, 12, 768, 50257, 1024, 512


@functools.cache
def _weights() -> dict[str, torch.Tensor]:
    shapes = {"wte": (WORDS, WIDTH), "wpe": (POSITIONS, WIDTH), "ln_f": (WIDTH,)}
    sizes = {"ln_1": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "ln_2": (1,)}
    sizes |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for n in range(LAYERS):
        shapes |= {f"h.{n}.{name}": [WIDTH * x for x in size] for name, size in sizes.items()}
    weights = {f"{name}.bias": torch.zeros(shape[-1]) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = torch.empty(shape).uniform_(-0.05, 0.05) + (len(shape) == 1)
    return weights


def _in_torch(device: str, dtype: torch.dtype, is_static: bool) -> Callable[[], torch.Tensor]:
    """With `is_static`, as a graph needs, the position is a tensor, and a mask hides later keys."""
    w = {name: x.to(device, dtype) for name, x in _weights().items()}
    cache = torch.zeros(LAYERS, 2, 1, HEADS, POSITIONS, WIDTH // HEADS, device=device, dtype=dtype)
    token, at = (torch.tensor([n], device=device) for n in (7, LENGTH - 1))
    caches, places = [(*pair,) for pair in cache], torch.arange(POSITIONS, device=device)

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(x, (WIDTH,), w[f"{name}.weight"], w[f"{name}.bias"])

    def layer(x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.addmm(w[f"{name}.bias"], x, w[f"{name}.weight"])

    def logits() -> torch.Tensor:
        x = w["wte.weight"][token] + w["wpe.weight"][at]
        seen, end = ((places <= at)[None], POSITIONS) if is_static else (None, LENGTH)
        for n, (keys, values) in enumerate(caches):
            q, k, v = layer(norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn").view(3, 1, HEADS, 1, -1)
            keys.index_copy_(2, at, k), values.index_copy_(2, at, v)
            heads = functional.scaled_dot_product_attention(
                q, keys[:, :, :end], values[:, :, :end], seen
            )
            x = x + layer(heads.reshape(1, WIDTH), f"h.{n}.attn.c_proj")
            hidden = layer(norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")
            x = x + layer(functional.gelu(hidden, approximate="tanh"), f"h.{n}.mlp.c_proj")
        return norm(x, "ln_f") @ w["wte.weight"].T

    return logits


def token(device: str, format: str, in_graph: bool, target: float) -> Case:
    client, on_gpu = cubepy.client(device), device == "cuda"
    model = GPT2(client, {name: x.numpy() for name, x in _weights().items()}, HEADS, format)
    for pair in model.caches:
        for cache in pair:
            cache.fill(0)
    last, length = client.array([7]), client.array([LENGTH])
    logits = _in_torch(device, torch.float16 if on_gpu else torch.float32, in_graph and on_gpu)
    found, expected = model.logits(last, length).numpy(), logits().float().cpu()
    if (off := (torch.tensor(found) - expected).norm() / expected.norm()) > 0.05:
        sys.exit(f"the logits in {format} are off by {off}")
    ours: Callable[[], Any] = lambda: kernels.argmax(model.logits(last, length), 1)  # noqa: E731
    theirs: Callable[[], Any] = lambda: logits().argmax(1)  # noqa: E731
    if in_graph:
        with client.graph() as graph:
            ours()
        ours = graph.replay
    if in_graph and on_gpu:
        with torch.cuda.graph(their_graph := torch.cuda.CUDAGraph()):
            theirs()
        theirs = lambda keep=logits: their_graph.replay()  # noqa: E731
    peers = {"torch": Contender(theirs, torch.cuda.synchronize if on_gpu else lambda: None)}
    work = f"a GPT-2 token in {format}, {'in a graph' if in_graph else 'eager'}, {device}"
    size = sum(getattr(w, "data", w).nbytes for w in model.weights.values())
    return Case(work, Contender(ours, client.sync), peers, {"torch": target}, size)


def small_call() -> Case:
    """The host's time for a call. Its target, 12 µs, is not relative to torch's."""
    x = torch.ones(4, 64, device="cuda")
    ours = Contender(
        functools.partial(kernels.softmax, cubepy.from_dlpack(x)), torch.cuda.synchronize
    )
    theirs = Contender(functools.partial(torch.softmax, x, 1), torch.cuda.synchronize)
    return Case("softmax, f32 4x64: the host's time", ours, {"torch": theirs}, {}, 2 * x.nbytes)


def gpu_cases() -> Iterator[Case]:
    yield from (token("cuda", "f16", False, 1.0), token("cuda", "f16", True, 2.0), small_call())


def cpu_cases() -> Iterator[Case]:
    """torch's weights are f32 in both."""
    yield token("cpu", "f32", True, 1.0)
    yield token("cpu", "Q8_0", True, 2.0)
