"""Makes an adjoint go over a row as few times as it can, and write each of its items once.

A kernel with three loops over a row has an adjoint with six or more, of which three add to the
same items. Here all such sums move into one last loop, and loops that do not wait for each other
are fused. With `factors`, `sum(a * x[j])` becomes `a * sum(x[j])`, so that fewer of them wait.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence

from cubepy.analysis.bounds import defined_in
from cubepy.analysis.dependence import ends_early
from cubepy.analysis.polynomials import Polynomials, difference
from cubepy.analysis.uses import backward_slice, count_uses, depending_on, operands_within
from cubepy.autodiff.liveness import checked_conditions, is_checked, prune
from cubepy.autodiff.replay import is_repeatable
from cubepy.autodiff.rules import total
from cubepy.ir.facts import ScalarArgument, TensorArgument
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Region, Value, const, undefined
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter

Values = list[Value]
Summed = Mapping[Buffer, TensorArgument | ScalarArgument]
Lazy = Callable[[], Value]
_MOST_TERMS = 6  # into which one sum is split


def fuse_loops(function: Function, summed: Summed, factors: bool) -> Function:
    """`summed` are the shadows that are only added to, each with its tensor."""
    if factors:
        function = prune(_Factorer(function).run())
    function = prune(_Fuser(function, summed).run())
    return prune(_Merger(function, summed).run())


def _is_sum(op: Op, summed: Container[Buffer]) -> bool:
    return op.name == "atomic" and op.buffer in summed


class _Factorer(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "loop" or ends_early(op):
            return self.copy(op)
        b, (body,), own = self.b, op.regions, len(op.results)
        effects = [x for inner in body.walk() if not is_pure(inner) for x in inner.results]
        self.varying = depending_on(body.walk(), [*body.params, *effects])
        uses, terms = count_uses(Function("", body)), dict[int, list[tuple[Lazy | None, Lazy]]]()
        for n, (param, later) in enumerate(zip(body.params[1:], body.yields[1:], strict=True)):
            add = later.made_by("add") if later.type.is_float else None
            if add and param in add.args and uses[param] == uses[later] == 1:
                found = self._split(add.args[add.args[0] is param], set())
                if (
                    len(found) <= _MOST_TERMS
                    and all(x for _, x in found)
                    and any(a for a, _ in found)
                ):
                    terms[n] = [(factor, x) for factor, x in found if x]
        if not terms:
            return self.copy(op)
        flat = [(n, *each) for n, found in terms.items() for each in found]

        def trip(number: Value, carried: Values) -> Values:
            later = self.region(body, [number, *carried[:own]])
            pairs = zip(carried[own:], flat, strict=True)
            return later + [b.op("add", so_far, term()) for so_far, (_, _, term) in pairs]

        count, *initial = self.args(op)
        zeros = [const(initial[n].type, 0) for n, _, _ in flat]
        results = b.loop(count, initial + zeros, trip, **op.attrs)
        inside = defined_in([op])
        self.ops([x for x in body.ops if is_pure(x) and x.result in inside - self.varying])
        sums = [initial[n] if n in terms else x for n, x in enumerate(results[:own])]
        for (n, factor, _), result in zip(flat, results[own:], strict=True):
            term = b.op("chain", result, factor(), either=True) if factor else result
            sums[n] = total(b, sums[n], term)
        return sums

    def _split(self, value: Value, seen: set[Value]) -> list[tuple[Lazy | None, Lazy | None]]:
        """The value as a sum of products, each of what the loop leaves alone and of the rest."""
        b, op = self.b, value.op

        def whole() -> Value:
            return self.get(value)

        def joined(name: str, x: Lazy | None, y: Lazy | None, **attrs: object) -> Lazy | None:
            return (lambda: b.op(name, x(), y(), type=None, **attrs)) if x and y else x or y

        def fixed(number: float) -> Lazy:
            return lambda: const(value.type, number)

        if value not in self.varying:
            return [(whole, None)]
        seen.add(value)
        if op is None or len(seen) > 10 * _MOST_TERMS:
            return [(None, whole)]
        if op.name == "neg":
            return [(joined("mul", a, fixed(-1)), x) for a, x in self._split(op.args[0], seen)]
        if op.name == "add" and self.varying.issuperset(op.args):
            return [term for x in op.args for term in self._split(x, seen)]
        if op.name == "div" and op.args[1] not in self.varying:
            by = self._split(op.args[1], seen)[0][0]
            return [(joined("div", a or fixed(1), by), x) for a, x in self._split(op.args[0], seen)]
        if op.name in ("mul", "chain"):
            pairs = itertools.product(*(self._split(x, seen) for x in op.args))
            return [
                (joined("chain", a, c, either=True), joined(op.name, x, y, **op.attrs))
                for (a, x), (c, y) in pairs
            ]
        return [(None, whole)]


class _Fuser(Rewriter):
    def __init__(self, function: Function, summed: Summed) -> None:
        super().__init__(function)
        self.summed = summed
        self.dropped: set[Op] = set()

    def visit(self, op: Op) -> Sequence[Value]:
        return [undefined(op.result.type)] if op in self.dropped else self.copy(op)

    def _is_movable(self, op: Op) -> bool:
        return all(
            is_repeatable(x) or x.name == "check" or _is_sum(x, self.summed) for x in op.walk()
        )

    def ops(self, ops: Sequence[Op]) -> None:
        loops = [op for op in ops if op.name == "loop" and not ends_early(op)]
        if not loops or not all(map(self._is_movable, ops)):
            return super().ops(ops)
        counts = Counter(loop.args[0] for loop in loops)
        points = {op.buffer for op in ops if _is_sum(op, self.summed)}
        late = {
            loop: [
                op
                for op in self._independent_sums(loop)
                if counts[loop.args[0]] > 1 or op.buffer in points
            ]
            for loop in loops
        }
        outer, self.dropped = self.dropped, self.dropped.union(*late.values())
        # An operation's level is the number of loops that must end, one after another, before it.
        ready: dict[Value, int] = {}
        levels: dict[int, list[Op]] = defaultdict(list)
        for op in ops:
            inputs = self._inputs_of_results(op) if op in late else operands_within(op)
            level = max((ready.get(x, 0) for x in inputs), default=0)
            ready.update(dict.fromkeys(op.results, level + (op in late)))
            levels[level].append(op)
        for level in sorted(levels):
            super().ops([op for op in levels[level] if op not in late])
            self._fused([op for op in levels[level] if op in late])
        # The last loops may repeat a branch for its result, but not for the sums within it.
        done = {x for loop in loops for x in loop.walk() if _is_sum(x, self.summed)}
        self.dropped = outer | done.difference(*late.values())
        self._last_loops({loop: sums for loop, sums in late.items() if sums})
        self.dropped = outer
        return None

    def _independent_sums(self, loop: Op) -> list[Op]:
        """Those at the top of its body that need nothing from earlier trips."""
        (body,) = loop.regions
        carried = depending_on(body.walk(), body.params[1:])
        return [x for x in body.ops if _is_sum(x, self.summed) and carried.isdisjoint(x.args)]

    def _wanted(self, loop: Op) -> list[Op]:
        """The operations of its body, without those that only the moved sums need."""
        (body,) = loop.regions
        acting = [
            op
            for op in body.ops
            if op not in self.dropped and any(_is_sum(x, self.summed) for x in op.walk())
        ]
        return _slice(body, acting, body.yields)

    def _inputs_of_results(self, loop: Op) -> Values:
        inside = (x for op in self._wanted(loop) for x in operands_within(op))
        return [*loop.args, *loop.regions[0].yields, *inside]

    def _fused(self, loops: list[Op]) -> None:
        for count in dict.fromkeys(loop.args[0] for loop in loops):
            group = [loop for loop in loops if loop.args[0] is count]

            def trip(number: Value, carried: Values, group: list[Op] = group) -> Values:
                given, later = iter(carried), list[Value]([TRUE])
                for loop in group:
                    (body,) = loop.regions
                    self.values.update(
                        zip(body.params, itertools.chain([number], given), strict=False)
                    )
                    self.ops(self._wanted(loop))
                    later += map(self.get, body.yields[1:])
                return later

            initial = [self.get(x) for loop in group for x in loop.args[1:]]
            results = self.b.loop(self.get(count), initial, trip)
            self.values.update(
                zip((x for loop in group for x in loop.results), results, strict=True)
            )

    def _last_loops(self, late: dict[Op, list[Op]]) -> None:
        for count in dict.fromkeys(loop.args[0] for loop in late):

            def trip(number: Value, _: Values, count: Value = count) -> Values:
                for loop in (loop for loop in late if loop.args[0] is count):
                    (body,) = loop.regions
                    self.values[body.params[0]] = number
                    self.ops(_slice(body, late[loop], []))
                return [TRUE]

            self.b.loop(self.get(count), [], trip)


def _slice(body: Region, acting: list[Op], values: Values) -> list[Op]:
    """Those operations, all that they and the values need, and the checks of what is kept."""
    wanted = [*values, *(x for op in acting for x in operands_within(op))]
    kept = {*acting, *backward_slice(body.ops, wanted)}
    missing = {x for op in body.ops if op not in kept for x in op.results} | set(body.params[1:])
    checks = (op for op in body.ops if op.name == "check" and missing.isdisjoint(op.args))
    kept.update(checks)
    return [op for op in body.ops if op in kept]


class _Merger(Rewriter):
    """Joins a region's sums into one item. One into `x[row, k]` joins a loop over the row."""

    def __init__(self, function: Function, summed: Summed) -> None:
        super().__init__(function)
        self.summed, self.polynomials = summed, Polynomials(32)
        self.checked = checked_conditions(function)
        self.joined: dict[Op, list[Op]] = defaultdict(list)  # by the sum that they have joined
        for region in function.regions():
            sums = [op for op in region.ops if _is_sum(op, summed)]
            last = {(op.buffer, *op.args[:2]): op for op in sums}
            for op in sums:
                if not self._joins_loop(op, region) and last[op.buffer, *op.args[:2]] is not op:
                    self.joined[last[op.buffer, *op.args[:2]]].append(op)
        self.gone = {op for ops in self.joined.values() for op in ops}

    def _joins_loop(self, point: Op, region: Region) -> bool:
        for loop in region.ops[region.ops.index(point) :]:
            if loop.name != "loop" or ends_early(loop):
                continue
            body = loop.regions[0].ops
            sums = [x for x in body if _is_sum(x, self.summed) and x.buffer is point.buffer]
            if sums and self._is_along_row(point, sums[-1], loop):
                self.joined[sums[-1]].append(point)
                return True
        return False

    def _is_along_row(self, point: Op, each: Op, loop: Op) -> bool:
        """Whether the loop goes along all of the last axis, and so meets the point's item once."""
        tensor, trip = self.summed[point.buffer], loop.regions[0].params[0]
        assert isinstance(tensor, TensorArgument)

        def slot_of(atom: Value) -> tuple[str, int] | None:
            slot = op.attrs["slot"] if (op := atom.made_by("param")) else None
            return (slot.kind, slot.axis) if slot and slot.position == tensor.position else None

        def has_stride(monomial: tuple[Value, ...]) -> bool:
            return any((slot_of(atom) or "?")[0] == "stride" for atom in monomial)

        count, own, other = (self.polynomials.of(op.args[0]) for op in (loop, point, each))
        length = ("length", 0) if tensor.flat else ("shape", tensor.facts.ndim - 1)
        is_whole = [([*map(slot_of, m)], c) for m, c in count.items()] == [([length], 1)]
        start = difference(other, {(trip,): 1})
        return (
            is_whole
            and all(is_checked(op.args[1], self.checked) for op in (point, each))
            and point.buffer.small
            and tensor.facts.item.itemsize <= point.result.type.itemsize
            and all(map(has_stride, start))
            and defined_in([loop]).isdisjoint(atom for monomial in start for atom in monomial)
            and not any(map(has_stride, difference(own, start)))
        )

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.gone:
            return [undefined(op.result.type)]
        if op not in self.joined:
            return self.copy(op)
        b, (index, mask, value) = self.b, self.args(op)
        for other in self.joined[op]:
            where, _, term = self.args(other)
            term = b.op("select", b.op("eq", index, where), term, const(term.type, 0))
            value = total(b, value, term)
        return [b.atomic("add", op.buffer, index, value, mask=mask)]
