"""PTX's matrix instructions for one warp."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from cubepy.codegen.ptx.intrinsics import Intrinsics
from cubepy.ir.mma import Instruction
from cubepy.ir.nodes import Op

MATRIX_OPS = frozenset(["pack", "mma", "load_matrices"])
_TYPES = {"i8": "s8", "i32": "s32", "f8e4m3": "e4m3", "f8e5m2": "e5m2"}


def _groups(*sizes: int) -> Iterator[str]:
    """Consecutive operands, as `{$0, $1}`."""
    first = 0
    for size in sizes:
        yield "{" + ", ".join(f"${n}" for n in range(first, first + size)) + "}"
        first += size


def matrix_types(how: Instruction) -> list[str]:
    """Of the sums, and of the two factors."""
    factors = [
        "tf32" if dtype.bits == 32 else dtype.name for dtype in (how.left_type, how.right_type)
    ]
    return [_TYPES.get(name, name) for name in (how.result_type.name, *factors)]


class Matrices(Intrinsics):
    @functools.cached_property
    def loaded(self) -> dict[Op, str]:
        """The vector that each load gave."""
        return {}

    def _pack(self, op: Op) -> None:
        """LLVM would take the items of a wide load apart, and join them again."""
        load, count = op.args[0].op, len(op.args)
        if load and load in self.loaded and not len(load.results) % count:
            word, words = load.results.index(op.args[0]) // count, len(load.results) // count
            if load.results[word * count :][:count] == op.args:
                items = f"<{len(load.results)} x {self.kind(op.args[0])}> {self.loaded[load]}"
                whole = self.let(f"bitcast {items} to <{words} x i32>")
                self.values[op.result] = self.let(
                    f"extractelement <{words} x i32> {whole}, i32 {word}"
                )
                return
        kind, packed = f"<{len(op.args)} x {self.kind(op.args[0])}>", "poison"
        for n, (item, value) in enumerate(self._typed(op.args)):
            packed = self.let(f"insertelement {kind} {packed}, {item} {value}, i32 {n}")
        self.values[op.result] = self.let(f"bitcast {kind} {packed} to i32")

    def _mma(self, op: Op) -> None:
        how = op.attrs["instruction"]
        total, left, right = matrix_types(how)
        sums = len(op.results)
        operands = ", ".join(_groups(sums, how.words(how.left), how.words(how.right), sums))
        code = f"mma.sync.aligned.m16n8k{how.depth}.row.col.{total}.{left}.{right}.{total}"
        results = self._assembly(
            f"{code} {operands};", self._typed(op.args), [how.result_type] * sums
        )
        self.values.update(zip(op.results, results, strict=True))

    def _load_matrices(self, op: Op) -> None:
        (index,), count = op.args, len(op.results)
        row = self.address(
            self.bases[op.buffer], op.attrs["type"], self.kind(index), self.get(index)
        )
        space, _, pointer = row.rpartition(" ")
        name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * op.attrs['transposed']}"
        kind = "i32" if count == 1 else f"{{{', '.join(['i32'] * count)}}}"
        words = self.call(kind, f"{name}.b16.p3", (space, pointer))
        for n, result in enumerate(op.results):
            self.values[result] = (
                words if count == 1 else self.let(f"extractvalue {kind} {words}, {n}")
            )
