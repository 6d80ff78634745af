"""Chooses the layout of each value.

Layouts are fixed at reductions, products and stores, and spread from there to what is computed
alongside. A load takes its user's layout if that suits memory. What depends only on coordinates
has no layout: it is computed afresh wherever it is wanted.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Function, Op, Region, Value, merged_values
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import i32
from cubepy.mapping.layouts import Layout, Style
from cubepy.tiles.engine import Engine
from cubepy.tiles.shared_tiles import wide_bits
from cubepy.tiles.variation import Bits, Variation, inputs
from cubepy.tiles.windows import widest_run

_FIXING = "tile_reduce", "tile_scan", "tile_take", "tile_store", "store", "atomic"


class Analysis(Variation):
    def __init__(self, function: Function, target: Target, engine: Engine) -> None:
        super().__init__(function)
        self._engine = engine
        self.style = engine.style or self._style(function, target)
        self.layouts: dict[Value, Layout] = {}
        self.operands: dict[Op, Layout] = {}  # the layout in which an operation takes its tiles
        self.afresh: set[Value] = set()
        self._choose(function.body)
        self._settle(function.body)

    def _style(self, function: Function, target: Target) -> Style:
        ops = [op for op in function.walk() if not op.regions]
        most = max([0, *map(len, self._bits.values()), *(len(self.domain(op)) for op in ops)])
        limit = target.max_units.bit_length() - 1
        if target.has("simd"):  # neighbouring elements go to neighbouring lanes
            return Style(min(max(most - 4, min(most, 4)), limit), 0)
        moves = [op for op in ops if op.name in ("tile_load", "tile_store")]
        multiplies = any(op.name == "tile_mma" for op in ops)
        largest = [op for op in moves if len(self.domain(op)) == most and not multiplies]
        wide = min((wide_bits(op.buffer.item) for op in largest or moves), default=wide_bits(i32))
        # 128 units, or more to keep each to 16 elements, and beyond 256 units to 64.
        units = max(min(most - wide, 7), min(most - 4, 8), most - 6, 0)
        # Where the rows are not aligned, runs would only spread a plane's accesses out.
        if runs := {op: widest_run(op, op.args[1], op.args[4::3]) for op in largest}:
            stored = [n for op, n in runs.items() if op.name == "tile_store"]
            wide = min(wide, min(stored or [max(runs.values())]).bit_length() - 1)
        return Style(min(units, limit, 9), wide)

    def _existing(self, values: Sequence[Value], bits: Bits) -> Layout | None:
        return next(
            (self.layouts[v] for v in values if v in self.layouts and self.bits(v) == bits), None
        )

    def _demand(self, value: Value, layout: Layout) -> None:
        pending = [(value, layout)]
        for value, layout in pending:
            if value in self.layouts or value in self.afresh or not (bits := self.bits(value)):
                continue
            layout, op = layout.within(bits), value.op
            if op and op.name == "tile_load" and not layout.suits_memory():
                layout = self.style.blocked(bits)
            if op is None or self.steers(op):
                self.layouts[value] = layout
                pending += [
                    (source, layout)
                    for merged, both in (merged_values(op) if op else ())
                    if merged is value
                    for source in both
                ]
                continue
            self.layouts.update(dict.fromkeys(op.results, layout))
            if op.name == "tile_relabel":
                layout = layout.before(op)
            pending += [(arg, layout) for arg in inputs(op)[op.name == "tile_take" :]]

    def _fix(self, op: Op, values: Sequence[Value], layout: Layout) -> None:
        self.operands[op] = layout
        for value in values:
            self._demand(value, layout)

    def _choose(self, region: Region) -> None:
        for op in region.ops:
            if self.steers(op):
                for inner in op.regions:
                    self._choose(inner)
                self._choose_merged(op)
                continue
            args, bits = inputs(op), self.domain(op)
            existing = self._existing(args, bits)
            if op.name == "tile_mma":
                self._fix(op, [op.args[2]], self._engine.result_layout(op, self.style))
                self.layouts[op.result] = self.operands[op]
                for side, factor in enumerate(op.args[:2]):
                    if wanted := self._engine.operand_layout(op, side, self.style):
                        self._demand(factor, wanted)
            elif is_pure(op) and all(arg in self.afresh or not self.bits(arg) for arg in args):
                self.afresh.update(value for value in op.results if self.bits(value))
            elif op.name == "tile_relabel":
                if existing:
                    self.layouts[op.result] = existing.renamed(dict(op.attrs["moves"]))
            elif op.name in _FIXING:
                if not existing or (op.name == "tile_store" and not existing.suits_memory()):
                    existing = self.style.blocked(bits)
                self._fix(op, args[:1] if op.name == "tile_take" else args, existing)
                if op.name != "tile_take":
                    self.layouts.update((v, existing.within(self.bits(v))) for v in op.results)
            elif existing and op.results:
                self._demand(op.result, existing)

    def _choose_merged(self, op: Op) -> None:
        for merged, sources in merged_values(op):
            if layout := self._existing([merged, *sources[::-1]], self.bits(merged)):
                for value in (merged, *sources):
                    self._demand(value, layout)

    def _settle(self, region: Region) -> None:
        """Gives what is still free the plain layout."""
        for op in reversed(region.ops):
            inner = op.regions if self.steers(op) else ()
            for value in [*op.results, *(param for part in inner for param in part.params)]:
                self._demand(value, self.style.blocked(self.bits(value)))
            for part in inner:
                self._settle(part)
