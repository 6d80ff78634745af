"""Writes comptime values as JSON, for manifests and tuning files, the same way in any process."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import inspect
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from cubepy.ir.types import scalar_type

_DEEPEST = 16


def as_json(value: Any, lost: list[Any] | None = None, depth: int = 0) -> Any:
    """A value that JSON lacks becomes text: a type or function is its name, and an array a digest.

    Each part whose text does not identify it, such as a lambda, is appended to `lost`.
    """
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, int | float | str | None):
        return value
    if dtype := scalar_type(value):
        return dtype.name
    if isinstance(value, np.ndarray):
        return (
            f"{value.dtype}{list(value.shape)} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
        )
    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return {str(as_json(k, lost)): as_json(v, lost, depth + 1) for k, v in value.items()}
    if isinstance(value, tuple | list | set | frozenset) and depth < _DEEPEST:
        items = [as_json(item, lost, depth + 1) for item in value]
        return items if isinstance(value, tuple | list) else sorted(items, key=json.dumps)
    if isinstance(value, range | slice | numbers.Number | bytes | np.generic):
        return repr(value)
    if lost is not None and not _is_known_by_name(value):
        lost.append(value)
    return str(getattr(value, "__name__", type(value).__name__))


def _is_known_by_name(value: Any) -> bool:
    function = getattr(value, "_function", value)  # of a `@cube` function
    is_bound = inspect.ismethod(value) or getattr(function, "__closure__", None)
    return getattr(value, "__name__", "<lambda>") != "<lambda>" and not is_bound


def canonical(plain: Any) -> str:
    """Text for comparing JSON values. Unlike `==`, it tells 1, 1.0 and True apart."""
    return json.dumps(plain, sort_keys=True)
