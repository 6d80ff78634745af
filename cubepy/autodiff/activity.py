"""Activity analysis: which values a gradient flows through.

A value is *varied* if it depends on a source, *useful* if the target depends on it, and *active* if
it is both. Comparisons, indexes and rounding to an integer cut the flow. Where it passes through
something with no derivative, such as a float's bits, the gradient is refused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cubepy.analysis.uses import count_uses
from cubepy.autodiff import rules
from cubepy.errors import GradientError
from cubepy.ir.nodes import Buffer, Function, Op, Value, merged_values
from cubepy.ir.types import BOOL, DType, StructType

_AS_CONSTANT = "use stop_gradient(...) if it is a constant, or give its helper a rule with .vjp"
_BITS = "a float that passes through its bits has no derivative"


class Cell(NamedTuple):
    """The numbers of one type in a buffer."""

    buffer: Buffer
    type: DType


Node = Value | Cell


def cell_of(access: Op) -> Cell:
    return Cell(access.buffer, access.moved[0].type)


class _Obstacle(NamedTuple):
    source: Node
    sink: Node
    op: Op
    reason: str
    hint: str


class Flow:
    """The dependences among a function's values and memory, in any order of execution."""

    def __init__(self, function: Function) -> None:
        self._forward: dict[Node, list[Node]] = defaultdict(list)
        self._backward: dict[Node, list[Node]] = defaultdict(list)
        self._obstacles: list[_Obstacle] = []
        self._rules: list[Op] = []
        self._rule_inputs: set[Node] = set()
        self.reads: dict[Cell, list[Op]] = defaultdict(list)
        self.writes: dict[Cell, list[Op]] = defaultdict(list)
        for op in function.walk():
            self._visit(op)
        self._link_cells()
        self._refuse_unordered_memory(function)

    def varied(self, sources: Iterable[Node]) -> set[Node]:
        return reached(self._forward, sources)

    def useful(self, targets: Iterable[Node]) -> set[Node]:
        return reached(self._backward, targets)

    def active(self, sources: Iterable[Node], targets: Iterable[Node]) -> set[Node]:
        """Raises `GradientError` if the flow between them meets something with no derivative."""
        sources = list(sources)
        varied, useful = self.varied(sources), self.useful(targets)
        for source, sink, op, reason, hint in self._obstacles:
            if source in varied and sink in useful:
                raise GradientError(reason, op.location, hint)
        outside_rules = reached(self._forward, sources, self._rule_inputs) if self._rules else ()
        for op in self._rules:
            results = op.args[: len(op.results)]
            if not useful.isdisjoint(op.results) and any(x in outside_rules for x in results):
                raise GradientError(
                    f"{op.attrs['rule'].name}() depends on something that needs a gradient, and "
                    "is not one of its arguments, so its rule gives no cotangent for that",
                    op.location,
                    "load the numbers first, and pass them as arguments",
                )
        return varied & useful

    def _link(self, source: Node, sink: Node) -> None:
        is_constant = isinstance(source, Value) and not source.id
        if not is_constant and BOOL not in (source.type, sink.type):
            self._forward[source].append(sink)
            self._backward[sink].append(source)

    def _refuse(
        self, source: Node, sink: Node, op: Op, reason: str, hint: str = _AS_CONSTANT
    ) -> None:
        if BOOL not in (source.type, sink.type):
            self._link(source, sink)
            self._obstacles.append(_Obstacle(source, sink, op, reason, hint))

    def _visit(self, op: Op) -> None:
        name = op.name
        if op.regions:
            for merged, sources in merged_values(op):
                for source in sources:
                    self._link(source, merged)
        elif name in ("load", "store", "atomic"):
            self._access(op)
        elif name == "custom_rule":
            self._rules.append(op)
            first = len(op.results)
            for source in op.args[first : first + op.attrs["inputs"]]:
                for result in op.results:
                    self._link(source, result)
            for source, result in zip(op.args, op.results, strict=False):
                self._forward[source].append(result)  # only so that `active` can refuse it
        elif name == "rule_input":
            self._rule_inputs.add(op.result)
            reason = "this function has a rule, but also writes memory that needs a gradient"
            self._refuse(op.args[0], op.result, op, reason, "return the value instead")
        elif name == "logged":
            self._link(op.args[0], op.result)
        elif op.results and name not in rules.STEPS:
            self._computation(op)
        if name in ("address", "load_matrices"):
            cell = Cell(op.buffer, op.attrs.get("type") or _first_number(op.buffer))
            self.reads[cell].append(op)
            for result in op.results:
                self._refuse(cell, result, op, _no_derivative(op))
        if name == "inline_ptx":
            self._through_addresses(op)

    def _through_addresses(self, op: Op) -> None:
        """Inline PTX may write any buffer whose address it is given."""
        for address in filter(None, (arg.made_by("address") for arg in op.args)):
            cell = Cell(address.buffer, _first_number(address.buffer))
            for arg in op.args if address.buffer.written else ():
                self.writes[cell].append(op)
                self._refuse(arg, cell, op, _no_derivative(op))

    def _computation(self, op: Op) -> None:
        operands = op.args[:1] if op.name == "plane_shuffle" else op.args
        is_known = op.name in rules.RULES or op.name in rules.IDENTITIES
        is_known |= op.name in ("select", "plane_reduce", "plane_scan", "plane_shuffle")
        for source in operands:
            for result in op.results:
                if op.name == "cast" and source.type.is_float and not result.type.is_float:
                    continue
                if is_known and source.type.is_float and result.type.is_float:
                    self._link(source, result)
                else:
                    self._refuse(source, result, op, _no_derivative(op))

    def _access(self, op: Op) -> None:
        cell, kind = cell_of(op), op.attrs.get("kind")
        if op.name == "load" or kind == "load":
            self.reads[cell].append(op)
        else:
            self.writes[cell].append(op)
        is_supported = op.buffer.space in ("global", "local", "constant") or (
            op.buffer.space == "shared" and op.buffer.size is not None
        )
        if op.buffer.window_on:
            whole = Cell(op.buffer.window_on, cell.type)
            for pair in ((whole, cell), (cell, whole)):
                self._refuse(*pair, op, "a gradient cannot flow through a cluster's memory")
        elsewhere = "a gradient cannot flow through dynamic shared memory"
        for result in op.results:
            if op.name == "atomic":
                reason = "what an atomic reads depends on the order of the units: no derivative"
                self._refuse(cell, result, op, reason)
            elif is_supported:
                self._link(cell, result)
            else:
                self._refuse(cell, result, op, elsewhere, "give the shared array a fixed size")
        for value in op.args[2:]:
            self._link(value, cell)
        if kind == "cas":
            for source in list[Node]([cell, *op.args[2:]]):
                self._refuse(source, cell, op, "atomic_cas has no derivative")

    def _link_cells(self) -> None:
        for written, writers in list(self.writes.items()):
            extremes = [op for op in writers if op.attrs.get("kind") in ("min", "max")]
            kinds = {op.attrs.get("kind") for op in writers}
            is_alone = len(kinds) == 1 and written not in self.reads
            if extremes and not (is_alone and written.buffer.space == "global"):
                reason = (
                    f"atomic_{extremes[0].attrs['kind']} has a derivative only on a tensor that "
                    "the kernel uses in no other way"
                )
                self._refuse(written, written, extremes[0], reason)
            for read, readers in self.reads.items():
                if read == written or not read.buffer.may_overlap(written.buffer):
                    continue
                if read.type is written.type:
                    self._link(written, read)
                elif read.buffer is written.buffer and not isinstance(read.buffer.item, StructType):
                    self._refuse(written, read, readers[0], _BITS)

    def _refuse_unordered_memory(self, function: Function) -> None:
        """Barriers can be run backwards, but locks and flags cannot."""
        ops = list(function.walk())
        atomics = [op for op in ops if op.name == "atomic" and op.buffer.name != "votes"]
        uses = count_uses(function) if atomics else {}
        fences = any(op.name == "fence" or op.attrs.get("scope") == "storage" for op in ops)
        for op in atomics:
            if op.result in uses and (fences or op.attrs["kind"] in ("cas", "swap", "load")):
                for cell in self.reads:
                    if cell.buffer.space != "local" and not cell.buffer.invariant:
                        reason = (
                            f"units may pass `{cell.buffer.name}` to each other in an order that "
                            "this atomic decides, which cannot be run backwards"
                        )
                        self._refuse(cell, cell, op, reason, "use two launches, or atomic_add")
                return


def _first_number(buffer: Buffer) -> DType:
    item = buffer.item
    while not isinstance(item, DType):
        item = item.fields[0][1] if isinstance(item, StructType) else item.element
    return item.part


def _no_derivative(op: Op) -> str:
    if op.name in ("inline_ptx", "address"):
        return "inline PTX has no derivative"
    if op.name in ("mma", "load_matrices"):
        return "cubepy.cmma has no derivative"
    has_integers = not all(x.type.is_float or x.type is BOOL for x in (*op.args, *op.results))
    return _BITS if has_integers or op.name == "bitcast" else f"`{op.name}` has no derivative"


def reached(
    edges: Mapping[Node, list[Node]], seeds: Iterable[Node], cut: Iterable[Node] = ()
) -> set[Node]:
    found, pending = set(cut), list(seeds)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += edges.get(node, ())
    return found.difference(cut)
