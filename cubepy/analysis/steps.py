"""How an index moves when one variable, a position or a trip, grows by one."""

from __future__ import annotations

from collections.abc import Iterable

from cubepy.analysis.affine import Affine
from cubepy.analysis.uses import depending_on
from cubepy.ir.nodes import Function, Op, Value


class Steps:
    """`variables` are spellings of one variable; `others` are values that change along with it."""

    def __init__(
        self, ops: Iterable[Op], variables: Iterable[Value], others: Iterable[Value] = ()
    ) -> None:
        self.variables = set(variables)
        self.moving = depending_on(ops, [*self.variables, *others])
        self._affine = {True: Affine(32), False: Affine(64)}

    @classmethod
    def along_axis(cls, function: Function, axis: int) -> Steps:
        ops, attrs = list(function.walk()), {"kind": "absolute", "axis": axis}
        fetched = [op.result for op in ops if op.name == "atomic"]
        return cls(ops, [op.result for op in ops if op.attrs == attrs], fetched)

    @classmethod
    def along_trips(cls, loop: Op) -> Steps:
        (body,) = loop.regions
        changing = [op for op in body.walk() if op.name in ("load", "atomic")]
        loaded = [x for op in changing if not op.buffer.invariant for x in op.results]
        return cls(body.walk(), body.params[:1], [*body.params[1:], *loaded])

    def of(self, access: Op) -> int | None:
        """In items; None if it is not a constant."""
        return self._of(access.args[0], self._affine[access.buffer.small])

    def _of(self, value: Value, affine: Affine) -> int | None:
        step = 0
        for term, factor in affine.of(value).terms:
            if term in self.variables:
                step += factor
            elif term in self.moving:
                return None
        return step

    def pitch(self, access: Op) -> Value | None:
        """The value that the step is a constant multiple of, if there is one."""
        affine = self._affine[access.buffer.small]
        moving = [term for term, _ in affine.of(access.args[0]).terms if term in self.moving]
        if len(moving) == 1 and (product := moving[0].made_by("mul")):
            for line, pitch in (product.args, product.args[::-1]):
                if pitch not in self.moving and self._of(line, affine):
                    return pitch
        return None

    def alignment(self, access: Op) -> int:
        """The bytes that divide the address when the variable is 0, less the index's constant."""
        affine = self._affine[access.buffer.small]
        items = affine.multiple_of(
            [item for item in affine.of(access.args[0]).terms if item[0] not in self.variables]
        )
        return min(access.buffer.alignment, items * access.moved[0].type.itemsize)

    def offset(self, access: Op) -> int:
        return self._affine[access.buffer.small].of(access.args[0]).constant
