"""Chooses the layout of each tile.

Reductions, products and stores are anchors: each fixes the layout of its operands, and that layout
propagates to the values that they are computed from. A load takes its user's layout if that is
coalesced, and a gather of rows takes the blocked one. A tile that depends only on coordinates and
scalars, such as an `arange`, gets no layout: it is rematerialized (computed again) in whichever
layout each user wants.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import Function, Op, Region, Value, merged_values
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import i32
from cubepy.mapping.blocking import Blocking, is_coalesced
from cubepy.mapping.shared_tiles import vector_bits
from cubepy.support.arithmetic import floor_log2
from cubepy.tiles.core.gathers import gathers_rows
from cubepy.tiles.core.global_memory import widest_run
from cubepy.tiles.core.matmul_interface import MatmulLowering
from cubepy.tiles.core.varying_bits import Bits, VaryingBits, external_operands

_ANCHORS = "tile_reduce", "tile_scan", "tile_take", "tile_store", "store", "atomic"


class LayoutAssignment(VaryingBits):
    def __init__(self, function: Function, target: Target, matmuls: MatmulLowering) -> None:
        super().__init__(function)
        self._matmuls = matmuls
        self.blocking = matmuls.blocking or self._blocking(function, target)
        self.layouts: dict[Value, Layout] = {}
        self.operands: dict[Op, Layout] = {}  # the layout in which an operation takes its tiles
        self.rematerialized: set[Value] = set()
        self._choose(function.body)
        self._assign_defaults(function.body)

    def _blocking(self, function: Function, target: Target) -> Blocking:
        """How many units an instance has, and how long a run of neighbours each unit holds."""
        ops = [op for op in function.walk() if not op.regions]
        most = max([0, *map(len, self._bits.values()), *(len(self.domain(op)) for op in ops)])
        limit = floor_log2(target.max_units)
        if target.has("simd"):
            return Blocking.for_simd(most, limit)
        moves = [op for op in ops if op.name in ("tile_load", "tile_store")]
        multiplies = any(op.name == "tile_mma" for op in ops)
        largest = [op for op in moves if len(self.domain(op)) == most and not multiplies]
        wide = min(
            (vector_bits(op.buffer.item) for op in largest or moves), default=vector_bits(i32)
        )
        # 128 units, or more to keep each to 16 elements, and beyond 256 units to 64.
        units = max(min(most - wide, 7), min(most - 4, 8), most - 6, 0)
        # Where the rows are not aligned, runs would only spread a plane's accesses out.
        if runs := {op: widest_run(op, op.args[1], op.args[4::3]) for op in largest}:
            stored = [n for op, n in runs.items() if op.name == "tile_store"]
            wide = min(wide, floor_log2(min(stored or [max(runs.values())])))
        return Blocking(min(units, limit, 9), wide)

    def _known_layout(self, values: Sequence[Value], bits: Bits) -> Layout | None:
        """The layout of the first of these values that has one, and varies with just these bits."""
        return next(
            (self.layouts[v] for v in values if v in self.layouts and self.bits(v) == bits), None
        )

    def _propagate(self, value: Value, layout: Layout) -> None:
        """Gives the layout to the value and to those it is computed from, unless they have one."""
        pending = [(value, layout)]
        for value, layout in pending:
            if (
                value in self.layouts
                or value in self.rematerialized
                or not (bits := self.bits(value))
            ):
                continue
            layout, op = layout.within(bits), value.op
            if op and op.name == "tile_load" and not is_coalesced(layout):
                layout = self.blocking.layout(bits)
            if op is None or self.is_uniform_control_flow(op):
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
            pending += [(arg, layout) for arg in external_operands(op)[op.name == "tile_take" :]]

    def _anchor(self, op: Op, values: Sequence[Value], layout: Layout) -> None:
        self.operands[op] = layout
        for value in values:
            self._propagate(value, layout)

    def _choose(self, region: Region) -> None:
        for op in region.ops:
            if self.is_uniform_control_flow(op):
                for inner in op.regions:
                    self._choose(inner)
                self._choose_merged(op)
                continue
            args, bits = external_operands(op), self.domain(op)
            known = self._known_layout(args, bits)
            if op.name == "tile_mma":
                self._anchor(op, [op.args[2]], self._matmuls.result_layout(op, self.blocking))
                self.layouts[op.result] = self.operands[op]
                for side, factor in enumerate(op.args[:2]):
                    if wanted := self._matmuls.operand_layout(op, side, self.blocking):
                        self._propagate(factor, wanted)
            elif is_pure(op) and all(
                arg in self.rematerialized or not self.bits(arg) for arg in args
            ):
                self.rematerialized.update(value for value in op.results if self.bits(value))
            elif op.name == "tile_relabel":
                if known:
                    self.layouts[op.result] = known.renamed(dict(op.attrs["moves"]))
            elif op.name in _ANCHORS:
                if not known or (op.name == "tile_store" and not is_coalesced(known)):
                    known = self.blocking.layout(bits)
                self._anchor(op, args[:1] if op.name == "tile_take" else args, known)
                if op.name != "tile_take":
                    self.layouts.update((v, known.within(self.bits(v))) for v in op.results)
            elif not known and gathers_rows(op):
                self._propagate(op.result, self.blocking.layout(bits))
            elif known and op.results:
                self._propagate(op.result, known)

    def _choose_merged(self, op: Op) -> None:
        """Gives a value that a branch or loop merges the layout of its sources, and the reverse."""
        for merged, sources in merged_values(op):
            if layout := self._known_layout([merged, *sources[::-1]], self.bits(merged)):
                for value in (merged, *sources):
                    self._propagate(value, layout)

    def _assign_defaults(self, region: Region) -> None:
        """Gives the blocked layout to each tile that no anchor has reached."""
        for op in reversed(region.ops):
            inner = op.regions if self.is_uniform_control_flow(op) else ()
            for value in [*op.results, *(param for part in inner for param in part.params)]:
                self._propagate(value, self.blocking.layout(self.bits(value)))
            for part in inner:
                self._assign_defaults(part)
