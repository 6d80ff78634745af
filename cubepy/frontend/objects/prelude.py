"""Methods of sequences, written as kernel code that the frontend inlines."""

from __future__ import annotations

from typing import Any

from cubepy.frontend.array_expressions.prelude import accumulator as accumulator
from cubepy.frontend.array_expressions.prelude import long_sum as long_sum


def count(items: Any, value: Any) -> Any:
    return sum(item == value for item in items)


def index(items: Any, value: Any) -> Any:
    return next((n for n, item in enumerate(items) if item == value), -1)
