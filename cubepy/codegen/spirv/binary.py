"""Reads and amends a finished SPIR-V module."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from cubepy.codegen.spirv.grammar import ENUMS, OPCODES

_HEADER_WORDS = 5
_FEATURES = {
    ENUMS["Float64"]: "f64",
    ENUMS["Int64"]: "i64",
    ENUMS["Int64Atomics"]: "atomic_i64",
    ENUMS["AtomicFloat32AddEXT"]: "atomic_f32",
} | {number: "planes" for name, number in ENUMS.items() if name.startswith("GroupNonUniform")}


def instructions(binary: bytes) -> Iterator[tuple[int, list[int]]]:
    """Each one's opcode, and all its words."""
    words, at = np.frombuffer(binary, "<u4").tolist(), _HEADER_WORDS
    while at < len(words):
        size = max(words[at] >> 16, 1)
        yield words[at] & 0xFFFF, words[at : at + size]
        at += size


def features_used(binary: bytes) -> list[str]:
    """In the names of `Target.features`."""
    found = set()
    for opcode, words in instructions(binary):
        if opcode == OPCODES["Capability"] and words[1] in _FEATURES:
            found.add(_FEATURES[words[1]])
        elif opcode == OPCODES["AtomicCompareExchange"]:
            found.add("atomic_cas")
        elif opcode == OPCODES["Decorate"] and words[2] == ENUMS["Coherent"]:
            found.add("coherent")
    return sorted(found)


def for_wgpu(binary: bytes, writable: Collection[int]) -> bytes:
    """Without the decorations that naga warns of, nor `NonWritable` on these bindings."""
    listed, decorate = list(instructions(binary)), OPCODES["Decorate"]
    decorations = [words[1:] for opcode, words in listed if opcode == decorate]
    freed = [d[0] for d in decorations if d[1] == ENUMS["Binding"] and d[2] in writable]

    def is_dropped(target: int, decoration: int) -> bool:
        unknown = decoration in (ENUMS["Aliased"], ENUMS["NoContraction"])
        return unknown or (decoration == ENUMS["NonWritable"] and target in freed)

    kept = [words for opcode, words in listed if opcode != decorate or not is_dropped(*words[1:3])]
    body = np.array([word for words in kept for word in words], "<u4")
    return binary[: 4 * _HEADER_WORDS] + body.tobytes()
