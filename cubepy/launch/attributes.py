"""Checks the launch attributes that `configure` is given, and that a client can honour them."""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, FeatureNotSupported
from cubepy.ir.facts import Triple
from cubepy.launch.geometry import as_triple
from cubepy.runtime.attributes import PLAIN, VALUE_BYTES, Attributes
from cubepy.runtime.client import Client

MAX_INT = 2**31 - 1  # of C's `int`


def attributes_of(
    count: Triple,
    cluster_dim: Any = None,
    cooperative: Any = False,
    priority: Any = None,
    dynamic_shared: Any = 0,
    shared_carveout: Any = None,
    programmatic_serialization: Any = False,
    raw_attributes: Any = None,
) -> Attributes:
    cluster = None if cluster_dim is None else as_triple(cluster_dim, "cluster_dim", 1)
    if cluster and any(map(operator.mod, count, cluster)):
        raise ArgumentValueError(
            f"count {count} must be a multiple of cluster_dim {cluster} along each axis"
        )
    found = Attributes(
        None if cluster == (1, 1, 1) else cluster,
        _flag(cooperative, "cooperative"),
        None if priority is None else bounded(priority, "priority", -MAX_INT, MAX_INT),
        bounded(dynamic_shared, "dynamic_shared", 0, MAX_INT),
        None if shared_carveout is None else bounded(shared_carveout, "shared_carveout", -1, 100),
        _flag(programmatic_serialization, "programmatic_serialization"),
        () if raw_attributes is None else _raw(raw_attributes),
    )
    ids = [id_ for id_, _ in found.entries()]
    if repeated := [id_ for id_ in ids if ids.count(id_) > 1]:
        raise ArgumentValueError(f"the launch attribute with id {repeated[0]} is given twice")
    return PLAIN if found == PLAIN else found


def check_support(client: Client, attributes: Attributes) -> None:
    """Refuses an attribute that changes what a kernel means, on a client that lacks it."""
    asked = {
        "cluster_dim": attributes.cluster,
        "cooperative": attributes.cooperative,
        "raw_attributes": attributes.raw,
    }
    for name in (name for name, value in asked.items() if value):
        if name not in client._attributes:
            raise FeatureNotSupported(f"{name} needs CUDA: {client.name} cannot honour it", name)
    if attributes.cluster and not client._target.has("clusters"):
        raise FeatureNotSupported(
            f"cluster_dim needs sm_90 or later, but {client.name} is {client._target.arch}",
            "cluster_dim",
            "sm_90",
        )
    most = client._target.shared_bytes
    if attributes.dynamic_shared > most and not client._target.has("dynamic_shared"):
        raise ArgumentValueError(
            f"dynamic_shared={attributes.dynamic_shared} is over the limit of {most} bytes "
            f"on {client.name}"
        )


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def bounded(value: Any, name: str, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an int, not {value!r}") from None
    if not least <= number <= most:
        raise ArgumentValueError(f"{name} must be from {least} to {most}, not {number}")
    return int(number)


def _raw(given: Any) -> tuple[tuple[int, bytes], ...]:
    items = given.items() if isinstance(given, Mapping) else given
    if not np.iterable(items):
        raise ArgumentTypeError(f"raw_attributes must be a dict or a list, not {given!r}")
    return tuple(map(_raw_attribute, items))


def _raw_attribute(item: Any) -> tuple[int, bytes]:
    if type(item).__name__.startswith("CUlaunchAttribute") and hasattr(item, "id"):
        return int(item.id), ctypes.string_at(item.value.getPtr(), VALUE_BYTES)
    if not (isinstance(item, tuple | list) and len(item) == 2):
        raise ArgumentTypeError(
            f"a raw attribute is a CUlaunchAttribute or an (id, value) pair, not {item!r}"
        )
    id_, value = bounded(item[0], "the id of a raw attribute", 0, MAX_INT), item[1]
    if type(value).__name__.startswith("CUlaunchAttributeValue"):
        value = ctypes.string_at(value.getPtr(), VALUE_BYTES)
    if not isinstance(value, bytes):
        words = value if isinstance(value, tuple | list) else [value]
        name = f"the value of raw attribute {id_}"
        numbers = [bounded(word, name, -MAX_INT - 1, 2 * MAX_INT + 1) % 2**32 for word in words]
        value = struct.pack(f"{len(numbers)}I", *numbers)
    if len(value) > VALUE_BYTES:
        raise ArgumentValueError(
            f"a raw attribute's value is over the limit of {VALUE_BYTES} bytes"
        )
    return id_, value
