"""PTX for Hopper: `wgmma`, TMA copies, and the `mbarrier`s that synchronise the two."""

from __future__ import annotations

from collections.abc import Iterable

from cubepy.codegen.ptx.matrices import Matrices, matrix_types
from cubepy.ir.nodes import Buffer, Op, Value
from cubepy.ir.types import BOOL, i32
from cubepy.ir.warpgroups import GROUP_UNITS, Panels, TensorMap, Wgmma

WARPGROUP_OPS = frozenset(
    ["wgmma", "wait_wgmma", "tma_load", "tma_store", "wait_tma_stores", "fence_async_proxy"]
    + [
        "prefetch_tensor_map",
        "mbarrier_init",
        "mbarrier_arrive",
        "mbarrier_wait",
        "arrive_after_copies",
        "partial_barrier",
    ]
    + ["set_registers", "elect", "same_in_plane", "await_turn", "pass_turn"]
)
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


def _listed(numbers: Iterable[int]) -> str:
    return "{" + ", ".join(f"${n}" for n in numbers) + "}"


def _descriptor(name: str, start: int, how: Wgmma, panels: Panels, step: int) -> str:
    """Sets a register to a matrix descriptor. Operand `start` is the address, in 16 bytes."""
    between_panels = 16 if panels.along_depth else panels.rows * panels.width
    low = how.advance(panels, step) >> 4 | between_panels >> 4 << 16
    high = 8 * panels.width >> 4 | _SWIZZLE_CODES[panels.width] << 30
    return f"add.s32 low, ${start}, {low}; mov.b64 {name}, {{low, {high}}};"


class Warpgroups(Matrices):
    def signature(self) -> str:
        maps = range(len(self.plan.tensor_maps))
        kind = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'
        return ", ".join([super().signature(), *(f"{kind} %map{n}" for n in maps)])

    def _map(self, described: TensorMap) -> tuple[str, str]:
        return "i64", self.let(f"ptrtoint ptr %map{self.plan.tensor_maps.index(described)} to i64")

    def _shared(self, buffer: Buffer, index: Value) -> tuple[str, str]:
        item, at = f"[{buffer.item.itemsize} x i8]", " ".join(self._typed([index])[0])
        pointer = self.let(f"getelementptr {item}, {self.bases[buffer]}, {at}")
        return "i32", self.let(f"ptrtoint ptr addrspace(3) {pointer} to i32")

    def _wgmma(self, op: Op) -> None:
        """One statement, so that nothing can come between the fence and the instructions."""
        how: Wgmma = op.attrs["product"]
        count, words, sums = len(op.results), how.left_words, op.args[2 + how.left_words :]
        addresses = [self._shared(op.buffer, index)[1] for index in op.args[:2]]
        starts = [("i32", self.let(f"lshr i32 {address}, 4")) for address in addresses]
        total, left, right = matrix_types(how.step)
        name = f"m64n{how.columns}k{how.step.depth}.{total}.{left}.{right}"
        flags = [1, 1] * how.step.left_type.is_float
        if how.step.left_type.bits == 16:
            flags += [int(not panels.along_depth) for panels in (how.left, how.right) if panels]
        lines = ["{ .reg .b32 low; .reg .b64 left, right;", "wgmma.fence.sync.aligned;"]
        for step in range(how.steps):
            if how.left:
                lines.append(_descriptor(factor := "left", count, how, how.left, step))
            else:
                each = words // how.steps
                factor = _listed(range(count + 2, count + 2 + words)[step * each :][:each])
            lines.append(_descriptor("right", count + 1, how, how.right, step))
            operands = [_listed(range(count)), factor, "right", int(bool(step or sums)), *flags]
            lines.append(f"wgmma.mma_async.sync.aligned.{name} {', '.join(map(str, operands))};")
        lines.append("wgmma.commit_group.sync.aligned; }")
        args, types = [*starts, *self._typed(op.args[2:])], [r.type for r in op.results]
        results = self._assembly("\n\t".join(lines), args, types, updates=bool(sums))
        self.values.update(zip(op.results, results, strict=True))

    def _wait_wgmma(self, op: Op) -> None:
        code = f"wgmma.wait_group.sync.aligned {op.attrs['pending']};"
        types = [result.type for result in op.results]
        results = self._assembly(code, self._typed(op.args), types, updates=True)
        self.values.update(zip(op.results, results, strict=True))

    def _tma_load(self, op: Op) -> None:
        to, barrier, *corner = op.args
        args = [self._shared(op.buffer, to), self._shared(op.attrs["barriers"], barrier)]
        self._assembly(
            f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::"
            f"bytes [$0], [$2, {_listed(range(3, 3 + len(corner)))}], [$1];",
            [*args, self._map(op.attrs["map"]), *self._typed(corner)],
        )

    def _tma_store(self, op: Op) -> None:
        start, mask, *corner = op.args
        args = [self._shared(op.attrs["source"], start), self._map(op.attrs["map"])]
        with self.when(self.get(mask)):
            self._assembly(
                f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group "
                f"[$1, {_listed(range(2, 2 + len(corner)))}], [$0]; cp.async.bulk.commit_group;",
                [*args, *self._typed(corner)],
            )

    def _wait_tma_stores(self, op: Op) -> None:
        read = "" if op.attrs["written"] else ".read"
        self._assembly(f"cp.async.bulk.wait_group{read} {op.attrs['pending']};")

    def _fence_async_proxy(self, op: Op) -> None:
        self._assembly("fence.proxy.async.shared::cta;")

    def _prefetch_tensor_map(self, op: Op) -> None:
        self._assembly("prefetch.tensormap [$0];", [self._map(op.attrs["map"])])

    def _mbarrier_init(self, op: Op) -> None:
        code = f"mbarrier.init.shared::cta.b64 [$0], {op.attrs['arrivals']};"
        self._assembly(code, [self._shared(op.buffer, op.args[0])])

    def _mbarrier_arrive(self, op: Op) -> None:
        expected = op.attrs["bytes"]
        kind, count = (".expect_tx", f", {expected}") if expected else ("", "")
        self._assembly(
            f"{{ @$1 mbarrier.arrive{kind}.shared::cta.b64 _, [$0]{count}; }}",
            [self._shared(op.buffer, op.args[0]), *self._typed(op.args[1:])],
        )

    def _arrive_after_copies(self, op: Op) -> None:
        code = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];"
        self._assembly(code, [self._shared(op.buffer, op.args[0])])

    def _mbarrier_wait(self, op: Op) -> None:
        self._assembly(
            "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
            "@!done bra again; }",
            [self._shared(op.buffer, op.args[0]), *self._typed(op.args[1:])],
        )

    def _partial_barrier(self, op: Op) -> None:
        self._assembly(f"bar.sync 1, {op.attrs['units']};")

    def _await_turn(self, op: Op) -> None:
        self._assembly(f"bar.sync $0, {2 * GROUP_UNITS};", self._typed(op.args))

    def _pass_turn(self, op: Op) -> None:
        self._assembly(f"bar.arrive $0, {2 * GROUP_UNITS};", self._typed(op.args))

    def _set_registers(self, op: Op) -> None:
        way = "inc" if op.attrs["more"] else "dec"
        self._assembly(f"setmaxnreg.{way}.sync.aligned.u32 {op.attrs['count']};")

    def _elect(self, op: Op) -> None:
        (self.values[op.result],) = self._assembly("elect.sync _|$0, -1;", [], [BOOL])

    def _same_in_plane(self, op: Op) -> None:
        code = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        (self.values[op.result],) = self._assembly(code, self._typed(op.args), [i32])
