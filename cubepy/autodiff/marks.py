"""Expands `grad` and `jacobian`, and removes the operations that only guide differentiation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from cubepy.autodiff import rules
from cubepy.autodiff.activity import Cell, Flow, Node
from cubepy.autodiff.forward import Forward
from cubepy.autodiff.limits import expand_limits
from cubepy.autodiff.replay import is_repeatable
from cubepy.autodiff.reverse import Reverse
from cubepy.ir.nodes import Buffer, Function, Op, Value, const
from cubepy.ir.reports import Fault
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i32
from cubepy.transforms.dead_code import remove_dead_code

_TRANSPARENT = ("stop_gradient", "rule_input", "observed")


def expand_derivatives(function: Function) -> Function:
    """Replaces each `derivative` with the code that computes it, from the innermost."""
    if not any(op.name in ("derivative", "custom_rule") for op in function.walk()):
        return function
    return expand_limits(_Expander(function).run())


class _Expander(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "custom_rule":
            attrs = op.attrs | {"rule": expand_derivatives(op.attrs["rule"])}
            return self.b.emit(op.name, self.args(op), [x.type for x in op.results], **attrs)
        if op.name != "derivative":
            return self.copy(op)
        rows = self._jacobian(expand_derivatives(op.attrs["of"]), self.args(op), op.attrs["inputs"])
        entries = [entry for row in rows for entry in row]
        return [self.b.cast(x, result.type) for x, result in zip(entries, op.results, strict=True)]

    def _jacobian(self, f: Function, args: list[Value], count: int) -> Sequence[Sequence[Value]]:
        inputs, outputs = f.body.params[:count], f.body.yields
        active = Flow(f).active(inputs, outputs)
        has_rule = any(op.name == "custom_rule" for op in f.walk())
        if not (_needs_no_tape(f, active) and (has_rule or len(outputs) <= count)):
            forward = Forward(f, self.b, active)
            return list(zip(*(forward.along(args, n) for n in range(count)), strict=True))
        reverse, rows = Reverse(f, self.b, active, {}, {}), []
        reverse.replay = Rewriter(f, self.b)
        reverse.replay.region(f.body, args)
        for output in outputs:
            seed = const(rules.working_type(output.type), 1)
            found = reverse.backwards(f.body, [(output, seed)])
            rows.append([found.get(x) or const(x.type, 0) for x in inputs])
        return rows


def _needs_no_tape(f: Function, active: set[Node]) -> bool:
    """Whether the gradient enters no loop or array, and only branches that can run again."""

    def arrays(ops: Iterable[Op]) -> Counter[Buffer]:
        return Counter(op.buffer for op in ops if "buffer" in op.attrs and not is_repeatable(op))

    everywhere = arrays(f.walk())
    for op in f.walk():
        if op.regions and not active.isdisjoint(op.results):
            shares_array = any(count < everywhere[x] for x, count in arrays(op.walk()).items())
            if op.name == "loop" or shares_array:
                return False
    return not any(isinstance(node, Cell) for node in active)


def strip_marks(function: Function) -> Function:
    """Leaves only what the later passes know."""
    return remove_dead_code(_Stripper(remove_dead_code(function)).run())


class _Stripper(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        b, args = self.b, self.args(op)
        if op.name in _TRANSPARENT or op.name == "custom_rule":
            return args[: len(op.results)]
        if op.name == "refusable":
            fault = Fault("gradient", op.attrs["reason"], op.location)
            if not b.recalled(key := (fault, args[1])):
                b.emit("check", [b.op("eq", args[1], 0), *[const(i32, 0)] * 2], fault=fault)
                b.remember(key, args[1])
            return args[:1]
        if op.name == "chain":
            return [b.op("select", self._vanishes(op), 0, b.op("mul", *args))]
        for side in (1, 0) if op.name == "add" else ():
            # In this form the product still fuses with the sum, under a predicate.
            if term := op.args[side].made_by("chain"):
                grown = b.op("add", args[1 - side], b.op("mul", *self.args(term)))
                return [b.op("select", self._vanishes(term), args[1 - side], grown)]
        if "site" in op.attrs:
            assert op.name != "unlogged", (
                f"the adjoint needs a value that is not saved: {op.location}"
            )
            attrs = {key: value for key, value in op.attrs.items() if key != "site"}
            return b.emit(op.name, args, [x.type for x in op.results], **attrs)
        return self.copy(op)

    def _vanishes(self, chain: Op) -> Value:
        tests = [self.b.op("eq", x, 0) for x in self.args(chain)]
        return self.b.op("or", *tests) if chain.attrs.get("either") else tests[0]
