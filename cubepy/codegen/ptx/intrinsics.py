"""PTX's special registers, barriers, shuffles, `cp.async` and approximations, and inline PTX."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cubepy.codegen.llvm.emitter import Emitter
from cubepy.codegen.llvm.writer import type_text
from cubepy.ir.nodes import Op, Value
from cubepy.ir.types import DType

_REGISTERS = {"unit": "tid", "cube": "ctaid", "count": "nctaid"}
_CONSTRAINTS = {
    "i1": "b",
    "i16": "h",
    "half": "h",
    "i32": "r",
    "i64": "l",
    "float": "f",
    "double": "d",
}
_APPROXIMATIONS = {
    "approx_exp2": "ex2.approx.ftz",
    "approx_log2": "lg2.approx.ftz",
    "approx_sin": "sin.approx.ftz",
    "approx_cos": "cos.approx.ftz",
    "approx_sqrt": "sqrt.approx.ftz",
    "approx_rsqrt": "rsqrt.approx.ftz",
    "approx_div": "div.approx.ftz",
}
INTRINSIC_OPS = frozenset(
    ["masked_ballot", "masked_shuffle", "masked_barrier", "fence", "inline_ptx", "dot4"]
    + ["address", "copy_async", "commit_copies", "wait_copies", *_APPROXIMATIONS]
)


class Intrinsics(Emitter):
    def _assembly(
        self,
        code: str,
        args: Sequence[tuple[str, str]] = (),
        types: Sequence[DType] = (),
        pure: bool = False,
        updates: bool = False,
    ) -> list[str]:
        """Emits inline assembly, in which `$0`, `$1`... are the results and then the operands.

        With `updates`, the results are the last operands, changed in place.
        """
        kinds = [type_text(dtype) for dtype in types]
        constraints = [f"={_CONSTRAINTS[kind]}" for kind in kinds] + [
            _CONSTRAINTS[kind] for kind, _ in args
        ]
        if updates and kinds:
            constraints[-len(kinds) :] = map(str, range(len(kinds)))
        # Only `$n` means anything to LLVM afterwards, and no character can end its string.
        text = "".join(f"\\{byte:02X}" for byte in re.sub(r"\$(?!\d)", "$$", code).encode())
        result = kinds[0] if len(kinds) == 1 else f"{{{', '.join(kinds)}}}" if kinds else "void"
        flag, traits = "", "memory(none) nounwind willreturn"
        if not pure:
            flag, traits, constraints = "sideeffect", "convergent", [*constraints, "~{memory}"]
        operands = ", ".join(map(" ".join, args))
        call = f'call {result} asm {flag} "{text}", "{",".join(constraints)}"({operands}) {traits}'
        if not kinds:
            self.do(call)
            return []
        value = self.let(call)
        return (
            [self.let(f"extractvalue {result} {value}, {n}") for n in range(len(kinds))]
            if kinds[1:]
            else [value]
        )

    def _typed(self, values: Sequence[Value]) -> list[tuple[str, str]]:
        return [(self.kind(value), self.get(value)) for value in values]

    def compute(self, op: Op) -> None:
        if instruction := _APPROXIMATIONS.get(op.name):
            code = f"{instruction}.f32 " + ", ".join(f"${n}" for n in range(len(op.args) + 1)) + ";"
            (self.values[op.result],) = self._assembly(
                code, self._typed(op.args), [op.result.type], pure=True
            )
        else:
            super().compute(op)

    def _dot4(self, op: Op) -> None:
        types = ".".join("s32" if dtype.is_signed else "u32" for dtype in op.attrs["types"])
        (self.values[op.result],) = self._assembly(
            f"dp4a.{types} $0, $1, $2, $3;", self._typed(op.args), [op.result.type], pure=True
        )

    def _inline_ptx(self, op: Op) -> None:
        results = self._assembly(
            op.attrs["code"], self._typed(op.args), [r.type for r in op.results]
        )
        self.values.update(zip(op.results, results, strict=True))

    def _address(self, op: Op) -> None:
        item, base = f"[{op.buffer.item.itemsize} x i8]", self.bases[op.buffer]
        pointer = self.let(f"getelementptr {item}, {base}, {' '.join(self._typed(op.args)[0])}")
        self.values[op.result] = self.let(f"ptrtoint {base.rpartition(' ')[0]} {pointer} to i64")

    def _register(self, op: Op) -> None:
        name = f"{_REGISTERS[op.attrs['kind']]}.{'xyz'[op.attrs['axis']]}"
        self.values[op.result] = self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")

    def _fence(self, op: Op) -> None:
        self.do('fence syncscope("device") acq_rel')

    def _barrier(self, op: Op) -> None:
        if op.attrs["scope"] == "cluster":
            self._assembly("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")
            return
        if op.attrs["scope"] == "storage":
            self._fence(op)
        self.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ("i32", "0"))

    def _masked_barrier(self, op: Op) -> None:
        self.call("void", "llvm.nvvm.bar.warp.sync", *self._typed(op.args))

    def _masked_ballot(self, op: Op) -> None:
        self.values[op.result] = self.call(
            "i32", "llvm.nvvm.vote.ballot.sync", *self._typed(op.args)
        )

    def _masked_shuffle(self, op: Op) -> None:
        args = [*self._typed(op.args), ("i32", "31")]
        self.values[op.result] = self.call("i32", "llvm.nvvm.shfl.sync.idx.i32", *args)

    def _copy_async(self, op: Op) -> None:
        dtype, addresses = op.attrs["type"], []
        for buffer, index, kind in (
            (op.buffer, op.args[0], "i32"),
            (op.attrs["source"], op.args[2], "i64"),
        ):
            pointer = self.address(self.bases[buffer], dtype, self.kind(index), self.get(index))
            addresses.append((kind, self.let(f"ptrtoint {pointer} to {kind}")))
        size = dtype.itemsize * op.attrs["count"]
        cache = "cg" if size == 16 else "ca"
        read = [("i32", self.let(f"mul i32 {self.get(n)}, {dtype.itemsize}")) for n in op.args[3:]]
        code = f"{{ @$2 cp.async.{cache}.shared.global [$0], [$1], {size}{', $3' * len(read)}; }}"
        self._assembly(code, [*addresses, ("i1", self.get(op.args[1])), *read])

    def _commit_copies(self, op: Op) -> None:
        self._assembly("cp.async.commit_group;")

    def _wait_copies(self, op: Op) -> None:
        self._assembly(f"cp.async.wait_group {op.attrs['pending']};")
