"""Packs narrow items before branches and loops merge them, and not after.

    a, b = if c: x, y               w = if c: pack x, y
           else: 0, 0       ->          else: 0
    w = pack a, b

A shader holds each narrow item in a register of its own. So this halves the registers, and lets a
`pack` cancel against the unpacking, or merge with the conversions, that made its items.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from cubepy.ir.nodes import Function, Op, Region, Value
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.dead_code import remove_dead_code

_DEEPEST = 4  # merges that a word is followed back through; a loop may rotate its values for ever
Places = tuple[int, ...]  # of a word's items, among the values that an `if` or `loop` merges


def pack_before_merges(function: Function) -> Function:
    for _ in range(_DEEPEST):
        if not (words := _merged_words(function)):
            break
        function = remove_dead_code(_Packer(function, words).run())
    return function


def _merged_words(function: Function) -> dict[Op, list[Places]]:
    """For each `if` and `loop`, the groups of its values that are packed."""
    ops, found = list(function.walk()), defaultdict[Op, dict[Places, None]](dict)
    packs = [op for op in ops if op.name == "pack"]
    merged = {
        value: (op, values, place)
        for op in (ops if packs else ())
        if op.regions
        for values in (op.results, op.regions[0].params[1:])
        for place, value in enumerate(values)
    }
    for pack in packs:
        if pack.args[0] in merged and set(pack.args) <= set(merged[pack.args[0]][1]):
            found[merged[pack.args[0]][0]][tuple(merged[x][2] for x in pack.args)] = None
    return {op: list(groups) for op, groups in found.items()}


class _Packer(Rewriter):
    def __init__(self, function: Function, groups: dict[Op, list[Places]]) -> None:
        super().__init__(function)
        self.groups = groups
        self.words: dict[tuple[Value, ...], Value] = {}  # by their items in the old function

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "pack":
            return [self._word(op.args)]
        if op not in self.groups:
            return self.copy(op)
        b, count = self.b, len(op.results)

        def arm(region: Region) -> list[Value]:
            return self.region(region) + self._packed(op, region.yields)

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            (body,) = op.regions
            self._note(op, body.params[1:], carried[count:])
            yields = self.region(body, [number, *carried[:count]])
            return yields + self._packed(op, body.yields[1:])

        first, *initial = self.args(op)
        if op.name == "if":
            then, otherwise = op.regions
            results = b.if_(first, lambda: arm(then), lambda: arm(otherwise), **op.attrs)
        else:
            results = b.loop(first, initial + self._packed(op, op.args[1:]), trip, **op.attrs)
        self._note(op, op.results, results[count:])
        return results[:count]

    def _word(self, items: Sequence[Value]) -> Value:
        return self.words.get(tuple(items)) or self.b.op("pack", *map(self.get, items))

    def _packed(self, op: Op, values: Sequence[Value]) -> list[Value]:
        return [self._word([values[n] for n in places]) for places in self.groups[op]]

    def _note(self, op: Op, values: Sequence[Value], words: Sequence[Value]) -> None:
        for places, word in zip(self.groups[op], words, strict=True):
            self.words[tuple(values[n] for n in places)] = word
