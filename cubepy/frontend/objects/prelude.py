"""Methods of sequences, written as kernel code that the frontend inlines."""

from __future__ import annotations

from typing import Any


def count(items: Any, value: Any) -> Any:
    return sum(item == value for item in items)


def index(items: Any, value: Any) -> Any:
    return next((n for n, item in enumerate(items) if item == value), -1)
