"""Launch attributes: what a launch may ask for beyond its count and dim, as in CUDA.

`launch/attributes.py` makes them from the arguments of `configure`. Pickles name this module.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from dataclasses import dataclass

from cubepy.ir.facts import Triple

COOPERATIVE, CLUSTER, SERIALIZATION, PRIORITY, CARVEOUT = 2, 4, 6, 8, 14  # `CUlaunchAttributeID`
VALUE_BYTES = 64  # the size of a `CUlaunchAttributeValue`


@dataclass(frozen=True)
class Attributes:
    cluster: Triple | None = None
    cooperative: bool = False
    priority: int | None = None
    dynamic_shared: int = 0
    shared_carveout: int | None = None
    programmatic_serialization: bool = False
    raw: tuple[tuple[int, bytes], ...] = ()

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster or ())

    @property
    def fixes_shape(self) -> bool:
        """Whether they depend on the count and dim as written, which no rewrite may then change."""
        return bool(self.cluster_size > 1 or self.cooperative or self.dynamic_shared or self.raw)

    def entries(self) -> list[tuple[int, bytes]]:
        """As `CUlaunchAttribute`s: an id and a value."""
        numbers = {
            CLUSTER: self.cluster,
            COOPERATIVE: (1,) if self.cooperative else None,
            PRIORITY: None if self.priority is None else (self.priority,),
            CARVEOUT: None if self.shared_carveout is None else (self.shared_carveout,),
            SERIALIZATION: (1,) if self.programmatic_serialization else None,
        }
        named = [(id_, struct.pack(f"{len(v)}i", *v)) for id_, v in numbers.items() if v]
        return [*named, *self.raw]

    @functools.cached_property
    def packed(self) -> tuple[int, int, object]:
        """The address and length of an array of `CUlaunchAttribute`, and what keeps it alive."""
        entries = self.entries()
        data = b"".join(struct.pack(f"i4x{VALUE_BYTES}s", *entry) for entry in entries)
        array = (ctypes.c_uint64 * (len(data) // 8)).from_buffer_copy(data)
        return ctypes.addressof(array) if entries else 0, len(entries), array


PLAIN = Attributes()  # none asked for; launches test for it by identity
