"""Makes a benchmark's row from two calls on the GPU, once their results agree."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

import cubepy
from benchmarks.library.cases import Case
from benchmarks.timing import Contender

PAST_THE_CACHE = 150 << 20  # bytes


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def in_turn(call: Callable[[Any], Any], items: Sequence[Any]) -> Callable[[], Any]:
    """Each call takes the next item, so that none stays in the cache."""
    turns = itertools.cycle(items)
    return lambda: call(next(turns))


def _as_torch(result: Any) -> list[torch.Tensor]:
    parts = result if isinstance(result, tuple) else [result]
    on_device = (x if torch.is_tensor(x) else torch.from_dlpack(x.to("cuda")) for x in parts)
    return [x.to(torch.complex64 if x.is_complex() else torch.float32) for x in on_device]


def compared(
    work: str,
    ours: Callable[[], Any],
    peer: tuple[str, Callable[[], Any], float],
    amount: float,
    unit: str = "GB/s",
    error: float = 0.01,
    group: str = "",
    device: str = "cuda",
    expected: Any = None,
) -> Case:
    """`peer` is a name, a call and a target. The result is `expected`, or else the peer's."""
    name, theirs, target = peer
    for found, wanted in zip(
        _as_torch(ours()), _as_torch(theirs() if expected is None else expected), strict=True
    ):
        if not (off := float((found - wanted).norm() / wanted.norm())) <= error:
            sys.exit(f"{work} is off by {off}")
    peers = {name: Contender(theirs, torch.cuda.synchronize)}
    return Case(
        work,
        Contender(ours, cubepy.client(device).sync),
        peers,
        {name: target},
        amount,
        unit,
        group,
    )
